"""Memory for weights. On 4 KB pages, a pass would miss the TLB a million times."""

import math
import threading

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
SLAB = 16 * HUGE_PAGE  # small matrices share one; it is freed with the last of them
CACHE_LINE = 64

_spare, _lock = np.empty(0, np.uint8), threading.Lock()


def _take(size: int) -> np.ndarray:
    global _spare
    if len(_spare) < size:
        slab = np.empty(max(size, SLAB) + HUGE_PAGE, np.uint8)  # NumPy asks for huge pages; torch does not
        _spare = slab[-slab.ctypes.data % HUGE_PAGE :]
    taken, _spare = _spare[:size], _spare[size + -size % CACHE_LINE :]
    return taken


def empty_on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with _lock:
        return torch.from_numpy(_take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)
