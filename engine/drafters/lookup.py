"""The n-gram drafter. It costs nothing, and knows its chances before it drafts."""

import numpy as np

from specrl.engine.core.ngram import continuations, find_matches, match_signals
from specrl.engine.core.observation import DraftEstimate
from specrl.engine.core.plan import DEPTH_LIMIT
from specrl.engine.core.sequences import LOOKUP
from specrl.engine.costs.model import Ints
from specrl.engine.drafters.base import Drafter, Order, Proposal
from specrl.engine.models.texts import Texts


class LookupDrafter(Drafter):
    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        self._sources, self._matches = np.zeros((2, texts.num_slots), np.int64)

    def outlook(self, slots: Ints) -> DraftEstimate:
        matches = self._matches[slots]
        return DraftEstimate(DEPTH_LIMIT * (matches > 0), 0 * matches, matches)

    def propose(self, order: Order) -> Proposal:
        texts, slots, deepest = self._texts, order.slots, int(order.depths.max())
        guesses = continuations(texts.tokens.host, slots, texts.lengths[slots], self._sources[slots], deepest)
        texts.tokens.put(texts.after_ends(slots, deepest), guesses)
        signals = match_signals(self._matches[slots], deepest)
        likely = (order.chances.survival(order.bands, LOOKUP, signals) >= order.floors[:, None]).sum(1)
        return Proposal(np.minimum(order.depths, likely), lambda: signals)

    def keep(self, slots: Ints) -> None:
        texts = self._texts
        self._sources[slots], self._matches[slots] = find_matches(
            texts.tokens.host, slots, texts.lengths[slots]
        )
