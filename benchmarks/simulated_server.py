"""A server of a control folder whose engine is the simulator, and so is its clock by default."""

import math
import time
from dataclasses import asdict, replace

import numpy as np
from prometheus_client import CollectorRegistry

from specrl.engine.control.heartbeat import Description
from specrl.engine.control.replica import Replica
from specrl.engine.control.stretches import Arm
from specrl.engine.control.switchback import Switchback
from specrl.engine.metrics import BaseMetrics
from specrl.engine.policy.guard import Guard
from specrl.engine.policy.names import parse_rule
from specrl.envs.simulator.engine import Simulator


def drifting(mean, seed):
    """Requests a second, by the time: two waves, which between them span a factor of about five."""
    phases = np.random.default_rng(seed).uniform(0, 2 * math.pi, 2)
    return lambda now: (
        mean * math.exp(0.5 * math.sin(now / 20 + phases[0]) + 0.3 * math.sin(now / 3 + phases[1]))
    )


class SimulatedServer:
    """Requests arrive at `rate(now)` a second; or, given a number, that many are always in hand."""

    def __init__(self, machine, texts, folder, load, own="off", drift=None, seed=0, clock=None):
        self.engine, self._texts, self._load = Simulator(machine, drift, seed), texts, load
        self._rng, self._arrival, self._epoch = np.random.default_rng(seed), 0.0, time.time()
        self.switchback = Switchback(Arm(own, Guard(parse_rule(own).complete())), Guard, seed)
        about = {"engine": "twin", "target": "target", "draft": "draft", "traits": asdict(machine.traits)}
        limits = machine.max_depth, machine.max_batch_size
        self.registry = CollectorRegistry()
        self.replica = Replica(
            folder,
            self.switchback,
            lambda: Description(about, machine.traits, *limits, self.engine.costs),
            BaseMetrics(self.registry),
            clock=clock or self.clock,
        )
        self.tokens, self.busy_seconds, self.finished = 0, 0.0, []
        self.replica.sync()

    def clock(self):
        return self._epoch + self.engine.now()

    def _submit(self, arrival):
        self.engine.submit(replace(self._texts[self._rng.integers(len(self._texts))], arrival=arrival))

    def _feed(self, until):
        if not callable(self._load):
            for _ in range(self._load - self.engine.num_requests):
                self._submit(self.engine.now())
            return
        if not self.engine.num_requests:
            self.engine.wait_until(min(self._arrival, until))
        while self._arrival <= self.engine.now():
            self._submit(self._arrival)
            self._arrival += self._rng.exponential(1 / self._load(self._arrival))

    def serve(self, seconds):
        """Then its replica does a round of the thread's work."""
        until = self.engine.now() + seconds
        while self.engine.now() < until:
            self._feed(until)
            if self.engine.num_requests:
                self.switchback.notice(record := self.engine.advance(self.switchback))
                self.tokens += record.tokens
                self.busy_seconds += record.seconds
                self.finished += record.finished
        self.replica.sync()
