"""For a server with no profile: its costs start as a guess, and follow its traffic."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from specrl.engine.core.observation import Observation
from specrl.engine.core.plan import Plan

# After this many passes the fitted costs become the profile, which is then doubted this many times as much
# as a measured one. A filter that starts far from the truth grows sure too soon, so it starts afresh.
DOUBT_AFTER = {0: 3.0, 16: 3.0, 64: 2.0, 256: 1.5}
RESTART_EVERY = 1024  # passes, later on
# The share of steps that start a trial: at a batch size that is new, and after this many steps near it.
EARLY_TRIALS, LATE_TRIALS, LEARNING_STEPS = 0.6, 0.01, 48


def octave(batch_size: float) -> int:
    """Centred on the powers of two, at which loads are often held."""
    return round(math.log2(batch_size))


def doubt_after(passes: int) -> float | None:
    """None while the fit should go on as it is."""
    return DOUBT_AFTER.get(passes, None if passes % RESTART_EVERY else 1.0)


class DepthTrials:
    """One time for the whole step cannot tell drafting from verifying, unless the depth varies."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._steps: Counter[int] = Counter()  # by the octave of the batch size
        self._trial: int | None = None  # a depth that was drafted in the last step, to be verified in this

    def varied(self, plan: Plan, observation: Observation) -> Plan:
        near, trial, self._trial = octave(len(observation)), self._trial, None
        self._steps[near] += 1
        share = max(EARLY_TRIALS * (1 - self._steps[near] / LEARNING_STEPS), LATE_TRIALS)
        if trial is None and self._rng.random() < share:
            depth = int(plan.depths.max())
            nearby = [other for other in (depth - 1, depth + 1) if 0 <= other <= observation.max_depth]
            self._trial = int(self._rng.choice(nearby))
            return replace(plan, max_rounds=self._trial, is_exploring=True)
        if trial is None:
            return plan
        return replace(plan, depths=np.full(len(observation), trial), is_exploring=True)
