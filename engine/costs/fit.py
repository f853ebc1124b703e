"""The cost model in use: it starts from the profile, and goes on fitting itself to measured steps.

A Kalman filter over log corrections to the profile. One correction is the machine's and one is each model's,
so a drift seen at one size moves all sizes. The rest belong to single knots and rates, so a bend in the
profile is mended where it is. Steps are taken in groups: a stall then stands out from its neighbours,
while a drift has them on its side.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specrl.engine.costs.model import RATES, Costs, Floats, PassCost, Work

GROUP_STEPS = 8
# Standard deviations, in log seconds.
STEP_NOISE = 0.08  # of one measurement
MACHINE_ERROR, MACHINE_WANDER = 0.7, 0.06  # to begin with, and more with each group
MODEL_ERROR = 0.2
BEND, KNOT_ERROR, RATE_ERROR = 0.25, 0.08, 0.3  # a bend spans about an octave of sizes
# Groups in which a correction that is not confirmed fades. One that keeps a size or a drafter from being
# used would otherwise stand for ever.
MODEL_MEMORY, KNOT_MEMORY = 50, 500
NOISE_DEGREES = 3  # of Student's t: the heavy tail is what shrugs off outliers
SIZES = (*(2**power for power in range(13)), 2**16)  # knots, beside the profile's own

Sample = tuple[Work, float]  # with its seconds


def _rising(values: Floats, weights: Floats) -> tuple[float, ...]:
    """Isotonic regression, by pooling adjacent violators."""
    pools: list[tuple[float, float, int]] = []  # mean, weight, knots
    for mean, weight in zip(values.tolist(), weights.tolist(), strict=True):
        count = 1
        while pools and pools[-1][0] > mean:
            other, its_weight, its_count = pools.pop()
            mean = (mean * weight + other * its_weight) / (weight + its_weight)
            weight, count = weight + its_weight, count + its_count
        pools.append((mean, weight, count))
    return tuple(mean for mean, _, count in pools for _ in range(count))


class _Curve:
    """One model's part of the filter's state: its knots, then its rates."""

    def __init__(self, profile: PassCost, first: int) -> None:
        self.sizes = tuple(sorted({*profile.tokens, *SIZES}))
        self.profiled = np.array([*profile.curve(self.sizes), *profile.rates])
        self.span = slice(first, first + len(self.profiled))
        self.samples: list[Sample] = []
        self._axis, self._knots = np.array(self.sizes, float), np.arange(len(self.sizes), dtype=float)
        self._visits = np.zeros(len(self.sizes))
        self._profile = profile

    def shape_covariance(self) -> Floats:
        octaves, knots = np.log2(self._axis), len(self.sizes)
        covariance = np.diag([KNOT_ERROR**2] * knots + [RATE_ERROR**2] * len(RATES))
        covariance[:knots, :knots] += BEND**2 * np.exp(-0.5 * (octaves[:, None] - octaves) ** 2)
        return covariance

    def take_samples(self) -> tuple[Floats, Sequence[float]]:
        """How much of each knot's and rate's seconds each sample takes, and what it really took."""
        works, seconds = zip(*self.samples, strict=True)
        self.samples = []
        places = np.interp(np.concatenate([work.passes for work in works]), self._axis, self._knots)
        firsts = np.cumsum([0, *(len(work.passes) for work in works[:-1])])
        knots = np.add.reduceat(np.maximum(1 - abs(places[:, None] - self._knots), 0), firsts)
        self._visits += knots.sum(0) - self._visits / KNOT_MEMORY
        return np.concatenate([knots, [work[1:] for work in works]], 1), seconds

    def cost(self, values: Floats) -> PassCost:
        """More tokens never take less time. Where knots disagree, the one that was measured more is right."""
        seconds = _rising(values[: len(self.sizes)], self._visits + 0.01)
        rates: dict[str, Any] = dict(zip(RATES, values[len(self.sizes) :].tolist(), strict=True))
        return replace(self._profile, tokens=self.sizes, seconds=seconds, **rates)


class CostFit:
    """`costs` is replaced, never changed."""

    def __init__(self, profile: Costs, doubt: float = 1.0, *, is_timed_whole: bool = False) -> None:
        """`doubt` multiplies the profile's errors. With `is_timed_whole`, only a step's sum is measured."""
        self.costs, self._is_timed_whole = profile, is_timed_whole
        self._drafting_steps: list[int] = []  # which of the target's samples the drafter's go with
        self._curves = [_Curve(profile.target, 0)]
        if profile.draft:
            self._curves.append(_Curve(profile.draft, self._curves[0].span.stop))
        self._profiled = self._values = np.concatenate([curve.profiled for curve in self._curves])
        # The state: a correction for each knot and rate, then one for each model, then the machine's.
        values, models = len(self._profiled), len(self._curves)
        size = values + models + 1
        self._state = np.zeros(size)
        self._spread = np.eye(values, size)  # from the state to each value's whole correction
        self._spread[:, -1] = 1
        self._covariance = np.diag([0.0] * values + [MODEL_ERROR**2] * models + [MACHINE_ERROR**2])
        for index, curve in enumerate(self._curves):
            self._spread[curve.span, values + index] = 1
            self._covariance[curve.span, curve.span] = curve.shape_covariance()
        self._covariance *= doubt**2
        self._fade = 1 - 1 / np.array([KNOT_MEMORY] * values + [MODEL_MEMORY] * models + [math.inf])
        self._fade_pairs = np.outer(self._fade, self._fade)
        self._wander = self._covariance * (1 - self._fade_pairs)
        self._wander[-1, -1] = MACHINE_WANDER**2

    def notice(self, verifying: Sample, drafting: Sample | None) -> None:
        if not 0 < verifying[1] < math.inf:
            return
        if drafting and 0 < drafting[1] < math.inf and len(self._curves) > 1:
            self._drafting_steps.append(len(self._curves[0].samples))
            self._curves[1].samples.append(drafting)
        self._curves[0].samples.append(verifying)

    def refit(self) -> None:
        """Once there is a whole group."""
        if len(self._curves[0].samples) < GROUP_STEPS:
            return
        tables = []  # a row for each sample: its seconds, those expected, and their slopes by the state
        for curve in self._curves:
            if curve.samples:
                amounts, seconds = curve.take_samples()
                parts = amounts * self._values[curve.span]
                tables.append(np.column_stack([seconds, parts.sum(1), parts @ self._spread[curve.span]]))
        if self._is_timed_whole and len(tables) > 1:
            drafting = tables.pop()
            tables[0][self._drafting_steps] += drafting
        self._drafting_steps = []
        table = np.concatenate(tables)
        self._correct(table[:, 2:] / table[:, 1:2], np.log(table[:, 0] / table[:, 1]))
        self._values = self._profiled * np.exp(self._spread @ self._state)
        target, *draft = (curve.cost(self._values[curve.span]) for curve in self._curves)
        self.costs = Costs(target, draft[0] if draft else None)

    def _correct(self, slopes: Floats, surprises: Floats) -> None:
        covariance = self._covariance * self._fade_pairs + self._wander
        along = slopes @ covariance
        explained = along @ slopes.T
        # Each measurement's noise follows from how far it lies from the others: first from their median,
        # then from the fit.
        misfits = surprises - np.sort(surprises)[len(surprises) // 2]
        for _ in range(2):
            noise = (NOISE_DEGREES * STEP_NOISE**2 + misfits**2) / (NOISE_DEGREES + 1)
            inverse = np.linalg.inv(explained + np.diag(noise))
            pulls = inverse @ surprises
            misfits = noise * pulls
        self._state = self._state * self._fade + pulls @ along
        covariance -= along.T @ inverse @ along
        self._covariance = (covariance + covariance.T) / 2  # any asymmetry from rounding would grow
