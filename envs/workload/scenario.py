"""The load that a user asks for, turned into loads: fixed ones to score on, and random ones to learn from."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from specrl.engine.errors import InputError, refuse_first
from specrl.engine.requests import Request
from specrl.envs.reward import check_objective
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import (
    Targets,
    answer_length,
    bursty_times,
    cycled,
    log_uniform,
    poisson_times,
    resized,
)

logger = logging.getLogger(__name__)

PATTERNS = {"poisson": poisson_times, "bursty": bursty_times}
JOB_GAP = 1e6  # seconds, so that batch jobs never overlap
EPISODE_ARRIVALS = 500
BOOTSTRAP_BLOCKS = 10
CLIENT_REQUESTS = 4  # for each client in the simulator, so that medians are not those of the first burst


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


class Row(NamedTuple):
    """A TraceRow that comes from no file."""

    time: float
    prompt_tokens: int
    output_tokens: int
    slo_ttft: float | None = None
    slo_tpot: float | None = None


@dataclass(frozen=True)
class Scenario:
    """Open-loop arrivals from a `pattern` or a `trace`; else fixed concurrency (jobs, for makespan)."""

    concurrency: Sequence[int] = ()
    pattern: str | None = None
    trace: Sequence[TraceRow] = ()
    rates: Sequence[float] = ()  # requests a second; a trace keeps its own times without them
    num_requests: int | None = None
    time_scale: float = 1.0
    input_scale: float = 1.0
    output_scale: float = 1.0
    hide_lengths: bool = False  # controllers see one max_tokens, not a trace's answer lengths
    lengths: tuple[int, int] | None = None  # of every prompt and answer; a concurrency is then of clients
    objective: str = "throughput"
    targets: Targets = field(default_factory=Targets)
    rounds: int = 2
    seed: int = 0
    max_batch_size: int = 32
    max_model_len: int = 10**9

    @property
    def is_open(self) -> bool:
        return bool(self.pattern or self.trace)

    @property
    def schedules_prompts(self) -> bool:
        """Whether the controller does. At a fixed concurrency they are read between steps."""
        return self.is_open or self.objective == "makespan"

    @property
    def lowest_rate(self) -> float:
        """Of an open load, in requests a second. Without `rates` it is the trace's own."""
        if self.rates:
            return min(self.rates)
        return len(self.trace) / max(self.time_scale * (self.trace[-1].time - self.trace[0].time), 1e-3)

    def check(self, *, needs_rate: bool = True) -> None:
        check_objective(self.objective)
        counts = (self.rounds, 1 if self.num_requests is None else self.num_requests, *self.concurrency)
        scales = (self.time_scale, self.input_scale, self.output_scale)
        targets = (*self.targets.ttft, *self.targets.tpot)
        faults = {
            "Counts, scales, rates and targets must be above 0.": not all(
                0 < x < math.inf for x in (*counts, *scales, *self.rates, *targets)
            ),
            f"--concurrency goes past --max-batch-size {self.max_batch_size}. Raise that, or lower this.": (
                max(self.concurrency, default=0) > self.max_batch_size
            ),
            "--concurrency and --arrivals are two kinds of load. Choose one.": self.concurrency
            and self.is_open,
            f"--arrivals {self.pattern} needs --rate, in requests a second.": (
                needs_rate and self.pattern and not self.rates
            ),
            "--rate goes with --arrivals poisson, bursty or a trace file.": self.rates and not self.is_open,
            "--time-scale, --input-scale, --output-scale and --hide-lengths act on a trace. "
            "Give one in --arrivals.": not self.trace and (scales != (1, 1, 1) or self.hide_lengths),
            "--lengths gives every request one length, and a trace or a batch job has its own. Choose one.": (
                self.lengths and (self.trace or self.objective == "makespan")
            ),
            "--rate rescales a trace's times, and so does --time-scale. Choose one.": (
                self.rates and self.time_scale != 1
            ),
        }
        refuse_first(faults)

    def within(self, max_model_len: int) -> "Scenario":
        """This scenario with requests cut to the model's context length."""
        if self.lengths and sum(self.lengths) > max_model_len:
            raise InputError(f"--lengths outgrows the model's context of {max_model_len:,} tokens. Lower it.")
        if too_long := sum(sum(self._scaled(row)) > max_model_len for row in self.trace):
            logger.warning(
                f"{too_long:,} of the trace's {len(self.trace):,} requests outgrow the model's context of "
                f"{max_model_len:,} tokens, and are cut to it. "
                "--input-scale and --output-scale shrink all alike."
            )
        return replace(self, max_model_len=max_model_len)

    def at_lengths(self, requests: Sequence[Request]) -> list[Request]:
        return [resized(request, *self.lengths or ()) for request in requests]

    @property
    def mean_context(self) -> int | None:
        """Halfway through an answer, in tokens. None if the texts decide it."""
        lengths = [self.lengths] if self.lengths else list(map(self._scaled, self.trace))
        return math.ceil(np.mean([prompt + output / 2 for prompt, output in lengths])) if lengths else None

    def has_targets(self, requests: Sequence[Request]) -> bool:
        return (
            self.targets != Targets()
            or any(min(request.slo_ttft, request.slo_tpot) < math.inf for request in requests)
            or any(row.slo_ttft or row.slo_tpot for row in self.trace)
        )

    def arrivals_for(self, simulated: bool) -> int:
        """How many requests an open load has. The simulator can afford more."""
        count = self.num_requests or (500 if simulated else 24)
        return min(count, len(self.trace) or count)

    def loads(self, requests: Sequence[Request], simulated: bool) -> dict[str, list[Load]]:
        """The rounds of each load, by label. The simulator needs only one round."""
        rounds = 1 if simulated else self.rounds
        if self.is_open:
            count = self.arrivals_for(simulated)
            rates: Sequence[float | None] = self.rates
            return {
                label_of(rate): [self.open_load(requests, rate, count)] * rounds for rate in rates or [None]
            }
        loads = {}
        for size in self.concurrency:
            rng = np.random.default_rng(self.seed)
            enough = CLIENT_REQUESTS * size if self.lengths else 3 * size
            wanted = self.num_requests or (max(len(requests), enough) if simulated else 8)
            count = max(size, math.ceil(wanted / rounds))
            jobs = math.ceil(count / size) if simulated else 1
            loads[f"batch {size}"] = [
                self.closed_load(cycled(requests, count, index * count), size, jobs, rng)
                for index in range(rounds)
            ]
        return loads

    def episode(self, requests: Sequence[Request], rng: np.random.Generator) -> Load:
        """Random texts, at a random one of the concurrencies or a rate within the range of rates."""

        def texts(count: int) -> list[Request]:
            return [requests[index] for index in rng.integers(len(requests), size=count).tolist()]

        if self.is_open:
            count = min(self.num_requests or EPISODE_ARRIVALS, len(self.trace) or 10**9)
            rate = log_uniform(min(self.rates), max(self.rates), rng) if self.rates else None
            first = int(rng.integers(max(len(self.trace) - count, 0) + 1))
            return self.open_load(texts(count), rate, count, int(rng.integers(2**32)), first)
        size = int(rng.choice(self.concurrency or [int(log_uniform(1, self.max_batch_size + 1, rng))]))
        return self.closed_load(texts(self.num_requests or 2 * size + 2), size, 1, rng)

    def closed_load(
        self, requests: Sequence[Request], size: int, jobs: int, rng: np.random.Generator
    ) -> Load:
        """A load of fixed concurrency; or for makespan, `jobs` of 2 * `size` requests of unequal length."""
        chosen = [self.targets.assign(request, rng) for request in requests]
        if self.objective != "makespan":
            return Load(chosen, size, sum(map(answer_length, chosen)), has_clients=bool(self.lengths))
        longest = min(request.params.max_tokens for request in chosen)
        lengths = np.maximum(1, longest * 2 ** rng.uniform(-4, 0, 2 * size * jobs)).astype(int).tolist()
        shaped = (
            resized(request, None, n)
            for request, n in zip(cycled(chosen, len(lengths)), lengths, strict=True)
        )
        return Load(
            [
                replace(r, arrival=index // (2 * size) * JOB_GAP, in_job=True)
                for index, r in enumerate(shaped)
            ],
            size,
        )

    def open_load(
        self, requests: Sequence[Request], rate: float | None, count: int, seed: int = 0, first_row: int = 0
    ) -> Load:
        rng = np.random.default_rng([self.seed, seed])
        if self.pattern:
            times = PATTERNS[self.pattern](count, rate or 1.0, rng)
            chosen = cycled(requests, count)
        else:
            rows = self.trace[first_row : first_row + count]
            times = np.array([row.time - rows[0].time for row in rows]) * self.time_scale
            if rate and times[-1] > 0:
                times *= len(rows) / rate / times[-1]
            chosen = self.as_traced(requests, rows)
        arrivals = zip(chosen, (times - times[0]).tolist(), strict=True)
        return Load(
            [replace(self.targets.assign(r, rng), arrival=time) for r, time in arrivals],
            self.max_batch_size,
            redraw=partial(self.open_load, requests, rate, seed=seed) if self.pattern else None,
        )

    def as_traced(self, requests: Sequence[Request], rows: Sequence[TraceRow]) -> list[Request]:
        """The requests, cut or repeated to the rows' lengths within the model's context."""
        limit, lengths = self.max_model_len, map(self._scaled, rows)
        outputs = [min(output, max(limit // 2, limit - prompt)) for prompt, output in lengths]
        cap, traced = 1 << max(outputs).bit_length(), []
        for request, row, output in zip(cycled(requests, len(rows)), rows, outputs, strict=True):
            prompt = min(self._scaled(row)[0], limit - output)
            traced.append(
                replace(
                    resized(request, prompt, cap if self.hide_lengths else output),
                    slo_ttft=row.slo_ttft or request.slo_ttft,
                    slo_tpot=row.slo_tpot or request.slo_tpot,
                    ends_after=output if self.hide_lengths else None,
                )
            )
        return traced

    def _scaled(self, row: TraceRow) -> tuple[int, int]:
        """The tokens of the prompt and of the answer."""
        prompt, output = row.prompt_tokens * self.input_scale, row.output_tokens * self.output_scale
        return max(1, round(prompt)), max(1, round(output))


def resampled(trace: Sequence[TraceRow], rng: np.random.Generator) -> list[Row]:
    """A circular block bootstrap: as many rows, in random runs that keep their gaps."""
    count, block = len(trace), math.ceil(len(trace) / BOOTSTRAP_BLOCKS)
    places = (rng.integers(count, size=(BOOTSTRAP_BLOCKS, 1)) + np.arange(block)).ravel()[:count] % count
    gaps = np.diff([row.time for row in trace])
    times = np.append(gaps.mean() if count > 1 else 1, gaps)[places].cumsum().tolist()
    rows = zip(times, (trace[place] for place in places.tolist()), strict=True)
    return [Row(time, r.prompt_tokens, r.output_tokens, r.slo_ttft, r.slo_tpot) for time, r in rows]


def count_jobs(load: Load) -> int:
    """How many batch jobs it holds, each of requests that come at once. 0 for any other kind of load."""
    starts = {request.arrival or 0.0 for request in load.requests}
    return 0 if load.has_fixed_concurrency or any(start % JOB_GAP for start in starts) else len(starts)


def label_of(rate: float | None) -> str:
    return "trace" if rate is None else f"{rate:g} requests/s"
