"""Running a controller under a load, on any engine, and summing up what happened."""

import itertools
import math
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from specrl.engine.control.plan import DEPTH_LIMIT, Controller
from specrl.engine.control.record import Finished, StepRecord
from specrl.engine.interface import Engine
from specrl.engine.requests import Request

ACCEPTANCE_EDGES = (0.5, 0.65, 0.8, 0.9)  # bands of a sequence's acceptance rate, for the depth map


@dataclass
class Details:
    """What reports and TensorBoard show. Tuning goes without, which is twice as fast."""

    flops: float = 0.0
    wasted_flops: float = 0.0
    tried: Any = field(default_factory=lambda: np.zeros(DEPTH_LIMIT + 1))  # drafts that reached each position
    hit: Any = field(default_factory=lambda: np.zeros(DEPTH_LIMIT + 1))
    depth_map: dict[tuple[int, int], list[int]] = field(default_factory=dict)  # (size, band): [depths, count]
    # (time, batch size, mean depth, step seconds)
    timeline: list[tuple[float, int, float, float]] = field(default_factory=list)

    def add(self, record: StepRecord) -> None:
        seen, positions = record.observation, np.arange(DEPTH_LIMIT + 1)[:, None]
        self.flops += record.flops
        self.wasted_flops += record.wasted_flops
        self.tried += (positions < record.tried).sum(1)
        self.hit += (positions < record.accepted).sum(1)
        history = seen.acceptance
        bands = np.digitize((history.hits.sum(1) + 1.3) / (history.trials.sum(1) + 2), ACCEPTANCE_EDGES)
        size = 1 << (len(seen) - 1).bit_length()
        for band, used in zip(bands.tolist(), record.used.tolist(), strict=True):
            cell = self.depth_map.setdefault((size, band), [0, 0])
            cell[0] += used
            cell[1] += 1
        self.timeline.append((seen.now, len(seen), float(record.used.mean()), record.decode_seconds))

    def acceptance_by_position(self) -> list[float]:
        """Of the drafts that survived to each position, the share accepted there."""
        return [float(hit / tried) for hit, tried in zip(self.hit, self.tried, strict=True) if tried]

    def depth_by_batch_size(self) -> dict[int, float]:
        """Mean verified depth, batch sizes rounded up to a power of two."""
        sums: dict[int, Any] = {}
        for (size, _), cell in sorted(self.depth_map.items()):
            sums[size] = sums.get(size, 0) + np.array(cell)
        return {size: float(depths / count) for size, (depths, count) in sums.items()}


@dataclass
class Run:
    """One controller under one load."""

    tokens: int = 0
    decode_seconds: float = 0.0  # all of the drafter's work, and none of the target's prefill
    wall_seconds: float = 0.0
    idle_seconds: float = 0.0  # with no request in the engine
    prompt_tokens: float = 0.0  # that the delivered tokens stand for
    finished: list[Finished] = field(default_factory=list)
    texts: dict[int, list[int]] = field(default_factory=dict)  # token ids by order of submission; live only
    steps: list[tuple[int, float]] = field(default_factory=list)  # (tokens, seconds)
    details: Details | None = None
    coverage: dict[Hashable, int] = field(default_factory=dict)  # tokens seen of each text; only with details
    verify_seconds: float = 0.0  # measured; like the next, kept only with details
    profiled_verify_seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.decode_seconds

    @property
    def share_met(self) -> float:
        return sum(done.met_targets for done in self.finished) / max(len(self.finished), 1)

    def score(self, objective: str) -> float:
        """Higher is better. For goodput, throughput only breaks ties."""
        if objective == "goodput":
            return (self.share_met + 1e-3) * math.pow(self.tokens_per_second, 1e-3)
        return (
            1 / (self.wall_seconds - self.idle_seconds) if objective == "makespan" else self.tokens_per_second
        )


class _Runner:
    def __init__(
        self,
        engine: Engine,
        controller: Controller,
        details: Details | None,
        max_batch_size: int | None = None,
    ) -> None:
        engine.reset(max_batch_size)
        if controller.priors is not None:
            engine.adopt(controller.priors)
        self.engine, self.controller = engine, controller
        self.run = Run(details=details)
        self.started = engine.now()
        self._order: dict[int, int] = {}
        self._requests: list[Request] = []

    def submit(self, request: Request) -> None:
        self._order[self.engine.submit(request)] = len(self._order)
        self._requests.append(request)
        self.run.prompt_tokens += len(request.prompt_ids)

    def advance(self) -> StepRecord:
        record, run = self.engine.advance(self.controller), self.run
        if len(record.observation):
            run.steps.append((int(record.delivered.sum()), record.decode_seconds))
            run.tokens += run.steps[-1][0]
            run.decode_seconds += record.decode_seconds
            run.finished += record.finished
            for output in record.outputs:
                run.texts.setdefault(self._order[output.id], []).extend(output.token_ids)
            if run.details:
                run.details.add(record)
                self._cover(record)
                seen = record.observation
                run.verify_seconds += record.verify_seconds
                run.profiled_verify_seconds += float(
                    seen.priors.costs.verify_seconds(seen.context, record.used)
                )
        run.wall_seconds = self.engine.now() - self.started
        return record

    def _cover(self, record: StepRecord) -> None:
        reached = record.first_positions + record.delivered
        for request_id, tokens in zip(record.observation.ids.tolist(), reached.tolist(), strict=True):
            request = self._requests[self._order[request_id]]
            text = request.recording or id(request.prompt_ids)  # copies of a request share their prompt
            tokens = min(tokens, len(request.recording)) if request.recording else tokens
            self.run.coverage[text] = max(tokens, self.run.coverage.get(text, 0))


def hold_concurrency(
    engine: Engine,
    controller: Controller,
    requests: Sequence[Request],
    concurrency: int,
    tokens: int,
    details: Details | None = None,
    deadline: float = math.inf,
) -> Run:
    """Keep `concurrency` requests running, cycling through `requests`, until `tokens` are delivered.

    Reading a prompt into the draft model serves a whole answer. For answers still running at the
    end, only the part that has been delivered is charged.
    """
    runner = _Runner(engine, controller, details)
    supply: Iterator[Request] = itertools.cycle(requests)
    run = runner.run
    first_catch_up: dict[int, float] = {}  # seconds, by request id
    while run.tokens < tokens and (not run.tokens or time.monotonic() < deadline):
        for _ in range(concurrency - engine.num_requests):
            runner.submit(next(supply))
        engine.fill()
        record = runner.advance()
        seen = record.observation
        if record.draft_seconds:
            for index in (seen.draft_lag * record.main_drafted).nonzero()[0].tolist():
                if (request_id := int(seen.ids[index])) not in first_catch_up:
                    first_catch_up[request_id] = float(record.catch_up_seconds[index])
    unfinished = engine.observe().sequences
    columns = (unfinished[name].tolist() for name in ("id", "tokens_left", "generated", "context"))
    for request_id, tokens_left, generated, context in zip(*columns, strict=True):
        undelivered = tokens_left / (tokens_left + generated)
        run.decode_seconds -= first_catch_up.get(request_id, 0.0) * undelivered
        run.prompt_tokens -= (context - generated) * undelivered
    engine.reset()
    return runner.run


def follow_arrivals(
    engine: Engine,
    controller: Controller,
    requests: Sequence[Request],
    details: Details | None = None,
    max_batch_size: int | None = None,
) -> Run:
    """Submit each request at its `arrival`, in seconds from now, and run until all are done."""
    runner = _Runner(engine, controller, details, max_batch_size)
    upcoming = deque(replace(r, arrival=runner.started + (r.arrival or 0.0)) for r in requests)
    while upcoming or engine.num_requests:
        if not engine.num_requests:
            runner.run.idle_seconds += max(0.0, (upcoming[0].arrival or 0.0) - engine.now())
            engine.wait_until(upcoming[0].arrival or 0.0)
        while upcoming and (upcoming[0].arrival or 0.0) <= engine.now():
            runner.submit(upcoming.popleft())
        runner.advance()
    return runner.run
