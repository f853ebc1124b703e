"""Batch invariance from PyTorch's own operations, by giving each the same shapes in any pass.

A library picks its blocks, its threads' shares and its scalar tails by the size of the whole tensor, so a
row's rounding otherwise depends on how many rows are beside it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specrl.kernels.layout import Linear

TILE_ROWS = 8  # about as many as a CPU multiplies while it reads the weights once


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, rows: int = 1) -> Tensor:
    """`function` of `x` [T, ...], always of `rows` rows at once. Each tile is a copy, so all align alike."""
    if not len(x):
        return function(x)
    padded = F.pad(x, (0, 0) * (x.dim() - 1) + (0, -len(x) % rows))
    return torch.cat([function(tile.clone()) for tile in padded.contiguous().split(rows)])[: len(x)]


@dataclass(frozen=True)
class TiledLinear:
    linear: Linear
    rows: int

    @classmethod
    def of(cls, linear: Linear, inputs: int, dtype: torch.dtype) -> "TiledLinear":
        """Tiles hold one row unless all rows of a larger one are seen to be summed in the same order.

        Only float32 results show that: 16 bits would round most differences away.
        """
        if dtype != torch.float32:
            return cls(linear, 1)
        row = torch.randn(inputs, generator=torch.Generator().manual_seed(0))
        out = linear(row.repeat(TILE_ROWS, 1))
        return cls(linear, TILE_ROWS if (out == out[0]).all() else 1)

    @property
    def nbytes(self) -> int:
        return self.linear.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return in_tiles(self.linear, x, self.rows)
