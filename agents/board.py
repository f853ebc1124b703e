"""What training writes to TensorBoard. docs/training.md defines every tag."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat

from specrl.agents.measure import Details
from specrl.engine.control.record import StepRecord


class Board:
    """The x axis is decisions: one for each sequence in each step."""

    def __init__(self, folder: Path) -> None:
        # PPO writes its own curves to this logger too.
        self.logger = Logger(str(folder), [TensorBoardOutputFormat(str(folder))])
        self._forget()

    def _forget(self) -> None:
        self.details = Details()
        self._steps: list[tuple[float, ...]] = []

    def notice(self, record: StepRecord, reward: float) -> None:
        self.details.add(record)
        self._steps.append(
            (
                reward,
                record.delivered.sum(),
                record.decode_seconds,
                record.draft_seconds,
                record.verify_seconds,
            )
        )

    def write_steps(self, stage: str, decisions: int) -> None:
        """The steps since the last call, under `twin/` (simulated) or `live/`."""
        if self._steps:
            reward, tokens, seconds, draft_seconds, verify_seconds = np.mean(self._steps, axis=0)
            values = {
                "reward": reward,
                "tokens_per_second": tokens / seconds,
                "step_latency_ms": 1e3 * seconds,
                "draft_latency_ms": 1e3 * draft_seconds,
                "verify_latency_ms": 1e3 * verify_seconds,
                "wasted_flops_share": self.details.wasted_flops / max(self.details.flops, 1),
            }
            self.record(stage, values)
            self.record(
                f"{stage}_acceptance_by_position", dict(enumerate(self.details.acceptance_by_position(), 1))
            )
            self.record(f"{stage}_depth_by_batch_size", self.details.depth_by_batch_size())
        self.logger.dump(decisions)
        self._forget()

    def record(self, group: str, values: Mapping[str, float] | Mapping[int, float]) -> None:
        for name, value in values.items():
            self.logger.record(f"{group}/{name}", float(value))

    def close(self) -> None:
        self.logger.close()
