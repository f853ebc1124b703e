"""What EAGLE-3, DFlash and DSpark share: their weights and their layers."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specrl.engine.drafters.heads.checkpoint import HeadCheckpoint
from specrl.engine.drafters.heads.features import FeatureReader
from specrl.engine.models.base import ModelShape
from specrl.engine.models.stacks import rotary_tables
from specrl.kernels.layout import Linear
from specrl.kernels.reference import Backend


class HeadLayer(NamedTuple):
    attention_norm: Tensor
    query: Linear
    key_value: Linear
    query_norm: Tensor | None  # [head_dim], Qwen3 only
    key_norm: Tensor | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    window: int


class Head(FeatureReader):
    """A head with a checkpoint of its own."""

    def __init__(self, checkpoint: HeadCheckpoint, backend: Backend, max_length: int, quantize: bool) -> None:
        config = self._config = checkpoint.config
        self.backend, self.capturable = backend, backend.capturable
        self._checkpoint, self._quantize, self._weights = checkpoint, quantize, checkpoint.read_weights()
        self._num_parameters = self._weight_bytes = 0
        self.width, self._taps = config.hidden_size, checkpoint.taps
        self._head_dim = getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        self._layers = [self._take_layer(index) for index in range(config.num_hidden_layers)]
        self._final_norm = self._vector("norm.weight", self.width)
        self._take_vocabulary()
        self._take_own_weights()
        self.shape = ModelShape(
            config.vocab_size,
            max_length,
            config.num_hidden_layers,
            config.num_key_value_heads,
            self._head_dim,
            self._num_parameters,
            self._weight_bytes,
        )
        # It runs in the target's pass, and so is not in the shape.
        self._fc = self._pack(len(checkpoint.taps) * checkpoint.target_width, {"fc": self.width})
        rotary = LlamaRotaryEmbedding(config)
        self._cos, self._sin = rotary_tables(rotary, max_length, backend.device)
        if self._weights:
            raise checkpoint.cannot_run(f"it has no place for the tensor {min(self._weights)}")

    def _take_own_weights(self) -> None:
        """Load the weights that only this kind of head has."""

    def _take_vocabulary(self) -> None:
        """The target's embeddings and output layer serve a head that has none, if their sizes fit."""
        size = self._num_scores = self._config.vocab_size
        self._target_ids = self._embeddings = self._output = None
        if "d2t" in self._weights:
            self._num_scores = self._weights["d2t"].numel()
            offsets = self._take("d2t", self._num_scores).long()
            self._target_ids = (torch.arange(len(offsets)) + offsets).to(self.backend.device)
            self._require_tokens("d2t", self._target_ids)
        elif (self._checkpoint.settings.get("draft_vocab_size") or size) < size:
            raise self._checkpoint.cannot_run("it lacks the tensor d2t")
        is_other_width = self.width != self._checkpoint.target_width
        if is_other_width or "embed_tokens.weight" in self._weights:
            self._embeddings = self._vector("embed_tokens.weight", size, self.width)
        if is_other_width or self._num_scores != size or "lm_head.weight" in self._weights:
            self._output = self._pack(self.width, {"lm_head": self._num_scores})

    def _require_tokens(self, name: str, ids: Tensor) -> None:
        if not (ids.numel() and 0 <= ids.min() <= ids.max() < self._config.vocab_size):
            raise self._checkpoint.cannot_run(f"its {name} points outside its vocabulary")

    def _take(self, name: str, *shape: int) -> Tensor:
        """Pop a tensor from the checkpoint and check its shape, which the compiled kernels trust."""
        if name not in self._weights:
            raise self._checkpoint.cannot_run(f"it lacks the tensor {name}")
        if (tensor := self._weights.pop(name)).shape != shape:
            raise self._checkpoint.cannot_run(
                f"its {name} has the shape {list(tensor.shape)}, where config.json implies {list(shape)}"
            )
        return tensor

    def _vector(self, name: str, *shape: int) -> Tensor:
        return self.backend.place(self._take(name, *shape))

    def _pack(self, inputs: int, outputs: dict[str, int]) -> Linear:
        """Fuses matrices that share an input. `outputs` has each one's rows, by its name."""
        weight = torch.cat([self._take(f"{name}.weight", rows, inputs) for name, rows in outputs.items()])
        bias = None
        if any(f"{name}.bias" in self._weights for name in outputs):
            bias = torch.cat([self._take(f"{name}.bias", rows) for name, rows in outputs.items()])
        linear = self.backend.pack(weight, bias, quantize=self._quantize)
        self._num_parameters += weight.numel()
        self._weight_bytes += linear.nbytes
        return linear

    def _input_width(self, layer: int) -> int:
        return int(self.width)

    def _take_layer(self, index: int) -> HeadLayer:
        layer, settings = f"layers.{index}", self._checkpoint.settings
        slides = [kind == "sliding_attention" for kind in getattr(self._config, "layer_types", None) or ()]
        has_window = slides[index] if any(slides) else settings.get("use_swa")
        window = (
            settings.get("swa_window_size")
            or settings.get("sliding_window")
            or getattr(self._config, "sliding_window", None)
        )
        if has_window and not window:
            raise self._checkpoint.cannot_run("it has sliding layers, and no sliding_window")
        config, attention, mlp = self._config, f"{layer}.self_attn", f"{layer}.mlp"
        width, inputs, inner = self.width, self._input_width(index), config.intermediate_size
        queries, keys = (
            config.num_attention_heads * self._head_dim,
            config.num_key_value_heads * self._head_dim,
        )
        norms = [f"{attention}.q_norm.weight", f"{attention}.k_norm.weight"]
        # SpecForge's EAGLE-3 has Llama's layers, whatever family its configuration names.
        is_qwen3 = config.model_type == "qwen3" and (
            self._checkpoint.kind != "eagle3" or "speculators_model_type" in settings
        )
        has_norms = is_qwen3 or any(name in self._weights for name in norms)
        query_norm, key_norm = (self._vector(name, self._head_dim) if has_norms else None for name in norms)
        return HeadLayer(
            attention_norm=self._vector(f"{layer}.input_layernorm.weight", width),
            query=self._pack(inputs, {f"{attention}.q_proj": queries}),
            key_value=self._pack(inputs, {f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}),
            query_norm=query_norm,
            key_norm=key_norm,
            attention_out=self._pack(queries, {f"{attention}.o_proj": width}),
            mlp_norm=self._vector(f"{layer}.post_attention_layernorm.weight", width),
            gate_up=self._pack(width, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}),
            down=self._pack(inner, {f"{mlp}.down_proj": width}),
            window=(window or 0) if has_window else 0,
        )

    def _feature_of(self, taps: Tensor) -> Tensor:
        return self._fc(taps.flatten(1))

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.backend.head_norm(x[:, None], weight, self._config.rms_norm_eps)[:, 0]

    def _in_heads(self, x: Tensor, norm: Tensor | None) -> Tensor:
        x = x.view(len(x), -1, self._head_dim)
        return x if norm is None else self.backend.head_norm(x, norm, self._config.rms_norm_eps)

    def _keys_and_values(self, layer: HeadLayer, x: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = layer.key_value(x).chunk(2, dim=1)
        return self._in_heads(keys, layer.key_norm), self._in_heads(values, None)

    def _after_attention(self, layer: HeadLayer, attended: Tensor, residual: Tensor) -> Tensor:
        x = layer.attention_out(attended.flatten(1))
        x, residual = self.backend.add_rms_norm(x, residual, layer.mlp_norm, self._config.rms_norm_eps)
        return residual + layer.down(self.backend.gated_activation(layer.gate_up(x)))

    def _in_target_vocabulary(self, logits: Tensor) -> Tensor:
        """Scatter the logits to the target's token ids, by which the shared sampling noise is indexed."""
        if self._target_ids is None:
            return logits
        whole = logits.new_full((len(logits), self.shape.vocab_size), -torch.inf)
        return whole.index_copy_(1, self._target_ids, logits)
