"""The twin: an engine that replays recordings under a cost profile, on a simulated clock."""

import itertools
import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from specrl.engine.control.calibration import Calibration
from specrl.engine.control.monitor import StepRecord, finish, settle, update_acceptance
from specrl.engine.control.observation import Observation, Pace, Priors, SequenceState
from specrl.engine.control.plan import DEPTH_LIMIT, Plan, feasible, trim
from specrl.engine.control.rules import Setting
from specrl.engine.costs import Bools, Floats, Ints
from specrl.engine.errors import InputError
from specrl.engine.interface import PREFILL_CHUNK, Engine, Traits
from specrl.engine.recordings import Recording, RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.replay import Replay, replay_of


@dataclass(frozen=True)
class Weather:
    """How the machine really runs, against its profile. Controllers see only the effects."""

    target: float = 1.0
    draft: float = 1.0
    jitter: float = 0.0  # standard deviation of a step's log time


@dataclass(frozen=True)
class Machine:
    """Everything about an engine that its twin must know."""

    priors: Priors
    max_batch_size: int = 32
    max_depth: int = 8
    traits: Traits = Traits()  # noqa: RUF009 (frozen)

    @classmethod
    def of(cls, recorded: RecordingSet, max_batch_size: int, max_depth: int) -> "Machine":
        priors = Priors(recorded.costs, Calibration.fit(recorded.recordings))
        usual = (
            Traits(sees_logits=False, drafts_ahead=True)
            if recorded.about.get("engine") == "vllm"
            else Traits()
        )
        return cls(priors, max_batch_size, max_depth, replace(usual, **recorded.about.get("traits", {})))


def replay_request(recording: Recording) -> Request:
    """The request that a recording came from, as far as the twin can tell."""
    return Request(
        range(recording.prompt_tokens),
        SamplingParams(max(len(recording), SamplingParams.max_tokens), recording.temperature),
        slo_ttft=recording.slo_ttft or math.inf,
        slo_tpot=recording.slo_tpot or math.inf,
        recording=recording,
    )


@dataclass(slots=True, eq=False)
class _Sequence:
    state: SequenceState
    recording: Recording
    length: int  # of the output; unknown to controllers when the text ends before max_tokens
    unread: int
    replay: Replay


class TwinObservation(Observation):
    drafts: Floats  # [N, 3, depth + 1], as in Replay; hidden from everything but the oracle
    remaining: Ints  # tokens until each text really ends


class Outcome(NamedTuple):
    """What a plan would do, by the profile. Arrays keep the plan's leading axes."""

    use_lookup: Bools
    drafted: Ints
    used: Ints
    accepted: Ints
    delivered: Ints
    drafting_seconds: Floats
    catch_up_seconds: Floats  # per sequence
    verify_seconds: Floats


class Twin(Engine):
    """It admits, prefills and trims as the built-in engine does. Its cache never fills."""

    simulated = True

    def __init__(self, machine: Machine, weather: Weather | None = None, seed: int = 0) -> None:
        super().__init__(machine.priors, machine.max_batch_size, machine.max_depth)
        self.traits = machine.traits
        self.costs = machine.priors.costs  # the truth, whatever priors a controller brings
        self.cache_tokens = 1024.0 * machine.max_batch_size  # only for the observation
        self.weather = weather or Weather()
        self.rng = np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        self.pace = Pace()
        self._clock = 0.0
        self._ids = itertools.count()
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._ready: list[_Sequence] = []
        self._unseen: deque[StepRecord] = deque()

    def describe(self) -> dict[str, Any]:
        return {"engine": "twin", "target": None, "draft": None, "hardware": None}

    def now(self) -> float:
        return self._clock

    def wait_until(self, moment: float) -> None:
        self._clock = max(self._clock, moment)

    @property
    def num_requests(self) -> int:
        return len(self._waiting) + len(self._running)

    def submit(self, request: Request) -> int:
        recording, params = request.recording, request.params
        if recording is None:
            raise InputError("The twin can only replay requests that carry a recording.")
        request_id, unread = next(self._ids), len(request.prompt_ids) - 1
        state = SequenceState(
            request_id,
            context=unread + 1,
            tokens_left=params.max_tokens,
            arrival=self._clock if request.arrival is None else request.arrival,
            temperature=recording.temperature,
            slo_ttft=request.slo_ttft,
            slo_tpot=request.slo_tpot,
        )
        if self.costs.draft:
            state.draft_lag, state.draft_room = unread, DEPTH_LIMIT
        length = params.max_tokens if params.ignore_eos else min(params.max_tokens, len(recording))
        replay = replay_of(recording, self.priors.calibration.at(recording.temperature), self.max_depth)
        state.lookup_match = replay.lookup_match[0]
        self._waiting.append(_Sequence(state, recording, length, unread, replay))
        return request_id

    def abort(self, request_id: int) -> None:
        self._waiting = deque(s for s in self._waiting if s.state.id != request_id)
        self._running = [s for s in self._running if s.state.id != request_id]

    def _prefill(self, budget: float) -> None:
        while self._waiting and len(self._running) < self.max_batch_size:
            self._running.append(self._waiting.popleft())
        seconds = 0.0
        for sequence in self._running:
            if sequence.unread and budget:
                count = int(min(sequence.unread, budget))
                sequence.unread -= count
                budget -= count
                seconds += self.costs.target.prefill(count, sequence.state.context - sequence.unread)
        if seconds:
            seconds = max(seconds, self.costs.target.seconds[0]) * self.weather.target
            self._clock += seconds
            self.prefill_seconds += seconds

    def observe(self, *, fill: bool = False) -> TwinObservation:
        self._prefill(math.inf if fill else PREFILL_CHUNK)
        ready = self._ready = [sequence for sequence in self._running if not sequence.unread]
        states = [sequence.state for sequence in ready]
        kv_use = min(1.0, sum(state.context for state in states) / self.cache_tokens)
        queued = self.num_requests - len(ready)
        seen = TwinObservation(states, self.priors, self.pace, self.max_depth, self._clock, queued, kv_use)
        seen.drafts = np.array([s.replay.drafts[s.state.generated % len(s.recording)] for s in ready])
        seen.remaining = np.array([s.length - s.state.generated for s in ready])
        self.observation = seen
        return seen

    def places(self) -> list[tuple[Replay, int]]:
        """Where each observed sequence stands in its recording."""
        return [(s.replay, s.state.generated % len(s.recording)) for s in self._ready]

    def what_if(self, plan: Plan) -> Outcome:
        """Resolve a plan, or a stack of them, for the last observation. Nothing changes."""
        seen, depth = self.observation, self.max_depth
        depths, use_lookup = feasible(plan, seen)
        chosen = np.where(use_lookup[..., None], seen.drafts[:, 1], seen.drafts[:, 0])
        survival, runs = chosen[..., :depth], chosen[..., depth].astype(np.int64)
        if self.traits.drafts_ahead:
            ahead = self.depth_drafted_ahead(len(seen))
            used = np.minimum(depths, ahead)
            drafted = np.where(use_lookup, used, ahead)
        else:
            # The model learns that a token is doubtful only by drafting it; lookup knows beforehand.
            drafted = np.minimum(depths, (survival >= plan.floors[..., None]).sum(-1) + ~use_lookup)
            if plan.min_confidence:
                sure = (seen.drafts[:, 2, :depth] >= plan.min_confidence).cumprod(-1).sum(-1)
                drafted = np.where(use_lookup, drafted, np.minimum(drafted, sure + 1))
            used = drafted if plan.worths is None else trim(survival, drafted, plan.worths, seen)
        delivered = np.minimum(np.minimum(used, runs) + 1, seen.remaining)
        by_model = drafted * ~use_lookup
        return Outcome(
            use_lookup,
            drafted,
            used,
            np.minimum(np.minimum(used, runs), delivered),
            delivered,
            self.costs.drafting_seconds(seen.context, by_model) * self.weather.draft,
            self.costs.catch_up_seconds(seen.context, seen.draft_lag) * (by_model > 0) * self.weather.draft,
            self.costs.verify_seconds(seen.context, used) * self.weather.target,
        )

    def step(self, plan: Plan, decide_seconds: float = 0.0) -> StepRecord:
        return self.commit(plan.depths, self.what_if(plan))

    def commit(self, asked: Ints, outcome: Outcome) -> StepRecord:
        """Make one outcome of `what_if` happen."""
        jitter = math.exp(self.weather.jitter * self.rng.standard_normal()) if self.weather.jitter else 1.0
        draft_seconds = float(outcome.drafting_seconds + outcome.catch_up_seconds.sum()) * jitter
        record = StepRecord(
            self.observation, asked, *outcome[:5], draft_seconds, float(outcome.verify_seconds) * jitter
        )
        self._clock += record.seconds
        settle(record, self._clock, acceptance=False)
        self._unseen.append(record)
        if len(self._unseen) > self.traits.feedback_delay:
            update_acceptance(self._unseen.popleft())

        columns = (record.model_drafted.tolist(), record.delivered.tolist(), self.observation.drafts[:, 2])
        for sequence, drafted, delivered, confidence in zip(self._ready, *columns, strict=True):
            state, replay = sequence.state, sequence.replay
            position = state.generated % len(sequence.recording)
            state.lookup_match = replay.lookup_match[position]
            state.target_confidence = replay.target_confidence[position - 1]
            if drafted:
                state.draft_lag = max(0, delivered - drafted)
                state.draft_confidence = confidence[min(delivered, drafted) - 1]
            elif state.draft_room:
                state.draft_lag += delivered
            if state.generated == sequence.length:
                record.finished.append(finish(state, self._clock))
                self._running.remove(sequence)
        return record


@dataclass(frozen=True)
class OracleSetting(Setting):
    """Drafts exactly what will be accepted, from the better source. A guide, not a strict bound."""

    def plan(self, observation: Observation) -> Plan:
        if not isinstance(observation, TwinObservation):
            raise InputError("The oracle exists only in the twin. Use it with `specrl eval --simulate`.")
        model, lookup = np.minimum(
            observation.drafts[:, :2, -1].astype(np.int64), [self.depth, self.lookup_depth]
        ).T
        use_lookup = (lookup >= model) | (observation.priors.costs.draft is None)
        return replace(Plan.of_depths(np.where(use_lookup, lookup, model)), use_lookup=use_lookup)
