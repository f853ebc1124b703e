"""stable-baselines3's PPO on specrl's envs, with loading and saving of its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from specrl.agents.network import TwoHeadPolicy
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.features import BATCH_FEATURES, SEQUENCE_FEATURES
from specrl.engine.policy.network import Network, widened
from specrl.engine.requests import Request
from specrl.engine.storage import Arrays
from specrl.envs.env import StepEnv
from specrl.envs.episode import Episode
from specrl.envs.workload.requests import batch_sizes
from specrl.envs.workload.scenario import Scenario
from specrl.envs.wrappers import DifferentialReward, HeldAction, SequenceCredit

REWARD_SCALE = 0.3  # it keeps the critic's targets near 1
OBJECTIVE_SECONDS = {"throughput": "step_seconds", "makespan": "busy_seconds"}
ACTOR, CRITIC_INPUT = "mlp_extractor.actor.", "mlp_extractor.critic.0.weight"
Watcher = Callable[[float, dict[str, Any]], None]


@dataclass(frozen=True)
class Settings:
    hold: int = 16  # action repeat: engine steps for each action
    rollout_steps: int = 24  # actions, for each env
    minibatches: int = 4
    learning_rate: float = 1e-3
    discount: float = 0.95  # for each action
    gae_lambda: float = 0.8
    rule_share: float | None = 0.75  # None for no warm start


SIMULATED_ENVS = 64
# Throughput is rewarded in the same step; a missed target shows hundreds of steps after its cause.
IN_SIMULATION = {
    "throughput": Settings(hold=4, rollout_steps=32, discount=0.9, gae_lambda=0.5),
    "makespan": Settings(hold=4, rollout_steps=32),
    "goodput": Settings(),
}
FINE_TUNING_RATE = 1e-4  # live, after pre-training: a few noisy updates must not undo it
FEWEST_UPDATES = 8


def live_setup(
    episode: Episode, prompts: Sequence[Request], scenario: Scenario, seconds: float, from_scratch: bool
) -> tuple[StepEnv, Settings]:
    """A live env and PPO settings sized to `seconds`. A GPU makes about 100 times a CPU's steps."""
    target = episode.priors.costs.target
    steps = seconds / float(target.curve(min(8, episode.slots)))
    if not scenario.is_open:
        prefill = float(np.mean([len(prompt.prompt_ids) for prompt in prompts])) * target.per_prompt_token
        sizes = [size for size in batch_sizes(episode.slots) if size * prefill < seconds / FEWEST_UPDATES]
        scenario = replace(scenario, concurrency=sizes or [1])
    settings, per_update = IN_SIMULATION[scenario.objective], steps / FEWEST_UPDATES
    hold = int(np.clip(per_update / 16, 1, settings.hold))
    settings = replace(
        settings,
        hold=hold,
        rollout_steps=int(np.clip(per_update / hold, 4, 256)),
        minibatches=1,
        learning_rate=settings.learning_rate if from_scratch else FINE_TUNING_RATE,
    )
    return StepEnv(
        episode, prompts, scenario, max_steps=None if scenario.is_open else int(max(per_update, 8))
    ), settings


@contextmanager
def one_thread() -> Iterator[None]:
    """Limits torch to one thread: the network is too small to gain from more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Monitored(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], watcher: Watcher | None) -> None:
        super().__init__(env)
        self._watcher, self.decisions = watcher, 0

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.decisions += info["batch_size"]
        if self._watcher:
            self._watcher(float(reward), info)
        return observation, reward, terminated, truncated, info


class _WithoutInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Scales the reward and drops `info`, whose deep copy in a vector env is slower than a step."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, REWARD_SCALE * float(reward), terminated, truncated, {}


def _wrapped(env: _Monitored, objective: str, hold: int) -> gymnasium.Env[Any, Any]:
    seconds = OBJECTIVE_SECONDS.get(objective)
    return _WithoutInfo(HeldAction(DifferentialReward(env, seconds) if seconds else env, hold))


class Learner:
    """PPO over a vector of envs. `watcher` gets each reward and `info` of the first env."""

    def __init__(
        self,
        envs: Sequence[StepEnv],
        settings: Settings,
        seed: int,
        logger: Logger | None = None,
        watcher: Watcher = lambda reward, info: None,
    ) -> None:
        self.settings, self._actions = settings, envs[0].episode.actions
        objective = envs[0].scenario.objective
        self._envs = [_Monitored(SequenceCredit(env), watcher if env is envs[0] else None) for env in envs]
        self.ppo = PPO(
            TwoHeadPolicy,
            DummyVecEnv([partial(_wrapped, env, objective, settings.hold) for env in self._envs]),
            n_steps=settings.rollout_steps,
            batch_size=settings.rollout_steps * len(envs) // settings.minibatches,
            n_epochs=4,
            gamma=settings.discount,
            gae_lambda=settings.gae_lambda,
            policy_kwargs={"actions": self._actions, "rule_share": settings.rule_share},
            seed=seed % 2**32,
            device="cpu",
        )
        self.ppo.set_logger(logger or Logger(None, []))

    @property
    def network(self) -> Network:
        return network_in(self.state(), self._actions)

    @property
    def steps(self) -> int:
        return self.ppo.num_timesteps * self.settings.hold

    @property
    def decisions(self) -> int:
        """One for each sequence in each step."""
        return sum(env.decisions for env in self._envs)

    def update(self, progress: float) -> None:
        """One rollout, and PPO's epochs over it. The learning rate falls as `progress` goes from 0 to 1."""
        self.ppo.lr_schedule = lambda _: self.settings.learning_rate * (1 - 0.9 * min(progress, 1))
        self.ppo.learn(1, reset_num_timesteps=False, log_interval=10**9)  # the caller dumps the log

    def state(self) -> Arrays:
        """The weights of the actor and the critic."""
        return {name: value.numpy().copy() for name, value in self.ppo.policy.state_dict().items()}

    def load_state(self, state: Arrays) -> None:
        """Features that were added since it was saved get weights of 0."""
        network = network_in(state, self._actions)
        reads, known = network.batch_features + network.sequence_features, BATCH_FEATURES + SEQUENCE_FEATURES
        state = state | {ACTOR + name: value for name, value in network.wide_weights.items()}
        state[CRITIC_INPUT] = widened(state[CRITIC_INPUT], reads, known)
        self.ppo.policy.load_state_dict({name: torch.tensor(value) for name, value in state.items()})

    def load_actor(self, network: Network) -> None:
        self.load_state(self.state() | {ACTOR + name: value for name, value in network.wide_weights.items()})


def network_in(state: Arrays, actions: Actions) -> Network:
    """The actor. New features go after the old ones, so its widths say which it reads."""
    weights = {name.removeprefix(ACTOR): value for name, value in state.items() if name.startswith(ACTOR)}
    batch, sequence = (weights[f"{layer}.weight"].shape[1] for layer in ("trunk_in", "from_sequence"))
    return Network(weights, actions, BATCH_FEATURES[:batch], SEQUENCE_FEATURES[:sequence])
