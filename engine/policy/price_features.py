"""What an agent that sets prices sees. To add a feature, name it in one of the classes, and give its formula.

Each is a ratio in the server's own units, so that one network can serve any hardware. As in features.py,
the scaling is fixed, and a feature never changes its meaning.
"""

import math
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Float32s, Single, dtype_of
from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.planner import knee_of
from specrl.engine.core.sequences import MAIN
from specrl.engine.costs.curve import DRAFT, TARGET, pass_seconds
from specrl.engine.policy.features import USUAL_RATES, acceptance_rate, clip, names_of, widened_pass

BOUND = 3.0
FEW_TOKENS = 16  # a request with this many behind it is half new, and with this many to go half ending


class SequenceFeatures:
    model_rate: Single
    model_recent_rate: Single
    is_new: Single
    is_ending: Single
    tightness: Single  # the batch's time for a token, against its TPOT target
    lateness: Single  # its own time for a token so far, against that target


class BatchFeatures:
    batch_size: Single
    kv_use: Single
    context: Single
    # Acceptance.
    hit_rate: Single
    speedup: Single
    luck: Single
    # Measured less predicted time.
    verify_drift: Single
    draft_drift: Single
    ragged_drift: Single
    drift_after_change: Single
    # The engine, and its costs.
    sees_logits: Single
    has_drafter: Single
    drafts_blocks: Single
    ragged_charge: Single
    knee: Single
    knee_time: Single
    draft_round_cost: Single
    catch_up_cost: Single
    attention_share: Single
    cost_of_doubling: Single
    cost_of_quadrupling: Single
    # The traffic. But for the queue, these are 0 where no request has a target.
    has_targets: Single
    queue_length: Single
    prompt_length: Single
    prompt_spread: Single
    answer_length: Single
    share_of_cap: Single
    prompt_time: Single
    prefill_load: Single
    burstiness: Single
    ttft_over_reading: Single
    ttft_over_step: Single
    tight_tpot: Single
    tpot_spread: Single


SEQUENCE_FEATURES, BATCH_FEATURES = names_of(SequenceFeatures), names_of(BatchFeatures)
SEQUENCE_WIDTH, BATCH_WIDTH = len(SEQUENCE_FEATURES), len(BATCH_FEATURES)
HAS_TARGETS = BATCH_FEATURES.index("has_targets")
_SEQUENCE, _BATCH = dtype_of(SequenceFeatures), dtype_of(BatchFeatures)


@subroutine
def _log(value: float) -> float:
    return float(np.log(np.float32(max(value, 1e-9))))


@subroutine
def _against(ratio: float) -> float:
    """From -1 to 1, and 0 where the ratio is 1."""
    return (ratio - 1) / (ratio + 1)


@subroutine
def describe_sequence(flat: Float32s, seen: ObservationArrays, index: int) -> None:
    rows: Any = flat.view(_SEQUENCE)
    out, batch, sequence = rows[0], seen.batch[0], seen.sequences[index]
    main, spent = sequence.history[MAIN], max(batch.now - sequence.first_token_at, 0)
    out.model_rate = acceptance_rate(main.hits, main.trials, MAIN, 6)
    out.model_recent_rate = acceptance_rate(main.recent_hits, main.recent_trials, MAIN, 2)
    out.is_new = 2 * FEW_TOKENS / (FEW_TOKENS + sequence.generated) - 0.5
    out.is_ending = 2 * FEW_TOKENS / (FEW_TOKENS + sequence.tokens_left) - 0.5
    out.tightness = out.lateness = 0
    if sequence.slo_tpot < math.inf:
        out.tightness = 2 * _against(2 * len(seen.sequences) / batch.rate / sequence.slo_tpot)
        out.lateness = 3 * _against((spent / sequence.slo_tpot + 1) / max(sequence.generated, 1))
    clip(flat, BOUND)


@subroutine
def _describe_measurements(out: BatchFeatures, seen: ObservationArrays) -> None:
    batch, size = seen.batch[0], len(seen.sequences)
    averages, residuals = batch.engine.averages, batch.engine.residuals
    out.has_targets = batch.has_targets
    out.batch_size = _log(size) / 1.5 - 1.7
    out.queue_length = _log(1 + len(seen.waiting)) / 2
    out.kv_use = 3 * batch.kv_use - 0.2
    out.context = (_log(batch.context / size) - 6) / 1.2
    out.hit_rate = 7 * (averages.hit_rate - USUAL_RATES[MAIN]) * seen.costs[DRAFT].exists
    out.speedup = 3 * _log(averages.speedup) - 1.2
    out.luck = 10 * residuals.luck.mean
    out.verify_drift = 3 * _log(averages.verify_ratio)
    out.draft_drift = _log(averages.draft_ratio / averages.verify_ratio)
    out.ragged_drift = 8 * (residuals.ragged.mean - residuals.even.mean) if residuals.ragged.count else 0
    out.drift_after_change = 20 * residuals.after_change.mean


@subroutine
def _describe_costs(out: BatchFeatures, seen: ObservationArrays) -> None:
    batch, target, draft = seen.batch[0], seen.costs[TARGET], seen.costs[DRAFT]
    out.sees_logits = 2 * batch.engine.traits.sees_logits - 1.5
    out.has_drafter, out.drafts_blocks = 2 * draft.exists - 1.7, 2 * (draft.block > 0) - 0.2
    out.ragged_charge = 8 * batch.engine.traits.ragged_charge
    out.knee = (_log(knee_of(seen)) - 4) / 1.2
    out.knee_time = (_log(knee_of(seen) * target.per_prompt_token / target.seconds[1]) + 0.7) / 0.8
    out.draft_round_cost = out.catch_up_cost = 0
    if draft.exists:
        round_seconds = pass_seconds(draft, len(seen.sequences)) + draft.per_context * batch.context
        out.draft_round_cost = (_log(0.01 + round_seconds / batch.plain_seconds) + 2) / 0.8
        out.catch_up_cost = _log(0.01 + draft.per_prefill_token / target.per_prompt_token) + 2.7
    out.attention_share = 5 * math.sqrt(batch.attention_seconds / batch.profiled_plain_seconds) - 1.2
    out.cost_of_doubling = 5 * widened_pass(seen, 2) - 0.8
    out.cost_of_quadrupling = 2.5 * widened_pass(seen, 4) - 0.9


@subroutine
def _describe_traffic(out: BatchFeatures, seen: ObservationArrays) -> None:
    traffic, target = seen.batch[0].engine.traffic, seen.costs[TARGET]
    step, reading = target.seconds[1], traffic.prompt.mean * target.per_prompt_token
    out.prompt_length = (_log(traffic.prompt.mean / knee_of(seen)) - 2.3) / 1.5
    out.prompt_spread = 3 * (math.sqrt(traffic.log_prompt.variance) - 0.9)
    out.prompt_time = (_log(reading / step) - 1.5) / 1.3
    if traffic.answer.count:
        out.answer_length = _log(traffic.answer.mean) - 4.5
        out.share_of_cap = 2 * traffic.share_of_cap.mean - 0.8
    if traffic.gap.mean:
        out.prefill_load = 5 * min(reading / traffic.gap.mean, 1) - 1
        out.burstiness = 1.5 * _log(0.3 + math.sqrt(traffic.gap.variance) / traffic.gap.mean) - 0.8
    out.ttft_over_reading = out.ttft_over_step = out.tight_tpot = BOUND
    if traffic.log_ttft.count:
        out.ttft_over_reading = (traffic.log_ttft.mean - _log(step + reading) - 3) / 0.8
        out.ttft_over_step = (traffic.log_ttft.mean - _log(step) - 4.7) / 1.2
    if traffic.log_tpot.count:  # of two classes that are equally common, this gives the tighter
        spread = math.sqrt(traffic.log_tpot.variance)
        out.tight_tpot = (traffic.log_tpot.mean - spread - _log(step) - 0.7) / 0.6
        out.tpot_spread = 3 * spread - 1


@subroutine
def describe_batch(flat: Float32s, seen: ObservationArrays) -> None:
    for index in range(BATCH_WIDTH):
        flat[index] = 0
    rows: Any = flat.view(_BATCH)
    _describe_measurements(rows[0], seen)
    _describe_costs(rows[0], seen)
    if seen.batch[0].has_targets and seen.batch[0].engine.traffic.prompt.count:
        _describe_traffic(rows[0], seen)
    clip(flat, BOUND)


@compiled
def write_batch_features(flat: Float32s, seen: ObservationArrays) -> None:
    describe_batch(flat, seen)


@compiled
def write_price_features(flat: Float32s, seen: ObservationArrays) -> None:
    """Into zeros from `blank_price_features`. Running sequences fill the first slots."""
    slots = (len(flat) - BATCH_WIDTH) // (1 + SEQUENCE_WIDTH)
    describe_batch(flat[:BATCH_WIDTH], seen)
    for index in range(len(seen.sequences)):
        flat[BATCH_WIDTH + index], first = 1, BATCH_WIDTH + slots + index * SEQUENCE_WIDTH
        describe_sequence(flat[first : first + SEQUENCE_WIDTH], seen, index)


def blank_price_features(slots: int) -> Float32s:
    """One array: the batch's features, the mask, and each slot's features."""
    return np.zeros(BATCH_WIDTH + slots * (1 + SEQUENCE_WIDTH), np.float32)
