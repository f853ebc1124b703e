"""The loop that owns the engine. Other threads reach it through an inbox, which it reads between steps."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable

from specrl.engine.core.record import StepRecord
from specrl.engine.errors import InputError
from specrl.engine.interface import LiveEngine
from specrl.engine.recording.archive import Archive
from specrl.server.controller import ReloadableController
from specrl.server.errors import ApiError
from specrl.server.jobs import Job, wake
from specrl.server.metrics import Metrics

logger = logging.getLogger(__name__)

CHUNK_SECONDS = 0.02  # faster steps share a chunk: writing to every stream on each would slow the engine
IDLE_SECONDS = 0.2
STALL_SECONDS = 600.0  # far beyond any step
SELF_TESTS = 3  # after a failed step, before the engine is given up
SELF_TEST_PAUSE_SECONDS = 1.0


class Worker:
    """One thread calls `run`; any may call the rest.

    Methods that take no lock are safe in signal handlers.
    """

    def __init__(
        self,
        engine: LiveEngine,
        controller: ReloadableController,
        archive: Archive | None,
        metrics: Metrics,
        max_queue: int,
        shut_down: Callable[[], None],
    ) -> None:
        self.engine = engine
        self.controller = controller
        self.has_failed = False
        self._shut_down = shut_down
        self._archive = archive
        self._metrics = metrics
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._capacity = engine.max_batch_size + max_queue
        self._unfinished = 0  # sequences, those in the inbox included
        self._unfinished_lock = threading.Lock()
        self._jobs: dict[int, Job] = {}  # by the engine's id for each of their sequences
        self._batch_size = 0
        self._undelivered: StepRecord | None = None
        self._incomplete: set[int] = set()  # sequences of which some text may never have reached their job
        self._unsent: set[Job] = set()
        self._sent_at = self._alive_at = time.monotonic()
        self._drain_deadline = math.inf
        self._is_stopped = False

    @property
    def status(self) -> str:
        if self.has_failed:
            return "failed"
        if time.monotonic() - self._alive_at > STALL_SECONDS:
            return "stalled"
        return "ok" if self._drain_deadline == math.inf else "draining"

    def submit(self, job: Job) -> None:
        """Queue the job, or raise ApiError at once."""
        if (status := self.status) != "ok":
            raise ApiError(503, f"The server takes no requests: its status is {status}.", code=status)
        count = len(job.requests)
        if count > self._capacity:
            raise ApiError(400, f"This server holds at most {self._capacity} sequences. Lower n.", "n")
        with self._unfinished_lock:
            if self._unfinished + count > self._capacity:
                raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
            self._unfinished += count
        self._inbox.put(lambda: self._admit(job))

    def cancel(self, job: Job) -> None:
        if not job.done:
            self._inbox.put(lambda: self._drop(job, None))

    def reload(self) -> None:
        self._inbox.put(lambda: self.controller.reload(self.engine))

    def drain(self, seconds: float) -> None:
        """Take nothing new, and fail what is still unfinished after this long."""
        self._drain_deadline = time.monotonic() + seconds

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        try:
            while not self._is_stopped:
                self._alive_at = time.monotonic()
                if not self._run_once():  # outside the handler, whose traceback holds the step's memory
                    self._recover()
                if not self._undelivered:
                    self._publish()
        finally:
            self.controller.close()
            if self._archive:
                self._archive.close()

    def _run_once(self) -> bool:
        try:
            self._read_inbox()
            if self._alive_at >= self._drain_deadline:
                self._drop_all(ApiError(503, "The server shut down before the answer was complete."))
            if self._jobs:
                self._step()
        except Exception:
            logger.exception("A step has failed, and its requests with it.")
            self._metrics.failed_steps.inc()
            return False
        return True

    def _read_inbox(self) -> None:
        if not self._jobs:
            try:
                action = self._inbox.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                return
            action()
        # Not those that arrive meanwhile, or a flood could stop the steps.
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _admit(self, job: Job) -> None:
        error = _engine_failure()
        try:
            for index, request in enumerate(() if self.has_failed else job.requests):
                request_id = self.engine.submit(request)
                job.running[request_id], self._jobs[request_id] = index, job
                self._metrics.prompt_tokens.inc(len(request.prompt_ids))
        except InputError as refusal:
            error = ApiError(400, str(refusal))
        except Exception:
            logger.exception("The engine could not take a request.")
        if refused := len(job.requests) - len(job.running):
            self._release(refused)
            self._drop(job, error)

    def _step(self) -> None:
        record = self._undelivered = self.engine.advance(self.controller.switchback, meanwhile=self._deliver)
        self._batch_size = len(record.observation) - len(record.finished)
        self.controller.notice(record)
        if not self.engine.num_requests:
            self._deliver()

    def _deliver(self) -> None:
        """Publish the last step's outputs and metrics. This overlaps with the next step's forward pass."""
        record, self._undelivered = self._undelivered, None
        if record is None:
            return
        self._incomplete = set(record.observation.ids.tolist())
        self._metrics.notice(record)
        if self._archive:
            self._archive.notice(record)
        for output in record.outputs:
            job = self._jobs[output.id]
            job.pieces.append((job.running[output.id], output))
            if output.finish_reason:
                self._end_sequence(output.id, output.finish_reason)
                job.done = not job.running
            if job.stream or job.done:
                self._unsent.add(job)
        self._incomplete = set()
        self._publish()

    def _publish(self) -> None:
        running = min(self._batch_size, len(self._jobs))
        self._metrics.running.set(running)
        self._metrics.waiting.set(len(self._jobs) - running)
        if not self._jobs:
            self._metrics.kv_use.set(0)
        now = time.monotonic()
        if self._unsent and (not running or now - self._sent_at >= CHUNK_SECONDS):
            wake(self._unsent)
            self._unsent, self._sent_at = set(), now

    def _release(self, count: int) -> None:
        with self._unfinished_lock:
            self._unfinished -= count

    def _end_sequence(self, request_id: int, reason: str) -> None:
        del self._jobs.pop(request_id).running[request_id]
        self._release(1)
        self._metrics.sequences.labels(reason).inc()

    def _drop(self, job: Job, error: ApiError | None) -> None:
        if not self.has_failed:
            self._deliver()  # which may finish the job
        if job.done:
            return
        for request_id in list(job.running):
            if not self.has_failed:
                self.engine.abort(request_id)
            if self._archive:
                self._archive.forget(request_id)
            self._end_sequence(request_id, "error" if error else "abort")
        job.error = error
        job.done = True
        self._unsent.add(job)

    def _drop_all(self, error: ApiError) -> None:
        for job in set(self._jobs.values()):
            self._drop(job, error)

    def _recover(self) -> None:
        """Fail the step's own requests and go on; or, if the engine cannot, fail them all and shut down."""
        with contextlib.suppress(Exception):  # its sequences then count as incomplete
            self._deliver()  # the step before was sound, and may have finished some
        try:
            intact = set(self.engine.recover()) - self._incomplete
            # With none to blame the oldest goes, or the same failure could come round for ever.
            lost = self._jobs.keys() - intact or list(self._jobs)[:1]
            for job in {self._jobs[request_id] for request_id in lost}:
                self._drop(job, _engine_failure())
            self._incomplete, self._batch_size = set(), 0
            self._publish()
            self._test_engine()
        except Exception:
            logger.exception("The engine cannot go on, so the server shuts down.")
            self.has_failed = True
            self._metrics.healthy.set(0)
            self._drop_all(_engine_failure())
            self._shut_down()
        else:
            logger.info("The engine has recovered.")

    def _test_engine(self) -> None:
        """Run the engine's self-test, with retries: another process may hold memory only briefly."""
        for _ in range(SELF_TESTS - 1):
            with contextlib.suppress(Exception):
                return self.engine.self_test()
            time.sleep(SELF_TEST_PAUSE_SECONDS)
        return self.engine.self_test()


def _engine_failure() -> ApiError:
    return ApiError(500, "The engine failed. The server's log says why.", code="engine_failed")
