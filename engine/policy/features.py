"""What an agent sees, each feature by name beside its formula. Scaling is fixed: most lie in [-2, 2].

Policy files name the features they read. To change what one means, add it under a new name.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrl.engine.core.drafting import PAYBACK_TOKENS, catch_up_price
from specrl.engine.core.observation import Observation
from specrl.engine.core.planner import Advice, knee_of
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.model import Floats, Ints

Features = NDArray[np.float32]
Arrays = dict[str, Features]  # an observation of the envs

FEATURE_BOUND = 5.0
USUAL_RATES = (0.65, 0.4)  # of acceptance, by drafter
LEEWAY_EDGES = (0.85, 1.0, 1.2, 1.4, 1.7, 2.0, 2.8)  # between the bins of running requests
URGENCY_EDGES = (1.0, 1.3, 1.75, 2.3, 3.0, 4.5)  # and of waiting ones: time to be read in, over time needed
ENDING_TOKENS = 48  # with fewer left, a request cannot make up for a slow step


class View:
    """An observation, with what several formulas share. Features named `rule_` need its `advice`."""

    advice: Advice

    def __init__(self, seen: Observation, advice: Advice | None = None) -> None:
        self.seen, self.states, self.averages, self.history = (
            seen,
            seen.sequences,
            seen.averages,
            seen.acceptance,
        )
        self._known: dict[str, Any] = {}
        if advice:
            self.advice = advice

    def __getitem__(self, name: str) -> Any:
        if name not in self._known:
            self._known[name] = FORMULAS[name](self)
        return self._known[name]

    def rows(self, names: Sequence[str]) -> Features:
        """[N, len(names)]. A feature of the batch is the same in every row."""
        out = np.empty((len(self.seen), len(names)), np.float32)
        for index, name in enumerate(names):
            out[:, index] = self[name]
        return _bounded(out)

    def row(self, names: Sequence[str]) -> Features:
        return _bounded(np.array([self[name] for name in names], np.float32))

    @cached_property
    def running_counts(self) -> Ints:
        """[not ending and ending, bins of leeway], of the requests that are not lost."""
        leeway, _, is_lost = self.advice.pressure
        bins = len(LEEWAY_EDGES) + 1
        cells = np.searchsorted(LEEWAY_EDGES, leeway) + bins * (self.seen.tokens_left < ENDING_TOKENS)
        return np.bincount(cells[~is_lost], minlength=2 * bins).reshape(2, bins)

    @cached_property
    def waiting_counts(self) -> Ints:
        """By urgency, of the prompts that can still be on time if they are read oldest first."""
        unread, due, is_hopeless, has_target = self.seen.waiting
        counts = has_target & ~is_hopeless
        needed = (1 + unread[counts].cumsum()) * self.seen.costs.target.per_prompt_token
        bins = np.searchsorted(URGENCY_EDGES, (due[counts] - self.seen.now) / needed)
        return np.bincount(bins, minlength=len(URGENCY_EDGES) + 1)


def _bounded(values: Features) -> Features:
    bounded: Features = np.minimum(np.maximum(values, -FEATURE_BOUND), FEATURE_BOUND)
    return bounded


def _rate(hits: Floats, trials: Floats, drafter: int, prior_trials: float) -> Any:
    usual = USUAL_RATES[drafter]
    return 5 * ((hits[:, drafter] + prior_trials * usual) / (trials[:, drafter] + prior_trials) - usual)


def plain_slack(seen: Observation) -> Floats:
    """Log of the time to the deadline over plain decoding's time to finish: under 0, drafts are needed."""
    ratio = (seen.sequences["deadline"] - seen.now) / (seen.tokens_left * seen.plain_seconds)
    margin: Floats = np.log(np.minimum(np.maximum(ratio, math.exp(-2)), math.exp(2)))
    return margin


def _lookup_chance(seen: Observation) -> Any:
    return seen.priors.chances.survival(seen.sequences["band"], LOOKUP, seen.lookup_match[:, None])[:, 0]


def _profiled_catch_up_price(seen: Observation) -> Any:
    seconds = seen.priors.costs.catch_up_seconds(seen.context, seen.draft_lag) * seen.averages.draft_ratio
    return seen.rate * seconds / np.minimum(seen.tokens_left, PAYBACK_TOKENS)


def _draft_round(seen: Observation) -> float:
    """Its seconds over a plain step's."""
    draft = seen.priors.costs.draft
    return float(draft.curve(len(seen))) * seen.averages.draft_ratio / seen.plain_seconds if draft else 0.0


def _widened(seen: Observation, factor: int) -> float:
    """Log of the seconds of a pass with this many tokens for each sequence, over a plain step's."""
    seconds = float(seen.priors.costs.target.curve(factor * len(seen))) + seen.reading_seconds
    return math.log(seconds / seen.profiled_plain_seconds)


def _knees(view: View, tokens: Any) -> float:
    return math.log1p(tokens / knee_of(view.seen))


def _unread(view: View, *, hopeless: bool) -> Ints:
    unread: Ints = view.seen.waiting.unread[view.seen.waiting.is_hopeless == hopeless]
    return unread


def _running(ending: int, leeway_bin: int, view: View) -> float:
    return math.log1p(view.running_counts[ending, leeway_bin] / 2)


def _waiting(urgency_bin: int, view: View) -> float:
    return math.log1p(view.waiting_counts[urgency_bin])


Formula = Callable[[View], Any]

_OF_A_SEQUENCE: dict[str, Formula] = {
    "model_recent_rate": lambda v: _rate(v.history.recent_hits, v.history.recent_trials, MAIN, 2),
    "model_rate": lambda v: _rate(v.history.hits, v.history.trials, MAIN, 6),
    "lookup_recent_rate": lambda v: _rate(v.history.recent_hits, v.history.recent_trials, LOOKUP, 2),
    "lookup_rate": lambda v: _rate(v.history.hits, v.history.trials, LOOKUP, 6),
    "model_last_accepted": lambda v: np.log1p(v.history.last_accepted[:, MAIN]) - 1,
    "lookup_last_accepted": lambda v: np.log1p(v.history.last_accepted[:, LOOKUP]) - 0.5,
    "model_last_was_whole": lambda v: 2 * v.history.last_was_whole[:, MAIN] - 1,
    "lookup_last_was_whole": lambda v: 2 * v.history.last_was_whole[:, LOOKUP] - 1,
    "model_trials": lambda v: np.log1p(v.history.trials[:, MAIN]) / 2 - 1,
    "context": lambda v: 0.7 * (np.log1p(v.seen.context) - 5),
    "relative_cost": lambda v: 3 * np.log(v.seen.relative_cost),
    "tokens_left": lambda v: 0.7 * (np.log1p(v.seen.tokens_left) - 4),
    "share_of_longest": lambda v: 2 * v.seen.tokens_left / v.seen.tokens_left.max() - 1,
    "temperature": lambda v: 2 * v.states["temperature"] - 1,
    "target_confidence": lambda v: 2 * v.states["target_confidence"] - 1,
    "draft_confidence": lambda v: 2 * v.states["draft_confidence"] - 1,
    "lookup_match": lambda v: np.log1p(v.seen.lookup_match) - 1,
    "lookup_chance": lambda v: 4 * _lookup_chance(v.seen) - 1,
    "can_draft": lambda v: v.seen.outlook.room[MAIN] > 0,
    "draft_lag": lambda v: 0.4 * (np.log1p(v.seen.draft_lag) - 1),
    "catch_up_cost": lambda v: np.log1p(10 * _profiled_catch_up_price(v.seen)),
    "catch_up_price": lambda v: np.log1p(10 * catch_up_price(v.seen)),
    "slack": lambda v: plain_slack(v.seen) - 2,  # 0 without a target
    "is_pressed": lambda v: abs(v["slack"] + 2.5) < 1,  # needs drafts, and can still make it
    "tightness": lambda v: 2 / np.maximum(v.advice.pressure.leeway, 0.5),
    "is_lost": lambda v: v.advice.pressure.is_lost,
    "rule_uses_model": lambda v: 2.0 * v.advice.drafts.uses_main - 1,
}
_OF_THE_BATCH: dict[str, Formula] = {
    "batch_size": lambda v: math.log2(len(v.seen)) / 2 - 1,
    "share_of_batch": lambda v: 2 / len(v.seen) - 1,
    "queue_length": lambda v: math.log1p(v.seen.queue_length) / 3,
    "kv_use": lambda v: v.seen.kv_use,
    "verify_latency": lambda v: math.log1p(1e3 * v.averages.last_verify_seconds) / 4 - 1,
    "draft_latency": lambda v: math.log1p(1e3 * v.averages.last_draft_seconds) / 4 - 1,
    "verify_drift": lambda v: math.log(v.averages.verify_ratio) / 2,
    "draft_drift": lambda v: math.log(v.averages.draft_ratio) / 2,
    "tokens_per_second": lambda v: math.log(v.seen.rate) / 4 - 1,
    "speedup": lambda v: 2 * math.log(v.averages.speedup),
    "hit_rate": lambda v: 5 * (v.averages.hit_rate - USUAL_RATES[MAIN]),
    "draft_round_cost": lambda v: math.log(0.01 + _draft_round(v.seen)) + 2.5,
    "cost_of_doubling": lambda v: 3 * _widened(v.seen, 2) - 1,
    "cost_of_quadrupling": lambda v: 2 * _widened(v.seen, 4) - 1.5,
    "mean_model_rate": lambda v: v["model_rate"].sum() / len(v.seen),
    "mean_lookup_chance": lambda v: v["lookup_chance"].sum() / len(v.seen),
    "share_pressed": lambda v: v["is_pressed"].sum() / len(v.seen),
    "share_lost": lambda v: 2 * v["is_lost"].sum() / len(v.seen),
    "hopeful_prefill": lambda v: _knees(v, _unread(v, hopeless=False).sum()) / 2,
    "hopeless_prefill": lambda v: _knees(v, _unread(v, hopeless=True).sum()) / 3,
    "longest_prefill": lambda v: _knees(v, _unread(v, hopeless=False).max(initial=0)) / 2,
    "rule_budget": lambda v: _knees(v, v.advice.budget),
    "rule_rounds": lambda v: v.advice.drafts.rounds / 2 - 1,
    "rule_floor": lambda v: 4 * v.advice.drafts.floor - 1,
}
_HISTOGRAMS: dict[str, Formula] = {
    **{
        f"{name}_by_leeway_{index}": partial(_running, ending, index)
        for ending, name in enumerate(("running", "ending"))
        for index in range(len(LEEWAY_EDGES) + 1)
    },
    **{f"waiting_by_urgency_{index}": partial(_waiting, index) for index in range(len(URGENCY_EDGES) + 1)},
}
FORMULAS = _OF_A_SEQUENCE | _OF_THE_BATCH | _HISTOGRAMS

SEQUENCE_FEATURES = (
    *("model_recent_rate", "model_rate", "model_last_was_whole", "lookup_rate", "lookup_chance"),
    *("target_confidence", "draft_confidence", "context", "tokens_left", "share_of_longest"),
    *("catch_up_price", "tightness", "is_lost", "rule_uses_model"),
)
BATCH_FEATURES = (
    *(
        "batch_size",
        "queue_length",
        "kv_use",
        "verify_latency",
        "draft_latency",
        "verify_drift",
        "draft_drift",
    ),
    *("speedup", "hit_rate", "draft_round_cost", "cost_of_doubling", "cost_of_quadrupling"),
    *("mean_model_rate", "mean_lookup_chance", "share_lost", "hopeful_prefill", "hopeless_prefill"),
    *("longest_prefill", "rule_budget", "rule_rounds", "rule_floor", *_HISTOGRAMS),
)


def blank_arrays(slots: int) -> Arrays:
    sizes = {"batch": len(BATCH_FEATURES), "mask": slots, "sequences": slots * len(SEQUENCE_FEATURES)}
    return {name: np.zeros(size, np.float32) for name, size in sizes.items()}


def arrays_of(seen: Observation, advice: Advice, slots: int) -> Arrays:
    """Running sequences fill the first slots, oldest first."""
    view, arrays = View(seen, advice), blank_arrays(slots)
    arrays["batch"], arrays["mask"][: len(seen)] = view.row(BATCH_FEATURES), 1
    arrays["sequences"].reshape(slots, -1)[: len(seen)] = view.rows(SEQUENCE_FEATURES)
    return arrays
