"""The calibration in use: it starts from the recorded one, and goes on fitting itself to verified tokens.

A drafter gives each token a *signal*: the main drafter its confidence, lookup the length of its match.
The curves of every drafter and temperature lie end to end on one axis, so one interpolation serves a batch.
"""

from typing import NamedTuple

import numpy as np

from specrl.engine.core.calibration import KNOTS, Calibration
from specrl.engine.core.ngram import MAX_MATCH
from specrl.engine.costs.model import Floats, Ints

NUM_BANDS = 21  # temperatures to the nearest tenth; the last band takes all from 2 up
PRIOR_TRIALS = 50.0  # the recorded curve's weight at each knot, so that a run of luck barely moves it
REMEMBERED_TRIALS = 1000.0  # at each knot
FOLD_STEPS = 16  # steps are counted in together, which costs about as much as one
FADE = 0.99  # for each fold: a knot that is no longer tried returns to its prior, and so is tried again

_DRAFTER_STARTS = np.array([0.0, 2.0])
_BAND_AXIS = np.concatenate([KNOTS, _DRAFTER_STARTS[1] + np.arange(MAX_MATCH + 1)])
_BAND_WIDTH = _BAND_AXIS[-1] + 1
_AXIS = (np.arange(NUM_BANDS)[:, None] * _BAND_WIDTH + _BAND_AXIS).ravel()
_EDGES = (_AXIS[1:] + _AXIS[:-1]) / 2


def band_of(temperature: float) -> int:
    return min(round(10 * temperature), NUM_BANDS - 1)


def _on_axis(bands: Ints, drafters: Ints | int, signals: Floats | Ints) -> Floats:
    placed: Floats = signals + (bands * _BAND_WIDTH + _DRAFTER_STARTS[drafters])[..., None]
    return placed


class AcceptanceModel(NamedTuple):
    """That the target accepts a token, given all before it."""

    at_knots: Floats

    @classmethod
    def of(cls, calibration: Calibration) -> "AcceptanceModel":
        curves = (calibration.at(band / 10) for band in range(NUM_BANDS))
        return cls(np.array([band.model + band.lookup for band in curves]).ravel())

    def survival(self, bands: Ints, drafters: Ints | int, signals: Floats | Ints) -> Floats:
        """For `signals` [..., N, depth]: that a draft is accepted up to and including each token."""
        survival: Floats = np.interp(_on_axis(bands, drafters, signals), _AXIS, self.at_knots).cumprod(-1)
        return survival

    def by_confidence(self, bands: Ints) -> Floats:
        """[N, len(KNOTS)]: the main drafter's curves."""
        return self.at_knots.reshape(NUM_BANDS, -1)[bands, : len(KNOTS)]


class ChanceFit:
    """Hit rates at each knot, drawn towards the recorded curves. `chances` is replaced, never changed."""

    def __init__(self, prior: AcceptanceModel) -> None:
        self.chances = self._prior = prior
        self.chances.at_knots.flags.writeable = False
        self._hits, self._trials = np.zeros((2, len(_AXIS)))
        self._steps: list[tuple[Ints, Ints, Floats, Ints, Ints]] = []

    def notice(self, bands: Ints, drafters: Ints, signals: Floats, tried: Ints, accepted: Ints) -> None:
        self._steps.append((bands, drafters, signals, tried, accepted))
        if len(self._steps) == FOLD_STEPS:
            self._fold(*map(np.concatenate, zip(*self._steps, strict=True)))
            self._steps.clear()

    def _fold(self, bands: Ints, drafters: Ints, signals: Floats, tried: Ints, accepted: Ints) -> None:
        positions = np.arange(signals.shape[1])
        counts = (positions < tried[:, None]) & np.isfinite(signals)
        knots = _EDGES.searchsorted(_on_axis(bands, drafters, signals)[counts])
        kept = np.minimum(FADE, REMEMBERED_TRIALS / (self._trials + 1))
        hits = (positions < accepted[:, None])[counts]
        self._hits = kept * self._hits + np.bincount(knots, hits, len(_AXIS))
        self._trials = kept * self._trials + np.bincount(knots, minlength=len(_AXIS))
        self.chances = AcceptanceModel(
            (self._hits + PRIOR_TRIALS * self._prior.at_knots) / (self._trials + PRIOR_TRIALS)
        )
        self.chances.at_knots.flags.writeable = False
