"""Keeps recordings of the traffic in a folder. Nothing that goes wrong here stops the serving."""

import logging
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from specrl.engine.control.record import StepRecord
from specrl.engine.control.recorder import Recorder
from specrl.engine.errors import InputError
from specrl.engine.recordings import RecordingSet
from specrl.server.metrics import Metrics

logger = logging.getLogger(__name__)

SAVE_EVERY_SECONDS = 60.0
SAVE_EVERY_SEQUENCES = 1000
LAST_SAVE_SECONDS = 10.0  # how long a shutdown waits for the disk


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot record in {folder}: {error.strerror}. Name a writable folder.") from error


class Archive:
    """For the engine's thread. Files are written by another, one at a time, since a disk can hang."""

    def __init__(self, folder: Path, about: dict[str, Any], metrics: Metrics) -> None:
        self._folder = folder
        self._metrics = metrics
        self._recorder = Recorder(about)
        self._is_broken = False
        self._saved_at = time.monotonic()
        self._writer: threading.Thread | None = None

    def notice(self, record: StepRecord) -> None:
        if self._is_broken:
            return
        try:
            self._recorder.notice(record)
        except Exception:
            self._is_broken = True
            logger.exception("Recording has stopped; serving goes on.")

    def forget(self, request_id: int) -> None:
        self._recorder.forget(request_id)

    def save_if_due(self) -> None:
        is_full = len(self._recorder.finished) >= SAVE_EVERY_SEQUENCES
        if is_full or time.monotonic() - self._saved_at >= SAVE_EVERY_SECONDS:
            self._start_saving()

    def close(self) -> None:
        self._wait_for_writer()
        self._start_saving()
        self._wait_for_writer()

    def _wait_for_writer(self) -> None:
        if self._writer:
            self._writer.join(LAST_SAVE_SECONDS)

    def _start_saving(self) -> None:
        self._saved_at = time.monotonic()
        if (batch := self._recorder.take()) is None:
            return
        if self._writer and self._writer.is_alive():
            self._lose(len(batch.recordings), "The last file is still being written.")
            return
        self._writer = threading.Thread(target=self._save, args=[batch], name="recordings", daemon=True)
        self._writer.start()

    def _save(self, batch: RecordingSet) -> None:
        count = len(batch.recordings)
        try:
            batch.add_to(self._folder)
        except Exception as error:
            self._lose(count, str(error))
        else:
            self._metrics.recordings.labels("saved").inc(count)

    def _lose(self, count: int, cause: str) -> None:
        logger.error("Lost %d recordings; serving goes on. %s", count, cause)
        self._metrics.recordings.labels("lost").inc(count)
