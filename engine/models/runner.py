"""Packs sequences into one ragged forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrl.engine.models.base import Model
from specrl.kernels.layout import PAGE_SIZE, KVCache, RaggedBatch


class Segment(NamedTuple):
    """One sequence's share of a pass."""

    start: int  # tokens already in the cache
    length: int  # new tokens, at least 1
    pages: Sequence[int]  # covers at least start + length tokens
    num_logits: int  # logits are wanted after this many of the last new tokens


class HostBatch(NamedTuple):
    """A RaggedBatch's arrays and the logit rows, still on the host."""

    positions: NDArray[np.int32]
    slots: NDArray[np.int32]
    query_starts: NDArray[np.int32]
    context_lengths: NDArray[np.int32]
    page_table: NDArray[np.int32]
    rows: NDArray[np.int64]


def pack_segments(segments: Sequence[Segment]) -> HostBatch:
    page_table = np.zeros((len(segments), max(len(s.pages) for s in segments)), np.int32)
    positions: list[int] = []
    slots: list[int] = []
    rows: list[int] = []
    starts = [0]
    for index, (start, length, pages, num_logits) in enumerate(segments):
        page_table[index, : len(pages)] = pages
        new = range(start, start + length)
        positions += new
        slots += [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in new]
        starts.append(len(positions))
        rows += range(len(positions) - num_logits, len(positions))
    return HostBatch(
        np.array(positions, np.int32),
        np.array(slots, np.int32),
        np.array(starts, np.int32),
        np.array([s.start + s.length for s in segments], np.int32),
        page_table,
        np.array(rows, np.int64),
    )


def to_device(values: NDArray[Any] | Sequence[int], device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work queued on it. Lists become int64."""
    array = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Runner:
    """A model with its cache: `num_pages` pages for sequences, then a scratch page for padding."""

    padded_sizes: tuple[int, ...] = ()  # a pass costs as much as the first of these that holds it

    def __init__(self, model: Model, num_pages: int) -> None:
        self.model = model
        self.num_pages = num_pages
        self.device = model.backend.device
        self.cache = KVCache(self._zero_pages(), self._zero_pages())

    def _zero_pages(self) -> Tensor:
        shape, dtype = self.model.shape, self.model.backend.dtype
        size = (shape.num_layers, self.num_pages + 1, shape.num_kv_heads, PAGE_SIZE, shape.head_dim)
        if self.device.type != "cpu":
            return torch.zeros(size, dtype=dtype, device=self.device)
        # NumPy's zeros take no memory until they are written; torch's take it all at once.
        raw = np.zeros(int(np.prod(size)) * dtype.itemsize, np.uint8)
        return torch.from_numpy(raw).view(dtype).view(size)

    @torch.inference_mode()
    def forward(self, tokens: Tensor, segments: Sequence[Segment]) -> Tensor:
        """Logits [sum of num_logits, vocab] for packed int64 `tokens`, valid until the next call."""
        positions, slots, starts, lengths, page_table, rows = (
            to_device(array, self.device) for array in pack_segments(segments)
        )
        batch = RaggedBatch(positions, slots, starts, lengths, page_table, max(s.length for s in segments))
        return self.model.forward(tokens, batch, self.cache, rows)
