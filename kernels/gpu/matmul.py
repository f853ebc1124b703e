"""A batch-invariant matmul: each output is summed in the same order, however many rows there are.

cuBLAS picks its tiles, and whether to split the inner dimension, by the number of rows. This has one tile.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

# Narrow, so that a pass of few tokens still gives every multiprocessor of an H100 a share of the weights.
BLOCK_ROWS, BLOCK_OUTPUTS = 64, 32
BLOCK_BYTES = 256  # of each row's inputs


@triton.jit
def multiply_tile(
    x_ptr,
    weight_ptr,
    rows,
    in_rows,
    outputs,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """[rows, outputs] in float32, summed from the first input to the last."""
    total = tl.zeros([rows.shape[0], outputs.shape[0]], tl.float32)
    for first in range(0, INPUTS, BLOCK_INPUTS):
        inputs = first + tl.arange(0, BLOCK_INPUTS)
        inside = inputs < INPUTS
        x = tl.load(x_ptr + rows[:, None] * INPUTS + inputs[None, :], in_rows[:, None] & inside[None, :], 0.0)
        in_weight = inside[:, None] & (outputs < OUTPUTS)[None, :]
        weight = tl.load(weight_ptr + outputs[None, :] * INPUTS + inputs[:, None], in_weight, 0.0)
        total = tl.dot(x, weight, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _matmul_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    num_rows,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    # Rows vary fastest, so programs that share weights run together and read them from memory once.
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    outputs = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    in_rows, in_outputs = rows < num_rows, (outputs < OUTPUTS)[None, :]
    total = multiply_tile(x_ptr, weight_ptr, rows, in_rows, outputs, OUTPUTS, INPUTS, BLOCK_INPUTS)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + outputs[None, :], in_outputs, 0.0).to(tl.float32)
    tl.store(out_ptr + rows[:, None] * OUTPUTS + outputs[None, :], total, in_rows[:, None] & in_outputs)


@dataclass(frozen=True)
class InvariantLinear:
    weight: Tensor  # [out, in], contiguous
    bias: Tensor | None
    out_dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self.weight.shape
        out = x.new_empty(len(x), outputs, dtype=self.out_dtype)
        if len(x):
            with torch.cuda.device_of(x):
                _matmul_kernel[(triton.cdiv(len(x), BLOCK_ROWS), triton.cdiv(outputs, BLOCK_OUTPUTS))](
                    x.contiguous(),
                    self.weight,
                    self.bias,
                    out,
                    len(x),
                    OUTPUTS=outputs,
                    INPUTS=inputs,
                    BLOCK_ROWS=BLOCK_ROWS,
                    BLOCK_OUTPUTS=BLOCK_OUTPUTS,
                    BLOCK_INPUTS=BLOCK_BYTES // x.element_size(),
                    num_warps=4,
                    num_stages=4,
                )
        return out
