"""The step that the built-in engine and the simulator share: observe, schedule, run, commit."""

import itertools
import sys
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from specrl.engine.core.arrays import Ints
from specrl.engine.core.monitor import NO_ROWS
from specrl.engine.core.observation import EngineTraits, Observation, Priors
from specrl.engine.core.plan import IDLE, Plan, default_budget
from specrl.engine.core.record import StepRecord
from specrl.engine.core.scheduler import Scheduler, begin_schedule, commit_chunks, dequeue
from specrl.engine.interface import STALE, Chore, Engine
from specrl.engine.requests import Request

FILL_BUDGET = 256  # at least


class SteppingEngine(Engine):
    """A subclass has the cache, and drafts and verifies. The queues and the bookkeeping are here."""

    max_prefill_tokens = sys.maxsize  # in one pass, whatever a plan's budget

    def __init__(self, priors: Priors, max_batch_size: int, max_depth: int, traits: EngineTraits) -> None:
        super().__init__(priors, max_batch_size, max_depth, traits)
        self._table = self._monitor.table
        self._ids = itertools.count()
        self.scheduler = Scheduler(self._table, max_batch_size)

    @abstractmethod
    def _estimate(self, observation: Observation) -> None:
        """Write the draft estimates and `kv_use` into a new observation."""

    @abstractmethod
    def _admit_prompts(self, record: StepRecord) -> None:
        """After `begin_schedule`: take or pass over each `next_prompt`, as the cache allows."""

    @abstractmethod
    def _run(self, record: StepRecord, reading: Ints, meanwhile: Chore) -> list[int]:
        """Draft, trim, verify and `count_work`, with a chunk of each row in `reading`.

        Returns the rows whose texts have ended.
        """

    @abstractmethod
    def _prepare(self) -> None:
        """Make room for the batch's next step, preempting if need be."""

    def _release(self, row: int, *, was_admitted: bool) -> None:
        """The request has left."""

    def _text(self, row: int) -> tuple[Sequence[int], Sequence[bool]]:
        """`Finished.token_ids` and `was_forced`."""
        return (), ()

    def _enqueue(self, request: Request, max_tokens: int, temperature: float) -> tuple[int, int]:
        """Its id and its row."""
        request_id = next(self._ids)
        arrival = self.now() if request.arrival is None else request.arrival
        lengths, targets = (len(request.prompt_ids), max_tokens), (request.slo_ttft, request.slo_tpot)
        row = self._table.add(request_id, *lengths, arrival, temperature, targets)
        self._table["in_job"][row] = request.in_job
        self.scheduler.add(row)
        return request_id, row

    def _drop(self, rows: list[int]) -> None:
        for row, request_id in zip(rows, self._table["id"][rows].tolist(), strict=True):
            self._release(row, was_admitted=dequeue(self.scheduler.queues, self._table.states, row))
            self._table.remove(request_id)
        self.scheduler.refresh()

    @property
    def preemptions(self) -> int:
        return int(self.scheduler.preemptions)

    def abort(self, request_id: int) -> None:
        if request_id in self._table.row_of:
            self._drop([self._table.row_of[request_id]])

    def reset(self, max_batch_size: int | None = None) -> None:
        self._drop(list(self._table.row_of.values()))
        self._monitor.forget()
        self.scheduler.start_over([], min(max_batch_size or self.max_batch_size, self.max_batch_size))

    def observe(self) -> Observation:
        return self._observe(self.scheduler.running)

    def _observe(self, rows: Ints) -> Observation:
        observation = self._monitor.observe(rows, self.scheduler.waiting, self.now(), self.scheduler.has_room)
        self._estimate(observation)
        return observation

    def step(
        self, observation: Observation, plan: Plan, started: float | None = None, meanwhile: Chore = list
    ) -> StepRecord:
        started = self.now() if started is None else started
        if observation.rows is not self.scheduler.running or len(plan.depths) != len(observation):
            raise ValueError(STALE)
        record = StepRecord(observation, plan)
        self._run_and_commit(record, self._schedule(record), started, meanwhile)
        return record

    def fill(self) -> float:
        began = self.now()
        while len(self.scheduler.waiting):
            started, nobody = self.now(), self._observe(NO_ROWS)
            plan = replace(IDLE, prefill_budget=max(FILL_BUDGET, default_budget(nobody.arrays)))
            if not len(reading := self._schedule(record := StepRecord(nobody, plan))):
                break
            self._run_and_commit(record, reading, started, list)
        return self.now() - began

    def _schedule(self, record: StepRecord) -> Ints:
        """The rows whose prompts this step reads."""
        if not len(self.scheduler.waiting):
            return NO_ROWS
        seen, plan = record.observation.arrays, record.plan.arrays
        begin_schedule(self.scheduler.queues, self._table.states, seen, plan, self.max_prefill_tokens)
        self._admit_prompts(record)
        return self.scheduler.chunks

    def _run_and_commit(self, record: StepRecord, reading: Ints, started: float, meanwhile: Chore) -> None:
        ended = self._run(record, reading, meanwhile)
        self._monitor.settle(record, now := self._stamp(record, started))
        if len(reading):
            commit_chunks(self.scheduler.queues, self._table.states)
        self.scheduler.refresh()  # which also marks earlier observations as stale
        if ended:
            record.finished = [self._monitor.finish(row, now, *self._text(row)) for row in ended]
            self._drop(ended)
        self._prepare()
        self._stamp(record, started)

    def _stamp(self, record: StepRecord, started: float) -> float:
        """Give the record all of the wall time up to now, which is returned."""
        now = self.now()
        if not self.simulated:
            record.extend_to(now - started)
        return now
