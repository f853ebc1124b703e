"""What followed each context in earlier answers, in a table of fixed size."""

import hashlib

import numpy as np

from specrl.engine.core.arrays import Floats, Ints

ORDERS = np.array([1, 2, 3, 4, 6, 8])  # tokens of context
LONGEST = int(ORDERS[-1])
TABLE_BITS = 20  # 16 MiB, and room for the contexts of about 100,000 tokens before many collide
MOST_VOTES = 6  # counts are told apart up to here
PRIOR_TRIALS = 5.0
_ENTRY = np.dtype([("check", np.uint32), ("token", np.int32), ("lead", np.int32), ("seen", np.int32)])
_MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=LONGEST, dtype=np.uint64) * 2 + 1


def owner_of(salt: str) -> int:
    """The owner id of a cache salt: 0 for no salt, and otherwise below 2**63."""
    return int.from_bytes(hashlib.sha256(salt.encode()).digest()[:8]) >> 1 if salt else 0


class SuffixStore:
    """A hash table from n-gram context to its majority next token (Boyer-Moore vote). Collisions evict.

    A guess's probability is the hit rate of guesses with the same n-gram order, vote lead and votes against.
    Each answer scores the table's guesses before it joins the table.
    An owner is hashed with each context, so one owner's answers never give another a guess.
    """

    def __init__(self) -> None:
        self._table = np.zeros(2**TABLE_BITS, _ENTRY)
        order, lead, dissent = np.meshgrid(ORDERS, *[np.arange(MOST_VOTES + 1)] * 2, indexing="ij")
        self._trials = np.full(order.shape, PRIOR_TRIALS)
        self._hits = PRIOR_TRIALS * (lead + dissent / 2) / (lead + dissent + 4 / order)

    def _look_up(self, contexts: Ints, owners: Ints | int) -> tuple[Ints, Ints, np.ndarray]:
        """For `contexts` [N, LONGEST], latest token first: places, checks and entries, each [N, orders]."""
        hashes = ((contexts.astype(np.uint64) + 2) * _MULTIPLIERS).cumsum(1)[:, ORDERS - 1]
        hashes += np.asarray(owners, np.uint64).reshape(-1, 1)
        hashes = (hashes ^ hashes >> 29) * _MULTIPLIERS[0]
        places, checks = (hashes >> (64 - TABLE_BITS)).astype(np.int64), hashes.astype(np.uint32)
        entries = self._table[places]
        entries[entries["check"] != checks] = 0
        return places, checks, entries

    @staticmethod
    def _kinds(entries: np.ndarray) -> tuple[Ints, Ints, Ints]:
        lead, dissent = np.minimum([entries["lead"], entries["seen"] - entries["lead"]], MOST_VOTES)
        return np.broadcast_to(np.arange(len(ORDERS)), lead.shape), lead, dissent

    def guess(self, contexts: Ints, owners: Ints | int = 0) -> tuple[Ints, Floats]:
        """The likeliest next token after each context, and its probability; 0 where there is none."""
        entries = self._look_up(contexts, owners)[2]
        kinds = self._kinds(entries)
        probs = self._hits[kinds] / self._trials[kinds] * (entries["seen"] > 0)
        best = np.arange(len(contexts)), probs.argmax(1)
        return entries["token"][best], probs[best]

    def add(self, text: Ints, answer_start: int, owner: int = 0) -> None:
        """Insert an answer's n-grams. A context that the answer repeats votes once."""
        ends = np.arange(answer_start, len(text))
        places, checks, entries = self._look_up(contexts_of(text[None], 0 * ends, ends), owner)
        following = text[ends, None]
        was_seen, agrees = entries["seen"] > 0, entries["token"] == following
        kinds = tuple(part[was_seen] for part in self._kinds(entries))
        np.add.at(self._trials, kinds, 1)
        np.add.at(self._hits, kinds, agrees[was_seen])
        is_open = entries["lead"] == 0
        entries["token"] = np.where(is_open, following, entries["token"])
        entries["lead"] += np.where(is_open | agrees, 1, -1)
        entries["seen"] += 1
        entries["check"] = checks
        self._table[places] = entries


def contexts_of(texts: Ints, rows: Ints, lengths: Ints) -> Ints:
    """[N, LONGEST]: each text's last tokens, latest first, and -1 before its start."""
    places = lengths[:, None] - 1 - np.arange(LONGEST)
    return np.where(places >= 0, texts[rows[:, None], places.clip(0)], -1)
