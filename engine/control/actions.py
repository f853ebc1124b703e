"""From a network's choices to a plan. Training and serving both go through this."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from specrl.engine.control.ledger import MAIN
from specrl.engine.control.plan import DEPTH_LIMIT, Plan
from specrl.engine.costs import Floats, Ints

FLOORS = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6)
WORTHS = (0.3, 0.75, 1.0, 1.3, 3.0)


@dataclass(frozen=True)
class Actions:
    """Each sequence picks a depth and, unless `depth_only`, a drafter, a floor and a worth for the trim."""

    max_depth: int = 8
    min_depth: int = 0
    depth_only: bool = False
    floors: tuple[float, ...] = FLOORS
    worths: tuple[float, ...] = WORTHS

    def __post_init__(self) -> None:
        if not 0 <= self.min_depth <= self.max_depth <= DEPTH_LIMIT:
            raise ValueError(f"depths must lie from 0 to {DEPTH_LIMIT}")

    @property
    def sizes(self) -> list[int]:
        """How many choices each part has."""
        depths = self.max_depth - self.min_depth + 1
        return [depths] if self.depth_only else [depths, 2, len(self.floors), len(self.worths)]

    @cached_property
    def _levels(self) -> tuple[Floats, Floats]:
        return np.array(self.floors, float), np.array(self.worths, float)

    def to_plan(self, choices: Ints) -> Plan:
        """`choices` is [..., N, len(sizes)]."""
        depths = choices[..., 0] + self.min_depth
        if self.depth_only:
            return Plan(depths, np.full(depths.shape, MAIN), np.zeros(depths.shape))
        floors, worths = self._levels
        return Plan(depths, choices[..., 1], floors[choices[..., 2]], worths[choices[..., 3]])

    def nearest(self, plan: Plan) -> Ints:
        """The choices closest to a rule's plan. No trim is the highest worth."""
        depths = np.clip(plan.depths, self.min_depth, self.max_depth) - self.min_depth
        if self.depth_only:
            return depths[:, None]
        floors, worths = self._levels
        wanted = np.full(len(depths), worths.max()) if plan.worths is None else plan.worths
        levels = [abs(floors - plan.floors[:, None]).argmin(1), abs(worths - wanted[:, None]).argmin(1)]
        return np.stack([depths, plan.drafters, *levels], axis=1)
