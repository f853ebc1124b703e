"""A user's agent as a controller: whatever maps the envs' observation to their action."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Plan
from specrl.engine.errors import InputError
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.features import Arrays
from specrl.engine.policy.prices import Prices
from specrl.engine.policy.rules import Rule

logger = logging.getLogger(__name__)

ACTION_KINDS: dict[str, type[Actions | Prices]] = {"choices": Actions, "prices": Prices}


def actions_named(name: Any, max_depth: int) -> Actions | Prices:
    if not (isinstance(name, str) and name in ACTION_KINDS):
        raise InputError(f"actions must be 'choices' or 'prices', not {name!r}.")
    return ACTION_KINDS[name](max_depth)


class Stateful(ABC):
    """An actor that may remember. Its caller keeps the state, so that it can serve several engines."""

    @abstractmethod
    def step(self, arrays: Arrays, state: Any) -> tuple[Any, Any]:
        """The action and the next state. An episode's first state is None."""


@dataclass(frozen=True, eq=False)
class Agent:
    """It sees `slots` slots whatever the batch. A larger batch is left to the planner."""

    actor: Stateful | Callable[[Arrays], Any]
    actions: Actions | Prices  # whose observation it sees
    slots: int
    priors: Priors | None = None
    other_actions: Actions | Prices | None = None  # that it may answer with instead
    _states: dict[int, Any] = field(default_factory=dict, init=False, repr=False)  # by episode

    @classmethod
    def of_function(cls, function: Callable[[Arrays], Any], slots: int, max_depth: int) -> "Agent":
        """The function's attribute `actions` is the envs' keyword: it says which observation it gets."""
        actions = actions_named(getattr(function, "actions", "choices"), max_depth)
        other = Actions(max_depth) if isinstance(actions, Prices) else Prices(max_depth)
        return cls(function, actions, slots, other_actions=other)

    @property
    def planner(self) -> Rule:
        return self.actions.rule

    def decide(self, observation: Observation) -> Plan:
        return self.decide_with_action(observation)[0]

    def decide_with_action(self, observation: Observation) -> tuple[Plan, Any]:
        """The action is None where the planner decided."""
        if len(observation) > self.slots:
            _warn_of_larger_batch(self.slots)
            return self.planner.decide(observation), None
        arrays, plan = self.actions.show(observation, self.slots)
        action, actions = self._act(observation, arrays), self.actions
        if self.other_actions and is_action_of(self.other_actions, action, self.slots):
            actions = self.other_actions
        checked: Any = actions.checked(action, self.slots)
        actions.apply(observation.arrays, plan, checked)
        return Plan.unpack(plan), checked

    def _act(self, observation: Observation, arrays: Arrays) -> Any:
        if not isinstance(self.actor, Stateful):
            return self.actor(arrays)
        # Each engine makes its own acceptance model, and a new one when it is reset. So that array stands
        # for the episode, and the state lives as long as it does.
        episode = observation.arrays.acceptance
        if (key := id(episode)) not in self._states:
            self._states[key] = None
            weakref.finalize(episode, self._states.pop, key)
        action, self._states[key] = self.actor.step(arrays, self._states[key])
        return action


def is_action_of(actions: Actions | Prices, action: Any, slots: int) -> bool:
    """By its length and type alone: choices are whole numbers, and prices are floats."""
    size, kinds = (
        (actions.size(slots), "f") if isinstance(actions, Prices) else (len(actions.sizes(slots)), "iu")
    )
    return np.shape(action) == (size,) and np.asarray(action).dtype.kind in kinds


@cache
def _warn_of_larger_batch(slots: int) -> None:
    logger.warning(
        "The agent has %d slots, so `planner` decides the steps of a larger batch. "
        "Train it with a larger max_batch_size, or serve no larger a batch.",
        slots,
    )
