"""A training run in progress: what was asked for, its clock, and its saved state."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from specrl.agents.checkpoint import Checkpoint, RunFolder
from specrl.agents.ppo import Learner
from specrl.engine.policy.file import Policy
from specrl.envs.reward import UserReward
from specrl.envs.workload.scenario import Scenario

SAVE_EVERY = 15.0  # seconds
RECORDED_BY = 0.45  # of the budget


@dataclass(frozen=True)
class Recipe:
    """A training run's settings."""

    minutes: float = 5.0
    first_minutes: float | None = None  # if the budget has changed since the run began
    seed: int = 0
    live_only: bool = False
    decisions: int | None = None  # pre-train for this many, however long it takes
    max_depth: int = 8
    scenario: Scenario = field(default_factory=Scenario)  # the objective, targets, batch limit and any trace
    cache_tokens: int | None = None  # these two are for the simulator
    ragged_charge: float | None = None
    start: Policy | None = None  # a candidate; PPO may start from it, if it is a network of prices
    reward: UserReward | None = None  # in the objective's place

    @property
    def threads(self) -> int:
        """A user's function may keep state, so it sees one episode at a time."""
        return 1 if self.reward else os.cpu_count() or 1


class TrainingRun:
    """Keeps the time budget and saves checkpoints. Times are on time.monotonic."""

    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        state: Checkpoint,
        on_status: Callable[[str], None],
    ) -> None:
        self.recipe, self.folder, self.state = recipe, folder, state
        self.status = on_status
        self.learner: Learner | None = None  # saved with the state
        self._resumed = time.monotonic()
        self._origin = self._resumed - state.spent_seconds
        self._is_extended = recipe.first_minutes is not None and (recipe.live_only or bool(state.candidates))
        self._saved_at = 0.0

    def at(self, share: float) -> float:
        """The time when this share of the budget is spent.

        Once the budget has changed, what is left of it goes to the stages that learn and check.
        """
        end = self._origin + 60 * self.recipe.minutes
        if not self._is_extended:
            return self._origin + share * (end - self._origin)
        done = 0.0 if self.recipe.live_only else RECORDED_BY
        return self._resumed + (share - done) / (1 - done) * (end - self._resumed)

    def until(self, share: float) -> float:
        return max(0.0, self.at(share) - time.monotonic())

    @property
    def decisions(self) -> int:
        return self.state.twin_decisions + self.state.live_decisions

    @property
    def is_save_due(self) -> bool:
        return time.monotonic() - self._saved_at > SAVE_EVERY

    def save(self) -> None:
        self._saved_at = time.monotonic()
        self.state.spent_seconds = self._saved_at - self._origin
        if self.learner:
            self.state.keep(self.learner.network)
        self.folder.save_checkpoint(self.state)

    def save_if_due(self) -> None:
        if self.is_save_due:
            self.save()

    def stage(self, name: str, work: Callable[[], None]) -> None:
        if name not in self.state.finished_stages:
            work()
            self.state.finished_stages.append(name)
            self.save()
