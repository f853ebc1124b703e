"""N-gram lookup: guess that a text goes on as it did the last time it ended this way.

There is no index to keep up. A scan reads four bytes for each token, of which attention reads thousands.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from specrl.engine.core.arrays import Int32s, Ints
from specrl.engine.core.compiler import allocating, subroutine

MAX_MATCH = 16
FORCED = MAX_MATCH + 1.0  # the signal, from either drafter, of a token that a grammar forces
SCAN_TOKENS = 32  # that are compared at once, with SIMD
GOOD_MATCH = 6  # tokens; the latest match this long ends the search
# By the length of the best match so far: how long an earlier one must be to take its place.
_TO_BEAT = np.array([1, 2, 3, GOOD_MATCH, GOOD_MATCH, GOOD_MATCH])

Texts = Annotated[Int32s, 2]


@subroutine
def _may_match(block: Int32s, last: int, before: int) -> bool:
    """Whether these two tokens stand together among the first SCAN_TOKENS + 1."""
    found = np.int32(0)
    for place in range(SCAN_TOKENS):
        found |= np.int32((block[place + 1] == np.int32(last)) & (block[place] == np.int32(before)))
    return bool(found)


@subroutine
def better_match(text: Int32s, length: int, other: Int32s, source: int, best_match: int) -> int:
    """How many of the text's last tokens stand before `other[source]`; 0 unless that beats a later match."""
    match = 0
    while match < min(source, length, MAX_MATCH) and other[source - 1 - match] == text[length - 1 - match]:
        match += 1
    return match if match >= _TO_BEAT[best_match] else 0


@subroutine
def find_match(text: Int32s, length: int) -> tuple[int, int]:
    """Where the likeliest continuation of `text[:length]` starts, and the match's length; or two zeros."""
    return find_match_in(text, length, text, length)


@subroutine
def find_match_in(text: Int32s, length: int, other: Int32s, other_length: int) -> tuple[int, int]:
    """`find_match`, with the continuation in `other[:other_length]`."""
    best_source = best_match = 0
    end, last = other_length - 1, text[length - 1]
    while end > 0 and best_match < GOOD_MATCH:
        first = max(end - SCAN_TOKENS, 0)
        if not (best_match and first) or _may_match(other[first - 1 :], last, text[length - 2]):
            for source in range(end, first, -1):
                # An unsigned index needs no check for wrapping.
                if other[np.uint64(source - 1)] == last and best_match < GOOD_MATCH:
                    match = better_match(text, length, other, source, best_match)
                    best_source, best_match = (source, match) if match else (best_source, best_match)
        end = first
    return best_source, best_match


@allocating
def find_matches(texts: Texts, rows: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """`find_match` for each `texts[row, :length]`."""
    sources, matches = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        sources[index], matches[index] = find_match(texts[rows[index]], lengths[index])
    return sources, matches


@subroutine
def write_continuation(text: Int32s, length: int, source: int, guess: Int32s) -> None:
    """Fill `guess` from `text[source:length]`, which repeats if it is too short."""
    for place in range(len(guess)):
        guess[place] = text[source + place % (length - source)]


@allocating
def continuations(texts: Texts, rows: Ints, lengths: Ints, sources: Ints, depth: int) -> Texts:
    """[N, depth]: `write_continuation` for each."""
    guesses = np.empty((len(rows), depth), np.int32)
    for index in range(len(rows)):
        write_continuation(texts[rows[index]], lengths[index], sources[index], guesses[index])
    return guesses


@subroutine
def match_signal(match: int, position: int) -> float:
    """Of a draft's token. Each accepted token makes the match one longer."""
    return float(min(match + position, MAX_MATCH))


@subroutine
def lookup_signal(forced: int, match: int, position: int) -> float:
    """In a draft that begins with `forced` tokens, after which lookup has its match."""
    return FORCED if position < forced else match_signal(match, position - forced)


@subroutine
def lookup_room(forced: int, match: int, guessed: int) -> int:
    return forced + guessed * (match > 0)


def trace_lookup(prompt: Sequence[int], output: Sequence[int]) -> tuple[Ints, Ints]:
    """Before each output token: the match length, and how many proposed tokens would be accepted."""
    text = np.array([[*prompt, *output, *[-1] * MAX_MATCH]], np.int32)
    lengths = len(prompt) + np.arange(len(output))
    rows = np.zeros_like(lengths)
    sources, matches = find_matches(text, rows, lengths)
    truth = text[0, lengths[:, None] + np.arange(MAX_MATCH)]
    is_right = continuations(text, rows, lengths, sources, MAX_MATCH) == truth
    return matches.astype(np.int8), (is_right.cumprod(1).sum(1) * (sources > 0)).astype(np.int8)
