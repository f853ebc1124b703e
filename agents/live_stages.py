"""The stages of training that run on the real engine: recording, and PPO paid by measured time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from specrl.agents.board import Board
from specrl.agents.learner import Learner
from specrl.agents.loads import is_held_out
from specrl.agents.run import TrainingRun
from specrl.engine.control.policy import Policy
from specrl.engine.control.record import StepRecord
from specrl.engine.interface import LiveEngine
from specrl.engine.recordings import Recording, RecordingSet
from specrl.engine.requests import Request
from specrl.envs.slots import SlotEnv
from specrl.envs.workloads import Targets, Traffic
from specrl.envs.worlds import World

# (learning rate, entropy bonus). After rehearsal, a few hundred noisy steps should adjust, not undo.
FROM_SCRATCH, AFTER_REHEARSAL = (1.5e-3, 0.005), (3e-5, 0.0)


def recording_keeper(run: TrainingRun, empty: RecordingSet) -> Callable[[Mapping[int, Recording]], None]:
    """A function that saves new recordings, keyed by prompt, after those that the run has now."""
    paths = {False: run.folder.recordings, True: run.folder.held_out}
    done_before = set(run.state.recorded)
    earlier = {
        held: RecordingSet.load(path).recordings if done_before and path.exists() else []
        for held, path in paths.items()
    }

    def keep(new: Mapping[int, Recording]) -> None:
        for held, path in paths.items():
            added = [new[i] for i in sorted(new.keys() - done_before) if is_held_out(i) == held]
            if recordings := earlier[held] + added:
                replace(empty, recordings=recordings).save(path)
        run.state.recorded = sorted(done_before | set(new))
        run.save()

    return keep


def record(
    run: TrainingRun, engine: LiveEngine, requests: Sequence[Request], empty: RecordingSet, seconds: float
) -> None:
    keep, done_before = recording_keeper(run, empty), set(run.state.recorded)
    todo = [index for index in range(len(requests)) if index not in done_before]

    def on_progress(found: dict[int, Recording]) -> None:
        run.status(f"Recording generations: {len(done_before) + len(found)}")
        if run.is_save_due:
            keep({todo[index]: recording for index, recording in found.items()})

    if todo:
        run.status("Recording generations")
        found = engine.record([requests[index] for index in todo], seconds, on_progress)
        keep({todo[index]: recording for index, recording in found.items()})


def train_live(
    run: TrainingRun,
    engine: LiveEngine,
    prompts: Sequence[Request],
    blank: Policy,
    targets: Targets,
    board: Board,
    end_share: float,
) -> Policy:
    """At least one update, from the best checkpoint so far."""
    recipe, state = run.recipe, run.state
    engine.reset()
    engine.adopt(blank.priors)
    # Short answers from few prompts, where time is so dear that the load would hardly change otherwise.
    steps = run.until(end_share) / float(blank.priors.costs.target.curve(min(8, recipe.max_batch_size)))
    longest = max(16, int(steps / 20))
    shortened = [
        replace(r, params=replace(r.params, max_tokens=min(r.params.max_tokens, longest)))
        for r in prompts[: max(8, int(steps / 20))]
    ]
    traffic = Traffic(
        shortened,
        1,
        recipe.max_batch_size,
        np.random.default_rng([recipe.seed, state.live_decisions]),
        objective=recipe.objective,
        targets=targets,
        steps_per_level=int(np.clip(steps / 30, 8, 60)),
    )
    decided_before = state.live_decisions

    def on_step(step: StepRecord, reward: float) -> None:
        board.notice(step, reward)
        run.status(f"Training live: {decided_before + env.decisions:,} decisions")
        run.save_if_due()

    world = World(engine, traffic, blank)
    env = SlotEnv([world], blank.actions, blank.feature_names, on_step)
    env.deadline = run.at(end_share)
    learner = Learner(env, int(np.clip(steps / 12, 8, 64)), recipe.seed, board.logger)
    run.restore(learner)
    if not state.live_updates and not recipe.live_only:
        learner.load_layers(Policy.load(run.folder.policy).layers)
    run.learner = learner
    while not env.decisions or env.is_running:
        learner.update(*(FROM_SCRATCH if recipe.live_only else AFTER_REHEARSAL))
        state.live_decisions = decided_before + env.decisions
        state.live_updates += 1
        board.write_steps("live", run.decisions)
    env.close()
    return replace(blank, layers=learner.layers())
