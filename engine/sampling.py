"""Penalties, temperature, top-k and top-p, then the argmax with shared noise.

The drafter and the target both go through `Sampler`, so a draft is accepted exactly when it is the
token that plain decoding would have produced.
"""

import numpy as np
import torch
from torch import Tensor

from specrl.engine.control.plan import DEPTH_LIMIT
from specrl.engine.costs import Ints
from specrl.engine.models.link import Mirror
from specrl.engine.models.runner import Rows
from specrl.engine.models.texts import Texts
from specrl.engine.requests import SamplingParams
from specrl.kernels.noise import noise_keys, noise_stream
from specrl.kernels.reference import Backend

PENALISED_ROWS = 64  # at once: each takes several copies of the vocabulary


class Sampler:
    """Each slot's settings stay on the device from its admission on."""

    def __init__(self, backend: Backend, texts: Texts) -> None:
        self._backend, self._texts = backend, texts
        slots = texts.num_slots + 1
        self._integers = Mirror(
            texts.link, (slots, 4), np.int64
        )  # noise stream, is noisy, top-k, prompt length
        self._reals = Mirror(texts.link, (slots, 5), np.float32)  # temperature, top-p and the three penalties
        self._is_noisy, self._is_penalised = np.zeros((2, slots), bool)
        self._reals.put(slice(None), (1, 1, 1, 0, 0))

    def warm_up(self, vocab_size: int) -> None:
        """Compile the kernels, on the scratch slot."""
        slots = self._texts.link.upload(np.full(1, self._texts.num_slots, np.int32))
        rows = Rows(self._backend.place(torch.zeros(1, vocab_size)), slots, 0 * slots, 0 * slots)
        self.draw(rows, is_greedy=False)
        for logits in (rows.logits, rows.logits.float()):  # as after penalties
            self.draw(rows._replace(logits=logits), is_greedy=True)

    def admit(self, slot: int, params: SamplingParams, seed: int, choice: int, prompt_length: int) -> None:
        noisy = self._is_noisy[slot] = not params.is_greedy
        self._is_penalised[slot] = params.has_penalties
        temperature, top_k, top_p = (params.temperature, params.top_k, params.top_p) if noisy else (1, 0, 1)
        self._integers.put(slot, (noise_stream(seed, choice), noisy, min(top_k, 2**31 - 1), prompt_length))
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        self._reals.put(slot, (temperature, top_p, *penalties))

    def is_greedy(self, slots: Ints) -> bool:
        return not np.count_nonzero(self._is_noisy[slots])

    def has_penalties(self, slots: Ints) -> bool:
        return bool(np.count_nonzero(self._is_penalised[slots]))

    def sample(self, rows: Rows, slots: Ints) -> tuple[Tensor, Tensor]:
        """A token and its confidence for each row; `slots` is `rows.slots` on the host. No logit changes."""
        return self.draw(self.penalised(rows, slots), is_greedy=self.is_greedy(slots))

    def draw(self, rows: Rows, *, is_greedy: bool) -> tuple[Tensor, Tensor]:
        """`sample` without the penalties, in a form that a graph can hold."""
        if is_greedy:
            return self._backend.sample(rows.logits, None)
        stream, is_noisy, top_k, _ = self._integers.device[rows.slots].unbind(1)
        temperature, top_p, *_ = self._reals.device[rows.slots].unbind(1)
        scores = rows.logits / temperature[:, None]  # float32, whatever the logits are
        self._backend.keep_likeliest(scores, top_k, top_p)
        return self._backend.sample(scores, noise_keys(stream, rows.positions + 1) * is_noisy)

    def penalised(self, rows: Rows, slots: Ints) -> Rows:
        which = self._is_penalised[slots].nonzero()[0]
        if not len(which):
            return rows
        scores = rows.logits.to(torch.float32, copy=True)
        for first in range(0, len(which), PENALISED_ROWS):
            part = which[first : first + PENALISED_ROWS]
            index, longest = self._texts.link.upload(part), int(self._texts.lengths[slots[part]].max())
            scores[index] = self._penalise(scores[index], rows.slots[index], rows.positions[index], longest)
        return rows._replace(logits=scores)

    def _penalise(self, scores: Tensor, slots: Tensor, positions: Tensor, longest: int) -> Tensor:
        """Repetition counts the prompt too, as in transformers; the others only the output, as OpenAI's."""
        vocab, history = scores.shape[1], self._texts.tokens.device[slots, : longest + DEPTH_LIMIT]
        places = torch.arange(history.shape[1], device=scores.device)
        is_known = (places <= positions[:, None]) & (history < vocab)
        is_output = is_known & (places >= self._integers.device[slots, 3:])
        ids = (history * is_known).long()
        seen, counts = (
            torch.zeros_like(scores).scatter_add_(1, ids, x.float()) for x in (is_known, is_output)
        )
        repetition, frequency, presence = self._reals.device[slots, 2:].split(1, 1)
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
        penalty: Tensor = frequency * counts + presence * (counts > 0)
        return torch.where(seen > 0, repeated, scores) - penalty
