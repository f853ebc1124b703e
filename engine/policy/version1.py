"""The networks of version 1 policy files, in which each sequence chooses for itself."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Array, Float32s, Ints, Single, zeros
from specrl.engine.core.compiler import compiled
from specrl.engine.core.drafting import catch_up_price
from specrl.engine.core.observation import Observation, ObservationArrays
from specrl.engine.core.plan import Plan
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.curve import DEPTH_LIMIT, DRAFT, TARGET
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.features import (
    BATCH_FEATURES,
    FEATURE_BOUND,
    SEQUENCE_FEATURES,
    acceptance_rate,
    log1p,
    names_of,
)
from specrl.engine.policy.layers import linear, packed_layer, tanh, widened
from specrl.engine.policy.rules import OFF
from specrl.engine.policy.version2 import most_likely


class OwnFeatures:
    """Those that only these networks read."""

    lookup_recent_rate: Single
    lookup_match: Single
    draft_lag: Single
    model_last_accepted: Single
    lookup_last_accepted: Single
    temperature: Single
    lookup_last_was_whole: Single
    model_trials: Single
    catch_up_cost: Single
    can_draft: Single
    slack: Single
    is_pressed: Single
    relative_cost: Single
    share_of_batch: Single
    tokens_per_second: Single
    share_pressed: Single


FEATURES = names_of(OwnFeatures) + SEQUENCE_FEATURES + BATCH_FEATURES
_ANY_ACTIONS = Actions(DEPTH_LIMIT)  # these networks read no feature that depends on the planner


@compiled
def _write_own_features(rows: Array[OwnFeatures], seen: ObservationArrays) -> None:
    batch, size, averages, pressed = seen.batch[0], len(rows), seen.batch[0].engine.averages, 0.0
    for index, out in enumerate(rows):
        sequence = seen.sequences[index]
        main, lookup = sequence.history[MAIN], sequence.history[LOOKUP]
        out.lookup_recent_rate = acceptance_rate(lookup.recent_hits, lookup.recent_trials, LOOKUP, 2)
        out.lookup_match = log1p(sequence.lookup_match) - 1
        out.draft_lag = 0.4 * (log1p(sequence.draft_lag) - 1)
        out.model_last_accepted = log1p(main.last_accepted) - 1
        out.lookup_last_accepted = log1p(lookup.last_accepted) - 0.5
        out.temperature = 2 * sequence.temperature - 1
        out.lookup_last_was_whole = 2 * lookup.last_was_whole - 1
        out.model_trials = log1p(main.trials) / 2 - 1
        out.catch_up_cost = log1p(
            10 * averages.draft_ratio * catch_up_price(seen.profile[DRAFT], batch.rate, sequence)
        )
        out.can_draft = sequence.main_room > 0
        # The time to the deadline, over plain decoding's time to finish.
        ratio = (sequence.deadline - batch.now) / (sequence.tokens_left * batch.plain_seconds)
        out.slack = math.log(min(max(ratio, math.exp(-2)), math.exp(2))) - 2
        out.is_pressed = abs(out.slack + 2.5) < 1  # it needs drafts, and can still make it
        pressed += out.is_pressed
        # Its share of a step's time over an equal share: a long context takes more.
        extra = (sequence.context * size - batch.context) * seen.profile[TARGET].per_context
        out.relative_cost = 3 * math.log(
            1 + extra / (batch.profiled_plain_seconds * max(averages.stretch, 1))
        )
        out.share_of_batch = 2 / size - 1
        out.tokens_per_second = math.log(batch.rate) / 4 - 1
    for out in rows:
        out.share_pressed = pressed / size


def feature_rows(observation: Observation) -> Float32s:
    """[N, len(FEATURES)]. A feature of the batch is the same in every row."""
    size = len(observation)
    _write_own_features(own := zeros(OwnFeatures, size), observation.arrays)
    arrays, _ = _ANY_ACTIONS.show(observation, size)
    columns = own.view(np.float32), arrays["sequences"], np.tile(arrays["batch"], size)
    return np.hstack([part.reshape(size, -1) for part in columns]).clip(-FEATURE_BOUND, FEATURE_BOUND)


@dataclass(frozen=True)
class DepthActions:
    """Each sequence picks a depth and, unless `depth_only`, a drafter, a threshold and a weight."""

    max_depth: int = 8
    min_depth: int = 0
    depth_only: bool = False
    thresholds: tuple[float, ...] = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6)
    weights: tuple[float, ...] = (0.3, 0.75, 1.0, 1.3, 3.0)

    def __post_init__(self) -> None:
        if not 0 <= self.min_depth <= self.max_depth <= DEPTH_LIMIT:
            raise ValueError(f"depths must lie from 0 to {DEPTH_LIMIT}")

    @property
    def sizes(self) -> list[int]:
        """How many choices each part has."""
        depths = self.max_depth - self.min_depth + 1
        return [depths] if self.depth_only else [depths, 2, len(self.thresholds), len(self.weights)]

    def to_plan(self, choices: Ints) -> Plan:
        """`choices` is [N, len(sizes)]."""
        depths = choices[:, 0] + self.min_depth
        if self.depth_only:
            return Plan.of_depths(depths)
        _, drafters, thresholds, weights = choices.T
        return Plan(depths, drafters, np.take(self.thresholds, thresholds), np.take(self.weights, weights))

    def to_json(self) -> dict[str, Any]:
        depths = {"max_depth": self.max_depth, "min_depth": self.min_depth, "depth_only": self.depth_only}
        return depths | {"floors": self.thresholds, "worths": self.weights}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "DepthActions":
        fields = dict(data)
        thresholds, weights = (tuple(map(float, fields.pop(key))) for key in ("floors", "worths"))
        return cls(**fields, thresholds=thresholds, weights=weights)


@dataclass(frozen=True, eq=False)
class DepthNetwork:
    """One small tanh network, shared by all sequences."""

    layers: list[tuple[Float32s, Float32s]]  # (weight [out, in], bias [out])
    feature_names: tuple[str, ...]
    actions: DepthActions
    priors, planner = None, OFF  # it leaves the prompts to the engine

    def __post_init__(self) -> None:
        widened(np.zeros((0, len(self.feature_names)), np.float32), self.feature_names, FEATURES)
        width = len(self.feature_names)
        for weight, bias in self.layers:
            if bias.ndim != 1 or weight.shape != (len(bias), width):
                raise ValueError("its layers do not fit together")
            width = len(bias)
        if not self.layers or width != sum(self.actions.sizes):
            raise ValueError("its last layer does not fit its actions")
        self._packed  # noqa: B018 (it checks the weights)

    @cached_property
    def _packed(self) -> list[Float32s]:
        (weight, bias), *later = self.layers
        return [
            packed_layer(*layer) for layer in [(widened(weight, self.feature_names, FEATURES), bias), *later]
        ]

    @property
    def needs_logits(self) -> bool:
        return not self.actions.depth_only or any(name.endswith("_confidence") for name in self.feature_names)

    def choose(self, rows: Float32s) -> Ints:
        """The most likely choices, [N, parts], for rows of all FEATURES."""
        for layer in self._packed[:-1]:
            rows = tanh(linear(rows, layer))
        return most_likely(linear(rows, self._packed[-1]), np.array(self.actions.sizes))

    def decide(self, observation: Observation) -> Plan:
        return self.actions.to_plan(self.choose(feature_rows(observation)))
