"""Captures and replays forward passes as CUDA graphs, with the sampling that follows them (their tail)."""

import gc
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.states import ANY_DEPTH, StateRoom
from specrl.engine.models.base import Layout, PagedModel
from specrl.engine.models.runner import Runner, Segments, Tail
from specrl.engine.models.texts import Texts
from specrl.kernels.layout import STATE_COLUMNS

# Padding is nearly free while a pass is bound by its weights. The last bucket also bounds the rows of logits.
BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
# For a back end whose matmuls skip padding: up to the most prompt tokens in a pass, beside a batch's drafts.
WIDE_BUCKETS = (768, 1024, 1536, 2048, 3072, 4608)
SEQUENCE_BUCKETS = (1, 4, 16, 64, 256, 512, 1024, 2048, 4608)  # they bound attention's grid
NARROW = 4  # tokens in a sequence; up to here attention takes its small tiles
_NOBODY = Layout.of(Segments(*np.zeros((3, 0), np.int64)))


class GraphShape(NamedTuple):
    """The padded sizes of a captured pass."""

    tokens: int
    sequences: int
    width: int  # tokens in one sequence

    @classmethod
    def holding(cls, tokens: int, sequences: int, width: int) -> "GraphShape":
        if tokens > BUCKETS[-1]:
            tokens = width = WIDE_BUCKETS[bisect_left(WIDE_BUCKETS, tokens)]
        else:
            tokens = BUCKETS[bisect_left(BUCKETS, tokens)]
        if width == 1:
            return cls(tokens, tokens, 1)
        sequences = min(SEQUENCE_BUCKETS[bisect_left(SEQUENCE_BUCKETS, sequences)], tokens)
        return cls(tokens, sequences, min(NARROW, tokens) if width <= NARROW else tokens)


class GraphRunner(Runner):
    """Pads each pass to a shape and replays its graph. On a CPU, the function that it would capture runs.

    Padding belongs to the scratch slot, whose only page is the scratch page.
    """

    padded_sizes = BUCKETS

    def __init__(
        self,
        model: PagedModel,
        texts: Texts,
        num_pages: int,
        rows_per_sequence: int,
        room: StateRoom = ANY_DEPTH,
    ) -> None:
        super().__init__(model, texts, num_pages, room)
        self._rows_per_sequence = rows_per_sequence
        self._wide = WIDE_BUCKETS if model.backend.skips_padding else ()
        self._most_tokens = max(BUCKETS + self._wide)
        largest = GraphShape(*[self._most_tokens] * 3)
        self._inputs = torch.zeros(sum(self._sizes(largest)), dtype=torch.int32, device=self.device)
        self.forget_graphs()

    def forget_graphs(self) -> None:
        # With inputs and results outside the graphs, none keeps memory between replays; all share a pool.
        self._results: dict[Tail, list[Tensor]] = {}
        self._replays: dict[tuple[GraphShape, Tail], Callable[[], None]] = {}
        if self.device.type == "cuda":
            self._pool = torch.cuda.graph_pool_handle()
            self._capture_stream = torch.cuda.Stream(self.device)

    def shapes(self) -> list[GraphShape]:
        """All shapes to capture, largest first, so that the others fit in its memory pool."""
        most = self.texts.num_slots
        reachable = {
            GraphShape.holding(tokens, sequences, width)
            for tokens in range(1, BUCKETS[-1] + 1)
            for sequences in range(1, min(tokens, most) + 1)
            for width in (1, 2, NARROW, tokens - sequences + 1)
            if sequences + width - 1 <= tokens <= sequences * width
        }
        reachable |= {
            GraphShape.holding(tokens, sequences, tokens)
            for tokens in self._wide
            for sequences in range(1, min(tokens, most) + 1)
        }
        return sorted(reachable, reverse=True)

    @torch.inference_mode()
    def warm_up(self, *tails: Tail) -> None:
        if self.device.type != "cuda":
            return
        gc.collect()  # now, since freeing an abandoned graph in the middle of a capture would spoil it
        for shape in self.shapes():
            for tail in tails:
                self._replay_of(shape, tail)
        torch.cuda.synchronize(self.device)

    def _rows(self, shape: GraphShape) -> int:
        return min(shape.tokens, shape.sequences * self._rows_per_sequence, BUCKETS[-1])

    def _launch(self, layout: Layout, width: int, longest: int, tail: Tail) -> tuple[Tensor, ...]:
        tokens, rows = len(layout.offsets), len(layout.rows)
        shape = GraphShape.holding(tokens, len(layout.slots), width) if tokens <= self._most_tokens else None
        if shape is None or rows > self._rows(shape):
            return super()._launch(layout, width, longest, tail)
        replay = self._replay_of(shape, tail)
        self._upload(layout, shape)
        replay()
        return tuple(result[:rows] for result in self._results[tail])

    def _sizes(self, shape: GraphShape) -> list[int]:
        """The padded lengths of a Layout's fields."""
        tokens, sequences, rows = shape.tokens, shape.sequences, self._rows(shape)
        plan = sequences * STATE_COLUMNS if self.states else 0
        return [tokens, tokens, sequences, sequences, sequences + 1, rows, rows, plan]

    def _upload(self, layout: Layout, shape: GraphShape) -> None:
        scratch, sizes = self.texts.num_slots, self._sizes(shape)
        padding = Layout(scratch, 0, scratch, 0, len(layout.offsets), 0, scratch, 0)
        padded, start = np.array(padding, np.int32).repeat(sizes), 0
        for field, size in zip(layout, sizes, strict=True):
            padded[start : start + len(field)] = field
            start += size
        self._inputs[:start].copy_(self.device_state.staged(padded), non_blocking=True)

    def _replay_of(self, shape: GraphShape, tail: Tail) -> Callable[[], None]:
        if (shape, tail) in self._replays:
            return self._replays[shape, tail]
        sizes = self._sizes(shape)
        layout = Layout(*self._inputs[: sum(sizes)].split(sizes))

        def run() -> None:
            results = self._compute(layout, shape.width, self.model.shape.max_length, tail)
            if tail not in self._results:
                self._results[tail] = [x.new_empty(BUCKETS[-1], *x.shape[1:]) for x in results]
            for kept, result in zip(self._results[tail], results, strict=True):
                kept[: len(result)].copy_(result)

        self._upload(_NOBODY, shape)  # capturing runs the pass, which must then change no sequence
        self._replays[shape, tail] = self._capture(run) if self.device.type == "cuda" else run
        return self._replays[shape, tail]

    def _capture(self, run: Callable[[], None]) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        with torch.cuda.device(self.device):
            # Triton compiles, and cuBLAS makes this stream's workspace, on first use; no capture may.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run()
            stream.synchronize()
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                run()
        return graph.replay


def runner_for(
    model: PagedModel, texts: Texts, num_pages: int, rows_per_sequence: int, room: StateRoom = ANY_DEPTH
) -> Runner:
    """`rows_per_sequence` is the most logits that a sequence usually wants of a pass."""
    if model.capturable:
        return GraphRunner(model, texts, num_pages, rows_per_sequence, room)
    return Runner(model, texts, num_pages, room)
