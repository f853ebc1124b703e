"""The one feature function of the env, the twin and the schedulers. All scaling is fixed.

Policy files name the features they read. To change what one means, add it under a new name.
"""

import math

import numpy as np
from numpy.typing import NDArray

from specrl.engine.control.ledger import LOOKUP, MAIN
from specrl.engine.control.observation import Observation
from specrl.engine.costs import Floats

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

_PRIOR_RATES = np.array([0.65, 0.4])  # by drafter
_RECENT_PRIOR_TRIALS, _PRIOR_TRIALS = 2.0, 6.0
_COUNT_CENTRES = np.array([5.0, 4.0, 1.0, 1.0, 1.0, 0.5])[:, None]  # of log(1 + count)
_COUNT_SCALES = np.array([0.7, 0.7, 1.0, 0.4, 1.0, 1.0])[:, None]
_WIDER = np.array([2, 4])
_POOLED = [FEATURES.index(name) for name in ("model_rate", "lookup_chance", "is_pressed")]


def _rate(hits: Floats, trials: Floats, prior_trials: float) -> Floats:
    """[drafters, N]: smoothed, and centred on the prior."""
    rates: Floats = ((hits + prior_trials * _PRIOR_RATES) / (trials + prior_trials) - _PRIOR_RATES) * 5
    return rates.T


def slack(observation: Observation) -> NDArray[np.float64]:
    """Log of the time to the deadline over plain decoding's time to finish: under 0, drafts are needed."""
    needed = observation.tokens_left * observation.plain_seconds
    ratio = (observation.sequences["deadline"] - observation.now) / needed
    margin: NDArray[np.float64] = np.log(np.minimum(np.maximum(ratio, math.exp(-2)), math.exp(2)))
    return margin


def features(observation: Observation) -> NDArray[np.float32]:
    """[sequences, len(FEATURES)]: each sequence's own features, then the batch's. Most lie in [-2, 2]."""
    size, pace, costs = len(observation), observation.pace, observation.priors.costs
    plain, rate, states = observation.plain_seconds, observation.rate, observation.sequences
    history, recorded = observation.acceptance, observation.priors.chances
    out = np.empty((len(FEATURES), size))
    out[0:4:2] = _rate(history.recent_hits, history.recent_trials, _RECENT_PRIOR_TRIALS)
    out[1:4:2] = _rate(history.hits, history.trials, _PRIOR_TRIALS)
    out[4:8] = observation.context, observation.tokens_left, observation.lookup_match, observation.draft_lag
    out[8:10] = history.last_accepted.T
    out[4:10] = (np.log1p(out[4:10]) - _COUNT_CENTRES) * _COUNT_SCALES
    out[10], out[11:13] = states["temperature"], history.last_was_whole.T
    out[13:15] = states["target_confidence"], states["draft_confidence"]
    out[10:15] = out[10:15] * 2 - 1
    out[15] = np.log1p(history.trials[:, MAIN]) / 2 - 1
    out[16] = 4 * recorded.survival(states["band"], LOOKUP, observation.lookup_match[:, None])[:, 0] - 1
    catch_up = costs.catch_up_seconds(observation.context, observation.draft_lag) * (pace.draft_ratio * rate)
    out[17] = np.log1p(10 * catch_up / np.minimum(observation.tokens_left, PAYBACK_TOKENS))
    out[18] = observation.outlook.room[MAIN] > 0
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
