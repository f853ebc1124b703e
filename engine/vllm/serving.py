"""Runs a policy around the calls of vLLM's scheduler, so that no fault of ours reaches a request.

It imports no vLLM.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from specrl.engine.config import NGRAM
from specrl.engine.control.guard import Guard
from specrl.engine.control.monitor import Monitor
from specrl.engine.control.observation import Priors, Traits
from specrl.engine.control.plan import DEPTH_LIMIT, Controller
from specrl.engine.control.policy import Policy
from specrl.engine.control.record import StepRecord
from specrl.engine.control.recorder import Explorer, Recorder
from specrl.engine.control.rules import Rule, Setting
from specrl.engine.control.version1 import DepthNetwork
from specrl.engine.costs import Costs
from specrl.engine.errors import InputError
from specrl.engine.vllm.command import POLICY_VARIABLE, RECORD_VARIABLE, require_history_only
from specrl.engine.vllm.steering import Outcome, Steering, Step

logger = logging.getLogger("vllm.specrl")  # under vLLM's logger, whose handlers are the only ones there

LOG_VARIABLE = "SPECRL_LOG_SECONDS"
LOG_SECONDS = 10.0
SAVE_SECONDS = 60.0
WHOLE_DRAFTS = Rule({1: Setting(DEPTH_LIMIT)})  # what vLLM does without us
UNKNOWN_DRAFTER_COST = 0.1  # of the target's
MATCH_FEATURES = frozenset({"lookup_match", "lookup_chance", "mean_lookup_chance"})
Result = TypeVar("Result")


class DepthLog:
    """A periodic line that says which depths were verified."""

    def __init__(self, every_seconds: float) -> None:
        self._every_seconds = every_seconds
        self._written_at = time.perf_counter()
        self._depths: Counter[int] = Counter()
        self._steps = self._ragged_steps = self._accepted = 0

    def notice(self, record: StepRecord, now: float, fallback_reason: str | None) -> None:
        used = record.used[record.delivered > 0].tolist()
        self._depths.update(used)
        self._steps += 1
        self._ragged_steps += len(set(used)) > 1
        self._accepted += int(record.accepted.sum())
        if now - self._written_at < self._every_seconds:
            return
        logger.info(
            "specrl: %d steps, %d with different depths; verified depths %s; %d of %d draft tokens accepted; "
            "last step verified %s%s",
            self._steps,
            self._ragged_steps,
            dict(sorted(self._depths.items())),
            self._accepted,
            sum(depth * count for depth, count in self._depths.items()),
            record.used[:16].tolist(),
            f"; on vLLM's own depths ({fallback_reason})" if fallback_reason else "",
        )
        self._written_at, self._steps, self._ragged_steps, self._accepted = now, 0, 0, 0
        self._depths.clear()


class Serving:
    """`schedule` and `update` wrap the scheduler's methods. Several passes can be in flight between them."""

    def __init__(
        self,
        controller: Controller,
        steering: Steering,
        about: dict[str, Any],
        *,
        asynchronous: bool,
        record_folder: Path | None = None,
        log_seconds: float = LOG_SECONDS,
    ) -> None:
        self.guard = Guard(Explorer(controller) if record_folder else controller, WHOLE_DRAFTS)
        self.steering = steering
        self.is_bypassed = False  # set by a fault; vLLM then schedules as if we were not there
        self._asynchronous = asynchronous
        self._recording = (Recorder(about), record_folder) if record_folder else None
        self._log = DepthLog(log_seconds)
        self._in_flight: dict[int, Step] = {}  # by the id() of the scheduler's output
        self._busy_since: float | None = None
        self._saved_at = time.perf_counter()

    @classmethod
    def from_environment(
        cls,
        about: dict[str, Any],
        max_depth: int,
        max_model_len: int,
        *,
        asynchronous: bool,
        environment: Mapping[str, str] = os.environ,
    ) -> "Serving":
        """`about` names the `target` and the `draft` that vLLM runs."""
        if not (name := environment.get(POLICY_VARIABLE)):
            raise InputError(
                f"{POLICY_VARIABLE} is not set. Set it to a policy file; `specrl export POLICY --to vllm` "
                "prints the whole command."
            )
        policy = Policy.load(Path(name, "policy.safetensors") if Path(name).is_dir() else name)
        require_history_only(policy, about)
        about = policy.about | {"engine": "vllm"} | about
        if differences := policy.differences(about):
            logger.warning(
                "The policy may be slower here (the text is unaffected): %s.", "; ".join(differences)
            )
        try:
            log_seconds = float(environment.get(LOG_VARIABLE) or LOG_SECONDS)
        except ValueError:
            raise InputError(f"{LOG_VARIABLE} must be a number of seconds, such as 10.") from None
        target, draft = policy.priors.costs.target, policy.priors.costs.draft
        costs = Costs(
            target, None if about["draft"] == NGRAM else draft or target.scaled(UNKNOWN_DRAFTER_COST)
        )
        matches = about["draft"] == NGRAM
        if isinstance(policy.controller, DepthNetwork):
            matches = not MATCH_FEATURES.isdisjoint(policy.controller.feature_names)
        traits = Traits(sees_logits=False, drafts_ahead=True)
        return cls(
            policy,
            Steering(
                Monitor(Priors(costs, policy.priors.calibration), max_depth, traits),
                max_model_len,
                matches=matches,
            ),
            about,
            asynchronous=asynchronous,
            record_folder=_writable_folder(environment.get(RECORD_VARIABLE)),
            log_seconds=log_seconds,
        )

    def schedule(self, scheduler: Any, vllm_schedule: Callable[[], Result]) -> Result:
        """Choosing depths at the last moment gives asynchronous scheduling one more step's feedback."""
        step = self._safely(self._decide, scheduler)
        output = vllm_schedule()
        self._safely(self._follow, scheduler, output, step)
        return output

    def update(
        self, scheduler: Any, scheduler_output: Any, model_output: Any, vllm_update: Callable[[], Result]
    ) -> Result:
        outcome = self._safely(Outcome.read, scheduler_output, model_output)
        result = vllm_update()
        self._safely(self._learn, scheduler, scheduler_output, outcome)
        return result

    def save_recordings(self) -> None:
        self._saved_at = time.perf_counter()
        if self._recording:
            recorder, folder = self._recording
            try:
                recorder.save(folder)
            except InputError as error:
                logger.warning("%s Recording stops.", error)
                self._recording = None

    def _safely(self, call: Callable[..., Result], *arguments: Any) -> Result | None:
        if self.is_bypassed:
            return None
        try:
            return call(*arguments)
        except Exception:
            logger.exception("specrl cannot follow vLLM's scheduler. Serving goes on at vLLM's own depths.")
            self.is_bypassed = True
            self.steering.tracked.clear()
            self._in_flight.clear()
            return None

    def _decide(self, scheduler: Any) -> Step | None:
        now, known = time.perf_counter(), self.steering.tracked
        if self._busy_since is None:
            self._busy_since = now
        ready = [
            known[request.request_id]
            for request in scheduler.running
            if request.request_id in known
            and not request.is_prefill_chunk
            # Under pipeline parallelism, a synchronous scheduler waits for each request's last pass.
            and (self._asynchronous or not request.num_in_flight_tokens)
        ]
        if not ready:
            return None
        queue_length = sum(scheduler.get_request_counts()) - len(ready)
        step = self.steering.observe(ready, now, queue_length, scheduler.get_kv_cache_usage())
        if any(step.drafts):
            step.shorten(self.guard.decide(step.observation))
        return step

    def _follow(self, scheduler: Any, output: Any, step: Step | None) -> None:
        known = self.steering.tracked
        for request_id in output.finished_req_ids:  # aborted ones too
            if (tracked := self.steering.forget(request_id)) and self._recording:
                self._recording[0].forget(tracked.id)
        for new in output.scheduled_new_reqs:
            request = scheduler.requests[new.req_id]
            # A resumable request's output turns into more prompt, which no history survives.
            if new.req_id not in known and request.sampling_params and not request.resumable:
                self.steering.track(request, time.perf_counter())
        if step:
            self._in_flight[id(output)] = step
            self._give_back_drafts(step, output.num_scheduled_tokens, output.preempted_req_ids or ())

    @staticmethod
    def _give_back_drafts(step: Step, scheduled: Container[str], preempted: Container[str]) -> None:
        """A request that had to wait is decided afresh; else its draft could only ever shrink."""
        for tracked, draft in zip(step.tracked, step.drafts, strict=True):
            request = tracked.request
            if request.request_id not in scheduled and request.request_id not in preempted:
                request.spec_token_ids = draft

    def _learn(self, scheduler: Any, output: Any, outcome: Outcome) -> None:
        now, known = time.perf_counter(), self.steering.tracked
        # From output to output, as the drafter and the next pass overlap with the scheduler on a GPU.
        seconds = None if self._busy_since is None else now - self._busy_since
        self._busy_since = now if scheduler.running else None
        step = self._in_flight.pop(id(output), None)
        scheduled = output.num_scheduled_tokens.keys()
        observed = {tracked.request.request_id for tracked in step.tracked} if step else set()
        self.steering.count_prefill_tokens((known[key] for key in scheduled - observed if key in known), now)
        if step is None or observed.isdisjoint(scheduled):
            return
        if scheduled != observed:  # with a prefill in it, or only part of the batch
            seconds = None
        record = self.steering.settle(step, outcome, now, seconds)
        if seconds is not None:
            # The policy cannot stop the drafter, so it is judged against a step that verifies no draft.
            self.guard.notice(replace(record, drafted=record.used))
        self._log.notice(record, now, self.guard.reason)
        if self._recording:
            recorder = self._recording[0]
            recorder.notice(record)
            for tracked in step.tracked:  # a pass in flight can outlive its request
                if tracked.request.is_finished():
                    recorder.forget(tracked.id)
            if now - self._saved_at > SAVE_SECONDS:
                self.save_recordings()


def _writable_folder(name: str | None) -> Path | None:
    if not name:
        return None
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        if not os.access(name, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise InputError(
            f"Cannot record to {name}: {error.strerror}. Set {RECORD_VARIABLE} to a writable folder."
        ) from error
    return Path(name)
