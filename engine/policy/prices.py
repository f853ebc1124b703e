"""Continuous actions: prices, which the planner turns into each sequence's depth and the prefill budget.

An entry runs from -1 to 1 and scales what it prices logarithmically: 0 leaves it as it is, and the ends
are those of its range.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from specrl.engine.core.arrays import Array, Float32s, Floats, Ints, dtype_of, zeros
from specrl.engine.core.compiler import allocating, subroutine
from specrl.engine.core.observation import Observation, ObservationArrays
from specrl.engine.core.plan import Plan, PlanArrays, SequencePlan
from specrl.engine.core.planner import make_plan, plan_by_cost
from specrl.engine.core.settings import RANGES, Constants
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.errors import InputError
from specrl.engine.policy.features import Arrays, split_features
from specrl.engine.policy.price_features import BATCH_WIDTH, blank_price_features, write_price_features
from specrl.engine.policy.rules import Rule

SEQUENCE_PRICES = ("weight", "threshold")
LOG_SEQUENCE_RANGE = math.log(8)  # of the most by which one of those is multiplied or divided
NUM_CONSTANTS, _CONSTANTS = len(RANGES), dtype_of(Constants)


class PriceTable:
    """Prices, as compiled code reads them. All arrays but the first are indexed by an action's entry."""

    constants: Annotated[Floats, NUM_CONSTANTS]
    count: int
    priced: Annotated[Ints, NUM_CONSTANTS]  # which constant
    log_fall: Annotated[Floats, NUM_CONSTANTS]  # from the constant to each end of its range
    log_rise: Annotated[Floats, NUM_CONSTANTS]


@dataclass(frozen=True)
class Prices:
    """An action is an entry for each constant in `ranges`; then each slot's weight; then its threshold."""

    max_depth: int = DEPTH_LIMIT
    constants: Constants = Constants()  # noqa: RUF009 (frozen)
    ranges: dict[str, tuple[float, float]] = field(default_factory=RANGES.copy)

    def __post_init__(self) -> None:
        for name, (low, high) in self.ranges.items():
            Constants(**{name: low}), Constants(**{name: high})  # which refuses what is out of range
            if not 0 < low < getattr(self.constants, name) < high:
                raise ValueError("its prices are out of range")

    def size(self, slots: int) -> int:
        return len(self.ranges) + len(SEQUENCE_PRICES) * slots

    @cached_property
    def rule(self) -> Rule:
        """The planner that an action changes."""
        return Rule.by_cost(self.constants)

    @cached_property
    def table(self) -> Array[PriceTable]:
        tables = zeros(PriceTable)
        table = tables[0]
        table.constants[:], table.count = astuple(self.constants), len(self.ranges)
        for entry, (name, (low, high)) in enumerate(self.ranges.items()):
            table.priced[entry], value = list(RANGES).index(name), getattr(self.constants, name)
            table.log_fall[entry], table.log_rise[entry] = math.log(value / low), math.log(high / value)
        return tables

    def constants_at(self, action: Float32s) -> Constants:
        _write_constants(constants := zeros(Constants), self.table, action)
        return Constants(*constants.item())

    def entries_for(self, constants: Constants) -> Float32s:
        """The batch's part of the action that comes nearest to these constants."""
        ratios = [getattr(constants, name) / getattr(self.constants, name) for name in self.ranges]
        logs, table = np.log(np.maximum(ratios, 1e-9)), self.table[0]
        reach = np.where(logs < 0, table.log_fall[: table.count], table.log_rise[: table.count])
        entries: Float32s = (logs / reach).clip(-1, 1).astype(np.float32)
        return entries

    @staticmethod
    def blank(slots: int) -> Arrays:
        return split_features(blank_price_features(slots), slots, BATCH_WIDTH)

    def checked(self, action: Any, slots: int) -> Float32s:
        """Entries beyond -1 or 1 count as those."""
        prices = np.asarray(action)
        if prices.shape != (self.size(slots),) or prices.dtype.kind not in "fiu":
            raise InputError(
                f"An action is {self.size(slots)} numbers: {len(self.ranges)} for the batch, then a weight "
                f"and a threshold for each slot. This one has shape {prices.shape} and type {prices.dtype}."
            )
        if math.isnan(prices.max()):
            raise InputError(f"Entry {np.isnan(prices).argmax()} of the action is NaN. Give -1 to 1.")
        return np.ascontiguousarray(prices, np.float32)

    def apply(self, seen: ObservationArrays, plan: PlanArrays, action: Float32s) -> None:
        apply_prices(seen, plan, self.table, action)

    def show(self, observation: Observation, slots: int) -> tuple[Arrays, PlanArrays]:
        """What an agent sees, and the planner's plan that its action will replace."""
        flat, plan = blank_price_features(slots), PlanArrays.blank(len(observation))
        if len(observation):
            make_plan(observation.arrays, plan, self.rule.settings[1].packed)
            write_price_features(flat, observation.arrays)
        return split_features(flat, slots, BATCH_WIDTH), plan

    def decide(self, observation: Observation, act: Callable[[Arrays], Float32s], slots: int) -> Plan:
        arrays, plan = self.show(observation, slots)
        self.apply(observation.arrays, plan, act(arrays))
        return Plan.unpack(plan)

    def to_json(self) -> dict[str, Any]:
        return {"max_depth": self.max_depth, "constants": self.constants.to_json(), "ranges": self.ranges}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Prices":
        ranges = {name: (float(low), float(high)) for name, (low, high) in data["ranges"].items()}
        return cls(int(data["max_depth"]), Constants.from_json(data["constants"]), ranges)


@subroutine
def _factor(entry: float, log_fall: float, log_rise: float) -> float:
    return float(np.exp(np.float32(max(entry, -1) * log_fall if entry < 0 else min(entry, 1) * log_rise)))


@subroutine
def price_sequence(own: SequencePlan, weight: float, threshold: float) -> None:
    own.weight_factor = _factor(weight, LOG_SEQUENCE_RANGE, LOG_SEQUENCE_RANGE)
    own.threshold_factor = _factor(threshold, LOG_SEQUENCE_RANGE, LOG_SEQUENCE_RANGE)


@allocating
def _write_constants(constants: Array[Constants], tables: Array[PriceTable], action: Float32s) -> None:
    table, values = tables[0], constants.view(np.float64)
    for index in range(NUM_CONSTANTS):
        values[index] = table.constants[index]
    for entry in range(table.count):
        values[table.priced[entry]] *= _factor(action[entry], table.log_fall[entry], table.log_rise[entry])


@allocating
def plan_at_prices(
    seen: ObservationArrays, plan: PlanArrays, tables: Array[PriceTable], action: Float32s
) -> None:
    """By the batch's part of an action, after `price_sequence`."""
    constants: Any = np.empty(1, _CONSTANTS)
    _write_constants(constants, tables, action)
    _plan(seen, plan, constants)


@subroutine
def _plan(seen: ObservationArrays, plan: PlanArrays, constants: Array[Constants]) -> None:
    plan_by_cost(seen, plan, constants[0], False, False)


@allocating
def apply_prices(
    seen: ObservationArrays, plan: PlanArrays, tables: Array[PriceTable], action: Float32s
) -> None:
    first = tables[0].count
    slots = (len(action) - first) // 2
    for index, own in enumerate(plan.sequences):
        price_sequence(own, action[first + index], action[first + slots + index])
    plan_at_prices(seen, plan, tables, action)
