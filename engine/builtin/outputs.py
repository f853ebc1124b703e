"""From a step's accepted tokens to what each request receives."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import compress, repeat
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specrl.engine.builtin.detokenizer import TextStream
from specrl.engine.builtin.grammars import Grammars
from specrl.engine.core.arrays import Float32s, Ints
from specrl.engine.core.compiler import allocating
from specrl.engine.core.monitor import NO_ROWS
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.record import StepArrays, StepRecord
from specrl.engine.models.device_state import DeviceState, Download
from specrl.engine.requests import FinishReason, Output, SamplingParams, TokenLogprobs

NO_LOGPROBS = NO_TOKEN = -1
LOGPROB_ROWS = 256  # at once: each takes two copies of the vocabulary
_REASONS: tuple[FinishReason | None, ...] = (None, "length", "stop")

_new_output = partial(tuple.__new__, Output)  # three times as fast as calling the class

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
    confidences: Float32s  # in the token of each row
    logprobs: Logprobs | None


@allocating
def _cut_at_endings(
    seen: ObservationArrays,
    step: StepArrays,
    slots: Ints,
    tokens: Annotated[Ints, 2],
    accepted: Ints,
    first_rows: Ints,
    confidences: Float32s,
    ending_ids: Annotated[Ints, 2],
    limits: Ints,
) -> Ints:
    """Deliver up to the first ending token, and at most `limits` tokens if there are any limits.

    Returns [how many tokens have text, the index of the finish reason][N].
    """
    endings = np.zeros((2, len(slots)), np.int64)
    for index, own in enumerate(step.sequences):
        most, spoken, is_stopped = limits[index] if len(limits) else accepted[index] + 1, 0, False
        while spoken < most and not is_stopped:
            for ending_id in ending_ids[slots[index]]:
                is_stopped |= tokens[index, spoken] == ending_id
            spoken += not is_stopped
        own.delivered = spoken + is_stopped
        own.accepted = min(accepted[index], own.delivered)
        own.has_ended = is_stopped or own.delivered == seen.sequences[index].tokens_left
        own.target_confidence = confidences[first_rows[index] + own.delivered - 1]
        endings[0, index], endings[1, index] = spoken, own.has_ended + is_stopped
    return endings


class Streams:
    """Each slot's text stream, and the rules that end it."""

    def __init__(self, num_slots: int) -> None:
        self.alternatives = np.full(num_slots, NO_LOGPROBS)
        self._streams = np.empty(num_slots, object)
        self._ending_ids = np.full((num_slots, 0), NO_TOKEN)  # widened for the request that has the most
        self._with_stop_strings: set[int] = set()  # slots, like the next
        self._with_logprobs: set[int] = set()
        self.scores_prompt = np.zeros(num_slots, bool)  # until its first token is delivered
        self._prompt_scores: dict[int, list[LogprobsReader]] = {}  # by slot, one for each chunk

    @property
    def wants_logprobs(self) -> bool:
        """Whether any slot may."""
        return bool(self._with_logprobs)

    def admit(
        self,
        slot: int,
        params: SamplingParams,
        stream: TextStream,
        ending_ids: Collection[int],
        scores_prompt: bool,
    ) -> None:
        self.alternatives[slot] = NO_LOGPROBS if params.logprobs is None else params.logprobs
        self._streams[slot], self.scores_prompt[slot] = stream, scores_prompt
        if (more := len(ending_ids) - self._ending_ids.shape[1]) > 0:
            self._ending_ids = np.hstack([self._ending_ids, np.full((len(self._ending_ids), more), NO_TOKEN)])
        self._ending_ids[slot] = [*ending_ids, *[NO_TOKEN] * -more]
        for slots, is_in in (
            (self._with_stop_strings, params.stop),
            (self._with_logprobs, params.logprobs is not None),
        ):
            (slots.add if is_in else slots.discard)(slot)
        self._prompt_scores.pop(slot, None)
        if scores_prompt:
            self._prompt_scores[slot] = []

    def add_prompt_scores(self, slot: int, read: LogprobsReader) -> None:
        self._prompt_scores[slot].append(read)

    def deliver(self, record: StepRecord, slots: Ints, verified: Verified, grammars: Grammars) -> list[int]:
        """Cut each sequence's tokens where plain decoding would have stopped, and put that in the record.

        Only a stop string needs the text for that, so the other sequences are detokenised later.
        Returns the indices of the sequences that have ended.
        """
        seen, streams, texts = record.observation, self._streams[slots], {}
        cut = partial(_cut_at_endings, seen.arrays, record.arrays, slots, *verified[:4], self._ending_ids)
        spoken, reasons = cut(NO_ROWS).tolist()
        if stopping := _places(slots, self._with_stop_strings):
            limits = record.delivered.copy()
            for index in stopping:
                tokens = verified.tokens[index, : spoken[index]].tolist()
                texts[index], taken = streams[index].push(tokens, reasons[index] > 0)
                if streams[index].stopped:
                    limits[index], reasons[index] = taken, _REASONS.index("stop")
            cut(limits)
            record.has_ended = reasons
        for index, parse in grammars.among(slots):
            if parse.has_failed(seen.generated[index] + record.delivered[index]):
                reasons[index] = _REASONS.index("length")  # or an unfinished text would pass for a valid one
        prompt_scores = {}
        for index in _places(slots, self._prompt_scores):
            prompt_scores[index], self.scores_prompt[slots[index]] = (
                self._prompt_scores.pop(slots[index]),
                False,
            )
        ids, delivered, ended = seen.ids, record.delivered, list(compress(range(len(reasons)), reasons))

        def make_outputs() -> list[Output]:
            counts = delivered.tolist()
            rows = verified.tokens.tolist()
            if verified.tokens.size > sum(counts):
                rows = [row[:count] for row, count in zip(rows, counts, strict=True)]
            with_text = rows.copy()
            for index in ended:
                with_text[index] = rows[index][: spoken[index]]
            for index in texts:  # their streams have had the tokens
                with_text[index] = []
            pieces = list(map(TextStream.text_of, streams.tolist(), with_text, reasons))
            for index, text in texts.items():
                pieces[index] = text
            ends, nothing = map(_REASONS.__getitem__, reasons), repeat(None)
            fields = zip(ids.tolist(), rows, pieces, nothing, ends, nothing, strict=False)
            outputs: list[Output] = list(map(_new_output, fields))
            if logprobs := verified.logprobs:
                for index, first_row in enumerate(verified.first_rows.tolist()):
                    outputs[index] = outputs[index]._replace(logprobs=logprobs.of(first_row, counts[index]))
            for index, chunks in prompt_scores.items():
                entries = [entry for read in chunks for entry in read() or ()]
                outputs[index] = outputs[index]._replace(prompt_logprobs=entries)
            return outputs

        record.make_outputs = make_outputs  # to call once, and before that of any later step
        return ended


def _places(slots: Ints, among: Collection[int]) -> list[int]:
    """The indices of those slots that are among the others."""
    return [index for index, slot in enumerate(slots.tolist()) if slot in among] if among else []
