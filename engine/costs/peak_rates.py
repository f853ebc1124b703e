"""The two ceilings of a device's roofline: memory bandwidth and arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from specrl.engine.models.clock import Stopwatch
from specrl.kernels.select import select_backend

STREAMED_BYTES = 1 << 29  # beyond the last-level cache of any one socket
_ROUNDS = 5


@dataclass(frozen=True)
class PeakRates:
    bandwidth: float  # bytes per second, reading
    flops: float  # per second, in the type that the engine multiplies in


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    watch = Stopwatch(device)
    for _ in range(_ROUNDS):
        work()
        watch.mark()
    return min(watch.laps())


@torch.inference_mode()
def measure_peak_rates(device: torch.device) -> PeakRates:
    """Each is the better of PyTorch's own operation and the engine's matmul, since either may lead."""
    on_cpu = device.type == "cpu"
    backend = select_backend(device, torch.float32 if on_cpu else torch.float16)
    side, tokens = (2048, 192) if on_cpu else (8192, 4096)
    weight = torch.full((side, side), 2**-10, dtype=torch.bfloat16, device=device)
    linears = [backend.pack(weight.clone()) for _ in range(max(1, STREAMED_BYTES // weight.nbytes))]
    x = torch.ones(tokens, side, dtype=backend.dtype, device=device)

    streamed = sum(linear.nbytes for linear in linears)
    bandwidth = streamed / _best_seconds(lambda: [linear(x[:1]) for linear in linears], device)
    del linears[1:]
    block = torch.ones(STREAMED_BYTES // 4, device=device)
    bandwidth = max(bandwidth, block.nbytes / _best_seconds(block.sum, device))

    plain = backend.place(weight)
    seconds = min(_best_seconds(lambda: linears[0](x), device), _best_seconds(lambda: x @ plain, device))
    return PeakRates(bandwidth, 2 * tokens * side**2 / seconds)
