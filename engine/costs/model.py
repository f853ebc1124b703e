"""What a step costs on one machine: the model that the trim, the features and the twin share."""

import math
import operator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]

KNEE_STRETCH = 1.3  # a pass at the knee takes this many one-token passes
FALSE_KNEE = 8  # times: how much cheaper a token of the largest pass must be to show one
RATES = ("per_sequence", "per_context", "per_pair", "per_prefill_token")
USUAL_CPU, USUAL_GPU = (3e10, 1.5e11), (2e12, 4e14)  # bytes/s and FLOP/s, to guess by before any profile


class Prefill(NamedTuple):
    """The prompt chunks that ride in one pass, summed."""

    tokens: int = 0
    chunks: int = 0
    context: float = 0.0  # cached tokens that they read
    pairs: float = 0.0  # of a new token and one that it attends to

    @classmethod
    def of(cls, counts: Ints, cached: Ints) -> "Prefill":
        """Each chunk has `counts` new tokens, after `cached` ones. An empty chunk reads nothing."""
        return cls(
            int(counts.sum()),
            int(np.count_nonzero(counts)),
            float(cached @ (counts > 0)),
            float(counts @ (cached + counts / 2)),
        )


NO_PREFILL = Prefill()


class Work(NamedTuple):
    """What a model does in a step. After `passes`, each field is the amount that one of RATES prices."""

    passes: Any  # [..., passes]: the tokens in each
    sequences: Any
    context: Any
    pairs: Any
    prefill_tokens: Any


def verify_work(context: Ints, used: Ints, prefill: Prefill = NO_PREFILL) -> Work:
    """`context` is [N]; `used` [..., N] counts the draft tokens that are verified."""
    return Work(
        used.sum(-1, keepdims=True) + (len(context) + prefill.tokens),
        len(context) + prefill.chunks,
        float(context.sum()) + prefill.context,
        used @ context + prefill.pairs,
        0.0,
    )


def draft_work(context: Ints, drafted: Ints, lag: Ints | None = None) -> Work:
    """A round for each position of `drafted` [..., N], after catching up on `lag` [N] if that is given."""
    in_round = (drafted[..., None] > np.arange(drafted.max(initial=0))).sum(-2)
    if lag is None:
        return Work(in_round, drafted.sum(-1), drafted @ context, 0.0, 0.0)
    read = lag * (drafted > 0)
    return Work(in_round, drafted.sum(-1), drafted @ context, read @ (context - lag / 2), read.sum(-1))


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
            len(sizes) == len(times) >= 2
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

    def seconds_for(self, work: Work) -> Any:
        return (
            self.curve(work.passes).sum(-1)
            + self.per_sequence * work.sequences
            + self.per_context * work.context
            + self.per_pair * work.pairs
            + self.per_prefill_token * work.prefill_tokens
        )

    def scaled(self, factor: float) -> "PassCost":
        rates: dict[str, Any] = {name: getattr(self, name) * factor for name in RATES}
        return replace(self, seconds=tuple(s * factor for s in self.seconds), **rates)

    @cached_property
    def knee_tokens(self) -> int:
        """The largest pass that takes at most KNEE_STRETCH times a one-token pass."""
        limit = KNEE_STRETCH * self.seconds[0]
        last = max(index for index, seconds in enumerate(self.seconds) if seconds <= limit)
        return int(np.interp(limit, self.seconds[last : last + 2], self.tokens[last : last + 2]) + 1e-9)

    @cached_property
    def per_prompt_token(self) -> float:
        """Seconds, in a pass well past the knee."""
        tokens = 16 * self.knee_tokens
        near, far = float(self.curve(tokens)) / tokens, self.seconds[-1] / self.tokens[-1]
        # A mixture of experts has a false knee, where a small pass reaches more experts and then levels off.
        return far if near > FALSE_KNEE * far else near


@dataclass(frozen=True)
class Costs:
    """A machine's costs for one model pair. `used` and `drafted` may stack alternatives."""

    target: PassCost
    draft: PassCost | None  # the main drafter's; None when lookup, which is free, is the only one
    is_thin: bool = field(default=False, compare=False)  # profiled with too few timings to trust

    def verify_seconds(self, context: Ints, used: Ints, prefill: Prefill = NO_PREFILL) -> Any:
        return self.target.seconds_for(verify_work(context, used, prefill))

    def draft_passes(self, drafted: Any) -> Any:
        """That each sequence takes part in."""
        return np.minimum(drafted, 1) if self.draft and self.draft.block else drafted

    def drafting_seconds(self, context: Ints, drafted: Ints) -> Any:
        """The main drafter's rounds, without catching up."""
        if self.draft is None:
            return np.zeros(drafted.shape[:-1])
        return self.draft.seconds_for(draft_work(context, self.draft_passes(drafted)))

    def catch_up_seconds(self, context: Ints, lag: Ints) -> Any:
        """For each sequence, reading the tokens that the main drafter has not seen."""
        if self.draft is None:
            return np.zeros(len(lag))
        return lag * (self.draft.per_prefill_token + self.draft.per_pair * (context - lag / 2))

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
