"""Turns vLLM's requests into observations, plans into shortened drafts, and its outputs into step records.

It imports no vLLM. The served scheduler and the live engine both go through it. vLLM's scheduler is on the
GPU's critical path, so each pass over the requests is a `map`, and the arithmetic is compiled.
"""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from specrl.engine.core.arrays import Array, Ints
from specrl.engine.core.compiler import allocating, compiled
from specrl.engine.core.monitor import NO_ROWS, Monitor
from specrl.engine.core.ngram import match_signal
from specrl.engine.core.observation import Observation, ObservationArrays
from specrl.engine.core.plan import IDLE, Plan, PlanArrays, feasible
from specrl.engine.core.record import StepArrays, StepRecord, add_survival, count_work
from specrl.engine.core.sequences import LOOKUP, MAIN, SequenceState, deliver
from specrl.engine.costs.curve import DEPTH_LIMIT, DRAFT, TARGET, add_chunk, work_seconds
from specrl.engine.vllm.matches import Matches
from specrl.engine.vllm.setup import Setup

TIMED_WITHIN = 0.1  # a pass is learnt from if we can account for its tokens to within this share
_NAME, _DRAFT, _LENGTH, _TEXT = map(
    attrgetter, ("request_id", "spec_token_ids", "num_tokens", "all_token_ids")
)


class VllmRequest(Protocol):
    """What we use of vLLM's `Request`. Only the last two are written."""

    request_id: str
    arrival_time: float  # wall time
    priority: int
    max_tokens: int
    num_prompt_tokens: int
    num_tokens: int
    num_computed_tokens: int
    sampling_params: Any
    all_token_ids: Sequence[int]
    spec_token_ids: list[int]  # the draft for the next pass; placeholders under asynchronous scheduling
    next_decode_eligible_step: int

    def is_finished(self) -> bool: ...


def _array(values: Iterable[int], count: int) -> Ints:
    return np.fromiter(values, np.int64, count)


class Timing(NamedTuple):
    seconds: float  # 0 where there is no time; the cost model's is then taken
    rounds: int  # that the drafter ran within it
    is_fitted: bool  # whether the cost model may learn from it


@compiled
def _estimate(seen: ObservationArrays, offered: Ints, matches: Ints, offers_filler: bool) -> None:
    """Without a main drafter, vLLM's drafts count as lookup's."""
    for index, sequence in enumerate(seen.sequences):
        match = matches[index] if len(matches) and offered[index] else 0
        if seen.costs[DRAFT].exists:
            sequence.main_room, sequence.lookup_room = offered[index], DEPTH_LIMIT * (match > 0)
        else:
            match = match if offers_filler else max(match, min(offered[index], 1))
            sequence.lookup_room = offered[index] * (match > 0)
        sequence.lookup_match = match


@allocating
def _depths(seen: ObservationArrays, plan: PlanArrays) -> Ints:
    depths = np.empty(len(seen.sequences), np.int64)
    for index in range(len(depths)):
        depths[index] = feasible(seen, plan, index, False)[1]  # the rounds have run already
    return depths


@compiled
def _add_chunk(step: StepArrays, tokens: int, end: int) -> None:
    add_chunk(step.batch[0].prefill, tokens, end - tokens)


@compiled
def _deliver(table: Array[SequenceState], row: int, length: int, now: float) -> None:
    deliver(table[row], length - table[row].context, now)


@compiled
def _write_outcome(
    table: Array[SequenceState],
    seen: ObservationArrays,
    step: StepArrays,
    verified: Ints,
    sampled: Ints,
    lengths: Ints,
    unusable: int,
    rounds: int,
    seconds: float,
) -> float:
    """Returns the pass's tokens that it accounts for. With `seconds` of 0, the cost model's are taken."""
    batch, has_main, has_lookups = step.batch[0], seen.costs[DRAFT].exists, False
    for index, own in enumerate(step.sequences):
        observed = seen.sequences[index]
        sequence = table[observed.row]  # a pass in flight may outlive its request, whose row may be another's
        own.delivered = (lengths[index] - sequence.context) * (sequence.id == observed.id)
        own.used = min(verified[index], DEPTH_LIMIT) * (
            own.delivered > 0
        )  # else aborted, preempted or left out
        own.accepted = max(min(sampled[index] - 1, own.delivered, own.used), 0)
        # The drafter's first round is part of every pass; a lookup that is not verified costs nothing.
        own.drafter, own.drafted = (MAIN, max(rounds - 1, 0)) if has_main else (LOOKUP, own.used)
        for position in range(own.used * (not has_main)):
            own.signals[position], has_lookups = match_signal(observed.lookup_match, position), True
    if has_lookups:
        add_survival(seen, step)
    count_work(seen, step)
    batch.verifying.passes[0] += unusable
    # Drafting and verifying come as one figure, which is shared out as the cost model would.
    drafting, verifying = (
        work_seconds(seen.costs[DRAFT], batch.drafting),
        work_seconds(seen.costs[TARGET], batch.verifying),
    )
    scale = seconds / (drafting + verifying) if seconds and verifying else 1.0
    batch.draft_seconds, batch.pass_seconds = drafting * scale, verifying * scale
    return float(batch.verifying.passes[0])


@dataclass(slots=True)
class Step:
    """One pass, from its observation until its output. Lists and arrays follow the observation."""

    record: StepRecord
    requests: list[VllmRequest]
    drafts: list[list[int]]  # whole, as vLLM offered them
    depths: Ints  # their lengths; after `shorten`, what is left of them
    reading: list[VllmRequest]  # whose prompts are not yet read; once it is scheduled, those in the pass
    rounds: int = 0  # that the drafter runs after the pass
    tokens: int = 0  # in the pass, by vLLM's count
    skips_drafter: bool = False
    stale: int = 0  # requests with a gap in the drafter's cache
    verified: Ints = field(init=False)  # draft tokens
    sampled: Ints = field(init=False)
    unusable: int = 0  # draft tokens that the pass computed, but that could not have been accepted
    trimmed: int = 0  # that vLLM took out after scheduling them
    is_accounted: bool = False  # whether the record's work is the pass's

    @property
    def observation(self) -> Observation:
        return self.record.observation

    def feasible_depths(self, plan: Plan) -> Ints:
        return _depths(self.observation.arrays, plan.arrays)

    def shorten(self, depths: Ints) -> None:
        """It replaces the lists: under asynchronous scheduling all requests share one."""
        offered, self.depths = self.depths, np.minimum(depths, self.depths)
        changes = zip(self.requests, self.drafts, self.depths.tolist(), strict=True)
        for request, draft, depth in itertools.compress(changes, (self.depths < offered).tolist()):
            request.spec_token_ids = draft[:depth]

    def follow(self, output: Any) -> None:
        """Take in what vLLM has scheduled."""
        scheduled = output.num_scheduled_tokens
        self.rounds = 0 if getattr(output, "skip_drafts", False) else output.num_spec_tokens_to_schedule
        self.tokens = output.total_num_scheduled_tokens
        self.reading = [request for request in self.reading if request.request_id in scheduled]
        for request in self.reading:
            _add_chunk(self.record.arrays, scheduled[request.request_id], request.num_computed_tokens)
        if len(scheduled) == len(self.requests) + len(self.reading):
            return
        # A request that had to wait is decided afresh; else its draft could only ever shrink.
        for request, draft in zip(self.requests, self.drafts, strict=True):
            if request.request_id not in scheduled and request.num_computed_tokens:  # 0 once preempted
                request.spec_token_ids = draft

    def read_output(self, scheduler_output: Any, model_output: Any, *, trims: bool) -> None:
        """Before vLLM's own update, which cuts the sampled lists at a text's end."""
        names, count = list(map(_NAME, self.requests)), len(self.requests)
        drafts = scheduler_output.scheduled_spec_decode_tokens
        self.verified = slots = _array(map(len, map(drafts.get, names, itertools.repeat(()))), count)
        places: Ints = np.arange(count)
        if model_output.req_ids[:count] != names:  # the model runner keeps an order of its own
            place_of = dict(zip(model_output.req_ids, itertools.count()))
            places = _array(map(place_of.get, names, itertools.repeat(-1)), count)

        def in_our_order(values: Iterable[int]) -> Ints:
            return np.fromiter(itertools.chain(values, [0]), np.int64).take(places, mode="wrap")

        self.sampled = in_our_order(map(len, model_output.sampled_token_ids or ()))
        if reported := getattr(model_output, "num_verified_tokens_per_req", None):
            self.verified = np.minimum(in_our_order(reported), slots)
        # Tokens that a grammar bars are not the drafter's misses. Only vLLM 0.32 tells of them.
        elif barred := getattr(scheduler_output, "num_invalid_spec_tokens", None):
            self.verified = np.maximum(slots - _array(map(barred.get, names, itertools.repeat(0)), count), 0)
        if self.verified is not slots:
            unverified = int(slots.sum() - self.verified.sum())
            self.trimmed, self.unusable = (unverified, 0) if trims else (0, unverified)


class RequestTracker:
    """Follows vLLM's requests from step to step, in the monitor's sequence table."""

    def __init__(self, monitor: Monitor, setup: Setup) -> None:
        self.monitor = monitor
        self.requests: dict[str, VllmRequest] = {}  # by vLLM's name for each
        self.row_of: dict[VllmRequest, int] = {}
        self.finds_matches = True  # the largest part of our work in a step, so only for those who read them
        self._matches = Matches()
        self._setup = setup
        self._cached: dict[VllmRequest, int] = {}  # prompt tokens that were in the cache on arrival
        self._ids = itertools.count()

    def track(
        self,
        request: VllmRequest,
        now: float,
        targets: tuple[float, float] = (math.inf, math.inf),
        request_id: int | None = None,
        arrival: float | None = None,
    ) -> None:
        """Before its first token."""
        prompt, temperature = request.num_prompt_tokens, request.sampling_params.temperature
        request_id = next(self._ids) if request_id is None else request_id
        arrival = now - (time.time() - request.arrival_time) if arrival is None else arrival
        max_tokens = max(1, min(request.max_tokens, self._setup.max_model_len - prompt))
        row = self.monitor.table.add(request_id, prompt, max_tokens, arrival, temperature, targets)
        self._matches.start(row)
        self.requests[request.request_id], self.row_of[request] = request, row

    def look_up_prefix(self, scheduler: Any, request: VllmRequest) -> None:
        """vLLM does so only on admission, and until then a cached prompt would seem long."""
        if getattr(request, "kv_cache_report_mode", None) != "full":  # in which a look-up sends events
            self._cached[request] = scheduler.kv_cache_manager.get_computed_blocks(request)[1]

    def unread(self, request: VllmRequest) -> int:
        return request.num_tokens - (request.num_computed_tokens or self._cached.get(request, 0))

    def forget(self, name: str) -> int | None:
        """Returns its id, if it was tracked."""
        if (request := self.requests.pop(name, None)) is None:
            return None
        self._cached.pop(request, None)
        self.monitor.table.remove(request_id := int(self.monitor.table["id"][self.row_of.pop(request)]))
        return request_id

    def rows_of(self, requests: Sequence[VllmRequest]) -> Ints:
        return _array(map(self.row_of.__getitem__, requests), len(requests))

    def decoding(self, scheduler: Any) -> list[VllmRequest]:
        known = self.row_of
        return [request for request in scheduler.running if not request.is_prefill_chunk and request in known]

    def observe(self, scheduler: Any, ready: list[VllmRequest], now: float) -> Step:
        rows, drafts, table = self.rows_of(ready), list(map(_DRAFT, ready)), self.monitor.table
        offered, matches, queued = _array(map(len, drafts), len(ready)), NO_ROWS, NO_ROWS
        if self.finds_matches:
            # Otherwise vLLM's offer shows a match of one token.
            scans = self.monitor.priors.costs.draft is not None or self._setup.offers_filler
            matches = self._matches.lengths(rows, map(_TEXT, ready), table["context"][rows], scans=scans)
        if reading := self._reading(ready):
            queued = self.rows_of(reading)
            table["unread"][queued] = list(map(self.unread, reading))
        seen = self.monitor.observe(rows, queued, now, len(ready) < scheduler.max_num_active_reqs)
        seen.kv_use = scheduler.get_kv_cache_usage()
        _estimate(seen.arrays, offered, matches, self._setup.offers_filler)
        return Step(StepRecord(seen, IDLE), ready, drafts, offered, reading)

    def _reading(self, ready: list[VllmRequest]) -> list[VllmRequest]:
        if len(ready) == len(self.row_of):
            return []
        others = itertools.filterfalse(set(ready).__contains__, self.row_of)
        return [one for one in others if one.num_tokens > one.num_computed_tokens and not one.is_finished()]

    def settle(self, step: Step, ended: Iterable[str], now: float, timing: Timing) -> StepRecord:
        """After vLLM's own update. `ended` names the requests that may have finished in it."""
        record, table, seconds = step.record, self.monitor.table.states, timing.seconds * (step.tokens > 0)
        outcome = step.verified, step.sampled, _array(map(_LENGTH, step.requests), len(step.requests))
        # The moving averages compare times with passes that include the drafter's first round.
        seen, shown = record.observation.arrays, 0.0 if step.skips_drafter else seconds
        tokens = _write_outcome(table, seen, record.arrays, *outcome, step.unusable, timing.rounds, shown)
        step.is_accounted = abs(tokens + step.trimmed - step.tokens) < TIMED_WITHIN * step.tokens
        self.monitor.settle(record, now, is_timed=seconds > 0 and timing.is_fitted and step.is_accounted)
        if step.skips_drafter and seconds:
            record.pass_seconds = seconds
            record.extend_to(seconds)
        for request in filter(None, map(self.requests.get, ended)):
            if (
                request.is_finished()
                and request in step.requests
                and record.delivered[step.requests.index(request)]
            ):
                record.finished.append(
                    self.monitor.finish(self.row_of[request], now, request.all_token_ids[:])
                )
        # A prefill ends by sampling a token. It counts for its request, and not in the moving averages.
        for request in step.reading:
            if request in self.row_of and not request.is_finished():
                _deliver(table, self.row_of[request], request.num_tokens, now)
        return record
