"""The Gymnasium environment, around a live engine or the simulator. docs/training.md describes it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from specrl.engine.core.plan import Plan, is_sound
from specrl.engine.errors import InputError
from specrl.engine.policy.features import FEATURE_BOUND, Arrays
from specrl.engine.policy.prices import Prices
from specrl.engine.requests import Request
from specrl.envs.episode import Episode
from specrl.envs.reward import Reward, RewardFunction
from specrl.envs.simulator.drift import Drift
from specrl.envs.workload.randomisation import randomised_episode
from specrl.envs.workload.scenario import Scenario


class StepEnv(gymnasium.Env[Arrays, Any]):
    """One env step is one engine step that has a sequence to decode. An episode is one load.

    A load of fixed concurrency is cut off, so it ends `truncated`; arrivals and batch jobs end `terminated`.
    """

    def __init__(
        self,
        episode: Episode,
        requests: Sequence[Request],
        scenario: Scenario,
        *,
        max_steps: int | None = None,
        randomise: bool = False,
        reward: RewardFunction | None = None,
    ) -> None:
        if scenario.objective == "goodput" and not scenario.has_targets(requests):
            raise InputError("The goodput objective needs latency targets. Give slo_tpot or slo_ttft.")
        self.episode, self.requests, self.scenario = episode, requests, scenario
        self._max_steps, self._randomise, self.reward_function = max_steps, randomise, reward
        actions, slots = episode.actions, episode.slots
        self.action_space: spaces.Space[Any] = (
            spaces.Box(-1, 1, (actions.size(slots),))
            if isinstance(actions, Prices)
            else spaces.MultiDiscrete(actions.sizes(slots))
        )
        shapes = {name: array.shape for name, array in actions.blank(slots).items()}
        self.observation_space: spaces.Space[Any] = spaces.Dict(
            batch=spaces.Box(-FEATURE_BOUND, FEATURE_BOUND, shapes["batch"]),
            mask=spaces.Box(0, 1, shapes["mask"]),
            sequences=spaces.Box(-FEATURE_BOUND, FEATURE_BOUND, shapes["sequences"]),
        )
        self._is_running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        """`options` may give the episode's `load`, and in the simulator its `drift`."""
        super().reset(seed=seed)
        rng, drift = self.np_random, (options or {}).get("drift", Drift())
        if options and "load" in options:
            load = options["load"]
        elif self._randomise and (machine := self.episode.machine):
            load, drift = randomised_episode(self.scenario, self.requests, rng, machine.capacity())
        else:
            load = self.scenario.episode(self.requests, rng)
        observation = self.episode.start(load, drift, int(rng.integers(2**63)))
        self._reward = self.reward_function or Reward(
            self.scenario.objective, self.episode.priors.costs, load
        )
        self._is_cut_off, self._is_running, self._steps = load.has_fixed_concurrency, True, 0
        return observation, {}

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        """A Plan, which is what `specrl.baseline` gives, is carried out exactly."""
        episode = self.episode
        if not self._is_running:
            raise gymnasium.error.ResetNeeded("Call reset() before the first step, and after the last.")
        if not isinstance(action, Plan):
            action = episode.actions.checked(action, episode.slots)
        elif not is_sound(action := replace(action), len(episode.observe())):  # a copy, packed as it is now
            raise InputError("This plan does not fit the running sequences. Ask the baseline at every step.")
        observation, info = episode.step(action)
        self._steps, self._is_running = self._steps + 1, not episode.is_done
        terminated = not (self._is_running or self._is_cut_off)
        truncated = not terminated and (not self._is_running or self._steps >= (self._max_steps or np.inf))
        info["is_last"] = terminated or truncated
        return observation, self._reward(info), terminated, truncated, info

    def close(self) -> None:
        self.episode.close()
        self._is_running = False
