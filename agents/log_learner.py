"""PPO on servers' logs. A stretch is an episode, and a pair of them, with opposite noise, is a group."""

from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.logger import Logger

from specrl.agents.ppo import BaseLearner, Episodes, Settings
from specrl.engine.control.logs import Log
from specrl.engine.core.arrays import Float32s, Floats
from specrl.engine.policy.network import NUM_OUTPUTS, Network, forward
from specrl.engine.policy.price_features import BATCH_FEATURES, HAS_TARGETS

SETTINGS = Settings(
    groups=16,
    group_size=2,
    learning_rate=0.04,
    warm_up=3,
    noise=0.2,
    noise_without_targets=0.25,
    noise_decay=0.0,
    small_spread=0.02,
    schedules_prompts=True,
)
SPEED_WEIGHT = 0.1  # of log speed, beside the share of targets met; it decides where all or none are


class LoggedPair(NamedTuple):
    """Arrays have a row for each of its two stretches."""

    features: Float32s  # of one of its steps
    offsets: Float32s
    log_probabilities: Floats
    scores: Floats


def pairs_in(log: Log, rng: np.random.Generator) -> list[LoggedPair]:
    if log.feature_names != BATCH_FEATURES or log.offsets.shape[1] != NUM_OUTPUTS:
        return []  # from a server with another version of specrl
    pairs = []
    for first in range(0, len(log.costs), 2):
        own, has_targets = slice(first, first + 2), log.has_targets[first]
        # The noise was drawn for one branch of the network, which only these steps used.
        is_alike = (log.stretches // 2 == first // 2) & ((log.features[:, HAS_TARGETS] > 0) == has_targets)
        scores = -np.log(log.costs[own])
        if log.finished[own].all():
            scores = log.met[own] / log.finished[own] + SPEED_WEIGHT * scores
        if is_alike.any():
            features = np.tile(rng.choice(log.features[is_alike]), (2, 1))
            pairs.append(LoggedPair(features, log.offsets[own], log.log_probabilities[own], scores))
    return pairs


class LogLearner(BaseLearner):
    def __init__(self, start: Network, settings: Settings, seed: int, logger: Logger | None = None) -> None:
        super().__init__(Episodes(settings), start, settings, seed, logger)

    @property
    def noise(self) -> tuple[tuple[float, ...], ...]:
        """For the servers to draw from."""
        return tuple(map(tuple, self._policy.deviations.tolist()))

    def update(self, pairs: list[LoggedPair], progress: float) -> None:
        """`settings.groups` pairs, in which the present network explored."""
        self._start_update(progress)
        features, offsets, log_probabilities, scores = map(np.concatenate, zip(*pairs, strict=True))
        layers, buffer = self.network.arrays.layers, self._ppo.rollout_buffer
        actions, zeros = offsets + [forward(layers, row) for row in features], torch.zeros(len(scores))
        buffer.reset()
        buffer.add(features, actions, scores, np.ones(len(scores)), zeros, torch.tensor(log_probabilities))
        buffer.compute_returns_and_advantage(zeros, np.ones(len(scores)))
        self._ppo.train()
