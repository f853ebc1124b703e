"""The acceptance model: the probability that the target accepts a draft token, given all before it.

A drafter gives each token a *signal*: the main drafter its confidence, lookup the length of its match.
The model starts from the recorded calibration, and goes on fitting itself to verified tokens.
"""

from typing import Annotated

import numpy as np

from specrl.engine.core.arrays import Array, Floats, Ints, zeros
from specrl.engine.core.calibration import KNOTS, Calibration
from specrl.engine.core.compiler import allocating, subroutine
from specrl.engine.core.ngram import FORCED, MAX_MATCH
from specrl.engine.core.sequences import LOOKUP, NUM_BANDS

PRIOR_TRIALS = 50.0  # the recorded curve's weight at each knot, so that a run of luck barely moves it
REMEMBERED_TRIALS = 1000.0  # at each knot
UPDATE_STEPS = 16  # with drafts, between updates
FADE = 0.99  # at each update: a knot that is no longer tried returns to its prior, and so is tried again
FIRST_MATCH = len(KNOTS)  # the main drafter's knots come first, then one for each length of a match
NUM_KNOTS = FIRST_MATCH + MAX_MATCH + 1
_MIDPOINTS = (KNOTS[1:] + KNOTS[:-1]) / 2
_INVERSE_GAPS = 1 / np.diff(KNOTS)


class AcceptanceModel:
    """For one band of temperatures."""

    fitted: Annotated[Floats, NUM_KNOTS]
    recorded: Annotated[Floats, NUM_KNOTS]
    hits: Annotated[Floats, NUM_KNOTS]
    trials: Annotated[Floats, NUM_KNOTS]
    new_hits: Annotated[Floats, NUM_KNOTS]  # since the last update
    new_trials: Annotated[Floats, NUM_KNOTS]
    was_tried: bool


def acceptance_models(calibration: Calibration) -> Array[AcceptanceModel]:
    """Indexed by band."""
    models, curves = (
        zeros(AcceptanceModel, NUM_BANDS),
        [calibration.at(band / 10) for band in range(NUM_BANDS)],
    )
    models["fitted"] = models["recorded"] = [band.model + band.lookup for band in curves]
    return models


@subroutine
def match_knot(match: float) -> int:
    return FIRST_MATCH + max(0, int(min(match, MAX_MATCH)))


@subroutine
def probability(model: AcceptanceModel, drafter: int, signal: float) -> float:
    if signal == FORCED:
        return 1.0
    if drafter == LOOKUP:
        return float(model.fitted[match_knot(signal)])
    knot = 0
    for index in range(1, FIRST_MATCH - 1):
        knot += signal >= KNOTS[index]
    share = min((signal - KNOTS[knot]) * _INVERSE_GAPS[knot], 1)
    return float(model.fitted[knot] + share * (model.fitted[knot + 1] - model.fitted[knot]))


@allocating
def survival(
    models: Array[AcceptanceModel], bands: Ints, drafter: int, signals: Annotated[Floats, 2]
) -> Floats:
    """For `signals` [N, depth]: the probability that a draft is accepted up to and including each token."""
    result = np.empty(signals.shape)
    for row in range(len(bands)):
        so_far = 1.0
        for position in range(signals.shape[1]):
            so_far *= probability(models[bands[row]], drafter, signals[row, position])
            result[row, position] = so_far
    return result


@subroutine
def add_trial(model: AcceptanceModel, drafter: int, signal: float, is_hit: bool) -> None:
    """It counts for the nearest knot. A signal that is forced, or not a number, is left out."""
    if 0 <= signal < FORCED:
        knot = 0
        for index in range(FIRST_MATCH - 1):
            knot += signal > _MIDPOINTS[index]
        knot = match_knot(signal) if drafter == LOOKUP else knot
        model.new_trials[knot] += 1
        model.new_hits[knot] += is_hit
        model.was_tried = True


def discount_trials(models: Array[AcceptanceModel]) -> None:
    """The target has new weights, so new trials should soon outweigh the old."""
    for name in ("hits", "trials"):
        models[name] *= 0.1


@subroutine
def update_acceptance(model: AcceptanceModel) -> None:
    """Each knot's hit rate, drawn towards the recorded curve."""
    for knot in range(NUM_KNOTS * model.was_tried):
        kept = min(FADE, REMEMBERED_TRIALS / (model.trials[knot] + 1))
        hits = model.hits[knot] = kept * model.hits[knot] + model.new_hits[knot]
        trials = model.trials[knot] = kept * model.trials[knot] + model.new_trials[knot]
        model.fitted[knot] = (hits + PRIOR_TRIALS * model.recorded[knot]) / (trials + PRIOR_TRIALS)
        model.new_hits[knot] = model.new_trials[knot] = 0
