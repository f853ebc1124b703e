"""The files of a control folder. Each is written whole, by one writer, and reading one runs no code."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from specrl.engine.control.heartbeat import Heartbeat
from specrl.engine.control.state import Choice, State, printable
from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically
from specrl.engine.policy.file import Policy

FORMAT_VERSION = 1
MOST_BYTES = 2**20  # of the state or of a heartbeat
Document = TypeVar("Document")


class DamagedFileError(InputError):
    """Unlike a file of a newer version, it may be replaced."""


def _read(path: Path, from_json: Callable[[dict[str, Any]], Document]) -> Document | None:
    """None if there is no such file."""
    try:
        with path.open("rb") as file:
            data = json.loads(file.read(MOST_BYTES))
        if data["version"] <= FORMAT_VERSION:
            return from_json(data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise DamagedFileError(
            f"{path} is damaged ({error}). `specrl rollout set` writes a new one."
        ) from error
    raise InputError(
        f"{path} has format version {data['version']}, and this specrl reads up to {FORMAT_VERSION}. "
        "Upgrade specrl."
    )


def _write(path: Path, document: State | Heartbeat) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, **asdict(document)}) + "\n")


class ControlFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_file = path / "state.json"
        self.policies, self.servers, self.logs = path / "policies", path / "servers", path / "logs"

    def read_state(self) -> State | None:
        return _read(self.state_file, State.from_json)

    def write_state(self, state: State) -> None:
        _write(self.state_file, state)

    def read_heartbeats(self) -> list[Heartbeat]:
        """Those that can be read. A server replaces a damaged one within a second."""
        heartbeats = []
        for path in sorted(self.servers.glob("*.json")):
            with suppress(InputError):
                heartbeats.append(_read(path, Heartbeat.from_json))
        return list(filter(None, heartbeats))

    def heartbeat_file(self, server: str) -> Path:
        return self.servers / Path(f"{server}.json").name

    def write_heartbeat(self, heartbeat: Heartbeat) -> None:
        _write(self.heartbeat_file(heartbeat.server), heartbeat)

    def policy_file(self, digest: str) -> Path:
        return self.policies / f"{digest}.safetensors"

    def store(self, policy: Policy, name: str) -> Choice:
        with tempfile.TemporaryDirectory() as scratch:
            policy.save(path := Path(scratch) / "policy.safetensors")
            return self.store_file(path, name)

    def store_file(self, path: Path, name: str) -> Choice:
        content = path.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        write_atomically(self.policy_file(digest), content)
        return Choice(printable(name), digest)

    def load(self, digest: str) -> Policy:
        path = self.policy_file(digest)
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != digest:
            raise InputError(f"{path} is missing or has been changed. Give `specrl rollout` it again.")
        return Policy.load(path)
