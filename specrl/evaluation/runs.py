"""Running controllers under loads, alone or in turns, and keeping what reports need."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Array, dtype_of
from specrl.engine.core.plan import Controller
from specrl.engine.core.record import Finished, StepRecord
from specrl.engine.core.sequences import NUM_DRAFTERS
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.interface import Engine
from specrl.engine.requests import Request
from specrl.envs.workload.loads import Feed, Load, Outcome, Totals
from specrl.envs.workload.requests import size_class

TURN_STEPS, TURN_SECONDS = 4, 0.1  # a turn ends after either
ACCEPTANCE_EDGES = (0.5, 0.65, 0.8, 0.9)  # bands of a sequence's acceptance rate, for the depth map


@dataclass
class _AtSize:
    steps: int = 0
    sequences: int = 0
    verified: Any = field(default_factory=lambda: np.zeros(NUM_DRAFTERS))  # draft tokens, by drafter


@dataclass
class Details:
    """What reports show of a controller's steps."""

    flops: float = 0.0
    wasted_flops: float = 0.0
    tried: Any = field(default_factory=lambda: np.zeros(DEPTH_LIMIT + 1))  # drafts that reached each position
    hit: Any = field(default_factory=lambda: np.zeros(DEPTH_LIMIT + 1))
    by_size: dict[int, _AtSize] = field(default_factory=dict)
    depth_map: dict[tuple[int, int], list[int]] = field(default_factory=dict)  # (size, band): [depths, count]
    timeline: list[tuple[float, int, float]] = field(default_factory=list)  # (time, batch size, mean depth)

    def add(self, record: StepRecord) -> None:
        seen, positions = record.observation, np.arange(DEPTH_LIMIT + 1)[:, None]
        self.flops += record.flops
        self.wasted_flops += record.wasted_flops
        self.tried += (positions < record.tried).sum(1)
        self.hit += (positions < record.accepted).sum(1)
        history, size = seen.history, size_class(len(seen))
        at_size = self.by_size.setdefault(size, _AtSize())
        at_size.steps += 1
        at_size.sequences += len(seen)
        at_size.verified += np.bincount(record.drafters, record.used, NUM_DRAFTERS)
        bands = np.digitize((history["hits"].sum(1) + 1.3) / (history["trials"].sum(1) + 2), ACCEPTANCE_EDGES)
        for band, used in zip(bands.tolist(), record.used.tolist(), strict=True):
            cell = self.depth_map.setdefault((size, band), [0, 0])
            cell[0] += used
            cell[1] += 1
        self.timeline.append((seen.now, len(seen), float(record.used.mean())))

    def acceptance_by_position(self) -> list[float]:
        """Of the drafts that survived to each position, the share accepted there."""
        return [float(hit / tried) for hit, tried in zip(self.hit, self.tried, strict=True) if tried]

    def depth_by_drafter(self) -> list[float]:
        """Mean verified depth."""
        parts = self.by_size.values()
        return list(map(float, np.sum([at.verified for at in parts], 0) / sum(at.sequences for at in parts)))


@dataclass
class Run(Totals):
    """One controller under one load."""

    prompt_tokens: float = 0.0  # that the delivered tokens stand for
    requests: list[Finished] = field(default_factory=list)
    texts: dict[int, list[int]] = field(default_factory=dict)  # token ids by order of submission; live only
    steps: list[tuple[int, float]] = field(default_factory=list)  # (tokens, seconds)
    coverage: dict[Hashable, int] = field(default_factory=dict)  # tokens seen of each text
    verify_seconds: float = 0.0  # measured
    profiled_verify_seconds: float = 0.0
    was_cramped: bool = False  # a full KV cache held requests back

    def outcomes(self, load: Load) -> Array[Outcome]:
        """Of a load that ran to its end. It also puts `requests` in their order of arrival."""
        self.requests.sort(key=lambda done: done.id)
        rows = []
        for request, done in zip(load.requests, self.requests, strict=True):
            first = (request.arrival or 0.0) / load.speed + done.ttft
            rows.append((first, first + done.tpot * (done.generated - 1), done.met_targets))
        return np.array(rows, dtype_of(Outcome))  # type: ignore[return-value]


class Runner:
    """Steps one controller through one load, a turn at a time."""

    def __init__(
        self, engine: Engine, controller: Controller, load: Load, details: Details | None = None
    ) -> None:
        self.engine, self.run, self.details = engine, Run(), details or Details()
        self.feed, self._controller = Feed(engine, load, self.run, self._on_submit), controller
        self._submitted: dict[int, tuple[int, Request]] = {}  # by id, with its place in the order
        self._preemptions_before = engine.preemptions
        engine.load_for(controller)
        if controller.priors is not None:
            engine.adopt(controller.priors)

    def _on_submit(self, request_id: int, request: Request) -> None:
        self._submitted[request_id] = len(self._submitted), request
        self.run.prompt_tokens += len(request.prompt_ids)

    def take_turn(self) -> bool:
        """Returns whether it could do anything: other controllers may hold the whole cache."""
        started = time.monotonic()
        for _ in range(TURN_STEPS):
            with self.engine.turn():
                self.feed.prepare()
                self.feed.notice(record := self.engine.advance(self._controller))
                outputs = record.outputs
            for output in outputs:
                self.run.texts.setdefault(self._submitted[output.id][0], []).extend(output.token_ids)
            size, load = len(record.observation), self.feed.load
            is_blocked = not (size or record.prefill.tokens or len(self.engine.observe()))
            self.run.was_cramped |= is_blocked or (load.fills and size < load.concurrency)
            if size:
                self._keep(record)
            if is_blocked or self.feed.is_done or time.monotonic() - started > TURN_SECONDS:
                break
        return not is_blocked

    def _keep(self, record: StepRecord) -> None:
        run, seen = self.run, record.observation
        self.details.add(record)
        run.steps.append((int(record.delivered.sum()), record.decode_seconds))
        run.requests += record.finished
        run.verify_seconds += record.verify_seconds
        run.profiled_verify_seconds += float(seen.priors.costs.verify_seconds(seen.context, record.used))
        reached = record.first_positions + record.delivered
        for request_id, tokens in zip(seen.ids.tolist(), reached.tolist(), strict=True):
            request = self._submitted[request_id][1]
            text = request.recording or id(request.prompt_ids)  # copies of a request share their prompt
            tokens = min(tokens, len(request.recording)) if request.recording else tokens
            run.coverage[text] = max(tokens, run.coverage.get(text, 0))

    def close(self) -> None:
        self.feed.close()
        self.run.prompt_tokens -= self.feed.unearned_prompt_tokens
        self.run.was_cramped |= self.engine.preemptions > self._preemptions_before


def take_turns(runners: Sequence[Runner], deadline: float = math.inf) -> list[Run]:
    """Interleaves runners, each on its own view of the engine, until `deadline` (on time.monotonic).

    The one with the fewest tokens goes next, so that all write the same part of the text at the same time
    and a slowdown of the machine affects all alike.
    """
    going = list(runners)
    try:
        while going:
            going.sort(key=lambda runner: runner.run.tokens)
            if going[0].run.tokens and time.monotonic() > deadline:
                break
            next((runner for runner in going if runner.take_turn()), None)
            for runner in [runner for runner in going if runner.feed.is_done]:
                going.remove(runner)
                runner.close()
    finally:
        for runner in going:
            runner.close()
    return [runner.run for runner in runners]


def run_alone(engine: Engine, controller: Controller, load: Load, details: Details | None = None) -> Run:
    return take_turns([Runner(engine, controller, load, details)])[0]
