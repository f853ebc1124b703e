"""Runs the engine's loop and the HTTP server side by side, until told to shut down."""

import logging
import math
import os
import signal
import socket
import threading
import time

import uvicorn

from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Controller
from specrl.engine.interface import LiveEngine
from specrl.engine.recording.archive import Archive
from specrl.server.app import build_app
from specrl.server.config import ServerConfig
from specrl.server.controller import ReloadableController
from specrl.server.metrics import Metrics
from specrl.server.sockets import Connection, listen, url_of
from specrl.server.worker import Worker

logger = logging.getLogger(__name__)

GRACE_SECONDS = 5  # after the drain, for telling clients that their answers were cut
WATCH_SECONDS = 5.0


class Service:
    """Profiles the engine first, unless the controller brings its own costs or the engine `is_profiled`."""

    def __init__(
        self, engine: LiveEngine, controller: Controller, config: ServerConfig, *, is_profiled: bool = False
    ) -> None:
        metrics = Metrics()
        folder = config.record
        archive = Archive(folder, engine.describe(), metrics.count_recordings) if folder else None
        if controller.priors is None and not is_profiled:
            logger.info("Measuring what a step costs here.")
            engine.adopt(Priors(engine.profile(config.profile_seconds)))
        reloadable = ReloadableController(controller, engine, config, metrics)
        self.worker = Worker(engine, reloadable, archive, metrics, config.max_queue, self._give_up)
        self._drain_seconds = config.drain_seconds
        self._http = uvicorn.Server(
            uvicorn.Config(
                build_app(self.worker, metrics, config),
                http=Connection,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="warning",
                access_log=False,  # a URL can carry a prompt or a key
                server_header=False,
                timeout_keep_alive=75,  # outlasts that of clients and proxies, so they close first
                timeout_graceful_shutdown=math.ceil(config.drain_seconds) + GRACE_SECONDS,
            )
        )

    def run(self, listener: socket.socket) -> None:
        """Returns after `shut_down`. Call it from the thread that loaded the models.

        The engine stays there and HTTP gets the new thread, because a second thread that runs
        models would start a second OpenMP pool on the same cores.
        """
        listen(listener)
        logger.info("Serving %s at %s/v1", self.worker.engine.describe()["target"], url_of(listener))
        http = threading.Thread(target=self._serve_http, args=[listener], name="http", daemon=True)
        http.start()
        self.worker.run()
        http.join()

    def _serve_http(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        except BaseException:
            logger.exception("The HTTP server has failed.")
            self.worker.has_failed = True
        finally:
            self.worker.stop()

    def shut_down(self) -> None:
        """Finish the requests in hand first; a second call cuts them off."""
        is_repeated = self._http.should_exit
        self.worker.drain(0 if is_repeated else self._drain_seconds)
        self._http.should_exit, self._http.force_exit = True, is_repeated

    def _give_up(self) -> None:
        """Stop the HTTP server after an engine failure, letting the error responses finish."""
        self._http.should_exit = True

    def exit_if_stalled(self) -> None:
        """Start a watchdog that exits the process if a step hangs, so that a supervisor can restart it.

        For a process that does nothing but serve.
        """

        def watch() -> None:
            checks = 0
            while checks < 2:  # after a pause of the whole process, one check could come before the next step
                time.sleep(WATCH_SECONDS)
                checks = checks + 1 if self.worker.status == "stalled" else 0
            logger.error("A step has hung, so the server exits.")
            os._exit(1)

        threading.Thread(target=watch, name="watchdog", daemon=True).start()

    def install_signal_handlers(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.shut_down())
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: self.worker.reload())
