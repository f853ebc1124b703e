"""The features that the target leaves for a draft head."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from specrl.engine.models.base import PagedModel
from specrl.engine.models.decoder import Decoder
from specrl.engine.models.device_state import Mirror
from specrl.engine.models.runner import Runner, lazy_zeros
from specrl.kernels.layout import Linear
from specrl.kernels.paging import PAGE_SIZE

NEVER = 2**30  # a position


class FeatureReader(PagedModel):
    """A draft head's model. A feature is its input, computed from the target's hidden states at one token.

    The target stores a feature for each token beside that token's keys, in the same page.

    So a feature outlives a step at depth 0, and comes back with a cached prefix or a prompt that is read
    again. The head catches up from them whenever it next drafts.
    """

    width: int
    _taps: tuple[int, ...]  # see `Taps`
    _embeddings: Tensor | None = None  # None for the target's
    _output: Linear | None = None

    @property
    def page_bytes(self) -> int:
        return super().page_bytes + PAGE_SIZE * self.width * self.backend.dtype.itemsize

    def attach(self, target: Runner) -> None:
        decoder, texts = target.model, target.texts
        assert isinstance(decoder, Decoder)
        self._embed_from = decoder.embeddings if self._embeddings is None else self._embeddings
        self._score_with = self._output or decoder.head
        self._target_table = target.pages.table.device
        self._features = lazy_zeros(((target.pages.pool.num_pages + 1) * PAGE_SIZE, self.width), self.backend)
        self._last_states = self._features.new_zeros(texts.num_slots + 1, self.width)  # of a head in rounds
        # By slot, the tokens that have a feature. What follows them is being drafted.
        self.known = Mirror(texts.device_state, (texts.num_slots + 1,), np.int32)
        self.known.put(texts.num_slots, NEVER)
        decoder.hand_out(self._taps, self._keep_features)

    def _keep_features(self, taps: Tensor, places: Tensor) -> None:
        self._features[places] = self._feature_of(taps)

    @abstractmethod
    def _feature_of(self, taps: Tensor) -> Tensor:
        """[T, taps, target's width] to [T, width]."""

    def _features_at(self, slots: Tensor, positions: Tensor) -> Tensor:
        pages = self._target_table[slots, positions // PAGE_SIZE]
        return self._features[pages * PAGE_SIZE + positions % PAGE_SIZE]

    def _states_at(self, slots: Tensor, positions: Tensor) -> Tensor:
        """Past the target's features, the head's own last state stands in."""
        is_known = positions < self.known.device[slots]
        return torch.where(is_known[:, None], self._features_at(slots, positions), self._last_states[slots])

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._embed_from[tokens].to(self.backend.dtype)
