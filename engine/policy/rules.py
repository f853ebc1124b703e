"""The rules. Each is the planner with a Setting for each range of batch sizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Controller, Plan, PlanArrays
from specrl.engine.core.planner import make_plan, plan_prompts
from specrl.engine.core.settings import Constants, Setting
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.errors import InputError

Entry = TypeVar("Entry")


def at_batch_size(table: Mapping[int, Entry], batch_size: int) -> Entry:
    """`table` is keyed by the smallest batch size that each entry applies to."""
    return table[max((size for size in table if size <= batch_size), default=min(table))]


@dataclass(frozen=True)
class Rule:
    """`settings` is keyed by the smallest batch size that each applies to."""

    settings: dict[int, Setting]
    priors: Priors | None = None

    @classmethod
    def by_cost(cls, constants: Constants) -> "Rule":
        """`planner` has the default constants, and `slack` has them tuned for a load."""
        return cls({1: Setting(by_cost=True, constants=constants)})

    @property
    def constants(self) -> Constants | None:
        """Of a rule that plans by the cost model."""
        return self.setting(1).constants if self.setting(1).by_cost else None

    def setting(self, batch_size: int) -> Setting:
        return at_batch_size(self.settings, batch_size)

    @property
    def uses_main_drafter(self) -> bool:
        return any(setting.by_cost or setting.depth for setting in self.settings.values())

    @property
    def deepest(self) -> int:
        return max(DEPTH_LIMIT if s.by_cost else max(s.depth, s.lookup_depth) for s in self.settings.values())

    def decide(self, observation: Observation) -> Plan:
        setting, plan = self.setting(len(observation)), PlanArrays.blank(len(observation))
        if setting.is_oracle and not observation.foresees:
            raise InputError("The oracle exists only in the simulator. Use it with `specrl eval --simulate`.")
        make_plan(observation.arrays, plan, setting.packed)
        return Plan.unpack(plan)

    @cached_property
    def idle_plan(self) -> Plan:
        plan_prompts(plan := PlanArrays.blank(0), self.setting(1).packed)
        return Plan.unpack(plan)

    def __str__(self) -> str:
        ranges = [
            next(group) for _, group in groupby(sorted(self.settings.items()), key=lambda item: item[1])
        ]
        if len(ranges) == 1:
            return str(ranges[0][1])
        return "; ".join(f"from batch {size}: {setting}" for size, setting in ranges)

    def to_json(self) -> list[dict[str, Any]]:
        return [{"from_batch_size": size, **s.to_json()} for size, s in sorted(self.settings.items())]

    @classmethod
    def from_json(cls, rows: list[dict[str, Any]]) -> "Rule":
        settings = {
            row["from_batch_size"]: {k: v for k, v in row.items() if k != "from_batch_size"} for row in rows
        }
        if not settings:
            raise ValueError("its rule is empty")
        return cls({int(size): Setting.from_json(values) for size, values in settings.items()})


OFF = Rule({1: Setting()})
PLANNER = Rule.by_cost(Constants())


def planner_of(controller: Any) -> Controller:
    """What shares out a controller's prompts, or nearly does, and is sure to be quick."""
    planner: Controller = controller if hasattr(controller, "idle_plan") else PLANNER
    return getattr(controller, "planner", planner)
