"""Every operation in plain PyTorch. The other back ends override what they do faster."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from specrl.kernels.layout import PAGE_SIZE, KVCache, Linear, RaggedBatch, Stack
from specrl.kernels.noise import gumbel


@dataclass(frozen=True)
class PlainLinear:
    weight: Tensor
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


class Backend:
    """The reference back end. Activations and the cache are `dtype`, on `device`."""

    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, quantize: bool = False) -> Linear:
        """Prepare an [out, in] matrix. Only with `quantize` may a back end round it further."""
        return PlainLinear(self.place(weight), None if bias is None else self.place(bias))

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum. All [T, hidden]."""
        total = x + residual
        return rms_norm(total, weight, eps), total

    def gated_activation(self, gate_up: Tensor) -> Tensor:
        """[T, 2 * width] to `silu(gate) * up`, [T, width]."""
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def store(self, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, batch: RaggedBatch) -> None:
        """Write `k` and `v` [T, kv_heads, head_dim] into one layer's pages."""
        pages, offsets = batch.slots // PAGE_SIZE, batch.slots % PAGE_SIZE
        keys[pages, :, offsets] = k
        values[pages, :, offsets] = v

    def rotate_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: RaggedBatch,
    ) -> Tensor:
        """Apply rotary positions to `q` and `k`, store `k` and `v`, and return `q`.

        All three are [T, heads, head_dim], contiguous in their last dimension only.
        """
        cos, sin = cos[batch.positions, None], sin[batch.positions, None]

        def rotate(x: Tensor) -> Tensor:
            low, high = x.float().chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

        self.store(rotate(k), v, keys, values, batch)
        return rotate(q)

    def attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: RaggedBatch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
    ) -> Tensor:
        """Causal attention of `q` [T, heads, head_dim] over one layer's pages; the same shape out."""
        out = torch.zeros_like(q, memory_format=torch.contiguous_format)
        kv_heads, head_dim = keys.shape[1], keys.shape[3]
        spans = zip(pairwise(batch.query_starts.tolist()), batch.context_lengths.tolist(), strict=True)
        for row, ((start, end), length) in enumerate(spans):
            if start == end:
                continue
            pages = batch.page_table[row, : -(-length // PAGE_SIZE)]
            k, v = (x[pages].transpose(0, 1).flatten(1, 2)[:, None, :length] for x in (keys, values))
            grouped = q[start:end].transpose(0, 1).reshape(kv_heads, -1, end - start, head_dim)
            scores = (grouped @ k.transpose(-1, -2)).float() * scale
            if softcap:
                scores = torch.tanh(scores / softcap) * softcap
            distance = batch.positions[start:end, None] - torch.arange(length, device=q.device)
            hidden = (distance < 0) | (distance >= (window or length))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).to(q.dtype)
            out[start:end] = (weights @ v).flatten(0, 1).transpose(0, 1)
        return out

    def run_stack(self, stack: Stack, x: Tensor, cache: KVCache, batch: RaggedBatch) -> Tensor:
        """Embeddings [T, hidden] to final normed states, adding the tokens to the cache."""
        heads = [stack.num_heads, stack.num_kv_heads, stack.num_kv_heads]
        residual = torch.zeros_like(x)
        for layer, keys, values in zip(stack.layers, cache.keys, cache.values, strict=True):
            x, residual = self.add_rms_norm(x, residual, layer.attention_norm, stack.eps)
            q, k, v = layer.qkv(x).view(len(x), -1, stack.head_dim).split(heads, dim=1)
            if layer.query_norm is not None and layer.key_norm is not None:
                q, k = rms_norm(q, layer.query_norm, stack.eps), rms_norm(k, layer.key_norm, stack.eps)
            q = self.rotate_and_store(q, k, v, stack.cos, stack.sin, keys, values, batch)
            x = self.attention(q, keys, values, batch, stack.head_dim**-0.5, layer.window)
            x = layer.attention_out(x.flatten(1))
            x, residual = self.add_rms_norm(x, residual, layer.mlp_norm, stack.eps)
            x = layer.down(self.gated_activation(layer.gate_up(x)))
        return self.add_rms_norm(x, residual, stack.final_norm, stack.eps)[0]

    def sample(self, logits: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        """The first argmax (int64) of each row plus its noise, and that token's softmax share.

        `logits` is [rows, vocab], of any float type and row stride, and may hold -inf. `keys` is
        None when every row is greedy. The share is taken with the noise in: it then says how
        clearly the token won, which is what predicts that another model picks it too.
        """
        scores = logits.float()
        if keys is not None:
            scores = scores + gumbel(keys, scores.shape[1])
        best, tokens = scores.max(-1)
        return tokens, 1 / (scores - best[:, None]).exp().sum(-1)

    def accepted_lengths(self, fed: Tensor, sampled: Tensor, starts: Tensor) -> Tensor:
        """How many leading draft tokens the target agrees with, per sequence (int32 [S]).

        Sequence s fed `fed[starts[s]:starts[s + 1]]`: its last token, then its draft. `sampled[i]`
        is the target's token after `fed[i]`.
        """
        rows = torch.arange(len(fed), device=fed.device)
        stops = sampled != fed.roll(-1)
        stops[starts[1:] - 1] = True
        next_stop = torch.where(stops, rows, len(fed)).flip(0).cummin(0).values.flip(0)
        return (next_stop[starts[:-1]] - starts[:-1]).int()
