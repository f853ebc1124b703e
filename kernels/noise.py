"""Counter-based Gumbel noise: a pure function of (seed, choice, position, token id).

The target and the drafter add the same noise, so sampled text does not depend on who guessed
what. Every back end implements `gumbel` with the same integer steps.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

NO_NOISE = 0  # the key of a greedy row
MIX_A = 0x7FEB352D  # multipliers of Wellons' "lowbias32" integer hash
MIX_B = 0x846CA68B
_MASK32 = (1 << 32) - 1
_MASK64 = (1 << 64) - 1


def _signed(x: int) -> int:
    return (x + (1 << 63) & _MASK64) - (1 << 63)


def _shift_right(x: Any, bits: int) -> Any:
    """As if unsigned."""
    return (x >> bits) & (_MASK64 >> bits)


def _splitmix64(x: Any) -> Any:
    """For int64 arrays or tensors, whose arithmetic wraps."""
    x = x + _signed(0x9E3779B97F4A7C15)
    x = (x ^ _shift_right(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift_right(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift_right(x, 31)


def noise_stream(seed: int, choice: int) -> int:
    """An int64 that names the noise of one sample."""
    return int(_splitmix64(_splitmix64(np.array([_signed(seed)])) ^ choice)[0])


def noise_keys(streams: Tensor, positions: Tensor) -> Tensor:
    """A positive int64 for each row, which names the noise at one position of its stream."""
    keys: Tensor = _shift_right(_splitmix64(streams ^ positions), 1).clamp_(min=1)
    return keys


def _mix32(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * MIX_A) & _MASK32
    x = ((x ^ (x >> 15)) * MIX_B) & _MASK32
    return x ^ (x >> 16)


def gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    """Float32 noise [rows, vocab_size] for int64 `keys` [rows]; zero where the key is NO_NOISE."""
    keys = keys[:, None]
    ids = torch.arange(vocab_size, device=keys.device)
    bits = _mix32((_mix32(ids ^ (keys & _MASK32)) + (keys >> 32)) & _MASK32)
    # 23 bits and a half are exact in float32, and never 0 or 1.
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return torch.where(keys == NO_NOISE, 0.0, -torch.log(-torch.log(uniform)))
