"""What `gymnasium.make` builds, and specrl's own controllers as baselines in it. See docs/python.md."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from specrl.agents.cloning import action_of
from specrl.agents.preparation import effort_for, tune_on_the_spot
from specrl.agents.task import Task
from specrl.agents.tuning import Tuner
from specrl.api import agent_for, read_controller
from specrl.engine.config import EngineConfig
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Controller
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.errors import InputError
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.agent import actions_named
from specrl.engine.policy.file import Policy
from specrl.engine.policy.names import RuleSpec
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.env import StepEnv
from specrl.envs.episode import EngineEpisode
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import at_acceptance, bundled_recordings
from specrl.envs.workload.requests import Targets, bundled_prompts
from specrl.envs.workload.scenario import Scenario
from specrl.scenarios import Place, read_lengths, scenario_for

Numbers = float | Sequence[float]


def _listed(numbers: Numbers | None) -> tuple[Any, ...]:
    return () if numbers is None else tuple(np.atleast_1d(numbers).tolist())


def _scenario(
    max_batch_size: int,
    *,
    concurrency: Numbers | None = None,
    arrivals: Place | None = None,
    rate: Numbers | None = None,
    slo_ttft: Numbers | None = None,
    slo_tpot: Numbers | None = None,
    objective: str | None = None,
    lengths: str | Sequence[int] | None = None,
    **fields: Any,
) -> Scenario:
    """Under arrivals with latency targets, the objective is goodput unless it is named."""
    targets = Targets(_listed(slo_ttft), _listed(slo_tpot))
    scenario = scenario_for(
        arrivals,
        concurrency=_listed(concurrency),
        rates=_listed(rate),
        lengths=read_lengths(lengths),
        objective=objective or ("goodput" if arrivals and targets != Targets() else "throughput"),
        targets=targets,
        max_batch_size=max_batch_size,
        **fields,
    )
    scenario.check()
    return scenario


def _batch_limit(settings: dict[str, Any]) -> int:
    """Pops max_batch_size from the settings. Its default is large enough for the concurrency."""
    return int(
        settings.pop(
            "max_batch_size", max((EngineConfig.max_batch_size, *_listed(settings.get("concurrency"))))
        )
    )


def _take_config(settings: dict[str, Any]) -> EngineConfig:
    limit = _batch_limit(settings)
    fields = {key: settings.pop(key) for key in EngineConfig.__dataclass_fields__ if key in settings}
    return EngineConfig(**fields, max_batch_size=limit)


def _open_live(
    config: EngineConfig, prompts: Sequence[str] | None, params: SamplingParams | None, profile_seconds: float
) -> tuple[LiveEngine, list[Request]]:
    from specrl.engine.load import open_engine

    engine = open_engine(config)
    engine.adopt(Priors(engine.profile(profile_seconds)))
    texts = bundled_prompts() if prompts is None else prompts
    requests = [Request(engine.tokenizer.encode_prompt(text), params or SamplingParams()) for text in texts]
    for request in requests:
        engine.check(request)
    return engine, requests


def _recorded(recordings: Place | RecordingSet | None) -> RecordingSet:
    if recordings is None:
        return bundled_recordings()
    return recordings if isinstance(recordings, RecordingSet) else RecordingSet.load(Path(recordings))


class _NoRendering(InputError, TypeError):
    """stable-baselines3's `make_vec_env` asks for pictures, and does without them only after a TypeError."""


def _refuse_rendering(render_mode: str | None) -> None:
    if render_mode is not None:
        raise _NoRendering(f"These envs draw nothing, so render_mode cannot be {render_mode!r}. Give None.")


def _described(env: StepEnv, about: dict[str, Any]) -> StepEnv:
    """`save_policy` reads these through any wrappers, and from other processes."""
    about = about | {"max_depth": env.episode.actions.max_depth}
    env.metadata = env.metadata | {"about": about, "is_simulated": env.episode.machine is not None}
    return env


def live_env(
    prompts: Sequence[str] | None = None,
    params: SamplingParams | None = None,
    profile_seconds: float = 5.0,
    max_steps: int | None = None,
    render_mode: str | None = None,
    actions: str = "choices",
    **settings: Any,
) -> StepEnv:
    """Builds specrl/Live-v1."""
    _refuse_rendering(render_mode)
    config = _take_config(settings)
    space = actions_named(actions, config.max_depth)
    if settings.get("hide_lengths"):
        raise InputError(
            "hide_lengths is for specrl/Twin-v1: a live answer cannot be made to end. Leave it out."
        )
    if settings.pop("acceptance", None) is not None:
        raise InputError("acceptance is for specrl/Twin-v1: a live drafter has its own. Leave it out.")
    scenario = _scenario(config.max_batch_size, **settings)
    engine, requests = _open_live(config, prompts, params, profile_seconds)
    scenario, requests = scenario.within(engine.max_model_len), scenario.at_lengths(requests)
    env = StepEnv(EngineEpisode(engine, space), requests, scenario, max_steps=max_steps)
    return _described(env, engine.describe())


def simulated_env(
    recordings: Place | RecordingSet | None = None,
    hardware: str | None = None,
    max_depth: int = EngineConfig.max_depth,
    kv_cache_tokens: int | None = None,
    ragged_charge: float | None = None,
    max_steps: int | None = None,
    randomise: bool = False,
    render_mode: str | None = None,
    actions: str = "choices",
    acceptance: float | None = None,
    **settings: Any,
) -> StepEnv:
    """Builds specrl/Twin-v1."""
    _refuse_rendering(render_mode)
    config = EngineConfig(
        max_batch_size=_batch_limit(settings), max_depth=max_depth, kv_cache_tokens=kv_cache_tokens
    )
    scenario = _scenario(config.max_batch_size, **settings)
    recorded = on_hardware(_recorded(recordings), hardware, context=scenario.mean_context)
    recorded = at_acceptance(recorded, acceptance)
    machine = Machine.of(recorded, config.max_batch_size, max_depth, kv_cache_tokens, ragged_charge)
    requests = scenario.at_lengths([replay_request(recording) for recording in recorded.recordings])
    episode = SimulatedEpisode(machine, actions_named(actions, max_depth))
    env = StepEnv(episode, requests, scenario, max_steps=max_steps, randomise=randomise)
    return _described(env, recorded.about)


def baseline(
    controller: Any, env: gymnasium.Env[Any, Any], *, as_action: bool = False
) -> Callable[[Any], Any]:
    """A controller as a function of `env`'s latest observation, whose result `env.step` takes.

    That is its exact plan, or with `as_action` the nearest action of the env's own space.
    A rule with parameters left out is tuned for the env's load first.
    """
    if not isinstance(inner := env.unwrapped, StepEnv):
        raise InputError("A baseline runs in one env made as specrl/Live-v1 or specrl/Twin-v1.")
    episode, chosen = inner.episode, _ready_for(controller, inner)
    if as_action:
        return lambda observation: action_of(chosen, episode.observe(), episode.actions, episode.slots)
    return lambda observation: chosen.decide(episode.observe())


def _ready_for(controller: Any, env: StepEnv) -> Controller:
    episode = env.episode
    named = read_controller(controller, episode.actions.max_depth)
    if isinstance(named, Policy):
        return named
    if not isinstance(named, RuleSpec):
        return agent_for(named, episode.slots, episode.actions.max_depth)
    if rule := named.complete():
        return rule
    if episode.machine:
        return Tuner(Task(episode.machine, env.requests, env.scenario, effort_for(env.requests))).tune(named)
    assert isinstance(episode, EngineEpisode) and isinstance(episode.engine, LiveEngine)
    env.close()
    tuned = tune_on_the_spot(episode.engine, named, env.scenario)
    episode.engine.adopt(episode.priors)
    return tuned
