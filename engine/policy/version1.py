"""What version 1 policies and the v0 envs see and choose: each sequence for itself."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from specrl.engine.core.observation import Observation
from specrl.engine.core.plan import DEPTH_LIMIT, Plan
from specrl.engine.core.sequences import MAIN
from specrl.engine.costs.model import Floats, Ints
from specrl.engine.policy.features import Features, View

SEQUENCE_FEATURES = (
    *("model_recent_rate", "model_rate", "lookup_recent_rate", "lookup_rate", "context", "tokens_left"),
    *("lookup_match", "draft_lag", "model_last_accepted", "lookup_last_accepted", "temperature"),
    *("model_last_was_whole", "lookup_last_was_whole", "target_confidence", "draft_confidence"),
    *("model_trials", "lookup_chance", "catch_up_cost", "can_draft", "share_of_longest", "slack"),
    *("is_pressed", "relative_cost"),
)
BATCH_FEATURES = (
    *("batch_size", "share_of_batch", "queue_length", "kv_use", "verify_latency", "draft_latency"),
    *("verify_drift", "draft_drift", "tokens_per_second", "speedup", "draft_round_cost", "cost_of_doubling"),
    *("cost_of_quadrupling", "mean_model_rate", "mean_lookup_chance", "share_pressed"),
)
FEATURES = SEQUENCE_FEATURES + BATCH_FEATURES
WITHOUT_LOGITS = tuple(name for name in FEATURES if not name.endswith("_confidence"))


@dataclass(frozen=True)
class DepthActions:
    """Each sequence picks a depth and, unless `depth_only`, a drafter, a floor and a worth for the trim."""

    max_depth: int = 8
    min_depth: int = 0
    depth_only: bool = False
    floors: tuple[float, ...] = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6)
    worths: tuple[float, ...] = (0.3, 0.75, 1.0, 1.3, 3.0)

    def __post_init__(self) -> None:
        if not 0 <= self.min_depth <= self.max_depth <= DEPTH_LIMIT:
            raise ValueError(f"depths must lie from 0 to {DEPTH_LIMIT}")

    @property
    def sizes(self) -> list[int]:
        """How many choices each part has."""
        depths = self.max_depth - self.min_depth + 1
        return [depths] if self.depth_only else [depths, 2, len(self.floors), len(self.worths)]

    @cached_property
    def _levels(self) -> tuple[Floats, Floats]:
        return np.array(self.floors, float), np.array(self.worths, float)

    def to_plan(self, choices: Ints) -> Plan:
        """`choices` is [N, len(sizes)]."""
        depths = choices[:, 0] + self.min_depth
        if self.depth_only:
            return Plan(depths, np.full(depths.shape, MAIN), np.zeros(depths.shape))
        (floors, worths), (_, drafters, floor_levels, worth_levels) = self._levels, choices.T
        return Plan(depths, drafters, floors[floor_levels], worths[worth_levels])


@dataclass(frozen=True, eq=False)
class DepthNetwork:
    """One small tanh network, shared by all sequences."""

    layers: list[tuple[Features, Features]]  # (weight [out, in], bias [out])
    feature_names: tuple[str, ...]
    actions: DepthActions
    priors = None

    def __post_init__(self) -> None:
        if unknown := set(self.feature_names) - set(FEATURES):
            raise ValueError(f"it reads unknown features: {', '.join(sorted(unknown))}")
        width = len(self.feature_names)
        for weight, bias in self.layers:
            if bias.ndim != 1 or weight.shape != (len(bias), width):
                raise ValueError("its layers do not fit together")
            if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
                raise ValueError("its weights are not finite")
            width = len(bias)
        if not self.layers or width != sum(self.actions.sizes):
            raise ValueError("its last layer does not fit its actions")

    @property
    def needs_logits(self) -> bool:
        return not (self.actions.depth_only and set(self.feature_names) <= set(WITHOUT_LOGITS))

    def choose(self, rows: Features) -> Ints:
        """The most likely choices, [N, parts], for rows of its features."""
        for weight, bias in self.layers[:-1]:
            rows = np.tanh(rows @ weight.T + bias)
        weight, bias = self.layers[-1]
        logits, parts = rows @ weight.T + bias, pairwise(accumulate(self.actions.sizes, initial=0))
        return np.array([logits[:, start:end].argmax(1) for start, end in parts]).T

    def decide(self, observation: Observation) -> Plan:
        return self.actions.to_plan(self.choose(View(observation).rows(self.feature_names)))
