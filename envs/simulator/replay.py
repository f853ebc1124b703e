"""A recording, unrolled into what a draft from each of its positions would look like."""

from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np

from specrl.engine.core.arrays import Array, Bools, Float32s, Floats, Int32s, Single, with_row, zeros
from specrl.engine.core.calibration import Curves
from specrl.engine.core.ngram import FORCED
from specrl.engine.core.sequences import LOOKUP, MAIN, NUM_DRAFTERS
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.recording.recordings import AFTER_MISS, UNKNOWN, Recording


class Position:
    """Positions wrap around, so a recording can stand for a longer text."""

    runs: Annotated[Int32s, NUM_DRAFTERS]  # how many of each drafter's tokens would be accepted
    forced: int
    lookup_match: int
    target_confidence: Single
    confidences: Annotated[Float32s, DEPTH_LIMIT]  # the main drafter's


_unrolled: WeakKeyDictionary[Recording, tuple[Curves, Array[Position]]] = WeakKeyDictionary()


class ReplayTable:
    """The positions of many recordings, end to end."""

    def __init__(self) -> None:
        self.positions, self._length = zeros(Position, 0), 0
        self._starts: dict[Recording, int] = {}

    def start_of(self, recording: Recording, curves: Curves) -> int:
        if recording not in self._starts:
            if (cached := _unrolled.get(recording)) is None or cached[0] is not curves:
                cached = _unrolled[recording] = curves, _unroll(recording, curves)
            start = self._starts[recording] = self._length
            self._length += len(recording)
            self.positions = with_row(self.positions, self._length)
            self.positions[start : self._length] = cached[1]
        return self._starts[recording]


def _fill_unknown(recording: Recording, curves: Curves) -> tuple[Bools, Floats, Floats, Floats]:
    """Draw what was never drafted from the same text's known positions, or else from the calibration."""
    length = len(recording)
    rng = np.random.default_rng([length, recording.prompt_tokens])
    known = recording.hits != UNKNOWN
    if known.sum() >= 4:
        stand_ins = rng.choice(known.nonzero()[0], length)
        other_hits, other_confidence = recording.hits[stand_ins] == 1, recording.confidence[stand_ins]
    else:
        other_confidence = rng.random(length)
        other_hits = rng.random(length) < curves.model_chance(other_confidence)
    confidence = np.where(known, recording.confidence, other_confidence)
    # Left at 0, these would tell the trim where the misses are.
    after_miss = np.where(
        recording.after_miss > 0, recording.after_miss, rng.choice(confidence, (length, AFTER_MISS))
    )
    target = np.where(recording.target_confidence > 0, recording.target_confidence, confidence)
    return np.where(known, recording.hits == 1, other_hits), confidence, after_miss, target


def _unroll(recording: Recording, curves: Curves) -> Array[Position]:
    hits, confidence, after_miss, target_confidence = _fill_unknown(recording, curves)
    length, steps = len(recording), np.arange(DEPTH_LIMIT)
    starts = np.arange(length)[:, None]
    ahead = (starts + steps) % length
    is_forced = np.zeros(length, bool) if recording.forced is None else recording.forced
    hits, confidence = hits | is_forced, np.where(is_forced, FORCED, confidence)
    runs = hits[ahead].cumprod(1).sum(1, keepdims=True)
    astray = after_miss[(starts + runs) % length, (steps - runs - 1) % AFTER_MISS]
    positions = zeros(Position, length)
    positions["confidences"], positions["runs"][:, MAIN] = (
        np.where(steps <= runs, confidence[ahead], astray),
        runs[:, 0],
    )
    if recording.draft_run is not None and recording.draft_signals is not None:
        positions["confidences"], positions["runs"][:, MAIN] = recording.draft_signals, recording.draft_run
    positions["forced"] = forced = is_forced[ahead].cumprod(1).sum(1)
    after = (starts[:, 0] + forced) % length
    positions["runs"][:, LOOKUP] = forced + recording.lookup_run[after]
    positions["lookup_match"] = recording.lookup_match[after]
    positions["target_confidence"] = target_confidence
    # Compiled code would go backwards on a negative run, from recordings that were made in Python.
    positions["runs"] = positions["runs"].clip(0)
    return positions
