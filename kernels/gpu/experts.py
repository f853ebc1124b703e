"""A mixture of experts as grouped matmuls, on grids that depend only on shapes.

A *choice* is one of a token's `top_k` experts, numbered token * top_k + rank. Each expert lists its choices
on the device, and each matmul program works out from the counts which expert and which tile of them it has.
A choice's sums do not depend on the others in its tile, so the result is batch-invariant.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from specrl.kernels.gpu.activation import gated_activation, sigmoid
from specrl.kernels.gpu.matmul import multiply_tile
from specrl.kernels.layout import Experts, GroupedLinear, RaggedBatch

BLOCK_ROWS, BLOCK_OUTPUTS, INPUT_BYTES = 32, 64, 256
BLOCK = 1024  # choices that an expert scans at once, and columns that a program combines


@dataclass(frozen=True)
class StackedWeights:
    weights: Tensor  # [experts, out, in], contiguous
    scales: Tensor | None  # [experts * out], for int8

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes


@triton.jit(do_not_specialize=["num_tokens_ptr"])
def _route_kernel(
    logits_ptr,
    num_tokens_ptr,
    chosen_ptr,
    weights_ptr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISES: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    experts, ranks = tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_RANKS)
    logits = tl.load(logits_ptr + token * WIDTH + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    top = tl.max(logits, 0)
    total = tl.sum(tl.exp(logits - top), 0)
    chosen, weights = tl.zeros([BLOCK_RANKS], tl.int32), tl.zeros([BLOCK_RANKS], tl.float32)
    for rank in tl.static_range(TOP_K):
        best = tl.max(logits, 0)
        expert = tl.min(tl.where(logits == best, experts, EXPERTS), 0)  # EXPERTS, which is none, for NaN
        chosen = tl.where(ranks == rank, expert, chosen)
        weights = tl.where(ranks == rank, tl.exp(best - top), weights)
        logits = tl.where(experts == expert, float("-inf"), logits)
    if NORMALISES:
        total = tl.sum(weights, 0)
    chosen = tl.where(token < tl.load(num_tokens_ptr), chosen, EXPERTS)  # padding wakes no expert
    tl.store(chosen_ptr + token * TOP_K + ranks, chosen, ranks < TOP_K)
    tl.store(weights_ptr + token * TOP_K + ranks, weights / total, ranks < TOP_K)


@triton.jit(do_not_specialize=["num_choices", "room"])
def _list_choices_kernel(chosen_ptr, lists_ptr, counts_ptr, num_choices, room, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), 0
    for first in range(0, num_choices, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        is_own = (tl.load(chosen_ptr + choices, choices < num_choices, -1) == expert).to(tl.int32)
        places = count + tl.cumsum(is_own, 0) - 1
        tl.store(lists_ptr + expert * room + places, choices, (is_own > 0) & (places < room))
        count += tl.sum(is_own, 0)
    tl.store(counts_ptr + expert, tl.minimum(count, room))


@triton.jit(do_not_specialize=["room"])
def _grouped_matmul_kernel(
    x_ptr,
    weights_ptr,
    scales_ptr,
    out_ptr,
    lists_ptr,
    counts_ptr,
    room,
    CHOICES_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    experts = tl.arange(0, BLOCK_EXPERTS)
    tiles = (tl.load(counts_ptr + experts, experts < EXPERTS, 0) + BLOCK_ROWS - 1) // BLOCK_ROWS
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:  # a spare program
        return
    tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0), 0)
    places = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_rows = places < tl.load(counts_ptr + expert)
    choices = tl.load(lists_ptr + expert * room + places, in_rows, 0).to(tl.int64)
    outputs = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    weight_ptr = weights_ptr + expert.to(tl.int64) * (OUTPUTS * INPUTS)
    if scales_ptr is not None:
        scales_ptr += expert * OUTPUTS
    total = multiply_tile(
        x_ptr,
        weight_ptr,
        scales_ptr,
        choices // CHOICES_PER_ROW,
        in_rows,
        outputs,
        0,
        INPUTS,
        OUTPUTS,
        INPUTS,
        BLOCK_INPUTS,
    )
    tl.store(
        out_ptr + choices[:, None] * OUTPUTS + outputs[None, :],
        total,
        in_rows[:, None] & (outputs < OUTPUTS)[None, :],
    )


@triton.jit
def _combine_kernel(
    results_ptr,
    chosen_ptr,
    weights_ptr,
    shared_ptr,
    logits_ptr,
    out_ptr,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < HIDDEN, tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        written = tl.where(tl.load(chosen_ptr + choice) < EXPERTS, HIDDEN, 0)
        result = tl.load(results_ptr + choice * HIDDEN + columns, columns < written, 0.0)
        total += tl.load(weights_ptr + choice) * result.to(tl.float32)
    if shared_ptr is not None:
        gate = sigmoid(tl.load(logits_ptr + token * (EXPERTS + 1) + EXPERTS).to(tl.float32))
        total += gate * tl.load(shared_ptr + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + token * HIDDEN + columns, total, inside)


def _grouped(x: Tensor, grouped: GroupedLinear, lists: Tensor, counts: Tensor, num_choices: int) -> Tensor:
    """[choices, out]. `x` has a row for each token, or for each choice."""
    assert isinstance(grouped, StackedWeights)
    experts, outputs, inputs = grouped.weights.shape
    out = x.new_empty(num_choices, outputs)
    tiles = min(num_choices, experts + num_choices // BLOCK_ROWS)
    _grouped_matmul_kernel[(tiles, triton.cdiv(outputs, BLOCK_OUTPUTS))](
        *(x, grouped.weights, grouped.scales, out, lists, counts, lists.shape[1]),
        CHOICES_PER_ROW=num_choices // len(x),
        EXPERTS=experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_EXPERTS=triton.next_power_of_2(experts),
        BLOCK_ROWS=BLOCK_ROWS,
        BLOCK_OUTPUTS=BLOCK_OUTPUTS,
        BLOCK_INPUTS=INPUT_BYTES // x.element_size(),
        num_warps=4,
        num_stages=4,
    )
    return out


def run_experts(experts: Experts, x: Tensor, shared: Tensor | None, batch: RaggedBatch) -> Tensor:
    """`shared` is the shared expert's output, before its gate."""
    x, logits = x.contiguous(), experts.router(x)
    (tokens, hidden), choices = x.shape, len(x) * experts.top_k
    chosen, weights = x.new_empty(choices, dtype=torch.int32), x.new_empty(choices, dtype=torch.float32)
    _route_kernel[(tokens,)](
        *(logits, batch.query_starts[-1:], chosen, weights),
        WIDTH=logits.shape[1],
        EXPERTS=experts.count,
        TOP_K=experts.top_k,
        NORMALISES=experts.normalises,
        BLOCK_EXPERTS=triton.next_power_of_2(experts.count),
        BLOCK_RANKS=triton.next_power_of_2(experts.top_k),
        num_warps=1,
    )
    lists, counts = chosen.new_empty(experts.count, tokens), chosen.new_empty(experts.count)
    _list_choices_kernel[(experts.count,)](chosen, lists, counts, choices, tokens, BLOCK=BLOCK)
    inner = gated_activation(_grouped(x, experts.gate_up, lists, counts, choices))
    results, out = _grouped(inner, experts.down, lists, counts, choices), torch.empty_like(x)
    _combine_kernel[(tokens, triton.cdiv(hidden, BLOCK))](
        *(results, chosen, weights, shared, logits, out),
        HIDDEN=hidden,
        EXPERTS=experts.count,
        TOP_K=experts.top_k,
        BLOCK=BLOCK,
    )
    return out
