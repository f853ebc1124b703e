"""Episodes that can be played again with the same arrivals and texts, so that controllers can be compared."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from specrl.agents.task import Task
from specrl.engine.core.arrays import Float32s
from specrl.engine.core.plan import Controller
from specrl.engine.policy.network import Network
from specrl.engine.policy.prices import Prices
from specrl.envs.env import StepEnv
from specrl.envs.reward import RewardFunction
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.workload.capacity import CapacitySearch, Rigour, first_guess
from specrl.envs.workload.loads import Load, Totals
from specrl.envs.workload.randomisation import random_drift
from specrl.envs.workload.steady import SteadyLoad, Trial

COARSE = Rigour(1.1, 2, 3)
NEAR_CAPACITY = (-0.1, 0.05)  # a trial's score less the attainment, where prices make a difference
DRIFTING_SHARE = 0.25  # of simulated episodes in training
Watcher = Callable[[dict[str, Any]], None]


class Rollout(NamedTuple):
    score: float  # the logarithm of the objective, or the return of a user's reward
    features: Float32s  # [samples, features]: some of what a network saw of the batch
    totals: Totals


Play = Callable[[Controller], Rollout]


class Draw(NamedTuple):
    """An episode, and how a network did in it."""

    play: Play
    first: Rollout


Source = Callable[[Network, np.random.Generator], Draw]


def _log_score(totals: Totals, objective: str) -> float:
    """Without goodput's tie-break, which would pass for a clear gain wherever all targets are met."""
    return math.log(Trial(totals.share_met).score if objective == "goodput" else totals.score(objective))


def play_in_env(
    env: StepEnv, load: Load, drift: Drift, watcher: Watcher | None, controller: Controller
) -> Rollout:
    """Step by step, in an env of prices: on a live engine, or for a reward that is a Python function."""
    episode, total, is_over = env.episode, 0.0, False
    observation, _ = env.reset(seed=0, options={"load": load, "drift": drift})
    seen = []
    while not is_over:
        seen.append(observation["batch"].copy())
        action = (
            controller.act(observation)
            if isinstance(controller, Network)
            else controller.decide(episode.observe())
        )
        observation, reward, terminated, truncated, info = env.step(action)
        total, is_over = total + reward, terminated or truncated
        if watcher:
            watcher(info)
    totals = episode.finish()
    score = total if env.reward_function else _log_score(totals, env.scenario.objective)
    return Rollout(score, np.array(seen), totals)


def _play_load(task: Task, load: Load, controller: Controller) -> Rollout:
    episode = SimulatedEpisode(task.machine)
    totals = episode.play(controller, load, task.drift)
    return Rollout(_log_score(totals, task.objective), episode.features_seen, totals)


def simulated(
    task: Task, load: Load, reward: RewardFunction | None = None, watcher: Watcher | None = None
) -> Play:
    if not (reward or watcher):
        return partial(_play_load, task, load)
    env = StepEnv(SimulatedEpisode(task.machine, Prices()), task.texts, task.scenario, reward=reward)
    return partial(play_in_env, env, load, task.drift, watcher)


def _play_steady(task: Task, steady: SteadyLoad, rate: float, controller: Controller) -> Rollout:
    episode = SimulatedEpisode(task.machine)
    trial = steady.trial(episode.outcomes(controller, steady.at(rate), task.drift), rate)
    return Rollout(math.log(trial.score), episode.features_seen, episode.finish())


def near_capacity(task: Task, network: Network, seed: int, guess: float | None = None) -> Draw:
    """New arrivals, at a rate that the network can barely keep up."""
    assert task.attainment
    episode, load = SimulatedEpisode(task.machine), task.arriving(1.0, seed)
    guess = guess or first_guess(task.machine.priors.costs, load.requests)
    search = CapacitySearch(load, guess, task.attainment, COARSE)
    while True:
        steady, rate = search.steady, search.rate
        trial = steady.trial(episode.outcomes(network, steady.at(rate), task.drift), rate)
        search.report(trial)
        is_near = NEAR_CAPACITY[0] < trial.score - task.attainment < NEAR_CAPACITY[1]
        if search.is_done or (is_near and search.steady is steady):
            first = Rollout(math.log(trial.score), episode.features_seen, episode.finish())
            if not is_near and trial.passes(task.attainment):  # where all pass, prices make no difference
                rate *= COARSE.precision
            return Draw(partial(_play_steady, task, steady, rate), first)


@dataclass(frozen=True)
class SimulatedSource:
    """Training episodes of one task. Some run on a machine that differs from its profile."""

    task: Task
    reward: RewardFunction | None = None
    capacity: float | None = None  # where the search for it starts
    drifting_share: float = DRIFTING_SHARE

    def __call__(self, network: Network, rng: np.random.Generator) -> Draw:
        task = self.task
        if rng.random() < self.drifting_share:
            task = replace(task, drift=random_drift(rng))
        if task.attainment:
            return near_capacity(task, network, int(rng.integers(2**31)), self.capacity)
        play = simulated(task, task.redrawn(int(rng.integers(len(task.loads))), rng), self.reward)
        return Draw(play, play(network))
