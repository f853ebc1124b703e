"""The rules by name. All but `auto` and `slack` are a table of settings by batch size."""

import math
import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from specrl.engine.core.drafting import LAG_IN_USE, catch_up_price
from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import DEPTH_LIMIT, IDLE, Plan
from specrl.engine.core.planner import AUTO, SlackRule
from specrl.engine.core.sequences import LOOKUP, MAIN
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
class Setting:
    depth: int = 0  # of the main drafter
    floor: float = 0.0
    trim: bool = False
    lookup_from: int = 0  # use lookup instead when its match is at least this long; 0 for never
    lookup_depth: int = 0
    min_confidence: float = 0.0
    ema_lead: int | None = None  # draft this far past the batch's mean accepted length, up to `depth`
    catch_up_limit: float = 0.0  # use lookup where `catch_up_price` is higher; 0 for no limit
    step_tokens: int = 0  # in a pass, with prompts first come, first served; 0 for the engine's own way

    def __post_init__(self) -> None:
        counts = (self.depth, self.lookup_from, self.lookup_depth, self.step_tokens)
        levels = (self.floor, self.min_confidence, self.catch_up_limit, self.ema_lead or 0)
        if min(map(operator.index, counts)) < 0 or not math.isfinite(sum(levels)):
            raise ValueError("a setting of its rule is out of range")

    def plan(self, observation: Observation) -> Plan:
        size, depth = len(observation), self.depth
        if self.ema_lead is not None:
            drafter = MAIN if observation.costs.draft else LOOKUP
            mean = float(observation.acceptance.mean_accepted[:, drafter].mean())
            depth = min(depth, max(1, round(mean) + self.ema_lead))
        use_lookup = observation.lookup_match >= (self.lookup_from or np.inf)
        if self.catch_up_limit:
            is_behind = observation.draft_lag > LAG_IN_USE
            use_lookup |= is_behind & (catch_up_price(observation) > self.catch_up_limit)
        depths = np.where(use_lookup, self.lookup_depth, depth)
        worths = np.ones(size) if self.trim else None
        plan = Plan(
            depths,
            np.where(use_lookup, LOOKUP, MAIN),
            np.full(size, self.floor),
            worths,
            self.min_confidence,
            max_rounds=max(self.depth, self.lookup_depth) if observation.traits.drafts_ahead else None,
        )
        return self.with_budget(plan, size + int(depths.sum()))

    def with_budget(self, plan: Plan, decoding_tokens: int = 0) -> Plan:
        if not self.step_tokens:
            return plan
        return replace(plan, prefill_budget=max(0, self.step_tokens - decoding_tokens), length_penalty=None)

    def __str__(self) -> str:
        defaults = asdict(Setting())
        changed = {k: v for k, v in asdict(self).items() if k == "depth" or v != defaults[k]}
        return " ".join(key if value is True else f"{key}={value}" for key, value in changed.items())


@dataclass(frozen=True)
class Rule:
    """`settings` is keyed by the smallest batch size that each applies to."""

    settings: dict[int, Setting]
    priors: Priors | None = None

    def setting(self, batch_size: int) -> Setting:
        return at_batch_size(self.settings, batch_size)

    def decide(self, observation: Observation) -> Plan:
        return self.setting(len(observation)).plan(observation)

    @property
    def idle_plan(self) -> Plan:
        return self.setting(1).with_budget(IDLE)

    def __str__(self) -> str:
        ranges = [
            next(group) for _, group in groupby(sorted(self.settings.items()), key=lambda item: item[1])
        ]
        if len(ranges) == 1:
            return str(ranges[0][1])
        return "; ".join(f"from batch {size}: {setting}" for size, setting in ranges)

    def to_json(self) -> list[dict[str, Any]]:
        return [{"from_batch_size": size, **asdict(s)} for size, s in sorted(self.settings.items())]

    @classmethod
    def from_json(cls, rows: list[dict[str, Any]]) -> "Rule":
        settings = {
            row["from_batch_size"]: {k: v for k, v in row.items() if k != "from_batch_size"} for row in rows
        }
        if not settings:
            raise ValueError("its rule is empty")
        return cls({int(size): Setting(**values) for size, values in settings.items()})


OFF = Rule({1: Setting()})


@dataclass(frozen=True)
class RuleSpec:
    """A rule as the user wrote it: some of its parameters may be left for tuning."""

    name: str
    given: dict[str, Any] = field(default_factory=dict)  # fields of Setting, `above` or `table`

    def complete(self) -> Rule | SlackRule | None:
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
