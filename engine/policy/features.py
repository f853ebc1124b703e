"""What an agent sees in the default envs. A feature is named in one of the two classes, beside its formula.

Scaling is fixed: most lie in [-2, 2]. A policy file names the features that it reads, so a new one breaks no
saved network. To change what a feature means, add it under a new name.
"""

import math
from typing import Annotated, Any

import numpy as np

from specrl.engine.core.acceptance import match_knot
from specrl.engine.core.arrays import Array, Float32s, Single, dtype_of
from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.drafting import catch_up_price
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import PlanArrays
from specrl.engine.core.planner import knee_of
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.curve import DRAFT, TARGET, pass_seconds

Arrays = dict[str, Float32s]  # an observation of the envs

FEATURE_BOUND = 5.0
USUAL_RATES = (0.65, 0.4)  # of acceptance, by drafter
SLACK_EDGES = np.array([0.85, 1.0, 1.2, 1.4, 1.7, 2.0, 2.8])  # between the bins of running requests
URGENCY_EDGES = np.array(
    [1.0, 1.3, 1.75, 2.3, 3.0, 4.5]
)  # and of waiting ones: time allowed over time needed
ENDING_TOKENS = 48  # with fewer left, a request cannot make up for a slow step


class SequenceFeatures:
    model_recent_rate: Single
    model_rate: Single
    model_last_was_whole: Single
    lookup_rate: Single
    lookup_chance: Single
    target_confidence: Single
    draft_confidence: Single
    context: Single
    tokens_left: Single
    share_of_longest: Single
    catch_up_price: Single
    tightness: Single
    is_lost: Single
    rule_uses_model: Single


class BatchFeatures:
    batch_size: Single
    queue_length: Single
    kv_use: Single
    verify_latency: Single
    draft_latency: Single
    verify_drift: Single
    draft_drift: Single
    speedup: Single
    hit_rate: Single
    draft_round_cost: Single
    cost_of_doubling: Single
    cost_of_quadrupling: Single
    mean_model_rate: Single
    mean_lookup_chance: Single
    share_lost: Single
    hopeful_prefill: Single
    hopeless_prefill: Single
    longest_prefill: Single
    rule_budget: Single
    rule_rounds: Single
    rule_floor: Single  # the planner's confidence threshold
    # Histograms by slack ratio, of the running requests that are not lost; and of the waiting ones.
    running_by_leeway: Annotated[Float32s, len(SLACK_EDGES) + 1]
    ending_by_leeway: Annotated[Float32s, len(SLACK_EDGES) + 1]
    waiting_by_urgency: Annotated[Float32s, len(URGENCY_EDGES) + 1]


def names_of(features: type) -> tuple[str, ...]:
    """A histogram's bins are numbered."""
    dtype: Any = dtype_of(features)
    return tuple(
        f"{name}_{index}" if dtype[name].shape else name
        for name in dtype.names
        for index in range(math.prod(dtype[name].shape))
    )


SEQUENCE_FEATURES, BATCH_FEATURES = names_of(SequenceFeatures), names_of(BatchFeatures)
_SEQUENCE, _BATCH = dtype_of(SequenceFeatures), dtype_of(BatchFeatures)
_SEQUENCE_WIDTH, _BATCH_WIDTH = len(SEQUENCE_FEATURES), len(BATCH_FEATURES)


@subroutine
def log1p(value: float) -> float:
    """In single precision, which is enough for a feature, and faster."""
    return float(np.log(np.float32(1 + value))) if value else 0.0


@subroutine
def clip(values: Float32s, bound: float) -> None:
    for index in range(len(values)):
        values[index] = min(max(values[index], np.float32(-bound)), np.float32(bound))


@subroutine
def acceptance_rate(hits: float, trials: float, drafter: int, prior_trials: float) -> float:
    usual = USUAL_RATES[drafter]
    return 5 * ((hits + prior_trials * usual) / (trials + prior_trials) - usual)


@subroutine
def _describe_sequence(
    out: SequenceFeatures, seen: ObservationArrays, plan: PlanArrays, index: int, longest: int
) -> None:
    sequence, own = seen.sequences[index], plan.sequences[index]
    main, lookup = sequence.history[MAIN], sequence.history[LOOKUP]
    out.model_recent_rate = acceptance_rate(main.recent_hits, main.recent_trials, MAIN, 2)
    out.model_rate = acceptance_rate(main.hits, main.trials, MAIN, 6)
    out.model_last_was_whole = 2 * main.last_was_whole - 1
    out.lookup_rate = acceptance_rate(lookup.hits, lookup.trials, LOOKUP, 6)
    out.lookup_chance = 4 * seen.acceptance[sequence.band].recorded[match_knot(sequence.lookup_match)] - 1
    out.target_confidence = 2 * sequence.target_confidence - 1
    out.draft_confidence = 2 * sequence.draft_confidence - 1
    out.context = 0.7 * (log1p(sequence.context) - 5)
    out.tokens_left = 0.7 * (log1p(sequence.tokens_left) - 4)
    out.share_of_longest = 2 * sequence.tokens_left / longest - 1
    out.catch_up_price = log1p(10 * catch_up_price(seen.costs[DRAFT], seen.batch[0].rate, sequence))
    out.tightness = 2 / max(own.slack_ratio, 0.5)
    out.is_lost = own.is_lost
    out.rule_uses_model = 2 * own.uses_main - 1


@subroutine
def widened_pass(seen: ObservationArrays, factor: int) -> float:
    """Log of the seconds of a pass with this many tokens for each sequence, over a plain step's."""
    seconds = (
        pass_seconds(seen.profile[TARGET], factor * len(seen.sequences)) + seen.batch[0].attention_seconds
    )
    return math.log(seconds / seen.batch[0].profiled_plain_seconds)


@subroutine
def _describe_batch(out: BatchFeatures, seen: ObservationArrays, plan: PlanArrays) -> None:
    batch, size, averages = seen.batch[0], len(seen.sequences), seen.batch[0].engine.averages
    round_seconds = pass_seconds(seen.profile[DRAFT], size) if seen.profile[DRAFT].exists else 0
    out.batch_size = math.log2(size) / 2 - 1
    out.queue_length = log1p(len(seen.waiting)) / 3
    out.kv_use = batch.kv_use
    out.verify_latency = log1p(1e3 * averages.last_verify_seconds) / 4 - 1
    out.draft_latency = log1p(1e3 * averages.last_draft_seconds) / 4 - 1
    out.verify_drift = math.log(averages.verify_ratio) / 2
    out.draft_drift = math.log(averages.draft_ratio) / 2
    out.speedup = 2 * math.log(averages.speedup)
    out.hit_rate = 5 * (averages.hit_rate - USUAL_RATES[MAIN])
    out.draft_round_cost = math.log(0.01 + round_seconds * averages.draft_ratio / batch.plain_seconds) + 2.5
    out.cost_of_doubling = 3 * widened_pass(seen, 2) - 1
    out.cost_of_quadrupling = 2 * widened_pass(seen, 4) - 1.5
    out.rule_budget = log1p(plan.batch[0].prefill_budget / knee_of(seen))
    out.rule_rounds = plan.batch[0].max_rounds / 2 - 1
    out.rule_floor = 4 * plan.batch[0].threshold - 1


@subroutine
def _describe_running(
    out: BatchFeatures, rows: Array[SequenceFeatures], seen: ObservationArrays, plan: PlanArrays
) -> None:
    size = len(seen.sequences)
    for index, own in enumerate(plan.sequences):
        out.mean_model_rate += rows[index].model_rate / size
        out.mean_lookup_chance += rows[index].lookup_chance / size
        out.share_lost += 2 * own.is_lost / size
        if seen.sequences[index].tokens_left < ENDING_TOKENS:
            out.ending_by_leeway[np.searchsorted(SLACK_EDGES, own.slack_ratio)] += not own.is_lost
        else:
            out.running_by_leeway[np.searchsorted(SLACK_EDGES, own.slack_ratio)] += not own.is_lost
    for index in range(len(SLACK_EDGES) + 1):
        out.running_by_leeway[index] = log1p(out.running_by_leeway[index] / 2)
        out.ending_by_leeway[index] = log1p(out.ending_by_leeway[index] / 2)


@subroutine
def _describe_waiting(out: BatchFeatures, seen: ObservationArrays) -> None:
    hopeful = hopeless = longest = with_targets = 0  # unread tokens
    for prompt in seen.waiting:
        if prompt.is_hopeless:
            hopeless += prompt.unread
            continue
        hopeful, longest = hopeful + prompt.unread, max(longest, prompt.unread)
        if prompt.has_target:  # as if they were read oldest first
            with_targets += prompt.unread
            needed = (1 + with_targets) * seen.costs[TARGET].per_prompt_token
            out.waiting_by_urgency[
                np.searchsorted(URGENCY_EDGES, (prompt.due - seen.batch[0].now) / needed)
            ] += 1
    for index in range(len(URGENCY_EDGES) + 1):
        out.waiting_by_urgency[index] = log1p(out.waiting_by_urgency[index])
    out.hopeful_prefill = log1p(hopeful / knee_of(seen)) / 2
    out.hopeless_prefill = log1p(hopeless / knee_of(seen)) / 3
    out.longest_prefill = log1p(longest / knee_of(seen)) / 2


@compiled
def write_features(flat: Float32s, seen: ObservationArrays, plan: PlanArrays) -> None:
    """Into zeros from `blank_features`, given the planner's plan. Running sequences fill the first slots."""
    size, slots = len(seen.sequences), (len(flat) - _BATCH_WIDTH) // (1 + _SEQUENCE_WIDTH)
    batch: Any = flat[:_BATCH_WIDTH].view(_BATCH)
    rows: Any = flat[_BATCH_WIDTH + slots :].view(_SEQUENCE)
    longest = 0
    for sequence in seen.sequences:
        longest = max(longest, sequence.tokens_left)
    for index in range(size):
        flat[_BATCH_WIDTH + index] = 1
        _describe_sequence(rows[index], seen, plan, index, longest)
    _describe_batch(batch[0], seen, plan)
    _describe_running(batch[0], rows, seen, plan)
    _describe_waiting(batch[0], seen)
    clip(flat[: _BATCH_WIDTH + slots + size * _SEQUENCE_WIDTH], FEATURE_BOUND)


def blank_features(slots: int) -> Float32s:
    """One array: the batch's features, the mask, and each slot's features."""
    return np.zeros(_BATCH_WIDTH + slots * (1 + _SEQUENCE_WIDTH), np.float32)


def split_features(flat: Float32s, slots: int, batch_width: int = _BATCH_WIDTH) -> Arrays:
    end = batch_width + slots
    return {"batch": flat[:batch_width], "mask": flat[batch_width:end], "sequences": flat[end:]}
