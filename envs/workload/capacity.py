"""Capacity: the highest arrival rate that an engine keeps up with while enough requests meet targets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specrl.engine.core.arrays import Array
from specrl.engine.costs.model import Costs
from specrl.engine.requests import Request
from specrl.envs.workload.loads import Load, Outcome
from specrl.envs.workload.requests import answer_length
from specrl.envs.workload.steady import SteadyLoad, Trial

ATTAINMENT = 0.9
BRACKET_STEP = 1.5
REACH = 64  # the search gives up this many times above or below where it began
CLEAR_MISS = 0.1  # a share met this far under the attainment fails, however short the run
HEADROOM = 1.3  # a run that was too short is made long enough for this many times its batch
WARM_UP_SHARE = 0.25  # the least, of the requests scored
FEWEST_TO_SHOW_GROWTH = 24  # in the warm-up; after fewer, one burst can look like a backlog that grows


@dataclass(frozen=True)
class Rigour:
    """How long a search's runs are. A queue settles in a few latencies, in each of which a batch arrives."""

    precision: float  # the lowest rate that failed over the highest that passed
    warm_up_batches: int
    scored_batches: int
    fewest_scored: int = 0

    def steady_load(self, load: Load, batch_size: float = 0.0, least_warm_up: int = 0) -> SteadyLoad:
        scored = max(len(load.requests), self.fewest_scored, math.ceil(self.scored_batches * batch_size))
        warm_up = max(WARM_UP_SHARE * scored, self.warm_up_batches * batch_size, least_warm_up)
        return SteadyLoad.of(load, scored, math.ceil(warm_up))


SIMULATED = Rigour(1.01, 6, 18, 8000)
TUNING = Rigour(1.01, 3, 4)  # it only ranks rules, on the same arrivals
ROUGH, ROUGH_REQUESTS = Rigour(1.05, 3, 4), 500
LIVE = Rigour(1.08, 2, 3)


def first_guess(costs: Costs, requests: Sequence[Request]) -> float:
    """Where a search starts: somewhat under the rate at which the target is compute-bound."""
    tokens = np.mean([len(request.prompt_ids) + answer_length(request) for request in requests])
    return 1 / float(BRACKET_STEP * tokens * costs.target.per_prompt_token)


class CapacitySearch:
    """Until `is_done`, run `steady.at(rate)` and `report`. It brackets the capacity, and then bisects.

    `steady` grows longer whenever a run shows that it is too short for its batch to settle.
    """

    def __init__(self, load: Load, first_rate: float, attainment: float, rigour: Rigour) -> None:
        self.rate = self._first_rate = first_rate
        self.batch_size = 0.0  # at the highest rate that passed
        self._load, self._attainment, self._rigour = load, attainment, rigour
        self._passed, self._failed, self._step = 0.0, math.inf, BRACKET_STEP
        self.steady = rigour.steady_load(load)

    @property
    def is_done(self) -> bool:
        is_bracketed = self._failed <= self._passed * self._rigour.precision
        return is_bracketed or not 1 / REACH < self.rate / self._first_rate < REACH

    @property
    def has_passed(self) -> bool:
        return self._passed > 0

    @property
    def capacity(self) -> float:
        """0 if no rate passed; infinite if none failed."""
        return self._passed if self._failed < math.inf else math.inf

    def report(self, trial: Trial) -> bool:
        """Returns whether that rate passed. If the run was too short to tell, the rate stays."""
        least = max(self.steady.warm_up, FEWEST_TO_SHOW_GROWTH if trial.excess_growth else 0)
        is_short = self.steady.warm_up < max(least, self._rigour.warm_up_batches * trial.batch_size)
        if is_short and trial.share_met > self._attainment - CLEAR_MISS:
            self.steady = self._rigour.steady_load(self._load, HEADROOM * trial.batch_size, least)
            return False
        if passes := trial.passes(self._attainment):
            self._passed, self.batch_size = self.rate, trial.batch_size
        else:
            self._failed = self.rate
        if self._passed and self._failed < math.inf:
            self.rate = math.sqrt(self._passed * self._failed)
        else:
            self.rate *= self._step if passes else 1 / self._step
            self._step = min(self._step**2, BRACKET_STEP)
        return passes

    def tighten(self, load: Load, rigour: Rigour) -> None:
        """Search again with longer runs, in small steps from the capacity found."""
        self.rate = self._first_rate = self.capacity
        self._load, self._rigour = load, rigour
        self._passed, self._failed, self._step = 0.0, math.inf, rigour.precision**2
        self.steady = rigour.steady_load(self._load, self.batch_size)


class Found(NamedTuple):
    """A capacity, and the run at that rate; or, if no rate passed, the last run."""

    capacity: float
    rate: float
    steady: SteadyLoad
    outcomes: Array[Outcome]


def find_capacity(
    outcomes_of: Callable[[Load], Array[Outcome]],
    load: Load,
    first_rate: float,
    attainment: float,
    rigour: Rigour,
) -> Found:
    """In the simulator. Short runs come near the capacity first, so that few long ones are needed."""
    sample = load.redraw(min(len(load.requests), ROUGH_REQUESTS)) if load.redraw else load
    search = CapacitySearch(sample, first_rate, attainment, ROUGH)

    def finish() -> Found:
        while not search.is_done:
            rate, steady = search.rate, search.steady
            outcomes = outcomes_of(steady.at(rate))
            if search.report(steady.trial(outcomes, rate)) or not search.has_passed:
                kept = rate, steady, outcomes
        return Found(search.capacity, *kept)

    if 0 < (found := finish()).capacity < math.inf:
        search.tighten(load, rigour)
        return finish()
    return found
