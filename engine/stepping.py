"""The step that the built-in engine and the twin share: observe, schedule, run, commit."""

import itertools
import sys
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from specrl.engine.core.observation import NOBODY_WAITING, DraftEstimate, EngineTraits, Observation, Priors
from specrl.engine.core.plan import IDLE, Plan, default_budget, prefill_budget
from specrl.engine.core.record import StepRecord
from specrl.engine.core.scheduler import NO_ROWS, Chunks, Memory, Scheduler, urgency
from specrl.engine.costs.model import Ints
from specrl.engine.interface import STALE, Chore, Engine
from specrl.engine.requests import Request

FILL_BUDGET = 256  # at least


class SteppingEngine(Engine):
    """A subclass drafts and verifies; the order of prompts and the bookkeeping are here."""

    max_prefill_tokens = sys.maxsize  # in one pass, whatever a plan's budget

    def __init__(
        self, priors: Priors, max_batch_size: int, max_depth: int, traits: EngineTraits, memory: Memory
    ) -> None:
        super().__init__(priors, max_batch_size, max_depth, traits)
        self._ledger = self._monitor.ledger
        self._ids = itertools.count()
        self.scheduler = Scheduler(self._ledger, memory, max_batch_size)

    @abstractmethod
    def _observe(self, rows: Ints) -> Observation:
        """The `_snapshot` of these rows, with every drafter's outlook."""

    @abstractmethod
    def _run(
        self, observation: Observation, plan: Plan, chunks: Chunks, meanwhile: Chore
    ) -> tuple[StepRecord, list[int]]:
        """Draft, trim and verify. Returns the record, and the rows whose texts have ended."""

    def _prepare(self) -> None:
        """Make the batch ready for its next step."""

    def _token_ids(self, row: int) -> Sequence[int]:
        return ()

    def _enqueue(self, request: Request, max_tokens: int, temperature: float) -> tuple[int, int]:
        """Its id and its row."""
        request_id = next(self._ids)
        arrival = self.now() if request.arrival is None else request.arrival
        lengths, targets = (len(request.prompt_ids), max_tokens), (request.slo_ttft, request.slo_tpot)
        row = self._ledger.add(request_id, *lengths, arrival, temperature, *targets)
        self.scheduler.add(row)
        return request_id, row

    def _drop(self, rows: list[int]) -> None:
        self.scheduler.remove(rows)
        for request_id in self._ledger["id"][rows].tolist():
            self._ledger.remove(request_id)

    @property
    def preemptions(self) -> int:
        return self.scheduler.preemptions

    def abort(self, request_id: int) -> None:
        if request_id in self._ledger.row_of:
            self._drop([self._ledger.row_of[request_id]])

    def reset(self, max_batch_size: int | None = None) -> None:
        self._drop(list(self._ledger.row_of.values()))
        self._monitor.forget()
        self.scheduler.max_batch_size = min(max_batch_size or self.max_batch_size, self.max_batch_size)

    def observe(self) -> Observation:
        return self._observe(self.scheduler.running)

    def _snapshot(self, rows: Ints, outlook: DraftEstimate, kv_use: float) -> Observation:
        now, queued, waiting = self.now(), self.scheduler.waiting, NOBODY_WAITING
        if len(queued):
            waiting = urgency(self._ledger, queued, now, self.costs.target.per_prompt_token)
        has_room = len(self.scheduler.running) < self.scheduler.max_batch_size
        return self._monitor.observe(rows, outlook, now, waiting, len(queued), kv_use, has_room)

    def step(
        self, observation: Observation, plan: Plan, started: float | None = None, meanwhile: Chore = list
    ) -> StepRecord:
        started = self.now() if started is None else started
        chunks = self._schedule_step(observation, plan)
        return self._commit(*self._run(observation, plan, chunks, meanwhile), chunks, started)

    def fill(self) -> float:
        began = self.now()
        while self.scheduler.can_read:
            started, nobody = self.now(), self._observe(NO_ROWS)
            plan = replace(IDLE, prefill_budget=max(FILL_BUDGET, default_budget(nobody)))
            if not len((chunks := self._schedule(nobody, plan)).rows):
                break
            self._commit(*self._run(nobody, plan, chunks, list), chunks, started)
        return self.now() - began

    def _schedule_step(self, observation: Observation, plan: Plan) -> Chunks:
        if observation.rows is not self.scheduler.running or len(plan.depths) != len(observation):
            raise ValueError(STALE)
        return self._schedule(observation, plan)

    def _schedule(self, observation: Observation, plan: Plan) -> Chunks:
        if not self.scheduler.can_read:
            return Chunks()
        budget = min(prefill_budget(plan, observation), self.max_prefill_tokens)
        per_token = observation.costs.target.per_prompt_token
        return self.scheduler.schedule(budget, self.now(), per_token, plan.length_penalty)

    def _commit(self, record: StepRecord, ended: list[int], chunks: Chunks, started: float) -> StepRecord:
        now = self._stamp(record, started)
        self._monitor.settle(record, now)
        self.scheduler.commit(chunks)
        if ended:
            record.finished = [self._monitor.finish(row, now, self._token_ids(row)) for row in ended]
            self._drop(ended)
        self._prepare()
        self._stamp(record, started)
        return record

    def _stamp(self, record: StepRecord, started: float) -> float:
        """Give the record all of the wall time up to now, which is returned."""
        now = self.now()
        if not self.simulated:
            record.other_seconds = max(0.0, now - started - record.draft_seconds - record.pass_seconds)
        return now
