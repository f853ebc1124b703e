"""stable-baselines3's PPO over whole episodes.

One step's noise averages out, and one episode's luck is far larger than what a price changes. So an action
is a draw of noise that stays on the network's outputs for an episode, while the network decides every step.
A group of such episodes has the same arrivals and texts, and each one's advantage is its rank in the group.
"""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from specrl.agents.episodes import Draw, Rollout, Source
from specrl.agents.network import PricePolicy
from specrl.engine.core.arrays import Float32s, Floats
from specrl.engine.policy.network import NUM_OUTPUTS, Network, forward
from specrl.engine.policy.price_features import BATCH_WIDTH, BOUND

NO_BOUND = 1e6  # the planner clips prices, and PPO must not clip the noise


@dataclass(frozen=True)
class Settings:
    groups: int = 4  # in an update
    group_size: int = 16  # episodes, in pairs
    epochs: int = 2
    learning_rate: float = 0.02  # of a bias
    weight_scale: float = 0.02  # a weight's rate over that
    warm_up: int = 1  # updates over which the rate rises; Adam's first steps are full ones, however noisy
    clip_range: float = 0.5
    noise: float = 0.2  # the first standard deviation of a price
    noise_without_targets: float = 0.15
    noise_decay: float = 0.5  # the share of it that is gone by the end
    small_spread: float = 0.005  # of a group's scores; where they differ less, its ranks count for little
    weight_decay: float = 0.0
    trains_hidden_layers: bool = False  # one deployment has too little variety for that
    schedules_prompts: bool = False  # whether the score counts the reading of prompts that have no target
    threads: int = os.cpu_count() or 1


@contextmanager
def one_thread() -> Iterator[None]:
    """Limits torch to one thread: the network is too small to gain from more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _GroupBuffer(RolloutBuffer):
    def __init__(self, *arguments: Any, settings: Settings, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._settings = settings

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: np.ndarray) -> None:
        """Ranks, so that one episode in which the queue ran away does not drown the others."""
        rewards = self.rewards.reshape(-1, self._settings.group_size)
        ranks = np.sign(rewards[:, :, None] - rewards[:, None]).mean(2)
        spread = rewards.std(1, keepdims=True)
        weights = spread / (spread + self._settings.small_spread)
        self.advantages = (ranks * weights).reshape(self.rewards.shape)
        self.returns = self.rewards.copy()


class Episodes(VecEnv):
    """An env for each episode of an update. As it stands it only tells PPO their spaces."""

    def __init__(self, settings: Settings) -> None:
        observations = spaces.Box(-BOUND, BOUND, (BATCH_WIDTH,))
        actions = spaces.Box(-NO_BOUND, NO_BOUND, (NUM_OUTPUTS,))
        super().__init__(settings.groups * settings.group_size, observations, actions)

    def reset(self) -> Float32s:
        raise NotImplementedError

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Float32s, Floats, np.ndarray, list[dict[str, Any]]]:
        raise NotImplementedError

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs  # stable-baselines3 asks only for render_mode

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise AttributeError(attr_name)

    def env_method(self, method_name: str, *arguments: Any, indices: Any = None, **named: Any) -> list[Any]:
        raise AttributeError(method_name)

    def close(self) -> None:
        pass


class _Groups(Episodes):
    """Each env's one step is a whole episode. Its reward is its score, less that of `baseline` if given."""

    def __init__(
        self,
        source: Source,
        settings: Settings,
        current: Callable[[], Network],
        baseline: Network | None,
        seed: int,
    ) -> None:
        self._source, self._settings, self._current, self._baseline = source, settings, current, baseline
        self._rng = np.random.default_rng(seed)
        self.episodes = self.steps = self.decisions = 0
        super().__init__(settings)

    def _for_each(self, work: Callable[..., Any], *arguments: Any) -> list[Any]:
        if self._settings.threads == 1:  # a live engine stays on the thread that made it
            return list(map(work, *arguments))
        with ThreadPoolExecutor(self._settings.threads) as threads:
            return list(threads.map(work, *arguments))

    def _count(self, rollouts: Sequence[Rollout]) -> None:
        self.episodes += len(rollouts)
        self.steps += sum(rollout.totals.num_steps for rollout in rollouts)
        self.decisions += sum(rollout.totals.decisions for rollout in rollouts)

    def reset(self) -> Float32s:
        """Each pair sees the features of one random step of its group's episode."""
        network, pairs = self._current(), self._settings.group_size // 2
        rngs = self._rng.spawn(self._settings.groups)
        self._draws: list[Draw] = self._for_each(lambda rng: self._source(network, rng), rngs)
        self._count([draw.first for draw in self._draws])
        self._seen = np.concatenate([self._rng.choice(d.first.features, pairs) for d in self._draws]).repeat(
            2, 0
        )
        return self._seen.copy()

    def step_wait(self) -> tuple[Float32s, Floats, np.ndarray, list[dict[str, Any]]]:
        network, size = self._current(), self._settings.group_size
        noise = self._actions - [forward(network.arrays.layers, features) for features in self._seen]

        baselines = [self._baseline] if self._baseline else []
        episodes = [
            partial(draw.play, controller)
            for draw, offsets in zip(self._draws, noise.reshape(-1, size, NUM_OUTPUTS), strict=True)
            for controller in [*map(network.shifted, offsets), *baselines]
        ]
        self._count(rollouts := self._for_each(operator.call, episodes))
        scores = np.reshape([rollout.score for rollout in rollouts], (len(self._draws), -1))
        self.rewards: Floats = (scores[:, :size] - (scores[:, size:] if baselines else 0)).ravel()
        return self._seen, self.rewards, np.ones(self.num_envs, bool), [{} for _ in self.rewards]


class BaseLearner:
    def __init__(
        self, env: Episodes, start: Network, settings: Settings, seed: int, logger: Logger | None
    ) -> None:
        self.settings, self._updates = settings, 0
        self._ppo = PPO(
            PricePolicy,
            env,
            n_steps=1,
            batch_size=env.num_envs,
            n_epochs=settings.epochs,
            clip_range=settings.clip_range,
            normalize_advantage=settings.groups > 1,  # within one group it would undo small_spread
            vf_coef=0,
            rollout_buffer_class=_GroupBuffer,
            rollout_buffer_kwargs={"settings": settings},
            policy_kwargs={
                "start": start,
                "weight_scale": settings.weight_scale,
                "schedules_prompts": settings.schedules_prompts,
                "optimizer_kwargs": {"weight_decay": settings.weight_decay, "betas": (0.8, 0.99)},
            },
            seed=seed % 2**32,
            device="cpu",
        )
        self._policy = cast(Any, self._ppo.policy)
        for branch in self._policy.layers.values():
            branch.hidden.requires_grad_(settings.trains_hidden_layers)
        self._ppo.set_logger(logger or Logger(None, []))
        self._policy.noise = self._first_noise = torch.tensor(
            [settings.noise_without_targets, settings.noise]
        )

    @property
    def network(self) -> Network:
        network: Network = self._policy.network
        return network

    def _start_update(self, progress: float) -> None:
        """The learning rate and the noise fall as `progress` goes from 0 to 1."""
        settings, progress = self.settings, min(progress, 1)
        self._updates += 1
        rate = settings.learning_rate * min(1, self._updates / settings.warm_up) * (1 - 0.97 * progress)
        self._ppo.lr_schedule = lambda _: rate
        self._policy.noise = self._first_noise * (1 - settings.noise_decay * progress)


class Learner(BaseLearner):
    """With a `baseline`, returns are gains over it, at the cost of one more episode in each group."""

    def __init__(
        self,
        source: Source,
        start: Network,
        settings: Settings,
        seed: int,
        baseline: Network | None = None,
        logger: Logger | None = None,
    ) -> None:
        self.played = _Groups(source, settings, lambda: self.network, baseline, seed)
        super().__init__(self.played, start, settings, seed, logger)

    def update(self, progress: float) -> float:
        """New groups, and PPO's epochs over them. Returns their mean return."""
        self._start_update(progress)
        self._ppo.set_env(self.played)  # so that it resets, and the new network finds the groups' rates
        self._ppo.learn(1, reset_num_timesteps=False, log_interval=10**9)  # the caller dumps the log
        return float(self.played.rewards.mean())
