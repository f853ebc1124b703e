"""The stages of `specrl train`: profile, record, tune the rules, PPO in the simulator, PPO live.

The command then runs the final check and writes the policy: see specrl/export/trained.py.
"""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from statistics import geometric_mean

from specrl.agents import ppo
from specrl.agents.curriculum import Curriculum
from specrl.agents.recording import record, recording_keeper
from specrl.agents.run import RECORDED_BY, TrainingRun
from specrl.agents.selection import EARLIER, GIVEN, Selection
from specrl.agents.tensorboard import Board
from specrl.agents.tuning import Tuner
from specrl.engine.core.observation import Priors
from specrl.engine.core.settings import Setting
from specrl.engine.costs.model import Costs
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.file import Exported, Policy, from_stored_form, stored_form
from specrl.engine.policy.names import SCHEDULING_RULES, RuleSpec
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import AUTO, OFF, Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.env import StepEnv
from specrl.envs.episode import EngineEpisode
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine

logger = logging.getLogger(__name__)

CHECKPOINTS = (0.25, 0.5, 0.75, 1.0)  # shares of pre-training at which the network is scored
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
        if not self.recipe.live_only:
            self.run.stage("record", self._record)
            self.machine = self.curriculum.build_simulator()
            self.run.stage("tune", self._tune)
            self._score_rules()
            with ppo.one_thread():
                self.run.stage("rehearse", self._pretrain)
        if self.engine:
            self.run.stage("live", self._train_live)

    def latest_policy(self) -> Policy:
        """The network of the last checkpoint."""
        return self._as_policy(ppo.network_in(self.state.network, self.actions))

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

    # The rules are baselines, candidates for export, and where PPO starts.

    def _tune(self) -> None:
        names = ["off", "fixed", "table", "auto"]
        if self.machine.traits.sees_logits:
            names += ["best-rule", *FOR_OTHER_ENGINES]
        deadline = math.inf if self.recipe.decisions else self.run.at(0.6 if self.engine else 0.4)
        task = self.curriculum.task
        tuners = dict.fromkeys(names, Tuner(task, deadline))
        if task.scenario.is_open:  # the rules that choose only depths are tuned for throughput
            tuners = dict.fromkeys(names, Tuner(task.for_throughput(), deadline))
            tuners |= dict.fromkeys(SCHEDULING_RULES, Tuner(task, deadline))
        for name, tuner in tuners.items():
            self._status(f"Tuning the rule {name} in the simulator")
            self.state.rules[name] = stored_form(tuner.tune(RuleSpec(name)))[0]
        if time.monotonic() > deadline:
            logger.warning("Time ran out while tuning, so the rules may be weak. Raise --minutes.")

    @property
    def rules(self) -> dict[str, Exported]:
        if self.recipe.live_only:  # there is no simulator to tune in
            depths = sorted({min(depth, self.recipe.max_depth) for depth in (2, 4)})
            return {
                "off": OFF,
                "auto": AUTO,
                **{f"fixed:{depth}": Rule({1: Setting(depth)}) for depth in depths},
            }
        return {name: from_stored_form(stored, {}) for name, stored in self.state.rules.items()}

    @property
    def actions(self) -> Actions:
        """The action space, whose choices are relative to the tuned `slack` rule, or else to `auto`."""
        start, rule = self.recipe.start and self.recipe.start.controller, self.rules.get("slack", AUTO)
        assert isinstance(rule, Rule) and rule.constants
        return start.actions if isinstance(start, Network) else Actions(self.recipe.max_depth, rule.constants)

    def _as_policy(self, controller: Exported) -> Policy:
        sees_logits = self.machine.traits.sees_logits
        return Policy(
            controller, self.machine.priors, self.recipe.max_depth, sees_logits, self.objective, self.about
        )

    def _score_rules(self) -> None:
        self._status("Scoring the rules on held-out texts")
        if self.curriculum.task.scenario.is_open:
            self.curriculum.centre_on(self.rules["slack"])
        self.selection = Selection(self.run, self.curriculum.held_out, self.curriculum.doubts)
        scored = {candidate["label"] for candidate in self.state.candidates}
        # The earlier policy goes first, since a better candidate takes its file.
        candidates = self.inherited(with_earlier=not scored)
        candidates |= {name: self._as_policy(rule) for name, rule in self.rules.items()}
        for label, policy in candidates.items():
            if label not in scored:
                self.selection.consider(label, policy)

    def inherited(self, *, with_earlier: bool) -> dict[str, Policy]:
        """The policy that a resumed run already has, and that of `--from`."""
        earlier = Policy.load(self.folder.policy) if with_earlier and self.folder.policy.exists() else None
        return {
            label: replace(
                self._as_policy(old.controller),
                summary={"draft_table": old.draft_table} if old.draft_table else {},
            )
            for label, old in ((EARLIER, earlier), (GIVEN, self.recipe.start))
            if old
        }

    # PPO, on specrl/Twin-v1 and then on specrl/Live-v1.

    def _learner(self, envs: Sequence[StepEnv], settings: ppo.Settings) -> ppo.Learner:
        seed, start = self.recipe.seed + self.run.decisions, self.recipe.start
        self.run.save()  # with the last learner's network
        learner = self.run.learner = ppo.Learner(envs, settings, seed, self.board.logger, self.board.notice)
        if self.state.network:
            learner.load_state(self.state.network)
        elif start and isinstance(start.controller, Network):
            learner.load_actor(start.controller)
        return learner

    def _consider(self, network: Network, label: str) -> None:
        scores = self.selection.consider(label, self._as_policy(network))
        means = {c["label"]: c["score"] for c in self.state.candidates if c["label"] in self.rules}
        group = f"twin_{'tokens_per_second' if self.objective == 'throughput' else self.objective}"
        self.board.compare(group, means | {"policy": geometric_mean(scores)}, self.run.decisions)
        task = self.curriculum.held_out
        if task.scenario.is_open:
            scores = (task := task.for_throughput()).scores(network)
        sizes = [load.concurrency for load in task.loads]
        self.board.record("twin_score_by_batch_size", dict(zip(sizes, scores, strict=True)))
        self.board.write_steps("twin", self.run.decisions)

    def _pretrain(self) -> None:
        recipe, state, task = self.recipe, self.state, self.curriculum.task
        envs = [
            StepEnv(SimulatedEpisode(self.machine, self.actions), task.texts, task.scenario, randomise=True)
            for _ in range(self.curriculum.scaled(32, 4, ppo.SIMULATED_ENVS))
        ]
        learner = self._learner(envs, ppo.IN_SIMULATION[self.objective])
        begin, end = time.monotonic(), self.run.at(0.76 if self.engine else 0.88)
        decided_before, done_before = state.twin_decisions, state.rehearsed
        while state.rehearsed < 1:
            self._status(f"Pre-training in the simulator: {state.twin_decisions:,} decisions")
            learner.update(progress := state.rehearsed)
            state.twin_decisions = decided_before + learner.decisions
            self.board.write_steps("twin", self.run.decisions)
            if recipe.decisions:
                reached = state.twin_decisions / recipe.decisions
            else:
                reached = done_before + (1 - done_before) * _share_gone(begin, end)
            if any(progress < point <= reached for point in CHECKPOINTS):
                self._consider(learner.network, f"PPO, {state.twin_decisions:,} decisions")
            state.rehearsed = min(1, reached)
            self.run.save_if_due()

    def _train_live(self) -> None:
        """PPO on the live engine, for at least one update."""
        assert self.engine is not None
        state, from_scratch = self.state, self.recipe.live_only
        begin, end, decided_before = (
            time.monotonic(),
            self.run.at(0.8 if from_scratch else 0.82),
            state.live_decisions,
        )
        self.engine.adopt(self.machine.priors)
        scenario, prompts = self.curriculum.live(held_out=False)
        episode = EngineEpisode(self.engine, self.actions)
        env, settings = ppo.live_setup(episode, prompts, scenario, end - begin, from_scratch)
        learner = self._learner([env], settings)
        while not learner.decisions or time.monotonic() < end:
            self._status(f"Training live: {state.live_decisions:,} decisions")
            learner.update(_share_gone(begin, end))
            state.live_decisions = decided_before + learner.decisions
            state.live_updates += 1
            self.board.write_steps("live", self.run.decisions)
            self.run.save_if_due()
        env.close()
        if not from_scratch:
            self._consider(learner.network, "live")


def _share_gone(begin: float, end: float) -> float:
    return (time.monotonic() - begin) / max(end - begin, 1e-9)
