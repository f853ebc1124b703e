"""The length of each request's lookup match. vLLM's proposer tells the scheduler only its draft.

vLLM's own work leaves the processor's cache cold, and a scan of every text would then take most of our time.
So each place in a text points to the last where a pair of tokens with the same hash ended.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from specrl.engine.core.arrays import Ints, with_row
from specrl.engine.core.compiler import allocating
from specrl.engine.core.ngram import GOOD_MATCH, Texts, better_match, find_match

WINDOW = 2048  # tokens; between one and two of these at a text's end are searched
BUCKETS = 1024


@allocating
def _search(
    windows: Texts,
    earlier: Texts,
    latest: Texts,
    rows: Ints,
    new: Ints,
    starts: Ints,
    ends: Ints,
    scans: bool,
) -> Ints:
    """Each window first gets `new` tokens, from its entry of `starts` to that of `ends`."""
    matches, taken = np.zeros(len(rows), np.int64), 0
    for index, row in enumerate(rows):
        text, end = windows[row], ends[index]
        if not starts[index]:
            latest[row] = 0
        for place in range(starts[index], end):
            text[place] = new[taken]
            taken += 1
            bucket = (text[max(place - 1, 0)] * 31 + text[place]) % BUCKETS
            earlier[row, place], latest[row, bucket] = latest[row, bucket], place
        place = earlier[row, end - 1]
        while place and matches[index] < GOOD_MATCH:
            matches[index] = (
                better_match(text, end, text, place + 1, max(matches[index], 1)) or matches[index]
            )
            place = earlier[row, place]
        if scans and not matches[index]:
            matches[index] = find_match(text, end)[1]
    return matches


class Matches:
    """Keeps the end of each text in an array, by row of the sequence table."""

    def __init__(self) -> None:
        self._index = [np.zeros((0, width), np.int32) for width in (2 * WINDOW, 2 * WINDOW, BUCKETS)]
        self._starts, self._ends = np.zeros((2, 0), np.int64)  # of each window, in its text

    def start(self, row: int) -> None:
        self._index = [with_row(array, row) for array in self._index]
        self._starts, self._ends = with_row(self._starts, row), with_row(self._ends, row)
        self._starts[row] = self._ends[row] = 0

    def lengths(self, rows: Ints, texts: Iterable[Sequence[int]], ends: Ints, *, scans: bool) -> Ints:
        """For `texts` that now have `ends` tokens. A match of one token counts as none, unless it `scans`."""
        starts, known = self._starts[rows], self._ends[rows]
        if np.count_nonzero(is_full := ends - starts > 2 * WINDOW):
            self._starts[rows[is_full]] = starts[is_full] = known[is_full] = ends[is_full] - WINDOW
        new: list[int] = []
        for text, first, end in zip(texts, known.tolist(), ends.tolist(), strict=True):
            new += text[first:end]
        self._ends[rows] = ends
        windows, earlier, latest = self._index
        return _search(
            windows,
            earlier,
            latest,
            rows,
            np.fromiter(new, np.int64, (ends - known).sum()),
            known - starts,
            ends - starts,
            scans,
        )
