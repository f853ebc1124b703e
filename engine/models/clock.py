"""Timers for device work, and for controllers that take turns on one engine."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """Times intervals with CUDA events on a GPU. `mark` does not synchronise; `laps` does."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self.mark()

    def mark(self) -> None:
        if self._is_cuda:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(torch.cuda.current_stream(self._device))
        else:
            self._times.append(time.perf_counter())

    def laps(self) -> list[float]:
        """Seconds between marks."""
        if self._events:
            self._events[-1].synchronize()
            self._times = [self._events[0].elapsed_time(event) / 1e3 for event in self._events]
        return [end - start for start, end in zip(self._times, self._times[1:], strict=False)]


class TurnClock:
    """A clock that advances only inside `running`, and jumps over idle time with `skip_to`."""

    def __init__(self) -> None:
        self._elapsed = 0.0
        self._since: float | None = None

    def now(self) -> float:
        return self._elapsed + (0.0 if self._since is None else time.perf_counter() - self._since)

    def skip_to(self, moment: float) -> None:
        self._elapsed += max(0.0, moment - self.now())

    @contextmanager
    def running(self) -> Iterator[None]:
        self._since = time.perf_counter()
        try:
            yield
        finally:
            self._elapsed, self._since = self.now(), None
