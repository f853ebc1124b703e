"""The data structures that all back ends share."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The columns of `RaggedBatch.state_plan`. A sequence's rows are the tokens that it replays, then its own.
STATE_COLUMNS = 5
ENTRY = 0  # its place in the cache's `states` and `recent`
REPLAYED = 1  # tokens before the pass's first that its stored state lacks
COMMITTED = 2  # rows after which the state is stored; the rest may be rejected. 0 stores nothing.
SAVED = 3  # rows after which a copy is stored too, for prefix caching; 0 for none
SAVED_ENTRY = 4


@dataclass(frozen=True)
class RaggedBatch:
    """Where each of T packed tokens belongs among S sequences. All tensors are int32, on the device.

    Sequence s owns tokens `query_starts[s]:query_starts[s + 1]`, which are the last of its
    `context_lengths[s]` tokens. A sequence may own none. Tokens past the last start are padding,
    and attend to nothing. Only the CPU back end needs `page_table` to be contiguous.
    """

    positions: Tensor  # [T]
    slots: Tensor  # [T]: page * PAGE_SIZE + offset, where the token's key and value go
    query_starts: Tensor  # [S + 1]
    context_lengths: Tensor  # [S], the new tokens included
    page_table: Tensor  # [S, P]; entries past a sequence's end are valid pages that are never used
    max_query: int  # no sequence owns more tokens
    state_plan: Tensor | None = None  # [S, STATE_COLUMNS], contiguous; for a model with recurrent layers

    @cached_property
    def owners(self) -> Tensor:
        """[T]: each token's sequence, and S for padding."""
        tokens = torch.arange(len(self.positions), dtype=torch.int32, device=self.positions.device)
        return torch.searchsorted(self.query_starts[1:], tokens, right=True, out_int32=True)


@dataclass(frozen=True)
class KVCache:
    """Keys and values, each [attention layers, pages, kv_heads, PAGE_SIZE, head_dim]; and recurrent state.

    Only the back end that wrote a page may read it: the order inside a head's page is its own.
    """

    keys: Tensor
    values: Tensor
    states: Tensor | None = None  # [recurrent layers, entries, value_heads, key_dim, value_dim], float32
    # [recurrent layers, entries, ring, DeltaShape.kept]: the projections of a sequence's latest tokens, with
    # position p at p % ring. The convolution reads them, and accepted drafts are replayed from them.
    recent: Tensor | None = None


class Linear(Protocol):
    """A weight matrix and bias, packed as its back end likes them."""

    @property
    def nbytes(self) -> int: ...

    def __call__(self, x: Tensor) -> Tensor:
        """[T, in] to [T, out]."""


class GroupedLinear(Protocol):
    """One matrix for each expert, packed as its back end likes them."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Attention:
    qkv: Linear  # outputs: all query heads, then key heads, then value heads, then the gate if there is one
    query_norm: Tensor | None  # [head_dim]
    key_norm: Tensor | None
    out: Linear
    window: int  # a token sees this many tokens, itself included; 0 for all
    is_gated: bool = False  # the heads' outputs are multiplied by the sigmoid of the gate


class DeltaShape(NamedTuple):
    """Of a gated delta net (Yang et al., 2025). Each key head serves several value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """That are convolved: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def kept(self) -> int:
        """Of a token's projections, those that the state depends on."""
        return self.channels + 2 * self.value_heads


@dataclass(frozen=True)
class DeltaNet:
    shape: DeltaShape
    # Outputs: queries, keys, values, each head's write strength and its decay; then the gate of the output.
    projections: Linear
    convolution: Tensor  # [taps, channels], float32; tap j is for the token j before
    decay_rate: Tensor  # [value_heads], float32
    decay_bias: Tensor
    norm: Tensor  # [value_dim]
    out: Linear


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear  # outputs: gate, then up
    down: Linear


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    normalises: bool  # whether a token's chosen weights are scaled to sum to 1
    router: Linear  # outputs: a logit for each expert, then the shared expert's gate if there is one
    gate_up: GroupedLinear
    down: GroupedLinear
    shared: Mlp | None


@dataclass(frozen=True)
class Layer:
    """One pre-norm decoder layer."""

    mixer_norm: Tensor  # [hidden]
    mixer: Attention | DeltaNet
    mlp_norm: Tensor
    mlp: Mlp | Experts


@dataclass(frozen=True)
class Stack:
    """A decoder from its embeddings to its final norm."""

    layers: list[Layer]
    final_norm: Tensor
    cos: Tensor  # [max positions, rotated dimensions / 2], float32; a head's other dimensions do not rotate
    sin: Tensor
    num_heads: int
    num_kv_heads: int
    head_dim: int
    eps: float


@dataclass(frozen=True)
class Taps:
    """The hidden states that a pass saves for a draft head."""

    layers: tuple[int, ...]  # whose inputs; one past the last stands for its output, before the final norm
    states: Tensor  # [T, layers, hidden], contiguous; to be filled

    def keep(self, layer: int, state: Tensor) -> None:
        for index, wanted in enumerate(self.layers):
            if wanted == layer:
                self.states[:, index] = state
