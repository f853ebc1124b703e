"""What an evaluation asks for, turned into loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from specrl.agents.loads import Load, batch_jobs, cycled
from specrl.engine.requests import Request
from specrl.envs.workloads import Targets, bursty_times, poisson_times, resized

PATTERNS = {"poisson": poisson_times, "bursty": bursty_times}


class TraceRow(Protocol):
    @property
    def time(self) -> float: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def output_tokens(self) -> int: ...
    @property
    def slo_ttft(self) -> float | None: ...
    @property
    def slo_tpot(self) -> float | None: ...


@dataclass(frozen=True)
class Scenario:
    """Held concurrencies, unless there is a `pattern` or a `trace`."""

    concurrency: Sequence[int] = (1, 4)
    pattern: str | None = None
    trace: Sequence[TraceRow] = ()
    rates: Sequence[float] = ()  # requests a second; a trace keeps its own pace without them
    num_requests: int | None = None
    time_scale: float = 1.0
    input_scale: float = 1.0
    output_scale: float = 1.0
    objective: str = "throughput"
    targets: Targets = field(default_factory=Targets)
    rounds: int = 2
    seed: int = 0
    max_batch_size: int = 32
    max_model_len: int = 10**9

    @property
    def is_open(self) -> bool:
        return bool(self.pattern or self.trace)

    def loads(self, requests: Sequence[Request], simulated: bool) -> dict[str, list[Load]]:
        """The rounds of each load, by label. The twin can afford more requests, and needs only one round."""
        rounds = 1 if simulated else self.rounds
        if self.is_open:
            count = self.num_requests or (500 if simulated else 24)
            rates: Sequence[float | None] = self.rates
            return {
                "trace" if rate is None else f"{rate:g} requests/s": [self.open_load(requests, rate, count)]
                * rounds
                for rate in rates or [None]
            }
        return {
            f"batch {size}": self._closed_rounds(requests, size, rounds, simulated)
            for size in self.concurrency
        }

    def _closed_rounds(
        self, requests: Sequence[Request], size: int, rounds: int, simulated: bool
    ) -> list[Load]:
        rng = np.random.default_rng(self.seed)
        wanted = self.num_requests or (max(len(requests), 3 * size) if simulated else 8)
        count = max(size, math.ceil(wanted / rounds))
        loads = []
        for index in range(rounds):
            chosen = [self.targets.assign(request, rng) for request in cycled(requests, count, index * count)]
            if self.objective == "makespan":
                loads.append(batch_jobs(chosen, size, math.ceil(count / size) if simulated else 1, rng))
            else:
                lengths = (len(r.recording) if r.recording else r.params.max_tokens for r in chosen)
                loads.append(Load(chosen, size, sum(lengths)))
        return loads

    def open_load(self, requests: Sequence[Request], rate: float | None, count: int, seed: int = 0) -> Load:
        rng = np.random.default_rng([self.seed, seed])
        if self.pattern:
            times = PATTERNS[self.pattern](count, rate or 1.0, rng)
            chosen = cycled(requests, count)
        else:
            rows = self.trace[:count]
            times = np.array([row.time - rows[0].time for row in rows]) * self.time_scale
            if rate and times[-1] > 0:
                times *= len(rows) / rate / times[-1]
            chosen = [self._as_traced(*pair) for pair in zip(cycled(requests, len(rows)), rows, strict=True)]
        arrivals = zip(chosen, (times - times[0]).tolist(), strict=True)
        return Load(
            [replace(self.targets.assign(r, rng), arrival=time) for r, time in arrivals], self.max_batch_size
        )

    def _as_traced(self, request: Request, row: TraceRow) -> Request:
        """A trace has no text: a prompt is cut or repeated to its length, within the model's context."""
        output = min(max(1, round(row.output_tokens * self.output_scale)), self.max_model_len // 2)
        prompt = min(max(1, round(row.prompt_tokens * self.input_scale)), self.max_model_len - output)
        ttft, tpot = row.slo_ttft or request.slo_ttft, row.slo_tpot or request.slo_tpot
        return replace(resized(request, prompt, output), slo_ttft=ttft, slo_tpot=tpot)
