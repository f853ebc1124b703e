"""The twin: an engine that replays recordings under a cost profile, on a simulated clock."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from specrl.engine.control.calibration import Calibration
from specrl.engine.control.ledger import LOOKUP, MAIN, NUM_DRAFTERS, with_row
from specrl.engine.control.observation import Observation, Outlook, Priors
from specrl.engine.control.plan import DEPTH_LIMIT, Plan, feasible, trim
from specrl.engine.control.record import StepRecord
from specrl.engine.control.rules import Setting
from specrl.engine.costs import NO_PREFILL, Floats, Ints, Prefill
from specrl.engine.errors import InputError
from specrl.engine.interface import Chore, Traits
from specrl.engine.recordings import Recording, RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.engine.scheduler import Chunks
from specrl.engine.stepping import SteppingEngine
from specrl.envs.replay import Replay, Shelf


@dataclass(frozen=True)
class Weather:
    """How the machine really runs, against its profile. Controllers see only the effects."""

    target: float = 1.0
    draft: float = 1.0
    jitter: float = 0.0  # standard deviation of a step's log time
    cache_tokens: float = 1024.0  # for each place in the batch; it only scales the observed cache use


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


# What the twin knows of a request, and controllers do not.
_HIDDEN = np.dtype(
    [
        ("start", np.int64),  # of its recording, on the shelf
        ("period", np.int64),  # that recording's length
        ("length", np.int64),  # of the output, which may end before max_tokens
        ("drafter_read", np.int64),  # tokens in the main drafter's cache
    ]
)


@dataclass(frozen=True, eq=False, kw_only=True)
class TwinObservation(Observation):
    """With the future, which only the oracle and the rewards may read."""

    places: Ints  # on the shelf
    drafts: Replay  # from each sequence's position
    remaining: Ints  # tokens until each text really ends

    @cached_property
    def survival(self) -> Floats:
        """[N, drafters, depth]."""
        return self.chances.survival(
            self.sequences["band"][:, None], np.arange(NUM_DRAFTERS), self.drafts.signals
        )


class Outcome(NamedTuple):
    """What a plan would do, with no jitter. Arrays keep the plan's leading axes."""

    drafters: Ints
    drafted: Ints
    used: Ints
    accepted: Ints
    delivered: Ints
    drafting_seconds: Floats
    catch_up_seconds: Floats  # per sequence
    pass_seconds: Floats


class _EndlessCache:
    capacity = vacancy = math.inf

    def footprint(self, context: Ints) -> Ints:
        return context

    def admit(self, row: int) -> int:
        return 0

    def release(self, row: int) -> None:
        pass


class Twin(SteppingEngine):
    """It schedules, trims and keeps its books with the built-in engine's code. Its cache never fills."""

    simulated = True

    def __init__(self, machine: Machine, weather: Weather | None = None, seed: int = 0) -> None:
        super().__init__(
            machine.priors, machine.max_batch_size, machine.max_depth, machine.traits, _EndlessCache()
        )
        self._truth = machine.priors  # whatever priors a controller brings
        self._weather = weather or Weather()
        self._rng = np.random.default_rng(seed)
        self.shelf, self._hidden = Shelf(machine.max_depth), np.zeros(0, _HIDDEN)
        self._clock = 0.0

    def reseed(self, rng: np.random.Generator) -> None:
        """Draw the jitter from this."""
        self._rng = rng

    def change_weather(self, weather: Weather) -> None:
        self._weather = weather

    def change_machine(self, priors: Priors) -> None:
        """Become one with these costs, and know it."""
        self._truth = priors
        self.adopt(priors)

    def reset(self, max_batch_size: int | None = None) -> None:
        super().reset(max_batch_size)
        self._clock, self._ids = 0.0, itertools.count()

    def describe(self) -> dict[str, Any]:
        return {"engine": "twin", "target": None, "draft": None, "hardware": None}

    def now(self) -> float:
        return self._clock

    def wait_until(self, moment: float) -> None:
        self._clock = max(self._clock, moment)

    def submit(self, request: Request) -> int:
        recording, params = request.recording, request.params
        if recording is None:
            raise InputError("The twin can only replay requests that carry a recording.")
        request_id, row = self._enqueue(request, params.max_tokens, recording.temperature)
        start = self.shelf.start_of(recording, self._truth.calibration.at(recording.temperature))
        length = params.max_tokens if params.ignore_eos else min(params.max_tokens, len(recording))
        self._hidden = with_row(self._hidden, row)
        self._hidden[row] = start, len(recording), length, 0
        return request_id

    def observe(self) -> TwinObservation:
        return self._observe(self.scheduler.running)

    def _observe(self, rows: Ints) -> TwinObservation:
        hidden, generated, context = (
            self._hidden.take(rows),
            self._ledger["generated"][rows],
            self._ledger["context"][rows],
        )
        places = hidden["start"] + generated % hidden["period"]
        drafts, (room, lag, _) = self.shelf.replays.at(places), Outlook.blank(len(rows))
        room[LOOKUP] = DEPTH_LIMIT * (drafts.matches[:, LOOKUP] > 0)
        if self._truth.costs.draft:
            room[MAIN], lag[MAIN] = DEPTH_LIMIT, context - 1 - hidden["drafter_read"]
        kv_use = min(1.0, float(context.sum()) / (self._weather.cache_tokens * self.max_batch_size))
        seen = self._snapshot(rows, Outlook(room, lag, drafts.matches.T), kv_use)
        return TwinObservation(
            **vars(seen), places=places, drafts=drafts, remaining=hidden["length"] - generated
        )

    def what_if(self, seen: TwinObservation, plan: Plan, prefill: Prefill = NO_PREFILL) -> Outcome:
        """Resolve a plan, or a stack of them. Nothing changes."""
        depths, drafters = feasible(plan, seen)
        is_main, chosen = drafters == MAIN, (np.arange(len(seen)), drafters)
        drafted = used = depths
        if self.traits.drafts_ahead:
            ahead = self.max_depth if plan.max_rounds is None else plan.max_rounds
            used = np.minimum(depths, ahead)
            drafted = np.where(is_main, ahead, used)
        elif np.count_nonzero(depths):
            if np.count_nonzero(plan.floors):
                # The main drafter finds a token doubtful only by drafting it; lookup knows beforehand.
                likely = (seen.survival[chosen] >= plan.floors[..., None]).sum(-1)
                drafted = np.minimum(drafted, likely + is_main)
            if plan.min_confidence:
                sure = (seen.drafts.signals[:, MAIN] >= plan.min_confidence).cumprod(-1).sum(-1)
                drafted = np.where(is_main, np.minimum(drafted, sure + 1), drafted)
            used = drafted
            if plan.worths is not None and np.count_nonzero(drafted):
                used = trim(seen.survival[chosen], drafted, plan.worths, seen, prefill.tokens)
        hits = np.minimum(used, seen.drafts.runs[chosen])
        delivered = np.minimum(hits + 1, seen.remaining)
        costs, weather, by_main = self._truth.costs, self._weather, drafted * is_main
        drafting, catch_up = np.zeros(depths.shape[:-1]), np.zeros(depths.shape)
        if np.count_nonzero(by_main):
            drafting = costs.drafting_seconds(seen.context, by_main) * weather.draft
            catch_up = costs.catch_up_seconds(seen.context, seen.draft_lag) * (by_main > 0) * weather.draft
        return Outcome(
            drafters,
            drafted,
            used,
            np.minimum(hits, delivered),
            delivered,
            drafting,
            catch_up,
            costs.verify_seconds(seen.context, used, prefill) * weather.target,
        )

    def step_first_of(self, seen: TwinObservation, plans: Plan) -> tuple[StepRecord, Outcome]:
        """Resolve a stack of plans against the same hits and prompts, and make the first happen."""
        started, chunks = self._clock, self._schedule_step(seen, plans)
        outcomes = self.what_if(seen, plans, chunks.prefill)
        first = Outcome(*(part[0] for part in outcomes))
        return self._commit(*self._play(seen, plans.depths[0], first, chunks), chunks, started), outcomes

    def _run(
        self, observation: Observation, plan: Plan, chunks: Chunks, meanwhile: Chore
    ) -> tuple[StepRecord, list[int]]:
        assert isinstance(observation, TwinObservation)
        meanwhile()
        return self._play(observation, plan.depths, self.what_if(observation, plan, chunks.prefill), chunks)

    def _play(
        self, seen: TwinObservation, asked: Ints, outcome: Outcome, chunks: Chunks
    ) -> tuple[StepRecord, list[int]]:
        self._monitor.fit_costs()  # a step late, as in the built-in engine
        jitter = math.exp(self._weather.jitter * self._rng.standard_normal()) if self._weather.jitter else 1.0
        last_places = self._hidden["start"][seen.rows] + (
            (seen.sequences["generated"] + outcome.delivered - 1) % self._hidden["period"][seen.rows]
        )
        record = StepRecord(
            seen,
            asked,
            *outcome[:5],
            draft_seconds=float(outcome.drafting_seconds + outcome.catch_up_seconds.sum()) * jitter,
            pass_seconds=float(outcome.pass_seconds) * jitter,
            prefill=chunks.prefill,
            signals=seen.drafts.signals[np.arange(len(seen)), outcome.drafters]
            if np.count_nonzero(outcome.drafted)
            else None,
            target_confidence=self.shelf.replays.target_confidence[last_places],
        )
        self._clock += record.seconds
        if len(drafting := record.main_drafted.nonzero()[0]):
            kept = seen.context - 1 + np.minimum(outcome.drafted, outcome.delivered)
            self._hidden["drafter_read"][seen.rows[drafting]] = kept[drafting]
        return record, seen.rows[outcome.delivered == seen.remaining].tolist()


@dataclass(frozen=True)
class OracleSetting(Setting):
    """Drafts exactly what will be accepted, from the better drafter. A guide, not a strict bound."""

    def plan(self, observation: Observation) -> Plan:
        if not isinstance(observation, TwinObservation):
            raise InputError("The oracle exists only in the twin. Use it with `specrl eval --simulate`.")
        main, lookup = np.minimum(observation.drafts.runs, [self.depth, self.lookup_depth]).T
        use_lookup = (lookup >= main) | (observation.costs.draft is None)
        plan = super().plan(observation)
        return replace(
            plan, depths=np.where(use_lookup, lookup, main), drafters=np.where(use_lookup, LOOKUP, MAIN)
        )
