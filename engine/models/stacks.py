"""Takes a transformers model's layers apart, into the packed matrices that a back end runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specrl.engine.models.base import ModelShape
from specrl.engine.models.families import HYBRIDS
from specrl.engine.models.residency import release
from specrl.engine.models.updates import Updater
from specrl.kernels.layout import (
    Attention,
    DeltaNet,
    DeltaShape,
    Experts,
    GroupedLinear,
    Layer,
    Linear,
    Mlp,
    Stack,
)
from specrl.kernels.reference import Backend


def _window(config: Any, layer: int) -> int:
    kinds = getattr(config, "layer_types", None)
    slides = (
        kinds[layer] == "sliding_attention"
        if kinds
        else config.model_type in ("mistral", "mixtral", "qwen3_moe")
    )
    return (config.sliding_window or 0) if slides or config.model_type == "mistral" else 0


def rotary_tables(rotary: Any, max_length: int, device: torch.device) -> list[Tensor]:
    """Cosines and sines [max_length, rotated dimensions / 2]. transformers knows every scaling scheme."""
    positions = torch.arange(max_length, device=rotary.inv_freq.device)[None]
    tables = rotary(positions.float(), positions)
    return [table[0, :, : table.shape[2] // 2].contiguous().to(device) for table in tables]


class StackBuilder:
    """Each module is left empty once it is taken, so that only one matrix is ever held twice."""

    def __init__(
        self, config: Any, backend: Backend, *, quantize: bool = False, updater: Updater | None = None
    ) -> None:
        self._updater = updater
        self._config, self._backend, self._quantize = config, backend, quantize
        self._is_hybrid = config.model_type in HYBRIDS
        self._num_parameters = self._weight_bytes = self._expert_bytes = 0

    def stack(self, body: Any, max_length: int) -> Stack:
        config = self._config
        head_dim = next(layer.self_attn.head_dim for layer in body.layers if hasattr(layer, "self_attn"))
        layers = [self._layer(layer, _window(config, index)) for index, layer in enumerate(body.layers)]
        cos, sin = rotary_tables(body.rotary_emb, max_length, self._backend.device)
        heads = config.num_attention_heads, config.num_key_value_heads
        return Stack(layers, self.norm(body.norm.weight), cos, sin, *heads, head_dim, config.rms_norm_eps)

    def shape(self, stack: Stack, vocab_size: int) -> ModelShape:
        """With all that has been packed so far."""
        deltas = [layer.mixer.shape for layer in stack.layers if isinstance(layer.mixer, DeltaNet)]
        return ModelShape(
            *(
                vocab_size,
                len(stack.cos),
                len(stack.layers) - len(deltas),
                stack.num_kv_heads,
                stack.head_dim,
            ),
            *(self._num_parameters, self._weight_bytes, self._expert_bytes),
            recurrent_layers=len(deltas),
            delta=deltas[0] if deltas else None,
        )

    def _held(self, parameter: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        held = convert(parameter.detach())
        if self._updater:
            self._updater.hold(parameter, lambda new: held.copy_(convert(new)))
        return held

    def _floats(self, values: Tensor) -> Tensor:
        """A copy, so that nothing keeps the checkpoint's file mapped."""
        return values.to(self._backend.device, torch.float32, copy=True).contiguous()

    def norm(self, weight: Tensor) -> Tensor:
        """Qwen3.5 stores a norm's weight less 1, and 16 bits would round the sum."""
        return self._held(
            weight, lambda x: 1 + self._floats(x) if self._is_hybrid else self._backend.place(x).clone()
        )

    def pack(
        self, *modules: Any, is_head: bool = False, is_router: bool = False, order: Tensor | None = None
    ) -> Linear:
        """Fuse modules that share an input. `order` rearranges their outputs."""
        parts = [module.weight.detach() for module in modules]
        weight = torch.cat(parts)
        release(parts)
        has_bias = getattr(modules[0], "bias", None) is not None
        bias = torch.cat([module.bias.detach() for module in modules]) if has_bias else None
        if order is not None:
            weight, bias = weight[order], None if bias is None else bias[order]
        quantize = self._quantize and not is_router  # which is small, and whose near-ties matter
        pack = partial(self._backend.pack, quantize=quantize, is_head=is_head or is_router)
        linear = pack(weight, bias)
        if self._updater:
            self._updater.hold_matrix(linear, modules, pack, order)
        for module in modules:
            module.weight = None
        self._num_parameters += weight.numel()
        self._weight_bytes += linear.nbytes
        return linear

    def _layer(self, layer: Any, window: int) -> Layer:
        is_recurrent = hasattr(layer, "linear_attn")
        return Layer(
            self.norm(layer.input_layernorm.weight),
            self._delta_net(layer.linear_attn) if is_recurrent else self._attention(layer.self_attn, window),
            self.norm(layer.post_attention_layernorm.weight),
            self._experts(layer.mlp) if hasattr(layer.mlp, "experts") else self._mlp(layer.mlp),
        )

    def _attention(self, attention: Any, window: int) -> Attention:
        order, norms = None, [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        if self._is_hybrid:  # each head's gate follows its query, and goes after the values here
            queries, others = len(attention.q_proj.weight), 2 * len(attention.k_proj.weight)
            query, gate = torch.arange(queries).view(-1, 2, attention.head_dim).unbind(1)
            order = torch.cat([query.flatten(), queries + torch.arange(others), gate.flatten()])
        query_norm, key_norm = (None if norm is None else self.norm(norm.weight) for norm in norms)
        qkv = self.pack(attention.q_proj, attention.k_proj, attention.v_proj, order=order)
        return Attention(qkv, query_norm, key_norm, self.pack(attention.o_proj), window, self._is_hybrid)

    def _delta_net(self, net: Any) -> DeltaNet:
        return DeltaNet(
            DeltaShape(
                net.num_k_heads, net.num_v_heads, net.head_k_dim, net.head_v_dim, net.conv_kernel_size
            ),
            projections=self.pack(net.in_proj_qkv, net.in_proj_b, net.in_proj_a, net.in_proj_z),
            convolution=self._held(net.conv1d.weight, lambda x: self._floats(x[:, 0].flip(1).T)),
            decay_rate=self._held(net.A_log, lambda x: self._floats(x).exp()),
            decay_bias=self._held(net.dt_bias, self._floats),
            norm=self._held(net.norm.weight, self._floats),
            out=self.pack(net.out_proj),
        )

    def _mlp(self, mlp: Any) -> Mlp:
        return Mlp(self.pack(mlp.gate_proj, mlp.up_proj), self.pack(mlp.down_proj))

    def _experts(self, block: Any) -> Experts:
        router, shared = block.gate, getattr(block, "shared_expert", None)
        count, top_k = len(router.weight), router.top_k
        return Experts(
            count,
            top_k,
            getattr(router, "norm_topk_prob", True),
            self.pack(router, *[block.shared_expert_gate] if shared else [], is_router=True),
            self._grouped(block.experts, "gate_up_proj", top_k / count),
            self._grouped(block.experts, "down_proj", top_k / count),
            self._mlp(shared) if shared else None,
        )

    def _grouped(self, experts: Any, name: str, share: float) -> GroupedLinear:
        """A token is multiplied by `share` of them."""
        weights = getattr(experts, name).detach()
        pack = partial(self._backend.pack_experts, quantize=self._quantize)
        grouped = pack(weights)
        if self._updater:
            self._updater.hold(
                getattr(experts, name), lambda new: self._backend.overwrite(grouped, pack(new))
            )
        setattr(experts, name, None)
        release([weights])
        self._num_parameters += round(share * weights.numel())
        self._weight_bytes += round(share * grouped.nbytes)
        self._expert_bytes += round((1 - share) * grouped.nbytes)
        return grouped
