"""A lean decoder for the families in families.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from specrl.engine.models.base import Model
from specrl.engine.models.residency import release
from specrl.engine.models.stacks import StackBuilder
from specrl.engine.models.updates import Updater
from specrl.kernels.layout import KVCache, RaggedBatch, Taps
from specrl.kernels.reference import Backend


class Decoder(Model):
    """Takes its weights out of a transformers model, which is left empty."""

    def __init__(self, source: Any, backend: Backend, max_length: int, *, quantize: bool = False) -> None:
        body, self.updater = source.model, Updater(source, backend)
        builder = StackBuilder(source.config, backend, quantize=quantize, updater=self.updater)
        self.backend = backend
        self.capturable = backend.capturable
        self._listener: tuple[tuple[int, ...], Callable[[Tensor, Tensor], None]] | None = None
        self.embeddings = body.embed_tokens.weight.detach().to(backend.device, copy=True)
        self.updater.hold(body.embed_tokens.weight, partial(backend.overwrite_tensor, self.embeddings))
        release([body.embed_tokens.weight])
        self.head = builder.pack(source.lm_head, is_head=True)
        self.stack = builder.stack(body, max_length)
        self.shape = builder.shape(self.stack, len(self.embeddings))

    def hand_out(self, layers: tuple[int, ...], receive: Callable[[Tensor, Tensor], None]) -> None:
        """Each later pass calls `receive` with these layers' inputs and its tokens' places in the cache."""
        self._listener = layers, receive

    def forward(self, tokens: Tensor, batch: RaggedBatch, cache: KVCache, rows: Tensor) -> Tensor:
        x = self.embeddings[tokens].to(self.backend.dtype)
        if self._listener is None:
            return self.head(self.backend.run_stack(self.stack, x, cache, batch)[rows])
        layers, receive = self._listener
        taps = Taps(layers, x.new_empty(len(x), len(layers), x.shape[1]))
        states = self.backend.run_stack(self.stack, x, cache, batch, taps)
        receive(taps.states, batch.slots)
        return self.head(states[rows])
