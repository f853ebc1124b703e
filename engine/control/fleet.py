"""The servers of a control folder, as `specrl rollout` and a trainer see and change them."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from specrl.engine.control.arms import load_controller
from specrl.engine.control.comparison import Comparison
from specrl.engine.control.folder import ControlFolder, DamagedFileError
from specrl.engine.control.heartbeat import Heartbeat, running_comparison
from specrl.engine.control.replica import LEASE_SECONDS
from specrl.engine.control.state import Choice, State, new_id
from specrl.engine.errors import InputError
from specrl.engine.files import unused_path

LOCK_SECONDS = 10.0
KEPT_SECONDS = 3600.0  # a gone server's heartbeat, unless it has a part in the running comparison


class Fleet:
    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        if not path.is_dir():
            raise InputError(
                f"There is no control folder at {path}. Name the one that the servers were given, in "
                "`specrl serve --control` or SPECRL_CONTROL."
            )
        self.folder, self._clock = ControlFolder(path), clock

    def servers(self) -> list[Heartbeat]:
        return [beat for beat in self.folder.read_heartbeats() if beat.is_alive(self._clock())]

    def state(self) -> State:
        return self.folder.read_state() or self._state_by_servers()

    def _state_by_servers(self) -> State:
        """Servers outlive a lost state, and the next change must not take their baseline away."""
        return State(next((beat.baseline for beat in self.servers() if beat.baseline), None))

    def comparison(self, state: State) -> Comparison | None:
        """The one that is running, or else the last."""
        return running_comparison(state, self.folder.read_heartbeats()) or state.last_comparison

    def has_lapsed(self, state: State) -> bool:
        """Whether its trial is a trainer's that has gone, so that servers no longer follow it."""
        if not (state.trial and state.trial.trainer):
            return False
        return time.time() - self.folder.state_file.stat().st_mtime > LEASE_SECONDS

    def check(self, choice: Choice) -> None:
        """Raises InputError unless every server can run it."""
        for beat in self.servers():
            load_controller(choice, self.folder, beat.description)

    def change(self, edit: Callable[[State], State], *, replaces_damaged: bool = False) -> State:
        """`edit` runs under the folder's lock, and may raise to change nothing."""
        try:
            with FileLock(self.folder.path / ".lock", timeout=LOCK_SECONDS):
                return self._change(edit, replaces_damaged)
        except Timeout:
            raise InputError(f"Another command has locked {self.folder.path}. Try again.") from None
        except OSError as error:
            raise InputError(
                f"Cannot write in {self.folder.path}: {error.strerror}. Check its permissions and free space."
            ) from error

    def _change(self, edit: Callable[[State], State], replaces_damaged: bool) -> State:
        try:
            old = self.state()
        except DamagedFileError:
            if not replaces_damaged:
                raise
            self.folder.state_file.rename(unused_path(self.folder.path / "state-damaged.json"))
            old = self._state_by_servers()
        new = replace(edit(old), revision=new_id())
        if new.trial != old.trial:
            new = replace(new, last_comparison=self.comparison(old))
        self.folder.write_state(new)
        for beat in self.folder.read_heartbeats():
            if self._clock() - beat.time > KEPT_SECONDS and not (new.trial and beat.trial == new.trial.id):
                self.folder.heartbeat_file(beat.server).unlink(missing_ok=True)
        return new

    def wait_for(self, state: State, seconds: float) -> None:
        """Until every server follows it."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(beat.revision != state.revision for beat in self.servers()):
            time.sleep(0.05)
