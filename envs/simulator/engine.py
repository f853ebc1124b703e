"""The twin: an engine that replays recordings under a cost profile, on a simulated clock.

This is the reference, which shares its step with the built-in engine. `compiled/` is the fast one.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrl.engine.core.calibration import Calibration
from specrl.engine.core.observation import DraftEstimate, EngineTraits, Observation, Priors
from specrl.engine.core.plan import DEPTH_LIMIT, Plan, feasible, trim
from specrl.engine.core.record import StepRecord
from specrl.engine.core.scheduler import Chunks
from specrl.engine.core.sequences import LOOKUP, MAIN, SequenceTable, States, with_row
from specrl.engine.costs.model import Ints
from specrl.engine.errors import InputError
from specrl.engine.interface import Chore
from specrl.engine.policy.rules import Setting
from specrl.engine.recording.recordings import Recording, RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.engine.stepping import SteppingEngine
from specrl.envs.simulator.replay import Replay, ReplayTable
from specrl.envs.workload.requests import answer_length

PAGE_TOKENS = 16  # as in the built-in engine
USUAL_CACHE = 1024  # tokens for each place in the batch: what an endless cache shows its use against


@dataclass(frozen=True)
class Drift:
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
    traits: EngineTraits = EngineTraits()  # noqa: RUF009 (frozen)
    cache_tokens: int | None = None  # None for a cache that never fills

    @classmethod
    def of(
        cls,
        recorded: RecordingSet,
        max_batch_size: int,
        max_depth: int,
        cache_tokens: int | None = None,
        ragged_charge: float | None = None,
    ) -> "Machine":
        priors = Priors(recorded.costs, Calibration.fit(recorded.recordings))
        is_vllm = recorded.about.get("engine") == "vllm"
        traits = replace(EngineTraits(not is_vllm, is_vllm), **recorded.about.get("traits", {}))
        if ragged_charge is not None:
            if not 0 <= ragged_charge <= 10:
                raise InputError(f"--ragged-charge is a share of a step, such as 0.14, not {ragged_charge}.")
            traits = replace(traits, ragged_charge=ragged_charge)
        return cls(priors, max_batch_size, max_depth, traits, cache_tokens)

    @property
    def capacity(self) -> float:
        return self.cache_tokens // PAGE_TOKENS * PAGE_TOKENS if self.cache_tokens else math.inf

    @property
    def shown_capacity(self) -> int:
        return self.cache_tokens or USUAL_CACHE * self.max_batch_size

    @cached_property
    def shelf(self) -> ReplayTable:
        return ReplayTable(self.max_depth)

    def secrets_of(self, request: Request) -> tuple[int, int, int, int]:
        """Its row of HIDDEN."""
        if (recording := request.recording) is None:
            raise InputError("The twin can only replay requests that carry a recording.")
        length = answer_length(request)
        if (needed := len(request.prompt_ids) + length) > self.capacity:
            raise InputError(
                f"A request needs {needed} tokens of cache, and there are {self.capacity}. "
                "Raise --kv-cache-tokens."
            )
        start = self.shelf.start_of(recording, self.priors.calibration.at(recording.temperature))
        return start, len(recording), length, 0

    def outlook(self, states: States, hidden: NDArray[np.void]) -> tuple[DraftEstimate, Replay]:
        """What the drafters know of these sequences, and what they would draft."""
        drafts = self.shelf.replays.at(_places(hidden, states["generated"]))
        room, lag, _ = DraftEstimate.blank(len(states))
        room[LOOKUP] = DEPTH_LIMIT * (drafts.matches[:, LOOKUP] > 0)
        if draft := self.priors.costs.draft:
            room[MAIN], lag[MAIN] = draft.block or DEPTH_LIMIT, states["context"] - 1 - hidden["drafter_read"]
        return DraftEstimate(room, lag, drafts.matches.T), drafts


def _places(hidden: NDArray[np.void], positions: Ints) -> Ints:
    """On the shelf."""
    places: Ints = hidden["start"] + positions % hidden["period"]
    return places


def replay_request(recording: Recording) -> Request:
    """The request that a recording came from, as far as the twin can tell."""
    cap = max(len(recording), recording.max_tokens or SamplingParams.max_tokens)
    return Request(
        range(recording.prompt_tokens),
        SamplingParams(cap, recording.temperature),
        slo_ttft=recording.slo_ttft or math.inf,
        slo_tpot=recording.slo_tpot or math.inf,
        recording=recording,
    )


# What the twin knows of a request, and controllers do not.
HIDDEN = np.dtype(
    [
        ("start", np.int64),  # of its recording, on the shelf
        ("period", np.int64),  # that recording's length
        ("length", np.int64),  # of the output, which may end before max_tokens
        ("drafter_read", np.int64),  # tokens in the main drafter's cache
    ]
)


@dataclass(frozen=True, eq=False, kw_only=True)
class SimulatedObservation(Observation):
    """With the future, which only the oracle may read."""

    drafts: Replay  # from each sequence's position


class _Cache:
    """The scheduler's `Memory`: pages are counted, and none is shared. Drafts take no room."""

    ledger: SequenceTable

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self._rows: set[int] = set()

    @property
    def held(self) -> int:
        return int((self.footprint(self.ledger["context"][list(self._rows)]) - PAGE_TOKENS).sum())

    @property
    def vacancy(self) -> float:
        if self.capacity == math.inf:
            return math.inf
        return self.capacity - self.held - (len(self._rows) - 1) * PAGE_TOKENS

    def footprint(self, context: Any) -> Any:
        return (-(-context // PAGE_TOKENS) + 1) * PAGE_TOKENS

    def admit(self, row: int) -> int | None:
        if self.footprint(self.ledger["context"][row]) > self.vacancy:
            return None
        self._rows.add(row)
        return 0

    def release(self, row: int) -> None:
        self._rows.remove(row)


class Simulator(SteppingEngine):
    """It schedules, trims and keeps its books with the built-in engine's code."""

    simulated = True

    def __init__(self, machine: Machine, drift: Drift | None = None, seed: int = 0) -> None:
        self._cache = _Cache(machine.capacity)
        super().__init__(
            machine.priors, machine.max_batch_size, machine.max_depth, machine.traits, self._cache
        )
        self._cache.ledger = self._ledger
        self.machine = machine  # the truth, whatever priors a controller brings
        self.drift, self._rng = drift or Drift(), np.random.default_rng(seed)
        self._hidden, self._clock = np.zeros(0, HIDDEN), 0.0

    def set_drift(self, drift: Drift, rng: np.random.Generator | None = None) -> None:
        """The jitter is drawn from `rng`."""
        self.drift, self._rng = drift, rng or self._rng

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
        secrets = self.machine.secrets_of(request)
        assert request.recording
        request_id, row = self._enqueue(request, request.params.max_tokens, request.recording.temperature)
        self._hidden = with_row(self._hidden, row)
        self._hidden[row] = secrets
        return request_id

    def _observe(self, rows: Ints) -> SimulatedObservation:
        states = self._ledger.states.take(rows)
        outlook, drafts = self.machine.outlook(states, self._hidden.take(rows))
        kv_use = min(1.0, float(states["context"].sum()) / self.machine.shown_capacity)
        return SimulatedObservation(**vars(self._snapshot(rows, outlook, kv_use)), drafts=drafts)

    def _draft(self, seen: SimulatedObservation, plan: Plan, prompt_tokens: int) -> tuple[Ints, Ints, Ints]:
        """Each sequence's drafter, and the tokens that are drafted and that are verified."""
        drafted, drafters = feasible(plan, seen)
        is_main = drafters == MAIN
        if self.traits.drafts_ahead:
            ahead = self.max_depth if plan.max_rounds is None else min(plan.max_rounds, self.max_depth)
            used = np.minimum(drafted, ahead)
            return drafters, np.where(is_main, max(ahead - 1, 0), used), used
        if not np.count_nonzero(drafted):
            return drafters, drafted, drafted
        signals = seen.drafts.signals[np.arange(len(seen)), drafters]
        survival = seen.chances.survival(seen.sequences["band"], drafters, signals)
        # The main drafter finds a token doubtful only by drafting it; lookup knows beforehand.
        drafted = np.minimum(drafted, (survival >= plan.floors[:, None]).sum(1) + is_main)
        if plan.min_confidence:
            sure = (signals >= plan.min_confidence).cumprod(1).sum(1)
            drafted = np.where(is_main, np.minimum(drafted, sure + 1), drafted)
        if plan.worths is None:
            return drafters, drafted, drafted
        return drafters, drafted, trim(survival, drafted, plan.worths, seen, prompt_tokens)

    def _run(
        self, observation: Observation, plan: Plan, chunks: Chunks, meanwhile: Chore
    ) -> tuple[StepRecord, list[int]]:
        assert isinstance(observation, SimulatedObservation)
        meanwhile()
        self._monitor.fit_costs()  # a step late, as in the built-in engine
        seen, rows, costs, drift = observation, observation.rows, self.machine.priors.costs, self.drift
        drafters, drafted, used = self._draft(seen, plan, chunks.prefill.tokens)
        chosen, by_main = (np.arange(len(seen)), drafters), drafted * (drafters == MAIN)
        remaining = self._hidden["length"][rows] - seen.sequences["generated"]
        hits = np.minimum(used, seen.drafts.runs[chosen])
        delivered = np.minimum(hits + 1, remaining)

        jitter = math.exp(drift.jitter * self._rng.standard_normal()) if drift.jitter else 1.0
        verifying, drafting = float(costs.verify_seconds(seen.context, used, chunks.prefill)), 0.0
        if len(index := by_main.nonzero()[0]):
            catch_up = costs.catch_up_seconds(seen.context, seen.draft_lag)[index].sum()
            drafting = float(costs.drafting_seconds(seen.context, by_main) + catch_up)
            kept = 0 if costs.draft and costs.draft.rereads else np.minimum(drafted, delivered)
            self._hidden["drafter_read"][rows[index]] = (seen.context - 1 + kept)[index]
        record = StepRecord(
            seen,
            *(plan.depths, drafters, drafted, used, np.minimum(hits, delivered), delivered),
            draft_seconds=drafting * drift.draft * jitter,
            pass_seconds=verifying * drift.target * jitter,
            prefill=chunks.prefill,
        )
        if self.traits.sees_logits:
            record.signals = seen.drafts.signals[chosen] if np.count_nonzero(drafted) else None
            places = _places(self._hidden.take(rows), seen.sequences["generated"] + delivered - 1)
            record.target_confidence = self.machine.shelf.replays.target_confidence[places]
        # A draft that the end of its answer cuts short is not the controller's doing.
        if self.traits.ragged_charge and (used < np.minimum(used.max(initial=0), seen.tokens_left - 1)).any():
            record.other_seconds = self.traits.ragged_charge * record.seconds
        self._clock += record.seconds
        return record, rows[delivered == remaining].tolist()

    def _prepare(self) -> None:
        while self._cache.capacity < math.inf and self._cache.held > self._cache.capacity:
            self._hidden["drafter_read"][self.scheduler.preempt_newest()] = 0


@dataclass(frozen=True)
class OracleSetting(Setting):
    """Drafts exactly what will be accepted, from the better drafter. A guide, not a strict bound."""

    def plan(self, observation: Observation) -> Plan:
        if not isinstance(observation, SimulatedObservation):
            raise InputError("The oracle exists only in the twin. Use it with `specrl eval --simulate`.")
        main, lookup = np.minimum(observation.drafts.runs, [self.depth, self.lookup_depth]).T
        use_lookup = (lookup >= main) | (observation.costs.draft is None)
        plan = super().plan(observation)
        return replace(
            plan, depths=np.where(use_lookup, lookup, main), drafters=np.where(use_lookup, LOOKUP, MAIN)
        )
