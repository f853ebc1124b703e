"""Decides when vLLM's drafter does not run at all. Otherwise it makes a pass in each step, even at depth 0.

Skipping leaves a gap in most drafters' caches, and those requests then go without drafts to their end. So it
is done for long spells, by what drafting and skipping were each measured to give near that batch size.
"""

from collections import defaultdict
from dataclasses import dataclass

from specrl.engine.core.arrays import Array
from specrl.engine.core.compiler import compiled
from specrl.engine.core.observation import Observation, ObservationArrays, plain_step_seconds
from specrl.engine.core.record import StepRecord
from specrl.engine.costs.curve import DRAFT, TARGET, Curve
from specrl.engine.vllm.untrained import octave

SKIP_ATTRIBUTE = "specrl_skips_drafter"  # added to the scheduler's output, which is pickled to the workers
# Of drafting near a batch size: the steps and drafts before it is judged, and the steps in its average.
LEAST_STEPS, LEAST_DRAFTS, MEMORY = 32, 384, 1024
SKIPPED_STEPS = 16  # that measure what skipping saves, while the fitted costs are still fresh
SIZE_MEMORY = 16  # steps, in the moving average of the batch size
JUMP = 4  # a change of the batch size by this factor starts that average afresh
RETRY_STEPS = 8192  # of skipping, after which drafting is measured again
MARGIN = 1.02  # by which skipping must be faster
USUAL_SAVING = 0.25  # of a plain step, for a drafter whose rounds have no cost of their own in the fit


@compiled
def _plain_step(costs: Array[Curve], model: int, seen: ObservationArrays) -> float:
    return plain_step_seconds(costs[model], len(seen.sequences), seen.batch[0].context)


@dataclass
class _Measured:
    """Tokens for each sequence, and times in plain steps that run the drafter's first pass."""

    steps: int = 0
    tokens: float = 0.0
    time: float = 0.0
    skipped_steps: int = 0
    skipped_time: float = 0.0


class Skipping:
    def __init__(self, *, varies_rounds: bool) -> None:
        self._varies_rounds = varies_rounds
        self._measured: defaultdict[int, _Measured] = defaultdict(_Measured)  # by the batch size's octave
        self._size = 0.0
        self._spell = 0  # steps, since skipping began
        self._undrafted = 0  # steps in a row for which the controller wanted no draft

    def is_due(self, observation: Observation, *, wants_drafts: bool, may_overrule: bool) -> bool:
        """Call it once for each step. A rule of fixed depths is never overruled."""
        has_jumped = not self._size / JUMP < len(observation) < self._size * JUMP
        self._size += (len(observation) - self._size) / (1 if has_jumped else SIZE_MEMORY)
        self._undrafted = 0 if wants_drafts else self._undrafted + 1
        if not may_overrule:
            self._spell = 0
            return self._undrafted > LEAST_STEPS
        if self._spell >= RETRY_STEPS:
            self._measured.clear()
        # It changes over only when the present batch size and the usual one agree.
        verdicts = [self._is_faster(size, observation) for size in (self._size, len(observation))]
        self._spell = self._spell + 1 if (any if self._spell else all)(verdicts) else 0
        return self._spell > 0

    def _is_faster(self, size: float, observation: Observation) -> bool:
        measured = self._measured[octave(size)]
        if measured.steps < max(LEAST_STEPS, LEAST_DRAFTS / size):
            return False
        seen, time = observation.arrays, 1 - USUAL_SAVING
        if measured.skipped_steps >= SKIPPED_STEPS:
            time = measured.skipped_time / measured.skipped_steps
        elif self._varies_rounds:  # the first pass is about a round
            time = 1 - _plain_step(seen.costs, DRAFT, seen) / _plain_step(seen.costs, TARGET, seen)
        return measured.time > MARGIN * time * measured.tokens

    def notice(self, record: StepRecord, *, was_skipped: bool) -> None:
        """For a step that read no prompt, and in which either all sequences could draft or none."""
        seen, size = record.observation.arrays, len(record.observation)
        measured, time = (
            self._measured[octave(size)],
            record.seconds / _plain_step(seen.costs, TARGET, seen),
        )
        if not was_skipped:
            measured.steps += 1
            weight = 1 / min(measured.steps, MEMORY)
            measured.tokens += weight * (record.tokens / size - measured.tokens)
            measured.time += weight * (min(time, 2 * measured.time or time) - measured.time)
        elif measured.skipped_steps < SKIPPED_STEPS:
            measured.skipped_steps += 1
            measured.skipped_time += min(time, 1)
