"""Agents as controllers: specrl's network, and any function from the envs' observation to their action."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Plan
from specrl.engine.core.planner import SlackRule, advise
from specrl.engine.costs.model import Ints
from specrl.engine.errors import InputError
from specrl.engine.policy.actions import BATCH_PARTS, Actions
from specrl.engine.policy.features import (
    BATCH_FEATURES,
    SEQUENCE_FEATURES,
    Arrays,
    Features,
    arrays_of,
    blank_arrays,
)

TRUNK_WIDTH, SEQUENCE_WIDTH = 64, 32


def layer_shapes(actions: Actions) -> dict[str, tuple[int, int]]:
    """(outputs, inputs). A sequence's hidden layer adds what it makes of the sequence and of the trunk."""
    return {
        "trunk_in": (TRUNK_WIDTH, len(BATCH_FEATURES)),
        "trunk_out": (TRUNK_WIDTH, TRUNK_WIDTH),
        "batch_head": (sum(actions.batch_sizes), TRUNK_WIDTH),
        "from_trunk": (SEQUENCE_WIDTH, TRUNK_WIDTH),
        "from_sequence": (SEQUENCE_WIDTH, len(SEQUENCE_FEATURES)),
        "sequence_head": (sum(actions.sequence_sizes), SEQUENCE_WIDTH),
    }


@dataclass(frozen=True, eq=False)
class Network:
    """A trunk over the batch's features, with a head for the batch and one that all sequences share."""

    weights: dict[str, Features]  # LAYER.weight and LAYER.bias
    actions: Actions
    priors = None

    def __post_init__(self) -> None:
        for name, shape in layer_shapes(self.actions).items():
            if (self.weights[f"{name}.weight"].shape, self.weights[f"{name}.bias"].shape) != (
                shape,
                shape[:1],
            ):
                raise ValueError("its layers do not fit its features and actions")
        if not all(np.isfinite(array).all() for array in self.weights.values()):
            raise ValueError("its weights are not finite")

    @cached_property
    def _batch_parts(self) -> Ints:
        """[parts, most choices]: where each part's logits are. A short part repeats its last."""
        sizes = np.array(self.actions.batch_sizes)[:, None]
        places: Ints = sizes.cumsum(0) - sizes + np.minimum(np.arange(sizes.max()), sizes - 1)
        return places

    def _layer(self, name: str, inputs: Features) -> Features:
        outputs: Features = inputs @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]
        return outputs

    def act(self, arrays: Arrays) -> Ints:
        """The most likely action."""
        slots, size = len(arrays["mask"]), np.count_nonzero(arrays["mask"])
        trunk = np.tanh(self._layer("trunk_out", np.tanh(self._layer("trunk_in", arrays["batch"]))))
        own = self._layer("from_sequence", arrays["sequences"].reshape(slots, -1)[:size])
        logits = self._layer("sequence_head", np.tanh(own + self._layer("from_trunk", trunk)))
        action, depths = np.zeros(len(BATCH_PARTS) + 2 * slots, np.int64), self.actions.sequence_sizes[0]
        action[: len(BATCH_PARTS)] = self._layer("batch_head", trunk)[self._batch_parts].argmax(1)
        by_slot = action[len(BATCH_PARTS) :].reshape(2, slots)
        by_slot[0, :size], by_slot[1, :size] = logits[:, :depths].argmax(1), logits[:, depths:].argmax(1)
        return action

    @property
    def idle_plan(self) -> Plan:
        return SlackRule(self.actions.constants).idle_plan

    def decide(self, observation: Observation) -> Plan:
        advice = advise(observation, self.actions.constants)
        action = self.act(arrays_of(observation, advice, len(observation)))
        return self.actions.to_plan(action, observation, advice)


@dataclass(frozen=True)
class Agent:
    """A user's function or model, which sees `slots` slots whatever the batch."""

    function: Callable[[Arrays], Any]
    actions: Actions
    slots: int
    priors: Priors | None = None

    def act(self, arrays: Arrays) -> Ints:
        return checked_action(self.function(arrays), self.actions.sizes(self.slots))

    @property
    def idle_plan(self) -> Plan:
        return SlackRule(self.actions.constants).idle_plan

    def decide(self, observation: Observation) -> Plan:
        advice = advise(observation, self.actions.constants)
        return self.actions.to_plan(self.act(arrays_of(observation, advice, self.slots)), observation, advice)


def checked_action(action: Any, sizes: Ints) -> Ints:
    choices = np.asarray(action)
    if choices.shape != sizes.shape or choices.dtype.kind not in "iu":
        raise InputError(
            f"An action is {len(sizes)} whole numbers: {len(BATCH_PARTS)} for the batch, then a depth and a "
            f"drafter for each slot. This one has shape {choices.shape} and type {choices.dtype}."
        )
    choices = choices.astype(np.int64, copy=False)
    if np.count_nonzero(wrong := choices.view(np.uint64) >= sizes.view(np.uint64)):  # so is any under 0
        at = int(wrong.argmax())
        raise InputError(f"Entry {at} of the action is {choices[at]}. It must be from 0 to {sizes[at] - 1}.")
    return choices


def limits_of(model: Any) -> dict[str, int]:
    """The engine settings that a stable-baselines3 model's spaces imply."""
    try:
        slots, sizes = model.observation_space["mask"].shape[0], model.action_space.nvec
        max_depth = int(sizes[-1 - slots]) - 2
        fits = np.array_equal(sizes, Actions(max_depth).sizes(slots)) and all(
            model.observation_space[name].shape == array.shape for name, array in blank_arrays(slots).items()
        )
    except (AttributeError, LookupError, TypeError):
        fits = False
    if not fits:
        raise InputError(
            "This model's spaces are not specrl's. Train it on specrl/Live-v1 or specrl/Twin-v1."
        )
    return {"max_batch_size": slots, "max_depth": max_depth}


def agent_for(given: Any, max_batch_size: int, max_depth: int) -> Agent:
    """`given` is a stable-baselines3 model, or a function from the envs' observation to their action."""
    if not hasattr(given, "predict"):
        return Agent(given, Actions(max_depth), max_batch_size)
    slots, its_depth = limits_of(given).values()
    if max_batch_size > slots or max_depth != its_depth:
        raise InputError(
            f"This model was trained with max_batch_size={slots} and max_depth={its_depth}. "
            "Use that depth, and no larger a batch."
        )
    return Agent(lambda arrays: given.predict(arrays, deterministic=True)[0], Actions(max_depth), slots)
