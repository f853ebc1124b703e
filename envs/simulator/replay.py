"""A recording, unrolled into what a draft from each position would look like."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from specrl.engine.core.calibration import Curves
from specrl.engine.core.ngram import match_signals
from specrl.engine.core.sequences import LOOKUP, MAIN, NUM_DRAFTERS, with_row
from specrl.engine.costs.model import Bools, Floats, Ints
from specrl.engine.recording.recordings import AFTER_MISS, UNKNOWN, Recording


class Replay(NamedTuple):
    """An entry for each position. Positions wrap around, so a recording can stand for a longer text."""

    signals: Floats  # [positions, drafters, depth]
    runs: Ints  # [positions, drafters]: how many of those tokens would be accepted
    matches: Ints  # [positions, drafters]
    target_confidence: Floats

    def at(self, positions: Ints) -> "Replay":
        return Replay._make(column.take(positions, 0) for column in self)


_unrolled: WeakKeyDictionary[Recording, tuple[Curves, int, Replay]] = WeakKeyDictionary()


def replay_of(recording: Recording, curves: Curves, depth: int) -> Replay:
    cached = _unrolled.get(recording)
    if cached is None or cached[0] is not curves or cached[1] != depth:
        cached = _unrolled[recording] = curves, depth, _unroll(recording, curves, depth)
    return cached[2]


class ReplayTable:
    """Replays end to end, so that one gather serves a whole batch."""

    def __init__(self, depth: int) -> None:
        self.depth, self._length = depth, 0
        self.starts: dict[Recording, int] = {}
        none = np.zeros((0, NUM_DRAFTERS), np.int64)
        self.replays = Replay(np.zeros((0, NUM_DRAFTERS, depth)), none, none, np.zeros(0))

    def start_of(self, recording: Recording, curves: Curves) -> int:
        if recording not in self.starts:
            start = self.starts[recording] = self._length
            self._length += len(recording)
            self.replays = Replay(*(with_row(column, self._length) for column in self.replays))
            for column, own in zip(self.replays, replay_of(recording, curves, self.depth), strict=True):
                column[start : self._length] = own
        return self.starts[recording]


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


def _unroll(recording: Recording, curves: Curves, depth: int) -> Replay:
    hits, confidence, after_miss, target_confidence = _fill_unknown(recording, curves)
    length, steps = len(recording), np.arange(depth)
    starts = np.arange(length)[:, None]
    ahead = (starts + steps) % length
    runs = hits[ahead].cumprod(1).sum(1, keepdims=True)
    astray = after_miss[(starts + runs) % length, (steps - runs - 1) % AFTER_MISS]
    signals = np.zeros((length, NUM_DRAFTERS, depth))
    accepted, matches = np.zeros((2, length, NUM_DRAFTERS), np.int64)
    signals[:, MAIN], accepted[:, MAIN] = np.where(steps <= runs, confidence[ahead], astray), runs[:, 0]
    if recording.draft_run is not None and recording.draft_signals is not None:
        signals[:, MAIN], accepted[:, MAIN] = recording.draft_signals[:, :depth], recording.draft_run
    signals[:, LOOKUP] = match_signals(recording.lookup_match, depth)
    accepted[:, LOOKUP], matches[:, LOOKUP] = recording.lookup_run, recording.lookup_match
    return Replay(signals, accepted, matches, target_confidence)
