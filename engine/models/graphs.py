"""Replays forward passes as CUDA graphs, one for each bucket of total tokens."""

import gc
from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from specrl.engine.models.base import Model
from specrl.engine.models.runner import HostBatch, Runner, Segment, pack_segments
from specrl.kernels.layout import PAGE_SIZE, RaggedBatch

# Padding is nearly free while a pass is bound by its weights. Past the last bucket, the device is
# slower than the host that launches its kernels, and a graph saves little.
BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


class _Bucket:
    """The static inputs of a pass of `size` tokens, however they are shared among sequences.

    They are views of one int32 buffer, so that one copy fills them. The page table comes last and is
    stored page by page, so that the copy can stop at the longest sequence's end. Padding tokens
    belong to no sequence and write to the scratch page; spare sequences own no tokens.
    """

    def __init__(self, size: int, max_pages: int, scratch_page: int, device: torch.device) -> None:
        self.size = size
        self.graph: torch.cuda.CUDAGraph | None = None
        self._scratch_page = scratch_page
        self._field_sizes = [2 * size, size, size, size + 1, size]  # the first is int64
        self._buffer = torch.zeros(
            sum(self._field_sizes) + max_pages * size, dtype=torch.int32, device=device
        )
        self.rows, self.batch = self._views(self._buffer)

    def _views(self, buffer: Tensor) -> tuple[Tensor, RaggedBatch]:
        table_size = len(buffer) - sum(self._field_sizes)
        rows, positions, slots, starts, lengths, table = buffer.split([*self._field_sizes, table_size])
        batch = RaggedBatch(positions, slots, starts, lengths, table.view(-1, self.size).T, self.size)
        return rows.view(torch.int64), batch

    def upload(self, host: HostBatch) -> None:
        num_pages = -(-int(host.context_lengths.max()) // PAGE_SIZE)
        # The host may be several passes ahead, so each stages in its own block. torch caches pinned
        # blocks, and hands one out again only once the copy that reads it has run.
        length = sum(self._field_sizes) + num_pages * self.size
        staged = torch.empty(length, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        rows, batch = self._views(staged)
        for field, values, padding in (
            (rows, host.rows, 0),
            (batch.positions, host.positions, 0),
            (batch.slots, host.slots, self._scratch_page * PAGE_SIZE),
            (batch.query_starts, host.query_starts, len(host.positions)),
            (batch.context_lengths, host.context_lengths, 0),
            (batch.page_table, host.page_table[:, :num_pages], self._scratch_page),
        ):
            array = field.numpy()
            array[: len(values)] = values
            array[len(values) :] = padding
        self._buffer[:length].copy_(staged, non_blocking=True)


class GraphRunner(Runner):
    """Pads each pass to a bucket and replays its graph. On the CPU the padded pass runs eagerly."""

    padded_sizes = BUCKETS

    def __init__(self, model: Model, num_pages: int) -> None:
        super().__init__(model, num_pages)
        max_pages = min(-(-model.shape.max_length // PAGE_SIZE), num_pages + 1)
        self._buckets = [_Bucket(size, max_pages, num_pages, self.device) for size in BUCKETS]
        # Padding reads whichever tokens an earlier pass left here: any valid id will do.
        self._tokens = torch.zeros(BUCKETS[-1], dtype=torch.int64, device=self.device)
        # With the output outside the graphs, none keeps memory between replays and all share one pool.
        self._logits = torch.empty(
            BUCKETS[-1], model.shape.vocab_size, dtype=model.backend.dtype, device=self.device
        )
        if self.device.type == "cuda":
            self._pool = torch.cuda.graph_pool_handle()
            self._capture_stream = torch.cuda.Stream(self.device)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Capture every bucket and compile the sampling kernels, so that no timed step pays for either."""
        if self.device.type != "cuda":
            return
        gc.collect()  # now, since freeing an abandoned graph in the middle of a capture would spoil it
        idle = pack_segments([Segment(0, 1, [self.num_pages], 1)])
        for bucket in reversed(self._buckets):  # the smaller graphs then fit in the largest's memory
            bucket.upload(idle)
            self._replay(bucket)
        backend, one = self.model.backend, torch.ones(1, dtype=torch.int64, device=self.device)
        backend.sample(self._logits[:1], None)
        backend.sample(self._logits[:1].float(), one)
        backend.accepted_lengths(one, one, torch.arange(2, dtype=torch.int32, device=self.device))
        torch.cuda.synchronize(self.device)

    @torch.inference_mode()
    def forward(self, tokens: Tensor, segments: Sequence[Segment]) -> Tensor:
        if len(tokens) > BUCKETS[-1]:
            return super().forward(tokens, segments)
        bucket = self._buckets[bisect_left(BUCKETS, len(tokens))]
        host = pack_segments(segments)
        bucket.upload(host)
        self._tokens[: len(tokens)].copy_(tokens)
        if self.device.type == "cuda":
            self._replay(bucket)
        else:
            self._run(bucket)
        return self._logits[: len(host.rows)]

    def _run(self, bucket: _Bucket) -> None:
        logits = self.model.forward(self._tokens[: bucket.size], bucket.batch, self.cache, bucket.rows)
        self._logits[: bucket.size].copy_(logits)

    def _replay(self, bucket: _Bucket) -> None:
        if bucket.graph is None:
            bucket.graph = self._capture(bucket)
        bucket.graph.replay()

    def _capture(self, bucket: _Bucket) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        with torch.cuda.device(self.device):
            # Triton compiles, and cuBLAS makes this stream's workspace, on first use; a capture allows
            # neither. Running a pass twice is harmless: it writes the same keys and values again.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._run(bucket)
            stream.synchronize()
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                self._run(bucket)
        return graph
