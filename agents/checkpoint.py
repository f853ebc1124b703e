"""What a training run keeps on disk, so that it can be resumed and evaluated later."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specrl.engine.errors import InputError
from specrl.engine.files import unused_path, write_atomically
from specrl.engine.policy.network import Network
from specrl.engine.storage import Arrays, open_arrays, save_arrays

FORMAT_VERSION = 3
SUMMARY_VERSION = 1
RUNS = Path("runs")
LOCK = ".lock"


@dataclass
class Checkpoint:
    """A training run's progress. The field names are the stored keys."""

    options: dict[str, Any]  # the command's flags, as specrl/cli/train.py stores them
    spent_seconds: float = 0.0
    finished_stages: list[str] = field(default_factory=list)
    costs: dict[str, Any] | None = None
    recorded: list[int] = field(default_factory=list)  # indices of the prompts
    rules: dict[str, dict[str, Any]] = field(default_factory=dict)  # as a policy file stores them
    rehearsed: float = 0.0  # the share of pre-training that is done
    twin_decisions: int = 0  # made in the simulator
    live_decisions: int = 0
    live_updates: int = 0
    candidates: list[dict[str, Any]] = field(
        default_factory=list
    )  # each with its scores on held-out episodes
    chosen: str | None = None  # the one in the policy file
    gains: dict[str, dict[str, Any]] = field(default_factory=dict)  # what each stage added
    network: Arrays = field(default_factory=dict)  # the weights of PPO's latest
    network_about: dict[str, Any] = field(default_factory=dict)  # its features and prices
    network_stage: str | None = None
    attached: dict[str, Any] = field(default_factory=dict)  # the rest of a run with --attach

    def keep(self, network: Network) -> None:
        self.network, self.network_about = network.weights, network.to_json()

    @property
    def latest_network(self) -> Network:
        return Network.from_json(self.network_about, self.network)

    def set_budget(self, name: str, amount: float) -> None:
        """Sets `minutes` or `decisions`. If it grows, pre-training and live training run again."""
        if self.finished_stages:
            self.options.setdefault("first_minutes", self.options["minutes"])
        if amount > self.options.get(name, 0):
            if "rehearse" in self.finished_stages:
                self.rehearsed = 0.0
            self.finished_stages = [s for s in self.finished_stages if s not in ("rehearse", "live")]
        self.options[name] = amount


def _from_version_1_or_2(state: dict[str, Any], version: int) -> Checkpoint:
    """PPO starts anew, since its network had other actions. The run's policy file stays a candidate."""
    kept = (
        "options",
        "spent_seconds",
        "costs",
        "recorded",
        "twin_decisions",
        "live_decisions",
        "live_updates",
    )
    stages = [stage for stage in state["finished_stages"] if stage in ("profile", "record")]
    checkpoint = Checkpoint(**{name: state[name] for name in kept}, finished_stages=stages)
    if version == 2:  # whose `auto` was the planner
        checkpoint.rules = {
            "planner" if name == "auto" else name: rule for name, rule in state["rules"].items()
        }
    return checkpoint


class RunFolder:
    """The paths of a training run's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.policy = path / "policy.safetensors"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.recordings = path / "recordings.safetensors"
        self.held_out = path / "held-out.safetensors"
        self.logs = path / "logs"  # that servers wrote for a run with --attach
        self.checkpoint = path / "checkpoint.safetensors"

    @classmethod
    def unused(cls, path: Path | None) -> "RunFolder":
        path = path or unused_path(RUNS / time.strftime("%Y%m%d-%H%M%S"))
        if path.exists() and (not path.is_dir() or any(entry.name != LOCK for entry in path.iterdir())):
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

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder to one training. A run that fails before its first save leaves no folder."""
        is_new, lock = not self.path.exists(), FileLock(self.path / LOCK, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another training is using {self.path}. Wait, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write in {self.path}: {error.strerror}. Choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()
            if not self.checkpoint.exists():
                with suppress(OSError):
                    (self.path / LOCK).unlink(missing_ok=True)
                    if is_new:
                        self.path.rmdir()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        header = asdict(checkpoint)
        network = header.pop("network")
        save_arrays(self.checkpoint, "checkpoint", FORMAT_VERSION, {"state": header}, network)

    def load_checkpoint(self) -> Checkpoint:
        with open_arrays(self.checkpoint, "checkpoint", FORMAT_VERSION) as (header, arrays):
            if header["version"] < 3:
                return _from_version_1_or_2(header["state"], header["version"])
            return Checkpoint(**header["state"], network=arrays)

    def save_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.summary, json.dumps({"version": SUMMARY_VERSION, **summary}, indent=2) + "\n")
