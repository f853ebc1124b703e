"""Top-k and top-p without a sort: each row bisects for the least score that it keeps.

Both bounds jump to real scores, so the search ends after about log2(vocabulary) reads of the row, which
stays in the second-level cache. A row with neither filter is not read.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _weigh(row_ptr, vocab_size, pivot, best, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the scores from `pivot` up, the least of them, and the greatest of the others."""
    weight = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, vocab_size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        scores = tl.load(row_ptr + ids, ids < vocab_size, float("-inf"))
        is_kept = (scores >= pivot) & (scores > float("-inf"))
        if BY_MASS:
            weight += tl.where(is_kept, tl.exp(scores - best), 0.0)
        else:
            weight += is_kept.to(tl.float32)
        above = tl.minimum(above, tl.where(is_kept, scores, float("inf")))
        below = tl.maximum(below, tl.where(is_kept, float("-inf"), scores))
    return tl.sum(weight, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _least_kept(row_ptr, vocab_size, low, best, needed, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The greatest score, from `low` up, at which the weight still reaches `needed`."""
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where(middle > low, middle, high)
        weight, above, below = _weigh(row_ptr, vocab_size, pivot, best, BY_MASS, BLOCK)
        is_enough = weight >= needed
        low = tl.where(is_enough, above, low)
        high = tl.where(is_enough, high, below)
    return low


@triton.jit(do_not_specialize=["top_k_ptr", "top_p_ptr"])
def _keep_likeliest_kernel(scores_ptr, top_k_ptr, top_p_ptr, row_stride, vocab_size, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    top_k, top_p = tl.load(top_k_ptr + row), tl.load(top_p_ptr + row)
    if (top_k == 0) & (top_p >= 1):
        return
    row_ptr = scores_ptr + row * row_stride
    _, _, best = _weigh(row_ptr, vocab_size, float("inf"), 0.0, False, BLOCK)
    _, least, _ = _weigh(row_ptr, vocab_size, float("-inf"), 0.0, False, BLOCK)
    if top_k > 0:
        least = _least_kept(row_ptr, vocab_size, least, best, top_k.to(tl.float32), False, BLOCK)
    if top_p < 1:
        mass, _above, _below = _weigh(row_ptr, vocab_size, least, best, True, BLOCK)
        least = _least_kept(row_ptr, vocab_size, least, best, top_p * mass, True, BLOCK)
    for first in range(0, vocab_size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        scores = tl.load(row_ptr + ids, ids < vocab_size, 0.0)
        tl.store(row_ptr + ids, tl.where(scores < least, float("-inf"), scores), ids < vocab_size)


def keep_likeliest(scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    _keep_likeliest_kernel[(len(scores),)](
        scores,
        top_k.contiguous(),
        top_p.contiguous(),
        scores.stride(0),
        scores.shape[1],
        BLOCK=BLOCK,
        num_warps=16,
    )
