"""What a step costs on one machine: the model that the trim, the features and the twin share."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class PassCost:
    """Seconds for one model's forward pass and sampling."""

    tokens: tuple[int, ...]  # measured sizes, rising from 1
    seconds: tuple[float, ...]  # at those sizes, for one sequence with no context
    per_sequence: float = 0.0
    per_context: float = 0.0  # streaming one cached token
    per_pair: float = 0.0  # one more new token attending to one cached token
    per_prefill_token: float = 0.0  # a token in a large pass that needs no logits
    flops_per_token: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", tuple(map(int, self.tokens)))
        object.__setattr__(self, "seconds", tuple(map(float, self.seconds)))
        rates = (self.per_sequence, self.per_context, self.per_pair, self.per_prefill_token)
        if not (
            len(self.tokens) == len(self.seconds) >= 2
            and self.tokens[0] == 1
            and (np.diff(self.tokens) > 0).all()
            and min(self.seconds) > 0
            and all(0 <= x < math.inf for x in (*self.seconds, *rates, self.flops_per_token))
        ):
            raise ValueError("a cost curve needs rising sizes from 1, and finite positive times")

    @cached_property
    def _knots(self) -> tuple[Floats, Floats]:
        # Past the last measurement the pass is compute-bound: go on at the slope of the upper half.
        half = self.tokens[-1] / 2
        slope = (self.seconds[-1] - np.interp(half, self.tokens, self.seconds)) / half
        far = 1e9
        return np.array([0, *self.tokens, far]), np.array(
            [0, *self.seconds, self.seconds[-1] + max(slope, 0) * far]
        )

    def curve(self, tokens: Any) -> Any:
        """Seconds for this many tokens (a number or an array), attention aside."""
        return np.interp(tokens, *self._knots)

    def reading(self, context: Any) -> Any:
        """What a sequence with this much context adds to a pass."""
        return self.per_sequence + self.per_context * context

    def prefill(self, tokens: Any, context: Any) -> Any:
        """Reading the last `tokens` of a `context`, within a larger pass."""
        return tokens * (self.per_prefill_token + self.per_pair * (context - tokens / 2))

    def scaled(self, factor: float) -> "PassCost":
        names = ("per_sequence", "per_context", "per_pair", "per_prefill_token")
        rates: dict[str, Any] = {name: getattr(self, name) * factor for name in names}
        return replace(self, seconds=tuple(s * factor for s in self.seconds), **rates)

    @property
    def knee_tokens(self) -> int:
        """The largest pass that takes at most 1.3 times a one-token pass."""
        sizes = np.arange(1, self.tokens[-1] + 1)
        return int(sizes[self.curve(sizes) <= 1.3 * self.seconds[0]].max())


@dataclass(frozen=True)
class Costs:
    """A machine's profile for one model pair. Leading axes of `used` and `drafted` are what-ifs."""

    target: PassCost
    draft: PassCost | None  # None when lookup is the only drafter

    def verify_seconds(self, context: Floats, used: Ints) -> Any:
        """`context` is [N]; `used` [..., N] counts the draft tokens that are verified."""
        tokens = len(context) + used.sum(-1)
        return (
            self.target.curve(tokens)
            + self.target.reading(context).sum()
            + used @ context * self.target.per_pair
        )

    def drafting_seconds(self, context: Floats, drafted: Ints) -> Any:
        """The draft model's rounds, without catching up. `drafted` is 0 for lookup."""
        if self.draft is None:
            return np.zeros(drafted.shape[:-1])
        in_round = (drafted[..., None] > np.arange(drafted.max(initial=0))).sum(-2)
        return self.draft.curve(in_round).sum(-1) + drafted @ self.draft.reading(context)

    def catch_up_seconds(self, context: Floats, lag: Floats) -> Any:
        """For each sequence, reading the tokens that the draft model has not seen."""
        return np.zeros(len(lag)) if self.draft is None else self.draft.prefill(lag, context)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Costs":
        return cls(PassCost(**data["target"]), data["draft"] and PassCost(**data["draft"]))


def roofline(
    parameters: float, weight_bytes: float, kv_bytes_per_token: float, bandwidth: float, flops: float
) -> PassCost:
    """An ideal pass: the slower of streaming the weights (bytes/s) and multiplying by them (FLOP/s)."""
    streaming, per_token = weight_bytes / bandwidth, 2 * parameters / flops
    knee = max(2, round(streaming / per_token))
    sizes = (1, knee, 2 * knee, 4 * knee)
    return PassCost(
        tokens=sizes,
        seconds=tuple(max(streaming, size * per_token) for size in sizes),
        per_context=kv_bytes_per_token / bandwidth,
        per_pair=4 * kv_bytes_per_token / flops,  # about right for 16-bit caches shared by four heads
        per_prefill_token=per_token,
        flops_per_token=2 * parameters,
    )
