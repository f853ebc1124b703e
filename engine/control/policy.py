"""A trained policy: its NumPy runtime and its file."""

import os
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrl.engine.control.actions import Actions
from specrl.engine.control.calibration import Calibration
from specrl.engine.control.features import FEATURE_SETS, FEATURES, features
from specrl.engine.control.observation import Observation, Priors
from specrl.engine.control.plan import Plan
from specrl.engine.control.rules import at_batch_size
from specrl.engine.costs import Costs, Ints
from specrl.engine.storage import open_arrays, save_arrays

FORMAT_VERSION = 1
Weights = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Policy:
    """One small tanh network, shared by all sequences."""

    layers: list[tuple[Weights, Weights]]  # (weight [out, in], bias [out])
    feature_names: tuple[str, ...]
    actions: Actions
    priors: Priors
    objective: str = "throughput"
    about: dict[str, Any] = field(default_factory=dict)  # `Engine.describe()` where it was trained
    summary: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if unknown := set(self.feature_names) - set(FEATURES):
            raise ValueError(f"it reads unknown features: {', '.join(sorted(unknown))}")
        width = len(self.feature_names)
        for weight, bias in self.layers:
            if bias.ndim != 1 or weight.shape != (len(bias), width):
                raise ValueError("its layers do not fit together")
            if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
                raise ValueError("its weights are not finite")
            width = len(bias)
        if not self.layers or width != sum(self.actions.sizes):
            raise ValueError("its last layer does not fit its actions")

    @property
    def feature_set(self) -> str:
        return "history" if set(self.feature_names) <= set(FEATURE_SETS["history"]) else "full"

    @property
    def needs_logits(self) -> bool:
        return self.feature_set != "history" or not self.actions.depth_only

    @cached_property
    def _columns(self) -> Ints:
        return np.array([FEATURES.index(name) for name in self.feature_names])

    @cached_property
    def _parts(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate(self.actions.sizes, initial=0)))

    def choose(self, rows: Weights) -> Ints:
        """The most likely choices, [N, parts], for rows of `features`."""
        x = rows[:, self._columns]
        for weight, bias in self.layers[:-1]:
            x = np.tanh(x @ weight.T + bias)
        weight, bias = self.layers[-1]
        logits = x @ weight.T + bias
        return np.array([logits[:, start:end].argmax(1) for start, end in self._parts]).T

    def decide(self, observation: Observation) -> Plan:
        return self.plan(self.choose(features(observation)), observation)

    def plan(self, choices: Ints, observation: Observation) -> Plan:
        """Where the drafter runs ahead, it goes as deep as the table that the policy was trained under."""
        plan = self.actions.to_plan(choices)
        if observation.drafts_ahead and self.draft_table:
            return replace(plan, max_rounds=at_batch_size(self.draft_table, len(observation)))
        return plan

    @cached_property
    def draft_table(self) -> dict[int, int]:
        """From each batch size up; empty unless it was trained on an engine that drafts ahead."""
        return {int(size): int(depth) for size, depth in (self.summary.get("draft_table") or {}).items()}

    def differences(self, about: dict[str, Any]) -> list[str]:
        """How the engine that `about` describes differs from the one it was trained on."""
        return [
            f"{key} is {about.get(key)}, but the policy was trained with {self.about.get(key)}"
            for key in ("target", "draft", "engine", "hardware")
            if self.about.get(key) != about.get(key)
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        header = {
            "feature_set": self.feature_set,
            "features": self.feature_names,
            "actions": asdict(self.actions),
            "objective": self.objective,
            "costs": self.priors.costs.to_json(),
            "calibration": asdict(self.priors.calibration),
            "about": self.about,
            "summary": self.summary,
        }
        arrays = {
            f"layers.{index}.{part}": array
            for index, layer in enumerate(self.layers)
            for part, array in zip(("weight", "bias"), layer, strict=True)
        }
        save_arrays(Path(path), "policy", FORMAT_VERSION, header, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Raises InputError for a missing, damaged or foreign file."""
        with open_arrays(Path(path), "policy", FORMAT_VERSION) as (header, arrays):
            actions = header["actions"] | {
                key: tuple(map(float, header["actions"][key])) for key in ("floors", "worths")
            }
            return cls(
                [(arrays[f"layers.{i}.weight"], arrays[f"layers.{i}.bias"]) for i in range(len(arrays) // 2)],
                tuple(header["features"]),
                Actions(**actions),
                Priors(Costs.from_json(header["costs"]), Calibration.from_json(header["calibration"])),
                str(header["objective"]),
                dict(header["about"]),
                dict(header["summary"]),
            )
