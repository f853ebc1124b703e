"""Python's side of the C kernels: packing weights and passing pointers."""

import ctypes
from ctypes import byref, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specrl.kernels.cpu.huge_pages import empty_on_huge_pages
from specrl.kernels.layout import RaggedBatch
from specrl.kernels.quantisation import as_int8, by_rows

# matrix.h describes them.
Format = IntEnum(
    "Format",
    "FLOAT32 BFLOAT16 FLOAT16 INT8 INT8_DOT INT8_PAIRS INT16_PAIRS BFLOAT16_DOT "
    "AMX_ROUNDED AMX_SPLIT AMX_INT8",
    start=0,
)
_FLOATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}
_BLOCK, _PLANES, _SPAN_INPUTS = 16, 8, 256
_INT16_NORM = 65_000  # of a span of weights; activations.h says why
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
    (c_void_p, "q keys values out"),
    (c_int32, "q_stride heads kv_heads head_dim window is_half"),
    (c_float, "scale"),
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


def _as_int16(weight: Tensor) -> tuple[Tensor, Tensor]:
    spans = F.pad(weight.float(), (0, -weight.shape[1] % _SPAN_INPUTS)).view(len(weight), -1, _SPAN_INPUTS)
    scale = torch.maximum(spans.norm(dim=2).amax(1) / _INT16_NORM, weight.abs().amax(1).float() / 32_767)
    scale.clamp_(min=1e-30)
    return (weight / scale[:, None]).round_().to(torch.int16), scale


def _as_rotated_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each block of 64 inputs undoes the Hadamard transform that activations.h applies."""
    inverse = reduce(torch.kron, [torch.tensor([[0.5, 0.5], [0.5, -0.5]])] * 6)
    blocks = F.pad(weight.float(), (0, -weight.shape[1] % 64)).reshape(-1, 64)
    return as_int8((blocks @ inverse).view(len(weight), -1))


def _in_16_octaves(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Scaled by a power of two into [2^-15, 2). Only weights that are raised to 2^-15 change."""
    scale = weight.abs().amax(1).float().log2().floor().exp2()
    scaled = weight / scale.clamp(min=2**-126).bfloat16()[:, None]
    return scaled.abs().clamp_(min=2**-15).copysign_(scaled), scale


def _in_12_bits(lines: Tensor) -> Tensor:
    """From bfloat16 [..., 2, lanes, 2] to each line's bytes."""
    low, high = lines.contiguous().view(torch.int16).flatten(-2).unbind(-2)
    words, rest = low & ~0x7800 | (high & 0x0780) << 4, high >> 8 & 0x80 | high & 0x7F
    return torch.cat([words.view(torch.uint8), rest.to(torch.uint8)], -1)


def _encoded(library: ctypes.CDLL, weight: Tensor, arithmetic: str) -> tuple[Format, Tensor, Tensor | None]:
    """The weights as they are stored, and each output's scale if they have one."""
    if arithmetic == "int8":
        if not library.has_integer_dots():
            return Format.INT8_PAIRS if library.has_int16_dots() else Format.INT8, *as_int8(weight)
        weight, scale = by_rows(_as_rotated_int8, weight)
        if library.has_amx():
            return Format.AMX_INT8, weight, scale
        return Format.INT8_DOT, weight.view(torch.uint8).bitwise_xor_(128), scale
    if arithmetic == "int16":
        return Format.INT16_PAIRS, *by_rows(_as_int16, weight)
    if arithmetic == "bfloat16" and library.has_amx():
        return Format.AMX_ROUNDED, weight.bfloat16(), None
    if arithmetic == "bfloat16":
        return Format.BFLOAT16_DOT, *by_rows(_in_16_octaves, weight.bfloat16())
    kind = _FLOATS[(weight := narrowest(weight)).dtype]
    return Format.AMX_SPLIT if kind == Format.BFLOAT16 and library.has_amx() else kind, weight, None


def _in_planes(weight: Tensor, lanes: int, kind: Format) -> Tensor:
    """[planes, the rest], as matrix.h describes it. The outputs fill whole panels already."""
    inputs_per_line = (
        4 if kind in (Format.INT8_DOT, Format.AMX_INT8) else 2 if kind >= Format.INT8_PAIRS else 1
    )
    count = _BLOCK if kind >= Format.AMX_ROUNDED else _PLANES
    if padding := -weight.shape[1] % (_BLOCK * inputs_per_line):
        weight = F.pad(weight, (0, padding))
    lines = weight.reshape(len(weight) // (2 * lanes), 2, lanes, -1, count, inputs_per_line)
    dealt = lines.permute(4, 0, 3, *((2, 1) if kind == Format.BFLOAT16 else (1, 2)), 5)
    if kind == Format.BFLOAT16_DOT:
        dealt = torch.stack([_in_12_bits(plane) for plane in dealt])
    size = dealt[0].numel()
    planes = empty_on_huge_pages((count, size + _PLANE_GAP // dealt.itemsize), dealt.dtype)[:, :size]
    planes.view(dealt.shape).copy_(dealt)
    return planes


class NativeLinear:
    """A matrix for matmul.h. `arithmetic` is float32, bfloat16, int16 or int8."""

    def __init__(
        self, library: ctypes.CDLL, weight: Tensor, bias: Tensor | None, arithmetic: str = "float32"
    ) -> None:
        self._library = library
        self._outputs, self._inputs = weight.shape
        kind, weight, scale = _encoded(library, weight, arithmetic)
        if padding := -self._outputs % (4 * library.lanes()):  # kernels read two panels at a time
            weight = F.pad(weight, (0, 0, 0, padding))
        self._data = _in_planes(weight, library.lanes(), kind)
        self._scale, self._bias = (
            None if x is None else F.pad(x.float(), (0, padding)) for x in (scale, bias)
        )
        pointers = map(pointer, (self._data, self._scale, self._bias))
        plane_bytes = self._data.stride(0) * self._data.itemsize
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
    sizes = (q.shape[1] * q.shape[2], q.shape[1], keys.shape[1], q.shape[2], window, keys.itemsize == 2)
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
