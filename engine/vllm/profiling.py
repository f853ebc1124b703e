"""Fits the cost model to whole vLLM steps, which are all that its scheduler can time.

vLLM runs a model drafter once over every verified token even at depth 0, to keep its cache in step.
That round is part of the target's curve, as no depth avoids it.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.errors import InputError
from specrl.engine.interface import LiveEngine
from specrl.engine.requests import Request, SamplingParams
from specrl.engine.vllm.setup import FREE

MAX_ROUNDS = 15
NEAR_PROMPT, FAR_PROMPT = 4, 260  # tokens
PROMPT_SIZES = (64, 128, 256, 1024)
FAR_SHARE, PROMPT_SHARE = 0.2, 0.2  # of the time
TYPICAL_DEPTH = 4  # the drafter's rounds are averaged up to this one


class Shape(NamedTuple):
    sequences: int
    verified: int = 0  # draft tokens in each sequence
    drafted: int = 1  # for the next step

    @property
    def tokens(self) -> int:
        return self.sequences * (1 + self.verified)


TimeStep = Callable[[Shape], float | None]


def profile_steps(
    engine: LiveEngine, time_step: TimeStep, vocab_size: int, seconds: float, *, varies_rounds: bool
) -> Costs:
    """`time_step` runs one step on the requests that `engine` holds; None if it could not."""
    deadline, guess = engine.now() + seconds, engine.priors.costs
    largest, deepest = engine.max_batch_size, engine.max_depth
    batches = sorted({largest, *(2**power for power in range(largest.bit_length()))})
    wide, rounds = min(3, deepest), min(TYPICAL_DEPTH, deepest)
    few = min(4, largest)
    essential = [*map(Shape, batches), Shape(1, 1), Shape(1, wide), Shape(few, wide)]
    shapes = [Shape(1, depth) for depth in range(deepest + 1)]
    shapes += [Shape(size, depth) for size in batches for depth in (1, 2, 3, 7) if depth <= deepest]
    varies_rounds &= rounds > 1
    if varies_rounds:
        essential += [Shape(size, 0, rounds) for size in (1, few, largest)]
        shapes += [Shape(size, 0, rounds) for size in batches]
    rng = np.random.default_rng()  # unseeded, so that no prompt is in the prefix cache

    def start(count: int, prompt_tokens: int) -> float:
        """Submit and prefill `count` prompts. Returns the seconds per prompt token."""
        engine.reset()
        params = SamplingParams(engine.max_model_len, ignore_eos=True)
        for _ in range(count):
            engine.submit(Request(rng.integers(vocab_size, size=prompt_tokens).tolist(), params))
        return engine.fill() / (count * prompt_tokens)

    def measure(
        needed: list[Shape], optional: list[Shape], prompt_tokens: int, until: float
    ) -> dict[Shape, float]:
        """Time the shapes round-robin, so that a slowdown affects all alike."""
        times: dict[Shape, list[float]] = {}
        for turn, shape in itertools.product(range(MAX_ROUNDS), dict.fromkeys(needed + optional)):
            if engine.now() < until or (turn == 0 and shape in needed):
                if (taken := time_step(shape)) is None:  # the texts have reached the end of the context
                    start(max(s.sequences for s in needed), prompt_tokens)
                    taken = time_step(shape)
                if taken is not None:
                    times.setdefault(shape, []).append(taken)
        return {shape: median(values) for shape, values in times.items()}

    near_prompt = min(NEAR_PROMPT, engine.max_model_len - 1)
    start(1, near_prompt)
    for shape in (Shape(1, 0, rounds), Shape(1, wide)):  # warm-up
        time_step(shape)
    per_prefill_token = start(largest, near_prompt)
    near = measure(essential, shapes, near_prompt, deadline - FAR_SHARE * seconds)
    if Shape(1) not in near or Shape(1, 1) not in near:
        raise InputError("The context is too short to time a step. Raise --max-model-len.")

    per_context, per_pair = guess.target.per_context, guess.target.per_pair
    narrow, broad = Shape(few), Shape(few, wide)
    is_affordable = engine.now() + per_prefill_token * few * FAR_PROMPT / 2 < deadline
    if is_affordable and engine.max_model_len > 2 * FAR_PROMPT:
        per_prefill_token = start(few, FAR_PROMPT)
        far = measure([narrow, broad], [], FAR_PROMPT, deadline)
        if {narrow, broad} <= far.keys() & near.keys():
            reading = max(0.0, far[narrow] - near[narrow])
            per_context = reading / (few * FAR_PROMPT)
            per_pair = max(0.0, far[broad] - near[broad] - reading) / (few * FAR_PROMPT * wide)

    verifying = {shape: taken for shape, taken in near.items() if shape.drafted == 1}
    per_sequence = _per_sequence(verifying)
    points = [(shape.tokens, taken - per_sequence * shape.sequences) for shape, taken in verifying.items()]
    for size in PROMPT_SIZES:  # under load, prompts make passes larger than any batch's drafts do
        is_affordable = size * per_prefill_token < max(deadline - engine.now(), PROMPT_SHARE * seconds)
        if max(points)[0] < size < engine.max_model_len and is_affordable:
            per_prefill_token = start(1, size)
            points.append((size, size * max(per_prefill_token - per_pair * size / 2, per_prefill_token / 2)))
    target = PassCost(
        *_rising_curve(points),
        per_sequence,
        per_context,
        per_pair,
        per_prefill_token,
        guess.target.flops_per_token,
    )
    if guess.draft is None or not varies_rounds:
        return Costs(
            target, guess.draft and replace(target.scaled(FREE), per_prefill_token=0.0, per_pair=0.0)
        )
    least = 0.01 * near[Shape(1)]  # noise can make a cheap round seem free
    points = [
        (shape.sequences, max(least, (taken - near[Shape(shape.sequences)]) / (rounds - 1)))
        for shape, taken in near.items()
        if shape.drafted > 1 and Shape(shape.sequences) in near
    ]
    if len(points) == 1:
        points.append((2, points[0][1]))
    return Costs(target, PassCost(*_rising_curve(points), flops_per_token=guess.draft.flops_per_token))


def _per_sequence(times: dict[Shape, float]) -> float:
    """The slope among steps with equally many tokens, leaving most of every step to the curve."""
    slopes = [
        (times[b] - times[a]) / (b.sequences - a.sequences)
        for a, b in itertools.combinations(times, 2)
        if a.tokens == b.tokens
    ]
    limit = min(taken / shape.sequences for shape, taken in times.items()) / 2
    return min(max(median(slopes), 0.0), limit) if slopes else 0.0


def _rising_curve(points: list[tuple[int, float]]) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Median time by size, made non-decreasing: a smaller size that took longer was disturbed."""
    sizes = sorted({size for size, _ in points})
    typical = [median(taken for other, taken in points if other == size) for size in sizes]
    return tuple(sizes), tuple(np.minimum.accumulate(typical[::-1])[::-1].tolist())
