"""The gated activation, `silu(gate) * up`."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024  # four warps, with one 16-byte load per thread and half in 16 bits


@triton.jit
def sigmoid(x):
    """In a form that cannot overflow."""
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1.0 + decay)


@triton.jit
def gated(gate, up):
    return gate * sigmoid(gate) * up


@triton.jit
def _gated_activation_kernel(gate_up_ptr, out_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate_ptrs = gate_up_ptr + token * 2 * WIDTH + columns
    gate = tl.load(gate_ptrs, inside, 0.0).to(tl.float32)
    up = tl.load(gate_ptrs + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, gated(gate, up), inside)


def gated_activation(gate_up: Tensor) -> Tensor:
    num_tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    grid = (num_tokens, triton.cdiv(width, BLOCK))
    _gated_activation_kernel[grid](gate_up.contiguous(), out, WIDTH=width, BLOCK=BLOCK)
    return out
