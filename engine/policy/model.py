"""A stable-baselines3 model as an actor: it is given what it was trained on, and keeps its state."""

import logging
from typing import Any

import numpy as np

from specrl.engine.config import EngineConfig
from specrl.engine.errors import InputError
from specrl.engine.policy.actions import BATCH_PARTS, MOST_CHOICES, ROUNDS, Actions
from specrl.engine.policy.agent import Stateful
from specrl.engine.policy.features import Arrays
from specrl.engine.policy.prices import SEQUENCE_PRICES, Prices
from specrl.engine.policy.wrappers import GIVE_ENV, Normalise, Select, Step, selection_for, steps_between

logger = logging.getLogger(__name__)

_START: tuple[dict[int, Any], Any] = ({}, None)  # an episode's first state


def is_model(controller: Any) -> bool:
    return hasattr(controller, "predict")


def actions_of(model: Any, max_depth: int = EngineConfig.max_depth) -> tuple[Actions | Prices, int]:
    """What a model's actions mean, and its slots. Only choices tell of a `max_depth` of their own."""
    space = getattr(model, "action_space", None)
    sizes, low, high = (np.asarray(getattr(space, name, ())) for name in ("nvec", "low", "high"))
    if sizes.ndim == 1 and len(sizes) > len(BATCH_PARTS) and 2 <= sizes[ROUNDS] <= MOST_CHOICES:
        actions, slots = Actions(int(sizes[ROUNDS]) - 2), (len(sizes) - len(BATCH_PARTS)) // 2
        if np.array_equal(sizes, actions.sizes(slots)):
            return actions, slots
    prices = Prices(max_depth)
    slots = (low.size - prices.size(0)) // len(SEQUENCE_PRICES)
    if slots > 0 and low.shape == (prices.size(slots),) and (low == -1).all() and (high == 1).all():
        return prices, slots
    raise InputError(
        f"This model's action space, {space}, is not specrl's. "
        "Train it on specrl/Live-v1 or specrl/Twin-v1, under no wrapper that changes actions."
    )


class Model(Stateful):
    """`env` has the wrappers of training. It defaults to the model's own, which a zip does not keep."""

    def __init__(self, model: Any, blank: Arrays, env: Any = None) -> None:
        self.model, self.env = model, getattr(model, "env", None) if env is None else env
        self.steps = steps_between(model, self.env, blank)
        _check_statistics(model, self.steps, blank)
        if self.env is None:
            logger.warning(
                "This model has no env, so it is taken to need no wrappers. If it does: %s", GIVE_ENV
            )

    def step(self, arrays: Arrays, state: Any) -> tuple[Any, Any]:
        """The state is each frame stack, by its place among the steps; and the recurrent state."""
        stacks, memory = state or _START
        seen: Any = arrays
        stacked = {}
        for place, step in enumerate(self.steps):
            if isinstance(step, Select):
                seen = step(seen)
            elif isinstance(step, Normalise):
                seen = step.wrapper.normalize_obs(seen)
            else:
                seen = stacked[place] = _pushed(stacks.get(place), seen, step.frames)
        recurrent = {} if memory is None else {"state": memory}
        action, memory = self.model.predict(seen, **recurrent, deterministic=True)
        return action, (stacked, memory)


def _pushed(stack: Any, seen: Any, frames: int) -> Any:
    if isinstance(seen, dict):
        return {key: _pushed(stack and stack[key], array, frames) for key, array in seen.items()}
    earlier = np.zeros(len(seen) * frames, np.float32) if stack is None else stack
    return np.concatenate([earlier[len(seen) :], seen])


def _check_statistics(model: Any, steps: list[Step], blank: Arrays) -> None:
    """Refuses a model that was trained on normalised observations, and has lost the statistics."""
    normalisers = [step for step in steps if isinstance(step, Normalise)]
    if not normalisers and _was_normalised(model, blank):
        raise InputError(
            f"This model was trained under VecNormalize, whose statistics are not in its zip. {GIVE_ENV}"
        )
    # The count of a RunningMeanStd starts just above 0.
    is_new = any(moments.count < 1 for each in normalisers for moments in each.moments.values())
    if is_new and getattr(model, "num_timesteps", 0) > 0:
        raise InputError(
            "This model's VecNormalize is new, and has no statistics to normalise by. "
            "Restore the one from training with `VecNormalize.load(path, env)`."
        )


def _was_normalised(model: Any, blank: Arrays) -> bool:
    """A zip keeps the last observation. On policy it keeps a raw one too, but only under VecNormalize."""
    if not hasattr(model, "replay_buffer"):
        return getattr(model, "_last_original_obs", None) is not None
    last, select = model._last_obs, selection_for(model.observation_space, blank)
    if last is None or select is None or "mask" not in select.keys:
        return False
    mask = last[:, model.observation_space.low == 0] if select.is_flat else last["mask"]
    return not np.isin(mask, (0, 1)).all()
