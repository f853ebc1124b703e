"""A batch-invariant matmul: each output is summed in the same order, however many rows there are.

cuBLAS decides by the number of rows whether to split the inner dimension. Here the split depends only on the
matrix, and every tile sums a part from its first input to its last. The norm that follows adds the parts, so
that costs no launch.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specrl.kernels.gpu.activation import gated


class Tile(NamedTuple):
    """The GPU check times others."""

    rows: int
    outputs: int
    input_bytes: int  # of each row
    warps: int
    stages: int


# By the most rows that each serves. The first is narrow, so that every multiprocessor gets some weights.
# All take the same inputs at a time, so that they round alike.
TILES = {64: Tile(64, 32, 128, 4, 6), 256: Tile(64, 128, 128, 4, 4), math.inf: Tile(128, 128, 128, 8, 3)}
ENOUGH_SUMS, MOST_SPLITS = 8192, 4  # for each row
PART_INPUTS = 256  # a part has a multiple of this


@triton.jit
def multiply_tile(
    x_ptr,
    weight_ptr,
    scale_ptr,
    rows,
    in_rows,
    outputs,
    split,
    PART: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """[rows, outputs] in float32, over one split's PART inputs. 8-bit weights have scales."""
    total = tl.zeros([rows.shape[0], outputs.shape[0]], tl.float32)
    for first in range(0, PART, BLOCK_INPUTS):
        inputs = split * PART + first + tl.arange(0, BLOCK_INPUTS)
        inside = inputs < INPUTS
        x = tl.load(x_ptr + rows[:, None] * INPUTS + inputs[None, :], in_rows[:, None] & inside[None, :], 0.0)
        in_weight = inside[:, None] & (outputs < OUTPUTS)[None, :]
        weight = tl.load(weight_ptr + outputs[None, :] * INPUTS + inputs[:, None], in_weight, 0)
        total = tl.dot(x, weight.to(x.dtype), total, input_precision="ieee")
    if scale_ptr is not None:
        total *= tl.load(scale_ptr + outputs, outputs < OUTPUTS, 0.0)[None, :]
    return total


@triton.jit(do_not_specialize=["num_tokens_ptr", "num_rows"])
def _matmul_kernel(
    x_ptr,
    weight_ptr,
    scale_ptr,
    bias_ptr,
    out_ptr,
    num_tokens_ptr,
    num_rows,
    IS_GATED: tl.constexpr,
    PART: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """If gated, the tile holds each output's gate and then its value, and gives half as many outputs."""
    # Rows vary fastest, so programs that share weights run together and read them from memory once.
    rows, split = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.program_id(2)
    outputs = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    if IS_GATED:
        outputs = outputs // 2 + outputs % 2 * (OUTPUTS // 2)
    in_rows, num_tokens = rows < num_rows, num_rows
    if num_tokens_ptr is not None:
        num_tokens = tl.load(num_tokens_ptr)
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    if tl.program_id(0) * BLOCK_ROWS < num_tokens:  # a tile of padding reads no weights
        total = multiply_tile(
            x_ptr, weight_ptr, scale_ptr, rows, in_rows, outputs, split, PART, OUTPUTS, INPUTS, BLOCK_INPUTS
        )
    if bias_ptr is not None:
        total += tl.load(bias_ptr + outputs, outputs < tl.where(split == 0, OUTPUTS, 0), 0.0)[None, :]
    WIDTH: tl.constexpr = OUTPUTS // 2 if IS_GATED else OUTPUTS
    if IS_GATED:
        gate, up = tl.split(tl.reshape(total, [BLOCK_ROWS, BLOCK_OUTPUTS // 2, 2]))
        total, outputs = gated(gate, up), tl.program_id(1) * gate.shape[1] + tl.arange(0, gate.shape[1])
    places = (split * num_rows + rows)[:, None] * WIDTH + outputs[None, :]
    tl.store(out_ptr + places, total, in_rows[:, None] & (outputs < WIDTH)[None, :])


@dataclass
class CurrentPass:
    """Shared by a back end's matrices."""

    num_tokens: Tensor | None = None  # [1]: the rows before the padding, while a stack of layers runs


@dataclass(frozen=True)
class InvariantLinear:
    weight: Tensor  # [out, in], contiguous
    scale: Tensor | None  # [out], for int8
    bias: Tensor | None
    out_dtype: torch.dtype
    current: CurrentPass

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return self._launch(x, x.new_empty(1, len(x), len(self.weight), dtype=self.out_dtype))[0]

    def gated(self, x: Tensor) -> Tensor:
        """With the gated activation of its outputs."""
        return self._launch(x, x.new_empty(1, len(x), len(self.weight) // 2))[0]

    def in_parts(self, x: Tensor) -> Tensor:
        """[splits, rows, outputs] in float32, which add up to the product."""
        outputs, inputs = self.weight.shape
        splits = min(triton.cdiv(ENOUGH_SUMS, outputs), MOST_SPLITS, triton.cdiv(inputs, PART_INPUTS))
        return self._launch(x, x.new_empty(splits, len(x), outputs, dtype=torch.float32))

    def _launch(self, x: Tensor, out: Tensor) -> Tensor:
        (outputs, inputs), (splits, rows, width) = self.weight.shape, out.shape
        tile = next(tile for most, tile in TILES.items() if rows <= most)
        part = inputs if splits == 1 else PART_INPUTS * triton.cdiv(inputs, splits * PART_INPUTS)
        if rows:
            with torch.cuda.device_of(x):
                _matmul_kernel[(triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), splits)](
                    *(x.contiguous(), self.weight, self.scale, self.bias, out, self.current.num_tokens, rows),
                    IS_GATED=width < outputs,
                    PART=part,
                    OUTPUTS=outputs,
                    INPUTS=inputs,
                    BLOCK_ROWS=tile.rows,
                    BLOCK_OUTPUTS=tile.outputs,
                    BLOCK_INPUTS=tile.input_bytes // x.element_size(),
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                )
        return out
