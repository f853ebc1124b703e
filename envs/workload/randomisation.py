"""Domain randomisation: episodes on a slower or faster machine, with other prompts and other targets."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from specrl.engine.requests import Request
from specrl.envs.simulator.step import Drift
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import Targets, answer_length, resized
from specrl.envs.workload.scenario import Scenario

CHANGED_SHARE = 0.3  # of episodes, for each thing that may change
SLOWDOWNS = (0.8, 2.2)
TARGET_FACTORS = (0.7, 2.0)
PROMPT_FACTORS = (0.5, 10.0)  # real prompts are often far longer than recorded ones
MOST_JITTER = 0.06


def randomised_episode(
    scenario: Scenario, requests: Sequence[Request], rng: np.random.Generator, cache_tokens: float
) -> tuple[Load, Drift]:
    def factor(limits: tuple[float, float]) -> float:
        return math.exp(rng.uniform(*np.log(limits))) if rng.random() < CHANGED_SHARE else 1.0

    drift = Drift(factor(SLOWDOWNS), factor(SLOWDOWNS), rng.uniform(0, MOST_JITTER))
    if not scenario.is_open:
        longer = factor(PROMPT_FACTORS)
        load = scenario.episode(requests, rng)
        shaped = [
            resized(r, math.ceil(min(longer * len(r.prompt_ids), cache_tokens - answer_length(r))))
            for r in load.requests
        ]
        return replace(load, requests=shaped), drift
    ttft, tpot = (
        tuple(seconds * factor(TARGET_FACTORS) for seconds in listed)
        for listed in (scenario.targets.ttft, scenario.targets.tpot)
    )
    rates = [rate / drift.target for rate in scenario.rates]  # so that the load stays near capacity
    return replace(scenario, targets=Targets(ttft, tpot), rates=rates).episode(requests, rng), drift
