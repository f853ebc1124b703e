"""The planner's settings. Every rule is one Setting, or one for each range of batch sizes."""

import operator
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

from specrl.engine.core.arrays import Array, packed

# Policy files and reports have their own keys for these fields.
JSON_KEYS = {
    "threshold": "floor",
    "threshold_scale": "floor_scale",
    **{f"{kind}_weight": f"{kind}_worth" for kind in ("token", "queued", "pressed", "lost")},
}
FIELD_NAMES = {key: name for name, key in JSON_KEYS.items()}


def _tuned(default: float, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Constants:
    """For planning by the cost model. Each has the range in which tuning looks."""

    token_weight: float = _tuned(0.8, 0.3, 2)  # under 1: an accepted token would have come cheaply anyway
    streak: float = _tuned(0.35, 0.02, 0.6)  # the share of a miss's probability that goes after a hit
    threshold_scale: float = _tuned(0.8, 0.3, 2)  # on the survival at which one more round breaks even
    # The step that tempts the drafter to catch up is better than those that must repay it.
    catch_up_margin: float = _tuned(1.5, 0.3, 6)
    horizon: float = _tuned(48, 8, 2048)  # tokens that a request is trusted to go on for
    queued_weight: float = _tuned(0.45, 0.1, 1.5)  # a factor while prompts wait, since they want the time too
    pressed_below: float = _tuned(2.0, 0.8, 4)  # the slack ratio under which a request is pressed
    pressed_weight: float = _tuned(2.5, 1, 10)  # a factor for such a request
    lost_weight: float = _tuned(0.45, 0.1, 1.5)  # and for one that can no longer meet its targets
    shield_from: float = _tuned(0.8, 0.5, 1.6)  # the least slack ratio for which prompts are held back
    patience: float = _tuned(0.5, 0.05, 1)  # spare time is spread over the steps left, to this power
    spend: float = _tuned(0.4, 0.1, 10)  # of a step's spare time, on prompts
    least_knees: float = _tuned(0.55, 0.05, 32)  # the prefill budget's range, in knees
    most_knees: float = _tuned(1.5, 0.5, 256)
    hopeless_share: float = _tuned(0.8, 0.03, 1)  # of the budget, when only hopeless prompts wait
    queue_stretch: float = _tuned(0.9, 0.5, 4)  # how much longer than its arithmetic the queue will take
    rush_steps: float = _tuned(1.0, 0.2, 40)  # a first token that is this close to late gets the most budget
    rush_knees: float = _tuned(4.0, 1, 1024)  # unless its prompt is longer than this
    length_penalty: float = _tuned(5.0, 0.1, 100)  # see Plan
    # Factors for what the cost model may have wrong.
    draft_price: float = _tuned(1.0, 0.3, 12)  # on the main drafter's time
    ragged_factor: float = _tuned(1.0, 0.7, 1.5)  # on the time of a step whose depths differ; 1 if less
    untargeted_budget: float = _tuned(1.0, 0.1, 64)  # on the prefill budget while no request has a target

    def __post_init__(self) -> None:
        weights = self.token_weight, self.queued_weight, self.pressed_weight, self.lost_weight
        is_in_range = all(0 <= value < 1e9 for value in vars(self).values())
        if not (is_in_range and min(*weights, self.horizon) > 0 and self.streak < 1):
            raise ValueError("a constant of its rule is out of range")

    def to_json(self) -> dict[str, float]:
        return {JSON_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_json(cls, data: dict[str, float]) -> "Constants":
        return cls(**{FIELD_NAMES.get(key, key): value for key, value in data.items()})


RANGES: dict[str, tuple[float, float]] = {each.name: each.metadata["range"] for each in fields(Constants)}


@dataclass(frozen=True)
class Setting:
    """With `by_cost`, the cost model and the `constants` decide everything. Otherwise the other fields do."""

    depth: int = 0  # of the main drafter
    threshold: float = 0.0  # see Plan
    trim: bool = False
    lookup_from: int = 0  # use lookup instead when its match is at least this long; 0 for never
    lookup_depth: int = 0
    min_confidence: float = 0.0
    uses_ema: bool = False  # draft `ema_lead` past the batch's mean accepted length, up to `depth`
    ema_lead: int = 0
    catch_up_limit: float = 0.0  # use lookup where `catch_up_price` is higher; 0 for no limit
    step_tokens: int = 0  # in a pass, with prompts first come, first served; 0 for the engine's own way
    is_oracle: bool = False  # draft just what will be accepted, from the better drafter; a guide, not a bound
    by_cost: bool = False
    constants: Constants = Constants()

    def __post_init__(self) -> None:
        counts = (self.depth, self.lookup_from, self.lookup_depth, self.step_tokens)
        levels = (self.threshold, self.min_confidence, self.catch_up_limit, self.ema_lead)
        if not all(0 <= operator.index(count) < 2**31 for count in counts) or not abs(sum(levels)) < 2**31:
            raise ValueError("a setting of its rule is out of range")

    @cached_property
    def packed(self) -> Array["Setting"]:
        return packed(self)

    def to_json(self) -> dict[str, Any]:
        """Of one that is not `by_cost`."""
        fields = asdict(self) | {"ema_lead": self.ema_lead if self.uses_ema else None}
        unstored = ("uses_ema", "is_oracle", "by_cost", "constants")
        return {JSON_KEYS.get(name, name): value for name, value in fields.items() if name not in unstored}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Setting":
        fields = {FIELD_NAMES.get(key, key): value for key, value in data.items()}
        lead = fields.pop("ema_lead", None)
        return cls(**fields, uses_ema=lead is not None, ema_lead=lead or 0)

    def __str__(self) -> str:
        if self.by_cost:
            return " ".join(f"{key}={value:.3g}" for key, value in self.constants.to_json().items())
        defaults = Setting().to_json()
        changed = {
            key: value for key, value in self.to_json().items() if key == "depth" or value != defaults[key]
        }
        return " ".join(key if value is True else f"{key}={value}" for key, value in changed.items())
