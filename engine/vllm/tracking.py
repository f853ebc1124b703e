"""vLLM's requests as observations, plans as shortened drafts, and its outputs as step records.

It imports no vLLM. The served scheduler and the live engine both go through it.
"""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from specrl.engine.core.monitor import Monitor
from specrl.engine.core.ngram import match_signals
from specrl.engine.core.observation import NOBODY_WAITING, DraftEstimate, Observation
from specrl.engine.core.plan import DEPTH_LIMIT, Plan, feasible
from specrl.engine.core.record import StepRecord
from specrl.engine.core.scheduler import urgency
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.model import NO_PREFILL, Ints, Prefill
from specrl.engine.vllm.matches import Matches

TIMED_WITHIN = 0.1  # a pass is learnt from if we can account for its tokens to within this share


class VllmRequest(Protocol):
    """What we use of vLLM's `Request`. Only the last two are written."""

    request_id: str
    arrival_time: float  # wall time
    priority: int
    max_tokens: int
    num_prompt_tokens: int
    num_tokens: int
    num_computed_tokens: int
    sampling_params: Any
    all_token_ids: Sequence[int]
    spec_token_ids: list[int]  # the draft for the next pass; placeholders under asynchronous scheduling
    next_decode_eligible_step: int

    def is_finished(self) -> bool: ...


@dataclass(slots=True, eq=False)
class Tracked:
    request: VllmRequest
    id: int
    row: int  # in the ledger


@dataclass(slots=True)
class Step:
    """One pass, from its observation until its output. Lists follow `observation.sequences`."""

    observation: Observation
    tracked: list[Tracked]
    drafts: list[list[int]]  # whole, as vLLM offered them
    reading: list[Tracked]  # whose prompts are not yet read; once it is scheduled, those in the pass
    plan: Plan | None = None
    prefill: Prefill = NO_PREFILL
    rounds: int = 0  # that the drafter runs after the pass
    tokens: int = 0  # in the pass, by vLLM's count

    def shorten(self, plan: Plan) -> None:
        """Replaces the lists: under asynchronous scheduling all requests share one."""
        self.plan = plan
        depths, _ = feasible(replace(plan, max_rounds=None), self.observation)  # the rounds have run
        for tracked, draft, depth in zip(self.tracked, self.drafts, depths.tolist(), strict=True):
            tracked.request.spec_token_ids = draft[:depth]

    def follow(self, output: Any) -> None:
        """Take in what vLLM has scheduled."""
        scheduled = output.num_scheduled_tokens
        self.rounds, self.tokens = output.num_spec_tokens_to_schedule, output.total_num_scheduled_tokens
        self.reading = [tracked for tracked in self.reading if tracked.request.request_id in scheduled]
        if self.reading:
            counts, ends = np.array(
                [(scheduled[t.request.request_id], t.request.num_computed_tokens) for t in self.reading]
            ).T
            self.prefill = Prefill.of(counts, ends - counts)
        if len(scheduled) == len(self.tracked) + len(self.reading):
            return
        # A request that had to wait is decided afresh; else its draft could only ever shrink.
        for tracked, draft in zip(self.tracked, self.drafts, strict=True):
            request = tracked.request
            if request.request_id not in scheduled and request.num_computed_tokens:  # 0 once preempted
                request.spec_token_ids = draft


class Outcome(NamedTuple):
    """By request id. Read it before vLLM's own update, which cuts the sampled lists at a text's end."""

    verified: dict[str, int]  # draft tokens
    sampled: dict[str, int]

    @classmethod
    def read(cls, scheduler_output: Any, model_output: Any) -> "Outcome":
        drafts = scheduler_output.scheduled_spec_decode_tokens
        verified = dict(zip(drafts, map(len, drafts.values()), strict=True))
        # Tokens that a grammar bars are not the drafter's misses. vLLM 0.35 no longer tells of them.
        for key, barred in (getattr(scheduler_output, "num_invalid_spec_tokens", None) or {}).items():
            verified[key] = verified.get(key, barred) - barred
        sampled = map(len, model_output.sampled_token_ids or ())
        return cls(verified, dict(zip(model_output.req_ids, sampled, strict=False)))


class RequestTracker:
    """Follows requests from step to step. Without draft costs in the priors, drafts count as lookup."""

    def __init__(self, monitor: Monitor, max_model_len: int) -> None:
        self.monitor = monitor
        self.tracked: dict[str, Tracked] = {}
        self.finds_matches = True  # the largest part of our work in a step, so only for those who read them
        self._matches = Matches()
        self._max_model_len = max_model_len
        self._ids = itertools.count()

    def track(
        self,
        request: VllmRequest,
        now: float,
        targets: tuple[float, float] = (math.inf, math.inf),
        request_id: int | None = None,
        arrival: float | None = None,
    ) -> Tracked:
        """Before its first token."""
        prompt, temperature = request.num_prompt_tokens, request.sampling_params.temperature
        request_id = next(self._ids) if request_id is None else request_id
        arrival = now - (time.time() - request.arrival_time) if arrival is None else arrival
        max_tokens = max(1, min(request.max_tokens, self._max_model_len - prompt))
        row = self.monitor.ledger.add(request_id, prompt, max_tokens, arrival, temperature, *targets)
        self._matches.start(row)
        self.tracked[request.request_id] = Tracked(request, request_id, row)
        return self.tracked[request.request_id]

    def forget(self, name: str) -> Tracked | None:
        if tracked := self.tracked.pop(name, None):
            self.monitor.ledger.remove(tracked.id)
        return tracked

    def decoding(self, scheduler: Any) -> list[Tracked]:
        known = self.tracked
        return [
            known[r.request_id] for r in scheduler.running if not r.is_prefill_chunk and r.request_id in known
        ]

    def observe(self, scheduler: Any, ready: list[Tracked], now: float) -> Step:
        drafts = [tracked.request.spec_token_ids for tracked in ready]
        rows, offered = np.array([[t.row for t in ready], list(map(len, drafts))], np.int64)
        room, _, match = outlook = DraftEstimate.blank(len(ready))
        if self.finds_matches and len(asking := offered.nonzero()[0]):  # the others have nothing to decide
            texts = [ready[index].request.all_token_ids for index in asking.tolist()]
            match[LOOKUP, asking] = self._matches.lengths(
                rows[asking], texts, self.monitor.ledger["context"][rows[asking]]
            )
        if self.monitor.priors.costs.draft:
            room[MAIN], room[LOOKUP] = offered, DEPTH_LIMIT * (match[LOOKUP] > 0)
        else:  # vLLM's word on whether there is a proposal, and ours on the match's length
            room[LOOKUP], match[LOOKUP] = offered, np.maximum(match[LOOKUP], offered > 0)
        reading, waiting = self._reading(ready), NOBODY_WAITING
        if reading:
            ledger, queued = self.monitor.ledger, np.array([tracked.row for tracked in reading])
            ledger["unread"][queued] = [t.request.num_tokens - t.request.num_computed_tokens for t in reading]
            waiting = urgency(ledger, queued, now, self.monitor.costs.target.per_prompt_token)
        has_room, kv_use = len(ready) < scheduler.max_num_active_reqs, scheduler.get_kv_cache_usage()
        seen = self.monitor.observe(rows, outlook, now, waiting, len(reading), kv_use, has_room)
        return Step(seen, ready, drafts, reading)

    def _reading(self, ready: list[Tracked]) -> list[Tracked]:
        if len(ready) == len(self.tracked):
            return []
        decoding = set(ready)
        others = (tracked for tracked in self.tracked.values() if tracked not in decoding)
        return [
            t
            for t in others
            if t.request.num_tokens > t.request.num_computed_tokens and not t.request.is_finished()
        ]

    def settle(self, step: Step, outcome: Outcome, now: float, seconds: float | None) -> StepRecord:
        """After vLLM's own update. Without the pass's `seconds`, the record's are the cost model's."""
        seen, tracked = step.observation, step.tracked
        names = [one.request.request_id for one in tracked]
        verified, sampled = (list(map(counts.get, names, itertools.repeat(0))) for counts in outcome)
        delivered = self._new_tokens(tracked, seen.rows, seen.ids)
        used = np.array(verified, np.int64) * (delivered > 0)  # else aborted, preempted or left out
        accepted = np.clip(np.minimum(np.array(sampled, np.int64) - 1, delivered), 0, used)
        has_model = seen.costs.draft is not None
        # The drafter's first round is part of every pass; a lookup that is not verified costs nothing.
        drafted = np.full(len(seen), max(step.rounds - 1, 0)) if has_model else used

        # Drafting and verifying come as one figure, which is shared out as the cost model would.
        drafting = float(seen.costs.drafting_seconds(seen.context, drafted))
        verifying = float(seen.costs.verify_seconds(seen.context, used, step.prefill))
        scale = seconds / (drafting + verifying) if seconds and step.tokens else 1.0
        record = StepRecord(
            seen,
            asked=used if step.plan is None else step.plan.depths,
            drafters=np.full(len(seen), MAIN if has_model else LOOKUP),
            drafted=drafted,
            used=used,
            accepted=accepted,
            delivered=delivered,
            draft_seconds=drafting * scale,
            pass_seconds=verifying * scale,
            prefill=step.prefill,
        )
        if not has_model and np.count_nonzero(used):
            record.signals = match_signals(seen.lookup_match, seen.max_depth)
        unexplained = abs(len(seen) + int(used.sum()) + step.prefill.tokens - step.tokens)
        self.monitor.settle(record, now, is_timed=bool(seconds) and unexplained < TIMED_WITHIN * step.tokens)
        self.monitor.fit_costs()
        for one in itertools.compress(tracked, delivered.tolist()):
            if one.request.is_finished():
                record.finished.append(self.monitor.finish(one.row, now, one.request.all_token_ids[:]))
        # A prefill ends by sampling a token. It counts for its request, and not for the engine's pace.
        if prefilled := [one for one in step.reading if not one.request.is_finished()]:
            rows, ids = np.array([(one.row, one.id) for one in prefilled]).T
            self.monitor.ledger.deliver(rows, self._new_tokens(prefilled, rows, ids), now)
        return record

    def _new_tokens(self, tracked: list[Tracked], rows: Ints, ids: Ints) -> Ints:
        """None for a forgotten request: a pass in flight may outlive it, and its row may be another's."""
        ledger, lengths = self.monitor.ledger, np.array([one.request.num_tokens for one in tracked], np.int64)
        new: Ints = (lengths - ledger["context"][rows]) * (ledger["id"][rows] == ids)
        return new
