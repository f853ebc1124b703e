"""A simulated episode that stays in compiled code, for the env, for tuning and for the search for capacity.

It takes the steps that `Simulator` takes under a `Feed`, and a test holds it to them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from specrl.engine.core.arrays import Array, Float32s, Floats, Ints, packed, zeros
from specrl.engine.core.compiler import compiled, subroutine, without_gil
from specrl.engine.core.monitor import Monitor, MonitorArrays, note_end, settle
from specrl.engine.core.observation import Observation, ObservationArrays, observe
from specrl.engine.core.plan import Controller, Plan, PlanArrays, default_budget, idle_plan
from specrl.engine.core.planner import make_plan
from specrl.engine.core.record import StepArrays
from specrl.engine.core.scheduler import Queues, Table, begin_schedule, commit_chunks, dequeue, enqueue
from specrl.engine.core.sequences import SequenceState, latencies, start_sequence
from specrl.engine.core.settings import Setting
from specrl.engine.policy.actions import Actions, ActionTable, apply_action
from specrl.engine.policy.features import Arrays, blank_features, split_features, write_features
from specrl.engine.policy.layers import Matrix
from specrl.engine.policy.network import Layers, Network, NetworkArrays, plan_by_network
from specrl.engine.policy.price_features import BATCH_WIDTH, blank_price_features, write_price_features
from specrl.engine.policy.prices import Prices, PriceTable, apply_prices
from specrl.engine.policy.rules import Rule
from specrl.engine.stepping import FILL_BUDGET
from specrl.envs.info import InfoArrays, describe_progress, describe_step
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.machine import Machine
from specrl.envs.simulator.step import (
    MachineArrays,
    admit_prompts,
    estimate_drafts,
    preempt_while_full,
    replay_step,
)
from specrl.envs.workload.loads import Load, Outcome, Totals, undelivered_share

NO_LIMIT = 2**62
SAMPLES = 16  # of a network's features, spread over a load
_NO_NETWORK = NetworkArrays(zeros(Layers, 0), zeros(PriceTable, 0))
_NO_CHOICES, _NO_PRICES = np.zeros(0, np.int64), np.zeros(0, np.float32)


class Progress:
    tokens: int  # that a load of fixed concurrency lasts for; 0 for any other
    fills: bool  # whether prompts are read between steps
    submitted: int  # requests; each has the row of its number
    drains: bool  # whether it goes on after the last arrival


class Run(NamedTuple):
    """All that a simulated load changes. The last three have room for any step."""

    machine: MachineArrays
    monitor: MonitorArrays
    queues: Queues
    table: Table
    progress: Array[Progress]
    totals: Array[Totals]
    outcomes: Array[Outcome]  # by row
    idle_plan: PlanArrays  # for steps that only read prompts
    seen: ObservationArrays
    plan: PlanArrays
    step: StepArrays


@subroutine
def _is_done(run: Run) -> bool:
    progress, totals = run.progress[0], run.totals[0]
    if progress.tokens:
        return totals.tokens >= progress.tokens
    return (totals.finished if progress.drains else progress.submitted) == len(run.table)


@subroutine
def _views(run: Run, size: int) -> tuple[ObservationArrays, PlanArrays, StepArrays]:
    """For a step of `size` sequences."""
    batch, sequences, waiting, costs, profile, acceptance = run.seen
    return (
        ObservationArrays(
            batch, sequences[:size], waiting[: run.queues.counts[0].waiting], costs, profile, acceptance
        ),
        PlanArrays(run.plan.batch, run.plan.sequences[:size]),
        StepArrays(run.step.batch, run.step.sequences[:size]),
    )


@subroutine
def _observe(run: Run, seen: ObservationArrays) -> None:
    counts, (_, running, waiting, _) = run.queues.counts[0], run.queues
    now, has_room = run.machine.state[0].now, counts.running < counts.max_batch_size
    observe(
        seen,
        run.monitor.engine,
        run.table,
        running[: len(seen.sequences)],
        waiting[: counts.waiting],
        now,
        has_room,
    )
    estimate_drafts(run.machine, seen)


@subroutine
def _take_step(run: Run, seen: ObservationArrays, plan: PlanArrays, step: StepArrays) -> bool:
    """Returns whether there was anything to do."""
    machine, queues, table, totals, prefill = (
        run.machine,
        run.queues,
        run.table,
        run.totals[0],
        step.batch[0].prefill,
    )
    prefill.tokens = prefill.chunks = prefill.context = prefill.pairs = 0
    begin_schedule(queues, table, seen, plan, NO_LIMIT)
    admit_prompts(machine, queues, table, seen, plan, step)
    if not (len(step.sequences) or queues.counts[0].chunks):
        return False
    replay_step(machine, seen, plan, step)
    now = machine.state[0].now
    settle(run.monitor, table, seen, step, now, True)
    commit_chunks(queues, table)
    for index, own in enumerate(step.sequences):
        row = seen.sequences[index].row
        machine.requests[row].first_catch_up = machine.requests[row].first_catch_up or own.catch_up_seconds
        if own.has_ended:
            outcome = run.outcomes[row]
            outcome.first_token_at, outcome.ended_at = table[row].first_token_at, now
            outcome.met = latencies(table, row, now)[2]
            note_end(run.monitor.engine, table, row)
            totals.finished += 1
            totals.met += outcome.met
            dequeue(queues, table, row)
    preempt_while_full(machine, queues, table)
    totals.tokens += step.batch[0].tokens
    totals.num_steps += len(step.sequences) > 0
    totals.decisions += len(step.sequences)
    totals.decode_seconds += step.batch[0].decode_seconds
    if len(step.sequences) or not run.progress[0].fills:
        totals.wall_seconds = now
    return True


@subroutine
def _submit_arrivals(run: Run) -> None:
    progress, counts, state, requests = (
        run.progress[0],
        run.queues.counts[0],
        run.machine.state[0],
        run.machine.requests,
    )
    for row in range(progress.submitted, len(requests)):
        request, in_engine = requests[row], counts.running + counts.waiting
        if progress.tokens:
            request.arrival = state.now if in_engine < counts.max_batch_size else math.inf
        elif not in_engine and request.arrival > state.now:
            run.totals[0].idle_seconds += request.arrival - state.now
            state.now = request.arrival
        if request.arrival > state.now:
            break
        lengths, targets = (request.prompt_tokens, request.max_tokens), (request.slo_ttft, request.slo_tpot)
        sent = request.arrival - state.front_end_seconds
        start_sequence(run.table, row, row, *lengths, sent, request.temperature, *targets)
        run.table[row].in_job = request.in_job
        enqueue(run.queues, run.table, row)
        progress.submitted += 1


@compiled
def _look(run: Run) -> None:
    """Go on to the next step that has a sequence to decode, and observe it."""
    counts, fills = run.queues.counts[0], run.progress[0].fills
    while True:
        _submit_arrivals(run)
        if not counts.waiting or (counts.running and not fills):
            break
        seen, _, step = _views(run, 0)
        _observe(run, seen)
        if fills:
            run.idle_plan.batch[0].prefill_budget = max(FILL_BUDGET, default_budget(seen))
        if not _take_step(run, seen, run.idle_plan, step):
            break
    _observe(run, _views(run, counts.running)[0])


@compiled
def _advance(run: Run, plan: PlanArrays) -> bool:
    """One step under a controller's plan. Returns whether the load is done."""
    seen, _, step = _views(run, run.queues.counts[0].running)
    _take_step(run, seen, plan, step)
    if not _is_done(run):
        _look(run)
    return _is_done(run)


@subroutine
def _share_done(run: Run) -> float:
    progress = run.progress[0]
    return run.totals[0].tokens / progress.tokens if progress.tokens else progress.submitted / len(run.table)


@without_gil
def _play(
    run: Run, from_sizes: Ints, settings: Array[Setting], network: NetworkArrays, samples: Matrix
) -> None:
    """The whole load, under a rule's settings by rising batch size; or, if there are none, a network."""
    while run.queues.counts[0].running:
        size, chosen = run.queues.counts[0].running, 0
        while chosen + 1 < len(settings) and from_sizes[chosen + 1] <= size:
            chosen += 1
        seen, plan, _ = _views(run, size)
        if len(settings):
            make_plan(seen, plan, settings[chosen:])
        else:
            plan_by_network(seen, plan, network, samples[min(int(SAMPLES * _share_done(run)), SAMPLES - 1)])
        if _advance(run, plan):
            break


class ActionTables(NamedTuple):
    """Of an env's actions. One of the last two is empty."""

    settings: Array[Setting]
    choices: Array[ActionTable]
    prices: Array[PriceTable]


@compiled
def _env_step(
    run: Run, tables: ActionTables, choices: Ints, prices: Float32s, info: InfoArrays, features: Float32s
) -> bool:
    """One step under an action, or under `run.plan` as it is; then the next observation and its plan."""
    seen, plan, step = _views(run, run.queues.counts[0].running)
    if len(choices):
        apply_action(seen, plan, tables.choices, choices)
    if len(prices):
        apply_prices(seen, plan, tables.prices, prices)
    _take_step(run, seen, plan, step)
    describe_step(info, step)
    finished = 0
    for index, own in enumerate(step.sequences):
        if own.has_ended:
            ttft, tpot, _ = latencies(run.table, seen.sequences[index].row, run.machine.state[0].now)
            info.latencies[0, finished], info.latencies[1, finished] = ttft, tpot
            finished += 1
    _look(run)
    seen, plan, _ = _views(run, run.queues.counts[0].running)
    if len(seen.sequences):
        make_plan(seen, plan, tables.settings)
        if len(tables.prices):
            write_price_features(features, seen)
        else:
            write_features(features, seen, plan)
    describe_progress(info, run.totals, seen, plan)
    return _is_done(run)


class SimulatedEpisode:
    def __init__(self, machine: Machine, actions: Actions | Prices | None = None) -> None:
        self.machine: Machine | None = machine
        self._machine, self.actions, self.is_done = machine, actions or Actions(machine.max_depth), False
        self.slots, self.priors = machine.max_batch_size, machine.priors

    def _begin(
        self, load: Load, drift: Drift, seed: int, controller: Controller, drains: bool = True
    ) -> None:
        idle = idle_plan(controller)
        machine, requests = self._machine, self._machine.request_rows(load.requests)
        count, size = len(requests), min(load.concurrency, self.slots)
        if load.has_fixed_concurrency:  # enough of its cycle for a whole batch after its last step
            most_tokens = load.tokens + size * requests["length"].max()
            count = count * math.ceil(most_tokens / requests["length"].sum()) + size
        if load.fills:
            idle = Plan.of_depths(())
            idle.arrays.batch["has_budget"] = True
        requests = requests.take(np.arange(count) % len(requests))
        requests["arrival"] /= load.speed
        self._monitor, progress = Monitor(machine.priors, machine.max_depth, machine.traits), zeros(Progress)
        progress["tokens"], progress["fills"], progress["drains"] = load.tokens, load.fills, drains
        outcomes = zeros(Outcome, count)
        outcomes["first_token_at"] = outcomes["ended_at"] = math.inf
        self._run = Run(
            machine.start(requests, drift, seed, controller),
            self._monitor.arrays,
            Queues.blank(size, count),
            zeros(SequenceState, count),
            progress,
            zeros(Totals),
            outcomes,
            idle.arrays,
            self._monitor.blank_observation(size, count),
            PlanArrays.blank(size),
            StepArrays.blank(size),
        )
        self.is_done = False
        _look(self._run)

    def start(self, load: Load, drift: Drift, seed: int) -> Arrays:
        self._begin(load, drift, seed, self.actions.rule)
        self._info, actions = InfoArrays.blank(self.slots), self.actions
        self._tables = (
            ActionTables(actions.rule.setting(1).packed, zeros(ActionTable, 0), actions.table)
            if isinstance(actions, Prices)
            else ActionTables(actions.rule.setting(1).packed, actions.table, _NO_NETWORK.prices)
        )
        arrays, plan = self.actions.show(self.observe(), self.slots)
        self._set_plan(plan)
        return arrays

    def _set_plan(self, plan: PlanArrays) -> None:
        self._run.plan.batch[:], self._run.plan.sequences[: len(plan.sequences)] = plan

    def step(self, action: Any) -> tuple[Arrays, dict[str, Any]]:
        is_priced = isinstance(self.actions, Prices)
        choices, prices = (_NO_CHOICES, action) if is_priced else (action, _NO_PRICES)
        if isinstance(action, Plan):
            self._set_plan(action.arrays)
            choices, prices = _NO_CHOICES, _NO_PRICES
        flat = blank_price_features(self.slots) if is_priced else blank_features(self.slots)
        self.is_done = _env_step(self._run, self._tables, choices, prices, self._info, flat)
        arrays = (
            split_features(flat, self.slots, BATCH_WIDTH) if is_priced else split_features(flat, self.slots)
        )
        return arrays, self._info.to_dict()

    def observe(self) -> Observation:
        """It holds until the next step."""
        (_, size, waiting, *_), seen, machine = self._run.queues.counts.item(), self._run.seen, self._machine
        arrays = seen._replace(sequences=seen.sequences[:size], waiting=seen.waiting[:waiting])
        return Observation(
            arrays, self._run.queues.running[:size], self.priors, machine.traits, machine.max_depth
        )

    def _play(self, controller: Controller) -> None:
        self._samples = np.zeros((SAMPLES, BATCH_WIDTH), np.float32)
        if isinstance(controller, Rule):
            sizes, settings = zip(*sorted(controller.settings.items()), strict=True)
            _play(self._run, np.array(sizes), packed(*settings), _NO_NETWORK, self._samples)
        elif isinstance(controller, Network):
            _play(self._run, _NO_CHOICES, zeros(Setting, 0), controller.arrays, self._samples)
        else:
            while not _advance(self._run, controller.decide(self.observe()).arrays):
                pass

    @property
    def features_seen(self) -> Float32s:
        """[samples, features]: some of what a network saw of the batch, in the last load that it played."""
        seen: Float32s = self._samples[self._samples.any(1)]
        return seen

    def outcomes(self, controller: Controller, load: Load, drift: Drift) -> Array[Outcome]:
        """Of each request, as they stand once the last has arrived."""
        self._begin(load, drift, 0, controller, drains=False)
        self._play(controller)
        return self._run.outcomes

    def play(self, controller: Controller, load: Load, drift: Drift = Drift()) -> Totals:  # noqa: B008 (frozen)
        """A whole load. Under a rule or a network it stays in compiled code, and other threads can run."""
        self._begin(load, drift, 0, controller)
        self._play(controller)
        return self.finish()

    def finish(self) -> Totals:
        totals, rows = Totals(*self._run.totals.item()), self.observe().rows
        unfinished = self._run.table.take(rows)
        totals.decode_seconds -= float(
            self._run.machine.requests["first_catch_up"][rows] @ undelivered_share(unfinished)
        )
        return totals

    def latencies(self) -> tuple[Floats, Floats]:
        """After `play` of arrivals: each request's TTFT and TPOT."""
        first, last, sequences = (
            *(self._run.outcomes[name] for name in ("first_token_at", "ended_at")),
            self._run.table,
        )
        return first - sequences["arrival"], (last - first) / np.maximum(sequences["generated"] - 1, 1)

    def close(self) -> None:
        pass
