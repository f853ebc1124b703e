"""What all heads share: their weights, their layers, and the features that the target leaves for them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specrl.engine.errors import InputError
from specrl.engine.heads.checkpoint import HeadCheckpoint
from specrl.engine.models.base import ModelShape, PagedModel
from specrl.engine.models.decoder import Decoder, rotary_tables
from specrl.engine.models.link import Mirror
from specrl.engine.models.runner import Runner, lazy_zeros
from specrl.kernels.layout import PAGE_SIZE, Linear
from specrl.kernels.reference import Backend

NEVER = 2**30  # a position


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


class Head(PagedModel):
    """The target stores a feature for each token beside that token's keys, in the same page.

    So a feature outlives a step at depth 0, and comes back with a cached prefix or a prompt that is read
    again. The head catches up from them whenever it next drafts.
    """

    def __init__(self, checkpoint: HeadCheckpoint, backend: Backend, max_length: int, quantize: bool) -> None:
        config = self._config = checkpoint.config
        self.backend, self.capturable = backend, backend.capturable
        self._checkpoint, self._quantize, self._weights = checkpoint, quantize, checkpoint.read_weights()
        self._num_parameters = self._weight_bytes = 0
        self.width = config.hidden_size
        self._head_dim = getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        self._layers = [self._take_layer(index) for index in range(config.num_hidden_layers)]
        self._final_norm = self._vector("norm.weight")
        self._embeddings = self._optional("embed_tokens.weight")
        self._output = self._pack("lm_head") if "lm_head.weight" in self._weights else None
        offsets = self._weights.pop("d2t", None)
        self._target_ids = (
            None if offsets is None else (torch.arange(len(offsets)) + offsets).to(backend.device)
        )
        if self._target_ids is not None:
            self._require_tokens("d2t", self._target_ids)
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
        self._fc = self._pack("fc")  # it runs in the target's pass, and so is not in the shape
        rotary = LlamaRotaryEmbedding(config)
        self._cos, self._sin = rotary_tables(rotary, max_length, self._head_dim, backend.device)
        rotated = (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1)
        if self._weights or config.hidden_act != "silu" or rotated != 1:
            unknown = (
                f"the tensor {min(self._weights)}" if self._weights else "its activation or rotary embedding"
            )
            raise InputError(
                f"{checkpoint.name} is a variant of {checkpoint.kind} that the built-in engine cannot run: "
                f"it has no place for {unknown}. Use --engine vllm."
            )

    def _take_own_weights(self) -> None:
        """Those of its kind."""

    def _require_tokens(self, name: str, ids: Tensor) -> None:
        if not 0 <= ids.min() <= ids.max() < self._config.vocab_size:
            raise InputError(
                f"The {name} of {self._checkpoint.name} points outside its vocabulary. Download it again."
            )

    def _take(self, name: str) -> Tensor:
        if name not in self._weights:
            raise InputError(f"The head {self._checkpoint.name} lacks the tensor {name}. Download it again.")
        return self._weights.pop(name)

    def _vector(self, name: str) -> Tensor:
        return self.backend.place(self._take(name))

    def _optional(self, name: str) -> Tensor | None:
        return self._vector(name) if name in self._weights else None

    def _pack(self, *names: str) -> Linear:
        """Fuses matrices that share an input."""
        weight = torch.cat([self._take(f"{name}.weight") for name in names])
        has_bias = f"{names[0]}.bias" in self._weights
        bias = torch.cat([self._take(f"{name}.bias") for name in names]) if has_bias else None
        linear = self.backend.pack(weight, bias, quantize=self._quantize)
        self._num_parameters += weight.numel()
        self._weight_bytes += linear.nbytes
        return linear

    def _take_layer(self, index: int) -> HeadLayer:
        layer, settings = f"layers.{index}", self._checkpoint.settings
        slides = [kind == "sliding_attention" for kind in getattr(self._config, "layer_types", None) or ()]
        has_window = slides[index] if any(slides) else settings.get("use_swa")
        window = (
            settings.get("swa_window_size")
            or settings.get("sliding_window")
            or getattr(self._config, "sliding_window", None)
        )
        return HeadLayer(
            attention_norm=self._vector(f"{layer}.input_layernorm.weight"),
            query=self._pack(f"{layer}.self_attn.q_proj"),
            key_value=self._pack(f"{layer}.self_attn.k_proj", f"{layer}.self_attn.v_proj"),
            query_norm=self._optional(f"{layer}.self_attn.q_norm.weight"),
            key_norm=self._optional(f"{layer}.self_attn.k_norm.weight"),
            attention_out=self._pack(f"{layer}.self_attn.o_proj"),
            mlp_norm=self._vector(f"{layer}.post_attention_layernorm.weight"),
            gate_up=self._pack(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
            down=self._pack(f"{layer}.mlp.down_proj"),
            window=(window or 0) if has_window else 0,
        )

    @property
    def page_bytes(self) -> int:
        return super().page_bytes + PAGE_SIZE * int(self.width) * self.backend.dtype.itemsize

    def attach(self, target: Runner) -> None:
        decoder, texts = target.model, target.texts
        assert isinstance(decoder, Decoder)
        self._embed_from = decoder.embeddings if self._embeddings is None else self._embeddings
        self._score_with = self._output or decoder.head
        self._target_table = target.pages.table.device
        self._features = lazy_zeros(((target.pages.pool.num_pages + 1) * PAGE_SIZE, self.width), self.backend)
        # By slot, the tokens that have a feature. What follows them is being drafted.
        self.known = Mirror(texts.link, (texts.num_slots + 1,), np.int32)
        self.known.put(texts.num_slots, NEVER)
        decoder.hand_out(self._checkpoint.taps, self._keep_features)

    def _keep_features(self, taps: Tensor, places: Tensor) -> None:
        self._features[places] = self._feature_of(taps)

    def _feature_of(self, taps: Tensor) -> Tensor:
        """[T, taps, target's width] to [T, width]."""
        return self._fc(taps.flatten(1))

    def _features_at(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self._features[
            self._target_table[slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        ]

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._embed_from[tokens].to(self.backend.dtype)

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
        """The noise that drafter and target share goes by the target's ids."""
        if self._target_ids is None:
            return logits
        whole = logits.new_full((len(logits), self.shape.vocab_size), -torch.inf)
        return whole.index_copy_(1, self._target_ids, logits)
