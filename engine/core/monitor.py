"""The monitor turns each step's record into what the next observation shows.

That is each sequence's history, the moving averages and statistics, the cost fit and the acceptance model.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from specrl.engine.core.acceptance import UPDATE_STEPS, AcceptanceModel, add_trial, update_acceptance
from specrl.engine.core.arrays import Array, Ints, zeros
from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.ngram import FORCED
from specrl.engine.core.observation import (
    Batch,
    EngineState,
    EngineTraits,
    Observation,
    ObservationArrays,
    Priors,
    WaitingPrompt,
    observe,
)
from specrl.engine.core.record import Finished, StepArrays, StepRecord, is_ragged, split_seconds
from specrl.engine.core.sequences import (
    MAIN,
    NUM_BANDS,
    SequenceState,
    SequenceTable,
    add_to_history,
    deliver,
    latencies,
)
from specrl.engine.core.statistics import add_answer, add_pass, add_request, add_value
from specrl.engine.costs.curve import DRAFT, TARGET, Curve, catch_up_seconds, work_seconds
from specrl.engine.costs.fit import CostFit, add_step, start_fit
from specrl.engine.costs.model import Costs

STEP_WEIGHT = 0.05  # of the latest step, in the averages behind the speed-up
HIT_WEIGHT = 0.01  # of each draft, in the hit rate
HIT_RECOVERY = 0.002  # towards the recorded rate, in a step with no draft: a bad spell must not end drafting
HIT_RANGE = (0.02, 0.98)
NO_ROWS: Ints = np.zeros(0, np.int64)


class MonitorArrays(NamedTuple):
    engine: Array[EngineState]
    fit: CostFit
    profile: Array[Curve]
    acceptance: Array[AcceptanceModel]


@subroutine
def _follow_sequences(
    engine: EngineState, table: Array[SequenceState], seen: ObservationArrays, step: StepArrays, now: float
) -> None:
    traits, has_signals = seen.batch[0].engine.traits, step.batch[0].has_signals
    for index, own in enumerate(step.sequences):
        sequence = table[seen.sequences[index].row]
        if sequence.id != seen.sequences[index].id:  # a pass in flight can outlive its request
            continue
        if not sequence.is_counted:
            add_request(engine.traffic, sequence)
        # Not the observation's: under asynchronous scheduling an earlier step has landed since.
        own.first_position = sequence.generated
        deliver(sequence, own.delivered, now)
        if traits.sees_logits:
            sequence.target_confidence = own.target_confidence
        if has_signals and own.drafter == MAIN and own.drafted:
            sequence.draft_confidence = min(own.signals[min(own.delivered, own.drafted) - 1], 1)
        drafter, used, accepted = own.drafter, own.used, own.accepted
        if traits.feedback_delay:
            drafter, sequence.late_drafter = sequence.late_drafter, drafter
            used, sequence.late_used = sequence.late_used, used
            accepted, sequence.late_accepted = sequence.late_accepted, accepted
        if used:
            add_to_history(sequence.history[drafter], used, accepted)


@subroutine
def _follow(average: float, ratio: float) -> float:
    """A geometric moving average that one stalled step cannot throw far."""
    return average * math.sqrt(math.sqrt(min(max(ratio / average, 0.25), 4.0)))


@subroutine
def _share_out_catching_up(seen: ObservationArrays, step: StepArrays, draft_ratio: float) -> float:
    total = 0.0
    for index, own in enumerate(step.sequences):
        sequence, has_drafted = seen.sequences[index], own.drafter == MAIN and own.drafted > 0
        profiled = catch_up_seconds(seen.profile[DRAFT], sequence.context, sequence.draft_lag * has_drafted)
        own.catch_up_seconds = draft_ratio * profiled
        total += own.catch_up_seconds
    return total


@subroutine
def _follow_latency(engine: EngineState, seen: ObservationArrays, step: StepArrays) -> None:
    averages, batch, draft_ratio = engine.averages, step.batch[0], 0.0
    if batch.drafting.num_passes and batch.draft_seconds:
        draft_ratio = batch.draft_seconds / work_seconds(seen.profile[DRAFT], batch.drafting)
        averages.draft_ratio = _follow(averages.draft_ratio, draft_ratio)
    else:  # otherwise one slow spell could stop the drafting that would show that it is over
        averages.draft_ratio *= (averages.verify_ratio / averages.draft_ratio) ** 0.01
    verify_ratio = batch.pass_seconds / work_seconds(seen.profile[TARGET], batch.verifying)
    averages.verify_ratio = _follow(averages.verify_ratio, verify_ratio)
    add_pass(engine.residuals, math.log(verify_ratio), is_ragged(seen, step), batch.drafting.num_passes)
    averages.last_verify_seconds, averages.last_draft_seconds = batch.verify_seconds, batch.draft_seconds

    seconds = batch.decode_seconds - _share_out_catching_up(
        seen, step, draft_ratio
    )  # it serves later steps too
    stretch = seconds / (seen.batch[0].profiled_plain_seconds * averages.verify_ratio)
    averages.stretch += STEP_WEIGHT * (min(stretch, 4 * averages.stretch) - averages.stretch)
    averages.tokens_per_sequence += STEP_WEIGHT * (
        batch.tokens / len(step.sequences) - averages.tokens_per_sequence
    )
    averages.speedup = averages.tokens_per_sequence / averages.stretch


@subroutine
def _follow_hit_rate(engine: EngineState, step: StepArrays) -> None:
    """From calibrated confidences where there are any, since the trim verifies only the likely tokens."""
    has_signals, rate, total, count = step.batch[0].has_signals, engine.averages.hit_rate, 0.0, 0
    for own in step.sequences:
        if own.drafter != MAIN:
            continue
        first = 0  # that the drafter had to guess
        while has_signals and first < own.drafted and own.signals[first] == FORCED:
            first += 1
        if first < (own.drafted if has_signals else own.used):
            total += own.survival[first] if has_signals else 1.0 * (own.accepted > 0)
            count += 1
    if count and math.isfinite(total):
        rate += (1 - (1 - HIT_WEIGHT) ** count) * (total / count - rate)
        engine.averages.hit_rate = min(max(rate, HIT_RANGE[0]), HIT_RANGE[1])
    else:
        engine.averages.hit_rate += HIT_RECOVERY * max(0.0, engine.recorded_hit_rate - rate)


@subroutine
def _follow_acceptance(monitor: MonitorArrays, seen: ObservationArrays, step: StepArrays) -> None:
    has_signals, engine, luck = step.batch[0].has_signals, monitor.engine[0], 0.0
    for index, own in enumerate(step.sequences):
        model, promised = monitor.acceptance[seen.sequences[index].band], 0.0
        for position in range(own.used * has_signals):
            promised += own.survival[position]
        own.luck = own.accepted * has_signals - promised
        luck += own.luck
        for position in range(min(own.used, own.delivered) * has_signals):
            add_trial(model, own.drafter, own.signals[position], position < own.accepted)
    add_value(engine.residuals.luck, luck / step.batch[0].verifying.sequences)
    engine.steps_with_signals += has_signals
    if has_signals and engine.steps_with_signals % UPDATE_STEPS == 0:
        for model in monitor.acceptance:
            update_acceptance(model)


@compiled
def settle(
    monitor: MonitorArrays,
    table: Array[SequenceState],
    seen: ObservationArrays,
    step: StepArrays,
    now: float,
    is_timed: bool,
) -> None:
    """After `count_work`. Without `is_timed`, the step's seconds are estimates, which the fit leaves out."""
    batch, size = step.batch[0], len(step.sequences)
    split_seconds(batch, size)
    if is_timed and batch.verifying.num_passes:
        add_step(monitor.fit, batch.verifying, batch.pass_seconds, batch.drafting, batch.draft_seconds)
    if size:
        _follow_sequences(monitor.engine[0], table, seen, step, now)
        _follow_latency(monitor.engine[0], seen, step)
        _follow_hit_rate(monitor.engine[0], step)
        _follow_acceptance(monitor, seen, step)


@compiled
def _fit_whole(fit: CostFit, step: StepArrays, seconds: float) -> None:
    batch = step.batch[0]
    share = batch.pass_seconds / (batch.pass_seconds + batch.draft_seconds)
    add_step(fit, batch.verifying, share * seconds, batch.drafting, (1 - share) * seconds)


@compiled
def note_end(engine: Array[EngineState], table: Array[SequenceState], row: int) -> None:
    add_answer(engine[0].traffic, table[row])


class Monitor:
    def __init__(self, priors: Priors, max_depth: int, traits: EngineTraits | None = None) -> None:
        self.table = SequenceTable()
        self.max_depth, self.traits = max_depth, traits or EngineTraits()
        self.priors = self._offered = priors
        self.forget()

    def forget(self) -> None:
        """All that was measured since the priors."""
        self._engine = zeros(EngineState)
        self._engine["traits"][0], self._engine["max_depth"][0] = astuple(self.traits), self.max_depth
        self._engine["averages"][0] = 1, 1, 0, 0, 1, 1, 1, 0
        self._start_fits()

    def _start_fits(self) -> None:
        hit_rate = self.priors.calibration.hit_rate
        self._engine["recorded_hit_rate"] = self._engine["averages"]["hit_rate"] = hit_rate
        self._start_cost_fit(1.0, self.priors.acceptance.take(np.arange(NUM_BANDS)))

    def _start_cost_fit(self, doubt: float, acceptance: Array[AcceptanceModel]) -> None:
        fit = start_fit(self.priors.costs, doubt, is_timed_whole=self.traits.drafts_ahead)
        self.arrays = MonitorArrays(self._engine, fit, self.priors.costs.packed, acceptance)

    def start_from_fit(self, doubt: float) -> None:
        """Where the priors were a guess: the fitted costs take their place. See `start_fit` for `doubt`."""
        self.priors = self._offered = Priors(self.costs, self.priors.calibration)
        self._start_cost_fit(doubt, self.arrays.acceptance)
        self._engine["averages"]["verify_ratio"] = self._engine["averages"]["draft_ratio"] = 1

    def adopt(self, priors: Priors) -> None:
        """Start from these priors. Whether there is a main drafter stays as it is."""
        if priors is self._offered:
            return
        self._offered, draft = priors, self.priors.costs.draft
        if (priors.costs.draft is None) != (draft is None):
            priors = Priors(Costs(priors.costs.target, draft), priors.calibration)
        self.priors = priors
        self._start_fits()

    @property
    def costs(self) -> Costs:
        return Costs.unpack(self.arrays.fit.costs)

    def blank_observation(self, running: int, waiting: int) -> ObservationArrays:
        _, fit, profile, acceptance = self.arrays
        sequences, prompts = zeros(SequenceState, running), zeros(WaitingPrompt, waiting)
        return ObservationArrays(zeros(Batch), sequences, prompts, fit.costs, profile, acceptance)

    def observe(self, running: Ints, waiting: Ints, now: float, has_room: bool = True) -> Observation:
        """Of these rows of the table. The engine then adds the draft estimates and `kv_use`."""
        arrays = self.blank_observation(len(running), len(waiting))
        observe(arrays, self._engine, self.table.states, running, waiting, now, has_room)
        return Observation(arrays, running, self.priors, self.traits, self.max_depth)

    def settle(self, record: StepRecord, now: float, *, is_timed: bool = True) -> None:
        settle(self.arrays, self.table.states, record.observation.arrays, record.arrays, now, is_timed)

    def fit_late(self, record: StepRecord, seconds: float) -> None:
        """The time of a step that was settled without one."""
        _fit_whole(self.arrays.fit, record.arrays, seconds)

    def finish(
        self, row: int, now: float, token_ids: Sequence[int] = (), was_forced: Sequence[bool] = ()
    ) -> Finished:
        """Call after `settle`."""
        note_end(self._engine, self.table.states, row)
        state = self.table.states[row]
        return Finished(
            int(state.id),
            int(state.generated),
            float(state.arrival),
            float(state.temperature),
            *latencies(self.table.states, row, now),
            float(state.slo_ttft),
            float(state.slo_tpot),
            token_ids,
            int(state.generated + state.tokens_left),
            was_forced,
        )
