"""Requests over time: which texts, how long, when, and with what latency targets."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import TypeVar

import numpy as np

from specrl.engine.core.arrays import Floats
from specrl.engine.requests import Request

HELD_OUT_EVERY = 5  # coprime with the six kinds of bundled prompt
FEWEST_TEXTS, FEWEST_TOKENS = 3, 200  # distinct ones that a verdict needs; replays do not count
Item = TypeVar("Item")


def is_held_out(index: int) -> bool:
    return index % HELD_OUT_EVERY == 1


def split_held_out(items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """The items to learn from, and those held out."""
    kept = [item for index, item in enumerate(items) if not is_held_out(index)]
    return kept, [item for index, item in enumerate(items) if is_held_out(index)]


def too_little_text(lengths: Collection[int]) -> list[str]:
    """Why distinct texts of these lengths, in tokens, are too few for a verdict; empty if they suffice."""
    if len(lengths) >= FEWEST_TEXTS and sum(lengths) >= FEWEST_TOKENS:
        return []
    return [f"the figures rest on only {sum(lengths)} different tokens, of {len(lengths)} texts"]


def bundled_prompts() -> list[str]:
    """Model-written; every run of six holds one of each kind."""
    lines = resources.files(__package__).joinpath("prompts.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["prompt"] for line in lines]


def batch_sizes(max_batch_size: int) -> list[int]:
    return sorted({min(2**power, max_batch_size) for power in range(11)})


def size_class(batch_size: int) -> int:
    """The batch size rounded up to a power of two."""
    return 1 << (batch_size - 1).bit_length()


def cycled(requests: Sequence[Request], count: int, first: int = 0) -> list[Request]:
    return [requests[index % len(requests)] for index in range(first, first + count)]


def answer_length(request: Request) -> int:
    """The answer's tokens: the true count in the simulator, and an upper bound live."""
    params, recording = request.params, request.recording
    ends_after = request.ends_after or (len(recording) if recording and not params.ignore_eos else None)
    return min(params.max_tokens, ends_after or params.max_tokens)


def resized(request: Request, prompt_tokens: int | None = None, output_tokens: int | None = None) -> Request:
    """A prompt keeps its end, where the chat template opens the answer, and grows by repeating."""
    prompt, params = request.prompt_ids, request.params
    if prompt_tokens is not None and isinstance(prompt, range):
        prompt = range(prompt_tokens)
    elif prompt_tokens is not None:
        request = replace(request, original_prompt=request.original_prompt or tuple(prompt))
        prompt = (list(prompt) * (prompt_tokens // len(prompt) + 1))[-prompt_tokens:]
    if output_tokens is not None:
        params = replace(params, max_tokens=output_tokens, ignore_eos=True, stop=())
    return replace(request, prompt_ids=prompt, params=params)


def log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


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
