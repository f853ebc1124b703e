"""What the engine needs from a model, and what it gives one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from specrl.engine.core.arrays import Ints
from specrl.kernels.layout import KVCache, RaggedBatch
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.reference import Backend


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    max_length: int
    num_layers: int
    num_kv_heads: int
    head_dim: int
    num_parameters: int  # those that take part in matmuls
    weight_bytes: int  # read by one forward pass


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

    @classmethod
    def of(cls, segments: Segments) -> "Layout":
        slots, counts, num_logits = segments
        counts, starts = counts.astype(np.int32), np.zeros(len(slots) + 1, np.int32)
        counts.cumsum(out=starts[1:])
        owners = np.arange(len(slots)).repeat(counts)
        offsets = np.arange(len(owners), dtype=np.int32) - starts[owners]
        token_slots, rows = slots[owners], (offsets >= (counts - num_logits)[owners]).nonzero()[0]
        return cls(token_slots, offsets, slots, counts, starts, rows, token_slots[rows])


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
        return values * self.backend.dtype.itemsize


class Model(PagedModel):
    """A causal language model."""

    @abstractmethod
    def forward(self, tokens: Tensor, batch: RaggedBatch, cache: KVCache, rows: Tensor) -> Tensor:
        """Add `tokens` [T] to the cache; return the logits [R, vocab] after the tokens at `rows` [R]."""

    def read(self, texts: Tensor, layout: Layout, batch: RaggedBatch, cache: KVCache) -> Rows:
        tokens = texts[layout.token_slots, batch.positions]
        # An id that only the other model has becomes 0, which costs acceptance at worst.
        logits = self.forward(tokens * (tokens < self.shape.vocab_size), batch, cache, layout.rows)
        return Rows(logits, layout.row_slots, batch.positions[layout.rows], tokens[layout.rows])
