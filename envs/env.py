"""The Gymnasium environment, around a live engine or its twin."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from specrl.engine.config import EngineConfig
from specrl.engine.control.actions import Actions
from specrl.engine.control.features import BATCH_FEATURES, FEATURE_BOUND, SEQUENCE_FEATURES, features
from specrl.engine.control.observation import Observation, Priors
from specrl.engine.control.record import StepRecord
from specrl.engine.interface import Engine
from specrl.engine.recordings import RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.rewards import check_objective, prices, step_reward
from specrl.envs.twin import Machine, Twin, Weather, replay_request
from specrl.envs.workloads import Targets, Traffic, bundled_prompts

Arrays = dict[str, NDArray[np.float32]]


class DepthEnv(gymnasium.Env[Arrays, NDArray[np.int64]]):
    """One env step is one engine step. docs/training.md describes the spaces and the reward.

    Running sequences fill the first slots, oldest first. Depths for empty slots are ignored, and
    others are lowered to what can be drafted; `info` has those really used.
    """

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        *,
        objective: str = "throughput",
        min_depth: int = 0,
        depth_only: bool = True,
        max_steps: int = 256,
        num_requests: int | None = None,
        slo_ttft: Sequence[float] = (),
        slo_tpot: Sequence[float] = (),
    ) -> None:
        check_objective(objective)
        self.engine = engine
        self._requests = requests
        self._objective = objective
        self._targets = Targets(tuple(slo_ttft), tuple(slo_tpot))
        self._actions = Actions(engine.max_depth, min_depth, depth_only)
        self._max_steps = max_steps
        self._num_requests = num_requests
        slots = engine.max_batch_size
        self.action_space = spaces.MultiDiscrete(self._actions.sizes * slots)
        self.observation_space: spaces.Space[Any] = spaces.Dict(
            batch=spaces.Box(-FEATURE_BOUND, FEATURE_BOUND, (len(BATCH_FEATURES),)),
            mask=spaces.Box(0, 1, (slots,)),
            sequences=spaces.Box(-FEATURE_BOUND, FEATURE_BOUND, (slots * len(SEQUENCE_FEATURES),)),
        )
        self._seen: Observation | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        self.engine.reset()
        if isinstance(self.engine, Twin):
            self.engine.reseed(self.np_random)
        self._traffic = Traffic(
            self._requests,
            1,
            self.engine.max_batch_size,
            self.np_random,
            objective=self._objective,
            targets=self._targets,
            limit=self._num_requests,
        )
        self._steps = 0
        return self._observe(), {}

    def step(self, action: NDArray[np.int64]) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        if not self._seen:
            raise gymnasium.error.ResetNeeded(
                "Call reset() before the first step, and after the work has drained."
            )
        choices = np.asarray(action, np.int64)
        if not self.action_space.contains(choices):
            raise ValueError(f"The action {action} is outside {self.action_space}.")
        at = prices(self._seen, self._objective)
        per_slot = choices.reshape(self.engine.max_batch_size, -1)
        record = self.engine.step(self._seen, self._actions.to_plan(per_slot[: len(self._seen)]))
        self._steps += 1
        observation = self._observe()
        drained = not self._seen
        return (
            observation,
            step_reward(record, at),
            drained,
            not drained and self._steps >= self._max_steps,
            _info(record),
        )

    def _observe(self) -> Arrays:
        self._traffic.feed(self.engine)
        self.engine.fill()
        seen = self._seen = self.engine.observe()
        slots, own = self.engine.max_batch_size, len(SEQUENCE_FEATURES)
        rows = np.zeros((slots, own + len(BATCH_FEATURES)), np.float32)
        if seen:
            rows[: len(seen)] = features(seen)
        mask = (np.arange(slots) < len(seen)).astype(np.float32)
        return {"batch": rows[0, own:].copy(), "mask": mask, "sequences": rows[:, :own].flatten()}

    def close(self) -> None:
        self.engine.reset()


def _info(record: StepRecord) -> dict[str, Any]:
    return {
        "batch_size": len(record.used),
        "depths": record.used,
        "accepted": record.accepted,
        "delivered": record.delivered,
        "step_seconds": record.decode_seconds,
        "wasted_flops": record.wasted_flops,
        "finished": len(record.finished),
    }


def live_env(
    prompts: Sequence[str] | None = None,
    params: SamplingParams | None = None,
    profile_seconds: float = 5.0,
    **settings: Any,
) -> DepthEnv:
    """`settings` holds the fields of EngineConfig, and DepthEnv's keywords."""
    from specrl.engine.load import open_engine

    fields = {key: settings.pop(key) for key in EngineConfig.__dataclass_fields__ if key in settings}
    engine = open_engine(EngineConfig(**fields))
    engine.adopt(Priors(engine.profile(profile_seconds)))
    template = Request((), params or SamplingParams())
    texts = bundled_prompts() if prompts is None else prompts
    requests = [replace(template, prompt_ids=engine.tokenizer.encode_prompt(text)) for text in texts]
    for request in requests:
        engine.check(request)
    return DepthEnv(engine, requests, **settings)


def twin_env(
    recordings: str | os.PathLike[str] | RecordingSet,
    max_batch_size: int = 32,
    max_depth: int = 8,
    **options: Any,
) -> DepthEnv:
    """`recordings` is a run folder, or one from `specrl serve --record`."""
    recorded = recordings if isinstance(recordings, RecordingSet) else RecordingSet.load(Path(recordings))
    twin = Twin(Machine.of(recorded, max_batch_size, max_depth), Weather(jitter=0.03))
    return DepthEnv(twin, [replay_request(recording) for recording in recorded.recordings], **options)
