"""EAGLE-3 (Li et al., 2025): each round reads one token, and the feature of the token before it."""

import torch
from torch import Tensor

from specrl.engine.drafters.heads.base import Head
from specrl.engine.models.base import Layout, Rows
from specrl.kernels.layout import KVCache, RaggedBatch


class Eagle3(Head):
    """Entry t of its cache pairs the feature at t with the token at t + 1."""

    def _take_own_weights(self) -> None:
        settings, taps = self._checkpoint.settings, range(len(self._checkpoint.taps))
        tap_width = self._checkpoint.target_width
        self._feature_norm = self._vector("layers.0.hidden_norm.weight", self.width)
        self._joint_norm = (
            self._vector("input_norm.weight", len(taps) * tap_width)
            if settings.get("norm_before_fc")
            else None
        )
        self._tap_norms = [
            self._vector(f"fc_norm.{tap}.weight", tap_width) for tap in taps if settings.get("fc_norm")
        ]
        self._adds_normed, self._passes_on_normed = map(settings.get, ("norm_before_residual", "norm_output"))

    def _input_width(self, layer: int) -> int:
        """The first layer reads an embedding beside the feature."""
        return int(self.width) * (1 if layer else 2)

    def _feature_of(self, taps: Tensor) -> Tensor:
        if self._joint_norm is not None:
            taps = self._norm(taps.flatten(1), self._joint_norm).view(taps.shape)
        if self._tap_norms:
            taps = torch.stack(list(map(self._norm, taps.unbind(1), self._tap_norms)), 1)
        return super()._feature_of(taps)

    def read(self, texts: Tensor, layout: Layout, batch: RaggedBatch, cache: KVCache) -> Rows:
        backend, slots, positions = self.backend, layout.token_slots, batch.positions
        tokens, state = texts[slots, positions + 1], self._states_at(slots, positions)
        for layer, keys, values in zip(self._layers, cache.keys, cache.values, strict=True):
            if layer is self._layers[0]:
                normed = self._norm(state, self._feature_norm)
                x = torch.cat([self._norm(self._embed(tokens), layer.attention_norm), normed], 1)
                state = normed if self._adds_normed else state
            else:
                x = self._norm(state, layer.attention_norm)
            q, (k, v) = self._in_heads(layer.query(x), layer.query_norm), self._keys_and_values(layer, x)
            q = backend.rotate_and_store(q, k, v, self._cos, self._sin, keys, values, batch)
            attended = backend.attention(q, keys, values, batch, self._head_dim**-0.5, layer.window)
            state = self._after_attention(layer, attended, state)
        if not len(state := state[layout.rows]):  # it is only catching up
            return Rows(state, layout.row_slots, layout.rows, layout.rows)
        normed = self._norm(state, self._final_norm)
        self._last_states[layout.row_slots] = normed if self._passes_on_normed else state
        logits = self._in_target_vocabulary(self._score_with(normed))
        return Rows(logits, layout.row_slots, positions[layout.rows] + 1, tokens[layout.rows])
