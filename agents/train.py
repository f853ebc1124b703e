"""The stages of `specrl train`: profile, record, tune the rules, PPO in the simulator, PPO live.

The command then runs the final check and writes the policy: see specrl/export/trained.py.
"""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from statistics import mean

from specrl.agents.curriculum import Curriculum
from specrl.agents.gains import Gain
from specrl.agents.learning import Learning
from specrl.agents.live import LiveSource
from specrl.agents.ppo import one_thread
from specrl.agents.recording import record, recording_keeper
from specrl.agents.run import RECORDED_BY, TrainingRun
from specrl.agents.selection import AUTO, EARLIER, GIVEN, TUNED, Selection
from specrl.agents.tensorboard import Board
from specrl.agents.tuning import Tuner
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Controller
from specrl.engine.core.settings import Setting
from specrl.engine.costs.model import Costs
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.auto import auto
from specrl.engine.policy.file import Exported, Policy, from_stored_form, stored_form
from specrl.engine.policy.names import SCHEDULING_RULES, RuleSpec
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import OFF, PLANNER, Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.simulator.machine import Machine

logger = logging.getLogger(__name__)

LEARNED_BY = 0.84  # of the budget; the rest is for the final check
LIVE_SHARES = (0.25, 0.7)  # of the time for PPO, where steps are slow and where they are fast
FOR_OTHER_ENGINES = ("lookup", "confidence")  # rules that are tuned so that `specrl export` can offer them


class Training:
    """Trains from a live engine and requests, from recordings, or from both."""

    def __init__(
        self,
        run: TrainingRun,
        engine: LiveEngine | None,
        requests: Sequence[Request] = (),
        given: RecordingSet | None = None,
    ) -> None:
        self.run, self._status, self.engine = run, run.status, engine
        self.recipe, self.folder, self.state = run.recipe, run.folder, run.state
        self._requests, self._given, self.objective = requests, given, run.recipe.scenario.objective
        self._insists_on_live = run.recipe.live_only  # or once time has been set aside for it
        if engine:
            self.about = engine.describe() | {"traits": asdict(engine.traits)}
        elif given:
            self.about = given.about

    @contextmanager
    def started(self) -> Iterator[None]:
        """Keeps the TensorBoard log open, and saves a checkpoint at the start and on Ctrl-C."""
        self.run.save()
        self.board = Board(self.folder.tensorboard)
        try:
            yield
        except KeyboardInterrupt:
            self.run.save()
            raise
        finally:
            self.board.close()

    def learn(self) -> None:
        """Runs each stage that is not finished yet. Call it inside `started`."""
        self.run.stage("profile", self._profile)
        self._adopt_profile()
        self._learning = Learning(self.run, self.curriculum, self.board)
        if self.recipe.live_only:
            self.selection = Selection(self.run, self.curriculum.doubts)
            self._skip("--live-only has no simulator", "tuning", "offline")
            if not self.state.chosen:
                self.selection.offer(*next(iter(self._untrained().items())), None)
        else:
            self.run.stage("record", self._record)
            self.machine = self.curriculum.build_simulator()
            self.run.stage("tune", self._tune)
            self._score_starts()
            with one_thread():
                self.run.stage("rehearse", self._train_offline)
        if self.engine:
            self.run.stage("live", self._train_live)
        else:
            self._skip("--simulate loads no model", "live")

    # Measure the machine, and the drafters' acceptance.

    def _profile(self) -> None:
        self._status("Profiling the engine")
        if self.engine:
            self.state.costs = self.engine.profile(min(3 * self.recipe.minutes, 50)).to_json()
        elif self._given:
            self.state.costs = self._given.costs.to_json()

    def _adopt_profile(self) -> None:
        self.costs = Costs.from_json(self.state.costs or {})
        self.curriculum = Curriculum(self.run, self.costs, self._requests)
        if engine := self.engine:
            engine.adopt(Priors(self.costs))
            self.machine = Machine(engine.priors, engine.max_batch_size, engine.max_depth, engine.traits)

    def _record(self) -> None:
        empty = RecordingSet([], self.costs, self.about)
        if self._given:
            recording_keeper(self.run, empty)(dict(enumerate(self._given.recordings)))
        elif self.engine:
            record(self.run, self.engine, self._requests, empty, self.run.until(RECORDED_BY))

    # The rules are baselines, and PPO may start from the constants of `slack`.

    def _tune(self) -> None:
        names = ["off", "fixed", "table", "planner"]
        if self.machine.traits.sees_logits:
            names += ["best-rule", *FOR_OTHER_ENGINES]
        deadline = math.inf if self.recipe.decisions else self.run.at(0.6 if self.engine else 0.4)
        task = self.curriculum.task
        tuners = dict.fromkeys([*names, "slack"], Tuner(task, deadline))
        if task.scenario.is_open:  # the rules that choose only depths are tuned for throughput
            tuners = dict.fromkeys(names, Tuner(task.for_throughput(), deadline))
            tuners |= dict.fromkeys(SCHEDULING_RULES, Tuner(task, deadline))
        for name, tuner in tuners.items():
            if name in self.state.rules:  # from before --resume
                continue
            self._status(f"Tuning the rule {name} in the simulator")
            self.state.rules[name] = stored_form(tuner.tune(RuleSpec(name)))[0]
        if time.monotonic() > deadline:
            logger.warning("Time ran out while tuning, so the rules may be weak. Raise --minutes.")

    @property
    def rules(self) -> dict[str, Controller]:
        """With `auto`: all that the policy is compared with."""
        if self.recipe.live_only:  # there is no simulator to tune in
            depths = sorted({min(depth, self.recipe.max_depth) for depth in (2, 4)})
            fixed = {f"fixed:{depth}": Rule({1: Setting(depth)}) for depth in depths}
            return {"off": OFF, AUTO: auto(), "planner": PLANNER, **fixed}
        tuned: dict[str, Controller] = {name: from_stored_form(s, {}) for name, s in self.state.rules.items()}
        return tuned | {AUTO: auto()}

    def _as_policy(self, controller: Exported) -> Policy:
        sees_logits = self.machine.traits.sees_logits
        return Policy(
            controller, self.machine.priors, self.recipe.max_depth, sees_logits, self.objective, self.about
        )

    def _untrained(self) -> dict[str, Policy]:
        """What a resumed run already has, the policy of `--from`, and `auto`. The first is the default."""
        has_earlier = self.state.chosen in (None, EARLIER) and self.folder.policy.exists()
        inherited = {
            label: replace(
                self._as_policy(old.controller),
                summary={"draft_table": old.draft_table} if old.draft_table else {},
            )
            for label, old in (
                (EARLIER, has_earlier and Policy.load(self.folder.policy)),
                (GIVEN, self.recipe.start),
            )
            if old
        }
        return inherited | {AUTO: self._as_policy(auto())}

    def _score_starts(self) -> None:
        """PPO will start from the network among them that scores best."""
        self._status("Scoring `auto` and the tuned constants on held-out texts")
        curriculum, slack = self.curriculum, self.rules["slack"]
        assert isinstance(slack, Rule) and slack.constants
        curriculum.centre_on(slack)
        self.selection = selection = Selection(self.run, curriculum.doubts)
        selection.simulate(curriculum.held_out, curriculum.scaled(6, 3, 40))
        has_targets = curriculum.task.scenario.has_targets(curriculum.task.texts)
        tuned = auto().with_constants(slack.constants, has_targets=has_targets)
        starts = self._untrained() | {TUNED: self._as_policy(tuned)}
        for label, policy in starts.items():
            if not selection.scores_of(label):
                selection.consider(label, policy)
        if selection.scores_of(chosen := str(self.state.chosen)):  # after --resume it can be PPO's
            starts.setdefault(chosen, selection.held)
        networks = {label: p.controller for label, p in starts.items() if isinstance(p.controller, Network)}
        best = max(networks, key=lambda label: mean(selection.scores_of(label)))
        self._start = best, networks[best]
        self._note_simulated("tuning", TUNED, AUTO)

    # PPO, and what each stage added.

    def _skip(self, reason: str, *stages: str) -> None:
        self.state.gains |= {stage: {"skipped": reason} for stage in stages}

    def _note(self, stage: str, gain: Gain, over: str) -> None:
        measure = "return" if self.recipe.reward else self.objective
        described = {
            "over": over,
            "measure": measure,
            "simulated": stage != "live",
            "is_clear": gain.is_clear,
        }
        self.state.gains[stage] = gain._asdict() | described

    def _note_simulated(self, stage: str, label: str, over: str) -> None:
        gain = Gain.of(*map(self.selection.scores_of, (label, over)))
        self._note(stage, gain, over)

    def _live_source(self, share: float = 1.0) -> LiveSource:
        """For this share of the time that PPO has left."""
        assert self.engine is not None
        self.engine.adopt(self.machine.priors)
        scenario, prompts = self.curriculum.live(held_out=False)
        seconds = share * self.run.until(LEARNED_BY)
        return LiveSource(self.engine, prompts, scenario, seconds, self.recipe.reward, self.board.notice)

    def _train_offline(self) -> None:
        if not self.selection.scores_of(self.state.chosen):  # it won live, so only live PPO can better it
            return
        end = self.run.at(LEARNED_BY)
        if self.engine and (source := self._live_source(LIVE_SHARES[1])).can_learn:
            self._insists_on_live = True
            end -= LIVE_SHARES[source.is_fast] * self.run.until(LEARNED_BY)
        over, start = self._start
        network = self._learning.offline(start, self.rules, end)
        label = f"offline PPO ({self.state.twin_decisions:,} decisions)"
        self.selection.consider(label, self._as_policy(network))
        self._note_simulated("offline", label, over)

    def _train_live(self) -> None:
        """From what the policy file holds, which it replaces only by winning a live trial."""
        source, held, over = self._live_source(), self.selection.held, str(self.state.chosen)
        if not (source.can_learn or self._insists_on_live):
            self._skip("too few requests would arrive in the time (raise --minutes)", "live")
            return
        start = held.controller if isinstance(held.controller, Network) else auto()
        network, gain = self._learning.live(source, start, held.controller)
        self.selection.offer(
            f"live PPO ({self.state.live_decisions:,} decisions)", self._as_policy(network), gain
        )
        self._note("live", gain, over)
