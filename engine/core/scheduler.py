"""Continuous batching: whose prompt is read next, who runs, and who gives way when the cache is full."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from specrl.engine.core.observation import Waiting
from specrl.engine.core.sequences import SequenceTable
from specrl.engine.costs.model import NO_PREFILL, Ints, Prefill

# Without a target, a prompt is due after this many times its own reading time. A short one thus gets past
# a long one, and every prompt is first in the end.
SLOWDOWN = 4.0
PATIENCE_SECONDS = 120.0  # past its target, a hopeless prompt stops giving way: overload must not starve it
NO_ROWS: Ints = np.zeros(0, np.int64)


class Memory(Protocol):
    """An engine's cache, as admission sees it. Sizes are in tokens."""

    @property
    def capacity(self) -> float: ...

    @property
    def vacancy(self) -> float:
        """The largest footprint that can be admitted now."""

    def footprint(self, context: Ints) -> Ints:
        """What a sequence needs in order to be admitted, if it shares nothing."""

    def admit(self, row: int) -> int | None:
        """How many of its tokens are cached already; None if there is no room."""

    def release(self, row: int) -> None: ...


class Chunks(NamedTuple):
    """The pieces of prompts for one pass. That of a prompt found whole in the cache is empty."""

    rows: Ints = NO_ROWS
    counts: Ints = NO_ROWS
    prefill: Prefill = NO_PREFILL


def urgency(ledger: SequenceTable, rows: Ints, now: float, per_token: float) -> Waiting:
    """`per_token` is the seconds that reading a prompt token takes."""
    unread, target, generated = (ledger[name][rows] for name in ("unread", "slo_ttft", "generated"))
    has_target = (target < math.inf) & (generated == 0)
    allowed = np.where(has_target, target, (SLOWDOWN * per_token) * (ledger["context"][rows] - generated))
    due = ledger["arrival"][rows] + allowed
    return Waiting(unread, due, has_target & (now + per_token * unread > due), has_target)


def in_order(
    ledger: SequenceTable, rows: Ints, now: float, per_token: float, length_penalty: float | None
) -> Ints:
    """By deadline, the hopeless go last."""
    if length_penalty is None:
        return rows[ledger["id"][rows].argsort()]
    unread, due, is_hopeless, _ = urgency(ledger, rows, now, per_token)
    rank = due + (length_penalty * per_token) * unread
    return rows[np.lexsort((rank, is_hopeless & (now < due + PATIENCE_SECONDS)))]


class Scheduler:
    """Its arrays hold ledger rows, oldest request first. They are replaced, never changed."""

    def __init__(self, ledger: SequenceTable, memory: Memory, max_batch_size: int) -> None:
        self.max_batch_size = max_batch_size
        self.running = NO_ROWS  # ready to decode
        self.waiting = NO_ROWS  # not yet read to the end, whether admitted or not
        self.admitted: set[int] = set()
        self.preemptions = 0
        self.chosen: dict[int, int] = {}  # tokens by row, from `schedule` until `commit`
        self._ledger = ledger
        self._memory = memory

    @property
    def can_read(self) -> bool:
        """Whether a prompt waits, and the batch has a place for it."""
        return len(self.waiting) > 0 and len(self.running) < self.max_batch_size

    def add(self, row: int) -> None:
        self.waiting = np.append(self.waiting, row)

    def remove(self, rows: list[int]) -> None:
        stays = np.ones(len(self._ledger.states), bool)
        stays[rows] = False
        self.running, self.waiting = self.running[stays[self.running]], self.waiting[stays[self.waiting]]
        for row in rows:
            if row in self.admitted:
                self.admitted.remove(row)
                self._memory.release(row)

    def preempt_newest(self) -> int:
        """Returns its row. Its text is kept, and read again when it returns."""
        ledger = self._ledger
        row = max(self.admitted, key=ledger["id"].__getitem__)
        self.remove([row])
        ledger["unread"][row] = ledger["context"][row] - 1
        self.waiting = self._oldest_first(self.waiting, np.array([row]))
        self.preemptions += 1
        return row

    def start_over(self, rows: list[int]) -> None:
        """The memory has been emptied. These wait to be read from their start, and no other is left."""
        self.running, self.admitted, self.chosen = NO_ROWS, set(), {}
        self.waiting = self._oldest_first(NO_ROWS, np.array(rows, np.int64))
        self._ledger["unread"][self.waiting] = self._ledger["context"][self.waiting] - 1

    def _oldest_first(self, rows: Ints, more: Ints) -> Ints:
        rows = np.concatenate([rows, more])
        return rows[self._ledger["id"][rows].argsort()]

    def schedule(self, budget: int, now: float, per_token: float, length_penalty: float | None) -> Chunks:
        """Spend `budget` tokens on waiting prompts, in the order that a Plan's `length_penalty` gives.

        A prompt is admitted only when its turn comes, so that it can reuse the one before it.
        """
        ledger, chosen, allowance = self._ledger, self.chosen, math.inf
        chosen.clear()
        ordered = partial(in_order, ledger, now=now, per_token=per_token, length_penalty=length_penalty)
        queue = ordered(self.waiting)
        while budget > 0 and len(queue := self._eligible(queue, allowance)):
            row, queue = int(queue[0]), queue[1:]
            if row not in self.admitted:
                chosen[row] = 0  # so that a failure to admit it is put down to it
                if (cached := self._memory.admit(row)) is None:
                    del chosen[row]
                    allowance = min(allowance, self._room_beside(row, ordered))
                    continue
                self.admitted.add(row)
                ledger["unread"][row] -= cached
                allowance -= float(self._memory.footprint(ledger["context"][row]))
            chosen[row] = min(int(ledger["unread"][row]), budget)
            budget -= chosen[row]
        rows, counts = np.array([list(chosen), list(chosen.values())], np.int64)
        cached_before = ledger["context"][rows] - 1 - ledger["unread"][rows]
        return Chunks(rows, counts, Prefill.of(counts, cached_before))

    def _eligible(self, queue: Ints, allowance: float) -> Ints:
        """Those that are being read, and those that may be admitted within `allowance` tokens of cache."""
        if len(self.admitted) >= self.max_batch_size:
            allowance = 0
        if allowance == math.inf:
            return queue
        is_admitted = np.zeros(len(self._ledger.states), bool)
        is_admitted[list(self.admitted)] = True
        fits = self._memory.footprint(self._ledger["context"][queue]) <= min(allowance, self._memory.vacancy)
        return queue[is_admitted[queue] | fits]

    def _room_beside(self, blocked: int, ordered: Callable[[Ints], Ints]) -> float:
        """What later prompts may take while `blocked` has no room, so that they never keep it out.

        It fits beside all of them once the sequences that came before it have ended.
        """
        order = ordered(np.array([blocked, *self.admitted]))
        from_blocked_on = order[(order == blocked).argmax() :]
        return self._memory.capacity - float(
            self._memory.footprint(self._ledger["context"][from_blocked_on]).sum()
        )

    def commit(self, chunks: Chunks) -> None:
        """Count the chunks as read. A prompt that is read to its end joins the batch."""
        if not len(chunks.rows):
            self.running = self.running.copy()  # which marks earlier observations as stale
            return
        self.chosen.clear()
        unread = self._ledger["unread"]
        unread[chunks.rows] -= chunks.counts
        ready = chunks.rows[unread[chunks.rows] == 0]
        self.running = self._oldest_first(self.running, ready)
        self.waiting = self.waiting[(self.waiting[:, None] != ready).all(1)]
