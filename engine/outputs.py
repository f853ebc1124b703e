"""From a step's accepted tokens to what each request receives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specrl.engine.costs import Bools, Ints
from specrl.engine.models.link import Download, Link
from specrl.engine.requests import FinishReason, Output, SamplingParams, TokenLogprobs
from specrl.engine.tokenizer import TextStream, Tokenizer

NO_LOGPROBS = -1
_REASONS: tuple[FinishReason | None, ...] = (None, "length", "stop")


class Logprobs:
    """Of the rows that want them. They travel with the step's tokens, and are read with its text."""

    def __init__(self, link: Link, logits: Tensor, sampled: Tensor, alternatives: Ints) -> None:
        """`alternatives` has an entry for each row."""
        self._rows, self._alternatives = (alternatives != NO_LOGPROBS).nonzero()[0], alternatives
        index = link.upload(self._rows)
        logprobs = logits[index].log_softmax(-1, dtype=torch.float32)
        top = logprobs.topk(min(int(alternatives.max()), logits.shape[1]))
        self._parts = [Download(link, x) for x in (logprobs.gather(1, sampled[index, None]), *top)]

    def of(self, first_row: int, count: int) -> list[TokenLogprobs] | None:
        if (wanted := self._alternatives[first_row]) == NO_LOGPROBS:
            return None
        start = self._rows.searchsorted(first_row)
        chosen, values, ids = (part.wait()[start : start + count].tolist() for part in self._parts)
        return [
            TokenLogprobs(own, list(zip(i[:wanted], v[:wanted], strict=True)))
            for (own,), i, v in zip(chosen, ids, values, strict=True)
        ]


class Verified(NamedTuple):
    """What the target made of each sequence's draft."""

    tokens: Ints  # [N, widest]: its own tokens, which are the draft's as far as that was accepted
    accepted: Ints
    first_rows: Ints  # in the pass's logits
    logprobs: Logprobs | None


class Delivery(NamedTuple):
    delivered: Ints
    has_ended: Bools
    make_outputs: Callable[[], list[Output]]  # to call once, and before that of any later step


class Streams:
    """Each slot's text stream, and the rules that end it."""

    def __init__(self, tokenizer: Tokenizer, num_slots: int) -> None:
        self.alternatives = np.full(num_slots, NO_LOGPROBS)
        self._tokenizer = tokenizer
        self._streams = np.empty(num_slots, object)
        self._obeys_eos, self._has_stops = np.zeros((2, num_slots), bool)

    def admit(self, slot: int, params: SamplingParams, stream: TextStream) -> None:
        self.alternatives[slot] = NO_LOGPROBS if params.logprobs is None else params.logprobs
        self._streams[slot], self._obeys_eos[slot] = stream, not params.ignore_eos
        self._has_stops[slot] = bool(params.stop)

    def deliver(self, ids: Ints, slots: Ints, verified: Verified, tokens_left: Ints) -> Delivery:
        """Cut each sequence's tokens where plain decoding would have stopped.

        Only a stop string needs the text for that, so the other sequences are detokenised later.
        """
        tokens, streams = verified.tokens, self._streams[slots]
        eos_ids = np.fromiter(self._tokenizer.eos_ids, np.int64)
        before_eos = (
            (~((tokens[..., None] == eos_ids).any(2) & self._obeys_eos[slots, None])).cumprod(1).sum(1)
        )
        delivered = np.minimum(verified.accepted, before_eos) + 1
        spoken, is_stopped = np.minimum(delivered, before_eos), before_eos < delivered
        has_ended = is_stopped | (delivered == tokens_left)
        texts = {}
        for index in self._has_stops[slots].nonzero()[0].tolist():
            stream = streams[index]
            texts[index], taken = stream.push(tokens[index, : spoken[index]].tolist(), has_ended[index])
            if stream.stopped:
                is_stopped[index] = has_ended[index] = True
                delivered[index] = taken

        def make_outputs() -> list[Output]:
            outputs, logprobs = [], verified.logprobs
            columns = (ids, tokens, delivered, spoken, has_ended * 1 + is_stopped, verified.first_rows)
            for index, (request_id, row, count, words, end, first_row) in enumerate(
                zip(*(column.tolist() for column in columns), strict=True)
            ):
                text = texts[index] if index in texts else streams[index].push(row[:words], end > 0)[0]
                entries = logprobs.of(first_row, count) if logprobs else None
                outputs.append(Output(request_id, row[:count], text, entries, _REASONS[end]))
            return outputs

        return Delivery(delivered, has_ended, make_outputs)
