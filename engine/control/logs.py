"""What a server logs while it explores: numbers only, with no text and no token ids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from specrl.engine.control.switchback import Pair
from specrl.engine.core.arrays import Bools, Float32s, Floats, Ints
from specrl.engine.policy.price_features import BATCH_FEATURES, BATCH_WIDTH
from specrl.engine.storage import open_arrays, save_arrays

FORMAT_VERSION = 1
MOST_STEPS = 64  # of a stretch; of a longer one, steps are taken evenly


def _log_probability(offsets: Float32s, deviations: Floats) -> float:
    offsets, deviations = offsets[deviations > 0], deviations[deviations > 0]
    return float(-(0.5 * (offsets / deviations) ** 2 + np.log(deviations * math.sqrt(2 * math.pi))).sum())


@dataclass(frozen=True)
class Log:
    """Stretches 2i and 2i + 1 are a pair."""

    policy: str  # the hash of the network that explored
    feature_names: tuple[str, ...]
    # Of each stretch.
    offsets: Float32s  # [stretches, outputs]: the action, less the network's own outputs
    log_probabilities: Floats
    has_targets: Bools
    costs: Floats  # seconds for each second of plain decoding's work
    finished: Ints
    met: Ints
    # Of each step.
    stretches: Ints
    features: Float32s  # [steps, features]
    batch_sizes: Ints
    tokens: Ints
    seconds: Floats

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Log":
        """They are of one trial."""
        trial = pairs[0].trial
        stretches = [stretch for pair in pairs for stretch in (pair.first, pair.second)]
        has_targets = np.repeat([pair.has_targets for pair in pairs], 2)
        offsets, deviations = np.array([s.offsets for s in stretches]), np.array(trial.noise)[1 * has_targets]
        kept = [s.steps[:: len(s.steps) // MOST_STEPS + 1] for s in stretches]
        steps = [step for own in kept for step in own]
        return cls(
            trial.candidate.digest or "",
            BATCH_FEATURES,
            offsets,
            np.array(list(map(_log_probability, offsets, deviations))),
            has_targets,
            np.array([stretch.cost for stretch in stretches]),
            np.array([stretch.finished for stretch in stretches]),
            np.array([stretch.met for stretch in stretches]),
            np.arange(len(kept)).repeat(list(map(len, kept))),
            np.array([step.features for step in steps], np.float32).reshape(-1, BATCH_WIDTH),
            np.array([step.batch_size for step in steps], np.int64),
            np.array([step.tokens for step in steps], np.int64),
            np.array([step.seconds for step in steps]),
        )

    def save(self, path: Path) -> None:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)[2:]}
        header = {"policy": self.policy, "feature_names": self.feature_names}
        save_arrays(path, "log", FORMAT_VERSION, header, arrays)

    @classmethod
    def load(cls, path: Path) -> "Log":
        with open_arrays(path, "log", FORMAT_VERSION) as (header, arrays):
            return cls(str(header["policy"]), tuple(header["feature_names"]), **arrays)
