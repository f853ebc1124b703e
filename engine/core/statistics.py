"""Slow statistics of the traffic, and of what the profile mispredicts. They tell deployments apart."""

import math

from specrl.engine.core.compiler import subroutine
from specrl.engine.core.sequences import SequenceState

MEMORY = 256  # values; a mean is a plain one up to this many, and a moving one after


class Moments:
    count: float
    mean: float
    variance: float


class Traffic:
    """Of requests that have started to decode. Lengths are in tokens, and times in seconds."""

    prompt: Moments
    log_prompt: Moments
    log_ttft: Moments  # of the targets that there are
    log_tpot: Moments
    gap: Moments  # between arrivals
    last_id: int
    last_arrival: float
    # Of those that have ended.
    answer: Moments
    share_of_cap: Moments  # the answer over max_tokens


class Residuals:
    """A pass's log measured time less its log profiled time, by the kind of step."""

    even: Moments  # all depths are the same
    ragged: Moments
    # How it rose in the step after one with more rounds, or fell after one with fewer.
    after_change: Moments
    last: float
    last_rounds: int
    last_change: int
    luck: Moments  # a sequence's accepted tokens in a step, less what the drafters' signals promised


@subroutine
def add_value(moments: Moments, value: float) -> None:
    if math.isfinite(value):
        moments.count += 1
        weight, step = 1 / min(moments.count, MEMORY), value - moments.mean
        moments.mean += weight * step
        moments.variance = (1 - weight) * (moments.variance + weight * step * step)


@subroutine
def add_request(traffic: Traffic, sequence: SequenceState) -> None:
    if sequence.id > traffic.last_id:  # ids count arrivals, and short prompts overtake long ones
        if traffic.prompt.count:
            gap = (sequence.arrival - traffic.last_arrival) / (sequence.id - traffic.last_id)
            add_value(traffic.gap, max(gap, 0))
        traffic.last_id, traffic.last_arrival = sequence.id, sequence.arrival
    elif not traffic.prompt.count:
        traffic.last_arrival = sequence.arrival
    sequence.is_counted, prompt = True, sequence.context - sequence.generated
    add_value(traffic.prompt, prompt)
    add_value(traffic.log_prompt, math.log(prompt))
    add_value(traffic.log_ttft, math.log(sequence.slo_ttft))
    add_value(traffic.log_tpot, math.log(sequence.slo_tpot))


@subroutine
def add_answer(traffic: Traffic, sequence: SequenceState) -> None:
    add_value(traffic.answer, sequence.generated)
    add_value(traffic.share_of_cap, sequence.generated / (sequence.generated + sequence.tokens_left))


@subroutine
def add_pass(residuals: Residuals, residual: float, is_ragged: bool, rounds: int) -> None:
    if residuals.even.count + residuals.ragged.count:  # one stalled step must not throw the means far
        residual = min(max(residual, residuals.last - 1), residuals.last + 1)
    add_value(residuals.ragged if is_ragged else residuals.even, residual)
    if residuals.last_change:
        add_value(residuals.after_change, residuals.last_change * (residual - residuals.last))
    residuals.last_change = min(max(rounds - residuals.last_rounds, -1), 1)
    residuals.last, residuals.last_rounds = residual, rounds
