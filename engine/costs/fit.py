"""The online fit of the cost model: it starts from the profile, and follows measured steps.

A Kalman filter over log corrections to the profile. One correction is the machine's and one is each model's,
so a drift seen at one size moves all sizes. The rest belong to single knots and rates, so a bend in the
profile is mended where it is. Steps are taken in groups: a stall then stands out from its neighbours,
while a drift has them on its side.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import numpy as np

from specrl.engine.core.arrays import Array, Floats, zeros
from specrl.engine.core.compiler import allocating, subroutine, vectorised
from specrl.engine.costs.curve import DRAFT, TARGET, Curve, Work, finish_curve, knot_below
from specrl.engine.costs.model import RATES, Costs, PassCost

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
NUM_RATES = len(RATES)
# The filter's state: these three corrections (the first two are at TARGET and DRAFT), then the target's
# knots and rates, then the drafter's.
MACHINE, FIRST_TERM = 2, 3
# The rows of CostFit.terms, which has a column for each entry of the state.
CORRECTION, FADE, PROFILED, FITTED, VISITS = range(5)

Matrix = Annotated[Floats, 2]


class Group:
    """The measurements since the last update: one of each model in a step, or one of both together."""

    is_timed_whole: bool
    steps: int
    count: int
    measured: Annotated[Floats, 2 * GROUP_STEPS]  # seconds


class CostFit(NamedTuple):
    costs: Array[Curve]  # as fitted
    group: Array[Group]
    parts: Matrix  # [measurements, state]: the expected seconds that each correction acts on
    terms: Matrix
    covariance: Matrix
    wander: Matrix  # what each group adds to the covariance


def start_fit(profile: Costs, doubt: float = 1.0, *, is_timed_whole: bool = False) -> CostFit:
    """`doubt` multiplies the profile's errors. With `is_timed_whole`, only a step's sum is measured."""
    costs, terms, covariance, wander = _prior(profile, doubt)
    group = zeros(Group)
    group["is_timed_whole"] = is_timed_whole
    parts = np.zeros((2 * GROUP_STEPS, len(covariance)))
    return CostFit(costs.take([TARGET, DRAFT]), group, parts, terms.copy(), covariance.copy(), wander)


def _with_more_knots(cost: PassCost) -> PassCost:
    sizes = tuple(sorted({*cost.tokens, *SIZES}))
    return replace(cost, tokens=sizes, seconds=tuple(cost.curve(sizes).tolist()))


@lru_cache(16)  # every simulated episode starts a fit
def _prior(profile: Costs, doubt: float) -> tuple[Array[Curve], Floats, Floats, Floats]:
    start = Costs(_with_more_knots(profile.target), profile.draft and _with_more_knots(profile.draft))
    models = [start.target, *filter(None, [start.draft])]
    profiled = np.concatenate([np.ones(FIRST_TERM), *([*cost.seconds, *cost.rates] for cost in models)])
    errors = [MODEL_ERROR, MODEL_ERROR, MACHINE_ERROR]
    for cost in models:
        errors += [KNOT_ERROR] * len(cost.tokens) + [RATE_ERROR] * NUM_RATES
    covariance, first = np.diag(np.square(errors)), FIRST_TERM
    for cost in models:
        octaves, knots = np.log2(cost.tokens), slice(first, first + len(cost.tokens))
        covariance[knots, knots] += BEND**2 * np.exp(-0.5 * (octaves[:, None] - octaves) ** 2)
        first = knots.stop + NUM_RATES
    covariance *= doubt**2
    terms: Any = np.zeros((VISITS + 1, len(profiled)))
    terms[PROFILED] = terms[FITTED] = profiled
    terms[FADE] = 1 - 1 / np.array(
        [MODEL_MEMORY, MODEL_MEMORY, math.inf, *[KNOT_MEMORY] * (first - FIRST_TERM)]
    )
    wander = covariance * (1 - np.outer(terms[FADE], terms[FADE]))
    wander[MACHINE, MACHINE] = MACHINE_WANDER**2
    for name in ("knee_tokens", "per_prompt_token"):  # the added knots must not move them
        start.packed[name] = profile.packed[name]
    return start.packed, terms, covariance, wander


@subroutine
def _first_term(costs: Array[Curve], model: int) -> int:
    return FIRST_TERM + model * (costs[TARGET].last_knot + NUM_RATES)


@subroutine
def _add_term(fit: CostFit, row: int, model: int, term: int, amount: float) -> None:
    seconds = amount * fit.terms[FITTED, term]
    fit.parts[row, term] += seconds
    fit.parts[row, model] += seconds
    fit.parts[row, MACHINE] += seconds


@subroutine
def _add_measurement(fit: CostFit, row: int, model: int, work: Work, seconds: float) -> None:
    curve, first = fit.costs[model], _first_term(fit.costs, model)
    fit.group[0].measured[row] += seconds
    for index in range(work.num_passes):  # a pass is shared between the two knots around its size
        knot = min(max(knot_below(curve, work.passes[index]), 1), curve.last_knot - 1)
        upper = (work.passes[index] - curve.tokens[knot]) / (curve.tokens[knot + 1] - curve.tokens[knot])
        upper = min(max(upper, 0), 1)
        for term, share in ((first + knot - 1, 1 - upper), (first + knot, upper)):
            _add_term(fit, row, model, term, share)
            fit.terms[VISITS, term] += share
    for rate, amount in enumerate((work.sequences, work.context, work.pairs, work.prefill_tokens)):
        _add_term(fit, row, model, first + curve.last_knot + rate, amount)


@subroutine
def _close_group(fit: CostFit) -> None:
    group = fit.group[0]
    # Only a simulation with no drift is ever predicted exactly. It has nothing to teach, and runs far faster.
    is_exact = True
    for row in range(group.count):
        is_exact &= abs(group.measured[row] / fit.parts[row, MACHINE] - 1) < 1e-9
    if not is_exact:
        update(fit)
    for row in range(group.count):
        group.measured[row] = 0
        for term in range(len(fit.covariance)):
            fit.parts[row, term] = 0
    group.count = group.steps = 0


@subroutine
def add_step(
    fit: CostFit, verifying: Work, pass_seconds: float, drafting: Work, draft_seconds: float
) -> None:
    """Count in a measured step. The fitted costs change at the step after a whole group."""
    group = fit.group[0]
    if group.steps == GROUP_STEPS:
        _close_group(fit)
    if not 0 < pass_seconds < math.inf:
        return
    _add_measurement(fit, group.count, TARGET, verifying, pass_seconds)
    if drafting.num_passes and 0 < draft_seconds < math.inf:
        group.count += not group.is_timed_whole
        _add_measurement(fit, group.count, DRAFT, drafting, draft_seconds)
    group.count += 1
    group.steps += 1


@vectorised
def _add_row(to: Matrix, row: int, source: Matrix, source_row: int, factor: float) -> None:
    for column in range(to.shape[1]):
        to[row, column] += factor * source[source_row, column]


@vectorised
def _dot(left: Matrix, left_row: int, right: Matrix, right_row: int, length: int) -> float:
    total = 0.0
    for column in range(length):
        total += left[left_row, column] * right[right_row, column]
    return total


@subroutine
def _solve(matrix: Matrix, noise: Floats, values: Floats, lower: Matrix, solution: Floats) -> None:
    """(matrix + diag(noise)) @ solution = values. It leaves the Cholesky factor in `lower`.

    numba's own linear algebra needs SciPy, which vLLM's environment lacks.
    """
    count = len(values)
    for row in range(count):
        rest = values[row]
        for column in range(row):
            lower[row, column] = (matrix[row, column] - _dot(lower, row, lower, column, column)) / lower[
                column, column
            ]
            rest -= lower[row, column] * solution[column]
        lower[row, row] = math.sqrt(matrix[row, row] + noise[row] - _dot(lower, row, lower, row, row))
        solution[row] = rest / lower[row, row]
    for row in range(count - 1, -1, -1):
        solution[row] /= lower[row, row]
        for column in range(row):
            solution[column] -= lower[row, column] * solution[row]


@subroutine
def _upper_median(values: Floats) -> float:
    median = math.inf
    for value in values:
        at_most = 0
        for other in values:
            at_most += other <= value
        if at_most > len(values) // 2:
            median = min(median, value)
    return median


@vectorised
def _predict(fit: CostFit) -> None:
    """The corrections fade, and grow less certain."""
    for row in range(len(fit.covariance)):
        fade = fit.terms[FADE, row]
        fit.terms[CORRECTION, row] *= fade
        for column in range(len(fit.covariance)):
            fades = fade * fit.terms[FADE, column]
            fit.covariance[row, column] = fit.covariance[row, column] * fades + fit.wander[row, column]


@allocating
def update(fit: CostFit) -> None:
    """The filter's step, on the measurements of one group."""
    group, slopes, covariance = fit.group[0], fit.parts, fit.covariance
    count, size = group.count, len(covariance)
    surprises, noise, pulls = np.empty(count), np.empty(count), np.empty(count)
    along, explained, lower = np.zeros((count, size)), np.empty((count, count)), np.empty((count, count))
    _predict(fit)
    for row in range(count):
        expected = slopes[row, MACHINE]
        surprises[row] = math.log(group.measured[row] / expected)
        for term in range(size):
            if slopes[row, term]:
                slopes[row, term] /= expected
                _add_row(along, row, covariance, term, slopes[row, term])
        for earlier in range(row + 1):
            explained[row, earlier] = _dot(along, row, slopes, earlier, size)

    # Each measurement's noise follows from how far it lies from the others: first from their median,
    # then from the fit.
    median = _upper_median(surprises)
    for attempt in range(2):
        for row in range(count):
            misfit = noise[row] * pulls[row] if attempt else surprises[row] - median
            noise[row] = (NOISE_DEGREES * STEP_NOISE**2 + misfit**2) / (NOISE_DEGREES + 1)
        _solve(explained, noise, surprises, lower, pulls)
    for row in range(count):
        _add_row(fit.terms, CORRECTION, along, row, pulls[row])
    _shrink_covariance(covariance, along, lower)

    for model in range(1 + fit.costs[DRAFT].exists):
        _apply_corrections(fit, model)


@vectorised
def _shrink_covariance(covariance: Matrix, along: Matrix, lower: Matrix) -> None:
    """By G.T @ G, where lower @ G = along. G takes the place of `along`."""
    count, size = along.shape
    for row in range(count):
        for earlier in range(row):
            factor = lower[row, earlier]
            for term in range(size):
                along[row, term] -= factor * along[earlier, term]
        for term in range(size):
            along[row, term] /= lower[row, row]
    for term in range(size):
        for row in range(count):
            _add_row(covariance, term, along, row, -along[row, term])


@subroutine
def _apply_corrections(fit: CostFit, model: int) -> None:
    curve, first, terms = fit.costs[model], _first_term(fit.costs, model), fit.terms
    rates, shared = first + curve.last_knot, terms[CORRECTION, model] + terms[CORRECTION, MACHINE]
    for term in range(first, rates + NUM_RATES):
        terms[FITTED, term] = terms[PROFILED, term] * math.exp(terms[CORRECTION, term] + shared)
        terms[VISITS, term] *= 1 - 1 / KNOT_MEMORY
    # More tokens never take less time. Where knots disagree, the one that was measured more is right.
    isotonic_regression(terms[FITTED, first:rates], terms[VISITS, first:rates], curve.seconds[1:])
    curve.per_sequence, curve.per_context = terms[FITTED, rates], terms[FITTED, rates + 1]
    curve.per_pair, curve.per_prefill_token = terms[FITTED, rates + 2], terms[FITTED, rates + 3]
    finish_curve(fit.costs, model)


@allocating
def isotonic_regression(values: Floats, visits: Floats, rising: Floats) -> None:
    """By pooling adjacent violators. A test holds it to SciPy's, which compiled code cannot call."""
    weights = np.empty(len(values))
    for end in range(len(values)):
        weight = weights[end] = visits[end] + 0.01
        start, mean = end, values[end]
        while start and rising[start - 1] > mean:
            start -= 1
            weight += weights[start]
            mean += (rising[start] - mean) * weights[start] / weight
        for index in range(start, end + 1):
            rising[index] = mean
