"""The rules by name. Each is the planner with a Setting for each range of batch sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Plan, PlanArrays
from specrl.engine.core.planner import make_plan, plan_prompts
from specrl.engine.core.settings import Constants, Setting
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.errors import InputError

RULE_NAMES = (
    "off",
    "fixed",
    "disable-above",
    "table",
    "lookup",
    "ema",
    "confidence",
    "dspark",
    "best-rule",
    "chunked",
    "auto",
    "slack",
    "oracle",
)
RULE_FORMS = (
    "off, fixed[:K], disable-above[:B[:K]], table[:B=K,B=K...], lookup[:K[:MATCH]], ema, confidence[:P[:K]], "
    "dspark[:K], best-rule, chunked[:TOKENS[:K]], auto, slack or oracle"
)
SCHEDULING_RULES = ("chunked", "slack")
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
        """`auto` has the default constants, and `slack` has them tuned for a load."""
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
AUTO = Rule.by_cost(Constants())


def planner_of(controller: Any) -> Rule:
    """The rule that shares out a controller's prompts, or nearly does; `auto` if it names none."""
    return controller if isinstance(controller, Rule) else getattr(controller, "planner", AUTO)


@dataclass(frozen=True)
class RuleSpec:
    """A rule as the user wrote it: some of its parameters may be left for tuning."""

    name: str
    given: dict[str, Any] = field(default_factory=dict)  # fields of Setting, `above` or `table`

    def complete(self) -> Rule | None:
        """The rule, if it needs no tuning."""
        given = self.given
        if self.name == "off":
            return OFF
        if self.name == "auto":
            return AUTO
        if "table" in given:
            return Rule({size: Setting(depth) for size, depth in given["table"].items()})
        if self.name == "disable-above" and len(given) == 2:
            return Rule({1: Setting(given["depth"]), given["above"] + 1: Setting()})
        if self.name in ("fixed", "confidence") and "depth" in given:
            return Rule({1: Setting(**given)})
        if self.name in ("lookup", "chunked") and len(given) == 2:
            return Rule({1: Setting(**given)})
        return None


_PARAMETERS = {
    "fixed": ("depth",),
    "disable-above": ("above", "depth"),
    "table": ("table",),
    "lookup": ("lookup_depth", "lookup_from"),
    "confidence": ("min_confidence", "depth"),
    "dspark": ("depth",),
    "chunked": ("step_tokens", "depth"),
}


def is_rule(text: str) -> bool:
    return text.partition(":")[0] in RULE_NAMES


def parse_rule(text: str, max_depth: int = DEPTH_LIMIT) -> RuleSpec:
    def within(value: Any, low: float, high: float, what: str) -> Any:
        if not low <= value <= high:
            raise InputError(f"In the rule {text!r}, {what} must be from {low} to {high}.")
        return value

    def read(parameter: str, word: str) -> Any:
        if parameter == "table":
            pairs = (entry.split("=") for entry in word.split(","))
            return {read("above", size): read("depth", depth) for size, depth in pairs}
        if parameter == "min_confidence":
            return within(float(word), 0, 1, "the confidence")
        if parameter.endswith("depth"):
            return within(int(word), 0, max_depth, "the depth (see --max-depth)")
        return within(int(word), 1, 100_000, "a batch size, match length or token budget")

    name, *words = text.split(":")
    parameters = _PARAMETERS.get(name, ())
    try:
        if name not in RULE_NAMES or len(words) > len(parameters):
            raise ValueError(text)
        return RuleSpec(name, {p: read(p, word) for p, word in zip(parameters, words, strict=False)})
    except InputError:
        raise
    except ValueError:
        raise InputError(f"Cannot read the rule {text!r}. Write one of: {RULE_FORMS}.") from None
