"""The n-gram drafter. It costs nothing, and knows how likely its tokens are before it drafts."""

import numpy as np

from specrl.engine.core.arrays import Array, Floats, Ints
from specrl.engine.core.compiler import allocating, compiled
from specrl.engine.core.ngram import Texts as TokenRows
from specrl.engine.core.ngram import continuations, find_match, match_signal
from specrl.engine.core.observation import Observation
from specrl.engine.core.sequences import LOOKUP, SequenceState
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.drafters.base import Drafter, Order, Proposal
from specrl.engine.models.texts import Texts


@compiled
def _search(tokens: TokenRows, lengths: Ints, slots: Ints, sources: Ints, matches: Ints) -> None:
    for slot in slots:
        sources[slot], matches[slot] = find_match(tokens[slot], lengths[slot])


@compiled
def _estimate(sequences: Array[SequenceState], slots: Ints, matches: Ints) -> None:
    for index, sequence in enumerate(sequences):
        sequence.lookup_match = matches[slots[index]]
        sequence.lookup_room = DEPTH_LIMIT * (sequence.lookup_match > 0)


@allocating
def _signals(slots: Ints, matches: Ints, depth: int) -> Floats:
    signals = np.empty((len(slots), depth))
    for index, slot in enumerate(slots):
        for position in range(depth):
            signals[index, position] = match_signal(matches[slot], position)
    return signals


class LookupDrafter(Drafter):
    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        self._sources, self._matches = np.zeros((2, texts.num_slots), np.int64)

    def estimate(self, slots: Ints, observation: Observation) -> None:
        _estimate(observation.arrays.sequences, slots, self._matches)

    def propose(self, order: Order) -> Proposal:
        texts, slots, deepest = self._texts, order.slots, int(order.depths.max())
        guesses = continuations(texts.tokens.host, slots, texts.lengths[slots], self._sources[slots], deepest)
        texts.tokens.put(texts.after_ends(slots, deepest), guesses)
        signals = _signals(slots, self._matches, deepest)
        likely = (order.survival(LOOKUP, signals) >= order.thresholds[:, None]).sum(1)
        return Proposal(np.minimum(order.depths, likely), lambda: signals)

    def keep(self, slots: Ints) -> None:
        _search(self._texts.tokens.host, self._texts.lengths, slots, self._sources, self._matches)
