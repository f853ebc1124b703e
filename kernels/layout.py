"""The data structures that all back ends share."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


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


@dataclass(frozen=True)
class KVCache:
    """Keys and values, each [layers, pages, kv_heads, PAGE_SIZE, head_dim].

    Only the back end that wrote a page may read it: the order inside a head's page is its own.
    """

    keys: Tensor
    values: Tensor


class Linear(Protocol):
    """A weight matrix and bias, packed as its back end likes them."""

    @property
    def nbytes(self) -> int: ...

    def __call__(self, x: Tensor) -> Tensor:
        """[T, in] to [T, out]."""


@dataclass(frozen=True)
class Layer:
    """One pre-norm decoder layer."""

    attention_norm: Tensor  # [hidden]
    qkv: Linear  # outputs: all query heads, then key heads, then value heads
    query_norm: Tensor | None  # [head_dim], Qwen3 only
    key_norm: Tensor | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear  # outputs: gate, then up
    down: Linear
    window: int  # a token sees this many tokens, itself included; 0 for all


@dataclass(frozen=True)
class Stack:
    """A decoder from its embeddings to its final norm."""

    layers: list[Layer]
    final_norm: Tensor
    cos: Tensor  # [max positions, head_dim / 2], float32
    sin: Tensor
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_width: int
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
