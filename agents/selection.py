"""Model selection. A candidate takes the policy file only if it clearly beats what the file holds."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from specrl.agents.episodes import simulated
from specrl.agents.gains import ROUNDING, Gain
from specrl.agents.run import TrainingRun
from specrl.agents.task import Task
from specrl.engine.core.plan import Controller
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import OFF
from specrl.engine.policy.version1 import DepthNetwork
from specrl.envs.reward import RewardFunction
from specrl.envs.workload.scenario import resampled

EARLIER, GIVEN, AUTO, TUNED = "the earlier policy", "--from", "auto", "tuned constants"
Scorer = Callable[[Controller], float]


def _scorer(task: Task, reward: RewardFunction | None, seed: int) -> Scorer:
    """Of one episode: the mean over the task's loads."""
    rng = np.random.default_rng(seed)
    if trace := task.scenario.trace:  # otherwise a short one would give every episode the same arrivals
        task = replace(task, scenario=replace(task.scenario, trace=resampled(trace, rng)))
    plays = [simulated(task, task.redrawn(index, rng), reward) for index in range(len(task.loads))]
    return lambda controller: float(np.mean([play(controller).score for play in plays]))


class Selection:
    """The first candidate is what would have run with no training.

    With `doubts`, the held-out texts are too few to choose by, and it stays.
    """

    def __init__(self, run: TrainingRun, doubts: Sequence[str] = ()) -> None:
        self._run, self._state, self._doubts = run, run.state, doubts
        self._task: Task | None = None

    def simulate(self, held_out: Task, episodes: int) -> None:
        """Call it before `consider`."""
        self._task, reward = held_out, self._run.recipe.reward
        self._scorers = list(map(partial(_scorer, held_out, reward), range(episodes)))

    @property
    def held(self) -> Policy:
        return Policy.load(self._run.folder.policy)

    def scores_of(self, label: str | None) -> list[float]:
        """In the simulator; empty for a candidate that was judged live."""
        scored = (each["scores"] for each in reversed(self._state.candidates) if each["label"] == label)
        return next(scored, [])

    def consider(self, label: str, policy: Policy) -> None:
        """Scores it in the simulator, which cannot overrule the live engine."""
        controller = policy if isinstance(policy.controller, DepthNetwork) else policy.controller
        with ThreadPoolExecutor(self._run.recipe.threads) as threads:
            scores = list(threads.map(lambda scorer: scorer(controller), self._scorers))
        theirs = self.scores_of(self._state.chosen)
        mean = float(np.mean(scores))
        score = mean if self._run.recipe.reward else math.exp(mean)
        self._state.candidates.append({"label": label, "score": score, "scores": scores})
        if theirs or not self._state.chosen:
            gain = Gain.of(scores, theirs) if theirs else None
            self.offer(label, replace(policy, is_plain=self._where_plain_wins(controller)), gain)
        self._run.save()

    def offer(self, label: str, policy: Policy, gain: Gain | None) -> None:
        """`gain` is over what the file holds, and None for the first candidate."""
        if gain is None or (gain.is_clear and not self._doubts):
            policy.with_doubts(self._doubts).save(self._run.folder.policy)
            self._state.chosen = label

    def _where_plain_wins(self, controller: Controller) -> dict[int, bool]:
        """By batch size; empty if it wins at none, or if the load's batch size varies."""
        task = self._task
        if not task or self._doubts or self._run.recipe.reward or task.scenario.schedules_prompts:
            return {}
        loses = np.less(task.scores(controller), np.multiply(task.scores(OFF), 1 - ROUNDING)).tolist()
        return {load.concurrency: lost for load, lost in zip(task.loads, loses, strict=True) if any(loses)}
