"""From a step's accepted tokens to what each request receives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.detokenizer import TextStream
from specrl.engine.costs.model import Bools, Ints
from specrl.engine.models.device_state import DeviceState, Download
from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.requests import FinishReason, Output, SamplingParams, TokenLogprobs

NO_LOGPROBS = -1
LOGPROB_ROWS = 256  # at once: each takes two copies of the vocabulary
_REASONS: tuple[FinishReason | None, ...] = (None, "length", "stop")

LogprobsReader = Callable[[], list[TokenLogprobs] | None]


class Logprobs:
    """Of the rows that want them. They travel with the step's tokens, and are read with its text."""

    def __init__(self, device_state: DeviceState, logits: Tensor, chosen: Tensor, alternatives: Ints) -> None:
        """`chosen` and `alternatives` have an entry for each row."""
        self._rows, self._alternatives = (alternatives != NO_LOGPROBS).nonzero()[0], alternatives
        blocks = []
        for index in device_state.upload(self._rows).split(LOGPROB_ROWS):
            logprobs = logits[index].log_softmax(-1, dtype=torch.float32)
            top = logprobs.topk(min(int(alternatives.max()), logits.shape[1]))
            blocks.append((logprobs.gather(1, chosen[index, None]), *top))
        self._parts = [Download(device_state, torch.cat(part)) for part in zip(*blocks, strict=True)]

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
        self._stop_ids: list[tuple[int, ...]] = [()] * num_slots
        self._obeys_eos, self._has_stops, self._has_stop_ids = np.zeros((3, num_slots), bool)
        self.scores_prompt = np.zeros(num_slots, bool)  # until its first token is delivered
        self._prompt_scores: dict[int, list[LogprobsReader]] = {}  # by slot, one for each chunk

    def admit(self, slot: int, params: SamplingParams, stream: TextStream, scores_prompt: bool) -> None:
        self.alternatives[slot] = NO_LOGPROBS if params.logprobs is None else params.logprobs
        self._streams[slot], self._obeys_eos[slot] = stream, not params.ignore_eos
        self._has_stops[slot] = bool(params.stop)
        self._stop_ids[slot], self._has_stop_ids[slot] = params.stop_token_ids, bool(params.stop_token_ids)
        self.scores_prompt[slot], self._prompt_scores[slot] = scores_prompt, []

    def add_prompt_scores(self, slot: int, read: LogprobsReader) -> None:
        self._prompt_scores[slot].append(read)

    def deliver(self, ids: Ints, slots: Ints, verified: Verified, tokens_left: Ints) -> Delivery:
        """Cut each sequence's tokens where plain decoding would have stopped.

        Only a stop string needs the text for that, so the other sequences are detokenised later.
        """
        tokens, streams = verified.tokens, self._streams[slots]
        eos_ids = np.fromiter(self._tokenizer.eos_ids, np.int64)
        is_ending = (tokens[..., None] == eos_ids).any(2) & self._obeys_eos[slots, None]
        for index in self._has_stop_ids[slots].nonzero()[0].tolist():
            is_ending[index] |= np.isin(tokens[index], self._stop_ids[slots[index]])
        before_eos = (~is_ending).cumprod(1).sum(1)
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
        scored = self.scores_prompt[slots].nonzero()[0].tolist()
        prompt_scores = {index: self._prompt_scores.pop(slots[index]) for index in scored}
        self.scores_prompt[slots] = False

        has_begun = False

        def make_outputs() -> list[Output]:
            nonlocal has_begun
            if has_begun:  # a second try would repeat the text that the first had pushed
                raise RuntimeError("This step's text was lost in an earlier failure.")
            has_begun = True
            outputs, logprobs = [], verified.logprobs
            columns = (ids, tokens, delivered, spoken, has_ended * 1 + is_stopped, verified.first_rows)
            for index, (request_id, row, count, words, end, first_row) in enumerate(
                zip(*(column.tolist() for column in columns), strict=True)
            ):
                text = texts[index] if index in texts else streams[index].push(row[:words], end > 0)[0]
                entries = logprobs.of(first_row, count) if logprobs else None
                outputs.append(Output(request_id, row[:count], text, entries, _REASONS[end]))
            for index, chunks in prompt_scores.items():
                entries = [entry for read in chunks for entry in read() or ()]
                outputs[index] = outputs[index]._replace(prompt_logprobs=entries)
            return outputs

        return Delivery(delivered, has_ended, make_outputs)
