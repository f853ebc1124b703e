"""An episode: an engine under one load, as the env steps through it."""

from typing import Any, Protocol

from specrl.engine.core.arrays import packed
from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Plan
from specrl.engine.interface import Engine
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.features import Arrays
from specrl.engine.policy.prices import Prices
from specrl.envs.info import InfoArrays, describe_progress, describe_step
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.machine import Machine
from specrl.envs.workload.loads import Feed, Load, Totals


class Episode(Protocol):
    """After `start` or `step`, there is a sequence to decide for, unless it `is_done`."""

    actions: Actions | Prices
    slots: int
    priors: Priors
    machine: Machine | None  # the simulated one; None when live
    is_done: bool

    def start(self, load: Load, drift: Drift, seed: int) -> Arrays:
        """Returns the env's observation. Only the simulator can drift on request."""

    def step(self, action: Any) -> tuple[Arrays, dict[str, Any]]:
        """Takes a checked action or a Plan. Returns the env's observation and `info`."""

    def finish(self) -> Totals:
        """Ends the episode."""

    def observe(self) -> Observation: ...

    def close(self) -> None: ...


class EngineEpisode:
    """On the built-in engine or vLLM."""

    machine: Machine | None = None

    def __init__(self, engine: Engine, actions: Actions | Prices) -> None:
        self.engine, self.actions, self.is_done = engine, actions, False
        self.slots, self.priors = engine.max_batch_size, engine.priors

    def start(self, load: Load, drift: Drift, seed: int) -> Arrays:
        self._feed, self._info = Feed(self.engine, load), InfoArrays.blank(self.slots)
        return self._look()

    def _look(self) -> Arrays:
        """Go on to the next step that has a sequence to decode."""
        feed, engine = self._feed, self.engine
        while feed.load.has_fixed_concurrency or not feed.is_done:
            feed.prepare()
            if len(seen := engine.observe()):
                break
            feed.notice(engine.step(seen, self.actions.rule.idle_plan))
        else:
            seen = engine.observe()
        self._seen, self.is_done = seen, feed.is_done
        arrays, self._plan = self.actions.show(seen, self.slots)
        return arrays

    def step(self, action: Any) -> tuple[Arrays, dict[str, Any]]:
        if not isinstance(action, Plan):
            self.actions.apply(self._seen.arrays, self._plan, action)
            action = Plan.unpack(self._plan)
        self._feed.notice(record := self.engine.step(self._seen, action))
        describe_step(self._info, record.arrays)
        for place, done in enumerate(record.finished):
            self._info.latencies[:, place] = done.ttft, done.tpot
        arrays = self._look()
        describe_progress(self._info, packed(self._feed.totals), self._seen.arrays, self._plan)
        return arrays, self._info.to_dict()

    def finish(self) -> Totals:
        self._feed.close()
        return self._feed.totals

    def observe(self) -> Observation:
        return self._seen

    def close(self) -> None:
        self.engine.reset()
