"""Every operation in plain PyTorch. The other back ends override what they do faster."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from specrl.kernels.invariance import TiledLinear, in_tiles
from specrl.kernels.layout import (
    Attention,
    DeltaNet,
    Experts,
    GroupedLinear,
    KVCache,
    Linear,
    Mlp,
    RaggedBatch,
    Stack,
    Taps,
)
from specrl.kernels.noise import gumbel
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.recurrence import gated_delta_rule


@dataclass(frozen=True)
class PlainLinear:
    weight: Tensor
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class LinearList:
    linears: list[Linear]

    @property
    def nbytes(self) -> int:
        return sum(linear.nbytes for linear in self.linears)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    """Rotary positions for `x` [T, heads, head_dim]."""
    cos, sin, half = cos[positions, None], sin[positions, None], cos.shape[1]
    low, high, rest = x.float().tensor_split([half, 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)


def _least_kept(scores: Tensor, weights: Tensor, needed: Tensor) -> Tensor:
    """[rows, 1]: the greatest score at which the weights of it and all above it reach `needed`, or -inf.

    Found bit by bit, among integers that are in the order of the floats.
    """

    def as_float(ranks: Tensor) -> Tensor:
        return torch.where(ranks < 0, ranks ^ 0x7FFFFFFF, ranks).int().view(torch.float32)

    ranks = torch.full((len(scores), 1), -0x7F800001, device=scores.device)  # that of -inf
    for bit in reversed(range(32)):
        higher = (ranks + (1 << bit)).clamp(max=0x7F800000)
        weight = torch.where(scores >= as_float(higher), weights, 0).sum(-1, keepdim=True)
        ranks = torch.where(weight >= needed[:, None], higher, ranks)
    return as_float(ranks)


def _gated_activation(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class Backend:
    """The reference back end. Activations and the cache are `dtype`, on `device`."""

    name = "reference"
    capturable = False  # whether no operation waits for the device, or sizes its work by a tensor's values
    skips_padding = False  # whether tokens that the device leaves out of a pass save their time
    can_quantize = False
    is_exact = False  # whether it is batch-invariant

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.cache_dtype = dtype

    def batch_invariant(self) -> "Backend | None":
        """A back end whose results for a token are bitwise the same in any batch, or None if there is none.

        The reference takes tokens one at a time, which a GPU cannot afford, nor a graph hold.
        """
        if self.device.type != "cpu" or self.capturable:
            return None
        exact = copy(self)
        exact.is_exact = True
        return exact

    def overwrite(self, old: Linear | GroupedLinear, new: Linear | GroupedLinear) -> None:
        """`old` takes the weights of `new`, which was packed alike, at the addresses that graphs hold."""
        for name, held in vars(old).items():
            if isinstance(held, Tensor):
                held.copy_(getattr(new, name))
            elif isinstance(old, TiledLinear) and name == "linear":
                self.overwrite(held, getattr(new, name))
            elif isinstance(old, LinearList):
                for pair in zip(held, getattr(new, name), strict=True):
                    self.overwrite(*pair)

    def overwrite_tensor(self, old: Tensor, new: Tensor) -> None:
        old.copy_(new)

    def _by_token(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return in_tiles(function, x) if self.is_exact else function(x)

    def _row_groups(self, count: int) -> list[slice]:
        """The rows of logits that one operation takes."""
        return [slice(row, row + 1) for row in range(count)] if self.is_exact and count else [slice(count)]

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, *, quantize: bool = False, is_head: bool = False
    ) -> Linear:
        """Prepare an [out, in] matrix, which makes logits if `is_head`. Only `quantize` may round it."""
        linear = PlainLinear(self.place(weight), None if bias is None else self.place(bias))
        return TiledLinear.of(linear, weight.shape[1], self.dtype) if self.is_exact else linear

    def pack_experts(self, weights: Tensor, *, quantize: bool = False) -> GroupedLinear:
        """`weights` is [experts, out, in]."""
        return LinearList([self.pack(weight, quantize=quantize) for weight in weights])

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum. All [T, hidden]."""
        total = x + residual
        return self._by_token(lambda rows: rms_norm(rows, weight, eps), total), total

    def head_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Of each head of `x` [T, heads, head_dim]."""
        return self._by_token(lambda rows: rms_norm(rows, weight, eps), x)

    def gated_activation(self, gate_up: Tensor) -> Tensor:
        """[T, 2 * width] to `silu(gate) * up`, [T, width]."""
        return self._by_token(_gated_activation, gate_up)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._by_token(torch.sigmoid, x)

    def mlp(self, mlp: Mlp, x: Tensor) -> Tensor:
        return mlp.down(self._gated(mlp.gate_up, x))

    def _gated(self, gate_up: Linear, x: Tensor) -> Tensor:
        return self.gated_activation(gate_up(x))

    def _before_norm(self, linear: Linear, x: Tensor) -> Tensor:
        """A product that only `add_rms_norm` reads."""
        return linear(x)

    def experts(self, experts: Experts, x: Tensor, batch: RaggedBatch) -> Tensor:
        """Each token's `top_k` experts, weighted; of equal logits the first is chosen."""
        assert isinstance(experts.gate_up, LinearList) and isinstance(experts.down, LinearList)
        logits = experts.router(x).float()
        chosen = logits[:, : experts.count].argsort(descending=True, stable=True)[:, : experts.top_k]
        weights = self._by_token(lambda rows: rows.softmax(-1), logits[:, : experts.count]).gather(1, chosen)
        if experts.normalises:
            weights = self._by_token(lambda rows: rows / rows.sum(-1, keepdim=True), weights)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            own = Mlp(experts.gate_up.linears[expert], experts.down.linears[expert])
            out[tokens] += weights[tokens, ranks, None] * self.mlp(own, x[tokens])
        if experts.shared:
            out += self.sigmoid(logits[:, experts.count :]) * self.mlp(experts.shared, x)
        return out.to(x.dtype)

    def delta_net(
        self, net: DeltaNet, projected: Tensor, states: Tensor, recent: Tensor, batch: RaggedBatch, eps: float
    ) -> Tensor:
        """From `net.projections` to what `net.out` takes, by `batch.state_plan`, in one layer's cache."""
        shape = net.shape
        mixed = gated_delta_rule(net, projected[:, : shape.kept], states, recent, batch)
        normed = self.head_norm(mixed.to(projected.dtype), net.norm, eps).flatten(1)
        return self.gated_activation(torch.cat([projected[:, shape.kept :], normed], 1))

    def store(self, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, batch: RaggedBatch) -> None:
        """Write `k` and `v` [T, kv_heads, head_dim] into one layer's pages."""
        pages, offsets = batch.slots // PAGE_SIZE, batch.slots % PAGE_SIZE
        keys[pages, :, offsets] = k.to(keys.dtype)
        values[pages, :, offsets] = v.to(values.dtype)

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
        self.store(rotate(k, cos, sin, batch.positions), v, keys, values, batch)
        return rotate(q, cos, sin, batch.positions)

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
        for row, start, end, length in self._spans(batch):
            pages = batch.page_table[row, : -(-length // PAGE_SIZE)]
            k, v = (
                x[pages].transpose(0, 1).flatten(1, 2)[:, None, :length].to(q.dtype) for x in (keys, values)
            )
            grouped = q[start:end].clone().transpose(0, 1).reshape(kv_heads, -1, end - start, head_dim)
            scores = (grouped @ k.transpose(-1, -2)).float() * scale
            if softcap:
                scores = torch.tanh(scores / softcap) * softcap
            distance = batch.positions[start:end, None] - torch.arange(length, device=q.device)
            hidden = (distance < 0) | (distance >= (window or length))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).to(q.dtype)
            out[start:end] = (weights @ v).flatten(0, 1).transpose(0, 1)
        return out

    def _spans(self, batch: RaggedBatch) -> Iterator[tuple[int, int, int, int]]:
        """Tokens that attend together: their sequence, their start and end, and the keys that they read."""
        lengths = batch.context_lengths.tolist()
        for row, (start, end) in enumerate(pairwise(batch.query_starts.tolist())):
            if self.is_exact:
                yield from ((row, at - 1, at, lengths[row] - (end - at)) for at in range(start + 1, end + 1))
            elif start < end:
                yield row, start, end, lengths[row]

    def run_stack(
        self, stack: Stack, x: Tensor, cache: KVCache, batch: RaggedBatch, taps: Taps | None = None
    ) -> Tensor:
        """Embeddings [T, hidden] to final normed states, adding the tokens to the cache."""
        pages = zip(cache.keys, cache.values, strict=True)
        states = (
            iter(())
            if cache.states is None or cache.recent is None
            else zip(cache.states, cache.recent, strict=True)
        )
        residual = torch.zeros_like(x)
        for index, layer in enumerate(stack.layers):
            x, residual = self.add_rms_norm(x, residual, layer.mixer_norm, stack.eps)
            if taps:
                taps.keep(index, residual)
            if isinstance(mixer := layer.mixer, Attention):
                x = self._attend(stack, mixer, x, *next(pages), batch)
            else:
                x = self.delta_net(mixer, mixer.projections(x), *next(states), batch, stack.eps)
            x, residual = self.add_rms_norm(
                self._before_norm(mixer.out, x), residual, layer.mlp_norm, stack.eps
            )
            if isinstance(mlp := layer.mlp, Mlp):
                x = self._before_norm(mlp.down, self._gated(mlp.gate_up, x))
            else:
                x = self.experts(mlp, x, batch)
        x, residual = self.add_rms_norm(x, residual, stack.final_norm, stack.eps)
        if taps:
            taps.keep(len(stack.layers), residual)
        return x

    def _attend(
        self, stack: Stack, layer: Attention, x: Tensor, keys: Tensor, values: Tensor, batch: RaggedBatch
    ) -> Tensor:
        heads = [stack.num_heads, stack.num_kv_heads, stack.num_kv_heads, stack.num_heads * layer.is_gated]
        q, k, v, gate = layer.qkv(x).view(len(x), -1, stack.head_dim).split(heads, dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            q = self.head_norm(q, layer.query_norm, stack.eps)
            k = self.head_norm(k, layer.key_norm, stack.eps)
        q = self.rotate_and_store(q, k, v, stack.cos, stack.sin, keys, values, batch)
        x = self.attention(q, keys, values, batch, stack.head_dim**-0.5, layer.window)
        return (x * self.sigmoid(gate) if layer.is_gated else x).flatten(1)

    def keep_likeliest(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        """In place, in float32 `scores` [rows, vocab]: top-k (0 for all), then top-p, by row. Ties are kept.

        Sorting would take several times the memory of the scores.
        """
        for rows in self._row_groups(len(scores)):
            own, k, p = scores[rows], top_k[rows], top_p[rows]
            if k.any():
                needed = torch.where(k > 0, k, torch.inf)
                own.masked_fill_(own < _least_kept(own, own.new_ones(()), needed), -torch.inf)
            if (p < 1).any():
                needed = torch.where(p < 1, p, torch.inf)
                own.masked_fill_(own < _least_kept(own, own.softmax(-1), needed), -torch.inf)

    def sample(self, logits: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        """The first argmax (int64) of each row plus its noise, and that token's softmax share.

        `logits` is [rows, vocab], of any float type and row stride, and may hold -inf. `keys` is
        None when every row is greedy. The share is taken with the noise in: it then says how
        clearly the token won, which is what predicts that another model picks it too.
        """
        scores = logits.float()
        if keys is not None:
            noise = [gumbel(keys[rows], scores.shape[1]) for rows in self._row_groups(len(keys))]
            scores = scores + torch.cat(noise)
        best, tokens = scores.max(-1)
        return tokens, 1 / (scores - best[:, None]).exp().sum(-1)
