"""Continuous batching: who runs, who waits, and who gives way when the cache is full."""

from collections import OrderedDict

from specrl.engine.pages import PagePool, pages_for
from specrl.engine.sequence import LiveSequence


class Scheduler:
    """First come, first served. No call looks further into the queue than its head."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.waiting: OrderedDict[int | str, LiveSequence] = OrderedDict()
        self.running: dict[int | str, LiveSequence] = {}  # oldest first
        self.preemptions = 0

    def add(self, sequence: LiveSequence) -> None:
        self.waiting[sequence.state.id] = sequence

    def remove(self, request_id: int | str) -> None:
        if sequence := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            sequence.release()

    def make_room(self) -> None:
        """Give every running sequence space for its next token, at the newest ones' expense."""
        for request_id, sequence in list(self.running.items()):
            length = len(sequence.tokens)
            while request_id in self.running and sequence.target_pages.reserve(length) < length:
                newest_id, newest = self.running.popitem()
                newest.release()  # its text is kept, and read again when it returns
                self.waiting[newest_id] = newest
                self.waiting.move_to_end(newest_id, last=False)
                self.preemptions += 1

    def admit_one(self, max_batch_size: int) -> LiveSequence | None:
        if not self.waiting or len(self.running) >= max_batch_size:
            return None
        request_id, sequence = next(iter(self.waiting.items()))
        table = sequence.target_pages
        table.reuse_prefix(sequence.tokens)
        # A spare page for each running sequence, or the newcomer would be preempted at once.
        if pages_for(len(sequence.tokens)) - len(table.pages) + len(self.running) > self.pool.num_free:
            table.keep(0)
            return None
        table.reserve(len(sequence.tokens))
        sequence.draft_pages.reuse_prefix(sequence.tokens)
        self.running[request_id] = self.waiting.pop(request_id)
        return sequence
