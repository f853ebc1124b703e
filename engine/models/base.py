"""What the engine needs from a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from specrl.kernels.layout import PAGE_SIZE, KVCache, RaggedBatch
from specrl.kernels.reference import Backend


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    max_length: int
    num_layers: int
    num_kv_heads: int
    head_dim: int
    num_parameters: int  # those that take part in matmuls
    weight_bytes: int  # read by one forward pass


class Model(ABC):
    """A causal language model over packed tokens and a paged cache."""

    shape: ModelShape
    backend: Backend
    capturable = False  # whether `forward` is free of host synchronisation and data-dependent shapes

    @abstractmethod
    def forward(self, tokens: Tensor, batch: RaggedBatch, cache: KVCache, rows: Tensor) -> Tensor:
        """Add `tokens` [T] to the cache; return the logits [R, vocab] after the tokens at `rows` [R]."""

    @property
    def page_bytes(self) -> int:
        values = 2 * self.shape.num_layers * self.shape.num_kv_heads * PAGE_SIZE * self.shape.head_dim
        return values * self.backend.dtype.itemsize
