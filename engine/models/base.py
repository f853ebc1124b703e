"""What the engine needs from a model, and what it gives one."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specrl.engine.core.arrays import Int32s, Ints
from specrl.engine.models.updates import Updater
from specrl.kernels.layout import DeltaShape, KVCache, RaggedBatch
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.reference import Backend


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    max_length: int
    num_layers: int  # that attend
    num_kv_heads: int
    head_dim: int
    num_parameters: int  # that a token is multiplied by
    weight_bytes: int  # read by a pass of one token
    expert_bytes: int = 0  # that a large pass reads besides, as it reaches all experts
    recurrent_layers: int = 0
    delta: DeltaShape | None = None  # of those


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


class Layout(NamedTuple):
    """The index arrays uploaded for a pass of T tokens, S sequences and R rows of logits."""

    token_slots: Any  # [T]
    offsets: Any  # [T], within the token's segment
    slots: Any  # [S]
    counts: Any  # [S]
    query_starts: Any  # [S + 1]
    rows: Any  # [R]: which tokens
    row_slots: Any  # [R]
    state_plan: Any  # [S * STATE_COLUMNS], or empty for a model with no recurrent layer

    @classmethod
    def of(cls, segments: Segments, state_plan: Int32s | None = None) -> "Layout":
        slots, counts, num_logits = segments
        counts, starts = counts.astype(np.int32), np.zeros(len(slots) + 1, np.int32)
        counts.cumsum(out=starts[1:])
        owners = np.arange(len(slots)).repeat(counts)
        offsets = np.arange(len(owners), dtype=np.int32) - starts[owners]
        token_slots, rows = slots[owners], (offsets >= (counts - num_logits)[owners]).nonzero()[0]
        plan = counts[:0] if state_plan is None else state_plan.ravel()
        return cls(token_slots, offsets, slots, counts, starts, rows, token_slots[rows], plan)

    def within(self, limits: Tensor) -> "Layout":
        """On the device: with at most `limits[slot]` tokens of each, packed before the padding.

        The last slot is scratch. A row whose token is gone repeats its sequence's last, or goes to scratch.
        """
        scratch, sequences = len(limits) - 1, len(self.slots)
        counts = torch.minimum(self.counts, limits[self.slots])
        starts = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        tokens = torch.arange(len(self.offsets), dtype=torch.int32, device=limits.device)
        owners = torch.searchsorted(starts[1:], tokens, right=True)
        token_slots = F.pad(self.slots, (0, 1), value=scratch)[owners]
        offsets = (tokens - starts[owners]) * (owners < sequences)
        row_owners = torch.searchsorted(self.query_starts[1:-1], self.rows, right=True)
        last = counts[row_owners] - 1
        rows = starts[row_owners] + torch.minimum(self.offsets[self.rows], last).clamp(min=0)
        row_slots = self.row_slots.masked_fill(last < 0, scratch)
        return Layout(token_slots, offsets, self.slots, counts, starts, rows, row_slots, self.state_plan)


class PagedModel(ABC):
    """Anything that runs over packed tokens and a paged cache."""

    shape: ModelShape
    backend: Backend
    capturable = False  # whether `read` is free of host synchronisation and data-dependent shapes

    @abstractmethod
    def read(self, texts: Tensor, layout: Layout, batch: RaggedBatch, cache: KVCache) -> Rows:
        """Add the pass's part of `texts` [slots, positions] to the cache."""

    @property
    def page_bytes(self) -> int:
        values = 2 * self.shape.num_layers * self.shape.num_kv_heads * PAGE_SIZE * self.shape.head_dim
        return values * self.backend.cache_dtype.itemsize

    def state_sizes(self, max_depth: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one sequence in one recurrent layer: its float32 state, and its ring of recent projections."""
        delta = self.shape.delta
        assert delta
        return (delta.value_heads, delta.key_dim, delta.value_dim), (delta.taps - 1 + max_depth, delta.kept)

    def state_bytes(self, max_depth: int) -> int:
        """That a sequence holds, however long it is."""
        if not self.shape.delta:
            return 0
        state, recent = map(math.prod, self.state_sizes(max_depth))
        return self.shape.recurrent_layers * (4 * state + self.backend.dtype.itemsize * recent)


class Model(PagedModel):
    """A causal language model."""

    updater: Updater

    @abstractmethod
    def forward(self, tokens: Tensor, batch: RaggedBatch, cache: KVCache, rows: Tensor) -> Tensor:
        """Add `tokens` [T] to the cache; return the logits [R, vocab] after the tokens at `rows` [R]."""

    def read(self, texts: Tensor, layout: Layout, batch: RaggedBatch, cache: KVCache) -> Rows:
        tokens = texts[layout.token_slots, batch.positions]
        # An id that only the other model has becomes 0, which costs acceptance at worst.
        logits = self.forward(tokens * (tokens < self.shape.vocab_size), batch, cache, layout.rows)
        return Rows(logits, layout.row_slots, batch.positions[layout.rows], tokens[layout.rows])
