"""Steadies the drafter's rounds. vLLM drafts a step ahead, so a change can waste a round.

A controller that plans by cost wavers between neighbouring counts, since step times are noisy.
"""

from dataclasses import replace

import numpy as np

from specrl.engine.core.observation import Observation
from specrl.engine.core.plan import Plan
from specrl.engine.vllm.untrained import octave

MEMORY = 128  # steps, in the moving average of what the controller asks for
EARLY_MEMORY = 0.2  # of the steps so far, if that is less: the first choices came from guessed costs
MARGIN = 0.65  # rounds, by which that average must differ from the held count to move it


class SteadyRounds:
    def __init__(self) -> None:
        self._by_octave: dict[int, tuple[int, float, int]] = {}  # of the batch size: steps, average, held

    def steadied(self, plan: Plan, observation: Observation) -> Plan:
        """A latency target can need a quick change, so its plans stay as they are."""
        if (wanted := plan.max_rounds) is None or plan.is_exploring or observation.has_targets:
            return plan
        near = octave(len(observation))
        steps, average, held = self._by_octave.get(near, (0, 0.0, wanted))
        average += (wanted - average) / min(1 + EARLY_MEMORY * steps, MEMORY)
        held = round(average) if abs(average - held) > MARGIN else held
        self._by_octave[near] = steps + 1, average, held
        if held == wanted:
            return plan
        # A sequence that was to verify its whole draft still does.
        return replace(
            plan, depths=np.where(plan.depths >= max(wanted, 1), held, plan.depths), max_rounds=held
        )
