"""How much of each draft the target accepts."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 32  # draft tokens compared at once: one warp


@triton.jit(do_not_specialize=["fed_ptr", "sampled_ptr", "starts_ptr"])
def _accepted_lengths_kernel(fed_ptr, sampled_ptr, starts_ptr, out_ptr, BLOCK: tl.constexpr):
    sequence = tl.program_id(0)
    start = tl.load(starts_ptr + sequence).to(tl.int32)
    depth = tl.maximum(tl.load(starts_ptr + sequence + 1).to(tl.int32) - start - 1, 0)
    accepted = depth
    for first in range(0, depth, BLOCK):
        steps = first + tl.arange(0, BLOCK)
        drafted = tl.load(fed_ptr + start + 1 + steps, steps < depth, 0)
        wanted = tl.load(sampled_ptr + start + steps, steps < depth, 0)
        accepted = tl.minimum(accepted, tl.min(tl.where(drafted != wanted, steps, depth), 0))
    tl.store(out_ptr + sequence, accepted)


def accepted_lengths(fed: Tensor, sampled: Tensor, starts: Tensor) -> Tensor:
    out = fed.new_empty(len(starts) - 1, dtype=torch.int32)
    _accepted_lengths_kernel[(len(out),)](
        fed.contiguous(), sampled.contiguous(), starts.contiguous(), out, BLOCK=BLOCK, num_warps=1
    )
    return out
