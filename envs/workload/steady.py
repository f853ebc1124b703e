"""A load in its steady state: its requests as one period of a load that never ends.

A run from an empty engine flatters a rate, and so does the drain after the last arrival. So the end of the
period is played first, as a warm-up, and only what ends between then and the last arrival is scored.
Both moments follow the same arrivals, so the backlog is the same at both unless the engine is falling behind.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrl.engine.core.arrays import Array, Floats
from specrl.envs.workload.loads import Load, Outcome
from specrl.envs.workload.requests import answer_length, cycled

MOST_GROWTH = 0.0025  # of the backlog, as a share of the tokens that arrived
STRAY_REQUESTS = 1  # by which a short run's backlog may grow, since requests end whole
COMPARED_SHARE = 0.25  # of the warm-up, at its end: the backlog is a mean over these arrivals
GROWTH_PENALTY = 5.0  # in a score, 1% of growth costs as much as 5% of requests that miss


class Trial(NamedTuple):
    """How an engine fared at one rate, once it was warm."""

    share_met: float
    excess_growth: float = 0.0  # of the backlog, beyond what is allowed
    batch_size: float = 0.0  # the mean

    def passes(self, attainment: float) -> bool:
        return self.share_met >= attainment and not self.excess_growth

    @property
    def score(self) -> float:
        """For tuning: above 0, and the share met if the engine keeps up."""
        return (self.share_met + 1e-3) * math.exp(-GROWTH_PENALTY * self.excess_growth)


@dataclass(frozen=True, eq=False)
class SteadyLoad:
    """`load` has one request a second. Its first `warm_up` requests are the same as its last."""

    load: Load
    warm_up: int
    arrivals: Floats
    tokens: Floats  # of each request's prompt and answer

    @classmethod
    def of(cls, load: Load, scored: int, warm_up: int) -> "SteadyLoad":
        """With at least `scored` requests after the warm-up: newly drawn, or a trace's repeated whole."""
        if load.redraw and scored > len(load.requests):
            load = load.redraw(scored)
        period = len(load.requests)
        gaps = np.diff([request.arrival or 0.0 for request in load.requests])
        gaps = np.append(gaps / gaps.mean() if gaps.any() else gaps + 1, 1.0)  # after each request
        count, warm_up = math.ceil(scored / period) * period, max(warm_up, 1)
        arrivals = np.append(0.0, gaps[np.arange(-warm_up, count - 1) % period].cumsum())
        requests = [
            replace(request, arrival=time)
            for request, time in zip(
                cycled(load.requests, warm_up + count, -warm_up), arrivals.tolist(), strict=True
            )
        ]
        tokens = np.array([len(request.prompt_ids) + answer_length(request) for request in requests], float)
        return cls(Load(requests, load.concurrency), warm_up, arrivals, tokens)

    @property
    def scored(self) -> int:
        return len(self.arrivals) - self.warm_up

    def at(self, rate: float) -> Load:
        return replace(self.load, speed=rate)

    def is_scored(self, ended_at: Floats, rate: float) -> NDArray[np.bool_]:
        start, end = self.arrivals[[self.warm_up - 1, -1]] / rate
        is_within: NDArray[np.bool_] = (start < ended_at) & (ended_at <= end)
        return is_within

    def trial(self, outcomes: Array[Outcome], rate: float) -> Trial:
        """`outcomes` are of a run at `rate`, in the order of arrival."""
        scored = outcomes.take(np.flatnonzero(self.is_scored(outcomes["ended_at"], rate)))
        most_running = min(self.load.concurrency, len(outcomes))
        if not len(scored):  # all came before any ended
            return Trial(1.0, 1.0, most_running)
        # In tokens, since deadline order leaves the longest prompts waiting.
        order = np.argsort(outcomes["ended_at"])
        ended = np.searchsorted(outcomes["ended_at"][order], self.arrivals / rate, side="right")
        backlog = self.tokens.cumsum() - np.append(0.0, self.tokens[order].cumsum())[ended]
        compared = math.ceil(COMPARED_SHARE * self.warm_up)
        grown = backlog[-compared:].mean() - backlog[self.warm_up - compared : self.warm_up].mean()
        growth = grown / self.tokens[self.warm_up :].sum()
        running = float((scored["ended_at"] - scored["first_token_at"]).sum()) * rate / self.scored
        return Trial(
            float(scored["met"].mean()),
            max(0.0, float(growth) - max(MOST_GROWTH, STRAY_REQUESTS / self.scored)),
            min(running, most_running),
        )
