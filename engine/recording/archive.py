"""Saves recordings of a server's traffic in a folder. A failed write never stops the server."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from specrl.engine.core.record import StepRecord
from specrl.engine.errors import InputError
from specrl.engine.recording.recorder import Recorder
from specrl.engine.recording.recordings import (
    Recording,
    RecordingSet,
    model_pair,
    model_pairs_in,
    new_file_in,
)

SAVE_SECONDS = 2.0
# A file is rewritten as it grows, up to these limits, so that frequent saves do not flood the folder.
FILE_SECONDS = 60.0
FILE_SEQUENCES = 1000
MAX_WAITING = 20_000  # sequences kept in memory while the disk fails or hangs
LAST_SAVE_SECONDS = 20.0  # how long a shutdown waits for the disk


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot record in {folder}: {error.strerror}. Name a writable folder.") from error


class Archive:
    """The engine's thread hands it each step. A thread of its own writes, since a disk can hang.

    `count` is told how many sequences were "saved" or "lost". Only the constructor raises.
    """

    def __init__(
        self,
        folder: Path,
        about: dict[str, Any],
        count: Callable[[str, int], None] = lambda result, sequences: None,
        logger: logging.Logger = logging.getLogger(__name__),  # noqa: B008 (a logger is a singleton)
    ) -> None:
        require_writable(folder)
        if others := model_pairs_in(folder) - {model_pair(about)}:
            target, draft = others.pop()
            raise InputError(
                f"{folder} holds recordings of another model pair ({target} with {draft}), and training "
                "cannot use a mixture. Name another folder to record in."
            )
        self.recorder = Recorder(about)  # its `about` may be added to
        self._folder, self._count, self._logger = folder, count, logger
        self._lock = threading.Lock()  # for the recorder
        self._unsaved: RecordingSet | None = None
        self._logged: set[str] = set()
        self._in_file: list[Recording] = []
        self._start_file()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._keep_saving, name="recordings", daemon=True)
        self._writer.start()

    def notice(self, record: StepRecord) -> None:
        with self._lock:
            finished = self.recorder.finished
            try:
                self.recorder.notice(record)
            except Exception as error:
                self._log_once(f"A step could not be recorded ({type(error).__name__}).")
                for done in record.finished:
                    self.recorder.forget(done.id)
                self._count("lost", sum(done.id not in finished for done in record.finished))
            while len(finished) > MAX_WAITING:
                del finished[next(iter(finished))]
                self._log_once(f"Over {MAX_WAITING} recordings wait for the disk, so the oldest are lost.")
                self._count("lost", 1)

    def forget(self, request_id: int) -> None:
        """Drop the recording of an aborted request."""
        with self._lock:
            self.recorder.forget(request_id)

    def close(self) -> None:
        """Write the recordings that are still in memory."""
        self._closing.set()
        self._writer.join(LAST_SAVE_SECONDS)
        unsaved = self._unsaved
        if lost := len(self.recorder.finished) + (len(unsaved.recordings) if unsaved else 0):
            self._logger.error("Lost %d recordings, which could not be written to %s.", lost, self._folder)
            self._count("lost", lost)

    def _keep_saving(self) -> None:
        while not self._closing.wait(SAVE_SECONDS):
            self._save()
        self._save()

    def _save(self) -> None:
        try:
            self._write_unsaved()  # what the last attempt left
            with self._lock:
                self._unsaved = self.recorder.take()
            self._write_unsaved()
        except (InputError, OSError) as error:
            cause = getattr(error.__cause__ or error, "strerror", error)  # without the file's changing name
            self._log_once(
                f"Cannot write in {self._folder}: {cause}. Recordings are kept until a write succeeds."
            )
        except Exception:  # not the disk's fault, so these would fail every later write too
            self._logger.exception("Some recordings cannot be stored, and are lost. Serving goes on.")
            self._count("lost", len(self._unsaved.recordings) if self._unsaved else 0)
            self._unsaved = None

    def _write_unsaved(self) -> None:
        if (unsaved := self._unsaved) is None:
            return
        is_full = len(self._in_file) >= FILE_SEQUENCES or time.monotonic() - self._file_since >= FILE_SECONDS
        if is_full or not self._file.exists():  # one that was moved away must not be written twice
            self._start_file()
        recordings = self._in_file + unsaved.recordings
        replace(unsaved, recordings=recordings).save(self._file)
        self._in_file, self._unsaved = recordings, None
        self._logged = set()
        self._count("saved", len(unsaved.recordings))

    def _start_file(self) -> None:
        self._file, self._file_since = new_file_in(self._folder), time.monotonic()
        self._in_file = []

    def _log_once(self, trouble: str) -> None:
        """Log an error once, and not again until a write has succeeded."""
        if trouble not in self._logged:
            self._logged.add(trouble)
            self._logger.error("%s Serving goes on.", trouble)
