"""The trim: once the drafts are known, how much of each the target should verify."""

import math

import numpy as np

from specrl.engine.core.compiler import allocating, subroutine
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import PlanArrays
from specrl.engine.core.record import StepArrays
from specrl.engine.costs.curve import TARGET, Curve, knot_below, pass_seconds


@subroutine
def _slope_range(target: Curve, fewest: int, most: int) -> tuple[float, float]:
    """The least and the most seconds that one more token adds to a pass between these sizes."""
    lowest, highest = math.inf, 0.0
    for knot in range(knot_below(target, fewest), knot_below(target, most) + 1):
        lowest, highest = min(lowest, target.slopes[knot]), max(highest, target.slopes[knot])
    return max(lowest, 0), highest


@subroutine
def attention_price(seen: ObservationArrays, index: int) -> float:
    """Of one more token of this sequence."""
    return seen.batch[0].rate * seen.costs[TARGET].per_pair * seen.sequences[index].context


@allocating
def trim(seen: ObservationArrays, plan: PlanArrays, step: StepArrays) -> None:
    """Set each sequence's `used`, so as to maximise the expected weight less the price of the time.

    Survival never rises along a draft, so the best tokens overall are a prefix of each. The pass already
    holds a token of each sequence, and the prompts' chunks.
    """
    target, price, size = seen.costs[TARGET], seen.batch[0].rate, len(step.sequences)
    max_depth, tokens = seen.batch[0].engine.max_depth, size + step.batch[0].prefill.tokens
    # A token's gain is its expected weight, less the price of its attention.
    gains, count = np.empty(size * max_depth), 0
    for index, own in enumerate(step.sequences):
        weight, attention = plan.sequences[index].weight, attention_price(seen, index)
        for position in range(own.drafted):
            tie_break = 1e-9 * (index * max_depth + position + 1)  # ties would overshoot a stair's edge
            gains[count] = own.survival[position] * weight - attention - tie_break
            count += 1

    # A gain above the highest marginal cost is kept, and one below the lowest dropped. The rest are sorted.
    lowest, highest = _slope_range(target, tokens, tokens + count)
    doubtful, num_doubtful = np.empty(count + 1), 0
    for gain in gains[:count]:
        doubtful[num_doubtful] = gain
        tokens += gain > price * highest
        num_doubtful += (price * lowest < gain) & (gain <= price * highest)
    doubtful[:num_doubtful].sort()
    total, best_surplus, least_gain = 0.0, -price * pass_seconds(target, tokens), math.inf
    for taken in range(1, num_doubtful + 1):
        total += doubtful[num_doubtful - taken]
        surplus = total - price * pass_seconds(target, tokens + taken)
        if surplus > best_surplus:
            best_surplus, least_gain = surplus, doubtful[num_doubtful - taken]

    first = 0
    for own in step.sequences:
        used = 0
        for gain in gains[first : first + own.drafted]:
            used += (gain >= least_gain) | (gain > price * highest)
        own.used, first = used, first + own.drafted
