"""Requests over time: which texts, how long, when, and with what latency targets."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources

import numpy as np

from specrl.engine.costs import Floats
from specrl.engine.interface import Engine
from specrl.engine.requests import Request


def bundled_prompts() -> list[str]:
    """Model-written; every run of six holds one of each kind."""
    lines = resources.files("specrl.envs").joinpath("prompts.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["prompt"] for line in lines]


def batch_sizes(max_batch_size: int) -> list[int]:
    return sorted({min(2**power, max_batch_size) for power in range(11)})


def resized(request: Request, prompt_tokens: int | None = None, output_tokens: int | None = None) -> Request:
    """A prompt keeps its end, where the chat template opens the answer, and grows by repeating."""
    prompt, params = request.prompt_ids, request.params
    if prompt_tokens is not None and isinstance(prompt, range):
        prompt = range(prompt_tokens)
    elif prompt_tokens is not None:
        prompt = (list(prompt) * (prompt_tokens // len(prompt) + 1))[-prompt_tokens:]
    if output_tokens is not None:
        params = replace(params, max_tokens=output_tokens, ignore_eos=True, stop=())
    return replace(request, prompt_ids=prompt, params=params)


def poisson_times(count: int, rate: float, rng: np.random.Generator) -> Floats:
    return rng.exponential(1 / rate, count).cumsum()


def bursty_times(count: int, rate: float, rng: np.random.Generator) -> Floats:
    """Gamma gaps with a coefficient of variation of 3: clumps and lulls at the same mean rate."""
    return rng.gamma(1 / 9, 9 / rate, count).cumsum()


@dataclass(frozen=True)
class Targets:
    """Latency targets in seconds. Requests without their own draw one from each list."""

    ttft: tuple[float, ...] = ()
    tpot: tuple[float, ...] = ()

    def assign(self, request: Request, rng: np.random.Generator) -> Request:
        def pick(own: float, choices: tuple[float, ...]) -> float:
            return choices[rng.integers(len(choices))] if choices and own == math.inf else own

        if not (self.ttft or self.tpot):
            return request
        return replace(
            request, slo_ttft=pick(request.slo_ttft, self.ttft), slo_tpot=pick(request.slo_tpot, self.tpot)
        )


class Traffic:
    """Endless closed-loop load for training. The concurrency wanders between `low` and `high`."""

    def __init__(
        self,
        requests: Sequence[Request],
        low: int,
        high: int,
        rng: np.random.Generator,
        *,
        objective: str = "throughput",
        targets: Targets | None = None,
        vary_lengths: bool = False,
        limit: int | None = None,
        steps_per_level: int = 60,
    ) -> None:
        self._steps_per_level = steps_per_level
        self._requests = requests
        self._range = math.log(low), math.log(high + 1)
        self._rng = rng
        self._objective = objective
        self._targets = targets or Targets()
        self._vary_lengths = vary_lengths
        self._supply = itertools.islice(self._draw(), limit)
        self._prompt_scale = 1.0
        self._change_level()

    def _change_level(self) -> None:
        self.level = int(math.exp(self._rng.uniform(*self._range)))
        if self._vary_lengths:
            self._prompt_scale = math.exp(self._rng.uniform(-0.7, 2.3))

    def _draw(self) -> Iterator[Request]:
        rng = self._rng
        while True:
            request = self._requests[int(rng.integers(len(self._requests)))]
            if self._vary_lengths:
                # Longer prompts than were recorded, and answers that end at the cap, as in real traces.
                length = len(request.prompt_ids) * self._prompt_scale ** rng.uniform(0, 1.3)
                capped = self._objective != "throughput" or rng.random() < 0.3
                request = resized(
                    request, max(2, round(length)), round(2 ** rng.uniform(4, 8)) if capped else None
                )
            yield self._targets.assign(request, rng)

    def feed(self, engine: Engine) -> None:
        """Call before each step. A batch job arrives all at once, when the last one has drained."""
        if self._rng.random() < 1 / self._steps_per_level:
            self._change_level()
        wanted = self.level - engine.num_requests
        if self._objective == "makespan":
            wanted = 0 if engine.num_requests else round(self.level * self._rng.uniform(1, 2))
        for request in itertools.islice(self._supply, max(wanted, 0)):
            engine.submit(request)
