"""The bundled recordings, and recordings resampled to a chosen acceptance rate."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from specrl.engine.costs.assumptions import assuming
from specrl.engine.errors import InputError
from specrl.engine.recording.recordings import Recording, RecordingSet

BUNDLED = Path(__file__).parent  # holds recordings and held-out ones, as a run folder does
_SIGNALS = ("confidence", "after_miss", "target_confidence")


def bundled_recordings() -> RecordingSet:
    recorded = RecordingSet.load(BUNDLED)
    about = recorded.about
    origin = f"Texts are specrl's bundled recordings, of {about['target']} with {about['draft']}, greedy."
    return replace(recorded, about=assuming(about, "texts", origin))


def check_acceptance(acceptance: float) -> None:
    if not 0 <= acceptance <= 1:
        raise InputError(f"--acceptance is a probability from 0 to 1, such as 0.8, not {acceptance}.")


def acceptance_assumption(acceptance: float) -> str:
    return (
        f"Each of the draft model's tokens is accepted with probability {acceptance:g}, whatever came before."
    )


def _signals_of(recordings: Sequence[Recording], outcome: int) -> dict[str, np.ndarray]:
    """What both models showed at each recorded hit (1) or miss (0). vLLM's recordings have no confidence."""
    places = np.concatenate([(r.hits == outcome) & (r.confidence > 0) for r in recordings])
    if not places.any():
        return _signals_of(bundled_recordings().recordings, outcome)
    return {name: np.concatenate([getattr(r, name) for r in recordings])[places] for name in _SIGNALS}


def at_acceptance(recorded: RecordingSet, acceptance: float | None) -> RecordingSet:
    """The same requests, with the draft model's hits dealt anew so that this share of each text is a hit.

    Real hits come in runs, so keeping their places would give each draft position another rate. A new hit
    borrows the confidences of a recorded hit, and a miss those of a miss: they tell as much as they did, and
    a calibration fitted to the result holds for it.
    """
    if acceptance is None:
        return recorded
    check_acceptance(acceptance)
    if recorded.costs.draft is None:
        raise InputError(
            "--acceptance is a draft model's, and these recordings or this --hardware have lookup alone. "
            "Leave it out, or name a drafter in --hardware and leave out --recordings."
        )
    rng, redrawn = np.random.default_rng(0), []
    donors = [_signals_of(recorded.recordings, outcome) for outcome in (0, 1)]
    ends = np.cumsum([0, *map(len, recorded.recordings)])
    for recording, count in zip(recorded.recordings, np.diff(np.round(acceptance * ends)), strict=True):
        hits = (rng.permutation(len(recording)) < count).astype(np.int8)
        signals = {name: getattr(recording, name).copy() for name in _SIGNALS}
        for outcome, donor in enumerate(donors):
            picks = rng.integers(len(donor["confidence"]), size=np.count_nonzero(hits == outcome))
            for name in _SIGNALS:
                signals[name][hits == outcome] = donor[name][picks]
        redrawn.append(replace(recording, hits=hits, draft_run=None, draft_signals=None, **signals))
    sentence = f"{acceptance_assumption(acceptance)} Lookup's matches stay as recorded."
    about = assuming(recorded.about, "acceptance", sentence) | {"acceptance": acceptance}
    return RecordingSet(redrawn, recorded.costs, about)


def is_redrawn(recorded: RecordingSet) -> bool:
    """Whether the hits were resampled by `at_acceptance`, and so are not the named models' own."""
    return "acceptance" in recorded.about
