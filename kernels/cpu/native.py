"""Python's side of the C kernels: packing weights and passing pointers."""

import ctypes
from ctypes import byref, c_float, c_int32, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specrl.kernels.cpu.huge_pages import empty_on_huge_pages
from specrl.kernels.layout import RaggedBatch

_INT8_DOT, _BFLOAT16_DOT = torch.uint8, torch.int16  # the types that those formats' bits are viewed as
_FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.int8, _INT8_DOT, _BFLOAT16_DOT)
_AMX_ROUNDED, _AMX_SPLIT = len(_FORMATS), len(_FORMATS) + 1
_BLOCK, _PLANES = 16, 8
_PLANE_GAP = 576  # bytes; or all planes would compete for the same sets of the caches


def struct(*groups: tuple[Any, str]) -> type[ctypes.Structure]:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


Matrix = struct((c_void_p, "data scale bias"), (c_int64, "plane_bytes"), (c_int32, "inputs outputs format"))
_Batch = struct(
    (c_void_p, "positions slots query_starts context_lengths page_table"),
    (c_int32, "tokens sequences max_pages max_query"),
)
_Attention = struct(
    (c_void_p, "q keys values out"), (c_int32, "q_stride heads kv_heads head_dim window"), (c_float, "scale")
)


def pointer(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


def describe(batch: RaggedBatch) -> Any:
    tensors = (batch.positions, batch.slots, batch.query_starts, batch.context_lengths, batch.page_table)
    if not all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in tensors):
        raise ValueError("A ragged batch holds contiguous int32 tensors.")
    sizes = (len(batch.positions), *batch.page_table.shape, batch.max_query)
    return byref(_Batch(*map(pointer, tensors), *sizes))


def narrowest(weight: Tensor) -> Tensor:
    """`weight` in 16 bits if that loses nothing, else in float32."""
    if weight.dtype in (torch.bfloat16, torch.float16):
        return weight
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(weight.to(dtype).to(weight.dtype), weight):
            return weight.to(dtype)
    return weight.float()


def _in_planes(weight: Tensor, lanes: int, count: int) -> Tensor:
    """[planes, the rest], as matrix.h describes it. The outputs fill whole panels already."""
    inputs_per_line = {_INT8_DOT: 4, _BFLOAT16_DOT: 2}.get(weight.dtype, 1)
    if padding := -weight.shape[1] % (_BLOCK * inputs_per_line):
        weight = F.pad(weight, (0, padding))
    lines = weight.reshape(len(weight) // (2 * lanes), 2, lanes, -1, count, inputs_per_line)
    dealt = lines.permute(4, 0, 3, *((2, 1) if weight.dtype == torch.bfloat16 else (1, 2)), 5)
    size = dealt[0].numel()
    planes = empty_on_huge_pages((count, size + _PLANE_GAP // weight.itemsize), weight.dtype)[:, :size]
    planes.view(dealt.shape).copy_(dealt)
    return planes


class NativeLinear:
    """A matrix for matmul.h."""

    def __init__(
        self,
        library: ctypes.CDLL,
        weight: Tensor,
        bias: Tensor | None,
        *,
        quantize: bool = False,
        in_bfloat16: bool = False,
    ) -> None:
        self._library = library
        self._outputs, self._inputs = weight.shape
        lanes = library.lanes()
        padding = -self._outputs % (4 * lanes)  # kernels read two panels at a time
        scale = None
        if quantize:
            scale = weight.abs().amax(1).float().clamp(min=1e-30) / 127
            weight = (weight / scale[:, None]).round_().to(torch.int8)
            if library.has_integer_dots():
                weight = weight.view(_INT8_DOT).bitwise_xor_(128)
        else:
            weight = weight.bfloat16() if in_bfloat16 else narrowest(weight)
        with_amx = weight.dtype == torch.bfloat16 and library.has_amx()
        if weight.dtype == torch.bfloat16 and (in_bfloat16 or with_amx):
            weight = weight.view(_BFLOAT16_DOT)
        if padding:
            weight = F.pad(weight, (0, 0, 0, padding))
        self._data = _in_planes(weight, lanes, _BLOCK if with_amx else _PLANES)
        self._scale, self._bias = (
            None if x is None else F.pad(x.float(), (0, padding)) for x in (scale, bias)
        )
        pointers = map(pointer, (self._data, self._scale, self._bias))
        plane_bytes = self._data.stride(0) * weight.itemsize
        kind = (_AMX_ROUNDED if in_bfloat16 else _AMX_SPLIT) if with_amx else _FORMATS.index(weight.dtype)
        self.matrix = Matrix(*pointers, plane_bytes, self._inputs, self._outputs, kind)

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float().contiguous()
        if x.shape[1:] != (self._inputs,):
            raise ValueError(f"Expected [tokens, {self._inputs}], got {list(x.shape)}.")
        out = x.new_empty(len(x), self._outputs)
        self._library.matmul(byref(self.matrix), pointer(x), len(x), pointer(out), torch.get_num_threads())
        return out


def attention(
    library: ctypes.CDLL,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: RaggedBatch,
    scale: float,
    window: int,
) -> Tensor:
    q = q.contiguous()
    out = torch.empty_like(q)
    sizes = (q.shape[1] * q.shape[2], q.shape[1], keys.shape[1], q.shape[2], window)
    arguments = _Attention(*map(pointer, (q, keys, values, out)), *sizes, scale)
    library.attention(byref(arguments), describe(batch), torch.get_num_threads())
    return out


def sample(library: ctypes.CDLL, logits: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
    stride, step = logits.stride()
    if logits.dtype != torch.float32 or step != 1:
        return sample(library, logits.float().clone(memory_format=torch.contiguous_format), keys)
    rows, vocab = logits.shape
    tokens, shares = torch.from_numpy(np.empty(rows, np.int64)), torch.from_numpy(np.empty(rows, np.float32))
    results = None if keys is None else keys.data_ptr(), tokens.data_ptr(), shares.data_ptr()
    _sampler(library)(logits.data_ptr(), stride, rows, vocab, *results, torch.get_num_threads())
    return tokens, shares


@cache
def _sampler(library: ctypes.CDLL) -> Any:
    """With its types declared, a call takes plain numbers, and half the time."""
    library.sample.argtypes = c_void_p, c_int64, c_int32, c_int32, c_void_p, c_void_p, c_void_p, c_int32
    return library.sample


def keep_likeliest(library: ctypes.CDLL, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    limits = top_k.long().contiguous(), top_p.float().contiguous()
    library.keep_likeliest(
        pointer(scores),
        c_int64(scores.stride(0)),
        *scores.shape,
        *map(pointer, limits),
        torch.get_num_threads(),
    )
