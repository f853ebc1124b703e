"""Who owns which cache pages, and which pages hold a prefix worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from specrl.kernels.layout import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """One model's pages. A page that nobody holds keeps its prefix until the space is needed."""

    def __init__(self, num_pages: int, *, share_prefixes: bool) -> None:
        self.num_pages = num_pages
        self.share_prefixes = share_prefixes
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

    def take_prefix(self, prefix: bytes) -> int | None:
        page = self._page_of.get(prefix)
        if page is not None:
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


class PageTable:
    """One sequence's pages in one pool. The first `filled` positions hold committed tokens."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: list[int] = []
        self.filled = 0
        self._prefixes: list[bytes] = []  # of the leading pages that are published

    def _next_prefix(self, tokens: Sequence[int]) -> bytes:
        start = len(self._prefixes) * PAGE_SIZE
        before = self._prefixes[-1] if self._prefixes else b""
        return hashlib.blake2b(
            before + array("q", tokens[start : start + PAGE_SIZE]).tobytes(), digest_size=16
        ).digest()

    def reuse_prefix(self, tokens: Sequence[int]) -> None:
        """Start from cached pages. The last token is always left to compute: its logits are needed."""
        while self.pool.share_prefixes and self.filled + PAGE_SIZE < len(tokens):
            prefix = self._next_prefix(tokens)
            if (page := self.pool.take_prefix(prefix)) is None:
                break
            self.pages.append(page)
            self._prefixes.append(prefix)
            self.filled += PAGE_SIZE

    def publish(self, tokens: Sequence[int]) -> None:
        """Offer full pages to later sequences. They are never written again."""
        while self.pool.share_prefixes and (len(self._prefixes) + 1) * PAGE_SIZE <= self.filled:
            self._prefixes.append(self._next_prefix(tokens))
            self.pool.publish(self.pages[len(self._prefixes) - 1], self._prefixes[-1])

    def reserve(self, length: int) -> int:
        """Grow towards room for `length` tokens; returns the room there is."""
        while len(self.pages) * PAGE_SIZE < length and self.pool.num_free:
            self.pages.append(self.pool.take())
        return len(self.pages) * PAGE_SIZE

    def keep(self, length: int) -> None:
        """Hold exactly the first `length` tokens, and give back the pages after them."""
        self.filled = length
        while len(self.pages) > pages_for(length):
            self.pool.give_back(self.pages.pop())  # last first, so that a prefix outlives its tail
        del self._prefixes[length // PAGE_SIZE :]
