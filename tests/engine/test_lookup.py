"""N-gram lookup, against a search that tries every place."""

import numpy as np
import pytest

from specrl.engine.core.ngram import MAX_MATCH, continuations, find_matches


def search(text):
    for length in (6, 3, 2, 1):
        for source in reversed(range(length, len(text))):
            if text[source - length : source] == text[-length:]:
                sizes = range(1, min(source, MAX_MATCH) + 1)
                return source, max(n for n in sizes if text[source - n : source] == text[-n:])
    return 0, 0


def test_lookup_continues_the_latest_longest_match():
    texts, rows, lengths = (
        np.array([[1, 2, 3, 4, 9, 3, 5, 1, 2, 3] * 2], np.int32),
        np.array([0, 0]),
        np.array([7, 10]),
    )
    sources, matches = find_matches(texts, rows, lengths)
    assert matches.tolist() == [0, 3]
    assert continuations(texts, rows, lengths, sources, 9)[1].tolist() == [4, 9, 3, 5, 1, 2, 3, 4, 9]


@pytest.mark.parametrize("vocabulary", [1, 2, 5, 60])
def test_a_batch_finds_what_a_search_of_each_text_finds(vocabulary):
    rng = np.random.default_rng(vocabulary)
    texts, rows, lengths = (
        rng.integers(vocabulary, size=(300, 300), dtype=np.int32),
        rng.permutation(300),
        np.arange(1, 301),
    )
    expected = [search(texts[row, :length].tolist()) for row, length in zip(rows, lengths, strict=True)]
    assert list(zip(*find_matches(texts, rows, lengths), strict=True)) == expected
