"""Packs sequences into one ragged forward pass."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.pages import NO_LIMIT, PageTables, pages_for
from specrl.engine.builtin.states import ANY_DEPTH, RecurrentStates, StateRoom
from specrl.engine.models.base import Layout, Model, PagedModel, Rows, Segments
from specrl.engine.models.texts import Texts
from specrl.kernels.cpu.backend import CpuBackend
from specrl.kernels.layout import STATE_COLUMNS, KVCache, RaggedBatch
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.reference import Backend

__all__ = ["Rows", "Runner", "Segments", "Tail", "lazy_zeros", "only_rows"]


# What follows a pass on the device, such as sampling. Its results have an entry for each row.
Tail = Callable[[Rows], tuple[Tensor, ...]]


def only_rows(rows: Rows) -> tuple[Tensor, ...]:
    return rows


def lazy_zeros(size: tuple[int, ...], backend: Backend, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or backend.dtype
    if backend.device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=backend.device)
    # NumPy's zeros take no memory until they are written; torch's take it all at once.
    raw = np.zeros(int(np.prod(size)) * dtype.itemsize, np.uint8)
    return torch.from_numpy(raw).view(dtype).view(size)


class Runner:
    """A model with its cache: `num_pages` pages for sequences, then a scratch page for padding."""

    padded_sizes: tuple[int, ...] = ()  # a pass costs as much as the first of these that holds it

    def __init__(self, model: PagedModel, texts: Texts, num_pages: int, room: StateRoom = ANY_DEPTH) -> None:
        self.model = model
        self.texts = texts
        self.device_state, self.device = texts.device_state, model.backend.device
        self.state_room, self.states = room, None
        self.cache = KVCache(self._zero_pages(num_pages), self._zero_pages(num_pages))
        if model.shape.delta:
            entries = model.shape.recurrent_layers, texts.num_slots + room.snapshots
            matrices, recent = model.state_sizes(room.max_depth)
            states = lazy_zeros((*entries, *matrices), model.backend, torch.float32)
            self.cache = replace(
                self.cache, states=states, recent=lazy_zeros((*entries, *recent), model.backend)
            )
            self.states = RecurrentStates(texts, self.cache, room)
        self.pages = PageTables(texts, num_pages, model.shape.max_length, self.states)
        self.passes = 0
        self._packer = None
        if (
            isinstance(model, Model)
            and isinstance(backend := model.backend, CpuBackend)
            and self.device_state.is_shared
        ):
            state = texts.tokens.device, self.pages.table.device, self.pages.cached.device
            self._packer = backend.packer(*state, model.shape.vocab_size)

    def _zero_pages(self, num_pages: int) -> Tensor:
        shape = self.model.shape
        size = (shape.num_layers, num_pages + 1, shape.num_kv_heads, PAGE_SIZE, shape.head_dim)
        return lazy_zeros(size, self.model.backend, self.model.backend.cache_dtype)

    def warm_up(self, *tails: Tail) -> None:
        """Prepare for passes with these tails, so that no timed step pays for it."""

    def forget_graphs(self) -> None:
        """Before its tensors move. `warm_up` captures them again."""

    def forward(self, segments: Segments) -> Rows:
        return Rows(*self.run(segments, only_rows))

    def run(self, segments: Segments, tail: Tail) -> tuple[Tensor, ...]:
        """One pass, and the results of its tail, which are valid until the next. Needs inference mode."""
        self.passes += 1
        cached, slots, counts = self.pages.cached.host, segments.slots, segments.counts
        plan = self.states.plan(slots, cached[slots], counts) if self.states else None
        if self._packer and isinstance(self.model, Model):
            tokens, batch, rows, *about_rows = self._packer(*segments)
            batch = batch if plan is None else replace(batch, state_plan=torch.from_numpy(plan))
            return tail(Rows(self.model.forward(tokens, batch, self.cache, rows), *about_rows))
        ends = cached[slots] + counts
        results = self._launch(Layout.of(segments, plan), int(counts.max()), int(ends.max()), tail)
        cached[slots] = ends
        return results

    def _launch(self, layout: Layout, width: int, longest: int, tail: Tail) -> tuple[Tensor, ...]:
        joined = self.device_state.upload(np.concatenate(layout, dtype=np.int32))
        return self._compute(Layout(*joined.split([len(field) for field in layout])), width, longest, tail)

    def _compute(self, layout: Layout, width: int, longest: int, tail: Tail) -> tuple[Tensor, ...]:
        """No shape here depends on a value, and nothing waits for one, so a graph can hold it."""
        table, cached = self.pages.table.device, self.pages.cached.device
        if self.model.backend.skips_padding:
            layout = layout.within(self.pages.limits)
            self.pages.limits.index_fill_(0, layout.slots.long(), NO_LIMIT)
        positions = cached[layout.token_slots] + layout.offsets
        cached[layout.slots] = lengths = cached[layout.slots] + layout.counts
        places = table[layout.token_slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        pages = table[layout.slots, : pages_for(longest)]
        plan = layout.state_plan.view(-1, STATE_COLUMNS) if self.states else None
        batch = RaggedBatch(positions, places, layout.query_starts, lengths, pages, width, plan)
        return tail(self.model.read(self.texts.tokens.device, layout, batch, self.cache))
