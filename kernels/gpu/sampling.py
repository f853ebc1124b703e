"""Gumbel-max sampling: the noise, the argmax and its softmax share, reading the logits once.

A step has few rows and a long vocabulary, so each program takes one chunk of a row, and a second
kernel merges the chunks.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from specrl.kernels import noise

CHUNK = 2048  # token ids for one program
_MIX_A = tl.constexpr(noise.MIX_A)
_MIX_B = tl.constexpr(noise.MIX_B)
_NO_NOISE = tl.constexpr(noise.NO_NOISE)
_UNIFORM_STEP = tl.constexpr(2.0**-23)


@triton.jit
def _mix32(x):
    x = (x ^ (x >> 16)) * _MIX_A
    x = (x ^ (x >> 15)) * _MIX_B
    return x ^ (x >> 16)


@triton.jit
def uniform_noise(key, ids):
    """The integer steps of `noise.gumbel`; uint32 arithmetic wraps where that masks."""
    bits = _mix32(_mix32(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    return ((bits >> 9).to(tl.float32) + 0.5) * _UNIFORM_STEP


@triton.jit
def _reduce(scores, ids, masses, vocab_size):
    """The best score, its lowest id, and the sum of `masses * exp(scores - best)`."""
    best = tl.max(scores, 0)
    # NaN equals nothing. The fallback is a real id, as it may be fed to a model unchecked.
    token = tl.min(tl.where(scores == best, ids, vocab_size - 1), 0)
    shift = tl.where(best == float("-inf"), 0.0, best)
    return best, token, tl.sum(masses * tl.exp(scores - shift), 0)


@triton.jit(do_not_specialize=["keys_ptr"])
def _sample_chunk_kernel(
    logits_ptr, keys_ptr, best_ptr, token_ptr, mass_ptr, row_stride, vocab_size, CHUNK: tl.constexpr
):
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = tl.load(logits_ptr + row * row_stride + ids, ids < vocab_size, 0.0).to(tl.float32)
    scores = tl.where(ids < vocab_size, scores, float("-inf"))
    if keys_ptr is not None:
        key = tl.load(keys_ptr + row)
        if key != _NO_NOISE:
            scores -= tl.log(-tl.log(uniform_noise(key, ids)))
    best, token, mass = _reduce(scores, ids, 1.0, vocab_size)
    index = row * tl.num_programs(1) + chunk
    tl.store(best_ptr + index, best)
    tl.store(token_ptr + index, token)
    tl.store(mass_ptr + index, mass)


@triton.jit
def _merge_chunks_kernel(
    best_ptr, token_ptr, mass_ptr, tokens_ptr, shares_ptr, num_chunks, vocab_size, BLOCK: tl.constexpr
):
    row = tl.program_id(0)
    chunks = tl.arange(0, BLOCK)
    inside = chunks < num_chunks
    bests = tl.load(best_ptr + row * num_chunks + chunks, inside, float("-inf"))
    tokens = tl.load(token_ptr + row * num_chunks + chunks, inside, 0)
    masses = tl.load(mass_ptr + row * num_chunks + chunks, inside, 0.0)
    _, token, mass = _reduce(bests, tokens, masses, vocab_size)
    tl.store(tokens_ptr + row, token.to(tl.int64))
    tl.store(shares_ptr + row, 1.0 / mass)


def sample(logits: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    num_rows, vocab_size = logits.shape
    num_chunks = triton.cdiv(vocab_size, CHUNK)
    chunk_results = [
        logits.new_empty(num_rows, num_chunks, dtype=dtype)
        for dtype in (torch.float32, torch.int32, torch.float32)  # best score, its token, softmax mass
    ]
    keys = None if keys is None else keys.contiguous()
    _sample_chunk_kernel[(num_rows, num_chunks)](
        logits, keys, *chunk_results, logits.stride(0), vocab_size, CHUNK=CHUNK
    )
    tokens = logits.new_empty(num_rows, dtype=torch.int64)
    shares = logits.new_empty(num_rows, dtype=torch.float32)
    _merge_chunks_kernel[(num_rows,)](
        *chunk_results,
        tokens,
        shares,
        num_chunks,
        vocab_size,
        BLOCK=triton.next_power_of_2(num_chunks),
        num_warps=1,
    )
    return tokens, shares
