"""Turns what happened in a step into its record, and into the history that the next step sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from specrl.engine.control.observation import Observation, Pace, SequenceState
from specrl.engine.costs import Bools, Floats, Ints
from specrl.engine.requests import Output

PACE_WEIGHT = 0.05  # of the latest step, in the averages behind the rate


@dataclass(frozen=True)
class Finished:
    """A request's latencies, in seconds."""

    state: SequenceState
    ttft: float
    tpot: float
    token_ids: Sequence[int] = ()  # prompt and output; none in the twin

    @property
    def met_targets(self) -> bool:
        return self.ttft <= self.state.slo_ttft and self.tpot <= self.state.slo_tpot


@dataclass
class StepRecord:
    """One step. Arrays follow `observation.sequences`: asked >= drafted >= used >= accepted."""

    observation: Observation
    asked: Ints
    use_lookup: Bools
    drafted: Ints
    used: Ints  # sent to the target
    accepted: Ints  # never counts tokens dropped after the end of a text
    delivered: Ints
    draft_seconds: float  # catching up included
    verify_seconds: float
    other_seconds: float = 0.0  # deciding, trimming and committing
    draft_confidence: Floats | None = None  # [N, max depth]
    outputs: list[Output] = field(default_factory=list)
    finished: list[Finished] = field(default_factory=list)
    catch_up_seconds: Floats = field(init=False)  # each sequence's part of draft_seconds; set by `settle`

    @property
    def seconds(self) -> float:
        """Busy decode time. The target's prefill is not part of a step."""
        return self.draft_seconds + self.verify_seconds + self.other_seconds

    @property
    def model_drafted(self) -> Ints:
        return self.drafted * ~self.use_lookup

    @property
    def flops(self) -> float:
        """Matmul work in both models."""
        costs = self.observation.priors.costs
        drafted = self.model_drafted
        draft_tokens = drafted.sum() + self.observation.draft_lag @ (drafted > 0)
        draft_flops = costs.draft.flops_per_token * draft_tokens if costs.draft else 0
        return float(costs.target.flops_per_token * (len(self.used) + self.used.sum()) + draft_flops)

    @property
    def wasted_flops(self) -> float:
        """The work beyond what plain decoding needs for the same tokens."""
        return self.flops - self.observation.priors.costs.target.flops_per_token * float(self.delivered.sum())


def update_acceptance(record: StepRecord) -> None:
    columns = (record.use_lookup.tolist(), record.used.tolist(), record.accepted.tolist())
    for state, use_lookup, used, accepted in zip(record.observation.sequences, *columns, strict=True):
        if used:
            (state.lookup if use_lookup else state.model).update(used, accepted)


def settle(record: StepRecord, now: float, *, acceptance: bool = True) -> None:
    """Update the observed sequences and the engine's pace. The twin can hold `acceptance` back a step."""
    observation = record.observation
    if acceptance:
        update_acceptance(record)
    for state, delivered in zip(observation.sequences, record.delivered.tolist(), strict=True):
        if delivered and not state.generated:
            state.first_token_at = now
            if now - state.arrival > state.slo_ttft:
                state.deadline = -math.inf
            elif state.slo_tpot < math.inf:
                state.deadline = now + state.slo_tpot * (state.tokens_left - 1)
        state.generated += delivered
        state.context += delivered
        state.tokens_left -= delivered
    _update_pace(observation.pace, record)


def finish(state: SequenceState, now: float, token_ids: Sequence[int] = ()) -> Finished:
    """Call after `settle`."""
    tpot = (now - state.first_token_at) / max(state.generated - 1, 1)
    return Finished(state, state.first_token_at - state.arrival, tpot, token_ids)


def _follow(average: float, ratio: float) -> float:
    """A geometric moving average that one stalled step cannot throw far."""
    return float(average * min(max(ratio / average, 0.25), 4.0) ** 0.25)


def _update_pace(pace: Pace, record: StepRecord) -> None:
    observation, costs = record.observation, record.observation.priors.costs
    drafted = record.model_drafted
    record.catch_up_seconds = np.zeros(len(drafted))
    if drafted.any() and record.draft_seconds > 0:
        catch_up = costs.catch_up_seconds(observation.context, observation.draft_lag) * (drafted > 0)
        ratio = record.draft_seconds / (costs.drafting_seconds(observation.context, drafted) + catch_up.sum())
        record.catch_up_seconds = catch_up * ratio
        pace.draft_ratio = _follow(pace.draft_ratio, ratio)
    else:
        # Otherwise one slow spell could stop the drafting that would show that it is over.
        pace.draft_ratio *= (pace.verify_ratio / pace.draft_ratio) ** 0.01
    profiled = costs.verify_seconds(observation.context, record.used)
    pace.verify_ratio = _follow(pace.verify_ratio, record.verify_seconds / profiled)
    pace.last_verify_seconds, pace.last_draft_seconds = record.verify_seconds, record.draft_seconds
    stretch = (record.seconds - float(record.catch_up_seconds.sum())) / observation.plain_seconds
    pace.stretch += PACE_WEIGHT * (min(stretch, 4 * pace.stretch) - pace.stretch)
    pace.tokens_per_sequence += PACE_WEIGHT * (
        float(record.delivered.sum()) / len(drafted) - pace.tokens_per_sequence
    )
