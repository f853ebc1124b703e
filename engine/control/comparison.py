"""What pairs of stretches say of a candidate, with intervals that hold however often one looks.

Which arm goes first in a pair is drawn at random. So between equal arms a difference d is as likely as -d,
whatever the load does, and exp(bet * sum(d) - bet**2 * sum(d**2) / 2) is a supermartingale for any bet
(de la Peña, 1999). By Ville's inequality, a mixture of those ever reaches 1 / ALPHA with probability at most
ALPHA. The interval holds each value that, taken off the differences, leaves the mixture below that.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any, Literal

import numpy as np

ALPHA = 0.05
BETS = 2.0 ** np.arange(-4, 9)  # the best is about the mean difference over its variance
LARGEST_SPEEDUP = 100.0  # an interval that reaches this has no end
SAME_SPEED, SAME_SHARE = 0.01, 0.02  # differences that do not matter
Interval = tuple[float, float]
Verdict = Literal["wins", "loses", "ties", "undecided"]


def _is_refuted(total: float, squares: float) -> bool:
    spread = BETS**2 * squares / 2
    log_wealth = np.logaddexp.reduce(np.logaddexp(BETS * total - spread, -BETS * total - spread))
    return bool(log_wealth > math.log(2 * len(BETS) / ALPHA))


def _interval(is_refuted: Callable[[float], bool], estimate: float, reach: float) -> Interval | None:
    ends = []
    for refuted in (estimate - reach, estimate + reach):
        if not is_refuted(refuted):
            return None
        kept = estimate
        while abs(refuted - kept) > 1e-4:
            middle = (refuted + kept) / 2
            kept, refuted = (kept, middle) if is_refuted(middle) else (middle, refuted)
        ends.append(refuted)
    return ends[0], ends[1]


@dataclass(frozen=True)
class Sums:
    """Over pairs of numbers x and y. They are all that an interval needs, and servers' sums add up."""

    count: int = 0
    x: float = 0.0
    y: float = 0.0
    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in vars(self).values()):
            raise ValueError("its sums are out of range")

    @classmethod
    def of(cls, x: float, y: float) -> "Sums":
        return cls(1, x, y, x * x, x * y, y * y)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def _refutes(self, ratio: float, difference: float) -> bool:
        """That x is `ratio` times y, plus `difference`."""
        total, squares = self.x - ratio * self.y, self.xx - 2 * ratio * self.xy + ratio**2 * self.yy
        squares += self.count * difference**2 - 2 * difference * total
        scale = 2 / (1 + ratio)  # so that the same bets suit any ratio
        return _is_refuted(scale * (total - self.count * difference), scale**2 * squares)

    def ratio_interval(self) -> Interval | None:
        """Of mean x over mean y. None until there are enough pairs to bound it, which takes about 15."""
        if not (self.x and self.y):
            return None
        estimate, reach = math.log(self.x / self.y), math.log(LARGEST_SPEEDUP)
        logs = _interval(lambda log: self._refutes(math.exp(log), 0), estimate, reach)
        return logs and (math.exp(logs[0]), math.exp(logs[1]))

    def difference_interval(self) -> Interval | None:
        """Of mean x less mean y, for shares."""
        if not self.count:
            return None
        return _interval(lambda difference: self._refutes(1, difference), (self.x - self.y) / self.count, 1)


@dataclass(frozen=True)
class Tally:
    """One server's part of a comparison, or all servers'."""

    costs: Sums = field(default_factory=Sums)  # seconds for the same work: the baseline's, the candidate's
    shares: Sums = field(default_factory=Sums)  # of targets met: the candidate's, the baseline's
    is_stopped: bool = False  # the candidate has lost or failed, which later pairs do not undo

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.costs + other.costs, self.shares + other.shares, self.is_stopped or other.is_stopped
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Tally":
        return cls(Sums(**data["costs"]), Sums(**data["shares"]), bool(data["is_stopped"]))


@dataclass(frozen=True)
class Comparison:
    baseline: str
    candidate: str
    tally: Tally

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Comparison":
        return cls(str(data["baseline"]), str(data["candidate"]), Tally.from_json(data["tally"]))

    @property
    def speedup(self) -> float | None:
        costs = self.tally.costs
        return costs.x / costs.y if costs.y else None

    @property
    def speedup_interval(self) -> Interval | None:
        return self.tally.costs.ratio_interval()

    @property
    def shares_met(self) -> tuple[float, float] | None:
        """The baseline's and the candidate's. None where no request has a latency target."""
        shares = self.tally.shares
        return (shares.y / shares.count, shares.x / shares.count) if shares.count else None

    @property
    def share_gain_interval(self) -> Interval | None:
        return self.tally.shares.difference_interval()

    @property
    def verdict(self) -> Verdict:
        """Targets come first. Speed decides once the share met is known not to be much the other way."""
        slowest, fastest = self.speedup_interval or (0, math.inf)
        has_targets = 2 * self.tally.shares.count > self.tally.costs.count  # rare ones must not delay a stop
        least, most = self.share_gain_interval or ((-1, 1) if has_targets else (0, 0))
        if self.tally.is_stopped or most < 0 or (fastest < 1 and most < SAME_SHARE):
            return "loses"
        if least > 0 or (slowest > 1 and least > -SAME_SHARE):
            return "wins"
        is_same = max(1 - slowest, fastest - 1) < SAME_SPEED and max(-least, most) < SAME_SHARE
        return "ties" if is_same else "undecided"

    def __str__(self) -> str:
        def between(interval: Interval | None, form: str, scale: float = 1) -> str:
            return " to ".join(format(scale * end, form) for end in interval or ()) or "no interval yet"

        outcome = {"wins": "wins", "loses": "loses, and is stopped", "ties": "ties"}.get(self.verdict)
        words = [f"{self.candidate} against {self.baseline}: {outcome or 'undecided'}."]
        if self.speedup:
            interval, pairs = between(self.speedup_interval, ".3f"), self.tally.costs.count
            words.append(f"Speed-up {self.speedup:.3f} ({interval}), from {pairs} pairs of stretches.")
        if met := self.shares_met:
            gain = between(self.share_gain_interval, "+.1f", 100)
            words.append(f"Targets met: {met[1]:.1%} against {met[0]:.1%} (in points, {gain}).")
        return " ".join(words)
