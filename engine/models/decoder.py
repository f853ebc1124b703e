"""A lean decoder for the Llama, Mistral, Qwen2 and Qwen3 families."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specrl.engine.models.base import Model, ModelShape
from specrl.engine.models.residency import release
from specrl.kernels.layout import KVCache, Layer, Linear, RaggedBatch, Stack, Taps
from specrl.kernels.reference import Backend

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def is_lean(config: Any) -> bool:
    """Whether `Decoder` computes exactly this transformers configuration."""
    return config.model_type in FAMILIES and config.hidden_act == "silu"


def _window(config: Any, layer: int) -> int:
    kinds = getattr(config, "layer_types", None)
    slides = config.model_type == "mistral" or (kinds is not None and kinds[layer] == "sliding_attention")
    return (config.sliding_window or 0) if slides else 0


def rotary_tables(rotary: Any, max_length: int, head_dim: int, device: torch.device) -> list[Tensor]:
    """Cosines and sines [max_length, head_dim / 2]. transformers' own module knows every scaling scheme."""
    positions = torch.arange(max_length, device=rotary.inv_freq.device)[None]
    tables = rotary(positions.float(), positions)
    return [table[0, :, : head_dim // 2].contiguous().to(device) for table in tables]


class Decoder(Model):
    """Takes its weights out of a transformers model, which is left empty."""

    def __init__(self, source: Any, backend: Backend, max_length: int, *, quantize: bool = False) -> None:
        config, body = source.config, source.model
        self.backend = backend
        self.capturable = backend.capturable
        self._quantize = quantize
        self._listener: tuple[tuple[int, ...], Callable[[Tensor, Tensor], None]] | None = None
        self._num_parameters = self._weight_bytes = 0
        self.embeddings = body.embed_tokens.weight.detach().to(backend.device, copy=True)
        release([body.embed_tokens.weight])
        self.head = self._pack(source.lm_head, is_head=True)
        layers = [self._take_layer(layer, _window(config, index)) for index, layer in enumerate(body.layers)]
        head_dim = body.layers[0].self_attn.head_dim
        cos, sin = rotary_tables(body.rotary_emb, max_length, head_dim, backend.device)
        self.stack = Stack(
            layers=layers,
            final_norm=self._vector(body.norm),
            cos=cos,
            sin=sin,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            mlp_width=config.intermediate_size,
            eps=config.rms_norm_eps,
        )
        self.shape = ModelShape(
            vocab_size=len(self.embeddings),
            max_length=max_length,
            num_layers=len(layers),
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            num_parameters=self._num_parameters,
            weight_bytes=self._weight_bytes,
        )

    def _vector(self, norm: Any) -> Tensor:
        # A copy, so that nothing keeps the checkpoint's file mapped.
        return self.backend.place(norm.weight).clone()

    def _pack(self, *modules: Any, is_head: bool = False) -> Linear:
        """Fuse modules that share an input, and free them so that only one is ever held twice."""
        parts = [module.weight.detach() for module in modules]
        weight = torch.cat(parts)
        release(parts)
        bias = None if modules[0].bias is None else torch.cat([module.bias.detach() for module in modules])
        for module in modules:
            module.weight = None
        linear = self.backend.pack(weight, bias, quantize=self._quantize, is_head=is_head)
        self._num_parameters += weight.numel()
        self._weight_bytes += linear.nbytes
        return linear

    def _take_layer(self, layer: Any, window: int) -> Layer:
        attention, mlp = layer.self_attn, layer.mlp
        has_head_norms = hasattr(attention, "q_norm")
        return Layer(
            attention_norm=self._vector(layer.input_layernorm),
            qkv=self._pack(attention.q_proj, attention.k_proj, attention.v_proj),
            query_norm=self._vector(attention.q_norm) if has_head_norms else None,
            key_norm=self._vector(attention.k_norm) if has_head_norms else None,
            attention_out=self._pack(attention.o_proj),
            mlp_norm=self._vector(layer.post_attention_layernorm),
            gate_up=self._pack(mlp.gate_proj, mlp.up_proj),
            down=self._pack(mlp.down_proj),
            window=window,
        )

    def hand_out(self, layers: tuple[int, ...], receive: Callable[[Tensor, Tensor], None]) -> None:
        """Each later pass calls `receive` with these layers' inputs and its tokens' places in the cache."""
        self._listener = layers, receive

    def forward(self, tokens: Tensor, batch: RaggedBatch, cache: KVCache, rows: Tensor) -> Tensor:
        x = self.embeddings[tokens].to(self.backend.dtype)
        if self._listener is None:
            return self.head(self.backend.run_stack(self.stack, x, cache, batch)[rows])
        layers, receive = self._listener
        taps = Taps(layers, x.new_empty(len(x), len(layers), x.shape[1]))
        states = self.backend.run_stack(self.stack, x, cache, batch, taps)
        receive(taps.states, batch.slots)
        return self.head(states[rows])
