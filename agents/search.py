"""Tunes the slack rule's constants with separable CMA-ES (Ros and Hansen, 2008), on a log scale."""

import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean

import numpy as np
from cmaes import SepCMA

from specrl.agents.task import Task
from specrl.engine.core.arrays import Floats
from specrl.engine.core.settings import RANGES, Constants
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.envs.workload.loads import Load
from specrl.envs.workload.steady import SteadyLoad

POPULATION, UPDATES = 20, 2  # candidates in an update, and updates in a generation
SIGMA = 0.25  # the first step size, as a share of each constant's range
RATE_GAIN = 1.0  # the log rate rises by this times the score beyond the attainment
TOP = 4  # the best candidates of an update, whose score moves the rate
_OF_DRAFTS = ("token_weight", "streak", "threshold_scale", "catch_up_margin", "draft_price", "ragged_factor")


def effective_constants(has_targets: bool, schedules_prompts: bool) -> list[str]:
    """Those that can change a score. A search would only make the others wander."""
    if has_targets:
        return [name for name in RANGES if name != "untargeted_budget"]
    return [*_OF_DRAFTS, *(("length_penalty", "untargeted_budget") if schedules_prompts else ())]


def _score(task: Task, loads: Sequence[Load], rule: Rule) -> float:
    return geometric_mean([task.score_at(rule, load) for load in loads])


def _steady_score(task: Task, steady: SteadyLoad, rate: float, rule: Rule) -> float:
    """A growing backlog counts against a rule, or it would learn to starve the requests that it may miss."""
    return task.trial(rule, steady, rate).score


def tune_constants(task: Task, generations: int, deadline: float = math.inf) -> Rule:
    """Starts from `planner`, and returns it if the result is no better.

    With fewer constants to tune it runs fewer generations.
    Each generation gets new arrivals; for capacity, at a rate that rises as the rule improves.
    """
    names = effective_constants(task.scenario.has_targets(task.texts), task.scenario.schedules_prompts)
    lows, highs = np.log([RANGES[name] for name in names]).T

    def rule_at(point: Floats) -> Rule:
        """`point` has a coordinate from 0 to 1 for each constant."""
        return Rule.by_cost(
            Constants(**dict(zip(names, np.exp(lows + point * (highs - lows)).tolist(), strict=True)))
        )

    optimizer = SepCMA(
        mean=(np.log([getattr(Constants, name) for name in names]) - lows) / (highs - lows),
        sigma=SIGMA,
        bounds=np.tile([0.0, 1.0], (len(names), 1)),
        n_max_resampling=0,  # clip instead, so that a constant can reach the end of its range
        seed=task.scenario.seed % 2**32,
        population_size=POPULATION,
    )
    rate, settled = task.search(PLANNER) if task.attainment else (0.0, None)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for generation in range(math.ceil(generations * len(names) / len(RANGES))):
            if time.monotonic() > deadline:
                break
            if settled:
                steady = SteadyLoad.of(task.arriving(1.0, generation + 1), settled.scored, settled.warm_up)
                score = partial(_steady_score, task, steady, rate)
            elif task.scenario.is_open:
                rates: list[float | None] = [*task.scenario.rates] or [None]
                score = partial(_score, task, [task.arriving(each, generation + 1) for each in rates])
            else:
                score = partial(_score, task, task.loads)
            for _ in range(UPDATES):
                points = [optimizer.ask() for _ in range(POPULATION)]
                # The first run caches the loads' arrays, which only one thread may do.
                scores = [score(rule_at(points[0])), *threads.map(score, map(rule_at, points[1:]))]
                optimizer.tell([(point, -value) for point, value in zip(points, scores, strict=True)])
            if task.attainment:
                rate *= math.exp(RATE_GAIN * (sum(sorted(scores)[-TOP:]) / TOP - task.attainment))
    return max(PLANNER, rule_at(optimizer.mean), key=lambda rule: geometric_mean(task.scores(rule)))
