"""vLLM's requests as observations, plans as shortened drafts, and its outputs as step records.

It imports no vLLM. The served scheduler and the live engine both go through it.
"""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from specrl.engine.control.ledger import LOOKUP, MAIN, with_row
from specrl.engine.control.monitor import Monitor
from specrl.engine.control.observation import Observation, Outlook
from specrl.engine.control.plan import DEPTH_LIMIT, Plan, feasible
from specrl.engine.control.record import StepRecord
from specrl.engine.lookup import find_matches

LOOKUP_WINDOW = 2048  # tokens; between one and two of these at a text's end are searched


class VllmRequest(Protocol):
    """What we read of vLLM's `Request`. Only `spec_token_ids` is written."""

    request_id: str
    arrival_time: float  # wall time
    max_tokens: int
    num_prompt_tokens: int
    sampling_params: Any
    all_token_ids: Sequence[int]
    spec_token_ids: list[int]  # the draft for the next pass; placeholders under asynchronous scheduling

    def is_finished(self) -> bool: ...


@dataclass(slots=True, eq=False)
class Tracked:
    """One of vLLM's requests, with the history that a controller reads."""

    request: VllmRequest
    id: int
    row: int  # in the ledger
    counted: int  # tokens of its text that the ledger knows of
    window_start: int  # the part of its text that is in `Steering._windows`
    window_end: int


@dataclass(slots=True)
class Step:
    """One verify pass, from its observation until its output. Lists follow `observation.sequences`."""

    observation: Observation
    tracked: list[Tracked]
    drafts: list[list[int]]  # whole, as vLLM offered them
    plan: Plan | None = None

    def shorten(self, plan: Plan) -> None:
        """Replaces the lists: under asynchronous scheduling all requests share one."""
        self.plan = plan
        depths, _ = feasible(replace(plan, max_rounds=None), self.observation)  # the rounds have run
        for tracked, draft, depth in zip(self.tracked, self.drafts, depths.tolist(), strict=True):
            tracked.request.spec_token_ids = draft[:depth]


class Outcome(NamedTuple):
    """By request id. Read it before vLLM's own update, which cuts the sampled lists at a text's end."""

    verified: dict[str, int]  # draft tokens
    sampled: dict[str, int]

    @classmethod
    def read(cls, scheduler_output: Any, model_output: Any) -> "Outcome":
        barred = scheduler_output.num_invalid_spec_tokens or {}  # by a grammar: not the drafter's misses
        drafts = scheduler_output.scheduled_spec_decode_tokens
        return cls(
            {key: len(draft) - barred.get(key, 0) for key, draft in drafts.items()},
            dict(zip(model_output.req_ids, map(len, model_output.sampled_token_ids or ()), strict=False)),
        )


class Steering:
    """Follows requests from step to step. Without draft costs in the priors, drafts count as lookup."""

    def __init__(self, monitor: Monitor, max_model_len: int, *, matches: bool = True) -> None:
        """Without `matches`, no text is searched: that is the largest part of our work in a step."""
        self.monitor = monitor
        self.tracked: dict[str, Tracked] = {}
        self._matches = matches
        self._max_model_len = max_model_len
        self._ids = itertools.count()
        self._windows = np.zeros((0, 2 * LOOKUP_WINDOW if matches else 0), np.int32)  # by row

    def track(
        self,
        request: VllmRequest,
        now: float,
        request_id: int | None = None,
        arrival: float | None = None,
        targets: tuple[float, float] = (math.inf, math.inf),
    ) -> Tracked:
        """Before its first token."""
        prompt, temperature = request.num_prompt_tokens, request.sampling_params.temperature
        request_id = next(self._ids) if request_id is None else request_id
        arrival = now - (time.time() - request.arrival_time) if arrival is None else arrival
        max_tokens = max(1, min(request.max_tokens, self._max_model_len - prompt))
        row = self.monitor.ledger.add(request_id, prompt, max_tokens, arrival, temperature, *targets)
        self._windows = with_row(self._windows, row)
        start = max(0, prompt - LOOKUP_WINDOW)
        self.tracked[request.request_id] = Tracked(request, request_id, row, prompt, start, start)
        return self.tracked[request.request_id]

    def forget(self, name: str) -> Tracked | None:
        if tracked := self.tracked.pop(name, None):
            self.monitor.ledger.remove(tracked.id)
        return tracked

    def observe(self, ready: list[Tracked], now: float, queue_length: int, kv_use: float) -> Step:
        drafts = [tracked.request.spec_token_ids for tracked in ready]
        rows, offered = np.array([[t.row for t in ready], list(map(len, drafts))], np.int64)
        room, _, match = outlook = Outlook.blank(len(ready))
        if self._matches and len(asking := offered.nonzero()[0]):  # the others have nothing to decide
            lengths = np.array([self._copy_text(ready[index]) for index in asking.tolist()])
            match[LOOKUP, asking] = find_matches(self._windows, rows[asking], lengths)[1]
        if self.monitor.priors.costs.draft:
            room[MAIN] = offered
        else:  # vLLM's word on whether there is a proposal, and ours on the match's length
            match[LOOKUP] = np.maximum(match[LOOKUP], offered > 0)
        room[LOOKUP] = DEPTH_LIMIT * (match[LOOKUP] > 0)
        return Step(
            self.monitor.observe(rows, outlook, now, queue_length=queue_length, kv_use=kv_use), ready, drafts
        )

    def _copy_text(self, tracked: Tracked) -> int:
        """Bring its window up to date, and return the window's length."""
        if tracked.counted - tracked.window_start > self._windows.shape[1]:
            tracked.window_start = tracked.window_end = tracked.counted - LOOKUP_WINDOW
        known, length = tracked.window_end - tracked.window_start, tracked.counted - tracked.window_start
        self._windows[tracked.row, known:length] = tracked.request.all_token_ids[
            tracked.window_end : tracked.counted
        ]
        tracked.window_end = tracked.counted
        return length

    def _count(self, tracked: Tracked) -> int:
        """Its new tokens. None once it is forgotten, since its row may be another's by then."""
        if self.tracked.get(tracked.request.request_id) is not tracked:
            return 0
        new = max(0, len(tracked.request.all_token_ids) - tracked.counted)
        tracked.counted += new
        return new

    def settle(self, step: Step, outcome: Outcome, now: float, seconds: float | None) -> StepRecord:
        """After vLLM's own update. `seconds` is None for a pass that also did other work.

        `drafted` is what vLLM's draft model made ahead of the plan, so it can exceed `asked`.
        """
        rows = []
        for tracked, draft in zip(step.tracked, step.drafts, strict=True):
            key, delivered = tracked.request.request_id, self._count(tracked)
            used = outcome.verified.get(key, 0) if delivered else 0  # else aborted, preempted or left out
            accepted = min(outcome.sampled[key] - 1, delivered, used) if used else 0
            rows.append((max(len(draft), used), used, accepted, delivered))
        drafted, used_depths, accepted_depths, delivered_tokens = np.array(rows, np.int64).reshape(-1, 4).T
        observation, costs, pace = step.observation, step.observation.priors.costs, self.monitor.pace
        if costs.draft is None:
            drafted = used_depths  # a lookup that is not verified costs nothing

        # Drafting and verifying come as one figure, which is shared out as the profile would.
        drafting = float(costs.drafting_seconds(observation.context, drafted)) * pace.draft_ratio
        verifying = float(costs.verify_seconds(observation.context, used_depths)) * pace.verify_ratio
        scale = seconds / (drafting + verifying) if seconds else 1.0
        record = StepRecord(
            observation,
            asked=used_depths if step.plan is None else step.plan.depths,
            drafters=np.full(len(rows), MAIN if costs.draft else LOOKUP),
            drafted=drafted,
            used=used_depths,
            accepted=accepted_depths,
            delivered=delivered_tokens,
            draft_seconds=drafting * scale,
            pass_seconds=verifying * scale,
        )
        self.monitor.settle(record, now, is_timed=seconds is not None)
        self.monitor.fit_costs()
        for tracked, row in zip(step.tracked, rows, strict=True):
            if row[-1] and tracked.request.is_finished():
                tokens = tracked.request.all_token_ids[: tracked.counted]
                record.finished.append(self.monitor.finish(tracked.row, now, tokens))
        return record

    def count_prefill_tokens(self, prefilled: Iterable[Tracked], now: float) -> None:
        """A prefill ends by sampling a token. It counts for its request, and not for the engine's pace."""
        if counts := [(tracked.row, self._count(tracked)) for tracked in prefilled]:
            rows, tokens = np.array(counts).T
            self.monitor.ledger.deliver(rows, tokens, now)
