"""The controllers that have names, as users write them."""

from dataclasses import dataclass, field
from typing import Any

from specrl.engine.core.settings import Setting
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.errors import InputError
from specrl.engine.policy.auto import auto
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import OFF, PLANNER, Rule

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
    "planner",
    "slack",
    "oracle",
)
RULE_FORMS = (
    "off, fixed[:K], disable-above[:B[:K]], table[:B=K,B=K...], lookup[:K[:MATCH]], ema, confidence[:P[:K]], "
    "dspark[:K], best-rule, chunked[:TOKENS[:K]], auto, planner, slack or oracle"
)
SCHEDULING_RULES = ("chunked", "slack")


@dataclass(frozen=True)
class RuleSpec:
    """A rule as the user wrote it: some of its parameters may be left for tuning."""

    name: str
    given: dict[str, Any] = field(default_factory=dict)  # fields of Setting, `above` or `table`

    def complete(self) -> Rule | Network | None:
        """The rule, if it needs no tuning."""
        given = self.given
        if self.name == "off":
            return OFF
        if self.name == "auto":
            return auto()
        if self.name == "planner":
            return PLANNER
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
