"""What lay between a stable-baselines3 model and our env in training, read off the objects themselves.

Serving must not import a learning library, so classes are known by their names.
"""

import re
from copy import deepcopy
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from specrl.engine.errors import InputError
from specrl.engine.policy.features import FEATURE_BOUND, Arrays

# Wrappers that leave observations and actions as they are, or whose effect their space shows.
_HARMLESS = {
    *("VecMonitor", "VecCheckNan", "Monitor", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker"),
    *("RecordEpisodeStatistics", "FilterObservation", "FlattenObservation"),
}
_ACTING = ("action", "action_masks")  # methods by which a wrapper has a say in the action
GIVE_ENV = "Give `env=`, with the wrappers of training, to the model's `load` or to `save_policy`."


@dataclass(frozen=True)
class Select:
    """Some keys of an observation: as a dict, or `is_flat`, joined in this order."""

    keys: tuple[str, ...]
    is_flat: bool

    def __call__(self, arrays: Arrays) -> Any:
        chosen = {key: arrays[key] for key in self.keys}
        return np.concatenate(list(chosen.values()), -1) if self.is_flat else chosen


@dataclass(frozen=True)
class Normalise:
    wrapper: Any  # the VecNormalize itself, so that the statistics keep pace with the model's weights

    @property
    def moments(self) -> dict[str | None, Any]:
        """The RunningMeanStd of each key that it normalises. A flat observation's key is None."""
        moments = self.wrapper.obs_rms if self.wrapper.norm_obs else {}
        return moments if isinstance(moments, dict) else {None: moments}


@dataclass(frozen=True)
class Stack:
    """The latest `frames` observations end to end, oldest first. Those before the episode are zeros."""

    frames: int


Step = Select | Normalise | Stack


def selection_for(space: Any, blank: Arrays) -> Select | None:
    """How to make an observation of this space out of one like `blank`, if it can be done."""
    if isinstance(parts := getattr(space, "spaces", None), dict):
        fits = all(key in blank and part.shape == blank[key].shape for key, part in parts.items())
        return Select(tuple(parts), False) if fits else None
    # FlattenObservation keeps the keys' order, which is alphabetical. Only the mask has no negative bound.
    if not hasattr(space, "low") or not np.isfinite(space.low).all():
        return None
    is_signed = {key: np.full(array.shape, key != "mask") for key, array in blank.items()}
    choices = (keys for count in range(len(blank)) for keys in combinations(sorted(blank), count + 1))
    selections = (Select(keys, True) for keys in choices)
    return next((each for each in selections if np.array_equal(each(is_signed), space.low < 0)), None)


def steps_between(model: Any, env: Any, blank: Arrays) -> list[Step]:
    """From an observation like `blank` to what the model reads. `env` is a VecEnv, or None if unknown."""
    base, steps = _unwrap(env)
    space = model.observation_space if env is None else base.observation_space
    if strange := [repr(key) for key in _shapes(space) if key not in (None, *blank)]:
        raise InputError(
            f"This model reads the observation key {', '.join(strange)}, which specrl cannot supply. "
            f"Train it on any of {', '.join(map(repr, blank))}."
        )
    if env is not None:
        _check_inner_wrappers(base, blank)
        if (_shapes(env.observation_space), env.action_space) != (
            _shapes(model.observation_space),
            model.action_space,
        ):
            raise InputError(
                "This env's spaces are not the model's. Give one made and wrapped as in training."
            )
    if (select := selection_for(space, blank)) is None:
        remedy = GIVE_ENV if env is None else "Train it on specrl/Live-v1 or specrl/Twin-v1."
        raise InputError(
            f"This model's observation, of shapes {[*_shapes(space).values()]}, is not specrl's, as after "
            f"VecFrameStack or a wrapper of your own. {remedy}"
        )
    return [select, *steps]


def _shapes(space: Any) -> dict[str | None, Any]:
    parts = getattr(space, "spaces", None)
    return {key: part.shape for key, part in (parts if isinstance(parts, dict) else {None: space}).items()}


def _unwrap(env: Any) -> tuple[Any, list[Step]]:
    """The innermost VecEnv, and what the VecEnv wrappers around it do to its observations, in order."""
    if not hasattr(env, "venv"):
        return env, []
    (base, steps), name = _unwrap(env.venv), type(env).__name__
    if name == "VecNormalize":
        steps.append(Normalise(env))
    elif name == "VecFrameStack":
        steps.append(Stack(env.stacked_obs.n_stack))
    elif name == "VecExtractDictObs":
        steps.append(Select((env.key,), True))
    elif name not in _HARMLESS:
        raise _refusal(name)
    return base, steps


def _refusal(name: str) -> InputError:
    return InputError(
        f"This model's env has {name}, which specrl cannot reproduce. It can reproduce VecNormalize, "
        "VecFrameStack, VecExtractDictObs, FilterObservation and FlattenObservation. Train under those; or, "
        "if it changes no observation or action, give the model an env without it (`model.set_env`)."
    )


def _check_inner_wrappers(base: Any, blank: Arrays) -> None:
    """Refuses a Gymnasium wrapper, inside the innermost VecEnv, that does more than select keys."""
    if not hasattr(base, "envs"):  # they are in other processes, which can safely send back only names
        names = re.findall(r"<(\w+)(?=[< ])", base.env_method("__str__", indices=0)[0])[:-1]
        unknown = [name for name in names if name not in _HARMLESS]
        if unknown and any(map(base.has_attr, ("observation", *_ACTING))):
            raise _refusal(f"{' or '.join(unknown)} inside a {type(base).__name__}")
        return
    wrappers = [base.envs[0]]
    while hasattr(wrappers[0], "env"):
        wrappers.insert(0, wrappers[0].env)
    for wrapper in wrappers[1:]:
        if any(hasattr(type(wrapper), name) for name in _ACTING) or not _only_selects(wrapper, blank):
            raise _refusal(type(wrapper).__name__)


def _only_selects(wrapper: Any, blank: Arrays) -> bool:
    """An ObservationWrapper is tried on random numbers. Of any other, only its space can be seen."""
    if not hasattr(type(wrapper), "observation"):
        return _shapes(wrapper.observation_space) == _shapes(wrapper.env.observation_space)
    before, after = (selection_for(each.observation_space, blank) for each in (wrapper.env, wrapper))
    if before is None or after is None:
        return False
    rng = np.random.default_rng(0)
    arrays = {
        key: rng.uniform(-FEATURE_BOUND, FEATURE_BOUND, array.shape).astype(np.float32)
        for key, array in blank.items()
    }
    given, wanted = wrapper.observation(before(deepcopy(arrays))), after(arrays)
    if after.is_flat:
        return np.array_equal(given, wanted)
    return all(np.array_equal(given[key], wanted[key]) for key in after.keys)
