"""`specrl train`, from top to bottom: profile, record, tune the rules, PPO in the twin, PPO live, check."""

import logging
import math
import time
from collections.abc import Sequence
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
from specrl.engine.core.planner import AUTO, SlackRule
from specrl.engine.costs.model import Costs
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.agent import Network
from specrl.engine.policy.file import Exported, Policy, from_stored_form, stored_form
from specrl.engine.policy.rules import OFF, SCHEDULING_RULES, Rule, RuleSpec, Setting
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.env import StepEnv
from specrl.envs.episode import EngineEpisode
from specrl.envs.simulator.engine import Machine
from specrl.envs.simulator.episode import simulated_episode
from specrl.export.trained import FOR_OTHER_ENGINES, Export, Result

logger = logging.getLogger(__name__)

CHECKPOINTS = (0.25, 0.5, 0.75, 1.0)  # where in the rehearsal the network is scored


class Training:
    """Give it a live engine and requests, or recordings, or both."""

    def __init__(
        self,
        run: TrainingRun,
        engine: LiveEngine | None,
        requests: Sequence[Request] = (),
        given: RecordingSet | None = None,
    ) -> None:
        self._run, self._status, self.engine = run, run.status, engine
        self.recipe, self.folder, self.state = run.recipe, run.folder, run.state
        self._requests, self._given, self.objective = requests, given, run.recipe.scenario.objective
        if engine:
            self.about = engine.describe() | {"traits": asdict(engine.traits)}
        elif given:
            self.about = given.about

    def run(self) -> Result:
        self._run.save()
        self.board = Board(self.folder.tensorboard)
        try:
            self._run.stage("profile", self._profile)
            self._adopt_profile()
            if not self.recipe.live_only:
                self._run.stage("record", self._record)
                self.machine = self.curriculum.build_twin()
                self._run.stage("tune", self._tune)
                self._score_rules()
                with ppo.one_thread():
                    self._run.stage("rehearse", self._rehearse)
            if self.engine:
                self._run.stage("live", self._train_live)
            export = Export(self._run, self.curriculum, self.engine, self.rules, self.board)
            if not self.recipe.live_only:
                return export.of_selected()
            network = Network(ppo.actor_in(self.state.network), self.actions)
            return export.of_best_live(self._as_policy(network), self._inherited(with_earlier=True))
        except KeyboardInterrupt:
            self._run.save()
            raise
        finally:
            self.board.close()

    # Measure the machine, and how well the drafters guess.

    def _profile(self) -> None:
        self._status("Profiling the engine")
        if self.engine:
            self.state.costs = self.engine.profile(min(3 * self.recipe.minutes, 50)).to_json()
        elif self._given:
            self.state.costs = self._given.costs.to_json()

    def _adopt_profile(self) -> None:
        self.costs = Costs.from_json(self.state.costs or {})
        self.curriculum = Curriculum(self._run, self.costs, self._requests)
        if engine := self.engine:
            engine.adopt(Priors(self.costs))
            self.machine = Machine(engine.priors, engine.max_batch_size, engine.max_depth, engine.traits)

    def _record(self) -> None:
        empty = RecordingSet([], self.costs, self.about)
        if self._given:
            recording_keeper(self._run, empty)(dict(enumerate(self._given.recordings)))
        elif self.engine:
            record(self._run, self.engine, self._requests, empty, self._run.until(RECORDED_BY))

    # The rules: they are rivals, candidates, and where PPO starts.

    def _tune(self) -> None:
        names = ["off", "fixed", "table", "auto"]
        if self.machine.traits.sees_logits:
            names += ["best-rule", *FOR_OTHER_ENGINES]
        deadline = math.inf if self.recipe.decisions else self._run.at(0.6 if self.engine else 0.4)
        task = self.curriculum.task
        tuners = dict.fromkeys(names, Tuner(task, deadline))
        if task.scenario.is_open:  # the rules that choose only depths are tuned for throughput
            tuners = dict.fromkeys(names, Tuner(task.for_throughput(), deadline))
            tuners |= dict.fromkeys(SCHEDULING_RULES, Tuner(task, deadline))
        for name, tuner in tuners.items():
            self._status(f"Tuning the rule {name} in the twin")
            self.state.rules[name] = stored_form(tuner.tune(RuleSpec(name)))[0]
        if time.monotonic() > deadline:
            logger.warning("Time ran out while tuning, so the rules may be weak. Raise --minutes.")

    @property
    def rules(self) -> dict[str, Exported]:
        if self.recipe.live_only:  # there is no twin to tune in
            depths = sorted({min(depth, self.recipe.max_depth) for depth in (2, 4)})
            return {
                "off": OFF,
                "auto": AUTO,
                **{f"fixed:{depth}": Rule({1: Setting(depth)}) for depth in depths},
            }
        return {name: from_stored_form(stored, {}) for name, stored in self.state.rules.items()}

    @property
    def actions(self) -> Actions:
        """What the agent's choices are relative to: the strongest rule of its kind."""
        start, rule = self.recipe.start and self.recipe.start.controller, self.rules.get("slack", AUTO)
        assert isinstance(rule, SlackRule)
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
        self.selection = Selection(self._run, self.curriculum.held_out, self.curriculum.doubts)
        scored = {candidate["label"] for candidate in self.state.candidates}
        # The earlier policy goes first, since a better candidate takes its file.
        candidates = self._inherited(with_earlier=not scored)
        candidates |= {name: self._as_policy(rule) for name, rule in self.rules.items()}
        for label, policy in candidates.items():
            if label not in scored:
                self.selection.consider(label, policy)

    def _inherited(self, *, with_earlier: bool) -> dict[str, Policy]:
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
        seed, start = self.recipe.seed + self._run.decisions, self.recipe.start
        self._run.save()  # with the last learner's network
        learner = self._run.learner = ppo.Learner(envs, settings, seed, self.board.logger, self.board.notice)
        if self.state.network:
            learner.load_state(self.state.network)
        elif start and isinstance(start.controller, Network):
            learner.load_actor(start.controller)
        return learner

    def _consider(self, network: Network, label: str) -> None:
        scores = self.selection.consider(label, self._as_policy(network))
        means = {c["label"]: c["score"] for c in self.state.candidates if c["label"] in self.rules}
        group = f"twin_{'tokens_per_second' if self.objective == 'throughput' else self.objective}"
        self.board.compare(group, means | {"policy": geometric_mean(scores)}, self._run.decisions)
        task = self.curriculum.held_out
        if task.scenario.is_open:
            scores = (task := task.for_throughput()).scores(network)
        sizes = [load.concurrency for load in task.loads]
        self.board.record("twin_score_by_batch_size", dict(zip(sizes, scores, strict=True)))
        self.board.write_steps("twin", self._run.decisions)

    def _rehearse(self) -> None:
        recipe, state, task = self.recipe, self.state, self.curriculum.task
        envs = [
            StepEnv(simulated_episode(self.machine, self.actions), task.texts, task.scenario, randomise=True)
            for _ in range(self.curriculum.scaled(32, 4, ppo.TWIN_ENVS))
        ]
        learner = self._learner(envs, ppo.IN_TWIN[self.objective])
        begin, end = time.monotonic(), self._run.at(0.76 if self.engine else 0.88)
        decided_before, rehearsed_before = state.twin_decisions, state.rehearsed
        while state.rehearsed < 1:
            self._status(f"Rehearsing in the twin: {state.twin_decisions:,} decisions")
            learner.update(progress := state.rehearsed)
            state.twin_decisions = decided_before + learner.decisions
            self.board.write_steps("twin", self._run.decisions)
            if recipe.decisions:
                reached = state.twin_decisions / recipe.decisions
            else:
                reached = rehearsed_before + (1 - rehearsed_before) * _share_gone(begin, end)
            if any(progress < point <= reached for point in CHECKPOINTS):
                self._consider(learner.network, f"PPO, {state.twin_decisions:,} decisions")
            state.rehearsed = min(1, reached)
            self._run.save_if_due()

    def _train_live(self) -> None:
        """At least one update."""
        assert self.engine is not None
        state, is_blank = self.state, self.recipe.live_only
        begin, end, decided_before = (
            time.monotonic(),
            self._run.at(0.8 if is_blank else 0.82),
            state.live_decisions,
        )
        self.engine.adopt(self.machine.priors)
        scenario, prompts = self.curriculum.live(held_out=False)
        world = EngineEpisode(self.engine, self.actions)
        env, settings = ppo.live_setup(world, prompts, scenario, end - begin, is_blank)
        learner = self._learner([env], settings)
        while not learner.decisions or time.monotonic() < end:
            self._status(f"Training live: {state.live_decisions:,} decisions")
            learner.update(_share_gone(begin, end))
            state.live_decisions = decided_before + learner.decisions
            state.live_updates += 1
            self.board.write_steps("live", self._run.decisions)
            self._run.save_if_due()
        env.close()
        if not is_blank:
            self._consider(learner.network, "live")


def _share_gone(begin: float, end: float) -> float:
    return (time.monotonic() - begin) / max(end - begin, 1e-9)
