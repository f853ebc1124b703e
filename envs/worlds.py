"""An engine under endless load, paying each sequence its credit."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from specrl.engine.control.features import features
from specrl.engine.control.monitor import PACE_WEIGHT
from specrl.engine.control.observation import Priors
from specrl.engine.control.plan import Controller, Plan
from specrl.engine.control.policy import Policy
from specrl.engine.control.record import StepRecord
from specrl.engine.costs import Floats, Ints
from specrl.engine.interface import Engine
from specrl.engine.requests import Request
from specrl.envs.progress import Savings
from specrl.envs.rewards import credit_prices, measured_credit, outcome_values
from specrl.envs.twin import Machine, Outcome, Twin, TwinObservation, Weather
from specrl.envs.workloads import Targets, Traffic, batch_sizes

TRAINING_BUDGET = 256  # prompt tokens a step, so that the batch keeps up with a load that keeps changing


class World:
    """Credit comes from measured time. `blank` turns choices into plans."""

    def __init__(self, engine: Engine, traffic: Traffic, blank: Policy) -> None:
        self.engine = engine
        self.capacity = engine.max_batch_size
        self._traffic = traffic
        self._blank = blank

    def observe(self) -> NDArray[np.float32]:
        """Features of at least one sequence."""
        self._traffic.feed(self.engine)
        if not (seen := self.engine.observe()):
            self.engine.fill()
            seen = self.engine.observe()
        self.seen = seen
        self.prices = credit_prices(seen, self._blank.objective)
        return features(seen)

    def plan(self, choices: Ints) -> Plan:
        return replace(self._blank.plan(choices, self.seen), prefill_budget=TRAINING_BUDGET)

    def step(self, choices: Ints) -> tuple[StepRecord, Floats]:
        record = self.engine.step(self.seen, self.plan(choices))
        return record, measured_credit(record, self.prices)


class TwinWorld(World):
    """Credit is exact, against what `reference` would have chosen; the machine's speed keeps changing."""

    STEPS_PER_WEATHER = 80
    FEATURE_NOISE = 0.07
    engine: Twin
    seen: TwinObservation

    def __init__(
        self, twin: Twin, traffic: Traffic, blank: Policy, reference: Controller, rng: np.random.Generator
    ) -> None:
        super().__init__(twin, traffic, blank)
        self.reference = reference
        self._rng = rng
        self._profile = twin.priors
        self._shelf_savings = Savings(twin.shelf, twin.priors)
        self._usual_saving = 0.5  # steps saved by a recent token

    def _change_weather(self) -> None:
        """Half the time a neighbour slows one model or both, and the whole machine may be another."""
        twin, rng = self.engine, self._rng
        target, draft = np.exp(rng.uniform(-0.2, 0.9, 2) * (rng.random(2) < 0.4)).tolist()
        twin.change_weather(Weather(target, draft, rng.uniform(0, 0.08), 512 * 2 ** rng.uniform(0, 7)))
        if self._blank.objective == "throughput":  # latency targets are in this machine's seconds
            scale = math.exp(rng.normal(0, 0.4))
            twin.change_machine(Priors(self._profile.costs.scaled(scale, scale), self._profile.calibration))

    def observe(self) -> NDArray[np.float32]:
        if self._rng.random() < 1 / self.STEPS_PER_WEATHER:
            self._change_weather()
        rows = super().observe()
        self._savings = self._shelf_savings.at(self.seen.places)
        # Recordings are replayed many times, and exact feature values would identify a position.
        self._rows = rows + self.FEATURE_NOISE * self._rng.standard_normal(rows.shape, np.float32)
        return self._rows

    def reference_choices(self) -> Ints:
        if isinstance(self.reference, Policy):
            return self.reference.choose(self._rows)
        return self._blank.actions.nearest(self.reference.decide(self.seen))

    def values(self, outcomes: Outcome, *, luck: bool = True) -> Floats:
        """The reward of each what-if for the last observation."""
        # The fewer tokens a step delivers, the less easy stretches differ from hard ones.
        weight = min((self.seen.pace.tokens_per_sequence - 1) / 2, 0.8)
        progress = 1 + weight * (self._savings / self._usual_saving - 1)
        return outcome_values(outcomes, self.seen, self.prices, progress, luck=luck)

    def step_first_of(self, stacked: Ints, *, luck: bool = True) -> tuple[StepRecord, Floats]:
        """Resolve [what-ifs, N, parts] against the same hits, run the first, and return each one's reward."""
        record, outcomes = self.engine.step_first_of(self.seen, self.plan(stacked))
        values = self.values(outcomes, luck=luck)
        # Averaged over the same steps as the rate, so that a recent token is worth 1.
        delivered = np.arange(self._savings.shape[1]) < record.delivered[:, None]
        surplus = float(((self._savings - self._usual_saving) * delivered).sum()) / len(delivered)
        self._usual_saving += PACE_WEIGHT * surplus / self.engine.pace.tokens_per_sequence
        return record, values

    def step(self, choices: Ints) -> tuple[StepRecord, Floats]:
        """A sequence's credit is what the whole batch gained by its choice over the reference's."""
        size = len(choices)
        stacked = np.tile(choices, (size + 1, 1, 1))
        stacked[np.arange(1, size + 1), np.arange(size)] = self.reference_choices()
        record, values = self.step_first_of(stacked)
        return record, values[0] - values[1:]


def twin_worlds(
    machine: Machine,
    requests: Sequence[Request],
    blank: Policy,
    reference: Controller,
    seed: int,
    targets: Targets | None = None,
) -> list[TwinWorld]:
    """Many small batches and a few large ones, so that no load drowns the others' decisions."""
    worlds: list[TwinWorld] = []
    for high in batch_sizes(machine.max_batch_size):
        lows = [max(1, high // 2)] * {1: 5, 2: 4, 4: 3, 8: 2}.get(high, 1)
        if high == machine.max_batch_size > 32:
            lows.append(high)  # a saturated server stays full, which a wide range rarely is
        for low in lows:
            rng = np.random.default_rng([seed, len(worlds)])
            twin = Twin(replace(machine, max_batch_size=high), seed=int(rng.integers(2**32)))
            traffic = Traffic(
                requests, low, high, rng, objective=blank.objective, targets=targets, vary_lengths=True
            )
            worlds.append(TwinWorld(twin, traffic, blank, reference, rng))
    return worlds
