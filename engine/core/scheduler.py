"""Continuous batching: whose prompt is read next, who runs, and who gives way when the cache is full.

The engine owns the cache, so it drives a step's scheduling: `begin_schedule`, then `take_prompt` or
`pass_over` for each `next_prompt`. A prompt is admitted only when its turn comes, so that it can reuse the
prefix of the one before it.
"""

import math
from typing import NamedTuple

import numpy as np

from specrl.engine.core.arrays import Array, Ints, with_row, zeros
from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.observation import ObservationArrays, first_token_due
from specrl.engine.core.plan import PlanArrays, prefill_budget
from specrl.engine.core.record import StepArrays
from specrl.engine.core.sequences import SequenceState, SequenceTable
from specrl.engine.costs.curve import TARGET, add_chunk
from specrl.kernels.paging import PAGE_SIZE

PATIENCE_SECONDS = 120.0  # past its target, a hopeless prompt stops giving way: overload must not starve it
NO_ROW = -1

Table = Array[SequenceState]


class Counts:
    max_batch_size: int
    running: int
    waiting: int
    admitted: int  # sequences that hold cache, running or waiting
    preemptions: int
    # While a step is scheduled.
    chunks: int
    budget: int  # prompt tokens that are left
    allowance: float  # tokens of cache that later prompts may take, once one has had no room


class Queues(NamedTuple):
    """Rows of the sequence table. `counts` says how much of each array is in use."""

    counts: Array[Counts]
    running: Ints  # ready to decode, oldest first
    waiting: Ints  # not yet read to the end, whether admitted or not, oldest first
    chunks: Ints  # whose prompts this step reads

    @classmethod
    def blank(cls, max_batch_size: int, rows: int) -> "Queues":
        counts = zeros(Counts)
        counts["max_batch_size"] = max_batch_size
        return cls(counts, *(np.zeros(rows, np.int64) for _ in range(3)))


@subroutine
def _insert(rows: Ints, length: int, table: Table, row: int) -> int:
    """Oldest first. Returns the new length."""
    place = length
    while place and table[rows[place - 1]].id > table[row].id:
        rows[place] = rows[place - 1]
        place -= 1
    rows[place] = row
    return length + 1


@subroutine
def _delete(rows: Ints, length: int, row: int) -> int:
    kept = 0
    for index in range(length):
        rows[kept] = rows[index]
        kept += rows[index] != row
    return kept


@compiled
def enqueue(queues: Queues, table: Table, row: int) -> None:
    """Its whole text is read when its turn comes."""
    counts = queues.counts[0]
    table[row].unread, table[row].is_admitted = table[row].context - 1, False
    counts.waiting = _insert(queues.waiting, counts.waiting, table, row)


@compiled
def dequeue(queues: Queues, table: Table, row: int) -> bool:
    """Returns whether it had been admitted, and so has cache to give back."""
    counts, was_admitted = queues.counts[0], table[row].is_admitted
    counts.running = _delete(queues.running, counts.running, row)
    counts.waiting = _delete(queues.waiting, counts.waiting, row)
    counts.admitted -= was_admitted
    table[row].is_admitted = False
    return was_admitted


@subroutine
def queued_row(queues: Queues, index: int) -> int:
    """Of the running sequences and then the waiting ones."""
    running = queues.counts[0].running
    return int(queues.running[index] if index < running else queues.waiting[index - running])


@compiled
def preempt_newest(queues: Queues, table: Table) -> int:
    """Returns its row. Its text is kept, and read again when it returns."""
    counts, newest = queues.counts[0], NO_ROW
    for index in range(counts.running + counts.waiting):
        row = queued_row(queues, index)
        if table[row].is_admitted and (newest == NO_ROW or table[row].id > table[newest].id):
            newest = row
    dequeue(queues, table, newest)
    enqueue(queues, table, newest)
    counts.preemptions += 1
    return newest


@compiled
def footprint(context: int) -> int:
    """The tokens of cache that a sequence needs to be admitted, if it shares none: its pages and one."""
    return ((context + PAGE_SIZE - 1) // PAGE_SIZE + 1) * PAGE_SIZE


@compiled
def rank_prompts(table: Table, rows: Ints, seen: ObservationArrays, plan: PlanArrays) -> None:
    """Set what orders them: `goes_last`, for the hopeless, and then `rank`."""
    order, now, per_token = plan.batch[0], seen.batch[0].now, seen.costs[TARGET].per_prompt_token
    by_deadline = order.by_deadline and (order.has_budget or not seen.batch[0].engine.traits.token_budget)
    for row in rows:
        sequence = table[row]
        due, _, is_hopeless = first_token_due(sequence, now, per_token)
        sequence.goes_last = by_deadline and is_hopeless and now < due + PATIENCE_SECONDS
        sequence.rank = (
            due + order.length_penalty * per_token * sequence.unread if by_deadline else sequence.id
        )
        sequence.was_considered = False


@subroutine
def _is_before(one: SequenceState, other: SequenceState) -> bool:
    return other.goes_last if one.goes_last != other.goes_last else one.rank < other.rank


@compiled
def begin_schedule(
    queues: Queues, table: Table, seen: ObservationArrays, plan: PlanArrays, most_tokens: int
) -> None:
    counts = queues.counts[0]
    counts.chunks, counts.budget, counts.allowance = 0, 0, math.inf
    if counts.waiting and counts.running < counts.max_batch_size:
        counts.budget = min(prefill_budget(seen, plan), most_tokens)
        rank_prompts(table, queues.waiting[: counts.waiting], seen, plan)


@compiled
def next_prompt(queues: Queues, table: Table, vacancy: float) -> int:
    """The row whose turn it is, or NO_ROW. `vacancy` is the largest footprint that the cache has room for.

    Few prompts get a turn in one step, so each is found by a scan, and the queue is never sorted.
    """
    counts, first = queues.counts[0], NO_ROW
    room = math.inf if counts.allowance == math.inf else min(counts.allowance, vacancy)
    if counts.admitted >= counts.max_batch_size:
        room = 0
    for index in range(counts.waiting * (counts.budget > 0)):
        sequence = table[queues.waiting[index]]
        is_eligible = not sequence.was_considered and (
            sequence.is_admitted or footprint(sequence.context) <= room
        )
        if is_eligible and (first == NO_ROW or _is_before(sequence, table[first])):
            first = sequence.row
    if first != NO_ROW:
        table[first].was_considered = True
    return first


@compiled
def take_prompt(queues: Queues, table: Table, row: int, cached: int, step: StepArrays) -> None:
    """Give it a chunk of the budget. If it is admitted only now, the cache had `cached` of its tokens."""
    counts, sequence = queues.counts[0], table[row]
    if not sequence.is_admitted:
        sequence.is_admitted = True
        sequence.unread -= cached
        counts.admitted += 1
        counts.allowance -= footprint(sequence.context)
    sequence.chunk_tokens = min(sequence.unread, counts.budget)
    counts.budget -= sequence.chunk_tokens
    queues.chunks[counts.chunks] = row
    counts.chunks += 1
    add_chunk(step.batch[0].prefill, sequence.chunk_tokens, sequence.context - 1 - sequence.unread)


@compiled
def pass_over(
    queues: Queues, table: Table, row: int, capacity: float, seen: ObservationArrays, plan: PlanArrays
) -> None:
    """It has no room. Later prompts may take only what will still leave it some, once earlier ones end."""
    counts = queues.counts[0]
    rank_prompts(table, queues.running[: counts.running], seen, plan)
    room = capacity - footprint(table[row].context)
    for index in range(counts.running + counts.waiting):
        other = table[queued_row(queues, index)]
        if other.is_admitted and not _is_before(other, table[row]):
            room -= footprint(other.context)
    counts.allowance = min(counts.allowance, room)


@compiled
def commit_chunks(queues: Queues, table: Table) -> None:
    """Count the chunks as read. A prompt that is read to its end joins the batch."""
    counts = queues.counts[0]
    for row in queues.chunks[: counts.chunks]:
        table[row].unread -= table[row].chunk_tokens
        if not table[row].unread:
            counts.waiting = _delete(queues.waiting, counts.waiting, row)
            counts.running = _insert(queues.running, counts.running, table, row)
    counts.chunks = 0


class Scheduler:
    """Python's hold on the queues. `running` and `waiting` are copies, which `refresh` replaces."""

    def __init__(self, table: SequenceTable, max_batch_size: int) -> None:
        self._table, self.queues = table, Queues.blank(max_batch_size, 0)
        self.refresh()

    def refresh(self) -> None:
        """Call it after any change to the queues."""
        self.max_batch_size, running, waiting, _, self.preemptions, *_ = self.queues.counts.item()
        self.running, self.waiting = (
            self.queues.running[:running].copy(),
            self.queues.waiting[:waiting].copy(),
        )

    @property
    def has_room(self) -> bool:
        return bool(len(self.running) < self.max_batch_size)

    @property
    def chunks(self) -> Ints:
        """The rows whose prompts this step reads."""
        return self.queues.chunks[: self.queues.counts["chunks"].item()]

    def add(self, row: int) -> None:
        counts, *rows = self.queues
        self.queues = Queues(counts, *(with_row(one, len(self._table.states)) for one in rows))
        enqueue(self.queues, self._table.states, row)
        self.refresh()

    def start_over(self, rows: list[int], max_batch_size: int) -> None:
        """The cache has been emptied. These wait to be read from their start, and no other is left."""
        self.queues.counts[0] = max_batch_size, 0, 0, 0, self.preemptions, 0, 0, 0
        for row in rows:
            enqueue(self.queues, self._table.states, row)
        self.refresh()
