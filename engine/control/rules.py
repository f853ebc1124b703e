"""Hand-made depth rules. Each is a table of settings by batch size."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from specrl.engine.control.ledger import LOOKUP, MAIN
from specrl.engine.control.observation import Observation, Priors
from specrl.engine.control.plan import DEPTH_LIMIT, Plan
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
    "oracle",
)
RULE_FORMS = (
    "off, fixed[:K], disable-above[:B[:K]], table[:B=K,B=K...], lookup[:K[:MATCH]], ema, confidence[:P[:K]], "
    "dspark[:K], best-rule or oracle"
)
Entry = TypeVar("Entry")


def at_batch_size(table: Mapping[int, Entry], batch_size: int) -> Entry:
    """`table` is keyed by the smallest batch size that each entry applies to."""
    return table[max((size for size in table if size <= batch_size), default=min(table))]


@dataclass(frozen=True)
class Setting:
    depth: int = 0  # of the draft model
    floor: float = 0.0
    trim: bool = False
    lookup_from: int = 0  # use lookup instead when its match is at least this long; 0 for never
    lookup_depth: int = 0
    min_confidence: float = 0.0
    ema_lead: int | None = None  # draft this far past the batch's mean accepted length, up to `depth`

    def plan(self, observation: Observation) -> Plan:
        size, depth = len(observation), self.depth
        if self.ema_lead is not None:
            drafter = MAIN if observation.costs.draft else LOOKUP
            mean = float(observation.acceptance.mean_accepted[:, drafter].mean())
            depth = min(depth, max(1, round(mean) + self.ema_lead))
        use_lookup = observation.lookup_match >= (self.lookup_from or np.inf)
        depths = np.where(use_lookup, self.lookup_depth, depth)
        worths = np.ones(size) if self.trim else None
        return Plan(
            depths,
            np.where(use_lookup, LOOKUP, MAIN),
            np.full(size, self.floor),
            worths,
            self.min_confidence,
            max_rounds=max(self.depth, self.lookup_depth) if observation.drafts_ahead else None,
        )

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
    def from_json(cls, rows: list[dict[str, Any]], priors: Priors | None = None) -> "Rule":
        settings = {
            row["from_batch_size"]: {k: v for k, v in row.items() if k != "from_batch_size"} for row in rows
        }
        return cls({size: Setting(**values) for size, values in settings.items()}, priors)


OFF = Rule({1: Setting()})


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
        if "table" in given:
            return Rule({size: Setting(depth) for size, depth in given["table"].items()})
        if self.name == "disable-above" and len(given) == 2:
            return Rule({1: Setting(given["depth"]), given["above"] + 1: Setting()})
        if self.name in ("fixed", "confidence") and "depth" in given:
            return Rule({1: replace(Setting(), **given)})
        if self.name == "lookup" and len(given) == 2:
            return Rule({1: replace(Setting(), **given)})
        return None


_PARAMETERS = {
    "fixed": ("depth",),
    "disable-above": ("above", "depth"),
    "table": ("table",),
    "lookup": ("lookup_depth", "lookup_from"),
    "confidence": ("min_confidence", "depth"),
    "dspark": ("depth",),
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
        return within(int(word), 1, 100_000, "a batch size or match length")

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
