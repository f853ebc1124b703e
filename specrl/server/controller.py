"""The server's controller: wrapped in the fallback guard, and in exploration when traffic is recorded."""

import logging
from pathlib import Path

from specrl.api import check_fit, policy_file
from specrl.engine.core.plan import Controller
from specrl.engine.core.record import StepRecord
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.file import Policy
from specrl.engine.policy.guard import Guard
from specrl.engine.recording.recorder import Explorer
from specrl.server.metrics import Metrics

logger = logging.getLogger(__name__)


class ReloadableController:
    """Holds the guarded controller. For the engine's thread only. `policy_path` is None without a file."""

    def __init__(
        self, controller: Controller, policy_path: Path | None, metrics: Metrics, *, explore: bool
    ) -> None:
        self._policy_path = policy_path
        self._metrics = metrics
        self._explore = explore
        self._install(controller)

    def _install(self, controller: Controller) -> None:
        self.guard = Guard(Explorer(controller) if self._explore else controller)
        self._metrics.fallen_back.set(0)

    def notice(self, record: StepRecord) -> None:
        self.guard.notice(record)
        self._metrics.count_fallbacks(self.guard)

    def reload(self, engine: LiveEngine) -> None:
        """Read the policy file again. The new policy gets a new guard."""
        path = self._policy_path
        if path is None:
            logger.warning("There is nothing to reload: the controller is not a policy file.")
            return
        try:
            policy = Policy.load(policy_file(path))
            check_fit(policy, engine)
        except Exception as error:  # whatever is wrong with the file, the service goes on
            logger.error("The old policy keeps running. %s", error)
            self._metrics.reloads.labels("failed").inc()
            return
        self._install(policy)
        logger.info("Reloaded the policy from %s.", path)
        if policy.caveat:
            logger.warning("%s: %s", path, policy.caveat)
        self._metrics.reloads.labels("loaded").inc()
