"""The residual sum and its RMSNorm, in one pass over each token."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, normed_ptr, total_ptr, eps, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    x = tl.load(x_ptr + offsets, inside, 0.0)
    residual = tl.load(residual_ptr + offsets, inside, 0.0)
    weight = tl.load(weight_ptr + columns, inside, 0.0)
    # Rounds where the model was trained to: after the sum, and before the weight.
    total = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
    wide = total.to(tl.float32)
    unit = (wide * tl.rsqrt(tl.sum(wide * wide, 0) / HIDDEN + eps)).to(x.dtype)
    tl.store(total_ptr + offsets, total, inside)
    tl.store(normed_ptr + offsets, weight.to(tl.float32) * unit.to(tl.float32), inside)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, residual = x.contiguous(), residual.contiguous()
    normed, total = torch.empty_like(x), torch.empty_like(x)
    num_tokens, hidden = x.shape
    block = triton.next_power_of_2(hidden)
    # A decoding step has few rows, so latency counts: about one 16-byte load per thread and tensor.
    num_warps = min(max(block // 256, 1), 16)
    _add_rms_norm_kernel[(num_tokens,)](
        x, residual, weight, normed, total, eps, HIDDEN=hidden, BLOCK=block, num_warps=num_warps
    )
    return normed, total
