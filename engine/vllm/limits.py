"""A plan's share of prompts and of drafting, as limits on one call of vLLM's `schedule`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from specrl.engine.core.plan import Plan, prefill_budget
from specrl.engine.core.scheduler import rank_prompts
from specrl.engine.vllm.setup import Setup
from specrl.engine.vllm.tracking import RequestTracker, Step, VllmRequest

CRAMPED = 0.8  # of the cache in use; beyond it, a prompt that is held back would soon be preempted


@dataclass(frozen=True)
class Limits:
    """None leaves a thing to vLLM."""

    rounds: int | None = None  # that the drafter runs after the pass
    tokens: int | None = None  # in the pass
    budget: int | None = None  # of those, for prompts
    order: Sequence[VllmRequest] = ()  # of the prompts, whether admitted or not
    held: Sequence[VllmRequest] = ()  # running requests that sit the pass out
    overtaking: Sequence[VllmRequest] = ()  # waiting requests that those make way for


class Limiter:
    """vLLM reads the prompts that it has begun before any other. To be overtaken, one must be held back."""

    def __init__(self, setup: Setup, tracker: RequestTracker) -> None:
        self._setup, self._tracker = setup, tracker
        self._refused: set[VllmRequest] = set()  # by vLLM, as when its cache is full: nobody waits for these

    def limits(self, scheduler: Any, step: Step, plan: Plan) -> Limits:
        seen, least = step.observation, self._setup.least_budget
        rounds = self._setup.fixed_rounds
        if step.skips_drafter:
            rounds = 0
        elif self._setup.varies_rounds and plan.max_rounds is not None:
            rounds = min(plan.max_rounds, seen.max_depth)
        elif self._setup.varies_rounds and not len(seen):
            rounds = 1  # which costs no more than none
        # Without a target there is nothing to protect, and vLLM's large passes read prompts fastest.
        if not step.reading or least is None or not (seen.has_targets or plan.length_penalty is None):
            return Limits(rounds)
        budget = prefill_budget(seen.arrays, plan.arrays)
        budget = budget and max(budget, least)
        rows, table = self._tracker.rows_of(step.reading), self._tracker.monitor.table
        rank_prompts(table.states, rows, seen.arrays, plan.arrays)
        order = [
            step.reading[index]
            for index in np.lexsort((table["rank"][rows], table["goes_last"][rows])).tolist()
        ]
        if self._setup.has_priorities:
            order.sort(key=lambda request: request.priority)
        if holding := set(getattr(scheduler, "kv_holding_waiting", ())):  # vLLM admits these first
            order.sort(key=lambda request: request not in holding)
        tokens = len(seen) + int(step.depths.sum()) + budget
        if seen.kv_use > CRAMPED:
            return Limits(rounds, tokens, budget, order)
        return Limits(rounds, tokens, budget, order, *self._make_way(scheduler, order, budget))

    def _make_way(
        self, scheduler: Any, order: list[VllmRequest], budget: int
    ) -> tuple[list[VllmRequest], list[VllmRequest]]:
        begun = {request for request in scheduler.running if request.is_prefill_chunk}
        seats = scheduler.max_num_active_reqs - len(scheduler.running)
        held: list[VllmRequest] = []
        overtaking: list[VllmRequest] = []
        for request in order:
            if not begun:
                break
            unread = self._tracker.unread(request)
            if request in begun:
                if overtaking and unread > budget:
                    held.append(request)
                budget -= unread
                begun.remove(request)
            elif budget > 0 and len(overtaking) < seats and request not in self._refused:
                overtaking.append(request)
                budget -= unread
        return held, overtaking if held else []

    def follow(self, limits: Limits, output: Any) -> None:
        if output.finished_req_ids:
            self._refused.clear()
        self._refused.update(r for r in limits.overtaking if r.request_id not in output.num_scheduled_tokens)


@contextmanager
def imposed(scheduler: Any, limits: Limits) -> Iterator[None]:
    """All is vLLM's own again afterwards, so that it can go on without us at any moment."""
    most_tokens, depths, waiting = (
        scheduler.max_num_scheduled_tokens,
        scheduler.dynamic_sd_lookup,
        scheduler.waiting,
    )
    try:
        if limits.rounds is not None:
            scheduler.dynamic_sd_lookup = [limits.rounds] * (len(scheduler.requests) + 1)
        if limits.tokens is not None:
            scheduler.max_num_scheduled_tokens = min(limits.tokens, most_tokens)
        for request in limits.held:  # never lowered: pipeline stages use it to wait for sampled tokens
            request.next_decode_eligible_step = max(
                request.next_decode_eligible_step, scheduler.current_step + 2
            )
        if limits.order:
            rank = {request: place for place, request in enumerate(limits.order)}
            if not rank.keys().isdisjoint(scheduler.running):
                scheduler.running.sort(key=lambda request: rank.get(request, -1))  # decoding comes first
            if limits.budget and waiting and len(scheduler.running) < scheduler.max_num_active_reqs:
                # A priority queue cannot be reordered, so a plain one stands in for it.
                queued = sorted(waiting, key=lambda request: rank.get(request, -1))
                waiting.remove_requests(queued)
                scheduler.waiting = scheduler.plain_queue(queued)
        yield
    finally:
        scheduler.max_num_scheduled_tokens, scheduler.dynamic_sd_lookup = most_tokens, depths
        if scheduler.waiting is not waiting:
            for request in scheduler.waiting:
                waiting.add_request(request)
            scheduler.waiting = waiting
