"""`specrl train`, from top to bottom: profile, record, tune the rules, PPO in the twin, PPO live, check."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import geometric_mean

import numpy as np

from specrl.agents import final_check, ppo
from specrl.agents.board import Board
from specrl.agents.course import Course
from specrl.agents.evaluation.capacity import ATTAINMENT, first_guess
from specrl.agents.evaluation.preparation import USUAL_TTFT_STEPS
from specrl.agents.evaluation.runs import Details
from specrl.agents.evaluation.verdict import Evaluation
from specrl.agents.recording import record, recording_keeper
from specrl.agents.run import RECORDED_BY, TrainingRun
from specrl.agents.selection import Selection
from specrl.agents.tuning import Tuner
from specrl.engine.control.actions import Actions
from specrl.engine.control.agent import Network
from specrl.engine.control.observation import Priors
from specrl.engine.control.plan import Controller
from specrl.engine.control.policy import Exported, Policy, from_stored_form, stored_form
from specrl.engine.control.rules import OFF, SCHEDULING_RULES, Rule, RuleSpec, Setting
from specrl.engine.control.slack import AUTO, SlackRule
from specrl.engine.costs import Costs
from specrl.engine.interface import LiveEngine
from specrl.engine.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.compiled.world import twin_world
from specrl.envs.env import StepEnv
from specrl.envs.scenario import EPISODE_ARRIVALS, Scenario
from specrl.envs.twin import Machine, replay_request
from specrl.envs.workloads import Targets, batch_sizes, is_held_out
from specrl.envs.world import EngineWorld

logger = logging.getLogger(__name__)

CHECKPOINTS = (0.25, 0.5, 0.75, 1.0)  # where in the rehearsal the network is scored
TRAINING_ROWS = 0.7  # of a trace; the rest is held out
LOADS_AROUND_CAPACITY = (0.95, 1.2)


@dataclass
class Result:
    policy: Policy
    twin: Evaluation | None
    live: Evaluation | None
    burst: Details | None  # the policy through a simulated burst, for the report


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
        self._minutes = run.recipe.first_minutes or run.recipe.minutes  # so that all scores can be compared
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
                self._build_twin()
                self._run.stage("tune", self._tune)
                self._hold_out()
                with ppo.one_thread():
                    self._run.stage("rehearse", self._rehearse)
            if self.engine:
                self._run.stage("live", self._train_live)
            return self._check()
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
        """Goodput is learned under arrivals: those of the trace, or else Poisson ones."""
        self.costs, scenario = Costs.from_json(self.state.costs or {}), self.recipe.scenario
        if self.objective == "goodput":
            plain = self.costs.target.seconds[0]
            targets = (
                scenario.targets
                if scenario.has_targets(self._requests)
                else Targets((USUAL_TTFT_STEPS * plain,), (0.8 * plain, 3 * plain))
            )
            scenario = replace(scenario, targets=targets, pattern=None if scenario.trace else "poisson")
            if self.about.get("engine") == "vllm":
                logger.warning(
                    "vLLM keeps its own prefill budget and order, so the twin overstates goodput there."
                )
        self.scenario = scenario
        if engine := self.engine:
            engine.adopt(Priors(self.costs))
            self.machine = Machine(engine.priors, engine.max_batch_size, engine.max_depth, engine.traits)

    def _record(self) -> None:
        empty = RecordingSet([], self.costs, self.about)
        if self._given:
            recording_keeper(self._run, empty)(dict(enumerate(self._given.recordings)))
        elif self.engine:
            record(self._run, self.engine, self._requests, empty, self._run.until(RECORDED_BY))

    def _build_twin(self) -> None:
        # With very few texts one side may be empty; the verdict then says that none was held out.
        recipe, files = (
            self.recipe,
            [path for path in (self.folder.recordings, self.folder.held_out) if path.exists()],
        )
        training, held_out = RecordingSet.load(files[0]), RecordingSet.load(files[-1])
        self.has_held_out = len(files) == 2
        limits = self.scenario.max_batch_size, recipe.max_depth, recipe.cache_tokens, recipe.ragged_charge
        self.machine = Machine.of(training, *limits)
        self.course = self._course(training, held_out=False, effort=1000 * self._minutes).within_reach()
        self.held_out = self._course(held_out, held_out=True, effort=300 * self._minutes)

    def _course(self, recorded: RecordingSet, *, held_out: bool, effort: float) -> Course:
        texts = [replay_request(recording) for recording in recorded.recordings]
        scenario, texts = self._side(texts, held_out=held_out)
        attainment = ATTAINMENT if scenario.is_open else None
        return Course(self.machine, texts, scenario, int(np.clip(effort, 60, 8000)), attainment)

    def _side(self, texts: list[Request], *, held_out: bool) -> tuple[Scenario, list[Request]]:
        """With its rows of the trace. For objectives other than goodput, a trace gives only lengths."""
        scenario, split = self.scenario, math.ceil(TRAINING_ROWS * len(self.scenario.trace))
        rows = (scenario.trace[split:] if held_out else scenario.trace[:split]) or scenario.trace
        if self.objective == "goodput" or not rows:
            return replace(scenario, trace=rows), texts
        return replace(scenario, trace=()), scenario.as_traced(texts, rows[:2000])

    # The rules: they are rivals, candidates, and where PPO starts.

    def _tune(self) -> None:
        names = ["off", "fixed", "table", "auto"]
        if self.machine.traits.sees_logits:
            names += ["best-rule", "lookup", "confidence"]  # the last two are what other engines can export
        deadline = math.inf if self.recipe.decisions else self._run.at(0.6 if self.engine else 0.4)
        is_open = self.course.scenario.is_open
        tuners = dict.fromkeys(
            names, Tuner(self.course.for_throughput() if is_open else self.course, deadline)
        )
        tuners |= dict.fromkeys(SCHEDULING_RULES if is_open else (), Tuner(self.course, deadline))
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

    def _hold_out(self) -> None:
        """Under arrivals, learning and selection both happen around the capacity of the rule."""
        if self.course.scenario.is_open:
            capacity = (
                self.course.capacity(self.rules["slack"])
                if self.course.attainment
                else self.course.scenario.rates[0]
            )
            rates = [capacity * share for share in LOADS_AROUND_CAPACITY]
            self.course = self.course.at_rates(rates, int(np.clip(100 * self._minutes, 30, EPISODE_ARRIVALS)))
            count = int(np.clip(300 * self._minutes, 30, 3000))
            self.held_out = self.held_out.at_rates([capacity, 1.1 * capacity], count)
        self.selection = Selection(self._run, self.held_out)
        self._status("Scoring the rules on held-out texts")
        scored = {candidate["label"] for candidate in self.state.candidates}
        # The earlier policy goes first, since a better candidate takes its file.
        candidates = self._inherited(with_earlier=not scored)
        for label, policy in (
            candidates | {name: self._as_policy(rule) for name, rule in self.rules.items()}
        ).items():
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
            for label, old in (("the earlier policy", earlier), ("--from", self.recipe.start))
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
        course = self.held_out
        if course.scenario.is_open:
            scores = (course := course.for_throughput()).scores(network)
        sizes = [load.concurrency for load in course.loads]
        self.board.record("twin_score_by_batch_size", dict(zip(sizes, scores, strict=True)))
        self.board.write_steps("twin", self._run.decisions)

    def _rehearse(self) -> None:
        recipe, state, course = self.recipe, self.state, self.course
        envs = [
            StepEnv(twin_world(self.machine, self.actions), course.texts, course.scenario, randomise=True)
            for _ in range(int(np.clip(32 * self._minutes, 4, ppo.TWIN_ENVS)))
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
                reached = rehearsed_before + (1 - rehearsed_before) * (time.monotonic() - begin) / max(
                    end - begin, 1e-9
                )
            if any(progress < point <= reached for point in CHECKPOINTS):
                self._consider(learner.network, f"PPO, {state.twin_decisions:,} decisions")
            state.rehearsed = min(1, reached)
            self._run.save_if_due()

    def _live_side(self, *, held_out: bool) -> tuple[Scenario, list[Request]]:
        """Prompts already recorded come first: their prefill may still be cached."""
        recorded = set(self.state.recorded)
        order = sorted(range(len(self._requests)), key=lambda index: index not in recorded)
        prompts = [self._requests[index] for index in order if is_held_out(index) == held_out]
        scenario, prompts = self._side(prompts or list(self._requests), held_out=held_out)
        if scenario.is_open and self.recipe.live_only:
            guess = first_guess(self.costs, scenario.open_load(prompts, 1.0, 100).requests)
            scenario = replace(scenario, rates=[0.7 * guess, 1.2 * guess])
        elif scenario.is_open:
            scenario = replace(scenario, rates=self.course.scenario.rates)
        return replace(scenario, hide_lengths=False), prompts

    def _train_live(self) -> None:
        """At least one update."""
        assert self.engine is not None
        state, end = self.state, self._run.at(0.8 if self.recipe.live_only else 0.82)
        self.engine.adopt(self.machine.priors)
        world, (scenario, prompts) = EngineWorld(self.engine, self.actions), self._live_side(held_out=False)
        env, settings = ppo.live_setup(
            world, prompts, scenario, end - time.monotonic(), self.recipe.live_only
        )
        learner, begin, decided_before = (
            self._learner([env], settings),
            time.monotonic(),
            state.live_decisions,
        )
        while not learner.decisions or time.monotonic() < end:
            self._status(f"Training live: {state.live_decisions:,} decisions")
            learner.update((time.monotonic() - begin) / max(end - begin, 1e-9))
            state.live_decisions, state.live_updates = (
                decided_before + learner.decisions,
                state.live_updates + 1,
            )
            self.board.write_steps("live", self._run.decisions)
            self._run.save_if_due()
        env.close()
        if not self.recipe.live_only:
            self._consider(learner.network, "live")

    # The check, and the export.

    def _check_live(self, policies: dict[str, Policy]) -> Evaluation:
        assert self.engine is not None
        scenario, prompts = self._live_side(held_out=True)
        rules = {name: rule for name, rule in self.rules.items() if name not in ("lookup", "confidence")}
        if (
            scenario.is_open and not self.recipe.live_only
        ):  # the twin has judged goodput; this checks speed and text
            scenario = replace(scenario, trace=(), pattern=None, targets=Targets())
            rules = {name: rule for name, rule in rules.items() if name not in SCHEDULING_RULES}
        minutes = self.recipe.minutes
        seconds = min(12 * minutes, max(self._run.until(0.98), 3 * minutes))
        self.engine.adopt(self.machine.priors)
        live = final_check.check_live(
            self.engine, {**policies, **rules}, prompts, seconds, scenario, self._status
        )
        for comparison in live.comparisons:
            rates = {name: comparison.tokens_per_second(name) for name in live.controllers}
            group = f"live_tokens_per_second_at_batch_{comparison.rounds[0].concurrency}"
            self.board.compare(group, rates, self._run.decisions)
        self.board.write_steps("live", self._run.decisions)
        return live

    def _check(self) -> Result:
        recipe, state, winner = self.recipe, self.state, "policy"
        twin = live = burst = None
        if recipe.live_only:  # the live check is the only judge
            candidates = {"policy": self._as_policy(Network(ppo.actor_in(state.network), self.actions))}
            candidates |= self._inherited(with_earlier=True)
            check = live = self._check_live(candidates)
            winner = live.deploy or [*candidates, "auto"][1]  # without evidence, what there was before
            state.chosen = "live" if winner == "policy" else winner
            policy = candidates.get(winner) or self._as_policy(self.rules[winner])
            summary = dict(policy.summary)
        else:
            self._status("Checking in the twin")
            policy, course = Policy.load(self.folder.policy), self.held_out
            controllers: dict[str, Controller] = {"policy": policy, **self.rules}
            if course.scenario.is_open:  # this twin keeps details, and is far slower
                course = course.at_rates(course.scenario.rates[:1], int(np.clip(30 * self._minutes, 20, 300)))
                controllers = {
                    n: c for n, c in controllers.items() if n not in ("lookup", "confidence", "table")
                }
            check = twin = final_check.check_in_twin(course, controllers, self.about)
            twin.flaws = [] if self.has_held_out else ["no text was held out"]
            speeds = final_check.twin_summary(
                self.held_out.for_throughput(), {"policy": policy, **self.rules}
            )
            summary = policy.summary | {"twin": speeds, "held_out": self.has_held_out}
            live = self._check_live({"policy": policy}) if self.engine else None
            burst = final_check.through_a_burst(self.machine, policy, self.held_out.texts)
        if live:
            policy = final_check.plain_where_it_lost(
                policy, live, winner, batch_sizes(self.scenario.max_batch_size)
            )
        summary |= {
            key: getattr(state, key) for key in ("twin_decisions", "live_decisions", "live_updates", "chosen")
        }
        summary |= {"seed": recipe.seed, "minutes": recipe.minutes, "recordings": len(state.recorded)}
        summary |= final_check.habits_summary(policy, check, winner, self.machine.traits.drafts_ahead)
        policy = replace(policy, summary=summary)
        policy.save(self.folder.policy)
        self._run.save()
        checks = {"twin_check": twin and twin.to_json(), "live_check": live and live.to_json()}
        self.folder.save_summary(
            {"objective": self.objective, "about": self.about, "seconds": state.spent_seconds}
            | {**summary, "candidates": state.candidates, **checks}
        )
        return Result(policy, twin, live, burst)
