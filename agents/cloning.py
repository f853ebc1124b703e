"""A controller's decision as an action of the envs, for an agent to imitate."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Float32s, Floats, Ints
from specrl.engine.core.observation import Observation
from specrl.engine.core.plan import UNTRIMMED, Controller, Plan, prefill_budget
from specrl.engine.core.sequences import MAIN
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.agent import Agent, is_action_of
from specrl.engine.policy.file import Policy
from specrl.engine.policy.network import Network
from specrl.engine.policy.prices import Prices
from specrl.engine.policy.rules import Rule

PRICE_LEVELS = (-0.5, 0.5, -1.0, 1.0)  # that the search tries, beside 0
LEAST_GAIN = 1e-6  # in distance; below it an entry stays the planner's
Move = tuple[int | slice, Iterable[float]]  # entries of an action, and the values to try in them


def action_of(controller: Controller, observation: Observation, actions: Actions | Prices, slots: int) -> Any:
    """Exact where these actions can say what the controller does, else the nearest that a search finds."""
    if isinstance(controller, Policy) and not controller.is_plain_at(len(observation)):
        controller = controller.controller_for(observation)
    if (
        isinstance(actions, Prices)
        and (prices := _prices_of(controller, observation, actions, slots)) is not None
    ):
        return prices
    if not isinstance(controller, Agent):
        plan = controller.decide(observation)
    else:
        plan, action = controller.decide_with_action(observation)
        if is_action_of(actions, action, slots) and _mean_the_same(actions, controller):
            return action.clip(-1, 1) if isinstance(actions, Prices) else action
    if isinstance(actions, Actions):
        return _nearest_choices(plan, observation, actions, slots)
    first = actions.size(0)
    places = [*range(first), slice(first, first + slots), slice(first + slots, None)]
    moves: list[Move] = [(place, PRICE_LEVELS) for place in places]
    return _search(plan, observation, actions, slots, np.zeros(actions.size(slots), np.float32), moves)


def _mean_the_same(actions: Actions | Prices, agent: Agent) -> bool:
    if isinstance(actions, Prices):  # what they mean does not depend on the engine's limit
        actions = replace(actions, max_depth=agent.actions.max_depth)
    return actions in (agent.actions, agent.other_actions)


def _prices_of(
    controller: Controller, observation: Observation, prices: Prices, slots: int
) -> Float32s | None:
    """Of a controller that plans by costs at some constants."""
    if isinstance(controller, Network):
        own = controller.act(prices.show(observation, slots)[0])
        constants, of_sequences = controller.prices.constants_at(own), own[controller.prices.size(0) :]
    elif isinstance(controller, Rule) and controller.constants:
        constants, of_sequences = (
            controller.constants,
            np.zeros(prices.size(slots) - prices.size(0), np.float32),
        )
    else:
        return None
    return np.concatenate([prices.entries_for(constants), of_sequences])


def _nearest_choices(plan: Plan, observation: Observation, actions: Actions, slots: int) -> Ints:
    """A depth in an action turns off the trim, so only a sequence that has no trim is given one."""
    action, first = actions.sizes(slots) - 1, len(actions.batch_sizes)
    if _distance(plan, actions.rule.decide(observation), observation) < LEAST_GAIN:
        return action
    untrimmed = np.flatnonzero(_weights(plan) >= UNTRIMMED)
    action[first + untrimmed] = plan.depths[untrimmed].clip(max=actions.max_depth)
    action[first + slots + untrimmed] = plan.drafters[untrimmed]
    moves: list[Move] = [(part, range(size - 1)) for part, size in enumerate(actions.batch_sizes)]
    nearest: Ints = _search(plan, observation, actions, slots, action, moves)
    return nearest


def _search(
    plan: Plan,
    observation: Observation,
    actions: Actions | Prices,
    slots: int,
    start: Any,
    moves: Sequence[Move],
) -> Any:
    """One sweep of coordinate descent, for the action whose plan is nearest to `plan`."""

    def distance(action: Any) -> float:
        return _distance(plan, actions.decide(observation, lambda _: action, slots), observation)

    best, least = start, distance(start)
    for place, values in moves:
        for value in values:
            trial = best.copy()
            trial[place] = value
            if (gap := distance(trial)) < least - LEAST_GAIN:
                best, least = trial, gap
    return best


def _weights(plan: Plan) -> Floats:
    return np.full(len(plan.depths), UNTRIMMED) if plan.weights is None else plan.weights


def _distance(one: Plan, other: Plan, observation: Observation) -> float:
    """A token of mean depth counts as much as a factor of e in the budget. What has no effect is left out."""
    return float(np.abs(_effect(one, observation) - _effect(other, observation)).sum())


def _effect(plan: Plan, observation: Observation) -> Floats:
    rounds = observation.max_depth if plan.max_rounds is None else plan.max_rounds
    depths = np.where(plan.drafters == MAIN, np.minimum(plan.depths, rounds), plan.depths)
    of_drafts = np.array([plan.drafters, plan.thresholds, 1 / (1 + _weights(plan))]) * (depths > 0)
    of_prompts = np.log1p([prefill_budget(observation.arrays, plan.arrays), plan.length_penalty or 0])
    has_prompts = len(observation.arrays.waiting) > 0
    of_sequences = np.append(depths, of_drafts) / len(depths)
    return np.concatenate(
        [of_sequences, of_prompts * has_prompts, [rounds * observation.traits.drafts_ahead]]
    )
