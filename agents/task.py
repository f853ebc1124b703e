"""The loads in the simulator on which rules are tuned and candidates are scored."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from specrl.engine.core.plan import Controller
from specrl.engine.policy.rules import PLANNER
from specrl.engine.requests import Request
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine
from specrl.envs.workload.capacity import REACH, SIMULATED, TUNING, Rigour, find_capacity, first_guess
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import batch_sizes, cycled, resized
from specrl.envs.workload.scenario import Scenario
from specrl.envs.workload.steady import SteadyLoad, Trial

logger = logging.getLogger(__name__)

JOB_TOKENS = 85  # that a job of 128-token answers holds for each place in the batch
EFFORT_PER_ARRIVAL = 6


@dataclass(frozen=True)
class Task:
    """A machine, texts and a scenario. Runs are deterministic, so small differences in score are real.

    `effort` is the tokens behind a score at batch 1; larger batches get more. With an `attainment`,
    a score under arrivals is a capacity.
    """

    machine: Machine
    texts: Sequence[Request]
    scenario: Scenario
    effort: int
    attainment: float | None = None
    drift: Drift = Drift()  # noqa: RUF009 (frozen)
    seed: int = 0  # of the arrivals on which a capacity is found

    @property
    def objective(self) -> str:
        return self.scenario.objective

    @cached_property
    def by_size(self) -> dict[int, Load]:
        """By batch size, a load of fixed concurrency; for makespan, batch jobs."""
        scenario, texts, rng = self.scenario, self.texts, np.random.default_rng(0)
        sizes = set(scenario.concurrency) or set(batch_sizes(scenario.max_batch_size))
        if self.objective == "makespan":  # a job drains through every smaller batch
            sizes |= set(batch_sizes(max(sizes)))
        loads = {}
        for size in sorted(sizes):
            tokens = round(max(self.effort * size**0.5, min(self.effort / 25, 200) * size))
            if self.objective == "makespan":
                loads[size] = scenario.closed_load(texts, size, math.ceil(tokens / (JOB_TOKENS * size)), rng)
            elif self.objective == "goodput":  # short answers, so that enough finish
                short = [
                    resized(r, None, int(rng.integers(24, 96)))
                    for r in cycled(texts, tokens // 24 + 3 * size)
                ]
                loads[size] = Load(
                    [scenario.targets.assign(r, rng) for r in short], size, max(tokens, 100 * size)
                )
            else:
                loads[size] = Load([scenario.targets.assign(text, rng) for text in texts], size, tokens)
        return loads

    def for_throughput(self) -> "Task":
        """A throughput task at fixed concurrency, with this task's lengths."""
        scenario = self.scenario
        texts = (
            scenario.as_traced(self.texts, scenario.trace[: self.arrivals]) if scenario.trace else self.texts
        )
        fixed = Scenario(scenario.concurrency, max_batch_size=scenario.max_batch_size)
        return Task(self.machine, texts, fixed, self.effort)

    @property
    def arrivals(self) -> int:
        count = self.scenario.num_requests or min(max(self.effort // EFFORT_PER_ARRIVAL, 30), 1000)
        return min(count, len(self.scenario.trace) or count)

    def arriving(self, rate: float | None, seed: int = 0) -> Load:
        """An open-loop load at this rate. Each seed draws its own trace rows, texts and targets."""
        rng = np.random.default_rng(seed)
        first_row = int(rng.integers(max(len(self.scenario.trace) - self.arrivals, 0) + 1))
        texts = cycled(self.texts, len(self.texts), int(rng.integers(len(self.texts))))
        return self.scenario.open_load(texts, rate, self.arrivals, seed + 1, first_row)

    def redrawn(self, index: int, rng: np.random.Generator) -> Load:
        """One of `loads` with other arrivals, or with its texts drawn anew."""
        if self.scenario.is_open:
            rates = self.scenario.rates
            return self.arriving(rates[index] if rates else None, int(rng.integers(2**31)))
        load = self.loads[index]
        picks = rng.integers(
            len(load.requests), size=max(len(load.requests), 2 * load.concurrency * load.fills)
        )
        pairs = zip(picks.tolist(), cycled(load.requests, len(picks)), strict=True)
        return replace(
            load, requests=[replace(load.requests[i], arrival=place.arrival) for i, place in pairs]
        )

    @cached_property
    def _at_rate_1(self) -> Load:
        return self.arriving(1.0, self.seed)

    def capacity(self, controller: Controller) -> float:
        """The highest rate that it can keep up. Finite and above 0, so that it can be a rate or a score."""
        return self.search(controller, SIMULATED)[0]

    def search(self, controller: Controller, rigour: Rigour = TUNING) -> tuple[float, SteadyLoad]:
        """The capacity, and a load that was long enough to settle there."""
        assert self.attainment
        episode, load = SimulatedEpisode(self.machine), self._at_rate_1
        guess = first_guess(self.machine.priors.costs, load.requests)
        play = partial(episode.outcomes, controller, drift=self.drift)
        found = find_capacity(play, load, guess, self.attainment, rigour)
        return min(max(found.capacity, guess / REACH), guess * REACH), found.steady

    def trial(self, controller: Controller, steady: SteadyLoad, rate: float) -> Trial:
        outcomes = SimulatedEpisode(self.machine).outcomes(controller, steady.at(rate), self.drift)
        return steady.trial(outcomes, rate)

    def within_reach(self) -> "Task":
        """This task, with a lower attainment if even an idle engine misses too many targets."""
        if not self.attainment:
            return self
        load, guess = self._at_rate_1, first_guess(self.machine.priors.costs, self._at_rate_1.requests)
        ceiling = SimulatedEpisode(self.machine).play(PLANNER, replace(load, speed=guess / REACH)).share_met
        if ceiling > self.attainment + (1 - self.attainment) / 2:
            return self
        logger.warning(
            "Even with no load, only %.0f%% of requests meet their targets. Looser --slo-ttft or --slo-tpot "
            "would leave more to learn.",
            100 * ceiling,
        )
        return replace(self, attainment=0.8 * ceiling) if ceiling > 0.1 else self.at_rates([guess])

    @cached_property
    def loads(self) -> list[Load]:
        """The loads at the scenario's concurrencies or rates."""
        if not self.scenario.is_open:
            return [self.by_size[size] for size in sorted(set(self.scenario.concurrency) or self.by_size)]
        rates: Sequence[float | None] = self.scenario.rates
        return [self.arriving(rate) for rate in rates or [None]]

    def score_at(self, controller: Controller, load: Load) -> float:
        return SimulatedEpisode(self.machine).play(controller, load, self.drift).score(self.objective)

    def scores(self, controller: Controller) -> list[float]:
        """The score at each load; or with an attainment, the capacity alone, from short runs."""
        if self.attainment:
            return [self.search(controller)[0]]
        return [self.score_at(controller, load) for load in self.loads]

    def at_rates(self, rates: Sequence[float], num_requests: int | None = None) -> "Task":
        scenario = replace(self.scenario, rates=rates, num_requests=num_requests)
        return replace(self, scenario=scenario, attainment=None)
