"""The simulator behind the engine interface, a step at a time, for reports that want every step's record."""

import itertools
from dataclasses import replace
from typing import Any

from specrl.engine.core.arrays import Ints, with_row, zeros
from specrl.engine.core.observation import Observation
from specrl.engine.core.plan import Controller
from specrl.engine.core.record import StepRecord
from specrl.engine.interface import Chore
from specrl.engine.requests import Request
from specrl.engine.stepping import SteppingEngine
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.machine import Machine
from specrl.envs.simulator.step import (
    SimulatedRequest,
    admit_prompts,
    estimate_drafts,
    preempt_while_full,
    replay_step,
)


class Simulator(SteppingEngine):
    simulated = True

    def __init__(self, machine: Machine, drift: Drift | None = None, seed: int = 0) -> None:
        super().__init__(machine.priors, machine.max_batch_size, machine.max_depth, machine.traits)
        self.machine = machine
        self.arrays = machine.start(zeros(SimulatedRequest, 0), drift or Drift(), seed)

    def reset(self, max_batch_size: int | None = None) -> None:
        super().reset(max_batch_size)
        self.arrays.state["now"], self._ids = 0.0, itertools.count()

    def load_for(self, controller: Controller) -> None:
        self.arrays.state["capacity"] = self.machine.capacity(controller)

    def describe(self) -> dict[str, Any]:
        return {"engine": "twin", "target": None, "draft": None, "hardware": None}

    def now(self) -> float:
        return float(self.arrays.state["now"].item())

    def wait_until(self, moment: float) -> None:
        self.arrays.state["now"] = max(self.now(), moment)

    def submit(self, request: Request) -> int:
        simulated = self.machine.request_row(request)
        assert request.recording
        arrival = self.now() if request.arrival is None else request.arrival
        sent = replace(request, arrival=arrival - self.machine.front_end_seconds)
        request_id, row = self._enqueue(sent, request.params.max_tokens, request.recording.temperature)
        requests = with_row(self.arrays.requests, row)
        requests[row] = simulated
        self.arrays = self.arrays._replace(requests=requests, positions=self.machine.replays.positions)
        return request_id

    def _estimate(self, observation: Observation) -> None:
        estimate_drafts(self.arrays, observation.arrays)

    def _admit_prompts(self, record: StepRecord) -> None:
        step = record.observation.arrays, record.plan.arrays, record.arrays
        admit_prompts(self.arrays, self.scheduler.queues, self._table.states, *step)

    def _run(self, record: StepRecord, reading: Ints, meanwhile: Chore) -> list[int]:
        meanwhile()
        replay_step(self.arrays, record.observation.arrays, record.plan.arrays, record.arrays)
        ended: list[int] = record.observation.rows[record.has_ended].tolist()
        return ended

    def _prepare(self) -> None:
        if self.machine.cache_tokens:
            preempt_while_full(self.arrays, self.scheduler.queues, self._table.states)
            self.scheduler.refresh()
