"""What a step costs on one machine, as it is profiled and stored. curve.py has the formulas."""

import math
import operator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Array, Floats, Ints, zeros
from specrl.engine.costs.curve import (
    DRAFT,
    INDEXED_TOKENS,
    TARGET,
    Curve,
    Work,
    batch_seconds,
    curve_at,
    finish_curve,
)

MOST_SIZES = 200  # in a profile; the online fit adds a few more
RATES = ("per_sequence", "per_context", "per_pair", "per_prefill_token")
USUAL_CPU, USUAL_GPU = (3e10, 1.5e11), (2e12, 4e14)  # bytes/s and FLOP/s, to guess by before any profile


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
    block: int = 0  # tokens that a drafter's one pass gives a sequence; 0 if it drafts in rounds
    rereads: bool = False  # whether a drafter must catch up on its own accepted tokens too, as a head must

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "PassCost":
        sizes, times = tuple(map(int, data["tokens"])), tuple(map(float, data["seconds"]))
        cost = replace(cls(**data), tokens=sizes, seconds=times)
        if not (
            MOST_SIZES >= len(sizes) == len(times) >= 2
            and sizes[0] == 1
            and (np.diff(sizes) > 0).all()
            and min(times) > 0
            and operator.index(cost.block) >= 0
            and all(0 <= x < math.inf for x in (*times, *cost.rates, cost.flops_per_token))
        ):
            raise ValueError("a cost curve needs rising sizes from 1, and finite positive times")
        return cost

    @property
    def rates(self) -> tuple[float, float, float, float]:
        return self.per_sequence, self.per_context, self.per_pair, self.per_prefill_token

    def pack_into(self, curves: Array[Curve], model: int) -> None:
        curve, last = curves[model], len(self.tokens)
        curve.exists, curve.last_knot = True, last
        curve.tokens[1 : last + 2], curve.seconds[1 : last + 1] = (*self.tokens, math.inf), self.seconds
        curve.knot_below[:] = np.searchsorted(self.tokens, np.arange(INDEXED_TOKENS + 1), "right")
        for name in (*RATES, "flops_per_token", "block", "rereads"):
            setattr(curve, name, getattr(self, name))
        finish_curve(curves, model)

    @classmethod
    def unpack(cls, curve: Curve) -> "PassCost":
        knots = slice(1, curve.last_knot + 1)
        rest = {name: getattr(curve, name).item() for name in (*RATES, "flops_per_token", "block", "rereads")}
        return cls(tuple(map(int, curve.tokens[knots])), tuple(curve.seconds[knots].tolist()), **rest)

    @cached_property
    def _packed(self) -> Array[Curve]:
        self.pack_into(curves := zeros(Curve), 0)
        return curves

    def curve(self, tokens: Any) -> Any:
        """Seconds for this many tokens (a number or an array), attention aside."""
        seconds = np.empty(np.size(tokens))
        curve_at(self._packed, np.array(tokens, float).ravel(), seconds)
        return seconds.reshape(np.shape(tokens))[()]

    def scaled(self, factor: float) -> "PassCost":
        rates: dict[str, Any] = {name: getattr(self, name) * factor for name in RATES}
        return replace(self, seconds=tuple(s * factor for s in self.seconds), **rates)

    @property
    def knee_tokens(self) -> int:
        """The largest pass that takes at most KNEE_STRETCH times a one-token pass."""
        return int(self._packed[0].knee_tokens)

    @property
    def per_prompt_token(self) -> float:
        """Seconds, in a pass well past the knee."""
        return float(self._packed[0].per_prompt_token)


@dataclass(frozen=True)
class Costs:
    """A machine's costs for one model pair."""

    target: PassCost
    draft: PassCost | None  # the main drafter's; None when lookup, which is free, is the only one
    is_thin: bool = field(default=False, compare=False)  # profiled with too few timings to trust

    @cached_property
    def packed(self) -> Array[Curve]:
        """Indexed by TARGET and DRAFT. It is shared, so nothing may change it."""
        self.target.pack_into(curves := zeros(Curve, 2), TARGET)
        if self.draft:
            self.draft.pack_into(curves, DRAFT)
        return curves

    @classmethod
    def unpack(cls, curves: Array[Curve]) -> "Costs":
        return cls(
            PassCost.unpack(curves[TARGET]), PassCost.unpack(curves[DRAFT]) if curves[DRAFT].exists else None
        )

    def verify_seconds(self, context: Ints | Floats, used: Ints) -> float:
        """For a pass over sequences of these lengths, each with `used` draft tokens."""
        return batch_seconds(self.packed, TARGET, context.astype(float), used, zeros(Work))

    def drafting_seconds(self, context: Ints | Floats, drafted: Ints) -> float:
        """The main drafter's rounds, without catching up."""
        return (
            batch_seconds(self.packed, DRAFT, context.astype(float), drafted, zeros(Work))
            if self.draft
            else 0.0
        )

    def scaled(self, target: float, draft: float) -> "Costs":
        return Costs(self.target.scaled(target), self.draft and self.draft.scaled(draft))

    def to_json(self) -> dict[str, Any]:
        def described(cost: PassCost) -> dict[str, Any]:
            return {
                name: value
                for name, value in asdict(cost).items()
                if value or name not in ("block", "rereads")
            }

        return {"target": described(self.target), "draft": self.draft and described(self.draft)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Costs":
        return cls(PassCost.from_json(data["target"]), data["draft"] and PassCost.from_json(data["draft"]))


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
