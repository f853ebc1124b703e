"""What a training run keeps on disk, so that it can be resumed and evaluated later."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically
from specrl.engine.storage import Arrays, open_arrays, save_arrays

FORMAT_VERSION = 1
RUNS = Path("runs")


@dataclass
class Checkpoint:
    """How far a run has come."""

    options: dict[str, Any]  # as the front door stored them; opaque here
    spent_seconds: float = 0.0
    finished_stages: list[str] = field(default_factory=list)
    costs: dict[str, Any] | None = None
    recorded: list[int] = field(default_factory=list)  # which prompts
    scores: dict[str, float] = field(default_factory=dict)  # the tuner's
    rules: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    rehearsed: float = 0.0  # from 0 to 1
    twin_decisions: int = 0
    live_decisions: int = 0
    live_updates: int = 0
    candidates: list[dict[str, Any]] = field(default_factory=list)  # each scored checkpoint
    chosen: str | None = None  # the one in the policy file
    network: Arrays = field(default_factory=dict)  # the latest actor and critic


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.policy = path / "policy.safetensors"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.recordings = path / "recordings.safetensors"
        self.held_out = path / "held-out.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"

    @classmethod
    def unused(cls, path: Path | None) -> "RunFolder":
        """Nothing is created until the first save, so a run that fails to start leaves no trace."""
        if path is None:
            stamp = time.strftime("%Y%m%d-%H%M%S")
            names = (stamp if attempt == 1 else f"{stamp}-{attempt}" for attempt in range(1, 1000))
            path = next(RUNS / name for name in names if not (RUNS / name).exists())
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            remedy = ", or add --resume to go on with that run" if cls(path).checkpoint.exists() else ""
            raise InputError(f"{path} is already in use. Choose a new or empty --out folder{remedy}.")
        return cls(path)

    @classmethod
    def to_resume(cls, path: Path | None) -> "RunFolder":
        """The given run, or the latest under runs/."""
        found = path.glob("checkpoint.safetensors") if path else RUNS.glob("*/checkpoint.safetensors")
        latest = max(found, key=lambda file: file.stat().st_mtime, default=None)
        if latest is None:
            raise InputError(f"There is no run to resume in {path or RUNS}. Start one without --resume.")
        return cls(latest.parent)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        header = asdict(checkpoint)
        network = header.pop("network")
        save_arrays(self.checkpoint, "checkpoint", FORMAT_VERSION, {"state": header}, network)

    def load_checkpoint(self) -> Checkpoint:
        with open_arrays(self.checkpoint, "checkpoint", FORMAT_VERSION) as (header, arrays):
            return Checkpoint(**header["state"], network=arrays)

    def save_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.summary, json.dumps({"version": FORMAT_VERSION, **summary}, indent=2) + "\n")
