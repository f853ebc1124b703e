"""The cost model in use: it starts from the profile, and goes on fitting itself to measured steps.

An extended Kalman filter over log corrections to the profile. One correction is the machine's and one is
each model's, so a drift seen at one size moves all sizes. The rest belong to single knots and rates, so a
bend in the profile is mended where it is.
"""

import math

import numpy as np

from specrl.engine.costs import RATES, Costs, Floats, PassCost, Work

# Standard deviations, in log seconds.
STEP_NOISE = 0.08  # of one measurement
MACHINE_ERROR, MACHINE_WANDER = 0.7, 0.015  # to begin with, and more in each step
MODEL_ERROR = 0.2
BEND, KNOT_ERROR, RATE_ERROR = 0.25, 0.08, 0.3  # a bend spans about an octave of sizes
# Steps in which a correction that is not confirmed fades. One that keeps a size or a drafter from being
# used would otherwise stand for ever.
MODEL_MEMORY, KNOT_MEMORY = 400, 4000
OUTLIER = 1.5  # deviations; a measurement further out pulls no harder (Huber)
SIZES = (*(2**power for power in range(13)), 2**16)  # knots, beside the profile's own


class _Curve:
    """One model's part of the filter's state: its knots, then its rates."""

    def __init__(self, profile: PassCost, first: int) -> None:
        self.sizes = tuple(sorted({*profile.tokens, *SIZES}))
        self.profiled = np.array([*profile.curve(self.sizes), *profile.rates])
        self.span = slice(first, first + len(self.profiled))
        self._axis, self._knots = np.array(self.sizes, float), np.arange(len(self.sizes), dtype=float)
        self._flops = profile.flops_per_token

    def shape_covariance(self) -> Floats:
        octaves, knots = np.log2(self._axis), len(self.sizes)
        covariance = np.diag([KNOT_ERROR**2] * knots + [RATE_ERROR**2] * len(RATES))
        covariance[:knots, :knots] += BEND**2 * np.exp(-0.5 * (octaves[:, None] - octaves) ** 2)
        return covariance

    def amounts(self, work: Work) -> Floats:
        """How much of each knot's and rate's seconds the work takes."""
        places = np.interp(work.passes, self._axis, self._knots)
        return np.concatenate([np.maximum(1 - abs(places[:, None] - self._knots), 0).sum(0), work[1:]])

    def cost(self, values: Floats) -> PassCost:
        seconds = values[: len(self.sizes)]
        # More tokens never take less time: where knots disagree, they meet half way.
        rising = (np.maximum.accumulate(seconds) + np.minimum.accumulate(seconds[::-1])[::-1]) / 2
        rates = dict(zip(RATES, values[len(self.sizes) :].tolist(), strict=True))
        return PassCost(self.sizes, tuple(rising.tolist()), **rates, flops_per_token=self._flops)


class CostFit:
    """`costs` is replaced, never changed."""

    def __init__(self, profile: Costs) -> None:
        self.costs = profile
        self._curves = [_Curve(profile.target, 0)]
        if profile.draft:
            self._curves.append(_Curve(profile.draft, self._curves[0].span.stop))
        self._profiled = np.concatenate([curve.profiled for curve in self._curves])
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
        self._fade = 1 - 1 / np.array([KNOT_MEMORY] * values + [MODEL_MEMORY] * models + [math.inf])
        self._fade_pairs = np.outer(self._fade, self._fade)
        self._wander = self._covariance * (1 - self._fade_pairs)
        self._wander[-1, -1] = MACHINE_WANDER**2
        self._values = self._profiled

    def notice(self, *measured: tuple[Work, float] | None) -> None:
        """One step: the target's work and seconds, then the main drafter's if it ran."""
        self._state *= self._fade
        self._covariance *= self._fade_pairs
        self._covariance += self._wander
        for curve, sample in zip(self._curves, measured, strict=False):
            if sample and 0 < sample[1] < math.inf:
                self._correct(curve, *sample)
        target, *draft = (curve.cost(self._values[curve.span]) for curve in self._curves)
        self.costs = Costs(target, draft[0] if draft else None)

    def _correct(self, curve: _Curve, work: Work, seconds: float) -> None:
        parts = curve.amounts(work) * self._values[curve.span]
        expected = float(parts.sum())
        slopes = parts @ self._spread[curve.span] / expected  # of log seconds, by the state
        along = self._covariance @ slopes
        variance, surprise = float(slopes @ along) + STEP_NOISE**2, math.log(seconds / expected)
        variance *= max(1.0, abs(surprise) / (OUTLIER * math.sqrt(variance)))
        gain = along / variance
        self._state += gain * surprise
        self._covariance -= gain[:, None] * along
        self._values = self._profiled * np.exp(self._spread @ self._state)
