"""The loads under which controllers are tuned and judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from specrl.agents.measure import Details, Run, follow_arrivals, hold_concurrency
from specrl.engine.control.plan import Controller
from specrl.engine.interface import Engine
from specrl.engine.requests import Request
from specrl.envs.workloads import Targets, resized

HELD_OUT_EVERY = 5  # coprime with the six kinds of bundled prompt
JOB_TOKENS = 85  # that a job of 128-token answers holds for each place in the batch


def is_held_out(index: int) -> bool:
    return index % HELD_OUT_EVERY == 1


@dataclass(frozen=True)
class Load:
    """With `tokens`, `concurrency` is held until that many are delivered. Otherwise the requests
    come at their arrival times and all run to their end, at most `concurrency` at once."""

    requests: Sequence[Request]
    concurrency: int
    tokens: int = 0

    def run(
        self,
        engine: Engine,
        controller: Controller,
        details: Details | None = None,
        deadline: float = math.inf,
    ) -> Run:
        if self.tokens:
            return hold_concurrency(
                engine, controller, self.requests, self.concurrency, self.tokens, details, deadline
            )
        return follow_arrivals(engine, controller, self.requests, details, self.concurrency)


def cycled(requests: Sequence[Request], count: int, first: int = 0) -> list[Request]:
    return [requests[index % len(requests)] for index in range(first, first + count)]


def batch_jobs(requests: Sequence[Request], size: int, jobs: int, rng: np.random.Generator) -> Load:
    """Jobs of twice the batch size, with answers of very unequal length, too far apart to overlap."""
    longest = min(request.params.max_tokens for request in requests)
    lengths = np.maximum(1, longest * 2 ** rng.uniform(-4, 0, 2 * size * jobs)).astype(int).tolist()
    return Load(
        [
            replace(resized(request, None, length), arrival=index // (2 * size) * 1e6)
            for index, (request, length) in enumerate(
                zip(cycled(requests, len(lengths)), lengths, strict=True)
            )
        ],
        size,
    )


def loads_for(
    objective: str,
    requests: Sequence[Request],
    sizes: Sequence[int],
    effort: int,
    targets: Targets | None = None,
) -> dict[int, Load]:
    """A twin load for each batch size. `effort` is the tokens at batch 1; larger batches get more."""
    rng = np.random.default_rng(0)
    loads = {}
    for size in sizes:
        tokens = round(max(effort * size**0.5, min(effort / 25, 200) * size))
        if objective == "makespan":
            loads[size] = batch_jobs(requests, size, math.ceil(tokens / (JOB_TOKENS * size)), rng)
        elif objective == "goodput":
            # Short answers, so that enough of them finish to count.
            short = [
                resized(r, None, int(rng.integers(24, 96))) for r in cycled(requests, tokens // 24 + 3 * size)
            ]
            loads[size] = Load(
                [(targets or Targets()).assign(r, rng) for r in short], size, max(tokens, 100 * size)
            )
        else:
            loads[size] = Load(requests, size, tokens)
    return loads
