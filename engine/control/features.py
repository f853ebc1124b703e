"""The one feature function of the env, the twin and the schedulers. All scaling is fixed.

Policy files name the features they read. To change what one means, add it under a new name.
"""

import math

import numpy as np
from numpy.typing import NDArray

from specrl.engine.control.observation import Observation

SEQUENCE_FEATURES = (
    "model_recent_rate",
    "model_rate",
    "lookup_recent_rate",
    "lookup_rate",
    "context",
    "tokens_left",
    "lookup_match",
    "draft_lag",
    "model_last_accepted",
    "lookup_last_accepted",
    "temperature",
    "model_last_was_whole",
    "lookup_last_was_whole",
    "target_confidence",
    "draft_confidence",
    "model_trials",
    "lookup_chance",
    "catch_up_cost",
    "can_draft",
    "share_of_longest",
    "slack",
    "is_pressed",
    "relative_cost",
)
BATCH_FEATURES = (
    "batch_size",
    "share_of_batch",
    "queue_length",
    "kv_use",
    "verify_latency",
    "draft_latency",
    "verify_drift",
    "draft_drift",
    "tokens_per_second",
    "speedup",
    "draft_round_cost",
    "cost_of_doubling",
    "cost_of_quadrupling",
    "mean_model_rate",
    "mean_lookup_chance",
    "share_pressed",
)
FEATURES = SEQUENCE_FEATURES + BATCH_FEATURES
FEATURE_SETS = {
    "full": FEATURES,
    "history": tuple(name for name in FEATURES if not name.endswith("_confidence")),  # needs no logits
}
FEATURE_BOUND = 5.0
PAYBACK_TOKENS = 128  # a text may end well before max_tokens, so catching up must pay within this many

_PRIOR_RATES = np.array([0.65, 0.65, 0.4, 0.4])[:, None]
_PRIOR_TRIALS = np.array([2.0, 6.0, 2.0, 6.0])[:, None]
_PRIOR_HITS = _PRIOR_RATES * _PRIOR_TRIALS
_COUNT_CENTRES = np.array([5.0, 4.0, 1.0, 1.0, 1.0, 0.5])[:, None]  # of log(1 + count)
_COUNT_SCALES = np.array([0.7, 0.7, 1.0, 0.4, 1.0, 1.0])[:, None]
_WIDER = np.array([2, 4])
_POOLED = [FEATURES.index(name) for name in ("model_rate", "lookup_chance", "is_pressed")]


def slack(observation: Observation) -> NDArray[np.float64]:
    """Log of the time to the deadline over plain decoding's time to finish: under 0, drafts are needed."""
    needed = observation.tokens_left * observation.plain_seconds
    ratio = (observation.deadline - observation.now) / needed
    margin: NDArray[np.float64] = np.log(np.minimum(np.maximum(ratio, math.exp(-2)), math.exp(2)))
    return margin


def features(observation: Observation) -> NDArray[np.float32]:
    """[sequences, len(FEATURES)]: each sequence's own features, then the batch's. Most lie in [-2, 2]."""
    size, pace, costs = len(observation), observation.pace, observation.priors.costs
    plain, rate, calibration = observation.plain_seconds, observation.rate, observation.priors.calibration
    out = np.empty((len(FEATURES), size))
    out[:4] = ((observation.hits + _PRIOR_HITS) / (observation.trials + _PRIOR_TRIALS) - _PRIOR_RATES) * 5
    out[4:10] = (np.log1p(observation.counts) - _COUNT_CENTRES) * _COUNT_SCALES
    out[10:15] = observation.levels * 2 - 1
    out[15] = np.log1p(observation.trials[1]) / 2 - 1
    out[16] = [4 * calibration.at(s.temperature).lookup[s.lookup_match] - 1 for s in observation.sequences]
    catch_up = costs.catch_up_seconds(observation.context, observation.draft_lag) * (pace.draft_ratio * rate)
    out[17] = np.log1p(10 * catch_up / np.minimum(observation.tokens_left, PAYBACK_TOKENS))
    out[18] = observation.draft_room > 0
    out[19] = observation.tokens_left * (2 / observation.tokens_left.max()) - 1
    margin = slack(observation)
    out[20] = margin - 2  # 0 without a target, so policies that never saw one are not surprised
    out[21] = abs(margin + 0.5) < 1  # needs drafts, and can still make it
    out[22] = 3 * np.log(observation.relative_cost)

    doubled, quadrupled = (costs.target.curve(size * _WIDER) + observation.reading_seconds).tolist()
    draft_round = float(costs.draft.curve(size)) * pace.draft_ratio if costs.draft else 0.0
    out[23:36] = np.array(
        [
            math.log2(size) / 2 - 1,
            2 / size - 1,
            math.log1p(observation.queue_length) / 3,
            observation.kv_use,
            math.log1p(1e3 * pace.last_verify_seconds) / 4 - 1,
            math.log1p(1e3 * pace.last_draft_seconds) / 4 - 1,
            math.log(pace.verify_ratio) / 2,
            math.log(pace.draft_ratio) / 2,
            math.log(rate) / 4 - 1,
            2 * math.log(pace.speedup),
            math.log(0.01 + draft_round / plain) + 2.5,
            3 * math.log(doubled / observation.profiled_plain_seconds) - 1,
            2 * math.log(quadrupled / observation.profiled_plain_seconds) - 1.5,
        ]
    )[:, None]
    out[36:] = out[_POOLED].sum(1, keepdims=True) / size
    return np.minimum(np.maximum(out.T, -FEATURE_BOUND), FEATURE_BOUND).astype(np.float32, order="C")
