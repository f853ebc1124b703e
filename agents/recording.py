"""The stage of training that generates texts and records which draft tokens would be accepted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from specrl.agents.run import TrainingRun
from specrl.engine.interface import LiveEngine
from specrl.engine.recording.recordings import Recording, RecordingSet
from specrl.engine.requests import Request
from specrl.envs.workload.requests import is_held_out


def recording_keeper(run: TrainingRun, empty: RecordingSet) -> Callable[[Mapping[int, Recording]], None]:
    """A function that saves new recordings, keyed by prompt, after those that the run has now."""
    paths = {False: run.folder.recordings, True: run.folder.held_out}
    done_before = set(run.state.recorded)
    earlier = {
        held_out: RecordingSet.load(path).recordings if done_before and path.exists() else []
        for held_out, path in paths.items()
    }

    def keep(new: Mapping[int, Recording]) -> None:
        for held_out, path in paths.items():
            added = [new[i] for i in sorted(new.keys() - done_before) if is_held_out(i) == held_out]
            if recordings := earlier[held_out] + added:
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
