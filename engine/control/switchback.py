"""Decides which controller has each step of a server. This is the engine's side, and it touches no file.

Requests in a batch share a step, so controllers cannot share out the requests. They take turns instead.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specrl.engine.control.state import Trial
from specrl.engine.control.stretches import Arm, Length, Stretch
from specrl.engine.core.arrays import Ints
from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import IDLE, Controller, Plan
from specrl.engine.core.record import StepRecord
from specrl.engine.costs.curve import DRAFT, TARGET
from specrl.engine.policy.guard import Guard
from specrl.engine.policy.network import Network

MOST_PAIRS, MOST_SHADOWED = 256, 8  # that wait for the replica's thread, which a disk can hold up


@dataclass(frozen=True, eq=False)
class Orders:
    baseline: Arm | None = None  # None for the server's own controller
    trial: Trial | None = None
    candidate: Arm | None = None
    network: Network | None = None  # the candidate's, when it explores


class Pair(NamedTuple):
    """The candidate's stretch and the baseline's; or two that explore, with opposite noise."""

    trial: Trial
    first: Stretch
    second: Stretch
    has_targets: bool


class Switchback:
    """A controller. Pass every step's record to `notice`. Another thread may replace `orders`."""

    def __init__(self, own: Arm, guarded: Callable[[Controller], Guard], seed: int | None = None) -> None:
        self.own, self.guarded = own, guarded
        self.orders = self._followed = Orders()
        self.pairs: deque[Pair] = deque(maxlen=MOST_PAIRS)  # that have ended
        self.shadowed: deque[tuple[Observation, Ints]] = deque(maxlen=MOST_SHADOWED)  # with planned depths
        self.carries_over = False  # set by a server whose requests keep a mark of who decided for them
        self._rng = np.random.default_rng(seed)
        self._pair: Pair | None = None
        self._stretches: list[Stretch] = []  # the pair's, then the baseline's until the next pair

    @property
    def baseline(self) -> Arm:
        return self.orders.baseline or self.own

    @property
    def arm(self) -> Arm:
        """For the next step."""
        if self._followed is not (orders := self.orders):
            self._followed, self._stretches = orders, []
        return self._stretches[0].arm if self._stretches else orders.baseline or self.own

    @property
    def guards(self) -> list[Guard]:
        orders = self.orders
        return [arm.guard for arm in (self.own, orders.baseline, orders.candidate) if arm and arm.guard]

    @property
    def fallback(self) -> str | None:
        """Why the baseline's guard has taken over, if it has."""
        guard = self.baseline.guard
        return guard.reason if guard else None

    @property
    def priors(self) -> Priors | None:
        """The costs stay the server's own, so that a switch does not start their fit afresh."""
        return self.own.guard.priors if self.own.guard else None

    @property
    def idle_plan(self) -> Plan:
        guard = self.arm.guard
        return guard.idle_plan if guard else IDLE

    def decide(self, observation: Observation) -> Plan:
        guard = self.arm.guard
        assert guard, "only vLLM has a behaviour of its own"
        return guard.decide(observation)

    def notice(self, record: StepRecord) -> None:
        if guard := self.arm.guard:
            guard.notice(record)
        if (trial := self._followed.trial) is None:
            return
        if self._stretches:
            self._measure(record)
        if self._stretches or not len(record.observation):
            return
        if trial.mode != "shadow":
            self._start_pair(trial, record.observation)
        elif len(self.shadowed) < MOST_SHADOWED:
            self.shadowed.append((record.observation, record.plan.depths if guard else record.used))

    def _measure(self, record: StepRecord) -> None:
        self._stretches[0].add(record)
        if not self._stretches[0].is_over:
            return
        self._stretches.pop(0)
        if self._pair and self._pair.first.is_over and self._pair.second.is_over:
            self.pairs.append(self._pair)
            self._pair = None

    def _start_pair(self, trial: Trial, observation: Observation) -> None:
        orders, has_targets = self._followed, observation.has_targets
        length = Length.at(observation, trial, is_long=has_targets or self.carries_over)
        costs, baseline = observation.arrays.costs.take([TARGET, DRAFT]), orders.baseline or self.own
        assert orders.candidate
        if orders.network:
            deviations = np.array(trial.noise[has_targets])
            noise = (deviations * self._rng.standard_normal(len(deviations))).astype(np.float32)
            first, second = (
                Stretch(Arm(orders.candidate.name, self.guarded(orders.network.shifted(x))), length, costs, x)
                for x in (noise, -noise)
            )
        else:
            first, second = Stretch(orders.candidate, length, costs), Stretch(baseline, length, costs)
        self._pair = Pair(trial, first, second, has_targets)
        self._stretches = [first, second] if self._rng.random() < 0.5 else [second, first]
        if trial.paired_share < 1:
            rest = 2 * sum(length) * (1 / trial.paired_share - 1)
            self._stretches.append(Stretch(baseline, Length(0.0, rest), costs))
