"""`specrl train`: profile, record, rehearse in the twin, train live, then check and export."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import torch

from specrl.agents.board import Board
from specrl.agents.comparison import Evaluation
from specrl.agents.final_check import check_in_twin, check_live, through_a_burst, twin_summary
from specrl.agents.learner import Learner
from specrl.agents.loads import batch_sizes, geometric_mean, is_held_out, loads_for
from specrl.agents.measure import Details, draft_table_of
from specrl.agents.rehearsal import STUDY_SHARE, Rehearsal, blank_policy
from specrl.agents.run_folder import Checkpoint, RunFolder
from specrl.agents.tuning import Tuner
from specrl.engine.control.monitor import StepRecord
from specrl.engine.control.observation import Priors
from specrl.engine.control.plan import Controller
from specrl.engine.control.policy import Policy
from specrl.engine.control.rules import OFF, Rule, RuleSpec, Setting
from specrl.engine.costs import Costs
from specrl.engine.interface import LiveEngine
from specrl.engine.recordings import Recording, RecordingSet
from specrl.engine.requests import Request
from specrl.envs.slots import SlotEnv
from specrl.envs.twin import Machine, replay_request
from specrl.envs.workloads import Targets, Traffic
from specrl.envs.worlds import World

SAVE_EVERY = 15.0  # seconds
CHECKPOINTS = (0.3, STUDY_SHARE, 0.8)  # where in the rehearsal the policy is scored, beside its two ends
TIE = 0.998  # a later checkpoint wins from this share of the best score: it has seen more


@dataclass(frozen=True)
class Recipe:
    minutes: float = 5.0
    objective: str = "throughput"
    seed: int = 0
    live_only: bool = False
    decisions: int | None = None  # rehearse this many, whatever the clock says
    max_batch_size: int = 32
    max_depth: int = 8
    targets: Targets = field(default_factory=Targets)
    start: Policy | None = None  # adapt this, in place of imitating a rule


@dataclass
class Result:
    policy: Policy
    twin: Evaluation | None
    live: Evaluation | None
    burst: Details | None  # the policy through a simulated burst, for the report


@contextmanager
def _one_thread() -> Iterator[None]:
    """The policy network is too small to gain from more, and a busy core would stall it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Training:
    """Give it a live engine and requests, or recordings, or both. `state` says what is already done."""

    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        state: Checkpoint,
        engine: LiveEngine | None,
        requests: Sequence[Request] = (),
        given: RecordingSet | None = None,
        started: float | None = None,
        on_status: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.recipe, self.folder, self.state, self.engine = recipe, folder, state, engine
        self._requests = requests
        self._given = given
        self._origin = (started or time.monotonic()) - state.spent_seconds
        self._status = on_status
        self._saved_at = 0.0
        self._learner: Learner | None = None
        self._effort = int(min(max(250 * recipe.minutes, 60), 6000))  # twin tokens behind each score
        if engine:
            self.about = engine.describe() | {"traits": asdict(engine.traits)}
        elif given:
            self.about = given.about

    def _at(self, share: float) -> float:
        """When this share of the budget is spent, on time.monotonic."""
        return self._origin + share * 60 * self.recipe.minutes

    def _until(self, share: float) -> float:
        return max(0.0, self._at(share) - time.monotonic())

    def save(self, *, now: bool = True) -> None:
        if now or time.monotonic() - self._saved_at > SAVE_EVERY:
            self._saved_at = time.monotonic()
            self.state.spent_seconds = self._saved_at - self._origin
            if self._learner:
                self.state.network = self._learner.state()
            self.folder.save_checkpoint(self.state)

    def _stage(self, name: str, work: Callable[[], None]) -> None:
        if name not in self.state.finished_stages:
            work()
            self.state.finished_stages.append(name)
            self.save()

    def run(self) -> Result:
        self.save()
        self.board = Board(self.folder.tensorboard)
        try:
            self._stage("profile", self._profile)
            self._adopt_profile()
            if not self.recipe.live_only:
                self._stage("record", self._record)
            self._set_up()
            if not self.recipe.live_only:
                self._stage("tune", self._tune)
                with _one_thread():
                    self._stage("rehearse", self._rehearse)
            if self.engine:
                self._stage("live", self._train_live)
            return self._check()
        except KeyboardInterrupt:
            self.save()
            raise
        finally:
            self.board.close()

    # Stages 1 and 2: measure the machine, and how well the drafters guess.

    def _profile(self) -> None:
        self._status("Profiling the engine")
        if self.engine:
            self.state.costs = asdict(self.engine.profile(min(3 * self.recipe.minutes, 50)))
        elif self._given:
            self.state.costs = asdict(self._given.costs)

    def _adopt_profile(self) -> None:
        self.costs = Costs.from_json(self.state.costs or {})
        if self.engine:
            self.engine.priors = Priors(self.costs)

    def _record(self) -> None:
        paths = {False: self.folder.recordings, True: self.folder.held_out}
        earlier = {
            held: RecordingSet.load(path).recordings if path.exists() else [] for held, path in paths.items()
        }
        done_before = set(self.state.recorded)
        todo = [index for index in range(len(self._requests)) if index not in done_before]

        def keep(new: dict[int, Recording]) -> None:
            for held, path in paths.items():
                if recordings := earlier[held] + [
                    r for index, r in sorted(new.items()) if is_held_out(index) == held
                ]:
                    RecordingSet(recordings, self.costs, self.about).save(path)
            self.state.recorded = sorted(done_before | set(new))
            self.save()

        def on_progress(found: dict[int, Recording]) -> None:
            self._status(f"Recording generations: {len(done_before) + len(found)}")
            if time.monotonic() - self._saved_at > SAVE_EVERY:
                keep({todo[index]: recording for index, recording in found.items()})

        if self._given:
            earlier = {False: [], True: []}
            keep(dict(enumerate(self._given.recordings)))
        elif self.engine and todo:
            self._status("Recording generations")
            found = self.engine.record(
                [self._requests[index] for index in todo], self._until(0.45), on_progress
            )
            keep({todo[index]: recording for index, recording in found.items()})

    def _set_up(self) -> None:
        recipe = self.recipe
        plain = self.costs.target.seconds[0]
        self.targets = recipe.targets
        if recipe.objective == "goodput" and self.targets == Targets():
            self.targets = Targets(tpot=(0.8 * plain, 3 * plain))
        if recipe.live_only and self.engine:
            self.machine = Machine(
                self.engine.priors, recipe.max_batch_size, recipe.max_depth, self.engine.traits
            )
            return
        # With very few texts one side may be empty; the summary then says that none was held out.
        files = [path for path in (self.folder.recordings, self.folder.held_out) if path.exists()]
        training, held_out = RecordingSet.load(files[0]), RecordingSet.load(files[-1])
        self.has_held_out = len(files) == 2
        self.machine = Machine.of(training, recipe.max_batch_size, recipe.max_depth)
        self.replays = [replay_request(recording) for recording in training.recordings]
        self.held_out_replays = [replay_request(recording) for recording in held_out.recordings]
        loads = loads_for(
            recipe.objective, self.replays, batch_sizes(recipe.max_batch_size), self._effort, self.targets
        )
        self.tuner = Tuner(
            self.machine, loads, recipe.objective, self.state.scores, lambda: self.save(now=False)
        )

    # Stage 3: the twin.

    def _tune(self) -> None:
        names = ["off", "fixed", "table"]
        if self.machine.traits.sees_logits:
            names += ["best-rule", "lookup", "confidence"]  # the last two are what other engines can export
        self.tuner.deadline = math.inf if self.recipe.decisions else self._at(0.62)
        for name in names:
            self._status(f"Tuning the rule {name} in the twin")
            self.state.rules[name] = self.tuner.tune(RuleSpec(name)).to_json()

    @property
    def rules(self) -> dict[str, Rule]:
        if self.recipe.live_only:  # there is no twin to tune in
            depths = sorted({min(depth, self.recipe.max_depth) for depth in (2, 4)})
            return {"off": OFF} | {f"fixed:{depth}": Rule({1: Setting(depth)}) for depth in depths}
        return {name: Rule.from_json(rows, self.machine.priors) for name, rows in self.state.rules.items()}

    def _blank(self) -> Policy:
        start = self.recipe.start
        blank = blank_policy(self.machine, self.recipe.objective, start.feature_names if start else None)
        summary = {"draft_table": self._draft_table()} if self.machine.traits.drafts_ahead else {}
        return replace(
            blank, actions=start.actions if start else blank.actions, about=self.about, summary=summary
        )

    def _draft_table(self) -> dict[str, int]:
        """Where the drafter runs ahead, a policy can only shorten: leave it room wherever that is cheap."""
        deepest, draft = self.recipe.max_depth, self.costs.draft
        if draft is None or self.recipe.live_only:
            return {"1": deepest}
        room = int(draft.seconds[0] < 0.1 * self.costs.target.seconds[0])
        return {
            str(size): min(deepest, s.depth and s.depth + room)
            for size, s in self.rules["table"].settings.items()
        }

    def _consider(self, policy: Policy, label: str) -> None:
        """Score a checkpoint in the twin, and export it if it is the best so far."""
        loads, objective = self.tuner.loads, self.recipe.objective
        scores = {size: self.tuner.score(policy, load) for size, load in loads.items()}
        score = geometric_mean(list(scores.values()))
        if score >= TIE * max((candidate["score"] for candidate in self.state.candidates), default=0):
            policy.save(self.folder.policy)
            self.state.chosen = label
        self.state.candidates.append({"label": label, "score": score})
        means = {name: self.tuner.overall(rule) for name, rule in self.rules.items()} | {"policy": score}
        self.board.record(f"twin_{'tokens_per_second' if objective == 'throughput' else objective}", means)
        self.board.record("twin_score_by_batch_size", scores)
        self.board.write_steps("twin", self._decisions)
        self.save()

    @property
    def _decisions(self) -> int:
        return self.state.twin_decisions + self.state.live_decisions

    def _rehearse(self) -> None:
        recipe, state = self.recipe, self.state
        rule = self.rules.get("best-rule") or self.rules["table"]
        seed, samples = recipe.seed + state.twin_decisions, min(4 * self._effort, 4000)
        rehearsal = Rehearsal(
            self.machine, self.replays, self._blank(), rule, seed, self.targets, self.board.logger, samples
        )
        if state.network:
            rehearsal.learner.load_state(state.network)
        elif recipe.start:
            rehearsal.learner.load_layers(recipe.start.layers)
        else:
            self._status("Imitating the best rule")
            rehearsal.imitate(2 * samples)
        self._learner = rehearsal.learner
        if not state.candidates:
            self._consider(rehearsal.policy(), "imitation")

        begin, end = time.monotonic(), self._at(0.74 if self.engine else 0.85)
        decided_before, rehearsed_before, scored = state.twin_decisions, state.rehearsed, state.rehearsed
        for round_index in itertools.count():
            self._status(f"Rehearsing in the twin: {state.twin_decisions:,} decisions")
            # Watching slows the twin, so only some rollouts are logged.
            watched = not rehearsal.env.decisions or round_index % 4 == 0
            rehearsal.env.on_step = self.board.notice if watched else lambda record, reward: None
            rehearsal.advance(state.rehearsed)
            state.twin_decisions = decided_before + rehearsal.decisions
            self.board.write_steps("twin", self._decisions)
            if recipe.decisions:
                state.rehearsed = min(1, state.twin_decisions / recipe.decisions)
            else:
                share = (time.monotonic() - begin) / max(end - begin, 1e-9)
                state.rehearsed = min(1, rehearsed_before + (1 - rehearsed_before) * share)
            done = state.rehearsed == 1 and rehearsal.env.decisions > 0
            if done or any(scored < point <= state.rehearsed for point in CHECKPOINTS):
                scored, method = state.rehearsed, "PPO" if rehearsal.env.decisions else "what-ifs"
                self._consider(rehearsal.policy(), f"{method}, {state.twin_decisions:,} decisions")
            if done:
                return
            self.save(now=False)

    # Stage 4: the real engine.

    def _prompts(self, *, held_out: bool) -> list[Request]:
        """Those already recorded come first: their prefill may still be cached."""
        order = sorted(range(len(self._requests)), key=lambda index: index not in self.state.recorded)
        chosen = [self._requests[index] for index in order if is_held_out(index) == held_out]
        return chosen or list(self._requests)

    def _train_live(self) -> None:
        assert self.engine is not None
        engine, recipe, state, blank = self.engine, self.recipe, self.state, self._blank()
        end = self._at(0.8 if recipe.live_only else 0.82)
        engine.reset()
        engine.priors, engine.draft_table = self.machine.priors, draft_table_of(blank)
        # Short answers from few prompts, where time is so dear that the load would hardly change otherwise.
        steps = (end - time.monotonic()) / float(self.costs.target.curve(min(8, recipe.max_batch_size)))
        prompts = self._prompts(held_out=False)[: max(8, int(steps / 20))]
        longest = max(16, int(steps / 20))
        prompts = [
            replace(r, params=replace(r.params, max_tokens=min(r.params.max_tokens, longest)))
            for r in prompts
        ]
        traffic = Traffic(
            prompts,
            1,
            recipe.max_batch_size,
            np.random.default_rng([recipe.seed, state.live_decisions]),
            objective=recipe.objective,
            targets=self.targets,
            steps_per_level=int(np.clip(steps / 30, 8, 60)),
        )

        def on_step(record: StepRecord, reward: float) -> None:
            self.board.notice(record, reward)
            self._status(f"Training live: {state.live_decisions + env.decisions - counted:,} decisions")
            self.save(now=False)

        env = SlotEnv(
            [World(engine, traffic, blank.actions, recipe.objective)],
            blank.actions,
            blank.feature_names,
            on_step,
        )
        env.deadline, counted = end, 0
        learner = Learner(env, int(np.clip(steps / 12, 8, 64)), recipe.seed, self.board.logger)
        if state.network:
            learner.load_state(state.network)
        elif recipe.start:
            learner.load_layers(recipe.start.layers)
        if not state.live_updates and not recipe.live_only:
            learner.load_layers(Policy.load(self.folder.policy).layers)
        self._learner = learner
        while not counted or env.is_running:
            # After rehearsal, a few hundred noisy steps should adjust the policy, not undo it.
            learner.update(*((1.5e-3, 0.005) if recipe.live_only else (3e-5, 0.0)))
            state.live_decisions += env.decisions - counted
            state.live_updates += 1
            counted = env.decisions
            self.board.write_steps("live", self._decisions)
        env.close()
        policy = replace(blank, layers=learner.layers())
        if recipe.live_only:
            policy.save(self.folder.policy)
            state.chosen = "live"
        else:
            self._consider(policy, "live")

    # Stage 5.

    def _check(self) -> Result:
        recipe, state = self.recipe, self.state
        policy = Policy.load(self.folder.policy)
        controllers: dict[str, Controller] = {"policy": policy, **self.rules}
        summary = policy.summary | {
            key: getattr(state, key) for key in ("twin_decisions", "live_decisions", "live_updates")
        }
        summary |= {
            "seed": recipe.seed,
            "minutes": recipe.minutes,
            "chosen": state.chosen,
            "recordings": len(state.recorded),
        }
        twin = live = None
        if not recipe.live_only:
            self._status("Checking in the twin")
            twin = check_in_twin(
                self.machine,
                controllers,
                self.held_out_replays,
                recipe.objective,
                self._effort,
                self.targets,
                self.about,
            )
            summary |= {"twin": twin_summary(twin), "held_out": self.has_held_out}
        if self.engine:
            live = check_live(
                self.engine,
                {name: c for name, c in controllers.items() if name not in ("lookup", "confidence")},
                self._prompts(held_out=True),
                min(12 * recipe.minutes, max(self._until(0.98), 3 * recipe.minutes)),
                self.targets,
                self._status,
            )
            for comparison in live.comparisons:
                rates = {name: comparison.tokens_per_second(name) for name in live.controllers}
                self.board.record(
                    f"live_tokens_per_second_at_batch_{comparison.rounds[0].concurrency}", rates
                )
            self.board.write_steps("live", self._decisions)
        depths = {
            str(size): depth
            for comparison in (twin or live).comparisons  # type: ignore[union-attr]
            for size, depth in comparison.details["policy"].depth_by_batch_size().items()
        }
        policy = replace(policy, summary=summary | {"depth_by_batch_size": depths})
        policy.save(self.folder.policy)
        self.save()
        self.folder.save_summary(
            {
                "objective": recipe.objective,
                "about": self.about,
                "seconds": state.spent_seconds,
                **policy.summary,
                "candidates": state.candidates,
                "twin_check": twin and twin.to_json(),
                "live_check": live and live.to_json(),
            }
        )
        return Result(
            policy, twin, live, through_a_burst(self.machine, policy, self.held_out_replays) if twin else None
        )
