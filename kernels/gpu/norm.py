"""The residual sum and its RMSNorm, in one pass over each token."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["num_tokens"])
def _add_rms_norm_kernel(
    x_ptr,
    residual_ptr,
    weight_ptr,
    normed_ptr,
    total_ptr,
    num_tokens,
    eps,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, offsets = columns < HIDDEN, token * HIDDEN + columns
    x = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        x += tl.load(x_ptr + (part * num_tokens + token) * HIDDEN + columns, inside, 0.0)
    residual = tl.load(residual_ptr + offsets, inside, 0.0)
    weight = tl.load(weight_ptr + columns, inside, 0.0)
    # Rounds where the model was trained to: after the sum, and before the weight.
    total = (x + residual.to(tl.float32)).to(residual.dtype)
    wide = total.to(tl.float32)
    unit = (wide * tl.rsqrt(tl.sum(wide * wide, 0) / HIDDEN + eps)).to(residual.dtype)
    tl.store(total_ptr + offsets, total, inside)
    tl.store(normed_ptr + offsets, weight.to(tl.float32) * unit.to(tl.float32), inside)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` may be [parts, T, hidden], to be added in that order."""
    x, residual = x.contiguous(), residual.contiguous()
    normed, total = torch.empty_like(residual), torch.empty_like(residual)
    (num_tokens, hidden), parts = residual.shape, len(x) if x.dim() == 3 else 1
    block = triton.next_power_of_2(hidden)
    # A decoding step has few rows, so latency counts: about one 16-byte load per thread and tensor.
    num_warps = min(max(block // 256, 1), 16)
    _add_rms_norm_kernel[(num_tokens,)](
        *(x, residual, weight, normed, total, num_tokens, eps),
        PARTS=parts,
        HIDDEN=hidden,
        BLOCK=block,
        num_warps=num_warps,
    )
    return normed, total
