"""An engine under a load, as the env sees it."""

from typing import Protocol

import numpy as np

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Controller, Plan
from specrl.engine.core.planner import SlackRule, advise, is_lost
from specrl.engine.costs.model import Floats, Ints
from specrl.engine.interface import Engine
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.features import Arrays, arrays_of, blank_arrays
from specrl.envs.reward import Tally
from specrl.envs.simulator.engine import Drift, Machine, Simulator
from specrl.envs.workload.loads import Feed, Load, Totals

BY_SLOT = ("depths", "accepted", "delivered")


class Episode(Protocol):
    """After `start` or `step`, there is a sequence to decide for, unless it `is_done`."""

    actions: Actions
    slots: int
    priors: Priors
    machine: Machine | None  # of a twin
    by_slot: Ints  # [BY_SLOT, slots], of the last step
    luck: Floats  # [slots]; see StepRecord

    @property
    def is_done(self) -> bool: ...

    def start(self, load: Load, drift: Drift, seed: int) -> None:
        """Only a twin can drift on request."""

    def arrays(self) -> Arrays: ...

    def observe(self) -> Observation: ...

    def step(self, action: Ints | Plan) -> Tally: ...

    def play(self, controller: Controller, load: Load, drift: Drift = ...) -> Totals:
        """A whole load."""

    def close(self) -> None: ...


class EngineEpisode:
    """Around any engine: the built-in one, vLLM, or the twin in Python."""

    def __init__(self, engine: Engine, actions: Actions) -> None:
        self.engine, self.actions, self.slots, self.priors = (
            engine,
            actions,
            engine.max_batch_size,
            engine.priors,
        )
        self.machine = engine.machine if isinstance(engine, Simulator) else None
        self.by_slot: Ints = np.zeros((len(BY_SLOT), self.slots), np.int64)
        self.luck: Floats = np.zeros(self.slots)

    @property
    def is_done(self) -> bool:
        return self._feed.is_done

    def start(self, load: Load, drift: Drift, seed: int) -> None:
        self._begin(load, drift, seed)
        self._lost, self._counted_seconds = 0, 0.0
        self._look()

    def _begin(self, load: Load, drift: Drift, seed: int) -> None:
        if isinstance(self.engine, Simulator):
            self.engine.set_drift(drift, np.random.default_rng(seed))
        self._feed = Feed(self.engine, load)

    def _look(self) -> None:
        """Go on to the next step that has a sequence to decode."""
        feed, engine = self._feed, self.engine
        while feed.load.has_fixed_concurrency or not feed.is_done:
            feed.prepare()
            if len(seen := engine.observe()):
                self._seen, self._advice = seen, advise(seen, self.actions.constants)
                return
            feed.notice(engine.step(seen, SlackRule(self.actions.constants).idle_plan))
        self._seen = engine.observe()

    def arrays(self) -> Arrays:
        return (
            arrays_of(self._seen, self._advice, self.slots) if len(self._seen) else blank_arrays(self.slots)
        )

    def observe(self) -> Observation:
        return self._seen

    def step(self, action: Ints | Plan) -> Tally:
        seen, totals = self._seen, self._feed.totals
        plan = action if isinstance(action, Plan) else self.actions.to_plan(action, seen, self._advice)
        self._feed.notice(record := self.engine.step(seen, plan))
        self._look()
        self.by_slot[:], self.luck[:] = 0, 0
        self.luck[: len(seen)] = record.luck
        self.by_slot[:, : len(seen)] = record.used, record.accepted, record.delivered
        lost = totals.finished - totals.met + int(self._seen.waiting.is_hopeless.sum())
        lost += int(is_lost(self._seen).sum())
        tally = Tally(
            batch_size=len(seen),
            tokens=int(record.delivered.sum()),
            finished=len(record.finished),
            lost=lost - self._lost,
            busy_seconds=totals.busy_seconds - self._counted_seconds,
            step_seconds=record.decode_seconds,
            draft_seconds=record.draft_seconds,
            verify_seconds=record.verify_seconds,
            flops=record.flops,
            wasted_flops=record.wasted_flops,
        )
        self._lost, self._counted_seconds = lost, totals.busy_seconds
        return tally

    def play(self, controller: Controller, load: Load, drift: Drift = Drift()) -> Totals:  # noqa: B008 (frozen)
        self._begin(load, drift, 0)
        while not (feed := self._feed).is_done:
            feed.prepare()
            feed.notice(self.engine.advance(controller))
        feed.close()
        return feed.totals

    def close(self) -> None:
        self.engine.reset()
