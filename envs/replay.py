"""A recording, unrolled into what a draft from each position would look like."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from specrl.engine.control.calibration import Curves
from specrl.engine.costs import Bools, Floats
from specrl.engine.recordings import AFTER_MISS, UNKNOWN, Recording


@dataclass(frozen=True, eq=False)
class Replay:
    """Positions wrap around, so a recording can stand for a longer text."""

    # [positions, 3, depth + 1]. Rows 0 and 1 are the model's and lookup's survival, then how many
    # of their tokens would be accepted. Row 2 is the model's raw confidence.
    drafts: Floats
    lookup_match: list[int]
    target_confidence: list[float]


_unrolled: WeakKeyDictionary[Recording, tuple[Curves, int, Replay]] = WeakKeyDictionary()


def replay_of(recording: Recording, curves: Curves, depth: int) -> Replay:
    cached = _unrolled.get(recording)
    if cached is None or cached[0] is not curves or cached[1] != depth:
        cached = _unrolled[recording] = curves, depth, _unroll(recording, curves, depth)
    return cached[2]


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
    drafts = np.zeros((length, 3, depth + 1))
    drafts[:, 2, :depth] = np.where(steps <= runs, confidence[ahead], astray)
    drafts[:, 0, :depth] = curves.model_chance(drafts[:, 2, :depth]).cumprod(1)
    drafts[:, 1, :depth] = curves.lookup_survival(recording.lookup_match, depth)
    drafts[:, 0, depth], drafts[:, 1, depth] = runs[:, 0], recording.lookup_run
    return Replay(drafts, recording.lookup_match.tolist(), target_confidence.tolist())
