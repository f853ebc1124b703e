"""Each running sequence as one of stable-baselines3's parallel envs.

A stock MlpPolicy then is the network that all sequences share, and every sequence gets its own
credit and its own probability ratio, whatever the batch size.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from specrl.engine.control.actions import Actions
from specrl.engine.control.features import FEATURE_BOUND, FEATURES
from specrl.engine.control.record import StepRecord
from specrl.envs.rewards import step_reward
from specrl.envs.worlds import World


class SlotEnv(VecEnv):
    """The worlds' sequences, one after another. Slots past them are empty: all zeros, and no reward.

    A sequence's credit already holds its long-run effect, so every step ends an episode.
    """

    def __init__(
        self,
        worlds: Sequence[World],
        actions: Actions,
        feature_names: Sequence[str],
        on_step: Callable[[StepRecord, float], None] = lambda record, reward: None,
    ) -> None:
        self.worlds = worlds
        self.on_step = on_step
        self.decisions = 0
        # Past it, the rest of a rollout is empty, so that it can still be learned from.
        self.deadline = math.inf
        self._columns = [FEATURES.index(name) for name in feature_names]
        observation_space = spaces.Box(-FEATURE_BOUND, FEATURE_BOUND, (len(feature_names),))
        super().__init__(
            sum(world.capacity for world in worlds), observation_space, spaces.MultiDiscrete(actions.sizes)
        )

    @property
    def is_running(self) -> bool:
        """False once a step has ended past the deadline."""
        return len(self._ends) > 0

    def reset(self) -> NDArray[np.float32]:
        rows = [world.observe() for world in self.worlds]
        self._ends = np.cumsum([len(part) for part in rows])
        observations = np.zeros((self.num_envs, len(self._columns)), np.float32)
        observations[: self._ends[-1]] = np.concatenate(rows)[:, self._columns]
        return observations

    def step_async(self, actions: NDArray[Any]) -> None:
        self._choices = actions

    def step_wait(self) -> VecEnvStepReturn:
        rewards = np.zeros(self.num_envs, np.float32)
        for world, start, end in zip(self.worlds, [0, *self._ends], self._ends, strict=False):
            record, rewards[start:end] = world.step(self._choices[start:end])
            self.decisions += int(end - start)
            self.on_step(record, step_reward(record, world.prices))
        if time.monotonic() < self.deadline:
            observations = self.reset()
        else:
            self._ends = self._ends[:0]
            observations = np.zeros((self.num_envs, len(self._columns)), np.float32)
        return observations, rewards, np.ones(self.num_envs, bool), [{}] * self.num_envs

    def close(self) -> None:
        for world in self.worlds:
            world.engine.reset()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [
            None if attr_name == "render_mode" else getattr(self, attr_name)
            for _ in self._get_indices(indices)
        ]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        raise NotImplementedError("Slots are not Gymnasium envs; use specrl/Live-v0 or specrl/Twin-v0.")

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
