"""Tunes the slack rule's constants by the cross-entropy method, on a log scale."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, fields
from statistics import geometric_mean

import numpy as np

from specrl.agents.task import Task
from specrl.engine.core.arrays import Floats
from specrl.engine.core.settings import Constants
from specrl.engine.policy.rules import AUTO, Rule

POPULATION, ELITE = 40, 8
SMOOTHING = 0.6  # the elite's weight in the next spread
RATE_GAIN = 1.0  # of the log rate, on the share met beyond the attainment
_LOWS, _HIGHS = np.log([field.metadata["range"] for field in fields(Constants)]).T


def _rule(logs: Floats) -> Rule:
    return Rule.by_cost(Constants(*np.exp(logs).tolist()))


def tune_constants(task: Task, generations: int, deadline: float = math.inf) -> Rule:
    """Each generation meets new arrivals; for capacity, at a rate that rises as the rule improves."""
    rng, mean, spread = (
        np.random.default_rng(task.scenario.seed),
        np.log(astuple(Constants())),
        (_HIGHS - _LOWS) / 4,
    )
    rate = task.capacity(AUTO) if task.attainment else None
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for generation in range(generations):
            if time.monotonic() > deadline:
                break
            if task.scenario.is_open:
                rates: list[float | None] = [rate] if rate else [*task.scenario.rates] or [None]
                loads = [task.arriving(each, generation + 1) for each in rates]
            else:
                loads = task.loads

            def score(logs: Floats) -> float:
                return geometric_mean([task.score_at(_rule(logs), load) for load in loads])  # noqa: B023

            score(mean)  # caches the loads' arrays, which only one thread may do
            tried = np.clip(mean + spread * rng.standard_normal((POPULATION, len(mean))), _LOWS, _HIGHS)
            scores = np.array(list(threads.map(score, tried)))
            best = scores.argsort()[-ELITE:]
            # Around the old mean, so that the spread does not collapse while the mean still travels.
            spread += SMOOTHING * (np.sqrt(((tried[best] - mean) ** 2).mean(0)) - spread)
            mean = tried[best].mean(0)
            if rate and task.attainment:
                rate *= math.exp(RATE_GAIN * (float(scores[best].mean()) - task.attainment))
    return max(AUTO, _rule(mean), key=lambda rule: geometric_mean(task.scores(rule)))
