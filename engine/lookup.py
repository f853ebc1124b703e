"""The n-gram drafter: guess that the text goes on as it did the last time it ended this way."""

from collections.abc import Sequence

import numpy as np

from specrl.engine.costs import Ints

MAX_MATCH = 16
_KEY_LENGTHS = (6, 3, 2, 1)  # longest first; a match is then extended backwards


class LookupIndex:
    """Follows a growing list of tokens, in constant time a token."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}  # an n-gram to the position after its latest use
        self._source = 0
        self.match = 0  # how many of the last tokens also stand just before `_source`

    def extend(self, new_tokens: Sequence[int]) -> None:
        tokens = self._tokens
        for token in new_tokens:
            # Indexed only once a token follows, so that the end of the text never matches itself.
            for length in _KEY_LENGTHS:
                self._after[tuple(tokens[-length:])] = len(tokens)
            tokens.append(token)
        self._source = next(filter(None, (self._after.get(tuple(tokens[-n:])) for n in _KEY_LENGTHS)), 0)
        match, limit = 0, min(self._source, MAX_MATCH)
        while match < limit and tokens[self._source - 1 - match] == tokens[-1 - match]:
            match += 1
        self.match = match

    def propose(self, depth: int) -> list[int]:
        """`depth` tokens if there is a match; a continuation that reaches the end repeats."""
        if not self.match:
            return []
        period = len(self._tokens) - self._source
        return [self._tokens[self._source + step % period] for step in range(depth)]


def trace_lookup(prompt: Sequence[int], output: Sequence[int]) -> tuple[Ints, Ints]:
    """Before each output token: the match length, and how many proposed tokens would be accepted."""
    index = LookupIndex()
    index.extend(prompt)
    matches, runs = np.zeros(len(output), np.int8), np.zeros(len(output), np.int8)
    for position, token in enumerate(output):
        matches[position] = index.match
        for guess, truth in zip(
            index.propose(MAX_MATCH), output[position : position + MAX_MATCH], strict=False
        ):
            if guess != truth:
                break
            runs[position] += 1
        index.extend([token])
    return matches, runs
