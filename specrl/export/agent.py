"""`specrl.save_policy`: a stable-baselines3 model as a policy file."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from specrl.agents.task import Task
from specrl.agents.tracing import trace
from specrl.api import policy_file
from specrl.engine.config import EngineConfig
from specrl.engine.errors import InputError
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.features import Arrays
from specrl.engine.policy.file import Policy
from specrl.engine.policy.graph import Graph, features_of
from specrl.engine.policy.model import Model, actions_of, is_model
from specrl.engine.policy.prices import Prices
from specrl.envs.env import StepEnv
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import bundled_recordings
from specrl.envs.workload.requests import batch_sizes
from specrl.envs.workload.scenario import Scenario
from specrl.evaluation.final_check import check_in_simulator, depth_summary

CHECKED_STEPS = 24  # under each load
PRICE_TOLERANCE = 1e-3
TIED_SHARE = 0.002  # of the choices; rounding may settle a near-tie the other way
EFFORT = 200  # tokens at batch 1, behind the mean depths


def save_policy(model: Any, path: str | os.PathLike[str], *, env: Any = None) -> None:
    """`env` has the wrappers of training, for a model that has lost them. It is read, and never stepped."""
    if not is_model(model):
        raise InputError(
            f"save_policy takes a stable-baselines3 model, not {type(model).__name__}. "
            "Give a function to --controller as MODULE:FUNCTION."
        )
    env = getattr(model, "env", None) if env is None else _vectorised(env)
    known = env.get_attr("metadata", 0)[0] if env else {}
    about = known.get("about", {})
    actions, slots = actions_of(model, about.get("max_depth", EngineConfig.max_depth))
    actor = Model(model, actions.blank(slots), env)
    is_simulated = known.get("is_simulated", False)
    task = _task_of(env) if is_simulated else _bundled_task(slots, actions.max_depth)
    graph = _checked_graph(actor, actions, list(_episodes(task, actions)))
    # It can do without logits: their features then stay neutral, and its plans are sound all the same.
    policy = Policy(
        Agent(graph, actions, slots),
        priors=None,
        max_depth=actions.max_depth,
        needs_logits=False,
        objective=env.get_attr("scenario", 0)[0].objective if about else "throughput",
        about=about,
        summary={"algorithm": type(model).__name__, "timesteps": int(getattr(model, "num_timesteps", 0))},
    )
    if is_simulated:  # what `specrl export` gives an engine that cannot run a policy
        every_size = replace(task, scenario=Scenario(max_batch_size=slots))
        depths = depth_summary(check_in_simulator(every_size, {"policy": policy}, about), "policy")
        policy = replace(policy, summary=policy.summary | depths)
    policy.save(policy_file(Path(path)))


def _vectorised(env: Any) -> VecEnv:
    if isinstance(env, gymnasium.Env):
        return DummyVecEnv([lambda: env])
    if not isinstance(env, VecEnv) or vars(env).get("venv", env) is None:
        raise InputError(
            f"env must be a Gymnasium env or a VecEnv around one, and this {type(env).__name__} is not. "
            "Restore normalisation with `VecNormalize.load(path, make_vec_env(...))`."
        )
    return env


def _task_of(env: VecEnv) -> Task:
    episode, requests, scenario = (env.get_attr(name, 0)[0] for name in ("episode", "requests", "scenario"))
    return Task(episode.machine, requests, scenario, EFFORT)


def _bundled_task(slots: int, max_depth: int) -> Task:
    recorded = bundled_recordings()
    texts = [replay_request(recording) for recording in recorded.recordings]
    return Task(Machine.of(recorded, slots, max_depth), texts, Scenario(max_batch_size=slots), EFFORT)


def _episodes(task: Task, actions: Actions | Prices) -> Iterator[list[Arrays]]:
    """Observations under random actions: at the task's load, and at each of some batch sizes."""
    slots = task.machine.max_batch_size
    held = [Scenario((size,), max_batch_size=slots) for size in batch_sizes(slots)]
    for seed, scenario in enumerate([task.scenario, *held]):
        env = StepEnv(SimulatedEpisode(task.machine, actions), task.texts, scenario, max_steps=CHECKED_STEPS)
        env.action_space.seed(seed)
        episode = [env.reset(seed=seed)[0]]
        while not any((result := env.step(env.action_space.sample()))[2:4]):  # until it ends or is cut off
            episode.append(result[0])
        yield episode


def _checked_graph(model: Model, actions: Actions | Prices, episodes: list[list[Arrays]]) -> Graph:
    expected, features = _actions_in(episodes, model), features_of(actions)
    if not np.isfinite(expected).all():
        raise InputError("This model's actions are not finite: its training has diverged. Train it again.")
    try:
        graph = Graph(trace(model, episodes[0][-1]), features, features)
        found = _actions_in(episodes, graph)
    except InputError:
        raise
    except Exception as error:  # the user's own layers, torch's exporter or onnxruntime
        raise InputError(
            f"This model's network cannot be made an ONNX graph: {error}. Build it of torch's usual layers."
        ) from error
    share = np.mean(~np.isclose(found, expected, rtol=0, atol=PRICE_TOLERANCE))
    if share > (0 if isinstance(actions, Prices) else TIED_SHARE):
        raise InputError(
            f"As an ONNX graph this model acts differently, in {share:.1%} of its actions' entries, so "
            "nothing was saved. A graph cannot follow Python's `if` on a tensor's values: use `torch.where`."
        )
    return graph


def _actions_in(episodes: list[list[Arrays]], actor: Model | Graph) -> Any:
    """[steps, entries]"""
    actions = []
    for episode in episodes:
        state = None
        for arrays in episode:
            action, state = actor.step(arrays, state)
            actions.append(action)
    return np.array(actions)
