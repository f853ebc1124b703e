"""Top-k and top-p without a sort: each row searches for the least score that it keeps.

One read leaves each lane's greatest score in registers. The kept scores are usually all among those, so a
search there gives a guess that two more reads confirm. Otherwise the row is bisected, in about
log2(vocabulary) reads from the second-level cache. A row with neither filter is not read.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _sides(scores, pivot, best, BY_MASS: tl.constexpr):
    """Each score's weight if it is from `pivot` up; itself if so, else inf; and itself if not, else -inf."""
    is_kept = (scores >= pivot) & (scores > float("-inf"))
    weight = tl.where(is_kept, tl.exp(scores - best), 0.0) if BY_MASS else is_kept.to(tl.float32)
    return weight, tl.where(is_kept, scores, float("inf")), tl.where(is_kept, float("-inf"), scores)


@triton.jit
def _weigh(row_ptr, vocab_size, pivot, best, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the scores from `pivot` up, the least of them, and the greatest of the others."""
    weights = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, vocab_size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        weight, high, low = _sides(
            tl.load(row_ptr + ids, ids < vocab_size, float("-inf")), pivot, best, BY_MASS
        )
        weights, above, below = weights + weight, tl.minimum(above, high), tl.maximum(below, low)
    return tl.sum(weights, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _between(low, high):
    middle = 0.5 * low + 0.5 * high
    return tl.where(middle > low, middle, high)


@triton.jit
def _least_kept(row_ptr, vocab_size, tops, least, best, needed, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The greatest score, from `least` up, at which the weight still reaches `needed`."""
    guess, high = least, best
    while guess < high:
        weights, aboves, belows = _sides(tops, _between(guess, high), best, BY_MASS)
        is_enough = tl.sum(weights, 0) >= needed
        guess = tl.where(is_enough, tl.min(aboves, 0), guess)
        high = tl.where(is_enough, high, tl.max(belows, 0))
    following = tl.min(tl.where(tops > guess, tops, float("inf")), 0)
    low, high = least, best
    while low < high:  # both bounds jump to real scores
        hint = tl.where(guess > low, guess, following)
        pivot = tl.where(tl.minimum(hint, high) == hint, hint, low)
        pivot = tl.where(pivot > low, pivot, _between(low, high))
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
    tops, lows = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], float("inf"), tl.float32)
    for first in range(0, vocab_size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        scores = tl.load(row_ptr + ids, ids < vocab_size, float("-inf"))
        tops = tl.maximum(tops, scores)
        lows = tl.minimum(lows, tl.where(scores > float("-inf"), scores, float("inf")))
    best, least = tl.max(tops, 0), tl.min(lows, 0)
    if top_k > 0:
        least = _least_kept(row_ptr, vocab_size, tops, least, best, top_k.to(tl.float32), False, BLOCK)
    if top_p < 1:
        mass, _above, _below = _weigh(row_ptr, vocab_size, least, best, True, BLOCK)
        least = _least_kept(row_ptr, vocab_size, tops, least, best, top_p * mass, True, BLOCK)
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
