"""The networks that version 2 policy files brought, which pick among the choices of actions.py."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from specrl.engine.core.arrays import Float32s, Ints
from specrl.engine.core.compiler import allocating, subroutine
from specrl.engine.core.observation import Observation
from specrl.engine.core.plan import Plan
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.features import BATCH_FEATURES, SEQUENCE_FEATURES, Arrays
from specrl.engine.policy.layers import Matrix, linear, packed_layer, tanh, widened
from specrl.engine.policy.rules import Rule

TRUNK_WIDTH, SEQUENCE_WIDTH = 64, 32


class Layers(NamedTuple):
    """Each is [inputs + 1, outputs], with the bias last. A sequence's hidden layer is the sum of two."""

    trunk_in: Matrix
    trunk_out: Matrix
    batch_head: Matrix
    from_trunk: Matrix
    from_sequence: Matrix
    sequence_head: Matrix


def layer_shapes(
    actions: Actions, batch_width: int = len(BATCH_FEATURES), sequence_width: int = len(SEQUENCE_FEATURES)
) -> dict[str, tuple[int, int]]:
    """(outputs, inputs), as they are stored."""
    return {
        "trunk_in": (TRUNK_WIDTH, batch_width),
        "trunk_out": (TRUNK_WIDTH, TRUNK_WIDTH),
        "batch_head": (sum(actions.batch_sizes), TRUNK_WIDTH),
        "from_trunk": (SEQUENCE_WIDTH, TRUNK_WIDTH),
        "from_sequence": (SEQUENCE_WIDTH, sequence_width),
        "sequence_head": (sum(actions.sequence_sizes), SEQUENCE_WIDTH),
    }


@subroutine
def _choose(logits: Float32s, sizes: Ints, choices: Ints) -> None:
    """Each part's most likely choice."""
    first = 0
    for part, size in enumerate(sizes):
        choices[part] = 0
        for choice in range(size):
            if logits[first + choice] > logits[first + choices[part]]:
                choices[part] = choice
        first += size


@allocating
def most_likely(logits: Matrix, sizes: Ints) -> Ints:
    """[N, parts], where each row of `logits` has parts of these sizes, end to end."""
    choices = np.empty((len(logits), len(sizes)), np.int64)
    for row in range(len(logits)):
        _choose(logits[row], sizes, choices[row])
    return choices


@allocating
def _forward(layers: Layers, batch: Matrix, sequences: Matrix, sizes: Ints, slots: int) -> Ints:
    """`sizes` are those of the batch's parts of an action, and then of one sequence's two."""
    trunk = tanh(linear(tanh(linear(batch, layers.trunk_in)), layers.trunk_out))
    hidden, shared = linear(sequences, layers.from_sequence), linear(trunk, layers.from_trunk)
    for row in range(len(hidden)):
        for column in range(hidden.shape[1]):
            hidden[row, column] += shared[0, column]
    logits, parts = linear(tanh(hidden), layers.sequence_head), len(sizes) - 2
    action = np.zeros(parts + 2 * slots, np.int64)
    _choose(linear(trunk, layers.batch_head)[0], sizes[:parts], action)
    for row in range(len(hidden)):
        _choose(logits[row], sizes[parts:], action[parts + row :: slots])
    return action


@dataclass(frozen=True, eq=False)
class ChoiceNetwork:
    """A trunk over the batch's features, with a head for the batch and one that all sequences share."""

    weights: dict[str, Float32s]  # LAYER.weight and LAYER.bias
    actions: Actions
    batch_features: tuple[str, ...] = BATCH_FEATURES  # that it reads
    sequence_features: tuple[str, ...] = SEQUENCE_FEATURES
    priors = None

    def __post_init__(self) -> None:
        shapes = layer_shapes(self.actions, len(self.batch_features), len(self.sequence_features))
        for name, shape in shapes.items():
            if (self.weights[f"{name}.weight"].shape, self.weights[f"{name}.bias"].shape) != (
                shape,
                shape[:1],
            ):
                raise ValueError("its layers do not fit its features and actions")
        self._layers  # noqa: B018 (it checks the features and the weights)

    @property
    def _wide_weights(self) -> dict[str, Float32s]:
        """`weights`, over all the features that there are today."""
        weights = self.weights
        return weights | {
            "trunk_in.weight": widened(weights["trunk_in.weight"], self.batch_features, BATCH_FEATURES),
            "from_sequence.weight": widened(
                weights["from_sequence.weight"], self.sequence_features, SEQUENCE_FEATURES
            ),
        }

    @cached_property
    def _layers(self) -> Layers:
        weights = self._wide_weights
        return Layers(
            *(packed_layer(weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in Layers._fields)
        )

    @cached_property
    def _sizes(self) -> Ints:
        return self.actions.sizes(1)

    def act(self, arrays: Arrays) -> Ints:
        """The most likely action."""
        slots, size = len(arrays["mask"]), np.count_nonzero(arrays["mask"])
        sequences = arrays["sequences"].reshape(slots, -1)[:size]
        return _forward(self._layers, arrays["batch"][None], sequences, self._sizes, slots)

    @property
    def planner(self) -> Rule:
        return self.actions.rule

    def decide(self, observation: Observation) -> Plan:
        return self.actions.decide(observation, self.act, len(observation))
