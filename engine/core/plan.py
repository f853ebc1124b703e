"""A plan, which is what a controller decides for one step, and the limits that every engine puts on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from specrl.engine.core.arrays import Array, Floats, Ints, zeros
from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.observation import Observation, ObservationArrays, Priors
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.curve import DEPTH_LIMIT, DRAFT, TARGET

LEAST_BUDGET = 16  # tokens; a CPU's knee is so early that prompts would crawl through it
IDLE_BUDGETS = 4  # with nobody to hold up, a step need only be short enough to let a newcomer past
UNTRIMMED = 1e3  # a weight that the trim never cuts


class SequencePlan:
    depth: int
    drafter: int
    threshold: float
    weight: float
    # What the planner worked out on the way. Features read it, and an agent's action changes it.
    slack_ratio: float  # the time that its TPOT target allows over the time needed; infinite without one
    needed_seconds: float  # at the present speed, and with no prompts in the way
    is_lost: bool  # it can no longer meet its targets
    uses_main: bool
    main_depth: int
    lookup_depth: int
    weight_factor: float
    threshold_factor: float


class BatchPlan:
    """The rest of a Plan. `trims` enables the weights, and each other flag the field after it."""

    trims: bool
    min_confidence: float
    has_budget: bool
    prefill_budget: int
    has_rounds: bool
    max_rounds: int
    by_deadline: bool
    length_penalty: float
    # The planner's own.
    threshold: float  # for a sequence of the mean weight
    mean_weight: float


class PlanArrays(NamedTuple):
    batch: Array[BatchPlan]
    sequences: Array[SequencePlan]

    @classmethod
    def blank(cls, size: int) -> "PlanArrays":
        return cls(zeros(BatchPlan), zeros(SequencePlan, size))


@dataclass(frozen=True)
class Plan:
    """Arrays are [N], one entry for each observed sequence."""

    depths: Ints
    drafters: Ints  # MAIN or LOOKUP
    thresholds: Floats  # stop drafting once the draft so far is less likely than this to be accepted
    weights: Floats | None = None  # of each sequence's tokens, in the trim; None for no trim
    min_confidence: float = 0.0  # stop drafting after a token with less raw confidence
    prefill_budget: int | None = None  # prompt tokens that the pass may read; None for the default
    max_rounds: int | None = None  # of the main drafter, whose rounds the whole batch pays for
    # Prompts go by deadline plus this many times their reading time. None is first come, first served.
    length_penalty: float | None = 0.0
    is_exploring: bool = False  # it overrules the controller, which is then not to blame for the step

    @classmethod
    def of_depths(cls, depths: Sequence[int] | Ints) -> "Plan":
        return cls(np.asarray(depths, np.int64), np.full(len(depths), MAIN), np.zeros(len(depths)))

    @classmethod
    def unpack(cls, arrays: PlanArrays) -> "Plan":
        rows = arrays.sequences
        trims, confidence, has_budget, budget, has_rounds, rounds, by_deadline, penalty, *_ = (
            arrays.batch.item()
        )
        plan = cls(
            rows["depth"],
            rows["drafter"],
            rows["threshold"],
            rows["weight"] if trims else None,
            confidence,
            budget if has_budget else None,
            rounds if has_rounds else None,
            penalty if by_deadline else None,
        )
        vars(plan)["arrays"] = arrays
        return plan

    @cached_property
    def arrays(self) -> PlanArrays:
        batch, rows = arrays = PlanArrays.blank(len(self.depths))
        rows["depth"], rows["drafter"], rows["threshold"] = self.depths, self.drafters, self.thresholds
        if self.weights is not None:
            rows["weight"] = self.weights
        optional = (self.prefill_budget, self.max_rounds, self.length_penalty)
        flagged = (part for value in optional for part in (value is not None, value or 0))
        batch[0] = (self.weights is not None, self.min_confidence, *flagged, 0, 0)
        return arrays

    def without_drafts(self, observation: Observation) -> "Plan":
        """Plain decoding, with this plan's prefill budget and order."""
        rounds = 0 if observation.traits.drafts_ahead else None
        return replace(self, depths=0 * self.depths, weights=None, max_rounds=rounds, is_exploring=False)


class Controller(Protocol):
    @property
    def priors(self) -> Priors | None:
        """The costs and calibration that it was tuned with, for the engine to use; None if it has none."""

    def decide(self, observation: Observation) -> Plan:
        """There is at least one sequence."""


IDLE = Plan.of_depths(())


def idle_plan(controller: Controller) -> Plan:
    """For a step with nothing to decode. The controller, or its `planner`, may say how prompts are read."""
    plan: Plan = getattr(getattr(controller, "planner", controller), "idle_plan", IDLE)
    return plan


def is_sound(plan: Plan, size: int) -> bool:
    """Whether an engine can run it on `size` sequences. What is not even a Plan may raise."""
    levels = [plan.thresholds] if plan.weights is None else [plan.thresholds, plan.weights]
    return (
        all(array.shape == (size,) for array in (plan.depths, plan.drafters, *levels))
        and plan.depths.dtype.kind == plan.drafters.dtype.kind == "i"
        and all(isinstance(cap, int | np.integer | None) for cap in (plan.prefill_budget, plan.max_rounds))
        and _is_in_range(plan.arrays)
    )


@compiled
def _is_in_range(plan: PlanArrays) -> bool:
    batch = plan.batch[0]
    is_in_range = batch.prefill_budget >= 0 and batch.max_rounds >= 0 and batch.length_penalty >= 0
    for own in plan.sequences:
        is_in_range &= 0 <= own.depth <= DEPTH_LIMIT and MAIN <= own.drafter <= LOOKUP
        is_in_range &= math.isfinite(own.threshold + own.weight)
    return is_in_range


@compiled
def default_budget(seen: ObservationArrays) -> int:
    """A knee's worth of tokens, or the batch size if that is more: about a plain step's time."""
    size = len(seen.sequences)
    return max(seen.costs[TARGET].knee_tokens, size, LEAST_BUDGET) * (1 if size else IDLE_BUDGETS)


@compiled
def prefill_budget(seen: ObservationArrays, plan: PlanArrays) -> int:
    """With no sequence to decode, a budget of 0 would stop the engine."""
    batch = plan.batch[0]
    if batch.has_budget and (batch.prefill_budget or len(seen.sequences)):
        return batch.prefill_budget
    budget, decoding_tokens = seen.batch[0].engine.traits.token_budget, 0
    for index in range(len(plan.sequences)):
        decoding_tokens += 1 + plan.sequences[index].depth
    return max(budget - decoding_tokens, LEAST_BUDGET) if budget else default_budget(seen)


@subroutine
def free_tokens(seen: ObservationArrays, index: int) -> int:
    """The forced tokens that either drafter starts with. A head must run for them as for any other."""
    return (
        0 if seen.costs[DRAFT].rereads else min(seen.sequences[index].forced, seen.batch[0].engine.max_depth)
    )


@subroutine
def feasible(seen: ObservationArrays, plan: PlanArrays, index: int, caps_rounds: bool) -> tuple[int, int]:
    """The drafter and the depth that one sequence can really have.

    A step always adds one token of the target's, so a sequence with one token left drafts none.
    Without a main drafter, every draft comes from lookup.
    """
    sequence, own, batch = seen.sequences[index], plan.sequences[index], plan.batch[0]
    depth = min(own.depth, sequence.tokens_left - 1, seen.batch[0].engine.max_depth)
    if own.drafter != MAIN or not seen.costs[DRAFT].exists:
        return LOOKUP, max(min(depth, sequence.lookup_room), 0)
    if caps_rounds and batch.has_rounds:
        depth = min(depth, batch.max_rounds + free_tokens(seen, index))
    return MAIN, max(min(depth, sequence.main_room), 0)
