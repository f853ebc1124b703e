"""Weights in fewer bits, with a scale for each output."""

from collections.abc import Callable

import torch
from torch import Tensor

ROWS_AT_ONCE = 2048  # so that an output layer is never held in float32
Scaled = tuple[Tensor, Tensor]  # [out, in], and [out] in float32


def by_rows(encode: Callable[[Tensor], Scaled], weight: Tensor) -> Scaled:
    parts, scales = zip(*map(encode, weight.split(ROWS_AT_ONCE)), strict=True)
    return torch.cat(parts), torch.cat(scales)


def as_int8(weight: Tensor) -> Scaled:
    def encode(rows: Tensor) -> Scaled:
        scale = rows.abs().amax(1).float().clamp(min=1e-30) / 127
        return (rows / scale[:, None]).round_().to(torch.int8), scale

    return by_rows(encode, weight)
