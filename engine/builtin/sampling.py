"""Adjustments, temperature, top-k and top-p, then the argmax with shared noise.

The drafter and the target both go through `Sampler`, so a draft is accepted exactly when it is the
token that plain decoding would have produced.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.adjustments import Adjustments
from specrl.engine.core.arrays import Ints
from specrl.engine.models.device_state import Mirror
from specrl.engine.models.runner import Rows
from specrl.engine.models.texts import Texts
from specrl.engine.requests import SamplingParams
from specrl.kernels.noise import noise_keys, noise_stream
from specrl.kernels.reference import Backend


class Sampler:
    """Each slot's settings stay on the device from its admission on."""

    def __init__(self, backend: Backend, texts: Texts) -> None:
        self._backend, self._texts = backend, texts
        slots = texts.num_slots + 1
        self.adjustments = Adjustments(texts)
        self.grammars = self.adjustments.grammars
        self._integers = Mirror(texts.device_state, (slots, 3), np.int64)  # noise stream, is noisy, top-k
        self._reals = Mirror(texts.device_state, (slots, 2), np.float32)  # temperature, top-p
        self._is_noisy = np.zeros(slots, bool)
        self._reals.put(slice(None), 1)

    def warm_up(self, vocab_size: int) -> None:
        """Compile the kernels, on the scratch slot."""
        slots = self._texts.device_state.upload(np.full(1, self._texts.num_slots, np.int32))
        rows = Rows(self._backend.place(torch.zeros(1, vocab_size)), slots, 0 * slots, 0 * slots)
        self.draw(rows, is_greedy=False)
        for logits in (rows.logits, rows.logits.float()):  # as after adjustments
            self.draw(rows._replace(logits=logits), is_greedy=True)

    def admit(
        self,
        slot: int,
        params: SamplingParams,
        seed: int,
        choice: int,
        prompt_length: int,
        ending_ids: Collection[int] = (),
    ) -> None:
        noisy = self._is_noisy[slot] = not params.is_greedy
        temperature, top_k, top_p = (params.temperature, params.top_k, params.top_p) if noisy else (1, 0, 1)
        self._integers.put(slot, (noise_stream(seed, choice), noisy, min(top_k, 2**31 - 1)))
        self._reals.put(slot, (temperature, top_p))
        self.adjustments.admit(slot, params, prompt_length, ending_ids)

    def is_greedy(self, slots: Ints) -> bool:
        return not np.count_nonzero(self._is_noisy[slots])

    def sample(self, rows: Rows, slots: Ints) -> tuple[Tensor, Tensor]:
        """A token and its confidence for each row; `slots` is `rows.slots` on the host. No logit changes."""
        return self.draw(self.adjustments.apply(rows, slots), is_greedy=self.is_greedy(slots))

    def draw(self, rows: Rows, *, is_greedy: bool) -> tuple[Tensor, Tensor]:
        """`sample` without the adjustments, in a form that a graph can hold."""
        if is_greedy:
            return self._backend.sample(rows.logits, None)
        stream, is_noisy, top_k = self._integers.device[rows.slots].unbind(1)
        temperature, top_p = self._reals.device[rows.slots].unbind(1)
        scores = rows.logits / temperature[:, None]  # float32, whatever the logits are
        self._backend.keep_likeliest(scores, top_k, top_p)
        return self._backend.sample(scores, noise_keys(stream, rows.positions + 1) * is_noisy)
