"""From an agent's action to a plan. The envs and serving both go through this.

The last choice of every part leaves it to the rule, so `nvec - 1` is the rule itself.
"""

from dataclasses import dataclass, replace

import numpy as np

from specrl.engine.core.observation import Observation
from specrl.engine.core.plan import Plan
from specrl.engine.core.planner import Advice, Constants, advise, knee_of
from specrl.engine.core.sequences import MAIN, NUM_DRAFTERS
from specrl.engine.costs.model import Ints

BUDGET_KNEES = (0.0, 0.25, 0.45, 0.65, 0.9, 1.5, 3.0, 8.0)
# Factors on the rule's constants.
FACTORS = {
    "token_worth": (0.5, 0.75, 1.4, 1.0),
    "pressed_worth": (0.5, 2.0, 1.0),
    "floor_scale": (0.6, 1.5, 1.0),
    "length_penalty": (0.0, 8.0, 1.0),
}
BATCH_PARTS = ("budget", "rounds", *FACTORS)
UNTRIMMED = 1e3  # a worth that the trim never cuts


@dataclass(frozen=True)
class Actions:
    """An action is BATCH_PARTS, then a depth for each slot, then a drafter for each."""

    max_depth: int
    constants: Constants = Constants()  # noqa: RUF009 (frozen)

    @property
    def batch_sizes(self) -> list[int]:
        """How many choices each of BATCH_PARTS has."""
        return [len(BUDGET_KNEES) + 1, self.max_depth + 2, *map(len, FACTORS.values())]

    @property
    def sequence_sizes(self) -> list[int]:
        return [self.max_depth + 2, NUM_DRAFTERS + 1]

    def sizes(self, slots: int) -> Ints:
        return np.concatenate([self.batch_sizes, np.repeat(self.sequence_sizes, slots)])

    def to_plan(self, action: Ints, seen: Observation, advice: Advice) -> Plan:
        """`advice` is the rule's own, for `seen`. A depth that is given is neither stopped nor trimmed."""
        batch = action[: len(BATCH_PARTS)].tolist()
        depths, drafters = action[len(BATCH_PARTS) :].reshape(2, -1)[:, : len(seen)]
        if batch != [size - 1 for size in self.batch_sizes]:
            advice = self._overrule(batch, seen)
        is_given, uses_main = depths <= self.max_depth, advice.drafts.uses_main
        if seen.costs.draft and not seen.traits.sees_logits:  # such an engine has one drafter
            uses_main = np.ones(len(seen), bool)
        elif seen.costs.draft:
            uses_main = uses_main | is_given & (seen.lookup_match == 0)
            uses_main = np.where(drafters < NUM_DRAFTERS, drafters == MAIN, uses_main)
        plan = advice.plan(seen, uses_main)
        if not np.count_nonzero(is_given):
            return plan
        depths = np.where(is_given, depths, plan.depths)
        if plan.max_rounds is not None and batch[1] > self.max_depth:
            plan = replace(plan, max_rounds=max(plan.max_rounds, int((depths * uses_main).max())))
        worths = None if plan.worths is None else np.where(is_given, UNTRIMMED, plan.worths)
        return replace(plan, depths=depths, floors=plan.floors * ~is_given, worths=worths)

    def _overrule(self, batch: list[int], seen: Observation) -> Advice:
        budget, rounds, *levels = batch
        changed = {
            name: getattr(self.constants, name) * factors[level]
            for (name, factors), level in zip(FACTORS.items(), levels, strict=True)
        }
        return advise(
            seen,
            replace(self.constants, **changed),
            int(BUDGET_KNEES[budget] * knee_of(seen)) if budget < len(BUDGET_KNEES) else None,
            min(rounds, seen.max_depth) if rounds <= self.max_depth else None,
        )
