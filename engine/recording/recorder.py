"""Saves what the simulator needs from real traffic. No text and no token ids reach the disk."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import UNTRIMMED, Controller, Plan
from specrl.engine.core.record import Finished, StepRecord
from specrl.engine.core.sequences import MAIN
from specrl.engine.costs.model import Costs
from specrl.engine.policy.rules import planner_of
from specrl.engine.recording.recordings import AFTER_MISS, Recording, RecordingSet

EXPLORE_SHARE = 0.03


class Explorer:
    """Drafts deep and untrimmed for one sequence on a few steps, so that no load goes unrecorded."""

    def __init__(self, controller: Controller, share: float = EXPLORE_SHARE, seed: int | None = None) -> None:
        self.controller = controller
        self._share = share
        self._rng = np.random.default_rng(seed)
        self._is_drafted = False  # by an engine that drafts ahead, in the step before

    @property
    def priors(self) -> Priors | None:
        return self.controller.priors

    @property
    def planner(self) -> Controller:
        return planner_of(self.controller)

    def decide(self, observation: Observation) -> Plan:
        plan = self.controller.decide(observation)
        if self._is_drafted:
            self._is_drafted = False
        elif self._rng.random() >= self._share:
            return plan
        elif observation.traits.drafts_ahead and observation.has_main_drafter:
            self._is_drafted = True
            return replace(plan, max_rounds=observation.max_depth, is_exploring=True)
        chosen = np.arange(len(observation)) == self._rng.integers(len(observation))
        return replace(
            plan,
            depths=np.where(chosen, observation.max_depth, plan.depths),
            drafters=np.where(chosen, MAIN, plan.drafters),
            max_rounds=plan.max_rounds if observation.traits.drafts_ahead else None,
            is_exploring=True,
            min_confidence=0.0,
            thresholds=np.where(chosen, 0.0, plan.thresholds),
            weights=None if plan.weights is None else np.where(chosen, UNTRIMMED, plan.weights),
        )


@dataclass
class _Trace:
    """By output position."""

    hits: dict[int, tuple[int, float]] = field(default_factory=dict)  # with the draft's confidence
    after_miss: dict[int, list[float]] = field(default_factory=dict)
    target_confidence: dict[int, float] = field(default_factory=dict)


class Recorder:
    """Pass it every step's record. Positions that the main drafter never tried stay unknown."""

    def __init__(self, about: dict[str, Any]) -> None:
        self.about = about
        self.finished: dict[int, Recording] = {}  # by request id, until saved
        self._traces: dict[int, _Trace] = {}
        self._costs: Costs | None = None
        self._steps = 0
        self._log_ratios = np.zeros(2)  # target and draft: measured over profiled, summed over steps

    def notice(self, record: StepRecord) -> None:
        observation = record.observation
        if not len(observation):
            return
        self._costs = observation.priors.costs
        self._steps += 1
        averages, signals = observation.averages, record.signals
        self._log_ratios += np.log([averages.verify_ratio, averages.draft_ratio])
        firsts, tried = record.first_positions.tolist(), record.tried * (record.drafters == MAIN)
        lasts, confidences = (
            (record.first_positions + record.delivered - 1).tolist(),
            record.target_confidence.tolist(),
        )
        columns = (observation.ids.tolist(), firsts, tried.tolist(), record.accepted.tolist())
        for index, (request_id, first, count, accepted) in enumerate(zip(*columns, strict=True)):
            trace = self._traces.setdefault(request_id, _Trace())
            if observation.traits.sees_logits:
                trace.target_confidence[lasts[index]] = confidences[index]
            if not count:
                continue
            confidence = signals[index].clip(max=1).tolist()  # zeros where the engine has none
            trace.hits |= {first + i: (int(i < accepted), confidence[i]) for i in range(count)}
            if accepted < count:
                trace.after_miss[first + accepted] = confidence[count : count + AFTER_MISS]
        for done in record.finished:
            self._finish(done, observation.now + record.seconds)

    def forget(self, request_id: int) -> None:
        """For a request that was aborted."""
        self._traces.pop(request_id, None)

    def _finish(self, done: Finished, now: float) -> None:
        trace = self._traces.pop(done.id, _Trace())
        start = len(done.token_ids) - done.generated
        recording = Recording.of_text(done.token_ids[:start], done.token_ids[start:], done.temperature)
        for position, (hit, confidence) in trace.hits.items():
            recording.hits[position], recording.confidence[position] = hit, confidence
        for position, confidences in trace.after_miss.items():
            recording.after_miss[position, : len(confidences)] = confidences
        for position, confidence in trace.target_confidence.items():
            recording.target_confidence[position] = confidence
        recording.mark_forced(done.was_forced)
        recording.max_tokens = done.max_tokens
        recording.arrival = time.time() - (now - done.arrival)  # wall time, so that restarts line up
        recording.slo_ttft, recording.slo_tpot = (
            x if x < math.inf else None for x in (done.slo_ttft, done.slo_tpot)
        )
        self.finished[done.id] = recording

    def take(self) -> RecordingSet | None:
        """Hand over the finished requests, with the profile scaled to the latencies seen meanwhile."""
        if not self.finished or self._costs is None:
            return None
        costs = self._costs.scaled(*np.exp(self._log_ratios / self._steps).tolist())
        taken = RecordingSet(list(self.finished.values()), costs, self.about)
        self.finished, self._steps, self._log_ratios = {}, 0, np.zeros(2)
        return taken
