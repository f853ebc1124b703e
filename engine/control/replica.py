"""A server's side of the control folder. A thread of its own does all of it, since a disk can hang."""

import itertools
import logging
import os
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from specrl.engine.control.arms import load_controller
from specrl.engine.control.comparison import Comparison, Sums, Tally
from specrl.engine.control.folder import ControlFolder
from specrl.engine.control.heartbeat import Description, Heartbeat, Shadowed, running_comparison
from specrl.engine.control.logs import Log
from specrl.engine.control.state import Choice, State, Trial, new_id
from specrl.engine.control.stretches import Arm
from specrl.engine.control.switchback import MOST_PAIRS, Orders, Pair, Switchback
from specrl.engine.core.plan import is_sound
from specrl.engine.errors import InputError
from specrl.engine.metrics import BaseMetrics
from specrl.engine.policy.file import Policy
from specrl.engine.policy.network import NUM_OUTPUTS, Network

CONTROL_VARIABLE = "SPECRL_CONTROL"
POLL_SECONDS, HEARTBEAT_SECONDS, LOG_SECONDS = 0.25, 1.0, 5.0
LEASE_SECONDS = 120.0  # a trainer's trial ends if it has not written the state for this long
MOST_LOG_BYTES = 2**28  # in the folder; beyond it servers stop exploring, until a trainer takes the logs
LAST_WRITE_SECONDS = 5.0  # how long a shutdown waits for the disk


class Replica:
    """Nothing here raises. Whatever goes wrong is logged once and shown, and the controller stays."""

    def __init__(
        self,
        path: Path,
        switchback: Switchback,
        describe: Callable[[], Description],
        metrics: BaseMetrics,
        logger: logging.Logger = logging.getLogger(__name__),  # noqa: B008 (a logger is a singleton)
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._folder, self._switchback, self._describe = ControlFolder(path), switchback, describe
        self._metrics, self._logger, self._clock = metrics, logger, clock
        host = re.sub(r"[^\w.-]", "_", socket.gethostname())
        self.name = f"{host}-{os.getpid()}-{new_id()[:4]}"
        self._state = self._followed = State()  # the last that was read, and the last that could be loaded
        self._orders = Orders()  # for `_followed`; the switchback's lack the trial while that is held
        self._tally, self._shadowed = Tally(), Shadowed()
        self._comparison: Comparison | None = None  # of all servers
        self._unlogged: deque[Pair] = deque(maxlen=MOST_PAIRS)
        self._log_numbers = itertools.count()
        self._problems: dict[str, str] = {}  # by chore
        self._cause_to_give_up: str | None = None
        self._changed_at = self._logged_at = clock()
        self._beaten_at = -HEARTBEAT_SECONDS
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="control", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(LAST_WRITE_SECONDS)

    def _run(self) -> None:
        self.sync()
        while not self._closing.is_set():
            self._closing.wait(POLL_SECONDS)
            self.sync()

    def sync(self) -> None:
        """One round of the thread's work."""
        now, state, orders = self._clock(), self._state, self._switchback.orders
        self._try("pairs", self._collect)
        self._try("state", self._read_state)
        if self._cause_to_give_up:
            self._problems["server"] = self._cause_to_give_up
        is_due = abs(now - self._beaten_at) >= HEARTBEAT_SECONDS or self._closing.is_set()
        if self._state != self._followed and (is_due or self._state != state):
            self._try("controller", self._follow)
        self._give_orders(now)
        if abs(now - self._logged_at) >= LOG_SECONDS or self._closing.is_set():
            self._logged_at = now
            self._try("logs", self._write_logs)
        if is_due or self._state != state or self._switchback.orders is not orders:
            self._beaten_at = now
            self._try("heartbeat", lambda: self._folder.write_heartbeat(self._heartbeat()))
            self._try("metrics", self._show)

    def _try(self, chore: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if chore not in self._problems:
                self._logger.error("Serving goes on as it is, despite the control folder. %s", error)
            self._problems[chore] = str(error)
        else:
            self._problems.pop(chore, None)

    def _read_state(self) -> None:
        if (state := self._folder.read_state()) is None and self._state.revision:
            raise InputError(f"{self._folder.state_file} is gone. `specrl rollout set` writes a new one.")
        if state and state != self._state:
            self._state, self._changed_at = state, self._clock()
        if self._state == self._followed:
            self._problems.pop("controller", None)

    def _arm(self, choice: Choice) -> tuple[Arm, Network | None]:
        controller = load_controller(choice, self._folder, self._describe())
        inner = controller.controller if isinstance(controller, Policy) else controller
        arm = Arm(str(choice), self._switchback.guarded(controller) if controller else None)
        return arm, inner if isinstance(inner, Network) else None

    def give_up(self, cause: str) -> None:
        """From any thread: the server no longer asks its switchback. Heartbeats go on, and say so."""
        self._cause_to_give_up = cause

    def _follow(self) -> None:
        """If a load raises, `_followed` is left with the baseline that runs, and no revision."""
        state, followed = self._state, self._followed
        if (state.baseline, state.trial) != (followed.baseline, followed.trial):
            self._followed, self._orders = State(followed.baseline), Orders(self._orders.baseline)
            self._tally, self._shadowed, self._comparison = Tally(), Shadowed(), None
            self._switchback.shadowed.clear()
            if state.baseline != followed.baseline:
                baseline = self._arm(state.baseline)[0] if state.baseline else None
                self._followed, self._orders = State(state.baseline), Orders(baseline)
                self._logger.info("specrl: now running %s.", (baseline or self._switchback.own).name)
            if state.trial:
                self._orders = Orders(self._orders.baseline, state.trial, *self._candidate(state.trial))
        self._followed = state

    def _candidate(self, trial: Trial) -> tuple[Arm, Network | None]:
        arm, network = self._arm(trial.candidate)
        if arm.guard:  # or a slow candidate would be measured as plain decoding, and never lose
            arm.guard.allows_slowness = True
        if trial.mode != "explore":
            return arm, None
        if not network or list(map(len, trial.noise)) != [NUM_OUTPUTS] * 2:
            raise InputError("This server cannot explore that network. Give it the trainer's specrl version.")
        return arm, network

    def _give_orders(self, now: float) -> None:
        orders, trial = self._orders, self._orders.trial
        is_held = trial and (
            self._tally.is_stopped
            or (trial.trainer and now - self._changed_at > LEASE_SECONDS)
            or (trial.mode == "explore" and "logs" in self._problems)
        )
        given = self._switchback.orders
        if not is_held:
            self._switchback.orders = orders
        elif given.trial or given.baseline is not orders.baseline:
            self._switchback.orders = Orders(orders.baseline)

    def _collect(self) -> None:
        pairs, trial, tally = self._switchback.pairs, self._orders.trial, self._tally
        while pairs:
            if (pair := pairs.popleft()).trial.mode == "explore":
                self._unlogged.append(pair)
            elif pair.trial == trial:
                self._tally += _tally_of(pair)
        if not (trial and (candidate := self._orders.candidate)):
            return
        if trial.mode == "shadow":
            self._shadow(candidate)
        elif trial.mode == "compare" and not tally.is_stopped:
            has_failed = bool(candidate.guard and candidate.guard.reason in ("error", "nonsense"))
            self._tally += Tally(is_stopped=has_failed)
            if self._tally != tally:
                self._judge()

    def _judge(self) -> None:
        others = [beat for beat in self._folder.read_heartbeats() if beat.server != self.name]
        self._comparison = running_comparison(self._followed, [*others, self._heartbeat()])
        if self._comparison and self._comparison.verdict == "loses":
            self._tally += Tally(is_stopped=True)
            self._logger.warning("specrl: %s", self._comparison)

    def _shadow(self, candidate: Arm) -> None:
        waiting, sums = self._switchback.shadowed, self._shadowed
        for observation, depths in [waiting.popleft() for _ in range(len(waiting))]:
            sums.steps += 1
            try:
                planned = 0 * depths + observation.max_depth
                if candidate.guard:
                    plan = candidate.guard.controller.decide(observation)
                    planned = plan.depths
                    if not is_sound(plan, len(observation)):
                        raise ValueError("its plan makes no sense")
            except Exception:
                sums.errors += 1
                continue
            sums.differing += bool((planned != depths).any())
            sums.sequences += len(depths)
            sums.baseline_depth += int(depths.sum())
            sums.candidate_depth += int(planned.sum())

    def _write_logs(self) -> None:
        """Pairs wait in memory until a write succeeds."""
        if not self._unlogged and "logs" not in self._problems:
            return
        size = 0
        for path in self._folder.logs.glob("*.safetensors"):
            with suppress(FileNotFoundError):  # the trainer has just taken it
                size += path.stat().st_size
        if size > MOST_LOG_BYTES:
            raise InputError(f"{self._folder.logs} is full. `specrl train --attach` takes the logs from it.")
        while self._unlogged:
            pairs = list(next(itertools.groupby(self._unlogged, lambda pair: pair.trial.id))[1])
            Log.of(pairs).save(self._folder.logs / f"{self.name}-{next(self._log_numbers):08}.safetensors")
            for _ in pairs:
                self._unlogged.popleft()

    def _heartbeat(self) -> Heartbeat:
        baseline, trial = self._orders.baseline or self._switchback.own, self._orders.trial
        return Heartbeat(
            self.name,
            self._clock(),
            not self._closing.is_set(),
            self._describe(),
            baseline.name,
            self._followed.baseline,
            "" if self._cause_to_give_up else self._followed.revision,
            trial.id if trial else None,
            self._tally,
            self._shadowed,
            self._switchback.fallback,
            tuple(self._problems.values()),
        )

    def _show(self) -> None:
        orders, baseline = self._switchback.orders, self._followed.baseline
        trial = (orders.trial.mode, str(orders.trial.candidate)) if orders.trial else None
        if orders.trial and orders.network:  # its hash changes with each update, which would flood the page
            trial = orders.trial.mode, orders.trial.candidate.name
        self._metrics.show_controllers(self._switchback.baseline.name, trial)
        self._metrics.show_gain("baseline", baseline.proof if baseline else None)
        self._metrics.show_gain("candidate", self._comparison)
        self._metrics.show_control(problems=len(self._problems), is_stopped=self._tally.is_stopped)


def _tally_of(pair: Pair) -> Tally:
    _, candidate, baseline, _ = pair
    shares = Sums()
    if candidate.finished and baseline.finished:
        shares = Sums.of(candidate.met / candidate.finished, baseline.met / baseline.finished)
    return Tally(Sums.of(baseline.cost, candidate.cost), shares)
