"""Measures what a forward pass costs, at the sizes that really run."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from specrl.engine.core.arrays import Ints
from specrl.engine.costs.model import USUAL_CPU, USUAL_GPU, PassCost, roofline
from specrl.engine.models.base import PagedModel
from specrl.engine.models.clock import Stopwatch
from specrl.engine.models.device_state import Download
from specrl.engine.models.runner import Runner, Segments, Tail
from specrl.kernels.paging import PAGE_SIZE

logger = logging.getLogger(__name__)

SIZES = (*range(1, 14), 16, 18, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
ESSENTIAL_SIZES = (1, 2, 4, 8, 16, 32)
PROFILED_SEQUENCES = 16  # an engine has slots for at least this many
MAX_ROUNDS = 15
OUTLIER_RATIO = 1.25  # a timing this much longer than the shape's fastest was disturbed
OVERTIME = 2.0  # a profile may take this many times its budget to confirm its essential timings


class _Shape(NamedTuple):
    sequences: int
    tokens: int  # new, in each sequence
    context: int = 0
    logits: bool = True


def guess_pass(model: PagedModel) -> PassCost:
    """Default costs until there is a profile: a roofline with typical rates for the kind of device."""
    bandwidth, flops = USUAL_GPU if model.backend.device.type == "cuda" else USUAL_CPU
    shape = model.shape
    cost = roofline(shape.num_parameters, shape.weight_bytes, model.page_bytes / PAGE_SIZE, bandwidth, flops)
    cost = replace(cost, per_sequence=2 * model.state_bytes(0) / bandwidth)  # a state is read, and written
    if not shape.expert_bytes:
        return cost
    # Each token wakes about as many bytes of experts as the first reads, until all are awake.
    tokens = np.array(SIZES)
    asleep = np.exp((1 - tokens) * shape.weight_bytes / (shape.weight_bytes + shape.expert_bytes))
    streaming = (shape.weight_bytes + (1 - asleep) * shape.expert_bytes) / bandwidth
    return replace(cost, tokens=SIZES, seconds=tuple(np.maximum(streaming, cost.curve(tokens)).tolist()))


def _undisturbed(timings: Sequence[float]) -> list[float]:
    """The timings near the fastest. Interference from other processes can only slow a pass."""
    return [seconds for seconds in timings if seconds <= OUTLIER_RATIO * min(timings)]


class PassTimer:
    """One model's timings, for steps of up to `width` tokens in each of `max_sequences`.

    `tail` ends its passes, if they do not end in plain sampling.
    """

    def __init__(
        self,
        runner: Runner,
        max_sequences: int,
        width: int,
        tail: Tail | None = None,
        *,
        has_stairs: bool = True,
    ) -> None:
        self.runner, self._tail, self._width = runner, tail, width
        self._rng = np.random.default_rng(0)
        self.timings: dict[_Shape, list[float]] = {}
        max_length = runner.model.shape.max_length
        batch, wide = min(max(max_sequences, 2), PROFILED_SEQUENCES), min(4, max_length // 2)
        context = min(512, max_length - wide)
        self._narrow, self._far = _Shape(batch, 1), _Shape(batch, 1, context)
        self._near_wide, self._far_wide = _Shape(batch, wide), _Shape(batch, wide, context)
        self._prefill = self._of_size(min(64, PROFILED_SEQUENCES * max_length), 32)._replace(logits=False)
        stairs = self._stairs = runner.padded_sizes if has_stairs else ()
        sizes = [*stairs, *(size for size in SIZES if size > max(stairs, default=0))]
        self._by_size = {
            size: shape
            for size in sizes
            if size < 2 * max(max_sequences * width, 8)
            and (shape := self._of_size(size, width)).sequences <= runner.texts.num_slots
        }
        curve = [shape for size, shape in self._by_size.items() if size in ESSENTIAL_SIZES]
        rates = [self._narrow, self._far, self._near_wide, self._far_wide, self._prefill]
        self._essential = list(dict.fromkeys(curve + rates))
        self.largest = batch, context + wide  # sequences, and the tokens of each

    def _of_size(self, size: int, width: int) -> _Shape:
        """Split `size` tokens into sequences of at most `width`, for a real step's attention and graphs."""
        longest = min(size, width, self.runner.model.shape.max_length)
        tokens = next(n for n in range(longest, 0, -1) if size % n == 0)
        return _Shape(size // tokens, tokens)

    def _segments(self, slots: Ints, context: int, tokens: int, has_logits: bool) -> Segments:
        self.runner.pages.cached.put(slots, context)
        if self.runner.model.shape.expert_bytes:  # equal tokens would all wake the same experts
            texts, places = self.runner.texts.tokens, (slots[:, None], context + np.arange(tokens))
            texts.put(
                places, self._rng.integers(self.runner.model.shape.vocab_size, size=(len(slots), tokens))
            )
        counts = np.full(len(slots), tokens)
        return Segments(slots, counts, np.minimum(counts, self._width) * has_logits)

    def _time(self, shape: _Shape) -> float:
        """Seconds from the host's arrays to sampled tokens back on the host, as in a step."""
        segments = self._segments(np.arange(shape.sequences), shape.context, shape.tokens, shape.logits)
        runner, watch = self.runner, Stopwatch(self.runner.device)
        if not shape.logits:
            runner.forward(segments)
        elif self._tail:
            Download(runner.device_state, runner.run(segments, self._tail)[0]).wait()
        else:
            logits = runner.forward(segments).logits
            Download(runner.device_state, runner.model.backend.sample(logits, None)[0]).wait()
        watch.mark()
        return watch.laps()[0]

    @property
    def unconfirmed(self) -> list[_Shape]:
        """The essential shapes that have no two timings that agree."""
        return [shape for shape in self._essential if len(_undisturbed(self.timings.get(shape, ()))) < 2]

    def measure(self, shapes: Sequence[_Shape], deadline: float = math.inf) -> None:
        for shape in shapes:
            if time.perf_counter() < deadline:
                self.timings.setdefault(shape, []).append(self._time(shape))

    def measure_round(self, seconds: float, deadline: float) -> None:
        """Every shape once, as far as time allows. `seconds` is this model's whole budget."""
        if not self.timings:
            self._time(self._far)  # warm-up
        self.measure(self._essential, deadline if self.timings else math.inf)
        longest = seconds / 40 + 4 * min(self.timings[self._by_size[1]])
        for shape in self._by_size.values():
            if shape not in self._essential:
                self.measure([shape], deadline)
                # Larger passes lie on the same line, and would eat the time for repeats.
                if min(self.timings.get(shape, [0])) > longest:
                    break

    def cost(self) -> PassCost:
        typical = {shape: median(_undisturbed(values)) for shape, values in self.timings.items()}
        sizes = [size for size, shape in self._by_size.items() if shape in typical]
        curve = np.array([typical[self._by_size[size]] for size in sizes])
        # A pass takes no longer than smaller ones that hold its tokens between them, or than a larger one.
        # Where it seems to, all of its timings were disturbed.
        curve = (np.ceil(np.divide.outer(sizes, sizes)) * curve).min(1)
        knots = dict(zip(sizes, curve.tolist(), strict=True))
        knots |= {below + 1: knots[size] for below, size in pairwise(sizes) if size in self._stairs}
        batch, wide, context, _ = self._far_wide
        reading = max(0.0, typical[self._far] - typical[self._narrow])
        return PassCost(
            tokens=tuple(sorted(knots)),
            seconds=tuple(knots[size] for size in sorted(knots)),
            per_sequence=max(0.0, typical[self._narrow] - float(np.interp(batch, sizes, curve))) / batch,
            per_context=reading / (batch * context),
            per_pair=max(0.0, typical[self._far_wide] - typical[self._near_wide] - reading)
            / (batch * context * max(wide - 1, 1)),
            per_prefill_token=typical[self._prefill] / (self._prefill.sequences * self._prefill.tokens),
            flops_per_token=2 * self.runner.model.shape.num_parameters,
        )


def take_turns(shares: Mapping[PassTimer, float], seconds: float) -> bool:
    """Time every shape of every model round-robin, so that a slowdown spoils only one timing of each.

    `shares` divides the seconds. Returns whether too few timings agreed to trust the profile.
    """
    started, left = time.perf_counter(), {timer: share * seconds for timer, share in shares.items()}
    with ExitStack() as stack:
        for timer in shares:
            runner = timer.runner
            pages = stack.enter_context(runner.pages.borrowed(*timer.largest))
            for half in (runner.cache.keys, runner.cache.values):
                half[:, pages] = 0  # untouched pages all map to one, which would be read from the CPU's cache
        for _ in range(MAX_ROUNDS):
            for timer, share in shares.items():
                began = time.perf_counter()
                timer.measure_round(share * seconds, began + left[timer])
                left[timer] -= time.perf_counter() - began
        for _ in range(MAX_ROUNDS):
            for timer in shares:
                timer.measure(timer.unconfirmed, started + OVERTIME * seconds)
    if doubtful := sum(len(timer.unconfirmed) for timer in shares):
        logger.info(
            "The profile is thin: %d of its timings are unconfirmed. Live steps will correct it.", doubtful
        )
    return doubtful > 0
