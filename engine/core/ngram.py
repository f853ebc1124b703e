"""N-gram lookup: guess that a text goes on as it did the last time it ended this way.

There is no index to keep up. Comparing the last token with a whole context reads four bytes for each
token of which attention reads thousands, and takes the same few array operations for any batch.
"""

from collections.abc import Sequence

import numpy as np

from specrl.engine.costs.model import Floats, Ints

MAX_MATCH = 16
SCAN_TOKENS = 2048  # of each text at once, so that one long text does not widen the scan of all
TRACE_POSITIONS = 256  # at once, which bounds the memory
# By the length of a match, up to 6: among matches of one rank the latest wins.
_RANKS = np.array([0, 1, 2, 3, 3, 3, 4], np.int64) << 32
_BACK = np.arange(1, MAX_MATCH + 2)


def _match_lengths(flat: Ints, starts: Ints, sources: Ints, lengths: Ints, limit: int) -> Ints:
    """How many of each text's last tokens, up to `limit`, also stand just before its source."""
    back = _BACK[: limit + 1]
    # Reading before a text's start is harmless, as the count is cut there.
    same = flat.take((starts + sources)[:, None] - back) == flat.take((starts + lengths)[:, None] - back)
    same[:, limit] = False
    matched: Ints = np.minimum(same.argmin(1), sources)
    return matched


def find_matches(texts: Ints, rows: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """For each `texts[row, :length]`: where its likeliest continuation starts, and the match's length.

    Both are 0 where there is none. `texts` is contiguous, and wider than MAX_MATCH.
    """
    flat, starts = texts.reshape(-1), rows * texts.shape[1]
    last, best = flat[starts + lengths - 1], np.zeros(len(rows), np.int64)
    longest = int(lengths.max(initial=0)) - 1
    for first in range(0, longest, SCAN_TOKENS):
        reaching = (lengths > first).nonzero()[0]
        block = texts[rows[reaching], first : min(first + SCAN_TOKENS, longest)]
        owners, columns = np.divmod((block == last[reaching, None]).ravel().nonzero()[0], block.shape[1])
        owners, sources = reaching[owners], columns + (first + 1)
        inside = sources < lengths[owners]
        owners, sources = owners[inside], sources[inside]
        matched = _match_lengths(flat, starts[owners], sources, lengths[owners], len(_RANKS) - 1)
        np.maximum.at(best, owners, _RANKS[matched] + sources)
    sources = best & 0xFFFFFFFF
    return sources, _match_lengths(flat, starts, sources, lengths, MAX_MATCH)


def continuations(texts: Ints, rows: Ints, lengths: Ints, sources: Ints, depth: int) -> Ints:
    """[N, depth]. One that reaches the end of its text repeats."""
    guesses: Ints = texts[rows[:, None], sources[:, None] + np.arange(depth) % (lengths - sources)[:, None]]
    return guesses


def match_signals(matches: Ints, depth: int) -> Floats:
    """[N, depth]: each accepted token makes the match one longer."""
    signals: Floats = np.minimum(matches[:, None] + np.arange(depth, dtype=float), MAX_MATCH)
    return signals


def trace_lookup(prompt: Sequence[int], output: Sequence[int]) -> tuple[Ints, Ints]:
    """Before each output token: the match length, and how many proposed tokens would be accepted."""
    text = np.array([[*prompt, *output, *[-1] * (MAX_MATCH + 1)]], np.int32)
    matches, runs = np.zeros((2, len(output)), np.int8)
    for first in range(0, len(output), TRACE_POSITIONS):
        part = slice(first, first + TRACE_POSITIONS)
        lengths = len(prompt) + np.arange(len(output))[part]
        rows = np.zeros_like(lengths)
        sources, matches[part] = find_matches(text, rows, lengths)
        truth = text[0, lengths[:, None] + np.arange(MAX_MATCH)]
        right = continuations(text, rows, lengths, sources, MAX_MATCH) == truth
        runs[part] = right.cumprod(1).sum(1) * (sources > 0)
    return matches, runs
