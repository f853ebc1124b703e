"""The policy's network, which sets prices: `auto`, and what `specrl train` exports.

Its outputs are the batch's prices, and the slopes that give each sequence's prices from that sequence's own
features. So its size does not depend on the batch's, and one draw of noise moves all sequences alike.

It has two branches, each with one hidden layer and an output layer that reads the features too. The first
learns from throughput. While any request has a latency target, the second adds its outputs, and it alone
learns from goodput, which is far noisier.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Annotated, Any, NamedTuple

import numpy as np

from specrl.engine.core.arrays import Array, Float32s, zeros
from specrl.engine.core.compiler import allocating, subroutine, vectorised
from specrl.engine.core.observation import Observation, ObservationArrays, Priors
from specrl.engine.core.plan import Plan, PlanArrays
from specrl.engine.core.settings import Constants
from specrl.engine.policy.features import Arrays
from specrl.engine.policy.layers import tanh_in_place, widened
from specrl.engine.policy.price_features import (
    BATCH_FEATURES,
    BATCH_WIDTH,
    HAS_TARGETS,
    SEQUENCE_FEATURES,
    SEQUENCE_WIDTH,
    describe_batch,
    describe_sequence,
)
from specrl.engine.policy.prices import (
    NUM_CONSTANTS,
    SEQUENCE_PRICES,
    Prices,
    PriceTable,
    plan_at_prices,
    price_sequence,
)
from specrl.engine.policy.rules import Rule

BRANCHES = ("base", "targeted")
WIDTH = 32  # of a hidden layer
FIRST_UNIT = (BATCH_WIDTH // 8 + 1) * 8  # zeros fill the last vector of 8
NUM_SLOPES = len(SEQUENCE_PRICES) * SEQUENCE_WIDTH
NUM_OUTPUTS = NUM_CONSTANTS + NUM_SLOPES
SLOPE_SCALE = 0.25  # so that noise in a slope moves a sequence's price about as far as the batch's


class Layers:
    """One branch's, each [outputs, inputs]. The inputs are the features, a 1 for the bias, and the units."""

    hidden: Annotated[Float32s, WIDTH, FIRST_UNIT]
    output: Annotated[Float32s, NUM_OUTPUTS, FIRST_UNIT + WIDTH]


class NetworkArrays(NamedTuple):
    layers: Array[Layers]
    prices: Array[PriceTable]


@vectorised
def _add_branch(layers: Layers, inputs: Float32s, outputs: Float32s) -> None:
    for unit in range(WIDTH):
        total = np.float32(0)
        for index in range(FIRST_UNIT):
            total += layers.hidden[unit, index] * inputs[index]
        inputs[FIRST_UNIT + unit] = total
    tanh_in_place(inputs[FIRST_UNIT:])
    for output in range(NUM_OUTPUTS):
        total = np.float32(0)
        for index in range(FIRST_UNIT + WIDTH):
            total += layers.output[output, index] * inputs[index]
        outputs[output] += total


@allocating
def forward(layers: Array[Layers], features: Float32s) -> Float32s:
    outputs, inputs = np.zeros(NUM_OUTPUTS, np.float32), np.zeros(FIRST_UNIT + WIDTH, np.float32)
    for index in range(BATCH_WIDTH):
        inputs[index] = features[index]
    inputs[BATCH_WIDTH] = 1
    for branch in range(1 + (features[HAS_TARGETS] > 0)):
        _add_branch(layers[branch], inputs, outputs)
    return outputs


@subroutine
def _sequence_price(outputs: Float32s, features: Float32s, price: int) -> float:
    first, total = NUM_CONSTANTS + price * SEQUENCE_WIDTH, 0.0
    for index in range(SEQUENCE_WIDTH):
        total += outputs[first + index] * features[index]
    return SLOPE_SCALE * total


@allocating
def plan_by_network(
    seen: ObservationArrays, plan: PlanArrays, network: NetworkArrays, features: Float32s
) -> None:
    """It leaves the batch's features in `features`."""
    describe_batch(features, seen)
    outputs, own_features = forward(network.layers, features), np.empty(SEQUENCE_WIDTH, np.float32)
    for index, own in enumerate(plan.sequences):
        describe_sequence(own_features, seen, index)
        weight, threshold = (
            _sequence_price(outputs, own_features, 0),
            _sequence_price(outputs, own_features, 1),
        )
        price_sequence(own, weight, threshold)
    plan_at_prices(seen, plan, network.prices, outputs)


@allocating
def _action(layers: Array[Layers], count: int, batch: Float32s, sequences: Float32s) -> Float32s:
    outputs, slots = forward(layers, batch), len(sequences) // SEQUENCE_WIDTH
    action = np.empty(count + 2 * slots, np.float32)
    for entry in range(count):
        action[entry] = outputs[entry]
    for entry in range(2 * slots):
        features = sequences[entry % slots * SEQUENCE_WIDTH :]
        action[count + entry] = _sequence_price(outputs, features, entry // slots)
    return action


def output_names(constants: Any, sequence_features: tuple[str, ...]) -> list[str]:
    return [*constants, *(f"{price} by {name}" for price in SEQUENCE_PRICES for name in sequence_features)]


@dataclass(frozen=True, eq=False)
class Network:
    weights: dict[str, Float32s]  # BRANCH.LAYER.weight and BRANCH.LAYER.bias
    prices: Prices = field(default_factory=Prices)
    batch_features: tuple[str, ...] = BATCH_FEATURES  # that it reads
    sequence_features: tuple[str, ...] = SEQUENCE_FEATURES
    priors: Priors | None = None

    def __post_init__(self) -> None:
        inputs, outputs = len(self.batch_features), len(self._outputs)
        shapes = {"hidden": (WIDTH, inputs), "output": (outputs, WIDTH + inputs)}
        for branch, (layer, shape) in product(BRANCHES, shapes.items()):
            weight, bias = (self.weights[f"{branch}.{layer}.{part}"] for part in ("weight", "bias"))
            if (weight.shape, bias.shape) != (shape, shape[:1]):
                raise ValueError("its layers do not fit its features and prices")
        self.arrays  # noqa: B018 (it checks the features and the weights)

    @classmethod
    def untrained(cls, seed: int = 0) -> "Network":
        """It is `planner`: only its hidden layers have weights."""
        rng, weights = np.random.default_rng(seed), {}
        for branch, reads in zip(BRANCHES, (HAS_TARGETS, BATCH_WIDTH), strict=True):
            hidden = rng.normal(0, reads**-0.5, (WIDTH, BATCH_WIDTH)) * (np.arange(BATCH_WIDTH) < reads)
            for layer, weight in (
                ("hidden", hidden),
                ("output", np.zeros((NUM_OUTPUTS, WIDTH + BATCH_WIDTH))),
            ):
                weights[f"{branch}.{layer}.weight"] = weight.astype(np.float32)
                weights[f"{branch}.{layer}.bias"] = np.zeros(len(weight), np.float32)
        return cls(weights)

    @property
    def _outputs(self) -> list[str]:
        return output_names(self.prices.ranges, self.sequence_features)

    @cached_property
    def wide_weights(self) -> dict[str, Float32s]:
        """`weights`, with zeros for the features and outputs that have been added since it was saved."""
        units, wide = [str(unit) for unit in range(WIDTH)], dict(self.weights)
        spare = [str(entry) for entry in range(len(self.prices.ranges), NUM_CONSTANTS)]
        known = output_names([*self.prices.ranges, *spare], SEQUENCE_FEATURES)
        if (self.batch_features, self._outputs) == (BATCH_FEATURES, known):
            return wide
        for branch in BRANCHES:
            hidden, output, bias = (
                f"{branch}.{name}" for name in ("hidden.weight", "output.weight", "output.bias")
            )
            wide[hidden] = widened(wide[hidden], self.batch_features, BATCH_FEATURES)
            wide[output] = widened(wide[output], [*units, *self.batch_features], [*units, *BATCH_FEATURES])
            wide[output] = widened(wide[output].T, self._outputs, known).T
            wide[bias] = widened(wide[bias][None], self._outputs, known)[0]
        return wide

    @cached_property
    def arrays(self) -> NetworkArrays:
        layers, weights = zeros(Layers, len(BRANCHES)), self.wide_weights
        for (index, branch), layer in product(enumerate(BRANCHES), ("hidden", "output")):
            weight, bias = (weights[f"{branch}.{layer}.{part}"] for part in ("weight", "bias"))
            packed, units = layers[layer][index], WIDTH * (layer == "output")
            packed[:, :BATCH_WIDTH], packed[:, BATCH_WIDTH] = weight[:, units:], bias
            packed[:, FIRST_UNIT:] = weight[:, :units]
            if not np.isfinite(packed).all():
                raise ValueError("its weights are not finite")
        return NetworkArrays(layers, self.prices.table)

    def shifted(self, offsets: Float32s) -> "Network":
        """With these added to its outputs in every step."""
        bias = (self.weights["base.output.bias"] + offsets).astype(np.float32)
        return replace(self, weights=self.weights | {"base.output.bias": bias})

    def with_constants(self, constants: Constants, *, has_targets: bool) -> "Network":
        """One that is the planner with these constants, for requests with targets or for those without."""
        silenced = BRANCHES[: 1 + has_targets]
        weights = self.weights | {
            name: 0 * self.weights[name]
            for name in (f"{branch}.output.{part}" for branch, part in product(silenced, ("weight", "bias")))
        }
        weights[f"{silenced[-1]}.output.bias"][: len(self.prices.ranges)] = self.prices.entries_for(constants)
        return replace(self, weights=weights)

    def act(self, arrays: Arrays) -> Float32s:
        """Its action in an env of prices."""
        action = _action(self.arrays.layers, len(self.prices.ranges), arrays["batch"], arrays["sequences"])
        return action.clip(-1, 1)

    def decide(self, observation: Observation) -> Plan:
        plan = PlanArrays.blank(len(observation))
        plan_by_network(observation.arrays, plan, self.arrays, np.empty(BATCH_WIDTH, np.float32))
        return Plan.unpack(plan)

    @cached_property
    def idle_plan(self) -> Plan:
        """With nothing to decode there are no features, so its biases set the prices."""
        biases = np.add(*(self.weights[f"{branch}.output.bias"] for branch in BRANCHES))
        return Rule.by_cost(self.prices.constants_at(biases)).idle_plan

    def to_json(self) -> dict[str, Any]:
        features = {"sequence": self.sequence_features, "batch": self.batch_features}
        return {"features": features, **self.prices.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any], weights: dict[str, Float32s]) -> "Network":
        features = data["features"]
        return cls(weights, Prices.from_json(data), tuple(features["batch"]), tuple(features["sequence"]))
