"""A load, and what keeps an engine under it. The envs, tuning and evaluation all run on these."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from specrl.engine.core.arrays import Array, Floats
from specrl.engine.core.record import StepRecord
from specrl.engine.core.sequences import SequenceState
from specrl.engine.interface import Engine
from specrl.engine.requests import Request


@dataclass(frozen=True, eq=False)
class Load:
    """With `tokens`, `concurrency` is fixed, cycling through the requests, until that many are delivered.

    Otherwise the requests come at their arrival times and all run to their end, `concurrency` at most.
    """

    requests: Sequence[Request]
    concurrency: int
    tokens: int = 0
    speed: float = 1.0  # divides the arrival times
    has_clients: bool = False  # at a fixed concurrency: prompts are scheduled as a server would schedule them
    redraw: Callable[[int], "Load"] | None = None  # of random arrivals: the same load with this many requests

    @property
    def has_fixed_concurrency(self) -> bool:
        return self.tokens > 0

    @property
    def fills(self) -> bool:
        """Whether prompts are read between steps, so that the batch is always whole."""
        return self.has_fixed_concurrency and not self.has_clients


class Outcome:
    """Of one request. Times are seconds on the load's clock, and infinite until they come."""

    first_token_at: float
    ended_at: float
    met: bool  # its latency targets


@dataclass
class Totals:
    """Of one controller under one load."""

    tokens: int = 0
    decode_seconds: float = 0.0  # all of the drafter's work, and none of the target's prefill
    wall_seconds: float = 0.0
    idle_seconds: float = 0.0  # with no request in the engine
    finished: int = 0
    met: int = 0  # their latency targets
    num_steps: int = 0  # with a sequence to decode
    decisions: int = 0  # one for each sequence in each of those

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.decode_seconds

    @property
    def busy_seconds(self) -> float:
        return self.wall_seconds - self.idle_seconds

    @property
    def share_met(self) -> float:
        return self.met / max(self.finished, 1)

    def score(self, objective: str) -> float:
        """Higher is better. For goodput, throughput only breaks ties."""
        if objective == "goodput":
            return (self.share_met + 1e-3) * math.pow(self.tokens_per_second, 1e-3)
        return 1 / self.busy_seconds if objective == "makespan" else self.tokens_per_second


def undelivered_share(sequences: Array[SequenceState]) -> Floats:
    """The share of each answer not yet generated, which owes that share of the drafter's prefill."""
    share: Floats = sequences["tokens_left"] / (sequences["tokens_left"] + sequences["generated"])
    return share


class Feed:
    """Submits a load's requests to an engine, and sums up its steps.

    Until `is_done`: call `prepare`, step the engine, and pass the record to `notice`. Then `close`.
    """

    def __init__(
        self,
        engine: Engine,
        load: Load,
        totals: Totals | None = None,
        on_submit: Callable[[int, Request], None] = lambda *_: None,
    ) -> None:
        engine.reset(load.concurrency)
        engine.hold_out(load.requests)
        self.engine, self.load, self.totals = engine, load, totals or Totals()
        self._on_submit, self._started = on_submit, engine.now()
        self._supply = itertools.cycle(load.requests)
        self._upcoming = deque(() if load.has_fixed_concurrency else load.requests)
        self._first_catch_up: dict[int, float] = {}  # seconds, by request id

    @property
    def is_done(self) -> bool:
        load, totals = self.load, self.totals
        return (
            totals.tokens >= load.tokens
            if load.has_fixed_concurrency
            else totals.finished == len(load.requests)
        )

    def _submit(self, request: Request) -> None:
        self._on_submit(self.engine.submit(request), request)

    def _next_arrival(self) -> float:
        return (
            self._started + (self._upcoming[0].arrival or 0.0) / self.load.speed
            if self._upcoming
            else math.inf
        )

    def prepare(self) -> None:
        engine = self.engine
        if self.load.has_fixed_concurrency:
            for _ in range(self.load.concurrency - engine.num_requests):
                self._submit(next(self._supply))
            if self.load.fills:
                engine.fill()
            return
        if not engine.num_requests:
            self.totals.idle_seconds += max(0.0, self._next_arrival() - engine.now())
            engine.wait_until(self._next_arrival())
        while (arrival := self._next_arrival()) <= engine.now():
            self._submit(replace(self._upcoming.popleft(), arrival=arrival))

    def notice(self, record: StepRecord) -> None:
        totals, seen = self.totals, record.observation
        totals.tokens += record.tokens
        totals.num_steps += len(seen) > 0
        totals.decisions += len(seen)
        totals.decode_seconds += record.decode_seconds
        totals.finished += len(record.finished)
        totals.met += sum(done.met_targets for done in record.finished)
        totals.wall_seconds = self.engine.now() - self._started
        if self.load.has_fixed_concurrency and record.draft_seconds:
            for request_id, seconds in zip(seen.ids.tolist(), record.catch_up_seconds.tolist(), strict=True):
                self._first_catch_up[request_id] = self._first_catch_up.get(request_id) or seconds

    def close(self) -> None:
        seen = self.engine.observe()
        undelivered = undelivered_share(seen.arrays.sequences)
        self.unearned_prompt_tokens = float((seen.context - seen.generated) @ undelivered)
        for request_id, share in zip(seen.ids.tolist(), undelivered.tolist(), strict=True):
            self.totals.decode_seconds -= self._first_catch_up.get(request_id, 0.0) * share
        self.engine.reset()
