"""The server's controller: guarded, open to a control folder, and exploring when traffic is recorded."""

import logging
from dataclasses import asdict

from specrl.api import check_fit, policy_file
from specrl.engine.control.heartbeat import Description
from specrl.engine.control.replica import Replica
from specrl.engine.control.stretches import Arm
from specrl.engine.control.switchback import Switchback
from specrl.engine.core.plan import Controller
from specrl.engine.core.record import StepRecord
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.file import Policy
from specrl.engine.policy.guard import Guard
from specrl.engine.recording.recorder import Explorer
from specrl.server.config import ServerConfig
from specrl.server.metrics import Metrics

logger = logging.getLogger(__name__)


class ReloadableController:
    """For the engine's thread only."""

    def __init__(
        self, controller: Controller, engine: LiveEngine, config: ServerConfig, metrics: Metrics
    ) -> None:
        self._config, self._metrics = config, metrics
        self.switchback = Switchback(Arm(config.controller_name, self._guarded(controller)), self._guarded)
        metrics.show_controllers(config.controller_name, None)
        about = engine.describe() | {"traits": asdict(engine.traits)}

        def describe() -> Description:
            return Description(about, engine.traits, engine.max_depth, engine.max_batch_size, engine.costs)

        self._replica = config.control and Replica(config.control, self.switchback, describe, metrics)
        if self._replica:
            self._replica.start()

    def _guarded(self, controller: Controller) -> Guard:
        return Guard(Explorer(controller) if self._config.record else controller)

    def notice(self, record: StepRecord) -> None:
        self.switchback.notice(record)
        self._metrics.count_fallbacks(self.switchback)

    def close(self) -> None:
        if self._replica:
            self._replica.close()

    def reload(self, engine: LiveEngine) -> None:
        """Read the policy file again. The new policy gets a new guard."""
        path = self._config.policy_path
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
        self.switchback.own = Arm(self._config.controller_name, self._guarded(policy))
        self._metrics.count_fallbacks(self.switchback)
        logger.info("Reloaded the policy from %s.", path)
        if self.switchback.orders.baseline:
            logger.warning("The control folder's baseline runs in its place. Use `specrl rollout set`.")
        if policy.caveat:
            logger.warning("%s: %s", path, policy.caveat)
        self._metrics.reloads.labels("loaded").inc()
