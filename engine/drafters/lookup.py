"""The drafts that cost nothing: tokens that a grammar forces, and then what n-gram lookup finds.

It knows how likely its tokens are before it drafts.
"""

import numpy as np

from specrl.engine.builtin.grammars import Grammars
from specrl.engine.core.arrays import Array, Floats, Ints
from specrl.engine.core.compiler import allocating, compiled
from specrl.engine.core.ngram import Texts as TokenRows
from specrl.engine.core.ngram import find_match, lookup_room, lookup_signal, write_continuation
from specrl.engine.core.observation import Observation
from specrl.engine.core.sequences import LOOKUP, SequenceState
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.drafters.base import Drafter, Order, Proposal
from specrl.engine.drafters.groups import Groups
from specrl.engine.models.texts import Texts
from specrl.engine.requests import Request


@compiled
def _search(
    tokens: TokenRows,
    lengths: Ints,
    slots: Ints,
    forced: Ints,
    matches: Ints,
    rooms: Ints,
    guesses: TokenRows,
) -> None:
    """For what follows the forced tokens."""
    for slot in slots:
        length = lengths[slot] + forced[slot]
        source, matches[slot] = find_match(tokens[slot], length)
        rooms[slot] = DEPTH_LIMIT
        write_continuation(tokens[slot], length, source, guesses[slot])


@compiled
def _estimate(sequences: Array[SequenceState], slots: Ints, forced: Ints, matches: Ints, rooms: Ints) -> None:
    for index, sequence in enumerate(sequences):
        slot = slots[index]
        sequence.forced, sequence.lookup_match = forced[slot], matches[slot]
        sequence.lookup_room = lookup_room(forced[slot], matches[slot], rooms[slot])


@allocating
def _write(
    tokens: TokenRows, lengths: Ints, slots: Ints, forced: Ints, matches: Ints, guesses: TokenRows, depth: int
) -> Floats:
    """Returns the signals."""
    signals = np.empty((len(slots), depth))
    for index, slot in enumerate(slots):
        for position in range(depth):
            signals[index, position] = lookup_signal(forced[slot], matches[slot], position)
            if position >= forced[slot]:
                tokens[slot, lengths[slot] + position] = guesses[slot, position - forced[slot]]
    return signals


class LookupDrafter(Drafter):
    def __init__(self, texts: Texts, grammars: Grammars) -> None:
        self._texts, self._grammars = texts, grammars
        self._forced, self._matches, self._rooms = np.zeros((3, texts.num_slots), np.int64)
        self._guesses = np.zeros((texts.num_slots, DEPTH_LIMIT), np.int32)
        self._groups = Groups(texts.tokens.host, texts.lengths)

    def admit(self, slot: int, request: Request) -> None:
        self._forced[slot] = 0
        self._groups.admit(slot, request)

    def release(self, slot: int) -> None:
        self._groups.release(slot)

    def clear(self) -> None:
        self._groups.clear()

    def estimate(self, slots: Ints, observation: Observation) -> None:
        _estimate(observation.arrays.sequences, slots, self._forced, self._matches, self._rooms)

    def propose(self, order: Order) -> Proposal:
        texts, slots, deepest = self._texts, order.slots, int(order.depths.max())
        host, constrained = texts.tokens.host, self._grammars.among(slots)
        for index, parse in constrained:  # again, since a recording's draft may have overwritten them
            parse.extend(host[slots[index]], texts.lengths[slots[index]], self._forced[slots[index]])
        signals = _write(host, texts.lengths, slots, self._forced, self._matches, self._guesses, deepest)
        texts.send_drafts(slots, deepest)
        drafted = np.minimum(
            order.depths, (order.survival(LOOKUP, signals) >= order.thresholds[:, None]).sum(1)
        )
        for index, parse in constrained:
            row, length = host[slots[index]], texts.lengths[slots[index]]
            ends = range(length, length + drafted[index])
            drafted[index] = (
                next((end for end in ends if not parse.allows(row[:end], row[end])), ends.stop) - length
            )
        return Proposal(drafted, lambda: signals)

    def keep(self, slots: Ints) -> None:
        host, lengths, found = self._texts.tokens.host, self._texts.lengths, (self._matches, self._rooms)
        for index, parse in self._grammars.among(slots):
            slot = slots[index]
            self._forced[slot] = parse.extend(host[slot], lengths[slot], DEPTH_LIMIT)
        _search(host, lengths, slots, self._forced, *found, self._guesses)
        self._groups.improve(self._forced, *found, self._guesses)
