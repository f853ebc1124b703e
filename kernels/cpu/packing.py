"""Python's side of packing.h."""

import ctypes
from ctypes import byref, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrl.kernels.cpu.native import pointer, struct
from specrl.kernels.layout import RaggedBatch

REMEMBERED_SHAPES = 256  # making a pass's views takes longer than filling them
_Slots = struct((c_void_p, "texts table cached"), (c_int32, "text_width table_width vocab"))


class Packed(NamedTuple):
    """A pass's inputs, valid until the next. The last four have an entry for each row of logits."""

    tokens: Tensor
    batch: RaggedBatch
    rows: Tensor
    slots: Tensor
    positions: Tensor
    fed: Tensor


class Packer:
    """Builds a pass's inputs from int32 texts, page tables and cache lengths, each indexed by slot."""

    def __init__(
        self, library: ctypes.CDLL, texts: Tensor, table: Tensor, cached: Tensor, vocab: int
    ) -> None:
        self._pack = library.pack_segments
        self._pack.restype = c_int64
        self._kept = texts, table, cached  # alive, for the pointers
        self._state = byref(_Slots(*map(pointer, self._kept), texts.shape[1], table.shape[1], vocab))
        self._sizes = (c_int32 * 4)()
        self._grow(1024)

    def _grow(self, length: int) -> None:
        self._room, self._buffer = length, torch.empty(length, dtype=torch.int32)
        self._out = pointer(self._buffer), c_int64(length)
        self._views: dict[tuple[int, bytes], Packed] = {}

    def __call__(self, slots: NDArray[Any], counts: NDArray[Any], num_logits: NDArray[Any]) -> Packed:
        """Takes slots, new tokens and logits wanted, and counts the tokens as cached."""
        sequences, columns = len(slots), (slots.tobytes(), counts.tobytes(), num_logits.tobytes())
        if not len(columns[0]) == len(columns[1]) == len(columns[2]) == 8 * sequences:
            return self(*(column.astype(np.int64) for column in (slots, counts, num_logits)))
        while (length := self._pack(self._state, *columns, sequences, self._sizes, *self._out)) > self._room:
            self._grow(2 * length)
        if (packed := self._views.get(key := (sequences, bytes(self._sizes)))) is None:
            if len(self._views) == REMEMBERED_SHAPES:
                self._views.clear()
            packed = self._views[key] = self._split(length, sequences, *self._sizes)
        return packed

    def _split(self, length: int, sequences: int, tokens: int, rows: int, pages: int, width: int) -> Packed:
        sizes = [*[tokens] * 3, *[rows] * 4, sequences + 1, sequences, sequences * pages]
        ids, positions, places, *by_row, starts, lengths, table = self._buffer[:length].split(sizes)
        batch = RaggedBatch(positions, places, starts, lengths, table.view(sequences, pages), width)
        return Packed(ids, batch, *by_row)
