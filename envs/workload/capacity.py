"""Capacity: the arrival rate at which a given share of requests still meets its targets."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from specrl.engine.costs.model import Costs
from specrl.engine.requests import Request
from specrl.envs.workload.requests import answer_length

ATTAINMENT = 0.9
SIMULATED_PRECISION, LIVE_PRECISION = 1.01, 1.08  # the lowest rate that failed over the highest that passed
BRACKET_STEP = 1.5
REACH = 64  # the search gives up this many times above or below where it began


def first_guess(costs: Costs, requests: Sequence[Request]) -> float:
    """Where a search starts: somewhat under the rate at which the target is compute-bound."""
    tokens = np.mean([len(request.prompt_ids) + answer_length(request) for request in requests])
    return 1 / float(BRACKET_STEP * tokens * costs.target.per_prompt_token)


class CapacitySearch:
    """Until `is_done`, run at `rate` and `report`. It brackets the capacity, and then bisects."""

    def __init__(self, first_rate: float, attainment: float, precision: float) -> None:
        self.rate = self._first_rate = first_rate
        self._attainment, self._precision = attainment, precision
        self._passed, self._failed, self._step = 0.0, math.inf, BRACKET_STEP
        self._is_reopened = False

    @property
    def is_done(self) -> bool:
        if self._is_reopened:
            return False
        is_bracketed = self._failed <= self._passed * self._precision
        return is_bracketed or not 1 / REACH < self.rate / self._first_rate < REACH

    @property
    def capacity(self) -> float:
        """0 if no rate passed; infinite if none failed, as with too few requests to build a queue."""
        return self._passed if self._failed < math.inf else math.inf

    def report(self, share_met: float) -> bool:
        """Returns whether that rate passed."""
        self._is_reopened = False
        if has_passed := share_met >= self._attainment:
            self._passed = self.rate
        else:
            self._failed = self.rate
        if self._passed and self._failed < math.inf:
            self.rate = math.sqrt(self._passed * self._failed)
        else:
            self.rate *= self._step if has_passed else 1 / self._step
            self._step = min(self._step**2, BRACKET_STEP)
        return has_passed

    def reopen(self) -> None:
        """Run again at the capacity found, and lower it if that fails."""
        self.rate = self.capacity if 0 < self.capacity < math.inf else self.rate
        self._passed, self._step, self._is_reopened = 0.0, self._precision, True


def find_capacity(share_met_at: Callable[[float], float], first_rate: float, attainment: float) -> float:
    """Searches from `first_rate`. The result is finite and above 0, so it can be a rate or a score.

    With no target for the first token, a queue costs nothing and every rate may pass.
    """
    search = CapacitySearch(first_rate, attainment, SIMULATED_PRECISION)
    while not search.is_done:
        search.report(share_met_at(search.rate))
    return min(max(search.capacity, first_rate / REACH), first_rate * BRACKET_STEP**2)
