"""The v0 envs, as they were released: a depth for each sequence, and a reward of priced tokens and time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from specrl.engine.control.features import FEATURE_BOUND, Arrays, View, plain_slack
from specrl.engine.control.observation import Observation
from specrl.engine.control.record import StepRecord
from specrl.engine.control.version1 import BATCH_FEATURES, FEATURES, SEQUENCE_FEATURES, DepthActions
from specrl.engine.costs import Floats
from specrl.engine.interface import Engine
from specrl.engine.requests import Request
from specrl.envs.rewards import check_objective
from specrl.envs.twin import Twin
from specrl.envs.workloads import Targets

STEPS_PER_LEVEL = 60  # of concurrency, on average
DOUBT = 0.35  # how unsure a sequence's future pace is, in log units
BACKGROUND_WORTH = 0.1  # a request that is safe or lost still frees a slot by finishing


def prices(observation: Observation, objective: str) -> tuple[Floats, float]:
    """What a token is worth to each sequence, and what a second costs: the objective's slopes."""
    size, rate = len(observation), observation.rate
    if objective == "goodput":
        # The chance of meeting a target is taken as a logistic curve in the log of the time to spare.
        margin = plain_slack(observation)
        hoped_speedup = observation.pace.speedup * (1 + 0.5 * (margin < 0.5) * (size > 1))
        chance = 1 / (1 + np.exp(-(margin + np.log(hoped_speedup) - 0.2) / DOUBT))
        at_stake = 4 * chance * (1 - chance) * np.sqrt(32 / np.maximum(observation.tokens_left, 8))
        pace_needed = np.exp(-margin) / observation.plain_seconds  # tokens a second
        worths = at_stake + BACKGROUND_WORTH
        price = float(at_stake @ pace_needed) + BACKGROUND_WORTH * rate
        return worths / worths.mean(), price / float(worths.mean())
    if objective == "makespan" and not observation.queue_length:
        # With nothing queued, the job ends with its longest sequence: the others get a free ride.
        worths = (observation.tokens_left / observation.tokens_left.max()) ** 2 + BACKGROUND_WORTH
        return worths / worths.mean(), rate
    return np.ones(size), rate


class DepthEnv(gymnasium.Env[Arrays, NDArray[np.int64]]):
    """One env step is one engine step.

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
        self._actions = DepthActions(engine.max_depth, min_depth, depth_only)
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
            self.engine.set_drift(self.engine.drift, self.np_random)
        self._supply = itertools.islice(self._draw(), self._num_requests)
        self._change_level()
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
        worths, rate = prices(self._seen, self._objective)
        per_slot = choices.reshape(self.engine.max_batch_size, -1)
        record = self.engine.step(self._seen, self._actions.to_plan(per_slot[: len(self._seen)]))
        self._steps += 1
        observation = self._observe()
        drained = not self._seen
        return (
            observation,
            float(worths @ record.delivered - rate * record.decode_seconds),
            drained,
            not drained and self._steps >= self._max_steps,
            _info(record),
        )

    def _draw(self) -> Iterator[Request]:
        rng = self.np_random
        while True:
            yield self._targets.assign(self._requests[int(rng.integers(len(self._requests)))], rng)

    def _change_level(self) -> None:
        self._level = int(math.exp(self.np_random.uniform(0, math.log(self.engine.max_batch_size + 1))))

    def _feed(self) -> None:
        """The concurrency wanders. A batch job arrives all at once, when the last one has drained."""
        if self.np_random.random() < 1 / STEPS_PER_LEVEL:
            self._change_level()
        wanted = self._level - self.engine.num_requests
        if self._objective == "makespan":
            wanted = 0 if self.engine.num_requests else round(self._level * self.np_random.uniform(1, 2))
        for request in itertools.islice(self._supply, max(wanted, 0)):
            self.engine.submit(request)

    def _observe(self) -> Arrays:
        self._feed()
        self.engine.fill()
        seen = self._seen = self.engine.observe()
        slots, own = self.engine.max_batch_size, len(SEQUENCE_FEATURES)
        rows = np.zeros((slots, own + len(BATCH_FEATURES)), np.float32)
        if seen:
            rows[: len(seen)] = View(seen).rows(FEATURES)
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
