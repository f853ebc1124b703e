"""Keeps a model from being held twice while its weights are repacked."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

_MIN_RELEASE = 1 << 20  # bytes


def _file_mappings() -> list[range]:
    spans = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        if int(inode):
            spans.append(range(*(int(address, 16) for address in addresses.split(b"-"))))
    return spans


def release(weights: Sequence[Tensor]) -> None:
    """Hand back the memory of weights that have been copied, and of the scratch that copying took.

    A checkpoint is mapped, and every page that was read stays resident until its last tensor dies.
    Dropping such a page loses nothing: it is read from the file again if it is ever needed.
    """
    weights = [weight for weight in weights if weight.is_cpu]
    if sum(weight.nbytes for weight in weights) < _MIN_RELEASE:
        return
    with contextlib.suppress(OSError, AttributeError):  # only Linux, with glibc, has all of this
        mappings, libc = _file_mappings(), ctypes.CDLL(None)
        for weight in weights:
            start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
            end = (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
            if start < end and any(start in span and end <= span.stop for span in mappings):
                libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
        libc.malloc_trim(0)  # freed scratch lies between packed weights, where the heap would keep it
