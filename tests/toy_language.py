"""A language of token ids that a tiny model learns in seconds, in two dialects.

Prose starts with one of two keys, which says how each word follows the last. It takes attention to know the
key, and no word comes twice for a long time, so lookup is of no use. A chant goes round a short ring of words
that no head was trained on, which suits lookup alone.
"""

import numpy as np

KEYS = (200, 201)
WORDS = range(64, 128)
CHANT_WORDS, RING = range(8, 38), 5
_ORDERS = [np.random.default_rng(key).permutation(WORDS) for key in KEYS]
_NEXT = [dict(zip(order.tolist(), np.roll(order, -1).tolist(), strict=True)) for order in _ORDERS]


def prose(rng, length, noise=0.0):
    key = int(rng.integers(len(KEYS)))
    text = [KEYS[key], int(rng.choice(WORDS))]
    while len(text) < length:
        text.append(int(rng.choice(WORDS)) if rng.random() < noise else _NEXT[key][text[-1]])
    return text


def chant(rng, length):
    first = int(rng.choice(CHANT_WORDS[::RING]))
    return (first + (rng.integers(RING) + np.arange(length)) % RING).tolist()
