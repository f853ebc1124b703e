"""Packs sequences into one ragged forward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specrl.engine.costs import Ints
from specrl.engine.models.base import Model
from specrl.engine.models.texts import Texts
from specrl.engine.pages import PageTables, pages_for
from specrl.kernels.cpu.backend import CpuBackend
from specrl.kernels.layout import PAGE_SIZE, KVCache, RaggedBatch


class Segments(NamedTuple):
    """The sequences of a pass. Each feeds the tokens of its text that follow those in the cache."""

    slots: Ints
    counts: Ints  # new tokens, at least 1
    num_logits: Ints  # logits are wanted after this many of the last of them


class Rows(NamedTuple):
    """A row of logits for each token that wanted one, with that token. All are on the device."""

    logits: Tensor
    slots: Tensor
    positions: Tensor
    fed: Tensor


# What follows a pass on the device, such as sampling. Its results have an entry for each row.
Tail = Callable[[Rows], tuple[Tensor, ...]]


class Layout(NamedTuple):
    """All that the device is told of a pass of T tokens, S sequences and R rows; it has the rest already."""

    token_slots: Any  # [T]
    offsets: Any  # [T], within the token's segment
    slots: Any  # [S]
    counts: Any  # [S]
    query_starts: Any  # [S + 1]
    rows: Any  # [R]: which tokens
    row_slots: Any  # [R]

    @classmethod
    def of(cls, segments: Segments) -> "Layout":
        slots, counts, num_logits = segments
        counts, starts = counts.astype(np.int32), np.zeros(len(slots) + 1, np.int32)
        counts.cumsum(out=starts[1:])
        owners = np.arange(len(slots)).repeat(counts)
        offsets = np.arange(len(owners), dtype=np.int32) - starts[owners]
        token_slots, rows = slots[owners], (offsets >= (counts - num_logits)[owners]).nonzero()[0]
        return cls(token_slots, offsets, slots, counts, starts, rows, token_slots[rows])


def only_rows(rows: Rows) -> tuple[Tensor, ...]:
    return rows


class Runner:
    """A model with its cache: `num_pages` pages for sequences, then a scratch page for padding."""

    padded_sizes: tuple[int, ...] = ()  # a pass costs as much as the first of these that holds it

    def __init__(self, model: Model, texts: Texts, num_pages: int) -> None:
        self.model = model
        self.texts = texts
        self.link, self.device = texts.link, model.backend.device
        self.pages = PageTables(texts, num_pages, model.shape.max_length)
        self.cache = KVCache(self._zero_pages(), self._zero_pages())
        self.passes = 0
        self._packer = None
        if isinstance(backend := model.backend, CpuBackend) and self.link.is_shared:
            state = texts.tokens.device, self.pages.table.device, self.pages.cached.device
            self._packer = backend.packer(*state, model.shape.vocab_size)

    def _zero_pages(self) -> Tensor:
        shape, dtype = self.model.shape, self.model.backend.dtype
        size = (
            shape.num_layers,
            self.pages.pool.num_pages + 1,
            shape.num_kv_heads,
            PAGE_SIZE,
            shape.head_dim,
        )
        if self.device.type != "cpu":
            return torch.zeros(size, dtype=dtype, device=self.device)
        # NumPy's zeros take no memory until they are written; torch's take it all at once.
        raw = np.zeros(int(np.prod(size)) * dtype.itemsize, np.uint8)
        return torch.from_numpy(raw).view(dtype).view(size)

    def warm_up(self, *tails: Tail) -> None:
        """Prepare for passes with these tails, so that no timed step pays for it."""

    def forward(self, segments: Segments) -> Rows:
        return Rows(*self.run(segments, only_rows))

    def run(self, segments: Segments, tail: Tail) -> tuple[Tensor, ...]:
        """One pass, and the results of its tail, which are valid until the next. Needs inference mode."""
        self.passes += 1
        if self._packer:
            tokens, batch, rows, *about_rows = self._packer(*segments)
            return tail(Rows(self.model.forward(tokens, batch, self.cache, rows), *about_rows))
        cached = self.pages.cached.host
        ends = cached[segments.slots] + segments.counts
        results = self._launch(Layout.of(segments), int(segments.counts.max()), int(ends.max()), tail)
        cached[segments.slots] = ends
        return results

    def _launch(self, layout: Layout, width: int, longest: int, tail: Tail) -> tuple[Tensor, ...]:
        joined = self.link.upload(np.concatenate(layout, dtype=np.int32))
        return self._compute(Layout(*joined.split([len(field) for field in layout])), width, longest, tail)

    def _compute(self, layout: Layout, width: int, longest: int, tail: Tail) -> tuple[Tensor, ...]:
        """No shape here depends on a value, and nothing waits for one, so a graph can hold it."""
        table, cached = self.pages.table.device, self.pages.cached.device
        positions = cached[layout.token_slots] + layout.offsets
        cached[layout.slots] = lengths = cached[layout.slots] + layout.counts
        places = table[layout.token_slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        pages = table[layout.slots, : pages_for(longest)]
        batch = RaggedBatch(positions, places, layout.query_starts, lengths, pages, width)
        tokens = self.texts.tokens.device[layout.token_slots, positions]
        # An id that only the other model has becomes 0, which costs acceptance at worst.
        logits = self.model.forward(
            tokens * (tokens < self.model.shape.vocab_size), batch, self.cache, layout.rows
        )
        return tail(Rows(logits, layout.row_slots, positions[layout.rows], tokens[layout.rows]))
