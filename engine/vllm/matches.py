"""How long each request's lookup match is. vLLM's proposer knows, but tells the scheduler only its draft."""

from collections.abc import Sequence

import numpy as np

from specrl.engine.core.ngram import find_matches
from specrl.engine.core.sequences import with_row
from specrl.engine.costs.model import Ints

WINDOW = 2048  # tokens; between one and two of these at a text's end are searched


class Matches:
    """Keeps the end of each text in an array, by ledger row."""

    def __init__(self) -> None:
        self._windows = np.zeros((0, 2 * WINDOW), np.int32)
        self._spans = np.zeros((0, 2), np.int64)  # the part of the text that is in its window

    def start(self, row: int) -> None:
        self._windows, self._spans = with_row(self._windows, row), with_row(self._spans, row)
        self._spans[row] = 0

    def lengths(self, rows: Ints, texts: Sequence[Sequence[int]], ends: Ints) -> Ints:
        starts, known = self._spans[rows].T
        is_full = ends - starts > 2 * WINDOW
        starts[is_full] = known[is_full] = ends[is_full] - WINDOW
        new: list[int] = []
        for text, first, end in zip(texts, known.tolist(), ends.tolist(), strict=True):
            new += text[first:end]
        counts = ends - known
        places = np.arange(len(new)) + (rows * 2 * WINDOW + ends - starts - counts.cumsum()).repeat(counts)
        self._windows.put(places, new)
        self._spans[rows] = np.column_stack([starts, ends])
        return find_matches(self._windows, rows, ends - starts)[1]
