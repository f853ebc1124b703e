"""A user's stable-baselines3 model, or a function from observation to action, as a controller."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Ints
from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Plan
from specrl.engine.errors import InputError
from specrl.engine.policy.actions import BATCH_PARTS, Actions
from specrl.engine.policy.features import Arrays, blank_arrays
from specrl.engine.policy.rules import Rule


@dataclass(frozen=True)
class Agent:
    """It sees `slots` slots whatever the batch."""

    function: Callable[[Arrays], Any]
    actions: Actions
    slots: int
    priors: Priors | None = None

    def act(self, arrays: Arrays) -> Ints:
        return checked_action(self.function(arrays), self.actions.sizes(self.slots))

    @property
    def planner(self) -> Rule:
        return self.actions.rule

    def decide(self, observation: Observation) -> Plan:
        return self.actions.decide(observation, self.act, self.slots)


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
