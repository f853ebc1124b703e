"""DFlash and DSpark: one pass drafts a whole block, from the last token and a row of masks."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from specrl.engine.drafters.heads.base import Head, HeadLayer
from specrl.engine.errors import InputError
from specrl.engine.models.base import Layout, Rows
from specrl.kernels.layout import KVCache, Linear, RaggedBatch
from specrl.kernels.reference import rotate

Draw = Callable[[Rows], tuple[Tensor, Tensor]]  # a token for each row, and its confidence


class BlockHead(Head):
    """A sequence's segment is the features that it has yet to read, and then a block if it wants logits.

    Either every sequence of a pass has a block, or none has. Features give only keys and values.
    """

    def _take_own_weights(self) -> None:
        settings = self._checkpoint.settings
        if settings.get("mask_token_id") is None or int(settings.get("block_size") or 0) < 2:
            raise InputError(
                f"The configuration of {self._checkpoint.name} needs mask_token_id and block_size."
            )
        self.block_size, self._mask_token = int(settings["block_size"]), int(settings["mask_token_id"])
        from_anchor = self._checkpoint.kind == "dspark" and not settings.get("dspark_bonus_anchor")
        self._first_slot = 0 if settings.get("sample_from_anchor", from_anchor) else 1
        self.depth = self.block_size - self._first_slot  # tokens that a block drafts
        self._require_tokens("mask_token_id", torch.tensor(self._mask_token))
        stated = [settings[key] for key in ("is_causal", "causal") if settings.get(key) is not None]
        self._is_causal = stated[0] if stated else None  # None: only in layers with a window
        has_sliding_layers = "sliding_attention" in (getattr(self._config, "layer_types", None) or ())
        if settings.get("sliding_window_non_causal") or not (stated or has_sliding_layers):
            self._is_causal = False
        self._context_norm = self._vector("hidden_norm.weight", self.width)
        rank = self._take_markov_head()
        self._confides_in_markov = settings.get("confidence_head_with_markov")
        self._confidence = self._part(
            "confidence_head.proj",
            self.width + (rank if self._confides_in_markov else 0),
            1,
            is_stated=bool(settings.get("enable_confidence_head")),
        )

    def _take_markov_head(self) -> int:
        """Returns its rank, which is 0 if there is none."""
        settings, name = self._checkpoint.settings, "markov_head.markov_w1.weight"
        rank = int(
            self._weights[name].shape[-1] if name in self._weights else settings.get("markov_rank") or 0
        )
        self._markov_in = self._markov_out = self._gate = self._recurrence = None
        if rank:
            kind, joint = settings.get("markov_head_type"), self.width + rank
            self._markov_in = self._vector(name, self._config.vocab_size, rank)
            self._markov_out = self._pack(rank, {"markov_head.markov_w2": self._num_scores})
            if kind in (None, "gated"):
                self._gate = self._part("markov_head.gate_proj", joint, rank, is_stated=bool(kind))
            if kind in (None, "rnn") and not self._gate:
                self._recurrence = self._part(
                    "markov_head.joint_proj", joint + rank, 3 * rank, is_stated=bool(kind)
                )
        return rank

    def _part(self, name: str, inputs: int, outputs: int, *, is_stated: bool) -> Linear | None:
        """A matrix that may be absent, unless the configuration states it."""
        return self._pack(inputs, {name: outputs}) if is_stated or f"{name}.weight" in self._weights else None

    def _feature_of(self, taps: Tensor) -> Tensor:
        return self._norm(super()._feature_of(taps), self._context_norm)

    def read(self, texts: Tensor, layout: Layout, batch: RaggedBatch, cache: KVCache) -> Rows:
        """In place of logits, each sequence's row has its block's final states, end to end."""
        size, known = self.block_size, self.known.device
        count = max(1, min(len(layout.slots), len(batch.positions) // size))  # blocks, with a graph's padding
        slots, lengths = layout.slots[:count], batch.context_lengths[:count]
        steps = torch.arange(size, dtype=torch.int32, device=slots.device)
        anchors = (lengths - size).clamp(min=0)
        last_tokens = texts[slots, anchors]
        state = self._embed(torch.where(steps > 0, self._mask_token, last_tokens[:, None]).flatten())
        starts = torch.cat(
            [lengths.new_zeros(1), (layout.counts[:count] >= size).cumsum(0, dtype=torch.int32)]
        )
        positions = (anchors[:, None] + steps).flatten()
        blocks = RaggedBatch(positions, positions, starts * size, lengths, batch.page_table[:count], size)

        is_feature = (batch.positions < known[layout.token_slots])[:, None]
        features = self._features_at(layout.token_slots, batch.positions)
        in_blocks = ((~is_feature[:, 0]).cumsum(0) - 1).clamp(0, len(state) - 1)
        for layer, keys, values in zip(self._layers, cache.keys, cache.values, strict=True):
            x = self._norm(state, layer.attention_norm)
            k, v = self._keys_and_values(layer, torch.where(is_feature, features, x[in_blocks]))
            self.backend.rotate_and_store(k, k, v, self._cos, self._sin, keys, values, batch)
            if len(layout.rows):
                state = self._after_attention(layer, self._attend(layer, x, keys, values, blocks), state)
        return Rows(self._norm(state, self._final_norm).view(count, -1), slots, anchors, last_tokens)

    def _attend(
        self, layer: HeadLayer, x: Tensor, keys: Tensor, values: Tensor, blocks: RaggedBatch
    ) -> Tensor:
        size, scale = self.block_size, self._head_dim**-0.5
        q = rotate(self._in_heads(layer.query(x), layer.query_norm), self._cos, self._sin, blocks.positions)
        if self._is_causal or (self._is_causal is None and layer.window):
            return self.backend.attention(q, keys, values, blocks, scale, layer.window)
        # Every query sees the whole block, as only the last token would. So they pass for its heads, and
        # the causal kernels serve, reading each key once.
        folded = q.view(-1, size, *q.shape[1:]).transpose(1, 2).flatten(1, 2).contiguous()
        last = blocks.positions[size - 1 :: size].contiguous()
        as_one = replace(
            blocks, positions=last, slots=last, query_starts=blocks.query_starts // size, max_query=1
        )
        attended = self.backend.attention(
            folded, keys, values, as_one, scale, layer.window and layer.window + size
        )
        return attended.view(len(folded), -1, size, self._head_dim).transpose(1, 2).flatten(0, 1)

    def draft(self, blocks: Rows, depth: int, draw: Draw) -> Tensor:
        """Draws each block's first `depth` tokens from left to right, and returns their signals."""
        states = blocks.logits.view(len(blocks.slots), self.block_size, -1)
        states = states[:, self._first_slot : self._first_slot + depth]
        logits = self._score_with(states.flatten(0, 1)).view(len(states), depth, -1)
        tokens, memory, signals = blocks.fed, None, []
        for step, (state, scores) in enumerate(zip(states.unbind(1), logits.unbind(1), strict=True)):
            evidence = state
            if self._markov_in is not None and self._markov_out is not None:
                previous = self._markov_in[tokens]
                mixed, memory = self._mix(previous, state, memory)
                scores = scores + self._markov_out(mixed)
                evidence = torch.cat([state, previous], 1) if self._confides_in_markov else state
            rows = Rows(self._in_target_vocabulary(scores), blocks.slots, blocks.positions + step, tokens)
            tokens, share = draw(rows)
            signals.append(self._confidence(evidence)[:, 0].float().sigmoid() if self._confidence else share)
        return torch.stack(signals, 1)

    def _mix(self, previous: Tensor, state: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """DSpark's three kinds of Markov head: plain, gated and recurrent."""
        if self._gate:
            return previous * self._gate(torch.cat([state, previous], 1)).sigmoid(), None
        if not self._recurrence:
            return previous, None
        memory = torch.zeros_like(previous) if memory is None else memory
        kept, news, out = self._recurrence(torch.cat([memory, previous, state], 1)).chunk(3, 1)
        return out.tanh(), torch.lerp(news.tanh(), memory, kept.sigmoid())
