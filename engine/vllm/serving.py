"""Runs a controller around the calls of vLLM's scheduler, so that no fault of ours reaches a request.

It imports no vLLM.
"""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from specrl.engine.core.compiler import load_compiled
from specrl.engine.core.monitor import Monitor
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Controller
from specrl.engine.core.record import StepRecord
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.errors import InputError
from specrl.engine.functions import import_function
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.auto import auto
from specrl.engine.policy.file import Policy
from specrl.engine.policy.guard import Guard
from specrl.engine.policy.version1 import DepthNetwork
from specrl.engine.policy.version2 import ChoiceNetwork
from specrl.engine.recording.archive import Archive
from specrl.engine.recording.recorder import Explorer
from specrl.engine.vllm.command import POLICY_VARIABLE
from specrl.engine.vllm.environment import Environment, PolicyFile, logger
from specrl.engine.vllm.limits import Limiter, Limits, imposed
from specrl.engine.vllm.report import Report
from specrl.engine.vllm.setup import Setup
from specrl.engine.vllm.tracking import RequestTracker, Step
from specrl.engine.vllm.untrained import Untrained, doubt_after

CHORE_SECONDS = 1.0  # between looks at the policy file, and between updates of the metrics
MATCH_FEATURES = frozenset({"lookup_match", "lookup_chance", "mean_lookup_chance"})
Result = TypeVar("Result")


class Serving:
    """`add`, `schedule` and `update` go with the scheduler's methods. Several passes can be in flight."""

    def __init__(
        self, setup: Setup, environment: Environment, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        load_compiled()
        self._setup, self._environment, self._clock = setup, environment, clock
        max_depth = min(setup.max_depth, DEPTH_LIMIT)
        traits = replace(setup.traits, feedback_delay=0)  # outcomes really come late here
        self._monitor = Monitor(Priors(setup.guess), max_depth, traits)
        self.tracker = RequestTracker(self._monitor, setup.max_model_len)
        self.is_bypassed = False  # set by a fault; vLLM then schedules as if we were not there
        self._limiter = Limiter(setup, self.tracker)
        self._report = Report(environment.log_seconds, clock())
        about = {"engine": "vllm", "max_depth": max_depth, "traits": asdict(setup.traits)} | setup.about
        folder = environment.record_folder
        self._archive = Archive(folder, about, self._report.recorded, logger) if folder else None
        self._strangers: list[Any] = []  # requests that cannot be followed
        self._in_flight: dict[int, Step] = {}  # by the id() of the scheduler's output
        self._busy_since: float | None = None
        self._chores_at = clock()
        self._passes = 0
        self._policy_file = environment.policy and PolicyFile(environment.policy, setup.about)
        if environment.function:
            function = import_function(environment.function, POLICY_VARIABLE)
            self.install(Agent.of_function(function, setup.max_batch_size, max_depth))
            self.started_with = environment.function
        else:
            policy = self._policy_file and self._policy_file.newer()
            self.install(policy or auto())
            self.started_with = str(environment.policy) if policy else "auto"

    def install(self, controller: Controller) -> None:
        self.tracker.finds_matches = self._setup.guess.draft is None or _reads_matches(controller)
        if self._archive and isinstance(controller, Policy):
            self._archive.recorder.about = controller.about | self._archive.recorder.about
        self._start(controller if controller.priors else Untrained(controller))

    def _start(self, controller: Controller) -> None:
        self._controller = controller
        if controller.priors:
            self._monitor.adopt(controller.priors)
        else:
            self._monitor.start_from_fit(doubt_after(self._passes) or 1.0)
        # `planner` stands in for a broken controller. If it fails too, vLLM goes on without us.
        self.guard = Guard(Explorer(controller) if self._archive else controller, planner_drafts=True)

    def add(self, request: Any) -> None:
        self._safely(self._track, request)

    def schedule(self, scheduler: Any, vllm_schedule: Callable[[], Result]) -> Result:
        """Choosing depths at the last moment gives asynchronous scheduling one more step's feedback."""
        # A waiting request counts too, since this pass may admit it.
        drops_drafts = self._setup.drafts_need_greedy and any(map(is_sampled, scheduler.requests.values()))
        for request in scheduler.running if drops_drafts else ():
            request.spec_token_ids = []
        step, limits = self._safely(self._decide, scheduler) or (None, Limits())
        if drops_drafts and limits.rounds is None:  # without a table of depths, vLLM pads newcomers' drafts
            limits = replace(limits, rounds=self._setup.max_depth)
        with imposed(scheduler, limits):
            output = vllm_schedule()
        self._safely(self._follow, output, step, limits)
        return output

    def update(
        self, scheduler: Any, scheduler_output: Any, model_output: Any, vllm_update: Callable[[], Result]
    ) -> Result:
        if step := self._in_flight.pop(id(scheduler_output), None):
            self._safely(step.read_output, scheduler_output, model_output)
        result = vllm_update()
        self._safely(self._learn, scheduler, step)
        return result

    def close(self) -> None:
        if self._archive:
            self._archive.close()

    def _safely(self, call: Callable[..., Result], *arguments: Any) -> Result | None:
        if self.is_bypassed:
            return None
        try:
            return call(*arguments)
        except Exception:
            logger.exception("specrl cannot follow vLLM's scheduler. Serving goes on at vLLM's own depths.")
            self.is_bypassed = True
            self.tracker.requests.clear()
            self.tracker.row_of.clear()
            self._in_flight.clear()
            self._report.bypassed()
            return None

    def _track(self, request: Any) -> None:
        # A resumable request's output turns into more prompt, which no history survives.
        if request.resumable or not request.sampling_params:
            self._strangers.append(request)
            return
        self._forget(request.request_id)  # a finished one may have had its name
        self.tracker.track(
            request, self._clock(), self._environment.targets_of(request.sampling_params.extra_args)
        )

    def _forget(self, name: str) -> None:
        if (request_id := self.tracker.forget(name)) is not None and self._archive:
            self._archive.forget(request_id)

    def _decide(self, scheduler: Any) -> tuple[Step, Limits]:
        now, ready = self._clock(), self.tracker.decoding(scheduler)
        if self._busy_since is None:
            self._busy_since = now
        if scheduler.use_pp:  # a request waits for its last pass to leave the pipeline
            ready = [one for one in ready if _has_left_pipeline(one, scheduler, self._setup.asynchronous)]
        step = self.tracker.observe(scheduler, ready, now)
        plan = self.guard.decide(step.observation) if ready else self.guard.idle_plan
        if self._setup.shortens:
            step.shorten(plan)
        step.record.plan = plan
        limits = self._limiter.limits(scheduler, step, plan)
        if self._strangers:  # what they need of the pass is unknown
            self._strangers = [r for r in self._strangers if scheduler.requests.get(r.request_id) is r]
            limits = Limits(limits.rounds)
        if step.reading:
            self._report.budget = limits.budget
        return step, limits

    def _follow(self, output: Any, step: Step, limits: Limits) -> None:
        step.follow(output)
        self._limiter.follow(limits, output)
        for name in output.finished_req_ids:  # aborted ones too
            if (request := self.tracker.requests.get(name)) and request.is_finished():
                self._forget(name)
        if step.tokens:
            self._in_flight[id(output)] = step

    def _learn(self, scheduler: Any, step: Step | None) -> None:
        now = self._clock()
        # From output to output, as the drafter and the next pass overlap with the scheduler on a GPU.
        seconds = None if self._busy_since is None else now - self._busy_since
        self._busy_since = now if scheduler.running else None
        if step:
            self._settle(step, self.tracker.settle(step, scheduler.finished_req_ids, now, seconds), now)
        if not scheduler.running or now - self._chores_at >= min(
            CHORE_SECONDS, self._environment.log_seconds
        ):
            self._chores_at = now
            self._reload()
            self._report.publish(self.guard, now)

    def _settle(self, step: Step, record: StepRecord, now: float) -> None:
        if step.requests:
            self.guard.notice(record)
            self._report.notice(record, step.rounds)
        if self._archive:
            self._archive.notice(record)
            for request_id in record.observation.ids[record.delivered == 0].tolist():
                if request_id not in self._monitor.table.row_of:  # a pass in flight can outlive its request
                    self._archive.forget(request_id)
        self._passes += 1
        if isinstance(self._controller, Untrained) and doubt_after(self._passes) and not self.guard.reason:
            self._report.publish(self.guard, now)
            self._start(self._controller)

    def _reload(self) -> None:
        try:
            if not (self._policy_file and (policy := self._policy_file.newer())):
                return
        except InputError as error:
            logger.error("The controller stays as it is. %s", error)
            self._report.reloaded("failed")
            return
        self.install(policy)
        logger.info("specrl: now running the policy %s.", self._policy_file.path)
        self._report.reloaded("loaded")


def is_sampled(request: Any) -> bool:
    return bool(request.sampling_params and request.sampling_params.temperature)


def _has_left_pipeline(request: Any, scheduler: Any, asynchronous: bool) -> bool:
    if asynchronous:
        return bool(request.next_decode_eligible_step <= scheduler.current_step + 1)
    return not request.num_in_flight_tokens


def _reads_matches(controller: Controller) -> bool:
    inner = controller.controller if isinstance(controller, Policy) else controller
    if isinstance(inner, DepthNetwork):
        return not MATCH_FEATURES.isdisjoint(inner.feature_names)
    return isinstance(inner, ChoiceNetwork) or (
        isinstance(inner, Agent) and isinstance(inner.actions, Actions)
    )
