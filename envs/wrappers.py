"""Between the env and PPO: credit for single sequences, a reward for discounting, and held actions."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from specrl.engine.core.arrays import Float32s, Ints
from specrl.engine.policy.actions import BATCH_PARTS
from specrl.engine.policy.features import BATCH_FEATURES, FEATURE_BOUND, SEQUENCE_FEATURES, Arrays
from specrl.envs.env import StepEnv

AVERAGE_WEIGHT = 0.02  # of the latest step


class SequenceCredit(gymnasium.Wrapper[Any, Ints, Any, Ints]):
    """The agent decides for the batch and for one sequence, drawn anew at each step. The rule has the rest.

    What follows is then that sequence's doing, and not that of a hundred random depths. The others' luck is
    taken out of `info["tokens"]`, as in a difference reward. The spaces do not grow with the batch.
    """

    def __init__(self, env: StepEnv) -> None:
        super().__init__(env)
        self._slots = env.episode.slots
        self._all_to_the_rule = env.episode.actions.sizes(self._slots) - 1
        self.action_space = spaces.MultiDiscrete(env.episode.actions.sizes(1))
        width = len(BATCH_FEATURES) + len(SEQUENCE_FEATURES)
        self.observation_space = spaces.Box(-FEATURE_BOUND, FEATURE_BOUND, (width,))

    def _narrowed(self, arrays: Arrays) -> Float32s:
        self._slot = int(self.np_random.random() * np.count_nonzero(arrays["mask"]))
        return np.concatenate([arrays["batch"], arrays["sequences"].reshape(self._slots, -1)[self._slot]])

    def reset(self, **options: Any) -> tuple[Float32s, dict[str, Any]]:
        arrays, info = self.env.reset(**options)
        return self._narrowed(arrays), info

    def step(self, action: Ints) -> tuple[Float32s, SupportsFloat, bool, bool, dict[str, Any]]:
        whole, parts = self._all_to_the_rule.copy(), len(BATCH_PARTS)
        whole[:parts], whole[parts + self._slot :: self._slots] = action[:parts], action[parts:]
        arrays, reward, terminated, truncated, info = self.env.step(whole)
        info["tokens"] -= float(info["luck"].sum() - info["luck"][self._slot])
        return self._narrowed(arrays), reward, terminated, truncated, info


class DifferentialReward(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A step's tokens over their recent average, less its seconds over theirs.

    A discount counts steps, not seconds, so under the env's reward long steps would look too good.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], seconds: str) -> None:
        """`seconds` names the key of `info` that holds the time to charge."""
        super().__init__(env)
        self._key = seconds

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._steps, self._tokens, self._seconds = 0, 0.0, 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        tokens, seconds, self._steps = info["tokens"], info[self._key], self._steps + 1
        weight = max(AVERAGE_WEIGHT, 1 / self._steps)
        self._tokens += weight * (tokens - self._tokens)
        self._seconds += weight * (seconds - self._seconds)
        reward = tokens / max(self._tokens, 1.0) - seconds / max(self._seconds, 1e-9)
        return observation, reward, terminated, truncated, info


class HeldAction(gymnasium.Wrapper[Any, Ints, Any, Ints]):
    """Around SequenceCredit: the batch's part of an action holds for several steps, whose rewards are summed.

    One step's budget hardly moves a request's fate, and the network then runs less often.
    """

    def __init__(self, env: gymnasium.Env[Any, Ints], steps: int) -> None:
        super().__init__(env)
        self._steps = steps
        self._to_the_rule = env.action_space.nvec[len(BATCH_PARTS) :] - 1  # type: ignore[attr-defined]

    def step(self, action: Ints) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total, later = 0.0, np.concatenate([action[: len(BATCH_PARTS)], self._to_the_rule])
        for index in range(self._steps):
            observation, reward, terminated, truncated, info = self.env.step(later if index else action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
