"""`auto` on a vLLM that was never profiled: it starts from a guess, and learns its costs from the traffic."""

from dataclasses import replace

import numpy as np

from specrl.engine.control.observation import Observation
from specrl.engine.control.plan import Plan
from specrl.engine.control.slack import AUTO

# After this many passes the fitted costs become the profile, which is then doubted this many times as much
# as a measured one. A filter that starts far from the truth grows sure too soon, so it starts afresh.
DOUBT_AFTER = {0: 3.0, 16: 3.0, 64: 2.0, 256: 1.5}
RESTART_EVERY = 1024  # passes, later on
LEARNING_STEPS = 160
EARLY_TRIALS, LATE_TRIALS = 0.4, 0.01  # the share of steps that start a trial, at first and in the end


def doubt_after(passes: int) -> float | None:
    """None while the fit should go on as it is."""
    return DOUBT_AFTER.get(passes, None if passes % RESTART_EVERY else 1.0)


class Untrained:
    """One time for the whole step cannot tell drafting from verifying, unless the depth varies."""

    priors = None
    idle_plan = AUTO.idle_plan

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._steps = 0
        self._trial: int | None = None  # a depth that was drafted in the last step, to be verified in this

    def decide(self, observation: Observation) -> Plan:
        plan, trial = AUTO.decide(observation), self._trial
        self._steps, self._trial = self._steps + 1, None
        early = EARLY_TRIALS * (1 - self._steps / LEARNING_STEPS)
        if trial is None and self._rng.random() < max(early, LATE_TRIALS):
            nearby = int(plan.depths.max()) + int(self._rng.choice((-1, 1)))
            depth = int(self._rng.integers(observation.max_depth + 1)) if early > 0 else nearby
            self._trial = min(max(depth, 0), observation.max_depth)
            return replace(plan, max_rounds=self._trial, is_exploring=True)
        if trial is None:
            return plan
        return replace(plan, depths=np.full(len(observation), trial), is_exploring=True)
