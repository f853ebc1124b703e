"""A step's one target pass, over last tokens, drafts and prompt chunks, and its verdict on the drafts."""

from functools import partial

import numpy as np

from specrl.engine.builtin.outputs import NO_LOGPROBS, Logprobs, Streams, Verified
from specrl.engine.builtin.sampling import Sampler
from specrl.engine.costs.model import Floats, Ints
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
        reading: Ints,
        chunk_sizes: Ints,
    ) -> None:
        self._device_state, self._widths = target.device_state, used + 1
        self._downloads: list[Download] = []
        self._logprobs: Logprobs | None = None
        segments = Segments(slots, self._widths, self._widths)
        riders = None
        if len(reading) and len(chunks := chunk_sizes.nonzero()[0]):
            reading, chunk_sizes = reading[chunks], chunk_sizes[chunks]
            riders = Segments(reading, chunk_sizes, chunk_sizes * streams.scores_prompt[reading])
            segments = Segments(*map(np.concatenate, zip(segments, riders, strict=True)))
        if not len(segments.slots):
            return
        rows = target.forward(segments)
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
        if np.count_nonzero((alternatives := streams.alternatives[row_slots]) != NO_LOGPROBS):
            self._logprobs = Logprobs(self._device_state, rows.logits, sampled, alternatives)

    def wait(self) -> tuple[Verified, Floats]:
        """The step's read-back. Also gives the target's confidence in each row's token."""
        widths = self._widths
        if not self._downloads:
            self._device_state.wait()
            return Verified(widths[:, None], widths, widths, None), np.zeros(0)
        fed, sampled, confidence = (download.wait() for download in self._downloads)
        first_rows, steps = widths.cumsum() - widths, np.arange(widths.max())
        rows = first_rows[:, None] + steps
        tokens = sampled.take(rows, mode="clip")
        # A draft token is accepted if the target, after the token before it, chose the same.
        agrees = (tokens == fed.take(rows + 1, mode="clip")) & (steps < widths[:, None] - 1)
        return Verified(tokens, agrees.argmin(1), first_rows, self._logprobs), confidence
