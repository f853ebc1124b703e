"""Measures what a forward pass costs, at the sizes that really run."""

import time
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from specrl.engine.clock import Stopwatch
from specrl.engine.costs import PassCost, roofline
from specrl.engine.models.base import Model
from specrl.engine.models.runner import Runner, Segment, to_device
from specrl.engine.pages import PagePool, PageTable, pages_for
from specrl.kernels.layout import PAGE_SIZE

SIZES = (*range(1, 14), 16, 18, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
ESSENTIAL_SIZES = (1, 2, 4, 8, 16, 32)
MAX_ROUNDS = 15


class _Shape(NamedTuple):
    sequences: int
    tokens: int  # new, in each sequence
    context: int = 0
    logits: bool = True


def guess_pass(model: Model) -> PassCost:
    """A stand-in until there is a profile: a roofline with ordinary figures for the kind of device."""
    bandwidth, flops = (2e12, 4e14) if model.backend.device.type == "cuda" else (3e10, 1.5e11)
    shape = model.shape
    return roofline(shape.num_parameters, shape.weight_bytes, model.page_bytes / PAGE_SIZE, bandwidth, flops)


def _time(runner: Runner, pages: list[int], shape: _Shape) -> float:
    """Seconds from the host's lists to sampled tokens back on the host, as in a step."""
    each = pages_for(shape.context + shape.tokens)
    segments = [
        Segment(
            shape.context,
            shape.tokens,
            [pages[(index * each + page) % len(pages)] for page in range(each)],
            shape.tokens * shape.logits,
        )
        for index in range(shape.sequences)
    ]
    watch = Stopwatch(runner.device)
    logits = runner.forward(to_device([1] * (shape.sequences * shape.tokens), runner.device), segments)
    if shape.logits:
        runner.model.backend.sample(logits, None)[0].tolist()
    return watch.laps()[0]


@torch.inference_mode()
def profile_pass(
    runner: Runner, pool: PagePool, max_sequences: int, max_tokens: int, seconds: float
) -> PassCost:
    """Times every shape in turn, round after round, so that a slow spell falls on all alike."""
    deadline = time.perf_counter() + seconds
    max_length = runner.model.shape.max_length
    batch = min(max(max_sequences, 2), 16)
    wide = min(4, max_length // 2)
    context = min(512, max_length - wide)
    table = PageTable(pool)
    table.reserve(batch * (context + PAGE_SIZE))
    for half in (runner.cache.keys, runner.cache.values):
        half[:, table.pages] = 0  # untouched pages all map to one, which would be read from the CPU's cache

    def of_size(size: int) -> _Shape:
        """Short segments, so that attention stays out of the curve."""
        tokens = next(n for n in range(min(size, 32, max_length), 0, -1) if size % n == 0)
        return _Shape(size // tokens, tokens)

    stairs = runner.padded_sizes
    sizes = [*stairs, *(size for size in SIZES if size > max(stairs, default=0))]
    sizes = [size for size in sizes if size < 2 * max(max_tokens, 8)]
    narrow, far, far_wide = _Shape(batch, 1), _Shape(batch, 1, context), _Shape(batch, wide, context)
    near_wide, prefill = _Shape(batch, wide), of_size(64)._replace(logits=False)
    essential = [
        *(of_size(n) for n in sizes if n in ESSENTIAL_SIZES),
        narrow,
        far,
        near_wide,
        far_wide,
        prefill,
    ]
    times: dict[_Shape, list[float]] = {}
    try:
        _time(runner, table.pages, far)  # warm-up
        for round_index in range(MAX_ROUNDS):
            for shape in dict.fromkeys([*essential, *map(of_size, sizes)]):
                if time.perf_counter() < deadline or (round_index == 0 and shape in essential):
                    times.setdefault(shape, []).append(_time(runner, table.pages, shape))
                    # Larger passes lie on the same line, and would eat the time for repeats.
                    if shape not in essential and min(times[shape]) > seconds / 40 + 4 * min(
                        times[of_size(1)]
                    ):
                        break
    finally:
        table.keep(0)

    typical = {shape: median(values) for shape, values in times.items()}
    sizes = [size for size in sizes if of_size(size) in typical]
    # More tokens never take less time; where they seem to, the smaller size met a slow spell.
    curve = np.minimum.accumulate([typical[of_size(size)] for size in reversed(sizes)])[::-1]
    reading = max(0.0, typical[far] - typical[narrow])
    knots = dict(zip(sizes, curve.tolist(), strict=True))
    knots |= {below + 1: knots[size] for below, size in pairwise(sizes) if size in stairs}
    return PassCost(
        tokens=tuple(sorted(knots)),
        seconds=tuple(knots[size] for size in sorted(knots)),
        per_sequence=max(0.0, typical[narrow] - float(np.interp(batch, sizes, curve))) / batch,
        per_context=reading / (batch * context),
        per_pair=max(0.0, typical[far_wide] - typical[near_wide] - reading)
        / (batch * context * max(wide - 1, 1)),
        per_prefill_token=typical[prefill] / 64,
        flops_per_token=2 * runner.model.shape.num_parameters,
    )
