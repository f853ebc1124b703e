"""Where each sequence's recurrent state stands in its text, and which prefixes have a state saved.

A state cannot be cut back as a cache can. So it is stored only after tokens that are certain. Drafts run on
from it without changing it, and the next pass first replays those that were accepted.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from specrl.engine.core.arrays import Int32s, Ints
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.models.texts import Texts
from specrl.kernels.layout import COMMITTED, ENTRY, REPLAYED, SAVED, SAVED_ENTRY, STATE_COLUMNS, KVCache
from specrl.kernels.paging import PAGE_SIZE

# A chat template ends a prompt with a few tokens that it writes otherwise once the turn is history.
TEMPLATE_TOKENS = 4


class StateRoom(NamedTuple):
    """What a model with recurrent layers sets aside, beyond a state for each slot."""

    max_depth: int  # tokens that can wait to be replayed
    snapshots: int  # saved states
    rereads_last: bool = False  # a drafter may draft twice from one text, so its last token stays uncertain


ANY_DEPTH = StateRoom(DEPTH_LIMIT, 0)


class RecurrentStates:
    """The cache's first entries are the slots', and the rest are snapshots."""

    def __init__(self, texts: Texts, cache: KVCache, room: StateRoom) -> None:
        self._texts, self._room = texts, room
        self._parts = [part for part in (cache.states, cache.recent) if part is not None]
        self._stored_at = np.zeros(texts.num_slots, np.int64)  # tokens that each slot's state holds
        self.clear()

    def clear(self) -> None:
        first = self._texts.num_slots
        self._blank = list(reversed(range(first, first + self._room.snapshots)))
        self._saved: OrderedDict[bytes, int] = OrderedDict()  # entries by prefix, least recently used first
        # By slot: positions still to be saved at, the likeliest first; and its saves' positions and entries.
        self._wanted: dict[int, list[int]] = {}
        self._unnamed: dict[int, list[tuple[int, int]]] = {}

    def has(self, prefix: bytes) -> bool:
        return prefix in self._saved

    def start(self, slot: int, position: int, prefix: bytes | None) -> None:
        """At position 0 the kernels start from zeros, so nothing has to be cleared."""
        self._stored_at[slot] = position
        if prefix:
            self._saved.move_to_end(prefix)
            for part in self._parts:
                part[:, slot] = part[:, self._saved[prefix]]

    def ask_for_snapshots(self, slot: int, shared: int) -> None:
        """After `start`. `shared` tokens of its prompt are an earlier one's too.

        Others are likely to part from it there, as after a system prompt. Its own next turn goes on from
        its end.
        """
        end = (self._texts.lengths[slot] - TEMPLATE_TOKENS) // PAGE_SIZE * PAGE_SIZE
        if wanted := [
            position for position in dict.fromkeys((shared, end)) if position > self._stored_at[slot]
        ]:
            self._wanted[slot] = wanted

    def plan(self, slots: Ints, cached: Int32s, counts: Ints) -> Int32s:
        """The state plan of a pass that feeds these slots `counts` tokens, after `cached`."""
        ends, most = cached + counts, self._room.max_depth
        # The bounds matter only to a profile, whose passes belong to no text.
        stored_at = np.clip(self._stored_at[slots], cached - most, cached)
        certain = self._texts.lengths[slots] - self._room.rereads_last
        self._stored_at[slots] = reached = np.clip(certain, np.maximum(stored_at, ends - most), ends)
        plan = np.zeros((len(slots), STATE_COLUMNS), np.int32)
        plan[:, ENTRY], plan[:, REPLAYED], plan[:, COMMITTED] = slots, cached - stored_at, reached - stored_at
        for index, slot in enumerate(slots.tolist() if self._wanted else ()):
            if save := slot in self._wanted and self._save(slot, reached[index]):
                plan[index, [SAVED, SAVED_ENTRY]] = save[0] - stored_at[index], save[1]
        return plan

    def _save(self, slot: int, reached: int) -> tuple[int, int] | None:
        """The position and the entry. A pass saves at most one state of a sequence."""
        wanted = self._wanted.pop(slot)
        if later := [position for position in wanted if position > reached]:
            self._wanted[slot] = later
        position = next((position for position in wanted if position <= reached), None)
        if position is None or not (self._blank or self._saved):
            return None
        entry = self._blank.pop() if self._blank else self._saved.popitem(last=False)[1]
        self._unnamed.setdefault(slot, []).append((position, entry))
        return position, entry

    def publish(self, slot: int, prefixes: list[bytes]) -> None:
        """`prefixes` name the slot's published pages. A snapshot takes the name of the page that it ends."""
        for position, entry in self._unnamed.pop(slot, ()):
            if position > len(prefixes) * PAGE_SIZE:
                self._unnamed.setdefault(slot, []).append((position, entry))
            elif self._saved.setdefault(prefixes[position // PAGE_SIZE - 1], entry) != entry:
                self._blank.append(entry)

    def release(self, slot: int) -> None:
        self._wanted.pop(slot, None)
        self._blank += [entry for _, entry in self._unnamed.pop(slot, ())]
