"""The gated delta rule in plain PyTorch. It is the specification of the compiled kernels.

Every token goes through the one recurrence, whether it is a prompt's, a draft or a replay. So its arithmetic
is the same however a text is cut into passes.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from specrl.kernels.layout import DeltaNet, RaggedBatch

L2_EPS = 1e-6


def _advance(net: DeltaNet, window: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One token's output and the state after it. `window` has its projections, then those before it."""
    shape, window = net.shape, window.float()
    keys = shape.key_heads * shape.key_dim
    mixed = F.silu((window[:, : shape.channels] * net.convolution).sum(0))
    qk = mixed[: 2 * keys].view(2, shape.key_heads, shape.key_dim, 1)
    qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + L2_EPS)
    q, k = qk.repeat_interleave(shape.value_heads // shape.key_heads, 1)
    strength, decay = window[0, shape.channels :].clone().view(2, shape.value_heads)
    state = state * torch.exp(-net.decay_rate * F.softplus(decay + net.decay_bias))[:, None, None]
    change = strength.sigmoid()[:, None] * (
        mixed[2 * keys :].view(shape.value_heads, -1) - (state * k).sum(1)
    )
    state = state + k * change[:, None]
    return (state * q).sum(1) * shape.key_dim**-0.5, state


def gated_delta_rule(
    net: DeltaNet, kept: Tensor, states: Tensor, recent: Tensor, batch: RaggedBatch
) -> Tensor:
    """From `kept` [T, DeltaShape.kept] to float32 [T, value_heads, value_dim]. It updates the cache."""
    assert batch.state_plan is not None
    shape, ring, back = net.shape, recent.shape[1], net.shape.taps - 1
    out = kept.new_zeros(len(kept), shape.value_heads, shape.value_dim, dtype=torch.float32)
    sequences = zip(
        pairwise(batch.query_starts.tolist()),
        batch.context_lengths.tolist(),
        batch.state_plan.tolist(),
        strict=True,
    )
    for (start, end), length, (entry, replayed, committed, saved, saved_entry) in sequences:
        if start == end:
            continue
        first = length - (end - start) - replayed  # the stored state's position
        positions = torch.arange(first - back, length, device=kept.device)
        before = positions[: back + replayed]
        rows = torch.cat(
            [torch.where(before[:, None] >= 0, recent[entry, before % ring], 0), kept[start:end]]
        )
        state = states[entry].clone() if first else torch.zeros_like(states[entry])
        for row in range(replayed + end - start):
            mixed, state = _advance(net, rows[row : row + shape.taps].flip(0), state)
            if row >= replayed:
                out[start + row - replayed] = mixed
            if row + 1 == committed:
                states[entry] = state
            if row + 1 == saved:
                window = slice(saved, saved + back)
                states[saved_entry], recent[saved_entry, positions[window] % ring] = state, rows[window]
        recent[entry, positions[-ring:] % ring] = rows[-ring:]
    return out
