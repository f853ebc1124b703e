"""PPO's episodes on a live engine, sized to the time that there is, and the trial that judges the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from specrl.agents.episodes import Draw, Play, Watcher, play_in_env
from specrl.agents.gains import Gain
from specrl.agents.ppo import Settings
from specrl.engine.core.plan import Controller
from specrl.engine.interface import Engine
from specrl.engine.policy.network import Network
from specrl.engine.policy.prices import Prices
from specrl.engine.requests import Request
from specrl.envs.env import StepEnv
from specrl.envs.episode import EngineEpisode
from specrl.envs.reward import RewardFunction
from specrl.envs.simulator.drift import Drift
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import batch_sizes, resized
from specrl.envs.workload.scenario import Scenario

SETTINGS = Settings(
    groups=1, group_size=8, learning_rate=0.03, warm_up=6, noise_without_targets=0.2, threads=1
)
SMALL_GROUP = 4  # where steps are slow
TRIAL_SHARE, FEWEST_PAIRS = 0.25, 3  # of the time, and of the episodes, for the trial
WANTED_EPISODES = 120  # episodes are shortened until this many fit
FEWEST_EPISODES = SMALL_GROUP + 2 + 2 * FEWEST_PAIRS  # for one update and the trial
FEWEST_TOKENS, MOST_TOKENS = 6, 160  # of an episode, for each place in the batch
FEWEST_ARRIVALS, MOST_ARRIVALS = 30, 200  # fewer than the first say too little of the share met
FAST_STEPS = 6000  # an engine that makes this many in the time is worth more of it than the simulator
USUAL_BATCH = 8


@dataclass(frozen=True)
class LiveSource:
    """`seconds` are for learning and the trial together."""

    engine: Engine
    prompts: Sequence[Request]
    scenario: Scenario
    seconds: float
    reward: RewardFunction | None = None
    watcher: Watcher | None = None

    @cached_property
    def steps(self) -> float:
        """That fit the time, roughly."""
        size = min(USUAL_BATCH, self.engine.max_batch_size)
        return self.seconds / float(self.engine.priors.costs.target.curve(size))

    @cached_property
    def _arrivals(self) -> float:
        """That fit the time."""
        return self.seconds * self.scenario.lowest_rate

    @property
    def can_learn(self) -> bool:
        """Arrivals take their own time, however fast the engine is."""
        return not self.scenario.is_open or self._arrivals >= FEWEST_ARRIVALS * FEWEST_EPISODES

    @property
    def is_fast(self) -> bool:
        return self.can_learn if self.scenario.is_open else self.steps >= FAST_STEPS

    @property
    def settings(self) -> Settings:
        size = SETTINGS.group_size if self.is_fast else SMALL_GROUP
        return replace(SETTINGS, group_size=size, schedules_prompts=self.scenario.schedules_prompts)

    @cached_property
    def env(self) -> StepEnv:
        return StepEnv(EngineEpisode(self.engine, Prices()), self.prompts, self.scenario, reward=self.reward)

    def _load(self, rng: np.random.Generator) -> Load:
        scenario, prompts = self.scenario, self.prompts
        if scenario.is_open:
            least = np.clip(self._arrivals / FEWEST_EPISODES, 2, FEWEST_ARRIVALS)
            count = int(np.clip(self._arrivals / WANTED_EPISODES, least, MOST_ARRIVALS))
            return replace(scenario, num_requests=count).episode(prompts, rng)
        reading = (
            np.mean([len(each.prompt_ids) for each in prompts]) * self.engine.costs.target.per_prompt_token
        )
        sizes = scenario.concurrency or batch_sizes(self.engine.max_batch_size)
        size = int(
            rng.choice([n for n in sizes if n * reading < self.seconds / FEWEST_EPISODES] or [min(sizes)])
        )
        tokens = int(np.clip(self.steps / WANTED_EPISODES, FEWEST_TOKENS, MOST_TOKENS))
        chosen = [prompts[index] for index in rng.integers(len(prompts), size=2 * size).tolist()]
        if scenario.objective != "makespan":  # answers keep their lengths, and the episode is cut off
            return replace(scenario.closed_load(chosen, size, 1, rng), tokens=size * tokens)
        return scenario.closed_load(
            [resized(r, None, min(r.params.max_tokens, tokens)) for r in chosen], size, 1, rng
        )

    def episode(self, rng: np.random.Generator) -> Play:
        """A prompt's text is the same each time. Where its prefill is not scored, it is not done again."""
        load = self._load(rng)
        self.engine.share_prompts(load.fills and not self.reward)
        return partial(play_in_env, self.env, load, Drift(), self.watcher)

    def __call__(self, network: Network, rng: np.random.Generator) -> Draw:
        play = self.episode(rng)
        return Draw(play, play(network))

    def trial(
        self, candidate: Controller, holder: Controller, seed: int, goes_on: Callable[[], bool]
    ) -> Gain:
        """Pairs of episodes while it `goes_on`. Each goes first in turn, so a drift favours neither."""
        rng, pairs = np.random.default_rng(seed), list[list[float]]()
        while len(pairs) < FEWEST_PAIRS or goes_on():
            play, order = self.episode(rng), -1 if len(pairs) % 2 else 1
            pairs.append([play(each).score for each in (candidate, holder)[::order]][::order])
        return Gain.of(*zip(*pairs, strict=True))

    def close(self) -> None:
        self.env.close()
        self.engine.share_prompts(True)
