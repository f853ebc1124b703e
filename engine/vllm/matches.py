"""The length of each request's lookup match. vLLM's proposer tells the scheduler only its draft."""

from collections.abc import Iterable, Sequence

import numpy as np

from specrl.engine.core.arrays import Ints, with_row
from specrl.engine.core.compiler import allocating
from specrl.engine.core.ngram import Texts, find_match

WINDOW = 2048  # tokens; between one and two of these at a text's end are searched


@allocating
def _search(windows: Texts, rows: Ints, new: Ints, counts: Ints, lengths: Ints, wanted: Ints) -> Ints:
    """Each window first gets its `counts` of the `new` tokens, and then holds `lengths`."""
    matches, first = np.zeros(len(rows), np.int64), 0
    for index, row in enumerate(rows):
        for place in range(counts[index]):
            windows[row, lengths[index] - counts[index] + place] = new[first + place]
        first += counts[index]
        if wanted[index]:
            matches[index] = find_match(windows[row], lengths[index])[1]
    return matches


class Matches:
    """Keeps the end of each text in an array, by row of the sequence table."""

    def __init__(self) -> None:
        self._windows = np.zeros((0, 2 * WINDOW), np.int32)
        self._starts, self._ends = np.zeros(
            (2, 0), np.int64
        )  # of the part of each text that is in its window

    def start(self, row: int) -> None:
        self._windows = with_row(self._windows, row)
        self._starts, self._ends = with_row(self._starts, row), with_row(self._ends, row)
        self._starts[row] = self._ends[row] = 0

    def lengths(self, rows: Ints, texts: Iterable[Sequence[int]], ends: Ints, wanted: Ints) -> Ints:
        """For `texts` that now have `ends` tokens; 0 where `wanted` is."""
        starts, known = self._starts[rows], self._ends[rows]
        if np.count_nonzero(is_full := ends - starts > 2 * WINDOW):
            self._starts[rows[is_full]] = starts[is_full] = known[is_full] = ends[is_full] - WINDOW
        new: list[int] = []
        for text, first, end in zip(texts, known.tolist(), ends.tolist(), strict=True):
            new += text[first:end]
        self._ends[rows], counts = ends, ends - known
        return _search(
            self._windows, rows, np.fromiter(new, np.int64, counts.sum()), counts, ends - starts, wanted
        )
