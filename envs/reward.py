"""The reward: the objective itself. An episode is a fixed amount of work, so returns rank controllers."""

from typing import NamedTuple

import numpy as np

from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.envs.workload.loads import Load

OBJECTIVES = ("throughput", "goodput", "makespan")


def check_objective(objective: str) -> None:
    if objective not in OBJECTIVES:
        raise InputError(f"--objective must be one of {', '.join(OBJECTIVES)}, not {objective!r}.")


class Tally(NamedTuple):
    """What happened from one observation to the next: a step, and any that only read prompts."""

    batch_size: int
    tokens: int
    finished: int
    lost: int  # requests that can no longer meet a target, less those that recovered
    busy_seconds: float
    step_seconds: float  # of decoding: the drafter's prefill counts, and the target's does not
    draft_seconds: float
    verify_seconds: float
    flops: float
    wasted_flops: float


class Reward:
    """Time counts in plain steps at the load's concurrency, by the profile."""

    def __init__(self, objective: str, costs: Costs, load: Load) -> None:
        self._objective = objective
        self._size = load.concurrency if load.has_fixed_concurrency else 1
        context = np.full(self._size, np.mean([len(request.prompt_ids) for request in load.requests]))
        self._plain_seconds = float(costs.verify_seconds(context, np.zeros(self._size, np.int64)))

    def __call__(self, tally: Tally) -> float:
        if self._objective == "goodput":
            return float(-tally.lost)
        if self._objective == "makespan":
            return -tally.busy_seconds / self._plain_seconds
        return tally.tokens / self._size - tally.step_seconds / self._plain_seconds
