"""Keeps a faulty or slow controller from hurting a running service."""

import logging
import operator
from collections import Counter, deque
from statistics import median

import numpy as np

from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import DEPTH_LIMIT, Controller, Plan, idle_plan
from specrl.engine.core.record import StepRecord
from specrl.engine.core.sequences import NUM_DRAFTERS
from specrl.engine.costs.model import Ints
from specrl.engine.policy.rules import OFF

logger = logging.getLogger(__name__)

WINDOW_STEPS = 200
MIN_SPEEDUP = 0.9  # over plain decoding, across a window
PROBE_EVERY = 100  # steps; a plain step now and then measures what plain decoding costs today
WELL_AHEAD, RARER_PROBES = 1.1, 5  # above this speed-up, a probe costs most and tells least
RETRY_AFTER_STEPS = 2000
FALLBACK_REASONS = ("error", "nonsense", "slow")
STEPS_IN_FLIGHT = 8  # between a decision and its record, at most


def is_sound(plan: Plan, size: int) -> bool:
    levels = [plan.floors] if plan.worths is None else [plan.floors, plan.worths]
    return bool(
        all(array.shape == (size,) for array in (plan.depths, plan.drafters, *levels))
        and plan.depths.dtype.kind == plan.drafters.dtype.kind == "i"
        and 0 <= plan.drafters.min() <= plan.drafters.max() < NUM_DRAFTERS
        and all(cap is None or operator.index(cap) >= 0 for cap in (plan.prefill_budget, plan.max_rounds))
        and (plan.length_penalty is None or plan.length_penalty >= 0)
        and 0 <= plan.depths.min() <= plan.depths.max() <= DEPTH_LIMIT
        and all(np.isfinite(array.sum()) for array in levels)
    )


class Guard:
    """A controller that hands over when it must. Pass every step's record to `notice`.

    After an exception or nonsense, `stand_in` takes over for good. After slowness it is plain decoding, which
    was measured to be faster, and only for a while: the load that the controller handled badly may pass.
    """

    def __init__(self, controller: Controller, stand_in: Controller = OFF) -> None:
        self.controller = controller
        self.stand_in = stand_in
        self.reason: str | None = None  # one of FALLBACK_REASONS while fallen back
        self.fallbacks: Counter[str] = Counter()
        self._steps = 0
        self._retry_at = 0
        self._probed: Ints | None = None
        self._is_well_ahead = False
        self._plain_ratios: deque[float] = deque(maxlen=5)  # measured over profiled, on plain steps
        self._window: deque[tuple[float, float]] = deque(maxlen=WINDOW_STEPS)
        self._explored: deque[Ints] = deque(maxlen=STEPS_IN_FLIGHT)  # the depths that such plans asked for

    @property
    def priors(self) -> Priors | None:
        return self.controller.priors

    @property
    def _fallback(self) -> Controller:
        return OFF if self.reason == "slow" else self.stand_in

    @property
    def idle_plan(self) -> Plan:
        return idle_plan(self._fallback if self.reason else self.controller)

    def decide(self, observation: Observation) -> Plan:
        self._steps += 1
        if self.reason == "slow" and self._steps >= self._retry_at:
            logger.warning("Trying the depth policy again.")
            self.reason = None
        if self.reason:
            return self._fallback.decide(observation)
        if self._steps % (PROBE_EVERY * (RARER_PROBES if self._is_well_ahead else 1)) == 0:
            probe = OFF.decide(observation)
            self._probed = probe.depths  # which marks its record, however late that comes
            return probe
        try:
            plan = self.controller.decide(observation)
        except Exception as error:
            self._fall_back("error", f"raised {error!r}")
            return self._fallback.decide(observation)
        try:
            if is_sound(plan, len(observation)):
                if plan.is_exploring:
                    self._explored.append(plan.depths)
                return plan
        except (AttributeError, TypeError):
            pass  # not even a plan
        self._fall_back("nonsense", "returned a plan that makes no sense")
        return self._fallback.decide(observation)

    def notice(self, record: StepRecord) -> None:
        if self.reason or not len(record.observation):
            return
        if any(record.asked is depths for depths in self._explored):
            return
        profiled = record.observation.profiled_plain_seconds
        if record.asked is self._probed:
            self._plain_ratios.append(record.decode_seconds / profiled)
        # What plain decoding would need for these tokens, by the profile; and what they took.
        self._window.append((profiled * float(record.delivered.mean()), record.decode_seconds))
        if self._steps % 10 or len(self._window) < WINDOW_STEPS or len(self._plain_ratios) < 2:
            return
        # By tenths, so that one stall cannot condemn the policy.
        tenths = np.array(self._window).reshape(10, -1, 2).sum(1)
        speedups = tenths[:, 0] * median(self._plain_ratios) / tenths[:, 1]
        self._is_well_ahead = bool(np.median(speedups) > WELL_AHEAD)
        if np.quantile(speedups, 0.75) < MIN_SPEEDUP:
            self._retry_at = self._steps + RETRY_AFTER_STEPS
            self._fall_back("slow", f"ran at {np.median(speedups):.2f} times the speed of plain decoding")

    def _fall_back(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.fallbacks[reason] += 1
        self._window.clear()
        logger.warning("The depth policy %s; falling back to a safe rule.", detail)
