"""The two stages of `specrl train` in which PPO learns: in the simulator, and on the live engine."""

import time
from dataclasses import asdict, replace
from statistics import geometric_mean

from specrl.agents.curriculum import Curriculum
from specrl.agents.episodes import SimulatedSource, Source, simulated
from specrl.agents.gains import Gain
from specrl.agents.live import TRIAL_SHARE, LiveSource
from specrl.agents.ppo import Learner, Settings
from specrl.agents.run import TrainingRun
from specrl.agents.tensorboard import Board
from specrl.engine.core.plan import Controller
from specrl.engine.policy.network import Network

CHECKPOINTS = (0.0, 0.25, 0.5, 0.75, 1.0)  # shares of offline PPO at which TensorBoard gets held-out scores


def _share_gone(begin: float, end: float) -> float:
    return (time.monotonic() - begin) / max(end - begin, 1e-9)


class Learning:
    def __init__(self, run: TrainingRun, curriculum: Curriculum, board: Board) -> None:
        self._run, self._state, self._recipe = run, run.state, run.recipe
        self._curriculum, self._board = curriculum, board

    def _learner(self, stage: str, source: Source, start: Network, settings: Settings) -> Learner:
        """It goes on from the checkpoint's network, if that is this stage's."""
        state, seed = self._state, self._recipe.seed + self._run.decisions
        first = state.latest_network if state.network_stage == stage else start
        self._run.learner = Learner(source, first, settings, seed, start, self._board.logger)
        state.network_stage = stage
        self._board.write_settings(stage, asdict(settings) | {"seed": self._recipe.seed})
        return self._run.learner

    def offline(self, start: Network, rules: dict[str, Controller], end: float) -> Network:
        recipe, state, curriculum = self._recipe, self._state, self._curriculum
        task = curriculum.task
        source = SimulatedSource(task, recipe.reward, curriculum.capacity)
        settings = Settings(
            curriculum.scaled(1, 1, 4),
            schedules_prompts=task.scenario.schedules_prompts,
            threads=recipe.threads,
        )
        if recipe.reward:  # its episodes go through Python, so there are few
            settings = replace(settings, groups=1, group_size=12, learning_rate=0.04)
        learner, shown = self._learner("twin", source, start, settings), self._scores_of(rules)
        begin, decided_before, done_before = time.monotonic(), state.twin_decisions, state.rehearsed
        while state.rehearsed < 1:
            self._run.status(f"Pre-training in the simulator: {state.twin_decisions:,} decisions")
            self._board.record("twin", {"reward": learner.update(progress := state.rehearsed)})
            state.twin_decisions = decided_before + learner.played.decisions
            if recipe.decisions:
                reached = state.twin_decisions / recipe.decisions
            else:
                reached = done_before + (1 - done_before) * _share_gone(begin, end)
            if any(progress <= point <= reached for point in CHECKPOINTS):
                self._show(learner.network, shown)
            self._board.write_steps("twin", self._run.decisions)
            state.rehearsed = min(1, reached)
            self._run.save_if_due()
        return learner.network

    def _scores_of(self, controllers: dict[str, Controller]) -> dict[str, float]:
        held_out = self._curriculum.held_out
        return {name: geometric_mean(held_out.scores(each)) for name, each in controllers.items()}

    def _show(self, network: Network, rules: dict[str, float]) -> None:
        task, board = self._curriculum.held_out, self._board
        group = f"twin_{'tokens_per_second' if task.objective == 'throughput' else task.objective}"
        board.compare(group, rules | self._scores_of({"policy": network}), self._run.decisions)
        closed = replace(
            task.for_throughput() if task.scenario.is_open else task, effort=min(task.effort, 600)
        )
        sizes = [load.concurrency for load in closed.loads]
        board.record("twin_score_by_batch_size", dict(zip(sizes, closed.scores(network), strict=True)))
        for load in task.loads[:1] if task.scenario.is_open else closed.loads:
            simulated(task, load, watcher=board.notice)(network)

    def live(self, source: LiveSource, start: Network, holder: Controller) -> tuple[Network, Gain]:
        """At least one update, and then the trial against `holder` on the held-out prompts."""
        state, begin, decided_before = self._state, time.monotonic(), self._state.live_decisions
        end, trial_end = begin + (1 - TRIAL_SHARE) * source.seconds, begin + source.seconds
        learner = self._learner("live", source, start, source.settings)
        while not learner.played.episodes or time.monotonic() < end:
            self._run.status(f"Training live: {state.live_decisions:,} decisions")
            self._board.record("live", {"reward": learner.update(_share_gone(begin, end))})
            state.live_decisions = decided_before + learner.played.decisions
            state.live_updates += 1
            self._board.write_steps("live", self._run.decisions)
            self._run.save_if_due()
        self._run.status("Judging the live training, on held-out prompts")
        scenario, prompts = self._curriculum.live(held_out=True)
        held_out = replace(source, scenario=scenario, prompts=prompts, watcher=None)
        gain = held_out.trial(
            learner.network, holder, self._recipe.seed, lambda: time.monotonic() < trial_end
        )
        held_out.close()
        return learner.network, gain
