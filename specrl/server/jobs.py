"""The state of one API call, shared by the HTTP thread and the engine's thread."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Collection

from specrl.engine.requests import Output, Request
from specrl.server.errors import ApiError


class Job:
    """One API call's requests and outputs.

    The engine's thread only appends, so a slow reader cannot block it.
    """

    def __init__(self, requests: list[Request], *, stream: bool) -> None:
        self.requests = requests
        self.stream = stream
        self.loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        self.pieces: deque[tuple[int, Output]] = deque()  # each with the index of its request
        self.running: dict[int, int] = {}  # the engine's id to that index; for the engine's thread only
        self.done = False  # set after the last piece, or after `error`
        self.error: ApiError | None = None

    def take_pieces(self) -> list[tuple[int, Output]]:
        return [self.pieces.popleft() for _ in range(len(self.pieces))]


def wake(jobs: Collection[Job]) -> None:
    """Wake the jobs' HTTP handlers from the engine's thread, with one call into the event loop."""
    if not jobs:
        return
    events = [job.changed for job in jobs]
    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
        next(iter(jobs)).loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
