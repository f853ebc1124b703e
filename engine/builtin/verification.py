"""A step's one target pass, over last tokens, drafts and prompt chunks, and its verdict on the drafts."""

from functools import partial

import numpy as np

from specrl.engine.builtin.outputs import NO_LOGPROBS, Logprobs, Streams, Verified
from specrl.engine.builtin.sampling import Sampler
from specrl.engine.core.arrays import Int32s, Ints
from specrl.engine.core.compiler import allocating
from specrl.engine.models.device_state import Download
from specrl.engine.models.runner import Rows, Runner, Segments


def _score_prompts(target: Runner, streams: Streams, riders: Segments, rows: Rows) -> None:
    """Each row gives the log-probability of the prompt's next token."""
    following = target.texts.tokens.device[rows.slots, rows.positions + 1].long()
    alternatives = streams.alternatives[riders.slots].repeat(riders.num_logits)
    logprobs, first_row = Logprobs(target.device_state, rows.logits, following, alternatives), 0
    for slot, count in zip(riders.slots.tolist(), riders.num_logits.tolist(), strict=True):
        if count:
            streams.add_prompt_scores(slot, partial(logprobs.of, first_row, count))
            first_row += count


class Verification:
    """Building one launches the pass and its sampling. The host is then free until `wait`."""

    def __init__(
        self,
        target: Runner,
        sampler: Sampler,
        streams: Streams,
        slots: Ints,
        used: Ints,
        chunks: tuple[Ints, Ints] | None,
    ) -> None:
        """`chunks` has the slots of the prompts that the pass also reads, and how many tokens of each."""
        self._device_state, self._widths = target.device_state, used + 1
        self._downloads: list[Download] = []
        self._logprobs: Logprobs | None = None
        segments = Segments(slots, self._widths, self._widths)
        riders = None
        if chunks and len(nonempty := chunks[1].nonzero()[0]):
            reading, chunk_sizes = chunks[0][nonempty], chunks[1][nonempty]
            riders = Segments(reading, chunk_sizes, chunk_sizes * streams.scores_prompt[reading])
            segments = Segments(*map(np.concatenate, zip(segments, riders, strict=True)))
        if not len(segments.slots):
            return
        if sampler.grammars.among(slots) and used.any():
            target.texts.read_drafts(slots)
        rows = target.forward(segments)
        sampler.grammars.prepare(slots, used)
        if riders and (num_scored := int(riders.num_logits.sum())):
            _score_prompts(target, streams, riders, Rows(*(part[-num_scored:] for part in rows)))
            rows = Rows(*(part[:-num_scored] for part in rows))
        if not len(slots):
            return
        row_slots = slots.repeat(self._widths)
        sampled, confidence = sampler.sample(rows, row_slots)
        # Up to the first miss this is the draft again, and then its correction.
        target.texts.write_after(rows.slots, rows.positions, sampled)
        self._downloads = [Download(self._device_state, x) for x in (rows.fed, sampled, confidence)]
        if streams.wants_logprobs and np.count_nonzero(
            (alternatives := streams.alternatives[row_slots]) != NO_LOGPROBS
        ):
            self._logprobs = Logprobs(self._device_state, rows.logits, sampled, alternatives)

    def wait(self, used: Ints) -> Verified:
        """The step's read-back. `used` is less than it was launched with, where the device has cut."""
        if not self._downloads:
            self._device_state.wait()
            return Verified(
                *_accept(self._widths, used, np.zeros(0, np.int32), used), np.zeros(0, np.float32), None
            )
        fed, sampled, confidence = (download.wait() for download in self._downloads)
        return Verified(*_accept(self._widths, used, fed, sampled), confidence, self._logprobs)


@allocating
def _accept(widths: Ints, used: Ints, fed: Int32s, sampled: Ints) -> tuple[Ints, Ints, Ints]:
    """A draft token is accepted if the target, after the token before it, chose the same."""
    widest = 1
    for width in widths:
        widest = max(widest, width)
    tokens = np.zeros((len(widths), widest), np.int64)
    accepted, first_rows, first = np.zeros(len(widths), np.int64), np.empty(len(widths), np.int64), 0
    for index, width in enumerate(widths):
        for position in range(width):
            tokens[index, position] = sampled[first + position]
        while (
            accepted[index] < used[index]
            and sampled[first + accepted[index]] == fed[first + accepted[index] + 1]
        ):
            accepted[index] += 1
        first_rows[index] = first
        first += width
    return tokens, accepted, first_rows
