"""Timing work on a device."""

import time

import torch


class Stopwatch:
    """Laps by the device's own clock. Marking one never makes the host wait; reading them does."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self.mark()

    def mark(self) -> None:
        if self._device.type == "cuda":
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
