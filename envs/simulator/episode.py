"""The compiled twin, behind the interface of envs/episode.py."""

import ctypes
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrl.engine.core.acceptance import AcceptanceModel
from specrl.engine.core.observation import MovingAverages, Observation
from specrl.engine.core.plan import Controller, Plan
from specrl.engine.core.planner import SlackRule
from specrl.engine.core.scheduler import urgency
from specrl.engine.core.sequences import STATE, SequenceTable, States, new_state
from specrl.engine.costs.model import Floats, Ints, PassCost
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.agent import Agent, Network
from specrl.engine.policy.features import Arrays, blank_arrays
from specrl.engine.policy.rules import Rule
from specrl.engine.requests import Request
from specrl.envs.compiled.layout import PLAN, SETTING, SHARED, prelude
from specrl.envs.episode import BY_SLOT, EngineEpisode, Episode
from specrl.envs.reward import Tally
from specrl.envs.simulator.engine import (
    HIDDEN,
    Drift,
    Machine,
    OracleSetting,
    SimulatedObservation,
    Simulator,
)
from specrl.envs.workload.loads import Load, Totals
from specrl.kernels.cpu.build import build

# Without contraction, sums round as NumPy's do.
FLAGS = ("-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC")


@cache
def library() -> ctypes.CDLL | None:
    otherwise = "the compiled twin, so training and tuning are far slower"
    if built := build(Path(__file__).parents[1] / "compiled" / "twin.c", FLAGS, otherwise, prelude()):
        pointer = ctypes.c_void_p
        built.world_bytes.restype, built.world_start.argtypes = ctypes.c_int64, [pointer]
        built.world_step.argtypes, built.world_play.argtypes = [pointer] * 3, [pointer, pointer, ctypes.c_int]
    return built


def simulated_episode(machine: Machine, actions: Actions | None = None) -> Episode:
    """Compiled, where that can be had."""
    actions = actions or Actions(machine.max_depth)
    if machine.traits.feedback_delay <= 1 and (built := library()):
        return CompiledWorld(built, machine, actions)
    return EngineEpisode(Simulator(machine), actions)


class _Table(NamedTuple):
    """A load's requests, as they begin."""

    machine: Machine
    requests: Sequence[Request]
    states: States
    hidden: NDArray[np.void]


_recent_tables: deque[_Table] = deque(maxlen=32)  # tuning plays the same few loads many times


def _table_of(machine: Machine, requests: Sequence[Request]) -> _Table:
    """New recordings may not come from several threads at once."""
    for table in _recent_tables.copy():
        if table.machine is machine and table.requests is requests:
            return table
    states, hidden = [], []
    for request in requests:
        hidden.append(machine.secrets_of(request))
        assert request.recording
        lengths, targets = (
            (len(request.prompt_ids), request.params.max_tokens),
            (request.slo_ttft, request.slo_tpot),
        )
        states.append(new_state(0, *lengths, request.arrival or 0.0, request.recording.temperature, *targets))
    _recent_tables.appendleft(
        table := _Table(machine, requests, np.array(states, STATE), np.array(hidden, HIDDEN))
    )
    return table


def _rows_of(machine: Machine, load: Load) -> tuple[States, NDArray[np.void]]:
    """A held load gets enough of its cycle for a whole batch after its last step."""
    _, _, states, hidden = _table_of(machine, load.requests)
    count = len(states)
    if load.has_fixed_concurrency:
        most_tokens = load.tokens + load.concurrency * hidden["length"].max()
        count = count * math.ceil(most_tokens / hidden["length"].sum()) + load.concurrency
    order = np.arange(count) % len(states)
    states = states.take(order)
    states["id"], states["arrival"] = np.arange(count), states["arrival"] / load.speed
    return states, hidden.take(order)


class CompiledWorld:
    """Its cost model is the profile scaled by the measured ratios, where the engines fit one."""

    def __init__(self, built: ctypes.CDLL, machine: Machine, actions: Actions) -> None:
        self._library, self._machine, self.actions = built, machine, actions
        self.machine: Machine | None = machine
        self.slots, self.priors, self.is_done = machine.max_batch_size, machine.priors, False
        self.by_slot: Ints = np.zeros((len(BY_SLOT), self.slots), np.int64)
        self.luck: Floats = np.zeros(self.slots)
        self._memory = np.zeros(built.world_bytes(), np.uint8)
        self._shared = self._memory[: SHARED.itemsize].view(SHARED)
        self._tally, self._address = self._shared["tally"].view(float), self._memory.ctypes.data
        self._arrays, self._plan = blank_arrays(self.slots), np.zeros(1, PLAN)
        self._action = actions.sizes(self.slots)
        self._action_address = self._action.ctypes.data
        costs = machine.priors.costs
        self._curves = {"target": costs.target, "draft": costs.draft or costs.target}
        self._seconds = {name: _seconds_by_tokens(cost) for name, cost in self._curves.items()}

    def _begin(self, load: Load, drift: Drift, seed: int, actions: Actions) -> None:
        machine, shared, (states, hidden) = self._machine, self._shared, _rows_of(self._machine, load)
        replays, count = machine.shelf.replays, len(states)
        self._buffers: dict[str, NDArray[Any]] = replays._asdict() | {
            "states": states,
            "hidden": hidden,
            "first_catch_up": np.zeros(count),
            "waiting": np.zeros(count, np.int64),
            "batch_features": self._arrays["batch"],
            "mask": self._arrays["mask"],
            "sequence_features": self._arrays["sequences"],
            "by_slot": self.by_slot,
            "luck": self.luck,
        }
        self._memory[:], self.is_done = 0, False
        for name, buffer in self._buffers.items():
            shared[name] = buffer.ctypes.data
        for name, cost in self._curves.items():
            seconds, facts = (
                self._seconds[name],
                (cost.flops_per_token, cost.knee_tokens, cost.per_prompt_token, cost.block, cost.rereads),
            )
            shared[name] = seconds.ctypes.data, len(seconds) - 1, *cost.rates, *facts
        hit_rate, chances = self.priors.calibration.hit_rate, self.priors.chances.at_knots
        settings = {
            "constants": astuple(actions.constants),
            "averages": tuple(MovingAverages(hit_rate=hit_rate)),
            "traits": astuple(machine.traits),
            "drift": astuple(drift),
            "has_draft": self.priors.costs.draft is not None,
            "slots": self.slots,
            "max_depth": machine.max_depth,
            "concurrency": min(load.concurrency, self.slots),
            "held_tokens": load.tokens,
            "count": count,
            "seed": seed,
            "capacity": machine.capacity,
            "shown_capacity": machine.shown_capacity,
            "recorded_hit_rate": hit_rate,
            "recorded_chances": chances,
            "chances": chances,
        }
        for name, value in settings.items():
            shared[name] = value

    def start(self, load: Load, drift: Drift, seed: int) -> None:
        self._begin(load, drift, seed, self.actions)
        self._library.world_start(self._address)

    def arrays(self) -> Arrays:
        return {name: array.copy() for name, array in self._arrays.items()}

    def step(self, action: Ints | Plan) -> Tally:
        self._carry_out(action)
        batch_size, tokens, finished, lost, *measured = self._tally.tolist()
        return Tally(int(batch_size), int(tokens), int(finished), int(lost), *measured)

    def _carry_out(self, action: Ints | Plan) -> None:
        if isinstance(action, Plan):
            addresses = None, self._write_plan(action)
        else:
            self._action[:] = action
            addresses = self._action_address, None  # type: ignore[assignment]
        self.is_done = bool(self._library.world_step(self._address, *addresses))

    def _write_plan(self, plan: Plan) -> int:
        out = self._plan[0]
        for name in ("depths", "drafters", "floors", "worths"):
            if (values := getattr(plan, name)) is not None:
                out[name][: len(values)] = values
        for name in ("prefill_budget", "max_rounds", "min_confidence", "length_penalty"):
            out[name] = -1 if (value := getattr(plan, name)) is None else value
        out["trims"] = plan.worths is not None
        return self._plan.ctypes.data

    def observe(self) -> Observation:
        shared, machine, ledger = self._shared[0], self._machine, SequenceTable()
        ledger.states, now, pace = (
            self._buffers["states"],
            float(shared["now"]),
            MovingAverages(*shared["averages"].tolist()),
        )
        rows, queued = (
            shared["running"][: shared["size"]].copy(),
            self._buffers["waiting"][: shared["num_waiting"]],
        )
        states, costs = ledger.states[rows], self.priors.costs.scaled(pace.verify_ratio, pace.draft_ratio)
        outlook, drafts = machine.outlook(states, self._buffers["hidden"][rows])
        return SimulatedObservation(
            rows,
            states,
            outlook,
            urgency(ledger, queued, now, costs.target.per_prompt_token),
            self.priors,
            costs,
            AcceptanceModel(shared["chances"].copy()),
            pace,
            machine.max_depth,
            now,
            len(queued),
            float(shared["kv_use"]),
            bool(len(rows) < shared["concurrency"]),
            machine.traits,
            drafts=drafts,
        )

    def play(self, controller: Controller, load: Load, drift: Drift = Drift()) -> Totals:  # noqa: B008 (frozen)
        """Rules run wholly in C, which frees the interpreter for other threads."""
        actions = self.actions
        if isinstance(controller, Network | Agent | SlackRule):
            constants = getattr(controller, "actions", controller).constants  # type: ignore[union-attr]
            actions = replace(actions, constants=constants)
        self._begin(load, drift, 0, actions)
        if isinstance(controller, Rule | SlackRule):
            table = _settings_of(controller)
            self._library.world_play(self._address, table.ctypes.data, len(table))
        else:
            self._library.world_start(self._address)
            fits = isinstance(controller, Network | Agent) and controller.actions == actions
            fits &= getattr(controller, "slots", self.slots) == self.slots
            while not self.is_done:
                self._carry_out(controller.act(self.arrays()) if fits else controller.decide(self.observe()))  # type: ignore[attr-defined]
        return self._totals()

    def _totals(self) -> Totals:
        tokens, decode_seconds, wall_seconds, idle_seconds, finished, met = self._shared["totals"].item()
        rows = self._shared["running"][0, : self._shared["size"].item()]
        states = self._buffers["states"][rows]
        undelivered = states["tokens_left"] / (states["tokens_left"] + states["generated"])
        decode_seconds -= float(self._buffers["first_catch_up"][rows] @ undelivered)
        return Totals(int(tokens), decode_seconds, wall_seconds, idle_seconds, int(finished), int(met))

    def close(self) -> None:
        pass


def _seconds_by_tokens(cost: PassCost) -> Floats:
    seconds: Floats = cost.curve(np.arange(cost.tokens[-1] + 2))
    return seconds


def _settings_of(rule: Rule | SlackRule) -> NDArray[np.void]:
    rows = [
        (size, isinstance(setting, OracleSetting), *(math.nan if x is None else x for x in astuple(setting)))
        for size, setting in (sorted(rule.settings.items()) if isinstance(rule, Rule) else ())
    ]
    return np.array(rows, SETTING)
