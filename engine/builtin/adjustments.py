"""Per-request logit processors: a grammar's mask, logit bias, minimum length, penalties and min-p."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.grammars import Grammars
from specrl.engine.core.arrays import Floats, Ints
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.models.device_state import Mirror
from specrl.engine.models.runner import Rows
from specrl.engine.models.texts import Texts
from specrl.engine.requests import SamplingParams

ROWS_AT_ONCE = 64  # each takes several copies of the vocabulary


class _Bias(NamedTuple):
    tokens: Ints
    values: Floats
    until: float  # the first position in the text at which it no longer holds


class Adjustments:
    """Applies the logit processors. Each depends only on earlier tokens, so draft depth cannot change it."""

    def __init__(self, texts: Texts) -> None:
        self._texts, slots = texts, texts.num_slots + 1
        self.grammars = Grammars(texts)
        self._prompt_lengths = Mirror(texts.device_state, (slots, 1), np.int64)
        # The three penalties, and how far below the best logit min-p reaches.
        self._reals = Mirror(texts.device_state, (slots, 4), np.float32)
        self._biases: list[list[_Bias]] = [[] for _ in range(slots)]
        self._is_adjusted = np.zeros(slots, bool)

    def admit(
        self, slot: int, params: SamplingParams, prompt_length: int, ending_ids: Collection[int]
    ) -> None:
        bans = dict.fromkeys(ending_ids if params.min_tokens else (), -math.inf)
        self._biases[slot] = [
            _Bias(np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32), until)
            for bias, until in ((params.logit_bias, math.inf), (bans, prompt_length + params.min_tokens))
            if bias
        ]
        has_min_p = params.min_p > 0 and not params.is_greedy
        self._is_adjusted[slot] = params.has_penalties or has_min_p or bool(self._biases[slot])
        if self._is_adjusted[slot]:
            reach = -params.temperature * math.log(params.min_p) if has_min_p else math.inf
            penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
            self._reals.put(slot, (*penalties, reach))
            self._prompt_lengths.put(slot, prompt_length)

    def concern(self, slots: Ints) -> bool:
        return bool(np.count_nonzero(self._is_adjusted[slots]) or self.grammars.among(slots))

    def apply(self, rows: Rows, slots: Ints) -> Rows:
        """Return `rows` with processed copies of the logits. `slots` is `rows.slots` on the host."""
        which, constrained = self._is_adjusted[slots].nonzero()[0], self.grammars.among(slots)
        if not (len(which) or constrained):
            return rows
        scores, upload = rows.logits.to(torch.float32, copy=True), self._texts.device_state.upload
        if constrained:
            self.grammars.apply(scores, rows, slots)
        for slot in set(slots[which].tolist()):
            for tokens, values, until in self._biases[slot]:
                index = upload((slots == slot).nonzero()[0])[:, None]
                is_known = tokens < scores.shape[1]  # a drafter's vocabulary may be the smaller
                holds = rows.positions[index] + 1 < until
                scores[index, upload(tokens[is_known])] += torch.where(holds, upload(values[is_known]), 0)
        for first in range(0, len(which), ROWS_AT_ONCE):
            part = which[first : first + ROWS_AT_ONCE]
            index, longest = upload(part), int(self._texts.lengths[slots[part]].max())
            own = self._penalise(scores[index], rows.slots[index], rows.positions[index], longest)
            least = own.amax(1, keepdim=True) - self._reals.device[rows.slots[index], 3:]
            scores[index] = own.masked_fill_(own < least, -math.inf)
        return rows._replace(logits=scores)

    def _penalise(self, scores: Tensor, slots: Tensor, positions: Tensor, longest: int) -> Tensor:
        """Repetition counts the prompt too, as in transformers; the others only the output, as OpenAI's."""
        vocab, history = scores.shape[1], self._texts.tokens.device[slots, : longest + DEPTH_LIMIT]
        places = torch.arange(history.shape[1], device=scores.device)
        is_known = (places <= positions[:, None]) & (history < vocab)
        is_output = is_known & (places >= self._prompt_lengths.device[slots])
        ids = (history * is_known).long()
        seen, counts = (
            torch.zeros_like(scores).scatter_add_(1, ids, x.float()) for x in (is_known, is_output)
        )
        repetition, frequency, presence = self._reals.device[slots, :3].split(1, 1)
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
        penalty: Tensor = frequency * counts + presence * (counts > 0)
        return torch.where(seen > 0, repeated, scores) - penalty
