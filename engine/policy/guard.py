"""Keeps a faulty or slow controller from hurting a running service."""

import logging
from collections import Counter, deque
from contextlib import suppress
from itertools import chain
from statistics import median, quantiles

import numpy as np

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import Controller, Plan, idle_plan, is_sound
from specrl.engine.core.record import StepRecord
from specrl.engine.policy.rules import PLANNER, planner_of

logger = logging.getLogger(__name__)

WINDOW_STEPS = 200
MIN_SPEEDUP = 0.9  # over plain decoding, across a window
PROBE_EVERY = 100  # steps; a plain step now and then measures what plain decoding costs today
WELL_AHEAD, RARER_PROBES = 1.1, 5  # above this speed-up, a probe costs most and tells least
RETRY_AFTER_STEPS = 2000
FALLBACK_REASONS = ("error", "nonsense", "slow")


class Guard:
    """Wraps a controller, and stops its drafts when it must. Pass every step's record to `notice`.

    After an exception or a plan that makes no sense, `planner` takes over for good, and drafts only with
    `planner_drafts`. After slowness its planner still shares out the prompts, but drafts nothing for a while:
    the load that it handled badly may pass.
    """

    def __init__(self, controller: Controller, *, planner_drafts: bool = False) -> None:
        self.controller = controller
        self.allows_slowness = False  # for a controller whose speed is being measured
        self._planner_drafts = planner_drafts
        self.reason: str | None = None  # one of FALLBACK_REASONS while fallen back
        self.fallbacks: Counter[str] = Counter()
        self._steps = 0
        self._retry_at = 0
        self._probe: Plan | None = None
        self._is_well_ahead = False
        self._plain_ratios: deque[float] = deque(maxlen=5)  # measured over profiled, on plain steps
        self._window: deque[tuple[float, float]] = deque(maxlen=WINDOW_STEPS)

    @property
    def priors(self) -> Priors | None:
        return self.controller.priors

    @property
    def idle_plan(self) -> Plan:
        return idle_plan(self.controller if self.reason in (None, "slow") else PLANNER)

    def decide(self, observation: Observation) -> Plan:
        self._steps += 1
        if self.reason == "slow" and self._steps >= self._retry_at:
            logger.warning("Trying the depth policy again.")
            self.reason = None
        is_probe = self._steps % (PROBE_EVERY * (RARER_PROBES if self._is_well_ahead else 1)) == 0
        if self.reason == "slow" or (is_probe and not self.reason and not self.allows_slowness):
            # Not the controller's own plan, since making that may be what is slow.
            self._probe = planner_of(self.controller).decide(observation).without_drafts(observation)
            return self._probe
        if self.reason or (plan := self._sound_plan(observation)) is None:
            plan = PLANNER.decide(observation)
            return plan if self._planner_drafts else plan.without_drafts(observation)
        return plan

    def is_overruling(self, plan: Plan) -> bool:
        """Whether this plan, which it has just made, is plain decoding in the controller's place."""
        return plan is self._probe

    def forget_timings(self) -> None:
        """After the engine's profile has changed, by which they were scaled."""
        self._window.clear()
        self._plain_ratios.clear()

    def _sound_plan(self, observation: Observation) -> Plan | None:
        try:
            plan = self.controller.decide(observation)
        except Exception as error:
            self._fall_back("error", f"raised {error!r}")
            return None
        with suppress(AttributeError, TypeError, ValueError, OverflowError):  # not even a plan
            if is_sound(plan, len(observation)):
                return plan
        self._fall_back("nonsense", "returned a plan that makes no sense")
        return None

    def notice(self, record: StepRecord) -> None:
        if self.reason or self.allows_slowness or record.plan.is_exploring or not len(record.observation):
            return
        profiled, seconds = record.observation.profiled_plain_seconds, record.decode_seconds
        if record.plan is self._probe:
            self._plain_ratios.append(seconds / profiled)
        # What plain decoding would need for these tokens, by the profile; and what they took.
        self._window.append((profiled * record.tokens / len(record.observation), seconds))
        if self._steps % 10 or len(self._window) < WINDOW_STEPS or len(self._plain_ratios) < 2:
            return
        # By tenths, so that one stall cannot condemn the policy.
        tenths = np.fromiter(chain.from_iterable(self._window), float).reshape(10, -1, 2).sum(1)
        speedups = (tenths[:, 0] * median(self._plain_ratios) / tenths[:, 1]).tolist()
        _, typical, upper_quartile = quantiles(speedups, method="inclusive")
        self._is_well_ahead = typical > WELL_AHEAD
        if upper_quartile < MIN_SPEEDUP:
            self._retry_at = self._steps + RETRY_AFTER_STEPS
            self._fall_back("slow", f"ran at {typical:.2f} times the speed of plain decoding")

    def _fall_back(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.fallbacks[reason] += 1
        self._window.clear()
        logger.warning("The depth policy %s; falling back to a safe rule.", detail)
