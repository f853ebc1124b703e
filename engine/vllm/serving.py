"""Runs a controller around the calls of vLLM's scheduler, so that no fault of ours reaches a request.

It imports no vLLM.
"""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from specrl.engine.control.heartbeat import Description
from specrl.engine.control.replica import Replica
from specrl.engine.control.stretches import Arm
from specrl.engine.control.switchback import Switchback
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
from specrl.engine.vllm.drafts import Drafts, apply_depths, inner_controller
from specrl.engine.vllm.environment import Environment, PolicyFile, logger
from specrl.engine.vllm.limits import Limiter, Limits, imposed
from specrl.engine.vllm.report import Report
from specrl.engine.vllm.setup import Setup
from specrl.engine.vllm.skipping import SKIP_ATTRIBUTE
from specrl.engine.vllm.timing import StepTimes
from specrl.engine.vllm.tracking import RequestTracker, Step
from specrl.engine.vllm.untrained import doubt_after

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
        self.tracker = RequestTracker(self._monitor, setup)
        self.is_bypassed = False  # set by a fault; vLLM then schedules as if we were not there
        self._limiter, self._drafts = Limiter(setup, self.tracker), Drafts(setup)
        self._times = StepTimes(setup, self._monitor)
        self._report = Report(environment.log_seconds, clock(), setup.rank)
        about = {"engine": "vllm", "max_depth": max_depth, "traits": asdict(setup.traits)} | setup.about
        folder = environment.record_folder
        self._archive = Archive(folder, about, self._report.recorded, logger) if folder else None
        self._strangers: list[Any] = []  # requests that cannot be followed
        self._in_flight: dict[int, Step] = {}  # by the id() of the scheduler's output
        self._chores_at = clock()
        self._passes = 0
        self._policy_file = environment.policy and PolicyFile(environment.policy, setup.about)
        self.switchback = Switchback(Arm("", None), self._guarded)
        if name := environment.function:
            function = import_function(name, POLICY_VARIABLE)
            self.install(Agent.of_function(function, setup.max_batch_size, max_depth), name)
        elif policy := self._policy_file and self._policy_file.newer():
            self.install(policy, str(environment.policy))
        else:
            self.install(auto(), "auto")

        def describe() -> Description:
            limits = max_depth, setup.max_batch_size
            return Description(about, setup.traits, *limits, self._monitor.costs, is_vllm_server=True)

        path = environment.control_folder
        self.replica = path and Replica(path, self.switchback, describe, self._report.metrics, logger)
        if self.replica:
            self.replica.start()

    def _guarded(self, controller: Controller) -> Guard:
        # `planner` stands in for a broken controller. If it fails too, vLLM goes on without us.
        return Guard(Explorer(controller) if self._archive else controller, planner_drafts=True)

    def install(self, controller: Controller, name: str) -> None:
        """As the server's own, which runs unless the control folder names another."""
        if self._archive and isinstance(controller, Policy):
            self._archive.recorder.about = controller.about | self._archive.recorder.about
        self.switchback.own = Arm(name, self._guarded(controller))
        self._report.metrics.show_controllers(self.switchback.baseline.name, None)
        self._is_profiled = controller.priors is not None
        if controller.priors:
            self._monitor.adopt(controller.priors)
        else:
            self._monitor.start_from_fit(doubt_after(self._passes) or 1.0)

    def add(self, scheduler: Any, request: Any) -> None:
        self._safely(self._track, scheduler, request)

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
            self._safely(lambda: step.read_output(scheduler_output, model_output, trims=self._setup.trims))
        result = vllm_update()
        self._safely(self._learn, scheduler, step, model_output)
        return result

    def close(self) -> None:
        if self.replica:
            self.replica.close()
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
            if self.replica:
                self.replica.give_up("specrl no longer steers this server, whose log says why. Restart it.")
            return None

    def _track(self, scheduler: Any, request: Any) -> None:
        # A resumable request's output turns into more prompt, which no history survives.
        if request.resumable or not request.sampling_params:
            self._strangers.append(request)
            return
        self._forget(request.request_id)  # a finished one may have had its name
        targets = self._environment.targets_of(request.sampling_params.extra_args)
        self.tracker.track(request, self._clock(), targets)
        if self._setup.shares_prompts and min(targets) < math.inf:
            self.tracker.look_up_prefix(scheduler, request)

    def _forget(self, name: str) -> None:
        self._drafts.stale.discard(self.tracker.requests.get(name))
        if (request_id := self.tracker.forget(name)) is not None and self._archive:
            self._archive.forget(request_id)

    def _decide(self, scheduler: Any) -> tuple[Step, Limits]:
        now, ready, (name, guard) = self._clock(), self.tracker.decoding(scheduler), self.switchback.arm
        self._times.begin(now)
        if scheduler.use_pp:  # a request waits for its last pass to leave the pipeline
            ready = [one for one in ready if _has_left_pipeline(one, scheduler, self._setup.asynchronous)]
        self.tracker.finds_matches = self._setup.guess.draft is None or any(
            map(_reads_matches, self.switchback.guards)
        )
        if guard:
            self._drafts.withdraw_stale(ready)
        step = self.tracker.observe(scheduler, ready, now)
        if not guard:
            self._report.budget = None
            return step, Limits()
        plan = guard.idle_plan
        if ready:
            plan = guard.decide(step.observation)
            plan = self._drafts.adjusted(step, plan, name, guard, is_profiled=self._is_profiled)
        step.skips_drafter &= not self._strangers
        apply_depths(self._setup, step, plan)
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
        self._drafts.follow(step)
        if step.skips_drafter:
            setattr(output, SKIP_ATTRIBUTE, True)
        self.switchback.carries_over = bool(self._drafts.stale) or (
            self.switchback.carries_over and self.switchback.orders.trial is not None
        )
        for name in output.finished_req_ids:  # aborted ones too
            if (request := self.tracker.requests.get(name)) and request.is_finished():
                self._forget(name)
        if step.tokens:
            self._in_flight[id(output)] = step

    def _learn(self, scheduler: Any, step: Step | None, model_output: Any) -> None:
        now = self._clock()
        timing = self._times.end(step, now, is_busy=bool(scheduler.running))
        if step:
            self._settle(step, self.tracker.settle(step, scheduler.finished_req_ids, now, timing))
        self._times.take_true_times(step, model_output)
        chore_seconds = min(CHORE_SECONDS, self._environment.log_seconds)
        if not scheduler.running or now - self._chores_at >= chore_seconds:
            self._chores_at = now
            self._reload()
            self._report.publish(self.switchback, now)

    def _settle(self, step: Step, record: StepRecord) -> None:
        self.switchback.notice(record)
        if step.requests:
            self._drafts.notice(step, record)
            self._report.notice(record, step.rounds, step.skips_drafter)
        if self._archive:
            self._archive.notice(record)
            for request_id in record.observation.ids[record.delivered == 0].tolist():
                if request_id not in self._monitor.table.row_of:  # a pass in flight can outlive its request
                    self._archive.forget(request_id)
        if step.skips_drafter:
            return
        self._passes += 1
        if not self._is_profiled and (doubt := doubt_after(self._passes)):
            self._monitor.start_from_fit(doubt)
            for guard in self.switchback.guards:
                guard.forget_timings()

    def _reload(self) -> None:
        try:
            if not (self._policy_file and (policy := self._policy_file.newer())):
                return
        except InputError as error:
            logger.error("The controller stays as it is. %s", error)
            self._report.reloaded("failed")
            return
        self.install(policy, str(self._environment.policy))
        logger.info("specrl: now running the policy %s.", self._policy_file.path)
        self._report.reloaded("loaded")


def is_sampled(request: Any) -> bool:
    return bool(request.sampling_params and request.sampling_params.temperature)


def _has_left_pipeline(request: Any, scheduler: Any, asynchronous: bool) -> bool:
    if asynchronous:
        return bool(request.next_decode_eligible_step <= scheduler.current_step + 1)
    return not request.num_in_flight_tokens


def _reads_matches(guard: Guard) -> bool:
    inner = inner_controller(guard)
    if isinstance(inner, DepthNetwork):
        return not MATCH_FEATURES.isdisjoint(inner.feature_names)
    return isinstance(inner, ChoiceNetwork) or (
        isinstance(inner, Agent) and isinstance(inner.actions, Actions)
    )
