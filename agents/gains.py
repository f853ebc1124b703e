"""What one controller gains over another, from their scores in the same episodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

ROUNDING = 1e-9


class Gain(NamedTuple):
    """A mean difference of scores, with its 95% interval. Of an objective, scores are logarithms."""

    mean: float
    low: float
    high: float
    episodes: int

    @classmethod
    def of(cls, scores: Sequence[float], others: Sequence[float]) -> "Gain":
        """By Student's t, from at least two episodes."""
        differences, count = np.subtract(scores, others), len(scores)
        mean = float(differences.mean())
        margin = float(stdtrit(count - 1, 0.975) * differences.std(ddof=1) / math.sqrt(count))
        return cls(mean, mean - margin, mean + margin, count)

    @property
    def is_clear(self) -> bool:
        return self.low > ROUNDING
