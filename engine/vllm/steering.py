"""vLLM's requests as observations, plans as shortened drafts, and its outputs as step records.

It imports no vLLM. The served scheduler and the live engine both go through it.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from specrl.engine.control.monitor import StepRecord, finish, settle
from specrl.engine.control.observation import Observation, Pace, Priors, SequenceState
from specrl.engine.control.plan import Plan, feasible
from specrl.engine.lookup import LookupIndex

LOOKUP_WINDOW = 2048  # tokens of a prompt; indexing a longer one would stall every other request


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
    state: SequenceState
    lookup: LookupIndex = field(default_factory=LookupIndex)
    indexed: int = 0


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
        depths, _ = feasible(plan, self.observation)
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
    """Follows requests from step to step. Without draft costs in `priors`, drafts count as lookup."""

    def __init__(self, priors: Priors, max_depth: int, max_model_len: int, *, matches: bool = True) -> None:
        """Without `matches`, no lookup index is kept: it is the largest part of our work in a step."""
        self.matches = matches
        self.priors = priors
        self.max_depth = max_depth
        self.max_model_len = max_model_len
        self.pace = Pace()
        self.tracked: dict[str, Tracked] = {}

    def track(self, request: VllmRequest, now: float) -> Tracked:
        """Before its first token."""
        prompt = request.num_prompt_tokens
        state = SequenceState(
            request.request_id,
            context=prompt,
            tokens_left=max(1, min(request.max_tokens, self.max_model_len - prompt)),
            arrival=now - (time.time() - request.arrival_time),
            temperature=request.sampling_params.temperature,
        )
        tracked = Tracked(request, state, indexed=prompt)
        if self.matches:
            tracked.lookup.extend(request.all_token_ids[max(0, prompt - LOOKUP_WINDOW) : prompt])
        self.tracked[request.request_id] = tracked
        return tracked

    def observe(self, ready: list[Tracked], now: float, queue_length: int, kv_use: float) -> Step:
        drafts = [tracked.request.spec_token_ids for tracked in ready]
        is_lookup = self.priors.costs.draft is None
        for tracked, draft in zip(ready, drafts, strict=True):
            state, lookup = tracked.state, tracked.lookup
            # A request without a draft has nothing to decide, and its index can wait.
            if draft and self.matches and tracked.indexed < state.context:
                lookup.extend(tracked.request.all_token_ids[tracked.indexed : state.context])
                tracked.indexed = state.context
            if is_lookup:  # vLLM's word on whether there is a proposal, and ours on the match's length
                state.lookup_match = (lookup.match or 1) if draft else 0
            else:
                state.lookup_match, state.draft_room = lookup.match, len(draft)
        states = [tracked.state for tracked in ready]
        observation = Observation(states, self.priors, self.pace, self.max_depth, now, queue_length, kv_use)
        return Step(observation, ready, drafts)

    def settle(
        self, step: Step, outcome: Outcome, now: float, seconds: float | None, *, acceptance: bool = True
    ) -> StepRecord:
        """After vLLM's own update. `seconds` is None for a pass that also did other work.

        `drafted` is what vLLM's draft model made ahead of the plan, so it can exceed `asked`.
        """
        rows = []
        for tracked, draft in zip(step.tracked, step.drafts, strict=True):
            key, delivered = tracked.request.request_id, _uncounted(tracked)
            used = outcome.verified.get(key, 0) if delivered else 0  # else aborted, preempted or left out
            accepted = min(outcome.sampled[key] - 1, delivered, used) if used else 0
            rows.append((max(len(draft), used), used, accepted, delivered))
        drafted, used_depths, accepted_depths, delivered_tokens = np.array(rows).T
        observation, costs = step.observation, step.observation.priors.costs
        if costs.draft is None:
            drafted = used_depths  # a lookup that is not verified costs nothing

        # Drafting and verifying come as one figure, which is shared out as the profile would.
        drafting = float(costs.drafting_seconds(observation.context, drafted)) * self.pace.draft_ratio
        verifying = float(costs.verify_seconds(observation.context, used_depths)) * self.pace.verify_ratio
        scale = 1.0 if seconds is None else seconds / (drafting + verifying)
        record = StepRecord(
            observation,
            asked=used_depths if step.plan is None else step.plan.depths,
            use_lookup=np.full(len(rows), costs.draft is None),
            drafted=drafted,
            used=used_depths,
            accepted=accepted_depths,
            delivered=delivered_tokens,
            draft_seconds=drafting * scale,
            verify_seconds=verifying * scale,
        )
        settle(record, now, acceptance=acceptance)
        for tracked, row in zip(step.tracked, rows, strict=True):
            if row[-1] and tracked.request.is_finished():
                tokens = tracked.request.all_token_ids[: tracked.state.context]
                record.finished.append(finish(tracked.state, now, tokens))
        return record

    def count_prefill_tokens(self, prefilled: Iterable[Tracked], now: float) -> None:
        """A prefill ends by sampling a token. It counts for its request, and not for the engine's pace."""
        ahead = [tracked for tracked in prefilled if _uncounted(tracked)]
        if not ahead:
            return
        observation = Observation([t.state for t in ahead], self.priors, Pace(), self.max_depth, now)
        none, delivered = np.zeros(len(ahead), np.int64), np.array([_uncounted(t) for t in ahead])
        settle(StepRecord(observation, none, none > 0, none, none, none, delivered, 0.0, 0.0), now)


def _uncounted(tracked: Tracked) -> int:
    return max(0, len(tracked.request.all_token_ids) - tracked.state.context)
