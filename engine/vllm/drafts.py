"""From a controller's plan to the drafts that vLLM verifies and makes, given what each costs there."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from specrl.engine.core.acceptance import probability
from specrl.engine.core.compiler import allocating
from specrl.engine.core.ngram import match_signal
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import Controller, Plan, PlanArrays, feasible
from specrl.engine.core.record import StepRecord
from specrl.engine.core.sequences import LOOKUP
from specrl.engine.costs.curve import DRAFT, TARGET, pass_seconds
from specrl.engine.policy.file import Policy
from specrl.engine.policy.guard import Guard
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recorder import Explorer
from specrl.engine.vllm.rounds import SteadyRounds
from specrl.engine.vllm.setup import Setup
from specrl.engine.vllm.skipping import Skipping
from specrl.engine.vllm.tracking import Step, VllmRequest
from specrl.engine.vllm.untrained import DepthTrials

ARMS = 4  # that are remembered: the baseline, and a pair's two


def inner_controller(guard: Guard) -> Controller:
    controller = guard.controller
    while isinstance(controller, Explorer | Policy):
        controller = controller.controller
    return controller


@allocating
def _common_depth(seen: ObservationArrays, plan: PlanArrays) -> int:
    """From the plan's least depth to its greatest: the one whose tokens most exceed the price of its time."""
    batch, target, size = seen.batch[0], seen.costs[TARGET], len(seen.sequences)
    least, most = batch.engine.max_depth, 0
    for index, sequence in enumerate(seen.sequences):
        depth = feasible(seen, plan, index, False)[1]
        most = max(most, depth)
        least = min(least, depth) if depth < sequence.tokens_left - 1 else least
    survival, tokens, best, best_surplus = np.ones(size), 0.0, most, -np.inf
    for depth in range(most + 1):
        seconds = pass_seconds(target, size * (1 + depth)) + depth * target.per_pair * batch.context
        if depth >= least and tokens - batch.rate * seconds > best_surplus:
            best, best_surplus = depth, tokens - batch.rate * seconds
        for index, sequence in enumerate(seen.sequences):
            if seen.costs[DRAFT].exists:
                survival[index] *= batch.engine.averages.hit_rate * (sequence.main_room > 0)
            else:
                signal = match_signal(sequence.lookup_match, depth)
                chance = probability(seen.acceptance[sequence.band], LOOKUP, signal)
                survival[index] *= chance * (sequence.lookup_room > 0)
            tokens += survival[index]
    return best


def apply_depths(setup: Setup, step: Step, plan: Plan) -> None:
    """Shorten the step's drafts to the plan's depths, as far as this vLLM gains by that."""
    step.record.plan, seen = plan, step.observation
    if not (setup.shortens and len(seen)):
        return
    if setup.trims:  # by the drafter's confidences, which we cannot see
        step.shorten(np.full(len(seen), plan.depths.max()))
    elif setup.needs_one_depth and not step.reading:  # a pass with a prompt has no full graph anyway
        step.shorten(np.full(len(seen), _common_depth(seen.arrays, plan.arrays)))
    else:
        step.shorten(step.feasible_depths(plan))


class Drafts:
    """A server's own changes to plans: steady rounds, trials of other depths, and skipping the drafter."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._trials = DepthTrials()
        # Arms that take turns must not blend. Stretches that explore share a name, but not a guard.
        self._steady_of = lru_cache(ARMS)(lambda guard: SteadyRounds())
        self._skipping_of = lru_cache(ARMS)(lambda name: Skipping(varies_rounds=setup.varies_rounds))
        self._measuring: Skipping | None = None  # of the last step's controller, if that goes by cost
        self.stale: set[VllmRequest] = set()  # that have a gap in the drafter's cache

    def adjusted(self, step: Step, plan: Plan, name: str, guard: Guard, *, is_profiled: bool) -> Plan:
        """It sets the step's `skips_drafter`."""
        seen, controller = step.observation, inner_controller(guard)
        is_fixed = isinstance(controller, Rule) and not controller.constants
        by_cost = isinstance(controller, Network | Rule) and not is_fixed
        if self._setup.skips:
            skipping = self._skipping_of(name)
            self._measuring = skipping if by_cost else None
            is_due = skipping.is_due(seen, wants_drafts=bool(plan.depths.any()), may_overrule=by_cost)
            step.stale = sum(map(self.stale.__contains__, step.requests)) if self.stale else 0
            if is_due or (step.stale == len(seen) and not step.reading):
                # Other requests can be given a prompt's blocks, so the drafter's part of them must be whole.
                is_shared = self._setup.leaves_gaps and self._setup.shares_prompts
                step.skips_drafter = not (step.reading and is_shared)
                return replace(plan.without_drafts(seen), is_exploring=True)
        if guard.is_overruling(plan):
            return plan
        if by_cost and self._setup.varies_rounds:
            plan = self._steady_of(guard).steadied(plan, seen)
        if not (is_profiled or is_fixed):
            plan = self._trials.varied(plan, seen)
        return plan

    def withdraw_stale(self, requests: list[VllmRequest]) -> None:
        """Before they are observed."""
        for request in filter(self.stale.__contains__, requests) if self.stale else ():
            request.spec_token_ids = []

    def follow(self, step: Step) -> None:
        """Once it is scheduled."""
        if step.skips_drafter and self._setup.leaves_gaps:
            self.stale.update(step.requests, step.reading)

    def notice(self, step: Step, record: StepRecord) -> None:
        is_typical = step.skips_drafter or not (step.stale or record.plan.is_exploring)
        if self._measuring and is_typical and not step.reading:
            self._measuring.notice(record, was_skipped=step.skips_drafter)
