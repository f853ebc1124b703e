"""The reward: the objective itself. An episode is a fixed amount of work, so returns rank controllers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.envs.workload.loads import Load

OBJECTIVES = ("throughput", "goodput", "makespan")
RewardFunction = Callable[[Mapping[str, Any]], float]


def check_objective(objective: str) -> None:
    if objective not in OBJECTIVES:
        raise InputError(f"--objective must be one of {', '.join(OBJECTIVES)}, not {objective!r}.")


@dataclass(frozen=True)
class UserReward:
    """A user's function of a step's `info`, with its faults told as bad input."""

    name: str  # MODULE:FUNCTION
    function: RewardFunction

    def __call__(self, info: Mapping[str, Any]) -> float:
        try:
            reward = self.function(info)
        except Exception as error:
            raise InputError(
                f"--reward {self.name} raised {error!r}. "
                f"It gets a step's info, whose keys are {', '.join(info)}."
            ) from error
        if not (isinstance(reward, Real) and math.isfinite(reward)):
            raise InputError(
                f"--reward {self.name} returned {reward!r}. Return a finite number at every step."
            )
        return float(reward)


class Reward:
    """From a step's `info`. Time counts in plain steps at the load's concurrency, by the profile."""

    def __init__(self, objective: str, costs: Costs, load: Load) -> None:
        self._objective = objective
        self._size = load.concurrency if load.has_fixed_concurrency else 1
        context = np.full(self._size, np.mean([len(request.prompt_ids) for request in load.requests]))
        self._plain_seconds = costs.verify_seconds(context, np.zeros(self._size, np.int64))

    def __call__(self, info: Mapping[str, Any]) -> float:
        if self._objective == "goodput":
            return float(-info["lost"])
        if self._objective == "makespan":
            return float(-info["busy_seconds"] / self._plain_seconds)
        return float(info["tokens"] / self._size - info["step_seconds"] / self._plain_seconds)
