"""A small model with the target's vocabulary."""

import numpy as np

from specrl.engine.config import EngineConfig
from specrl.engine.core.arrays import Array, Floats, Int32s, Ints
from specrl.engine.core.compiler import compiled
from specrl.engine.core.observation import Observation
from specrl.engine.core.sequences import SequenceState
from specrl.engine.drafters.cached import wants_quantizing
from specrl.engine.drafters.rounds import RoundDrafter
from specrl.engine.models.checkpoints import Checkpoint, require_same_vocabulary
from specrl.engine.models.device_state import Download
from specrl.engine.models.runner import Segments
from specrl.engine.models.weights import held_bytes, load_model
from specrl.engine.recording.recordings import AFTER_MISS, Recording
from specrl.kernels.reference import Backend

TRACE_TOKENS = 256  # in one pass, each with its logits
TRACE_THRESHOLD = 0.02  # any threshold or trim would have cut a draft that is this unlikely


@compiled
def _estimate(sequences: Array[SequenceState], slots: Ints, cached: Int32s, max_length: int) -> None:
    for index, sequence in enumerate(sequences):
        read = sequence.context - 1
        sequence.main_room = max(max_length - read, 0)  # the last draft token is never fed
        sequence.draft_lag = read - cached[slots[index]]


class ModelDrafter(RoundDrafter):
    method = "draft_model"

    @staticmethod
    def claims(name: str) -> bool:
        return True

    def __init__(self, config: EngineConfig, target: Checkpoint, backend: Backend) -> None:
        self._checkpoint = Checkpoint.open(config.draft, random_weights=config.random_weights)
        require_same_vocabulary(target, self._checkpoint)
        self._quantize = wants_quantizing(config, backend, self._checkpoint.skeleton.num_parameters())
        self._backend, self._max_depth = backend, config.max_depth
        self.weight_bytes = held_bytes(self._checkpoint, backend, quantize=self._quantize)

    def load(self, max_length: int) -> None:
        self._model = load_model(self._checkpoint, self._backend, max_length, quantize=self._quantize)
        self.page_bytes, self.state_bytes = self._model.page_bytes, self._model.state_bytes(self._max_depth)
        self.can_trace = not self._model.shape.delta  # tracing goes back in the text, which a state cannot

    def prepare_to_serve(self) -> None:
        """A measurement that repeats prompts must pay for their prefill each time."""
        self._pages.share_prefixes = True

    def estimate(self, slots: Ints, observation: Observation) -> None:
        _estimate(observation.arrays.sequences, slots, self._pages.cached.host, self._model.shape.max_length)

    def learn_depths(self, slots: Ints, drafted: Ints) -> None:
        """The host has counted the rounds that the device skipped."""
        cached = self._pages.cached.host
        cached[slots] = np.minimum(cached[slots], self._texts.lengths[slots] - 1 + drafted)

    def keep(self, slots: Ints) -> None:
        self._pages.roll_back(slots)

    def trace(self, slot: int, recording: Recording) -> None:
        """Positions past the model's context stay unknown."""
        text, slots, first = self._texts.of(slot).copy(), np.array([slot]), recording.prompt_tokens
        end = min(len(text), self._model.shape.max_length - AFTER_MISS)
        try:
            if end <= first or self._pages.reserve(slots, np.array([end + AFTER_MISS])) < end + AFTER_MISS:
                return
            guesses = []
            for start in range(0, end - 1, TRACE_TOKENS):
                stop = min(start + TRACE_TOKENS, end - 1)
                guesses.append(self._guess(slot, stop - start, max(0, stop - max(start, first - 1))))
            picks, recording.confidence[: end - first] = map(np.concatenate, zip(*guesses, strict=True))
            recording.hits[: end - first] = picks == text[first:end]
            self._follow_misses(slot, recording, picks)
        finally:
            self._pages.shrink(slot, 0)

    def _guess(self, slot: int, count: int, num_logits: int) -> tuple[Ints, Floats]:
        rows = self.runner.forward(Segments(*np.array([[slot], [count], [num_logits]])))
        if not num_logits:
            return np.zeros(0, np.int64), np.zeros(0)
        drawn = self._sampler.sample(self._in_vocabulary(rows), np.full(num_logits, slot))
        tokens, confidence = [Download(self._device_state, x) for x in drawn]
        return tokens.wait(), confidence.wait()

    def _follow_misses(self, slot: int, recording: Recording, picks: Ints) -> None:
        """Lets the model run on from each wrong pick, as it does live.

        From the last miss to the first, so that each run overwrites only what is no longer needed.
        """
        for offset in (recording.hits == 0).nonzero()[0][::-1].tolist():
            position, pick = recording.prompt_tokens + offset, picks[offset]
            likelihood = float(recording.confidence[offset])
            self._pages.cached.put(slot, position)
            for step in range(AFTER_MISS):
                if likelihood < TRACE_THRESHOLD:
                    break
                self._texts.tokens.put((slot, position + step), pick)
                (pick,), (confidence,) = self._guess(slot, 1, 1)
                recording.after_miss[offset, step] = confidence
                likelihood *= confidence
