"""The trim: once the drafts are known, how much of each the target should verify."""

import math

import numpy as np

from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import PlanArrays
from specrl.engine.core.record import StepArrays
from specrl.engine.costs.curve import TARGET, pass_seconds


@subroutine
def _gain(seen: ObservationArrays, plan: PlanArrays, step: StepArrays, index: int, position: int) -> float:
    """Of verifying one drafted token: its expected weight, less the price of its attention."""
    batch = seen.batch[0]
    attention = batch.rate * seen.costs[TARGET].per_pair * seen.sequences[index].context
    tie_break = 1e-9 * (index * batch.engine.max_depth + position + 1)  # ties would overshoot a stair's edge
    return float(
        step.sequences[index].survival[position] * plan.sequences[index].weight - attention - tie_break
    )


@compiled
def trim(seen: ObservationArrays, plan: PlanArrays, step: StepArrays) -> None:
    """Set each sequence's `used`, so as to maximise the expected weight less the price of the time.

    Survival never rises along a draft, so the best tokens overall are a prefix of each. The pass already
    holds a token of each sequence, and the prompts' chunks.
    """
    target, price, size = seen.costs[TARGET], seen.batch[0].rate, len(step.sequences)
    gains, count = np.empty(size * seen.batch[0].engine.max_depth), 0
    for index in range(size):
        for position in range(step.sequences[index].drafted):
            gains[count] = _gain(seen, plan, step, index, position)
            count += gains[count] > 0
    gains[:count].sort()

    tokens = size + step.batch[0].prefill.tokens
    base_seconds, total, best_surplus, least_gain = pass_seconds(target, tokens), 0.0, 0.0, math.inf
    for taken in range(1, count + 1):
        total += gains[count - taken]
        surplus = total - price * (pass_seconds(target, tokens + taken) - base_seconds)
        if surplus > best_surplus:
            best_surplus, least_gain = surplus, gains[count - taken]
    for index, own in enumerate(step.sequences):
        own.used = 0
        for position in range(own.drafted):
            own.used += _gain(seen, plan, step, index, position) >= least_gain
