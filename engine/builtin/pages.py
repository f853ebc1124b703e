"""Who owns which cache pages, and which pages hold a prefix worth keeping."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrl.engine.builtin.states import RecurrentStates
from specrl.engine.core.arrays import Int32s, Ints
from specrl.engine.core.compiler import allocating, compiled
from specrl.engine.models.device_state import Mirror
from specrl.engine.models.texts import Texts
from specrl.kernels.paging import PAGE_SIZE

NO_LIMIT = 2**30


def pages_for(tokens: Any) -> Any:
    """For a number or an array."""
    return (tokens + (PAGE_SIZE - 1)) // PAGE_SIZE


def _next_prefix(before: Sequence[bytes], tokens: Ints, salt: str) -> bytes:
    """The name of a text up to the end of its next page, given those of the pages before."""
    page = tokens[len(before) * PAGE_SIZE : (len(before) + 1) * PAGE_SIZE]
    parent = before[-1] if before else hashlib.sha256(salt.encode()).digest()
    return hashlib.blake2b(parent + page.tobytes(), digest_size=16).digest()


@compiled
def _outgrows(lengths: Ints, room: Ints, slots: Ints) -> bool:
    outgrows = False
    for slot in slots:
        outgrows |= lengths[slot] > room[slot]
    return outgrows


@compiled
def _roll_back(cached: Int32s, lengths: Ints, slots: Ints) -> bool:
    """Returns whether any cache held more than its text, less the last token."""
    was_ahead = False
    for slot in slots:
        was_ahead |= cached[slot] >= lengths[slot]
        cached[slot] = min(cached[slot], lengths[slot] - 1)
    return was_ahead


@allocating
def _grow(room: Ints, slots: Ints, lengths: Ints, free_pages: int) -> tuple[Ints, Ints, Ints]:
    """Returns the slots' new room, and the slot and the column in its table of each page that they get."""
    given, wanted = np.empty(len(slots), np.int64), 0
    for index, slot in enumerate(slots):
        wanted += max(lengths[index] - room[slot] + PAGE_SIZE - 1, 0) // PAGE_SIZE
    places, count = np.empty((2, min(wanted, free_pages)), np.int64), 0
    for index, slot in enumerate(slots):
        while room[slot] < lengths[index] and count < free_pages:
            places[0, count], places[1, count] = slot, room[slot] // PAGE_SIZE
            room[slot] += PAGE_SIZE
            count += 1
        given[index] = room[slot]
    return given, places[0], places[1]


class PagePool:
    """One model's pages. A page that nobody holds keeps its prefix until the space is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))  # a stack, so that little memory is ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # unheld pages with a prefix, oldest first
        self._page_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._prefix_of.pop(page)]
        self._holders[page] = 1
        return page

    def has(self, prefix: bytes) -> bool:
        return prefix in self._page_of

    def num_held(self, prefixes: Sequence[bytes]) -> int:
        """How many of these are in use, so that sharing them takes no free page."""
        return sum(self._holders[self._page_of[prefix]] > 0 for prefix in prefixes)

    def take_prefix(self, prefix: bytes) -> int:
        page = self._page_of[prefix]
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def publish(self, page: int, prefix: bytes) -> None:
        if prefix not in self._page_of:
            self._page_of[prefix], self._prefix_of[page] = page, prefix

    def give_back(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._prefix_of:
            self._idle[page] = None
        else:
            self._blank.append(page)


class PageTables:
    """Every slot's pages in one model's cache. The tables and their lengths stay on the device."""

    def __init__(
        self, texts: Texts, num_pages: int, max_length: int, states: RecurrentStates | None = None
    ) -> None:
        self.pool = PagePool(num_pages)
        self.share_prefixes = False
        self.table = Mirror(texts.device_state, (texts.num_slots + 1, pages_for(max_length)), np.int32)
        # In tokens. A pass adds its own, which are at most its sequence's limit.
        self.cached = Mirror(texts.device_state, (texts.num_slots + 1,), np.int32)
        self.limits = torch.full_like(self.cached.device, NO_LIMIT)
        self.table.put(texts.num_slots, num_pages)  # the scratch slot has the scratch page
        self._texts, self._states = texts, states
        self._room = np.zeros(texts.num_slots, np.int64)  # tokens that each slot's pages hold
        self._prefixes: list[list[bytes]] = [[] for _ in range(texts.num_slots)]  # of its published pages
        self._salts = [""] * texts.num_slots

    def clear(self) -> None:
        """Free every page and forget every prefix, whatever state half a step has left them in."""
        self.pool = PagePool(self.pool.num_pages)
        self._room[:] = 0
        self._prefixes = [[] for _ in self._prefixes]
        self.cached.put(slice(None), 0)
        with torch.inference_mode():
            self.limits.fill_(NO_LIMIT)
        if self._states:
            self._states.clear()

    def find_prefix(self, tokens: Ints, salt: str) -> list[bytes]:
        """The cached pages that a text can start from. Its last token is left to compute, for the logits."""
        found = self._find_pages(tokens, salt)
        while found and self._states and not self._states.has(found[-1]):
            found.pop()
        return found

    def _find_pages(self, tokens: Ints, salt: str) -> list[bytes]:
        found: list[bytes] = []
        while self.share_prefixes and (len(found) + 1) * PAGE_SIZE < len(tokens):
            if not self.pool.has(prefix := _next_prefix(found, tokens, salt)):
                break
            found.append(prefix)
        return found

    def start(self, slot: int, prefixes: list[bytes], salt: str) -> None:
        """Begin an empty slot with what `find_prefix` found."""
        self._salts[slot] = salt
        if self._states:
            self._states.start(slot, len(prefixes) * PAGE_SIZE, prefixes[-1] if prefixes else None)
            if self.share_prefixes:
                self._states.ask_for_snapshots(
                    slot, PAGE_SIZE * len(self._find_pages(self._texts.of(slot), salt))
                )
        if prefixes:
            self.table.put((slot, slice(len(prefixes))), [self.pool.take_prefix(name) for name in prefixes])
            self._prefixes[slot], self._room[slot] = prefixes, len(prefixes) * PAGE_SIZE
            self.cached.put(slot, self._room[slot])

    def reserve(self, slots: Ints, lengths: Ints) -> Ints:
        """Grow towards room for `lengths` tokens, the first slots first; returns the room there is."""
        room, owners, columns = _grow(self._room, slots, lengths, self.pool.num_free)
        if len(owners):
            self.table.put((owners, columns), [self.pool.take() for _ in range(len(owners))])
        return room

    def fit_texts(self, slots: Ints) -> bool:
        """Reserve room for these slots' whole texts. Returns whether all have it."""
        lengths = self._texts.lengths
        if not _outgrows(lengths, self._room, slots):
            return True
        self.reserve(slots, lengths[slots])
        return not _outgrows(lengths, self._room, slots)

    def could_reserve(self, slots: Ints, lengths: Ints) -> NDArray[np.bool_]:
        """Which slots can all have room for their `lengths` at once, the first slots first."""
        wanted = pages_for(np.maximum(lengths - self._room[slots], 0))
        fits_alone = wanted <= self.pool.num_free
        fits: NDArray[np.bool_] = fits_alone & ((wanted * fits_alone).cumsum() <= self.pool.num_free)
        fits |= wanted == 0
        return fits

    def limit_next_pass(self, slots: Ints, counts: Tensor) -> None:
        """By counts that only the device knows. All these slots must be in that pass."""
        self.limits[self._texts.device_state.upload(slots)] = counts

    def roll_back(self, slots: Ints) -> None:
        """Forget rejected drafts. Their pages are kept for the next."""
        if _roll_back(self.cached.host, self._texts.lengths, slots):
            self.cached.send(slots)

    def shrink(self, slot: int, length: int) -> int:
        """Give back the pages after the first `length` tokens; returns how many."""
        spare = self.table.host[slot, pages_for(length) : self._room[slot] // PAGE_SIZE].tolist()
        for page in reversed(spare):  # so that a prefix outlives its tail
            self.pool.give_back(page)
        self._room[slot] -= len(spare) * PAGE_SIZE
        del self._prefixes[slot][length // PAGE_SIZE :]
        if self.cached.host[slot] > length:
            self.cached.put(slot, length)
        return len(spare)

    def publish(self, slot: int) -> None:
        """Offer full pages to later sequences with the same salt. They are never written again."""
        tokens, prefixes = self._texts.of(slot), self._prefixes[slot]
        full = min(self.cached.host[slot], len(tokens) - 1) // PAGE_SIZE if self.share_prefixes else 0
        for page in self.table.host[slot, len(prefixes) : full].tolist():
            prefixes.append(_next_prefix(prefixes, tokens, self._salts[slot]))
            self.pool.publish(page, prefixes[-1])
        if self._states:
            self._states.publish(slot, prefixes)

    def release(self, slot: int) -> None:
        self.publish(slot)
        if self._states:
            self._states.release(slot)
        self.shrink(slot, 0)

    @contextmanager
    def borrowed(self, sequences: int, length: int) -> Iterator[list[int]]:
        """For timing passes while no slot is in use: every table cycles through the yielded pages."""
        pages = [self.pool.take() for _ in range(min(sequences * pages_for(length), self.pool.num_free))]
        slots, width = slice(self._texts.num_slots), self.table.host.shape[1]
        firsts = np.arange(slots.stop) * pages_for(length)
        self.table.put(slots, np.take(pages, firsts[:, None] + np.arange(width), mode="wrap"))
        try:
            yield pages
        finally:
            self.cached.put(slots, 0)
            for page in pages:
                self.pool.give_back(page)
