"""From a drafter's confidence to the probability that the target accepts, as fitted to recordings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Floats, Ints
from specrl.engine.core.ngram import MAX_MATCH
from specrl.engine.recording.recordings import UNKNOWN, WHOLE_DRAFT, Recording

KNOTS = np.array([0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.88, 0.96, 1])
_MODEL_PRIOR = 0.15 + 0.8 * KNOTS
_LOOKUP_PRIOR = np.array([0, *(0.9 - 0.75 * 0.7 ** np.arange(MAX_MATCH))])
_PRIOR_WEIGHT = 4.0  # in observations; it only matters where there are few
USUAL_HIT_RATE = 0.7  # on the high side, since a drafter that is never tried is never measured


@dataclass(frozen=True)
class Curves:
    """The acceptance probabilities at one temperature."""

    temperature: float = 0.0
    model: tuple[float, ...] = tuple(_MODEL_PRIOR.tolist())  # at each of KNOTS
    lookup: tuple[float, ...] = tuple(_LOOKUP_PRIOR.tolist())  # for each match length from 0

    def model_chance(self, confidence: Any) -> Any:
        return np.interp(confidence, KNOTS, self.model)


@dataclass(frozen=True)
class Calibration:
    curves: tuple[Curves, ...] = (Curves(),)
    hit_rate: float = USUAL_HIT_RATE  # the main drafter's, over all tokens

    def at(self, temperature: float) -> Curves:
        if len(self.curves) == 1:
            return self.curves[0]
        return min(self.curves, key=lambda curves: abs(curves.temperature - temperature))

    @classmethod
    def fit(cls, recordings: Sequence[Recording]) -> "Calibration":
        groups: dict[float, list[Recording]] = {}
        for recording in recordings:
            groups.setdefault(round(recording.temperature, 1), []).append(recording)
        hits = np.concatenate([recording.hits for recording in recordings])
        hit_rate = ((hits == 1).sum() + _PRIOR_WEIGHT * USUAL_HIT_RATE) / (
            (hits != UNKNOWN).sum() + _PRIOR_WEIGHT
        )
        curves = tuple(_fit(temperature, group) for temperature, group in sorted(groups.items()))
        return cls(curves, float(hit_rate))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Calibration":
        curves = tuple(
            Curves(float(c["temperature"]), tuple(c["model"]), tuple(c["lookup"])) for c in data["curves"]
        )
        sound = (
            (len(c.model), len(c.lookup)) == (len(KNOTS), MAX_MATCH + 1)
            and all(0 <= p <= 1 for p in c.model + c.lookup)
            for c in curves
        )
        hit_rate = float(data.get("hit_rate", USUAL_HIT_RATE))
        if not curves or not all(sound) or not 0 < hit_rate < 1:
            raise ValueError("its calibration is malformed")
        return cls(curves, hit_rate)


def _smoothed_rates(bins: Ints, hits: Any, prior: Floats) -> Floats:
    trials = np.bincount(bins, minlength=len(prior))
    rates: Floats = (np.bincount(bins, hits, len(prior)) + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)
    return rates


def _fit(temperature: float, recordings: list[Recording]) -> Curves:
    hits, confidence, match, run = (
        np.concatenate([getattr(recording, name) for recording in recordings])
        for name in ("hits", "confidence", "lookup_match", "lookup_run")
    )
    for recording in recordings:  # the later tokens of whole drafts, as far as they would be tried
        if recording.draft_run is not None and recording.draft_signals is not None:
            places, runs = np.arange(1, WHOLE_DRAFT), recording.draft_run[:, None]
            is_tried = (places <= runs) & (places < np.arange(len(recording), 0, -1)[:, None])
            hits = np.append(hits, (places < runs)[is_tried])
            confidence = np.append(confidence, recording.draft_signals[:, 1:][is_tried])
    known = (hits != UNKNOWN) & (confidence > 0)
    nearest_knot = np.digitize(confidence[known], (KNOTS[1:] + KNOTS[:-1]) / 2)
    model = _smoothed_rates(nearest_knot, hits[known], _MODEL_PRIOR)
    lookup = _smoothed_rates(match, run > 0, _LOOKUP_PRIOR)
    return Curves(temperature, tuple(model.tolist()), tuple(lookup.tolist()))
