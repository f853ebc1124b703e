"""Turns each step's record into what the next observation shows: histories, averages, costs and chances."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from specrl.engine.core.acceptance import ChanceFit
from specrl.engine.core.observation import (
    NOBODY_WAITING,
    DraftEstimate,
    EngineTraits,
    MovingAverages,
    Observation,
    Priors,
    Waiting,
)
from specrl.engine.core.record import Finished, StepRecord
from specrl.engine.core.sequences import MAIN, SequenceTable
from specrl.engine.costs.fit import CostFit
from specrl.engine.costs.model import Costs, Ints, Work, draft_work, verify_work

PACE_WEIGHT = 0.05  # of the latest step, in the averages behind the rate
HIT_WEIGHT = 0.01  # of each draft, in the hit rate
HIT_RECOVERY = 0.002  # towards the recorded rate, in a step with no draft: a bad spell must not end drafting
HIT_RANGE = (0.02, 0.98)


class Monitor:
    def __init__(self, priors: Priors, max_depth: int, traits: EngineTraits | None = None) -> None:
        self.ledger = SequenceTable()
        self.max_depth = max_depth
        self._traits = traits or EngineTraits()
        self.priors = self._offered = priors
        self.forget()

    def forget(self) -> None:
        """All that was measured since the priors."""
        self.averages = MovingAverages()
        self._unseen: deque[StepRecord] = deque()
        self._start_fits()

    def _start_fits(self) -> None:
        self.averages = self.averages._replace(hit_rate=self.priors.calibration.hit_rate)
        self._cost_fit, self._chance_fit = self._new_cost_fit(), ChanceFit(self.priors.chances)

    def _new_cost_fit(self, doubt: float = 1.0) -> CostFit:
        return CostFit(self.priors.costs, doubt, is_timed_whole=self._traits.drafts_ahead)

    def start_from_fit(self, doubt: float) -> None:
        """Where the priors were a guess: the fitted costs take their place. See CostFit for `doubt`."""
        self.priors = self._offered = Priors(self.costs, self.priors.calibration)
        self._cost_fit = self._new_cost_fit(doubt)
        self.averages = self.averages._replace(verify_ratio=1.0, draft_ratio=1.0)

    def adopt(self, priors: Priors) -> None:
        """Start from these, keeping our own word on whether there is a main drafter."""
        if priors is self._offered:
            return
        self._offered, draft = priors, self.priors.costs.draft
        if (priors.costs.draft is None) != (draft is None):
            priors = Priors(Costs(priors.costs.target, draft), priors.calibration)
        self.priors = priors
        self._start_fits()

    @property
    def costs(self) -> Costs:
        return self._cost_fit.costs

    def observe(
        self,
        rows: Ints,
        outlook: DraftEstimate,
        now: float,
        waiting: Waiting = NOBODY_WAITING,
        queue_length: int = 0,
        kv_use: float = 0.0,
        has_room: bool = True,
    ) -> Observation:
        return Observation(
            rows,
            self.ledger.states.take(rows),
            outlook,
            waiting,
            self.priors,
            self.costs,
            self._chance_fit.chances,
            self.averages,
            self.max_depth,
            now,
            queue_length,
            kv_use,
            has_room,
            self._traits,
        )

    def settle(self, record: StepRecord, now: float, *, is_timed: bool = True) -> None:
        """All that the next observation needs. Without `is_timed`, the record's seconds are estimates."""
        seen, drafted = record.observation, record.main_drafted
        verifying = verify_work(seen.context, record.used, record.prefill), record.pass_seconds
        drafting = None
        if record.draft_seconds and np.count_nonzero(drafted):
            drafting = (
                draft_work(seen.context, seen.costs.draft_passes(drafted), seen.draft_lag),
                record.draft_seconds,
            )
        if is_timed and (len(seen) or record.prefill.tokens):
            self._cost_fit.notice(verifying, drafting)
        if not len(seen):
            return
        self._follow_sequences(record, now)
        self._follow_pace(record, verifying[0], drafting and drafting[0])
        if record.signals is not None:
            bands = seen.sequences["band"]
            self._chance_fit.notice(bands, record.drafters, record.signals, record.tried, record.accepted)

    def fit_costs(self) -> None:
        """To the steps settled so far. The next step does not depend on it, so it can wait for a pass."""
        self._cost_fit.refit()

    def _follow_sequences(self, record: StepRecord, now: float) -> None:
        ledger, rows = self.ledger, record.observation.rows
        # Not the observation's: under asynchronous scheduling an earlier step has landed since.
        record.first_positions = ledger["generated"][rows]
        ledger.deliver(rows, record.delivered, now)
        if record.target_confidence is not None:
            ledger["target_confidence"][rows] = record.target_confidence
        if record.signals is not None and len(drafting := record.main_drafted.nonzero()[0]):
            last_tried = np.minimum(record.delivered, record.drafted)[drafting] - 1
            ledger["draft_confidence"][rows[drafting]] = record.signals[drafting, last_tried]
        self._unseen.append(record)
        if len(self._unseen) > self._traits.feedback_delay:
            record = self._unseen.popleft()
            seen = record.observation
            if len(tried := (record.used * (ledger["id"][seen.rows] == seen.ids)).nonzero()[0]):
                ledger.add_drafts(
                    seen.rows[tried], record.drafters[tried], record.used[tried], record.accepted[tried]
                )

    def _follow_pace(self, record: StepRecord, verifying: Work, drafting: Work | None) -> None:
        seen, averages, profile = record.observation, self.averages, record.observation.priors.costs
        seconds = record.decode_seconds
        if drafting and profile.draft:
            ratio = record.draft_seconds / float(profile.draft.seconds_for(drafting))
            draft_ratio = _follow(averages.draft_ratio, ratio)
            seconds -= ratio * (
                profile.draft.per_prefill_token * float(drafting.prefill_tokens)
                + profile.draft.per_pair * float(drafting.pairs)
            )  # catching up serves later steps too
        else:
            # Otherwise one slow spell could stop the drafting that would show that it is over.
            draft_ratio = averages.draft_ratio * (averages.verify_ratio / averages.draft_ratio) ** 0.01
        verify_ratio = _follow(
            averages.verify_ratio, record.pass_seconds / float(profile.target.seconds_for(verifying))
        )
        stretch = min(seconds / (seen.profiled_plain_seconds * verify_ratio), 4 * averages.stretch)
        tokens = float(record.delivered.sum()) / len(seen)
        self.averages = MovingAverages(
            verify_ratio,
            draft_ratio,
            record.verify_seconds,
            record.draft_seconds,
            averages.tokens_per_sequence + PACE_WEIGHT * (tokens - averages.tokens_per_sequence),
            averages.stretch + PACE_WEIGHT * (stretch - averages.stretch),
            self._hit_rate_after(record),
        )

    def _hit_rate_after(self, record: StepRecord) -> float:
        """From calibrated confidences where there are any: the trim verifies only the likely tokens."""
        rate, seen = self.averages.hit_rate, record.observation
        if record.signals is None:
            firsts = 1.0 * (record.accepted > 0)[(record.drafters == MAIN) & (record.used > 0)]
        else:
            index = record.main_drafted.nonzero()[0]
            firsts = seen.chances.survival(seen.sequences["band"][index], MAIN, record.signals[index, :1])
        if not len(firsts) or not math.isfinite(mean := float(firsts.sum()) / len(firsts)):
            return rate + HIT_RECOVERY * max(0.0, self.priors.calibration.hit_rate - rate)
        rate += (1 - (1 - HIT_WEIGHT) ** len(firsts)) * (mean - rate)
        return min(max(rate, HIT_RANGE[0]), HIT_RANGE[1])

    def finish(self, row: int, now: float, token_ids: Sequence[int] = ()) -> Finished:
        """Call after `settle`."""
        state = self.ledger.states[row]
        generated, first_token_at = int(state["generated"]), float(state["first_token_at"])
        return Finished(
            int(state["id"]),
            generated,
            float(state["arrival"]),
            float(state["temperature"]),
            first_token_at - float(state["arrival"]),
            (now - first_token_at) / max(generated - 1, 1),
            float(state["slo_ttft"]),
            float(state["slo_tpot"]),
            token_ids,
            generated + int(state["tokens_left"]),
        )


def _follow(average: float, ratio: float) -> float:
    """A geometric moving average that one stalled step cannot throw far."""
    return float(average * min(max(ratio / average, 0.25), 4.0) ** 0.25)
