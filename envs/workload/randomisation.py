"""Domain randomisation: a machine that differs from its profile, other prompts and other targets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specrl.engine.requests import Request
from specrl.envs.simulator.drift import Drift
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import Targets, answer_length, log_uniform, resized
from specrl.envs.workload.scenario import Scenario

CHANGED_SHARE = 0.3  # of episodes, for each thing that may change
HIDDEN_SHARE = 0.25  # for each hidden cost
SLOWDOWNS = (0.8, 2.2)
TARGET_FACTORS = (0.7, 2.0)
PROMPT_FACTORS = (0.5, 10.0)  # real prompts are often far longer than recorded ones
MOST_JITTER = 0.06


def _factor(limits: tuple[float, float], rng: np.random.Generator) -> float:
    return log_uniform(*limits, rng) if rng.random() < CHANGED_SHARE else 1.0


def random_drift(rng: np.random.Generator) -> Drift:
    hidden: dict[str, Any] = {
        "ragged": rng.uniform(0.05, 0.4),
        "late": rng.uniform(0.5, 0.95),
        "graph_tokens": int(rng.choice([64, 128, 256, 512])),
        "experts": rng.uniform(0.3, 1.5),
        "stale": rng.uniform(0.2, 0.6),
    }
    drawn = {name: value for name, value in hidden.items() if rng.random() < HIDDEN_SHARE}
    return Drift(_factor(SLOWDOWNS, rng), _factor(SLOWDOWNS, rng), rng.uniform(0, MOST_JITTER), **drawn)


def randomised_episode(
    scenario: Scenario, requests: Sequence[Request], rng: np.random.Generator, cache_tokens: float
) -> tuple[Load, Drift]:
    drift = random_drift(rng)
    if not scenario.is_open:
        longer = _factor(PROMPT_FACTORS, rng)
        load = scenario.episode(requests, rng)
        shaped = [
            resized(r, math.ceil(min(longer * len(r.prompt_ids), cache_tokens - answer_length(r))))
            for r in load.requests
        ]
        return replace(load, requests=shaped), drift
    ttft, tpot = (
        tuple(seconds * _factor(TARGET_FACTORS, rng) for seconds in listed)
        for listed in (scenario.targets.ttft, scenario.targets.tpot)
    )
    rates = [rate / drift.target for rate in scenario.rates]  # so that the load stays near capacity
    return replace(scenario, targets=Targets(ttft, tpot), rates=rates).episode(requests, rng), drift
