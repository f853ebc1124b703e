"""Ragged, paged, causal attention on a grid that depends only on shapes.

A *tile* is a few consecutive tokens of one sequence, times the query heads that share a key head.
They are the rows of one matmul, so verifying a draft reads the cache once, as plain decoding does.

A step has too few tiles to occupy a GPU, so a tile's context is *split* over programs, and a second
kernel merges their softmaxes. The lengths live on the device, so each program works out the same
plan from them: a sequence gets splits in proportion to its context, and spare programs exit.

That plan depends on the batch, and so does the rounding. *Exact* attention instead deals the blocks of keys,
counted from position 0, in turn to a fixed number of splits. Keys that a token cannot see add exact zeros, so
its sums are the same in any tile.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specrl.kernels.layout import RaggedBatch
from specrl.kernels.paging import PAGE_SIZE

MIN_SPLIT_KEYS = 128  # a shorter split would cost more to merge than it saves
EXACT_SPLITS = 8
MIN_PLAN_SEQUENCES = 512  # one compiled plan serves every batch up to this size
MERGE_HEADS, MERGE_SPLITS = 4, 8  # what a merging program reads at once
NO_WINDOW = 1 << 30
_LOG2_E = tl.constexpr(1.4426950408889634)  # softmax runs in base 2, which the hardware has
# Finite, so that a row that has seen no key yet never computes inf - inf.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _plan(
    query_starts_ptr,
    context_lengths_ptr,
    num_sequences,
    window,
    split_budget,
    TILE_TOKENS: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
    FIXED_SPLITS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
):
    """This program's sequence, its rank among that sequence's programs, the splits of each tile
    (0 for a spare program), and the index of the sequence's first partial result."""
    sequences = tl.arange(0, BLOCK_SEQUENCES)
    exists = sequences < num_sequences
    starts = tl.load(query_starts_ptr + sequences, exists, 0)
    ends = tl.load(query_starts_ptr + sequences + 1, exists, 0)
    visible = tl.minimum(tl.load(context_lengths_ptr + sequences, exists, 0), window)
    tiles = (ends - starts + TILE_TOKENS - 1) // TILE_TOKENS
    spans = (visible + MIN_SPLIT_KEYS - 1) // MIN_SPLIT_KEYS
    spans_per_split = tl.maximum((tl.sum(tiles * spans, 0) + split_budget - 1) // split_budget, 1)
    splits = (spans + spans_per_split - 1) // spans_per_split
    if FIXED_SPLITS > 0:
        splits = tl.where(tiles > 0, FIXED_SPLITS, 0)
    programs = tiles * splits
    earlier = tl.cumsum(programs, 0) <= tl.program_id(0)
    sequence = tl.sum(earlier.to(tl.int32), 0)
    rank = tl.program_id(0) - tl.sum(tl.where(earlier, programs, 0), 0)
    num_splits = tl.sum(tl.where(sequences == sequence, splits, 0), 0)
    first_partial = tl.sum(tl.where(earlier & (splits > 1), programs, 0), 0)
    return sequence, rank, num_splits, first_partial


@triton.jit
def _tanh(x):
    decay = tl.exp(-2.0 * tl.abs(x))
    return tl.where(x < 0, decay - 1.0, 1.0 - decay) / (1.0 + decay)


# These vary from pass to pass; specialising on them would compile in the middle of serving.
@triton.jit(
    do_not_specialize=[
        "query_starts_ptr",
        "context_lengths_ptr",
        "page_table_ptr",
        "table_sequence_stride",
        "table_page_stride",
        "num_sequences",
    ]
)
def _attention_kernel(
    q_ptr,
    keys_ptr,
    values_ptr,
    out_ptr,
    partial_ptr,
    log_mass_ptr,
    merges_ptr,
    query_starts_ptr,
    context_lengths_ptr,
    page_table_ptr,
    q_token_stride,
    q_head_stride,
    table_sequence_stride,
    table_page_stride,
    num_sequences,
    window,
    split_budget,
    scale,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
    FIXED_SPLITS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    sequence, rank, num_splits, first_partial = _plan(
        query_starts_ptr,
        context_lengths_ptr,
        num_sequences,
        window,
        split_budget,
        TILE_TOKENS,
        MIN_SPLIT_KEYS,
        FIXED_SPLITS,
        BLOCK_SEQUENCES,
    )
    if num_splits == 0:
        return
    kv_head = tl.program_id(1)
    split = rank % num_splits
    first_token = tl.load(query_starts_ptr + sequence) + rank // num_splits * TILE_TOKENS
    tokens_left = tl.load(query_starts_ptr + sequence + 1) - first_token
    first_position = tl.load(context_lengths_ptr + sequence) - tokens_left
    num_tokens = tl.minimum(tokens_left, TILE_TOKENS)

    rows, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    steps, heads = rows // GROUP, kv_head * GROUP + rows % GROUP  # each row's token in the tile, and head
    tokens = (first_token + steps).to(tl.int64)
    in_tile, in_head = steps < num_tokens, dims < HEAD_DIM
    in_q = in_tile[:, None] & in_head[None, :]
    q = tl.load(q_ptr + (tokens * q_token_stride + heads * q_head_stride)[:, None] + dims[None, :], in_q, 0.0)

    oldest, newest_end = tl.maximum(first_position + 1 - window, 0), first_position + num_tokens
    if FIXED_SPLITS > 0:
        first_block = oldest // BLOCK_KEYS
        begin = (
            first_block + (split + FIXED_SPLITS - first_block % FIXED_SPLITS) % FIXED_SPLITS
        ) * BLOCK_KEYS
        end = newest_end
    else:
        num_blocks = (newest_end - oldest + BLOCK_KEYS - 1) // BLOCK_KEYS
        split_keys = (num_blocks + num_splits - 1) // num_splits * BLOCK_KEYS
        begin = oldest + split * split_keys
        end = tl.minimum(begin + split_keys, newest_end)

    pages_ptr = page_table_ptr + sequence * table_sequence_stride
    best = tl.full([BLOCK_ROWS], _NO_SCORE, tl.float32)
    mass = tl.full([BLOCK_ROWS], 0.0, tl.float32)
    mixed = tl.full([BLOCK_ROWS, BLOCK_DIM], 0.0, tl.float32)
    for first_key in range(begin, end, KEY_STRIDE):
        positions = first_key + tl.arange(0, BLOCK_KEYS)
        in_split = positions < end
        pages = tl.load(pages_ptr + positions // PAGE * table_page_stride, in_split, 0).to(tl.int64)
        cached = ((pages * KV_HEADS + kv_head) * PAGE + positions % PAGE) * HEAD_DIM
        k = tl.load(keys_ptr + cached[None, :] + dims[:, None], in_split[None, :] & in_head[:, None], 0.0)
        v = tl.load(values_ptr + cached[:, None] + dims[None, :], in_split[:, None] & in_head[None, :], 0.0)
        # "ieee" keeps float32 from being rounded to TF32. 16-bit inputs use tensor cores regardless.
        scores = tl.dot(q, k, input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = _tanh(scores / SOFTCAP) * SOFTCAP
        distances = (first_position + steps)[:, None] - positions[None, :]
        seen = (distances >= 0) & (distances < window) & in_split[None, :]
        scores = tl.where(seen, scores * _LOG2_E, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        mass = mass * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        best = new_best
    mass = tl.where(mass > 0, mass, 1.0)  # a row may see no key of this split
    mixed = mixed / mass[:, None]

    partial_rows = (first_partial + rank) * TILE_TOKENS + steps
    if num_splits == 1:
        out_rows = tokens * (KV_HEADS * GROUP) + heads
        tl.store(out_ptr + out_rows[:, None] * HEAD_DIM + dims[None, :], mixed, in_q)
    else:
        entries = partial_rows * (KV_HEADS * GROUP) + heads
        tl.store(partial_ptr + entries[:, None] * HEAD_DIM + dims[None, :], mixed, in_q)
        tl.store(log_mass_ptr + entries, best + tl.log2(mass), in_tile)
    speaks_for_token = in_tile & (heads + split == 0)  # the first head of the first split
    tl.store(merges_ptr + 2 * tokens, num_splits, speaks_for_token)
    tl.store(merges_ptr + 2 * tokens + 1, partial_rows, speaks_for_token)


@triton.jit(do_not_specialize=["query_starts_ptr", "num_sequences"])
def _merge_splits_kernel(
    out_ptr,
    partial_ptr,
    log_mass_ptr,
    merges_ptr,
    query_starts_ptr,
    num_sequences,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    num_splits = tl.load(merges_ptr + 2 * token)
    first_row = tl.load(merges_ptr + 2 * token + 1)
    # Padding belongs to no sequence: nothing wrote its record, and it comes out as zeros.
    num_splits = tl.where(token < tl.load(query_starts_ptr + num_sequences), num_splits, 0)
    if num_splits == 1:
        return
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)
    best = tl.full([BLOCK_HEADS], _NO_SCORE, tl.float32)
    mass = tl.full([BLOCK_HEADS], 0.0, tl.float32)
    mixed = tl.full([BLOCK_HEADS, BLOCK_DIM], 0.0, tl.float32)
    for first_split in range(0, num_splits, BLOCK_SPLITS):
        splits = first_split + tl.arange(0, BLOCK_SPLITS)
        entries = (first_row + splits * TILE_TOKENS)[None, :] * HEADS + heads[:, None]
        exists = (splits < num_splits)[None, :] & (heads < HEADS)[:, None]
        log_masses = tl.load(log_mass_ptr + entries, exists, float("-inf"))
        partials = tl.load(
            partial_ptr + entries[:, :, None] * HEAD_DIM + dims[None, None, :],
            exists[:, :, None] & (dims < HEAD_DIM)[None, None, :],
            0.0,
        )
        new_best = tl.maximum(best, tl.max(log_masses, 1))
        weights, fade = tl.exp2(log_masses - new_best[:, None]), tl.exp2(best - new_best)
        mass = mass * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.sum(weights[:, :, None] * partials, 1)
        best = new_best
    tl.store(
        out_ptr + (token * HEADS + heads)[:, None] * HEAD_DIM + dims[None, :],
        mixed / tl.where(mass > 0, mass, 1.0)[:, None],
        (heads < HEADS)[:, None] & (dims < HEAD_DIM)[None, :],
    )


class _Blocks(NamedTuple):
    rows: int
    keys: int
    dim: int


def _choose_blocks(q: Tensor, group: int, max_query: int) -> _Blocks:
    """16 is the least a matmul takes, and 64 rows what Hopper's warp-group matmul wants."""
    dim = max(triton.next_power_of_2(q.shape[2]), 16)
    # More rows, wider heads and float32 need smaller blocks to fit registers and shared memory.
    is_light = q.element_size() == 2 and dim <= 128
    rows = 64 if is_light and max_query * group > 16 else 16
    keys = 64 if is_light and rows == 16 else 32 if dim * q.element_size() <= 512 else 16
    return _Blocks(max(rows, triton.next_power_of_2(group)), keys, dim)


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: RaggedBatch,
    scale: float,
    window: int,
    softcap: float,
    resident_programs: int,
    is_exact: bool,
) -> Tensor:
    """`keys` and `values` are contiguous. `resident_programs` is how many the device runs at once."""
    num_tokens, num_heads, head_dim = q.shape
    num_sequences, num_kv_heads = len(batch.context_lengths), keys.shape[1]
    group = num_heads // num_kv_heads
    blocks = _choose_blocks(q, group, 1 if is_exact else batch.max_query)
    tile_tokens = blocks.rows // group
    max_tiles = min(
        num_tokens,
        num_tokens // tile_tokens + num_sequences,
        num_sequences * triton.cdiv(batch.max_query, tile_tokens),
    )
    # A tile takes ceil(its share of the budget) programs. So the plan uses fewer than
    # `max_tiles + split_budget`, and tiles with a share above one use at most twice the budget.
    split_budget = max(resident_programs // num_kv_heads, 1)
    programs, partial_tiles = max_tiles + split_budget - 1, 2 * split_budget
    if is_exact:
        programs = partial_tiles = max_tiles * EXACT_SPLITS
    partial_shape = (partial_tiles * tile_tokens, num_heads)
    partials = q.new_empty((*partial_shape, head_dim), dtype=torch.float32)
    log_masses = q.new_empty(partial_shape, dtype=torch.float32)
    merges = q.new_empty(num_tokens, 2, dtype=torch.int32)  # a token's splits, and its first partial row
    out = q.new_empty(q.shape)
    _attention_kernel[(programs, num_kv_heads)](
        q,
        keys,
        values,
        out,
        partials,
        log_masses,
        merges,
        batch.query_starts,
        batch.context_lengths,
        batch.page_table,
        *q.stride()[:2],
        *batch.page_table.stride(),
        num_sequences,
        window or NO_WINDOW,
        split_budget,
        float(scale),
        SOFTCAP=float(softcap),
        KV_HEADS=num_kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        PAGE=PAGE_SIZE,
        TILE_TOKENS=tile_tokens,
        MIN_SPLIT_KEYS=MIN_SPLIT_KEYS,
        FIXED_SPLITS=EXACT_SPLITS if is_exact else 0,
        BLOCK_SEQUENCES=max(triton.next_power_of_2(num_sequences), MIN_PLAN_SEQUENCES),
        BLOCK_ROWS=blocks.rows,
        BLOCK_KEYS=blocks.keys,
        KEY_STRIDE=blocks.keys * (EXACT_SPLITS if is_exact else 1),
        BLOCK_DIM=blocks.dim,
        num_warps=8 if blocks.rows * blocks.dim > 64 * 128 else 4,  # or a block drafter's tile would spill
        num_stages=3,
    )
    _merge_splits_kernel[(num_tokens, triton.cdiv(num_heads, MERGE_HEADS))](
        out,
        partials,
        log_masses,
        merges,
        batch.query_starts,
        num_sequences,
        HEADS=num_heads,
        HEAD_DIM=head_dim,
        TILE_TOKENS=tile_tokens,
        BLOCK_HEADS=MERGE_HEADS,
        BLOCK_SPLITS=MERGE_SPLITS,
        BLOCK_DIM=blocks.dim,
    )
    return out
