"""The envs' default actions, which are choices, and how one becomes a plan.

The last choice of every part leaves it to the planner, so `nvec - 1` is the planner itself.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from specrl.engine.core.arrays import Array, Floats, Ints, dtype_of, zeros
from specrl.engine.core.compiler import allocating, subroutine
from specrl.engine.core.observation import Observation, ObservationArrays
from specrl.engine.core.plan import UNTRIMMED, Plan, PlanArrays
from specrl.engine.core.planner import assign_drafters, knee_of, make_plan, plan_by_cost
from specrl.engine.core.sequences import MAIN, NUM_DRAFTERS
from specrl.engine.core.settings import FIELD_NAMES, JSON_KEYS, Constants
from specrl.engine.costs.curve import DEPTH_LIMIT, DRAFT
from specrl.engine.errors import InputError
from specrl.engine.policy.features import Arrays, blank_features, split_features, write_features
from specrl.engine.policy.rules import Rule

BUDGET_KNEES = (0.0, 0.25, 0.45, 0.65, 0.9, 1.5, 3.0, 8.0)
# On the planner's constants.
FACTORS = {
    "token_weight": (0.5, 0.75, 1.4, 1.0),
    "pressed_weight": (0.5, 2.0, 1.0),
    "threshold_scale": (0.6, 1.5, 1.0),
    "length_penalty": (0.0, 8.0, 1.0),
}
BATCH_PARTS = ("budget", "rounds", *FACTORS)
BUDGET, ROUNDS, FIRST_FACTOR = range(3)
MOST_CHOICES = DEPTH_LIMIT + 2
_CONSTANTS, _CONSTANT_NAMES = dtype_of(Constants), [field.name for field in fields(Constants)]
_NUM_CONSTANTS = len(_CONSTANT_NAMES)


class ActionTable:
    """Actions, as compiled code reads them. Arrays are indexed by the batch's part of an action."""

    num_parts: int
    max_depth: int
    sizes: Annotated[Ints, FIRST_FACTOR + _NUM_CONSTANTS]
    levels: Annotated[Floats, FIRST_FACTOR + _NUM_CONSTANTS, MOST_CHOICES]  # knees, or factors
    scaled: Annotated[Ints, FIRST_FACTOR + _NUM_CONSTANTS]  # which constant a factor is on
    constants: Annotated[Floats, _NUM_CONSTANTS]


@dataclass(frozen=True)
class Actions:
    """An action is the budget, the rounds and the factors; then each slot's depth; then its drafter."""

    max_depth: int
    constants: Constants = Constants()  # noqa: RUF009 (frozen)
    budget_knees: tuple[float, ...] = BUDGET_KNEES
    factors: dict[str, tuple[float, ...]] = field(default_factory=FACTORS.copy)

    def __post_init__(self) -> None:
        for name, factors in self.factors.items():
            for factor in factors:  # Constants refuses what is out of range
                Constants(**{name: factor * getattr(self.constants, name)})
        if not all(0 <= knees < 1e9 for knees in self.budget_knees) or not (
            self.max_depth >= 0 and all(0 < size <= MOST_CHOICES for size in self.batch_sizes)
        ):
            raise ValueError("its actions are out of range")

    @property
    def batch_sizes(self) -> list[int]:
        """How many choices each of the batch's parts has."""
        return [len(self.budget_knees) + 1, self.max_depth + 2, *map(len, self.factors.values())]

    @property
    def sequence_sizes(self) -> list[int]:
        return [self.max_depth + 2, NUM_DRAFTERS + 1]

    def sizes(self, slots: int) -> Ints:
        if slots not in self._sizes:
            self._sizes[slots] = np.concatenate([self.batch_sizes, np.repeat(self.sequence_sizes, slots)])
        return self._sizes[slots]

    @cached_property
    def _sizes(self) -> dict[int, Ints]:
        return {}

    @cached_property
    def rule(self) -> Rule:
        """The planner that an action changes."""
        return Rule.by_cost(self.constants)

    @cached_property
    def table(self) -> Array[ActionTable]:
        tables, sizes = zeros(ActionTable), self.batch_sizes
        table = tables[0]
        table.num_parts, table.max_depth, table.sizes[: len(sizes)] = len(sizes), self.max_depth, sizes
        table.constants[:], table.levels[BUDGET, : len(self.budget_knees)] = (
            astuple(self.constants),
            self.budget_knees,
        )
        for part, (name, factors) in enumerate(self.factors.items(), FIRST_FACTOR):
            table.scaled[part], table.levels[part, : len(factors)] = _CONSTANT_NAMES.index(name), factors
        return tables

    @staticmethod
    def blank(slots: int) -> Arrays:
        return split_features(blank_features(slots), slots)

    def checked(self, action: Any, slots: int) -> Ints:
        choices, sizes = np.asarray(action), self.sizes(slots)
        if choices.shape != sizes.shape or choices.dtype.kind not in "iu":
            raise InputError(
                f"An action is {len(sizes)} whole numbers: {len(BATCH_PARTS)} for the batch, then a depth "
                f"and a drafter for each slot. This one has shape {choices.shape} and type {choices.dtype}."
            )
        choices = choices.astype(np.int64, copy=False)
        if np.count_nonzero(wrong := choices.view(np.uint64) >= sizes.view(np.uint64)):  # so is any under 0
            at = int(wrong.argmax())
            raise InputError(
                f"Entry {at} of the action is {choices[at]}. It must be from 0 to {sizes[at] - 1}."
            )
        return choices

    def apply(self, seen: ObservationArrays, plan: PlanArrays, action: Ints) -> None:
        apply_action(seen, plan, self.table, action)

    def show(self, observation: Observation, slots: int) -> tuple[Arrays, PlanArrays]:
        """What an agent sees, and the planner's plan that its action will change."""
        flat, plan = blank_features(slots), PlanArrays.blank(len(observation))
        if len(observation):
            make_plan(observation.arrays, plan, self.rule.settings[1].packed)
            write_features(flat, observation.arrays, plan)
        return split_features(flat, slots), plan

    def decide(self, observation: Observation, act: Callable[[Arrays], Ints], slots: int) -> Plan:
        arrays, plan = self.show(observation, slots)
        self.apply(observation.arrays, plan, act(arrays))
        return Plan.unpack(plan)

    def to_json(self) -> dict[str, Any]:
        return {
            "max_depth": self.max_depth,
            "constants": self.constants.to_json(),
            "budget_knees": self.budget_knees,
            "factors": {JSON_KEYS.get(name, name): factors for name, factors in self.factors.items()},
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Actions":
        factors = {FIELD_NAMES.get(key, key): tuple(map(float, one)) for key, one in data["factors"].items()}
        knees = tuple(map(float, data["budget_knees"]))
        return cls(int(data["max_depth"]), Constants.from_json(data["constants"]), knees, factors)


@subroutine
def _plan_again(
    seen: ObservationArrays, plan: PlanArrays, table: ActionTable, action: Ints, scaled: Array[Constants]
) -> None:
    batch, values = plan.batch[0], scaled.view(np.float64)
    for index in range(_NUM_CONSTANTS):
        values[index] = table.constants[index]
    for part in range(FIRST_FACTOR, table.num_parts):
        values[table.scaled[part]] *= table.levels[part, action[part]]
    batch.prefill_budget = int(table.levels[BUDGET, action[BUDGET]] * knee_of(seen))
    batch.max_rounds = action[ROUNDS]
    plan_by_cost(
        seen, plan, scaled[0], action[BUDGET] < table.sizes[BUDGET] - 1, action[ROUNDS] <= table.max_depth
    )


@allocating
def apply_action(seen: ObservationArrays, plan: PlanArrays, tables: Array[ActionTable], action: Ints) -> None:
    """To the planner's plan. A depth that the action gives is neither stopped nor trimmed."""
    table, batch = tables[0], plan.batch[0]
    for part in range(table.num_parts):
        if action[part] != table.sizes[part] - 1:
            scaled: Any = np.empty(1, _CONSTANTS)
            _plan_again(seen, plan, table, action, scaled)
            break
    depths, drafters = action[table.num_parts :], action[(len(action) + table.num_parts) // 2 :]
    for index, own in enumerate(plan.sequences[: len(plan.sequences) * seen.costs[DRAFT].exists]):
        if not seen.batch[0].engine.traits.sees_logits:  # such an engine has one drafter
            own.uses_main = True
        elif drafters[index] < NUM_DRAFTERS:
            own.uses_main = drafters[index] == MAIN
        elif depths[index] <= table.max_depth and not seen.sequences[index].lookup_match:
            own.uses_main = True
    assign_drafters(plan)
    for index, own in enumerate(plan.sequences):
        if depths[index] <= table.max_depth:
            own.depth, own.threshold, own.weight = depths[index], 0, UNTRIMMED
        if own.uses_main and action[ROUNDS] > table.max_depth:
            batch.max_rounds = max(batch.max_rounds, own.depth)
