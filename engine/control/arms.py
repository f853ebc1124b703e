"""From a control folder's name for a controller to one that a given server can run."""

from specrl.engine.control.folder import ControlFolder
from specrl.engine.control.heartbeat import Description
from specrl.engine.control.state import ENGINE, Choice
from specrl.engine.core.plan import Controller
from specrl.engine.errors import InputError
from specrl.engine.policy.file import Policy
from specrl.engine.policy.names import parse_rule
from specrl.engine.policy.rules import Rule


def _needs_logits(controller: Controller) -> bool:
    if isinstance(controller, Rule):
        return any(s.threshold or s.min_confidence or s.trim for s in controller.settings.values())
    return isinstance(controller, Policy) and controller.needs_logits


def load_controller(choice: Choice, folder: ControlFolder, server: Description) -> Controller | None:
    """None for vLLM's own behaviour. Raises InputError for one that this server cannot run."""
    controller: Controller | None
    if choice.digest:
        controller = folder.load(choice.digest)
    elif choice.name == ENGINE:
        if not server.is_vllm_server:
            raise InputError("`engine` is vLLM's own behaviour, and `specrl serve` has none. Name a rule.")
        return None
    elif (controller := parse_rule(choice.name, server.max_depth).complete()) is None:
        raise InputError(f"The rule {choice.name} must be tuned first. Give it to `specrl rollout`.")
    if _needs_logits(controller) and not server.traits.sees_logits:
        raise InputError(
            f"{choice} needs logits, which vLLM's scheduler cannot see. Name another rule, or a policy from "
            "`specrl train --engine vllm` or `--attach`."
        )
    return controller
