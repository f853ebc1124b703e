"""`specrl train`: profile, record, rehearse in the twin, train live, then check and export."""

import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from statistics import geometric_mean

import torch

from specrl.agents.board import Board
from specrl.agents.comparison import Evaluation
from specrl.agents.final_check import check_in_twin, check_live, through_a_burst, twin_summary
from specrl.agents.live_stages import record, recording_keeper, train_live
from specrl.agents.loads import is_held_out, loads_for
from specrl.agents.measure import Details
from specrl.agents.rehearsal import STUDY_SHARE, Rehearsal, blank_policy
from specrl.agents.run import RECORDED_BY, TrainingRun
from specrl.agents.tuning import Tuner
from specrl.engine.control.observation import Priors
from specrl.engine.control.plan import Controller
from specrl.engine.control.policy import Policy
from specrl.engine.control.rules import OFF, Rule, RuleSpec, Setting
from specrl.engine.costs import Costs
from specrl.engine.interface import LiveEngine
from specrl.engine.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.twin import Machine, replay_request
from specrl.envs.workloads import Targets, batch_sizes

logger = logging.getLogger(__name__)

CHECKPOINTS = (0.3, STUDY_SHARE, 0.8)  # where in the rehearsal the policy is scored, beside its two ends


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
        self._requests = requests
        self._given = given
        # Twin tokens behind each score. It stays as it began, or scores could not be compared.
        self._effort = int(min(max(150 * (run.recipe.first_minutes or run.recipe.minutes), 60), 6000))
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
            self._set_up()
            if not self.recipe.live_only:
                self._run.stage("tune", self._tune)
                with _one_thread():
                    self._run.stage("rehearse", self._rehearse)
            if self.engine:
                self._run.stage("live", self._train_live)
            return self._check()
        except KeyboardInterrupt:
            self._run.save()
            raise
        finally:
            self.board.close()

    # Stages 1 and 2: measure the machine, and how well the drafters guess.

    def _profile(self) -> None:
        self._status("Profiling the engine")
        if self.engine:
            self.state.costs = self.engine.profile(min(3 * self.recipe.minutes, 50)).to_json()
        elif self._given:
            self.state.costs = self._given.costs.to_json()

    def _adopt_profile(self) -> None:
        self.costs = Costs.from_json(self.state.costs or {})
        if self.engine:
            self.engine.adopt(Priors(self.costs))

    def _record(self) -> None:
        empty = RecordingSet([], self.costs, self.about)
        if self._given:
            recording_keeper(self._run, empty)(dict(enumerate(self._given.recordings)))
        elif self.engine:
            record(self._run, self.engine, self._requests, empty, self._run.until(RECORDED_BY))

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
        self.tuner = Tuner(self.machine, loads, recipe.objective, self.state.scores, self._run.save_if_due)

    # Stage 3: the twin.

    def _tune(self) -> None:
        names = ["off", "fixed", "table"]
        if self.machine.traits.sees_logits:
            names += ["best-rule", "lookup", "confidence"]  # the last two are what other engines can export
        self.tuner.deadline = math.inf if self.recipe.decisions else self._run.at(0.62)
        for name in names:
            self._status(f"Tuning the rule {name} in the twin")
            self.state.rules[name] = self.tuner.tune(RuleSpec(name)).to_json()
        if time.monotonic() > self.tuner.deadline:
            logger.warning("Time ran out while tuning, so the rules may be weak. Raise --minutes.")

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
        if score > max((candidate["score"] for candidate in self.state.candidates), default=0):
            policy.save(self.folder.policy)
            self.state.chosen = label
        self.state.candidates.append({"label": label, "score": score})
        means = {name: self.tuner.overall(rule) for name, rule in self.rules.items()} | {"policy": score}
        self.board.record(f"twin_{'tokens_per_second' if objective == 'throughput' else objective}", means)
        self.board.record("twin_score_by_batch_size", scores)
        self.board.write_steps("twin", self._run.decisions)
        self._run.save()

    def _rehearse(self) -> None:
        recipe, state = self.recipe, self.state
        rule = self.rules.get("best-rule") or self.rules["table"]
        seed, samples = recipe.seed + state.twin_decisions, min(4 * self._effort, 4000)
        rehearsal = Rehearsal(
            self.machine, self.replays, self._blank(), rule, seed, self.targets, self.board.logger, samples
        )
        if not self._run.restore(rehearsal.learner):
            self._status("Imitating the best rule")
            rehearsal.imitate(2 * samples)
        self._run.learner = rehearsal.learner
        if not state.candidates:
            self._consider(rehearsal.policy(), "imitation")

        begin, end = time.monotonic(), self._run.at(0.74 if self.engine else 0.85)
        decided_before, rehearsed_before, scored = state.twin_decisions, state.rehearsed, state.rehearsed
        for round_index in itertools.count():
            self._status(f"Rehearsing in the twin: {state.twin_decisions:,} decisions")
            # Watching slows the twin, so only some rollouts are logged.
            watched = not rehearsal.env.decisions or round_index % 4 == 0
            rehearsal.env.on_step = self.board.notice if watched else lambda record, reward: None
            rehearsal.advance(state.rehearsed)
            state.twin_decisions = decided_before + rehearsal.decisions
            self.board.write_steps("twin", self._run.decisions)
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
            self._run.save_if_due()

    # Stage 4: the real engine.

    def _prompts(self, *, held_out: bool) -> list[Request]:
        """Those already recorded come first: their prefill may still be cached."""
        recorded = set(self.state.recorded)
        order = sorted(range(len(self._requests)), key=lambda index: index not in recorded)
        chosen = [self._requests[index] for index in order if is_held_out(index) == held_out]
        return chosen or list(self._requests)

    def _train_live(self) -> None:
        assert self.engine is not None
        prompts, end = self._prompts(held_out=False), 0.8 if self.recipe.live_only else 0.82
        policy = train_live(self._run, self.engine, prompts, self._blank(), self.targets, self.board, end)
        if self.recipe.live_only:
            policy.save(self.folder.policy)
            self.state.chosen = "live"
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
            twin.flaws = [] if self.has_held_out else ["no text was held out"]
            summary |= {"twin": twin_summary(twin), "held_out": self.has_held_out}
        if self.engine:
            live = check_live(
                self.engine,
                {name: c for name, c in controllers.items() if name not in ("lookup", "confidence")},
                self._prompts(held_out=True),
                min(12 * recipe.minutes, max(self._run.until(0.98), 3 * recipe.minutes)),
                self.targets,
                self._status,
            )
            for comparison in live.comparisons:
                rates = {name: comparison.tokens_per_second(name) for name in live.controllers}
                self.board.record(
                    f"live_tokens_per_second_at_batch_{comparison.rounds[0].concurrency}", rates
                )
            self.board.write_steps("live", self._run.decisions)
        depths = {
            str(size): depth
            for comparison in (twin or live).comparisons  # type: ignore[union-attr]
            for size, depth in comparison.details["policy"].depth_by_batch_size().items()
        }
        policy = replace(policy, summary=summary | {"depth_by_batch_size": depths})
        policy.save(self.folder.policy)
        self._run.save()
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
