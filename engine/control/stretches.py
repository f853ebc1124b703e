"""A stretch: a span of a server's steps that one controller decides, and what is measured over it.

Work is counted in the seconds that plain decoding would take, by one cost model for both stretches of a pair.
That puts them at like load. Both do the same work, so that neither sees more of the text that is quick.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from specrl.engine.control.state import Trial
from specrl.engine.core.arrays import Array, Float32s
from specrl.engine.core.compiler import compiled
from specrl.engine.core.observation import Observation, ObservationArrays, plain_step_seconds
from specrl.engine.core.record import StepArrays, StepRecord
from specrl.engine.costs.curve import TARGET, Curve
from specrl.engine.policy.guard import Guard
from specrl.engine.policy.price_features import BATCH_WIDTH, write_batch_features

SETTLING_STEPS = 3  # left out after a switch: the drafter catches up, and a pass may be in flight
LEAST_SECONDS, LEAST_STEPS = 0.25, 24  # of work, and in plain steps
# Where requests carry a controller's doing into the next stretch, it lasts for several answers.
LONG_ANSWERS, LONG_SECONDS, USUAL_ANSWER = 3, (5.0, 300.0), 128
LONG_SETTLING = 1 / 3  # of such a stretch's length, left out before it
SLOWEST = 10  # times its work, after which a stretch ends unfinished


class Arm(NamedTuple):
    """A controller that a server can run."""

    name: str
    guard: Guard | None  # None leaves every step to vLLM


class Length(NamedTuple):
    """In seconds of work."""

    settling: float
    measured: float

    @classmethod
    def at(cls, observation: Observation, trial: Trial, *, is_long: bool) -> "Length":
        """Texts that a controller is slow on linger in its batch, and that mix takes an answer to settle.

        Exploring does without: its arms are alike, and a comparison judges what it learns.
        """
        plain, seconds = float(observation.arrays.batch[0].plain_seconds), trial.stretch_seconds
        tokens = observation.arrays.batch["engine"]["traffic"]["answer"]["mean"].item()
        answer, least = (tokens or USUAL_ANSWER) * plain, max(LEAST_SECONDS, LEAST_STEPS * plain)
        if is_long:
            measured = seconds or float(np.clip(LONG_ANSWERS * answer, *LONG_SECONDS))
            return cls(LONG_SETTLING * measured, measured)
        if trial.mode == "explore":
            return cls(0.0, seconds or least)
        measured = seconds or float(np.clip(answer, least, LONG_SECONDS[1]))
        return cls(measured, measured)


@compiled
def work_of(costs: Array[Curve], seen: ObservationArrays, step: StepArrays) -> float:
    curve, prefill, size = costs[TARGET], step.batch[0].prefill, len(step.sequences)
    seconds = prefill.tokens * curve.per_prompt_token + prefill.pairs * curve.per_pair
    if size:
        # Prompts count in the load, or an arm that reads them slowly would get credit for its small batch.
        load = size + len(seen.waiting)
        context = seen.batch[0].context * load // size
        seconds += step.batch[0].tokens / load * plain_step_seconds(curve, load, context)
    return seconds


@compiled
def _overdue(seen: ObservationArrays, since: float) -> int:
    """Waiting prompts whose first token has fallen due since then."""
    count = 0
    for prompt in seen.waiting:
        count += prompt.has_target and since < prompt.due <= seen.batch[0].now
    return count


class LoggedStep(NamedTuple):
    features: Float32s
    batch_size: int
    tokens: int
    seconds: float


@dataclass
class Stretch:
    arm: Arm
    length: Length
    costs: Array[Curve]
    offsets: Float32s | None = None  # on the network's outputs, when it explores
    work: float = 0.0
    seconds: float = 0.0
    finished: int = 0  # requests with a latency target that have ended, or whose first token is overdue
    met: int = 0
    steps: list[LoggedStep] = field(default_factory=list)  # kept only when it explores
    _settled_steps: int = 0
    _settled_work: float = 0.0
    _now: float = 0.0  # of the last step

    @property
    def cost(self) -> float:
        """Seconds for each second of work."""
        return self.seconds / max(self.work, self.seconds / SLOWEST**2)

    @property
    def is_over(self) -> bool:
        return max(self.work, self.seconds / SLOWEST) >= self.length.measured

    def add(self, record: StepRecord) -> None:
        seen, seconds = record.observation.arrays, record.seconds
        work, before, self._now = work_of(self.costs, seen, record.arrays), self._now, record.observation.now
        if self._settled_steps < SETTLING_STEPS or self._settled_work < self.length.settling:
            self._settled_steps += 1
            self._settled_work += max(work, seconds / SLOWEST)
            return
        self.work += work
        self.seconds += seconds
        # A late first token counts when it falls due, or an arm could leave its misses to the next.
        self.finished += _overdue(seen, before)
        for done in record.finished:
            if min(done.slo_ttft, done.slo_tpot) < np.inf and done.ttft <= done.slo_ttft:
                self.finished += 1
                self.met += done.met_targets
        if self.offsets is not None and (size := len(record.observation)):
            write_batch_features(features := np.empty(BATCH_WIDTH, np.float32), seen)
            self.steps.append(LoggedStep(features, size, record.tokens, seconds))
