"""What a controller decides, and how every engine applies it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.model import Floats, Ints

DEPTH_LIMIT = 16  # the largest --max-depth
LEAST_BUDGET = 16  # tokens; a CPU's knee is so early that prompts would crawl through it
IDLE_BUDGETS = 4  # with nobody to hold up, a step need only be short enough to let a newcomer past


@dataclass(frozen=True)
class Plan:
    """Arrays are [N], one entry for each observed sequence."""

    depths: Ints
    drafters: Ints  # MAIN or LOOKUP
    floors: Floats  # stop drafting once the draft so far is less likely than this to survive
    worths: Floats | None = None  # what the trim takes each sequence's token to be worth; None for no trim
    min_confidence: float = 0.0  # stop drafting after a token with less raw confidence
    prefill_budget: int | None = None  # prompt tokens that may ride in the pass; None for the default
    max_rounds: int | None = None  # of the main drafter, whose rounds the whole batch pays for
    # Prompts go by deadline plus this many times their reading time. None is first come, first served.
    length_penalty: float | None = 0.0
    is_exploring: bool = False  # it overrules the controller, which is then not to blame for the step

    @classmethod
    def of_depths(cls, depths: Sequence[int] | Ints) -> "Plan":
        return cls(np.asarray(depths, np.int64), np.full(len(depths), MAIN), np.zeros(len(depths)))


class Controller(Protocol):
    @property
    def priors(self) -> Priors | None:
        """The costs and calibration that it was tuned with, for the engine to use; None if it has none."""

    def decide(self, observation: Observation) -> Plan:
        """There is at least one sequence."""


IDLE = Plan.of_depths(())


def idle_plan(controller: Controller) -> Plan:
    """For a step with nothing to decode. A controller that cares how prompts are read then says so."""
    plan: Plan = getattr(controller, "idle_plan", IDLE)
    return plan


def default_budget(observation: Observation) -> int:
    """A knee's worth, or a batch's if that is more: about a plain step's time."""
    default = max(observation.costs.target.knee_tokens, len(observation), LEAST_BUDGET)
    return default if len(observation) else IDLE_BUDGETS * default


def prefill_budget(plan: Plan, observation: Observation) -> int:
    """With no sequence to decode, a budget of 0 would stop the engine."""
    if plan.prefill_budget is None or not (plan.prefill_budget or len(observation)):
        return default_budget(observation)
    return plan.prefill_budget


def feasible(plan: Plan, observation: Observation) -> tuple[Ints, Ints]:
    """The depths and drafters that can really be had.

    A step always adds one token of the target's, so a sequence with one token left drafts none.
    Without a main drafter, every draft comes from lookup.
    """
    drafters = plan.drafters if observation.costs.draft else np.full(plan.depths.shape, LOOKUP)
    limits = np.minimum(observation.outlook.room, observation.tokens_left - 1)
    if plan.max_rounds is not None:
        limits[MAIN] = np.minimum(limits[MAIN], plan.max_rounds)
    depths = np.minimum(plan.depths, limits[drafters, np.arange(len(observation))])
    return np.maximum(np.minimum(depths, observation.max_depth), 0), drafters


def trim(
    survival: Floats, drafted: Ints, worths: Floats, observation: Observation, prompt_tokens: int = 0
) -> Ints:
    """How many drafted tokens to verify, so as to maximise expected worth less the price of the time.

    `survival` [N, K] is the chance that a draft is accepted up to and including each token.
    It never rises along a draft, so the best tokens overall are a prefix of each. The pass already
    holds a token of each sequence, and `prompt_tokens`.
    """
    size, depth = survival.shape
    target, price = observation.costs.target, observation.rate
    order = np.arange(size * depth + 1)
    gains = survival * worths[:, None] - (price * target.per_pair) * observation.context[:, None]
    gains -= 1e-9 * order[1:].reshape(size, depth)  # ties would carry the count past a stair's edge
    gains[order[:depth] >= drafted[:, None]] = -1e9
    ranked = np.sort(gains, None)[::-1]
    seconds = target.curve(size + prompt_tokens + order)
    surplus = ranked.cumsum() - price * (seconds[1:] - seconds[0])
    last = surplus.argmax()
    kept: Ints = (gains >= (ranked[last] if surplus[last] > 0 else np.inf)).sum(1)
    return kept
