"""The gated delta net, on grids that depend only on shapes. kernels/recurrence.py is the specification.

One kernel convolves every row, a second runs the recurrence with the state in registers, and a third norms
the result and keeps the latest projections. Only the second is sequential. State is read and written once.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from specrl.kernels.gpu.activation import sigmoid
from specrl.kernels.layout import (
    COMMITTED,
    ENTRY,
    REPLAYED,
    SAVED,
    SAVED_ENTRY,
    STATE_COLUMNS,
    DeltaNet,
    RaggedBatch,
)
from specrl.kernels.recurrence import L2_EPS

BLOCK_VALUES = 16  # columns of a head's state for one program; narrow, so that one prompt fills the device
BLOCK_CHANNELS = 1024
_COLUMNS, _ENTRY = tl.constexpr(STATE_COLUMNS), tl.constexpr(ENTRY)
_REPLAYED, _COMMITTED = tl.constexpr(REPLAYED), tl.constexpr(COMMITTED)
_SAVED, _SAVED_ENTRY = tl.constexpr(SAVED), tl.constexpr(SAVED_ENTRY)
_L2_EPS = tl.constexpr(L2_EPS)
# These vary from pass to pass; specialising on them would compile in the middle of serving.
_VARYING = [
    "owners_ptr",
    "query_starts_ptr",
    "context_lengths_ptr",
    "plan_ptr",
    "num_tokens",
    "num_sequences",
]


@triton.jit(do_not_specialize=_VARYING)
def _convolve_kernel(
    projected_ptr,
    recent_ptr,
    convolution_ptr,
    decay_rate_ptr,
    decay_bias_ptr,
    prepared_ptr,
    owners_ptr,
    query_starts_ptr,
    context_lengths_ptr,
    plan_ptr,
    num_tokens,
    num_sequences,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program for each token, and then for each token that a sequence could replay."""
    KEPT: tl.constexpr = CHANNELS + 2 * HEADS
    MOST_REPLAYED: tl.constexpr = RING - TAPS + 1
    index = tl.program_id(0)
    is_own = index < num_tokens
    spare = tl.maximum(index - num_tokens, 0)
    sequence = tl.where(is_own, tl.load(owners_ptr + index, is_own, 0), spare // MOST_REPLAYED)
    if sequence >= num_sequences:  # padding
        return
    start, end = tl.load(query_starts_ptr + sequence), tl.load(query_starts_ptr + sequence + 1)
    plan = plan_ptr + sequence * _COLUMNS
    replayed = tl.load(plan + _REPLAYED)
    offset = tl.where(is_own, index - start, -1 - spare % MOST_REPLAYED)  # from the sequence's first token
    if offset < -replayed:
        return
    position = tl.load(context_lengths_ptr + sequence) - (end - start) + offset
    ring = recent_ptr + tl.load(plan + _ENTRY).to(tl.int64) * (RING * KEPT)
    saved_ring = recent_ptr + tl.load(plan + _SAVED_ENTRY).to(tl.int64) * (RING * KEPT)
    is_saved = replayed + offset + 1 == tl.load(plan + _SAVED)

    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, own = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        kept, place = tl.where(position >= tap, KEPT, 0), (position + RING - tap) % RING * KEPT
        token, is_new = (start + offset - tap).to(tl.int64), offset >= tap
        new = tl.load(projected_ptr + token * WIDTH + columns, columns < tl.where(is_new, kept, 0), 0.0)
        x = tl.where(is_new, new, tl.load(ring + place + columns, columns < tl.where(is_new, 0, kept), 0.0))
        if tap < TAPS - 1:
            tl.store(saved_ring + place + columns, x, columns < tl.where(is_saved, kept, 0))
        if tap == 0:
            own = x.to(tl.float32)
        total += x.to(tl.float32) * tl.load(
            convolution_ptr + tap * CHANNELS + columns, columns < CHANNELS, 0.0
        )

    heads = columns - CHANNELS - HEADS
    is_decay = (heads >= 0) & (heads < HEADS)
    a = own + tl.load(decay_bias_ptr + heads, is_decay, 0.0)
    small = tl.exp(-tl.abs(a))
    # The sum 1 + small would lose the digits of a slow decay.
    softplus = tl.maximum(a, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    gates = tl.where(
        is_decay, tl.exp(-tl.load(decay_rate_ptr + heads, is_decay, 0.0) * softplus), sigmoid(own)
    )
    row = (start + (sequence + 1) * MOST_REPLAYED + offset).to(tl.int64)
    tl.store(
        prepared_ptr + row * KEPT + columns,
        tl.where(columns < CHANNELS, total * sigmoid(total), gates),
        columns < KEPT,
    )


@triton.jit(do_not_specialize=_VARYING[1:4])
def _recurrence_kernel(
    prepared_ptr,
    states_ptr,
    out_ptr,
    query_starts_ptr,
    context_lengths_ptr,
    plan_ptr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MOST_REPLAYED: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
):
    """A head's state is stored as [value_dim, key_dim], so that each sum runs along a warp."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    sequence, head = tl.program_id(2), tl.program_id(1)
    start, end = tl.load(query_starts_ptr + sequence), tl.load(query_starts_ptr + sequence + 1)
    if start == end:
        return
    plan = plan_ptr + sequence * _COLUMNS
    replayed, committed, saved = tl.load(plan + _REPLAYED), tl.load(plan + _COMMITTED), tl.load(plan + _SAVED)
    keys, values = tl.arange(0, BLOCK_KEYS), tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    in_keys, in_values = keys < KEY_DIM, values < VALUE_DIM
    inside = in_values[:, None] & in_keys[None, :]
    places = (head * VALUE_DIM + values)[:, None] * KEY_DIM + keys[None, :]
    stored = states_ptr + tl.load(plan + _ENTRY).to(tl.int64) * (HEADS * VALUE_DIM * KEY_DIM)
    copy = states_ptr + tl.load(plan + _SAVED_ENTRY).to(tl.int64) * (HEADS * VALUE_DIM * KEY_DIM)
    rows = replayed + end - start
    state = tl.zeros([BLOCK_VALUES, BLOCK_KEYS], tl.float32)
    if tl.load(context_lengths_ptr + sequence) > rows:
        state = tl.load(stored + places, inside, 0.0)

    first_row = (start + (sequence + 1) * MOST_REPLAYED - replayed).to(tl.int64)
    x = prepared_ptr + first_row * (CHANNELS + 2 * HEADS)
    out = out_ptr + (start - replayed).to(tl.int64) * (HEADS * VALUE_DIM) + head * VALUE_DIM
    own_keys = head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    for row in tl.range(0, rows, num_stages=3):
        own = x + row * (CHANNELS + 2 * HEADS)
        q, k = tl.load(own + own_keys, in_keys, 0.0), tl.load(own + KEYS + own_keys, in_keys, 0.0)
        v = tl.load(own + 2 * KEYS + head * VALUE_DIM + values, in_values, 0.0)
        strength, decay = tl.load(own + CHANNELS + head), tl.load(own + CHANNELS + HEADS + head)
        q *= tl.rsqrt(tl.sum(q * q, 0) + _L2_EPS) * KEY_DIM**-0.5
        k *= tl.rsqrt(tl.sum(k * k, 0) + _L2_EPS)
        state *= decay
        state += (strength * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
        wanted = values < tl.where(row >= replayed, VALUE_DIM, 0)
        tl.store(out + row * (HEADS * VALUE_DIM) + values, tl.sum(state * q[None, :], 1), wanted)
        if row + 1 == committed:
            tl.store(stored + places, state, inside)
        if row + 1 == saved:
            tl.store(copy + places, state, inside)


@triton.jit(do_not_specialize=[*_VARYING[:4], "num_sequences"])
def _gate_and_keep_kernel(
    mixed_ptr,
    projected_ptr,
    norm_ptr,
    recent_ptr,
    out_ptr,
    owners_ptr,
    query_starts_ptr,
    context_lengths_ptr,
    plan_ptr,
    num_sequences,
    eps,
    KEPT: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RING: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, values = tl.load(owners_ptr + token), tl.arange(0, BLOCK_VALUES)
    exists, inside = sequence < num_sequences, values < VALUE_DIM
    projected = projected_ptr + token * (KEPT + HEADS * VALUE_DIM)
    place = (token * HEADS + head) * VALUE_DIM + values
    mixed = tl.load(mixed_ptr + place, values < tl.where(exists, VALUE_DIM, 0), 0.0)  # not padding's
    gate = tl.load(projected + KEPT + head * VALUE_DIM + values, inside, 0.0).to(tl.float32)
    unit = mixed * tl.rsqrt(tl.sum(mixed * mixed, 0) / VALUE_DIM + eps)
    tl.store(out_ptr + place, unit * tl.load(norm_ptr + values, inside, 0.0) * gate * sigmoid(gate), inside)
    if exists:
        left = tl.load(query_starts_ptr + sequence + 1) - token
        if left <= RING:
            entry = tl.load(plan_ptr + sequence * _COLUMNS + _ENTRY).to(tl.int64)
            ring = (
                recent_ptr + (entry * RING + (tl.load(context_lengths_ptr + sequence) - left) % RING) * KEPT
            )
            columns = head * BLOCK_KEPT + tl.arange(0, BLOCK_KEPT)
            tl.store(ring + columns, tl.load(projected + columns, columns < KEPT), columns < KEPT)


def delta_net(
    net: DeltaNet, projected: Tensor, states: Tensor, recent: Tensor, batch: RaggedBatch, eps: float
) -> Tensor:
    """`projected`, `states` and `recent` are contiguous."""
    shape, ring = net.shape, recent.shape[1]
    tokens, sequences, most_replayed = len(projected), len(batch.context_lengths), ring - shape.taps + 1
    rows = tokens + sequences * most_replayed
    where = batch.query_starts, batch.context_lengths, batch.state_plan
    prepared = projected.new_empty(rows, shape.kept, dtype=torch.float32)
    mixed = prepared.new_empty(tokens, shape.value_heads * shape.value_dim)
    out = projected.new_empty(mixed.shape)
    _convolve_kernel[(rows, triton.cdiv(shape.kept, BLOCK_CHANNELS))](
        *(projected, recent, net.convolution, net.decay_rate, net.decay_bias, prepared),
        *(batch.owners, *where, tokens, sequences),
        WIDTH=projected.shape[1],
        CHANNELS=shape.channels,
        HEADS=shape.value_heads,
        TAPS=shape.taps,
        RING=ring,
        BLOCK=BLOCK_CHANNELS,
    )
    _recurrence_kernel[(triton.cdiv(shape.value_dim, BLOCK_VALUES), shape.value_heads, sequences)](
        *(prepared, states, mixed, *where),
        KEY_HEADS=shape.key_heads,
        HEADS=shape.value_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        MOST_REPLAYED=most_replayed,
        BLOCK_KEYS=triton.next_power_of_2(shape.key_dim),
        BLOCK_VALUES=BLOCK_VALUES,
        num_warps=1,
    )
    _gate_and_keep_kernel[(tokens, shape.value_heads)](
        *(mixed, projected, net.norm, recent, out, batch.owners, *where, sequences, eps),
        KEPT=shape.kept,
        HEADS=shape.value_heads,
        VALUE_DIM=shape.value_dim,
        RING=ring,
        BLOCK_VALUES=triton.next_power_of_2(shape.value_dim),
        BLOCK_KEPT=triton.next_power_of_2(triton.cdiv(shape.kept, shape.value_heads)),
        num_warps=1,
    )
    return out
