"""Saves what the twin needs from real traffic. No text and no token ids reach the disk."""

import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from specrl.engine.control.monitor import Finished, StepRecord
from specrl.engine.control.observation import Observation, Priors
from specrl.engine.control.plan import Controller, Plan
from specrl.engine.costs import Costs
from specrl.engine.recordings import AFTER_MISS, Recording, RecordingSet

EXPLORE_SHARE = 0.03


class Explorer:
    """Drafts deep and untrimmed for one sequence on a few steps, so that no load goes unrecorded."""

    def __init__(self, controller: Controller, share: float = EXPLORE_SHARE, seed: int | None = None) -> None:
        self.controller = controller
        self._share = share
        self._rng = np.random.default_rng(seed)

    @property
    def priors(self) -> Priors | None:
        return self.controller.priors

    def decide(self, observation: Observation) -> Plan:
        plan = self.controller.decide(observation)
        if self._rng.random() >= self._share:
            return plan
        chosen = np.arange(len(observation)) == self._rng.integers(len(observation))
        return replace(
            plan,
            depths=np.where(chosen, observation.max_depth, plan.depths),
            use_lookup=plan.use_lookup & ~chosen,
            min_confidence=0.0,
            floors=np.where(chosen, 0.0, plan.floors),
            worths=None if plan.worths is None else np.where(chosen, 1e3, plan.worths),
        )


@dataclass
class _Trace:
    """By output position."""

    hits: dict[int, tuple[int, float]] = field(default_factory=dict)  # with the draft's confidence
    after_miss: dict[int, list[float]] = field(default_factory=dict)
    target_confidence: dict[int, float] = field(default_factory=dict)


class Recorder:
    """Pass it every step's record. Positions that the draft model never tried stay unknown."""

    def __init__(self, about: dict[str, Any]) -> None:
        self.about = about
        self.finished: dict[int | str, Recording] = {}  # by request id, until saved
        self._traces: dict[int | str, _Trace] = {}
        self._costs: Costs | None = None
        self._steps = 0
        self._log_ratios = np.zeros(2)  # target and draft: measured over profiled, summed over steps

    def notice(self, record: StepRecord) -> None:
        observation = record.observation
        self._costs = observation.priors.costs
        self._steps += 1
        self._log_ratios += np.log([observation.pace.verify_ratio, observation.pace.draft_ratio])
        for index, state in enumerate(observation.sequences):
            trace = self._traces.setdefault(state.id, _Trace())
            trace.target_confidence[state.generated - 1] = state.target_confidence
            if record.use_lookup[index] or not record.used[index]:
                continue
            delivered, accepted = int(record.delivered[index]), int(record.accepted[index])
            first, tried = state.generated - delivered, min(int(record.used[index]), delivered)
            seen = record.draft_confidence
            confidence = [0.0] * tried if seen is None else seen[index].tolist()
            trace.hits |= {first + i: (int(i < accepted), confidence[i]) for i in range(tried)}
            if accepted < tried:
                trace.after_miss[first + accepted] = confidence[tried : tried + AFTER_MISS]
        for done in record.finished:
            self._finish(done, observation.now + record.seconds)

    def forget(self, request_id: int | str) -> None:
        """For a request that was aborted."""
        self._traces.pop(request_id, None)

    def _finish(self, done: Finished, now: float) -> None:
        state, trace = done.state, self._traces.pop(done.state.id, _Trace())
        start = len(done.token_ids) - state.generated
        recording = Recording.of_text(done.token_ids[:start], done.token_ids[start:], state.temperature)
        for position, (hit, confidence) in trace.hits.items():
            recording.hits[position], recording.confidence[position] = hit, confidence
        for position, confidences in trace.after_miss.items():
            recording.after_miss[position, : len(confidences)] = confidences
        for position, confidence in trace.target_confidence.items():
            recording.target_confidence[position] = confidence
        recording.arrival = time.time() - (now - state.arrival)  # wall time, so that restarts line up
        recording.slo_ttft, recording.slo_tpot = (
            x if x < math.inf else None for x in (state.slo_ttft, state.slo_tpot)
        )
        self.finished[state.id] = recording

    def take(self) -> RecordingSet | None:
        """Hand over the finished requests, with the profile scaled to the latencies seen meanwhile."""
        if not self.finished or self._costs is None:
            return None
        target, draft = np.exp(self._log_ratios / self._steps).tolist()
        costs = Costs(
            self._costs.target.scaled(target), self._costs.draft and self._costs.draft.scaled(draft)
        )
        taken = RecordingSet(list(self.finished.values()), costs, self.about)
        self.finished, self._steps, self._log_ratios = {}, 0, np.zeros(2)
        return taken

    def save(self, folder: Path) -> None:
        if taken := self.take():
            taken.add_to(folder)
