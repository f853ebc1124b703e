"""What the simulator does in place of models and memory: it replays drafts, counts pages and keeps a clock.

Everything else in a step is the core's. The cache shares no prefixes, and drafts take no room in it.
"""

import math
from typing import NamedTuple

from specrl.engine.core.acceptance import probability
from specrl.engine.core.arrays import Array, Floats
from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.ngram import lookup_room, lookup_signal
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import PlanArrays, feasible
from specrl.engine.core.record import StepArrays, count_work, is_ragged
from specrl.engine.core.scheduler import (
    NO_ROW,
    Queues,
    Table,
    footprint,
    next_prompt,
    pass_over,
    preempt_newest,
    queued_row,
    take_prompt,
)
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.core.trim import trim
from specrl.engine.costs.curve import DEPTH_LIMIT, DRAFT, TARGET, Curve, work_seconds
from specrl.envs.simulator.drift import SPELL_TOKENS, STALE_TOKENS, Drift
from specrl.envs.simulator.replay import Position
from specrl.kernels.paging import PAGE_SIZE

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples spread evenly between whole numbers


class MachineState:
    now: float
    capacity: float  # of the cache, in tokens
    shown_capacity: float  # that `kv_use` is a share of
    front_end_seconds: float
    steps: int
    drift: Drift
    late_seconds: float  # of the last step's drafting, which the next pass will show


class SimulatedRequest:
    prompt_tokens: int
    max_tokens: int
    arrival: float
    temperature: float
    slo_ttft: float
    slo_tpot: float
    in_job: bool
    # Controllers see none of the rest.
    start: int  # of its recording, in the replay table
    period: int  # that recording's length
    length: int  # of the output, which may end before max_tokens
    drafter_read: int  # tokens in the main drafter's cache
    first_catch_up: float  # the seconds in which the main drafter read its prompt
    drafted_to: int  # output tokens, when the main drafter last ran
    stale_until: int


class MachineArrays(NamedTuple):
    state: Array[MachineState]
    costs: Array[Curve]  # the truth, whatever priors a controller brings
    requests: Array[SimulatedRequest]  # by row of the sequence table
    positions: Array[Position]
    noise: Floats  # standard normal, for each step


@subroutine
def _position(request: SimulatedRequest, generated: int) -> int:
    return request.start + (generated if generated < request.period else generated % request.period)


@compiled
def estimate_drafts(machine: MachineArrays, seen: ObservationArrays) -> None:
    batch, draft = seen.batch[0], machine.costs[DRAFT]
    batch.kv_use, batch.foresees = min(1.0, batch.context / machine.state[0].shown_capacity), True
    for sequence in seen.sequences:
        request = machine.requests[sequence.row]
        position = machine.positions[_position(request, sequence.generated)]
        sequence.main_room = (draft.block or DEPTH_LIMIT) * draft.exists
        sequence.draft_lag = (sequence.context - 1 - request.drafter_read) * draft.exists
        sequence.forced, sequence.lookup_match = position.forced, position.lookup_match
        sequence.lookup_room = lookup_room(position.forced, position.lookup_match, DEPTH_LIMIT)
        sequence.foreseen[MAIN], sequence.foreseen[LOOKUP] = position.runs[MAIN], position.runs[LOOKUP]


@subroutine
def _free_tokens(machine: MachineArrays, queues: Queues, table: Table) -> float:
    counts, free = queues.counts[0], machine.state[0].capacity
    for index in range((counts.running + counts.waiting) * (free < math.inf)):
        sequence = table[queued_row(queues, index)]
        free -= (footprint(sequence.context) - PAGE_SIZE) * sequence.is_admitted
    return free


@compiled
def admit_prompts(
    machine: MachineArrays,
    queues: Queues,
    table: Table,
    seen: ObservationArrays,
    plan: PlanArrays,
    step: StepArrays,
) -> None:
    while queues.counts[0].budget:
        # As in the built-in engine, each admitted sequence keeps a spare page.
        vacancy = _free_tokens(machine, queues, table) - (queues.counts[0].admitted - 1) * PAGE_SIZE
        row = next_prompt(queues, table, vacancy)
        if row == NO_ROW:
            break
        if table[row].is_admitted or footprint(table[row].context) <= vacancy:
            take_prompt(queues, table, row, 0, step)
        else:
            pass_over(queues, table, row, machine.state[0].capacity, seen, plan)


@compiled
def preempt_while_full(machine: MachineArrays, queues: Queues, table: Table) -> None:
    while _free_tokens(machine, queues, table) < 0:
        machine.requests[preempt_newest(queues, table)].drafter_read = 0


@subroutine
def _draft(
    machine: MachineArrays, seen: ObservationArrays, plan: PlanArrays, step: StepArrays, index: int
) -> None:
    sequence, own, threshold = seen.sequences[index], step.sequences[index], plan.sequences[index].threshold
    position = machine.positions[_position(machine.requests[sequence.row], sequence.generated)]
    drafter, depth = feasible(seen, plan, index, True)
    model, survival, drafted = seen.acceptance[sequence.band], 1.0, 0
    while drafted < depth:
        signal = (
            position.confidences[drafted]
            if drafter == MAIN
            else lookup_signal(sequence.forced, sequence.lookup_match, drafted)
        )
        survival *= probability(model, drafter, signal)
        own.signals[drafted], own.survival[drafted] = signal, survival
        # The main drafter finds a token doubtful only by drafting it; lookup knows beforehand.
        drafted += drafter == MAIN or survival >= threshold
        if survival < threshold or (drafter == MAIN and signal < plan.batch[0].min_confidence):
            break
    own.drafter, own.drafted, own.used = drafter, drafted, drafted


@subroutine
def _draft_ahead(seen: ObservationArrays, plan: PlanArrays, step: StepArrays, index: int) -> None:
    """As in vLLM: every round runs for every sequence, and the first is part of the pass."""
    own, rounds = step.sequences[index], seen.batch[0].engine.max_depth
    if plan.batch[0].has_rounds:
        rounds = min(rounds, plan.batch[0].max_rounds)
    own.drafter, depth = feasible(seen, plan, index, True)
    own.used = min(depth, rounds)
    own.drafted = max(rounds - 1, 0) if own.drafter == MAIN else own.used


@subroutine
def _misses_when_stale(request: SimulatedRequest, generated: int, share: float) -> bool:
    """For a draft of the main drafter. The draw follows from the position, so it is the same in every run."""
    if generated - request.drafted_to > SPELL_TOKENS:
        request.stale_until = generated + STALE_TOKENS
    return generated < request.stale_until and _position(request, generated) * GOLDEN_RATIO % 1 < share


@subroutine
def _verify(machine: MachineArrays, seen: ObservationArrays, step: StepArrays, index: int) -> None:
    sequence, own = seen.sequences[index], step.sequences[index]
    request = machine.requests[sequence.row]
    hits, remaining = min(own.used, sequence.foreseen[own.drafter]), request.length - sequence.generated
    if machine.state[0].drift.stale and own.drafter == MAIN and own.drafted + own.used:
        hits *= not _misses_when_stale(request, sequence.generated, machine.state[0].drift.stale)
        request.drafted_to = sequence.generated + hits + 1
    own.delivered = min(hits + 1, remaining)
    own.accepted, own.has_ended = min(hits, own.delivered), own.delivered == remaining
    last = _position(request, sequence.generated + own.delivered - 1)
    own.target_confidence = machine.positions[last].target_confidence
    if own.drafter == MAIN and own.drafted:
        kept = 0 if machine.costs[DRAFT].rereads else min(own.drafted, own.delivered)
        request.drafter_read = sequence.context - 1 + kept


@compiled
def replay_step(machine: MachineArrays, seen: ObservationArrays, plan: PlanArrays, step: StepArrays) -> None:
    """Draft, trim and verify, and move the clock on by what that would take."""
    batch, state, traits, drafted = step.batch[0], machine.state[0], seen.batch[0].engine.traits, 0
    for index in range(len(step.sequences)):
        if traits.drafts_ahead:
            _draft_ahead(seen, plan, step, index)
        else:
            _draft(machine, seen, plan, step, index)
            drafted += step.sequences[index].drafted
    batch.has_signals = traits.sees_logits and drafted > 0
    if drafted and plan.batch[0].trims:
        trim(seen, plan, step)
    for index in range(len(step.sequences)):
        _verify(machine, seen, step, index)
    count_work(seen, step)

    jitter = math.exp(state.drift.jitter * machine.noise[state.steps % len(machine.noise)])
    batch.draft_seconds = work_seconds(machine.costs[DRAFT], batch.drafting) * state.drift.draft * jitter
    batch.pass_seconds = work_seconds(machine.costs[TARGET], batch.verifying) * state.drift.target * jitter
    charged = (batch.draft_seconds + batch.pass_seconds) * is_ragged(seen, step)
    batch.other_seconds = traits.ragged_charge * charged
    batch.pass_seconds += state.drift.ragged * charged
    if len(step.sequences):  # in a step that only reads prompts, the time would not count as decoding's
        batch.pass_seconds += state.late_seconds
        state.late_seconds = state.drift.late * batch.draft_seconds
        batch.draft_seconds -= state.late_seconds
    state.now += batch.draft_seconds + batch.pass_seconds + batch.other_seconds
    state.steps += 1
