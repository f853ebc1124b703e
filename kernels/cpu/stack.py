"""Python's side of `run_stack`: a whole decoder, described to the C kernels once."""

import ctypes
from ctypes import POINTER, byref, c_float, c_int32, c_int64, c_void_p
from typing import Any, cast

import torch
from torch import Tensor

from specrl.kernels.cpu.native import Matrix, NativeLinear, describe, pointer, struct
from specrl.kernels.layout import Attention, Experts, KVCache, Layer, Linear, Mlp, RaggedBatch, Stack, Taps
from specrl.kernels.reference import LinearList

_Mlp = struct((Matrix, "gate_up down"))
_Experts = struct((Matrix, "router"), (POINTER(_Mlp), "each"), (c_int32, "count top_k normalises"))
_DeltaNet = struct(
    (c_void_p, "convolution decay_rate decay_bias norm"),
    (c_int32, "key_heads value_heads key_dim value_dim taps"),
)
_Layer = struct(
    (Matrix, "inputs out"),
    (c_void_p, "mixer_norm mlp_norm query_norm key_norm"),
    (POINTER(_DeltaNet), "delta"),
    (POINTER(_Experts), "experts"),
    (_Mlp, "mlp"),
    (c_int32, "window is_gated"),
)
_Stack = struct(
    (POINTER(_Layer), "layers"),
    (c_void_p, "final_norm cos sin"),
    (c_int32, "num_layers hidden heads kv_heads head_dim rotated_half wide narrow"),
    (c_float, "eps"),
)
_Cache = struct(
    (c_void_p, "keys values states recent"),
    (c_int64, "pages_size states_size recent_size"),
    (c_int32, "ring is_half"),
)
_Taps = struct((POINTER(c_int32), "layers"), (c_void_p, "states"), (c_int32, "count"))


def is_native(stack: Stack) -> bool:
    """Whether the C kernels can run it, given that they can run its attention."""
    mixers = [layer.mixer for layer in stack.layers]
    return isinstance(mixers[0].out, NativeLinear) and all(
        isinstance(mixer, Attention) or mixer.shape.key_dim % 16 == mixer.shape.value_dim % 16 == 0
        for mixer in mixers
    )


class NativeStack:
    """A Stack of NativeLinears, run in one call."""

    def __init__(self, library: ctypes.CDLL, stack: Stack) -> None:
        self._library = library
        self._stack = stack  # keeps alive what the pointers point to
        self._wide = self._narrow = 0
        layers = list(map(self._layer, stack.layers))
        self._struct = _Stack(
            (_Layer * len(layers))(*layers),
            *map(pointer, (stack.final_norm, stack.cos, stack.sin)),
            *(len(layers), len(stack.final_norm), stack.num_heads, stack.num_kv_heads, stack.head_dim),
            *(stack.cos.shape[1], self._wide, self._narrow, stack.eps),
        )

    def _matrix(self, linear: Linear) -> Any:
        matrix = cast(NativeLinear, linear).matrix
        self._wide, self._narrow = max(self._wide, matrix.outputs), max(self._narrow, matrix.inputs)
        return matrix

    def _mlp(self, mlp: Mlp) -> Any:
        return _Mlp(self._matrix(mlp.gate_up), self._matrix(mlp.down))

    def _layer(self, layer: Layer) -> Any:
        mixer, mlp = layer.mixer, layer.mlp
        own = _Layer(
            out=self._matrix(mixer.out),
            mixer_norm=pointer(layer.mixer_norm),
            mlp_norm=pointer(layer.mlp_norm),
        )
        if isinstance(mixer, Attention):
            own.inputs, own.window, own.is_gated = self._matrix(mixer.qkv), mixer.window, mixer.is_gated
            own.query_norm, own.key_norm = pointer(mixer.query_norm), pointer(mixer.key_norm)
        else:
            vectors = map(pointer, (mixer.convolution, mixer.decay_rate, mixer.decay_bias, mixer.norm))
            own.inputs, own.delta = (
                self._matrix(mixer.projections),
                ctypes.pointer(_DeltaNet(*vectors, *mixer.shape)),
            )
        if isinstance(mlp, Experts):
            matrices = (cast(LinearList, grouped).linears for grouped in (mlp.gate_up, mlp.down))
            each = (_Mlp * mlp.count)(*map(self._mlp, map(Mlp, *matrices)))
            own.experts = ctypes.pointer(
                _Experts(self._matrix(mlp.router), each, mlp.count, mlp.top_k, mlp.normalises)
            )
        if dense := mlp.shared if isinstance(mlp, Experts) else mlp:
            own.mlp = self._mlp(dense)
        return own

    def __call__(self, x: Tensor, cache: KVCache, batch: RaggedBatch, taps: Taps | None) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        wide, narrow = x.new_empty(len(x), self._wide), x.new_empty(len(x), self._narrow)
        out, tapped = torch.empty_like(x), taps.layers if taps else ()
        parts = cache.keys, cache.values, cache.states, cache.recent
        sizes = [cache.keys.stride(0)]
        if cache.states is not None and cache.recent is not None:
            sizes += cache.states.stride(0), cache.recent.stride(0), cache.recent.shape[2]
        self._library.run_stack(
            byref(self._struct),
            describe(batch),
            *map(pointer, (batch.state_plan, x)),
            byref(_Cache(*map(pointer, parts), *sizes, is_half=cache.keys.itemsize == 2)),
            *map(pointer, (wide, narrow, out)),
            byref(
                _Taps((c_int32 * len(tapped))(*tapped), pointer(taps.states if taps else None), len(tapped))
            ),
            torch.get_num_threads(),
        )
        return out
