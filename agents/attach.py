"""`specrl train --attach`: servers explore, PPO learns from their logs, and only a comparison promotes."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from specrl.agents.checkpoint import Checkpoint, RunFolder
from specrl.agents.log_learner import SETTINGS, LoggedPair, LogLearner, pairs_in
from specrl.agents.tensorboard import Board
from specrl.engine.control.comparison import Comparison
from specrl.engine.control.fleet import Fleet
from specrl.engine.control.heartbeat import Description
from specrl.engine.control.logs import Log
from specrl.engine.control.replica import LEASE_SECONDS
from specrl.engine.control.state import Choice, Mode, State, Trial, new_id
from specrl.engine.core.observation import Priors
from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically
from specrl.engine.policy.auto import auto
from specrl.engine.policy.file import Policy
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import PLANNER, Rule

logger = logging.getLogger(__name__)

EXPLORING_SHARE = 0.2  # of a server's time
MOST_COST = 0.015  # of its speed; a network that has lost explores on a smaller share
ROUND_UPDATES = 12  # between comparisons
MOST_PAIRS = 300  # of a comparison; a gain that is still unclear then is too small to wait for
LAST_SHARE = 0.25  # of the time, kept for comparing what the last updates made
RENEWAL_SECONDS = LEASE_SECONDS / 4


class TakenOverError(InputError):
    """Somebody else has changed the control folder, and the trainer gives way."""


def network_of(controller: object) -> Network | None:
    """One that decides as the controller does, if there is one."""
    controller = controller.controller if isinstance(controller, Policy) else controller
    if isinstance(controller, Rule) and controller.constants:
        return Network.untrained().with_constants(controller.constants, has_targets=False)
    return controller if isinstance(controller, Network) else None


class AttachedTraining:
    """Call `start`, `poll` until it says that the time is up, and `stop`. It is saved at every change."""

    def __init__(
        self, fleet: Fleet, run: RunFolder, state: Checkpoint, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._fleet, self._run, self._state, self._clock = fleet, run, state, clock
        self._kept = state.attached  # what a resumed run needs beside the network
        self._kept.setdefault("id", new_id())
        self._began = clock() - state.spent_seconds
        self._renewed_at = clock()
        self._rng = np.random.default_rng([state.options["seed"], state.live_updates])
        self._pairs: list[LoggedPair] = []
        self._trial: Trial | None = None
        self._server = self._one_server()
        self._require_own(fleet.state())
        self._board = Board(run.tensorboard)

    def _one_server(self) -> Description:
        servers = [beat.description for beat in self._fleet.servers()]
        if not servers:
            raise InputError(
                f"No server is running with the control folder {self._fleet.folder.path}. "
                "Start one with `specrl serve --control DIR`, or vLLM with SPECRL_CONTROL=DIR."
            )
        if len({tuple(str(s.about.get(key)) for key in ("engine", "target", "draft")) for s in servers}) > 1:
            raise InputError("These servers differ in engine or models. Give each kind its own folder.")
        return servers[0]

    @property
    def progress(self) -> float:
        return float((self._clock() - self._began) / (60 * self._state.options["minutes"]))

    @property
    def comparisons(self) -> list[Comparison]:
        return [Comparison.from_json(stored) for stored in self._kept.get("comparisons", [])]

    @property
    def doing(self) -> str:
        if self._trial and self._trial.mode == "compare":
            return str(self._fleet.comparison(self._fleet.state()))
        pairs = f"{len(self._pairs)} of {SETTINGS.groups} pairs of stretches"
        return f"Exploring: {pairs} for update {self._state.live_updates + 1}"

    def _baseline_network(self) -> Network | None:
        baseline = self._fleet.state().baseline
        if baseline and baseline.digest:
            return network_of(self._fleet.folder.load(baseline.digest))
        names = {baseline.name} if baseline else {beat.controller for beat in self._fleet.servers()}
        return auto() if names == {"auto"} else network_of(PLANNER) if names == {"planner"} else None

    def start(self, given: Network | None = None) -> None:
        """A network that is not the baseline's is compared first, as it may win untrained."""
        self._board.write_settings("attached", asdict(SETTINGS) | {"exploring_share": EXPLORING_SHARE})
        if self._state.network:
            self._learn_from(self._state.latest_network)
        else:
            baseline = None if given else self._baseline_network()
            self._learn_from(given or baseline or auto())
            self._kept |= {"uncompared": 0 if baseline else ROUND_UPDATES, "share": EXPLORING_SHARE}
            self._forget_pairs()
        trial = self._fleet.state().trial
        if trial and trial.id == self._kept.get("trial"):  # it was killed, and goes on where it was
            self._trial = trial
            self._write(lambda state: state)
        else:
            self._next()
        self._pairs = [pair for path in self._logs.glob("*.safetensors") for pair in self._pairs_in(path)]

    def _learn_from(self, network: Network) -> None:
        self._learner = LogLearner(network, SETTINGS, int(self._rng.integers(2**31)), self._board.logger)

    def _forget_pairs(self) -> None:
        """The network has changed. `hashes` are of the files in which it has since gone to the servers."""
        self._pairs, self._kept["hashes"] = [], []
        self._kept["networks"] = self._kept.get("networks", 0) + 1

    def is_promoted(self, state: State) -> bool:
        """Whether the baseline is this run's last promotion."""
        return str(state.baseline) == self._kept.get("promoted")

    def poll(self) -> bool:
        assert self._trial
        servers = self._fleet.servers()
        if servers and all(beat.problems and not beat.revision for beat in servers):
            raise InputError(f"No server can take part. {servers[0].problems[0]}")
        self._take_logs()
        state = self._require_own(self._fleet.state())
        if self._trial.mode == "compare":
            comparison = self._fleet.comparison(state)
            assert comparison
            deadline = 1 if self._state.live_updates else LAST_SHARE  # the first must leave time to learn
            is_spent = comparison.tally.costs.count >= MOST_PAIRS or self.progress >= deadline
            if comparison.verdict != "undecided" or is_spent:
                self._conclude(comparison)
        elif len(self._pairs) >= SETTINGS.groups:
            self._update()
        elif self._is_comparison_due:
            self._next()
        if self._clock() - self._renewed_at > RENEWAL_SECONDS:
            self._write(lambda state: state)
            self._save()
        return self.progress < 1 or self._trial.mode == "compare"

    @property
    def _is_comparison_due(self) -> bool:
        least = 1 if self.progress > 1 - LAST_SHARE else ROUND_UPDATES
        return bool(self._kept["uncompared"] >= least) and self.progress < 1

    def _policy(self) -> Policy:
        server = self._server
        limits = server.max_depth, server.traits.sees_logits
        return Policy(self._learner.network, Priors(server.costs), *limits, about=server.about)

    def _next(self) -> None:
        """Start the trial that comes next, with the network as it now is."""
        mode: Mode = "compare" if self._is_comparison_due else "explore"
        candidate, last = self._fleet.folder.store(self._policy(), self._run.path.resolve().name), self._trial
        is_promoted = self.is_promoted(self._fleet.state())
        trial = Trial(mode, candidate, trainer=self._kept["id"], follows_promotion=is_promoted)
        if mode == "explore":
            trial = replace(trial, share=self._kept["share"], noise=self._learner.noise)
        self._kept |= {"trial": trial.id, "hashes": [*self._kept["hashes"], candidate.digest]}
        self._save()  # first, so that servers never follow a run that cannot be resumed
        state = self._write(lambda state: replace(state, trial=trial))
        self._trial = trial
        self._discard(last, state)

    def _discard(self, trial: Trial | None, state: State) -> None:
        """Its candidate's file, unless the state still names that."""
        named = [state.baseline, *state.earlier, state.trial and state.trial.candidate]
        if trial and (digest := trial.candidate.digest) and digest not in {c and c.digest for c in named}:
            self._fleet.folder.policy_file(digest).unlink(missing_ok=True)

    def _update(self) -> None:
        pairs, state = self._pairs[: SETTINGS.groups], self._state
        self._learner.update(pairs, self.progress)
        state.live_updates += 1
        self._kept["uncompared"] += 1
        self._forget_pairs()
        self._board.record("live", {"reward": np.mean([pair.scores for pair in pairs])})
        self._board.logger.dump(state.live_decisions)
        self._next()

    def _conclude(self, comparison: Comparison) -> None:
        assert self._trial
        logger.info("%s", comparison)
        low, high = comparison.speedup_interval or (np.nan, np.nan)
        figures = {"speedup": comparison.speedup or np.nan, "speedup_low": low, "speedup_high": high}
        if met := comparison.shares_met:
            figures["share_met_gain"] = met[1] - met[0]
        self._board.record("comparison", figures | {"promoted": comparison.verdict == "wins"})
        self._board.logger.dump(self._state.live_decisions)
        self._kept["share"] = EXPLORING_SHARE
        if comparison.verdict == "wins":
            self._promote(replace(self._trial.candidate, proof=comparison))
        elif comparison.verdict == "loses" and (baseline := self._baseline_network()):
            self._learn_from(baseline)
            self._forget_pairs()
        elif (loss := 1 - (comparison.speedup or 1)) > 0:
            self._kept["share"] = min(EXPLORING_SHARE, MOST_COST / loss)
        self._kept.setdefault("comparisons", []).append(asdict(comparison))
        self._kept["uncompared"] = 0
        self._next()

    def _promote(self, choice: Choice) -> None:
        assert choice.digest
        write_atomically(self._run.policy, self._fleet.folder.policy_file(choice.digest).read_bytes())
        self._kept["promoted"] = str(choice)
        self._save()
        self._write(lambda state: state.with_baseline(choice))
        self._trial = None

    def _require_own(self, state: State) -> State:
        trial = state.trial
        if self._trial and not (trial and trial.id == self._trial.id):
            raise TakenOverError("The control folder was changed or removed, so training has stopped.")
        if trial and trial.trainer != self._kept["id"] and not self._fleet.has_lapsed(state):
            who = "Another trainer" if trial.trainer else "`specrl rollout`"
            raise InputError(f"{who} is trying {trial.candidate} on these servers. Stop that first.")
        return state

    def _write(self, edit: Callable[[State], State]) -> State:
        self._renewed_at = self._clock()
        return self._fleet.change(lambda state: edit(self._require_own(state)))

    def _save(self) -> None:
        self._state.spent_seconds = self._clock() - self._began
        self._state.keep(self._learner.network)
        self._run.save_checkpoint(self._state)

    @property
    def _logs(self) -> Path:
        """Of the present network."""
        return self._run.logs / f"{self._kept['networks']:05}"

    def _pairs_in(self, path: Path) -> list[LoggedPair]:
        return pairs_in(Log.load(path), self._rng)

    def _take_logs(self) -> None:
        """Each moves to the run folder, and leaves the control folder only once it is there."""
        for path in sorted(self._fleet.folder.logs.glob("*.safetensors")):
            try:
                log: Log | None = Log.load(path)
            except InputError:
                logger.warning("%s is damaged. It is kept in %s, and not used.", path, self._run.logs)
                log = None
            is_current = log and log.policy in self._kept["hashes"]
            folder = self._logs if is_current else self._run.logs / "unused"
            is_new = not (folder / path.name).exists()
            write_atomically(folder / path.name, path.read_bytes())
            path.unlink()
            if log and is_current and is_new:
                self._pairs += pairs_in(log, self._rng)
                self._state.live_decisions += int(log.batch_sizes.sum())

    def stop(self) -> None:
        """End the trial, unless somebody else has. The baseline stays."""
        self._board.close()
        if self._trial:
            self._save()
            trial = self._fleet.state().trial
            if trial and trial.id == self._trial.id:
                self._discard(trial, self._write(lambda state: replace(state, trial=None)))
