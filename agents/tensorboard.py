"""What training writes to TensorBoard. docs/training.md defines every tag."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import HParam, Logger, TensorBoardOutputFormat

from specrl.envs.workload.requests import size_class

_AVERAGED = ("step_seconds", "draft_seconds", "verify_seconds", "flops", "wasted_flops")


class Board:
    """The TensorBoard log. Its x axis is decisions: one for each sequence in each step."""

    def __init__(self, folder: Path) -> None:
        self._output = TensorBoardOutputFormat(str(folder))
        self.logger = Logger(str(folder), [self._output])  # PPO writes its own curves to it too
        self._steps: list[dict[str, Any]] = []
        self._settings: dict[str, Any] = {}

    def notice(self, info: dict[str, Any]) -> None:
        self._steps.append(info)

    def write_settings(self, stage: str, settings: Mapping[str, Any]) -> None:
        """For the HParams tab, which shows the last that were written."""
        self._settings |= {f"{stage}/{name}": value for name, value in settings.items()}
        self.logger.record("hparams", HParam(self._settings, {"twin/reward": 0, "live/reward": 0}))

    def write_steps(self, stage: str, decisions: int) -> None:
        """Logs the steps since the last call, under `twin/` (simulated) or `live/`."""
        if self._steps:
            self._record_steps(stage, self._steps)
        self.logger.dump(decisions)
        self._steps = []

    def _record_steps(self, stage: str, infos: list[dict[str, Any]]) -> None:
        mean = {key: np.mean([info[key] for info in infos]) for key in _AVERAGED}
        depths, accepted, delivered, sizes = (
            np.array([info[key] for info in infos])
            for key in ("depths", "accepted", "delivered", "batch_size")
        )
        values = {
            "tokens_per_second": delivered.sum(1).mean() / mean["step_seconds"],
            "step_latency_ms": 1e3 * mean["step_seconds"],
            "draft_latency_ms": 1e3 * mean["draft_seconds"],
            "verify_latency_ms": 1e3 * mean["verify_seconds"],
            "wasted_flops_share": mean["wasted_flops"] / max(mean["flops"], 1),
        }
        tried, classes = (
            np.minimum(depths, delivered),
            np.array([size_class(size) for size in sizes.tolist()]),
        )
        self.record(stage, values)
        self.record(
            f"{stage}_acceptance_by_position",
            {at: (accepted >= at).sum() / (tried >= at).sum() for at in range(1, tried.max() + 1)},
        )
        self.record(
            f"{stage}_depth_by_batch_size",
            {
                size: depths[classes == size].sum() / sizes[classes == size].sum()
                for size in set(classes.tolist())
            },
        )

    def record(self, group: str, values: Mapping[Any, Any]) -> None:
        for name, value in values.items():
            self.logger.record(f"{group}/{name}", float(value))

    def compare(self, group: str, scores: Mapping[str, float], decisions: int) -> None:
        """Logs each controller's score under its own tag, and all of them in one shared chart."""
        self.record(group, scores)
        self._output.writer.add_scalars(f"compared/{group}", dict(scores), decisions)

    def close(self) -> None:
        self.logger.close()
