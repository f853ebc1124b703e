"""The variables that set up specrl inside a vLLM server, and the policy file that one of them names."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specrl.engine.control.replica import CONTROL_VARIABLE
from specrl.engine.errors import InputError
from specrl.engine.functions import names_function
from specrl.engine.policy.file import Policy
from specrl.engine.vllm.command import POLICY_VARIABLE, RECORD_VARIABLE, require_history_only

logger = logging.getLogger("vllm.specrl")  # under vLLM's logger, whose handlers are the only ones there

LOG_VARIABLE = "SPECRL_LOG_SECONDS"
TARGETS = ("slo_ttft", "slo_tpot")  # a request's keys in `vllm_xargs`


@dataclass(frozen=True)
class Environment:
    policy: Path | None = None
    record_folder: Path | None = None
    targets: tuple[float, float] = (math.inf, math.inf)  # seconds, for requests that name none
    log_seconds: float = 10.0
    function: str | None = None  # MODULE:FUNCTION, in the policy's place
    control_folder: Path | None = None

    @classmethod
    def read(cls, variables: Mapping[str, str] = os.environ) -> "Environment":
        def seconds(name: str, default: float) -> float:
            value = _as_seconds(variables.get(name) or default)
            if value is None or (value == 0 and name != LOG_VARIABLE):
                raise InputError(f"{name} must be a number of seconds, such as 1.5, not {variables[name]!r}.")
            return value

        ttft, tpot = (seconds(f"SPECRL_{name.upper()}", math.inf) for name in TARGETS)
        policy, folder = variables.get(POLICY_VARIABLE), variables.get(RECORD_VARIABLE)
        function = policy if policy and names_function(policy) else None
        return cls(
            Path(policy) if policy and not function else None,
            Path(folder) if folder else None,
            (ttft, tpot),
            seconds(LOG_VARIABLE, cls.log_seconds),
            function,
            Path(control) if (control := variables.get(CONTROL_VARIABLE)) else None,
        )

    def targets_of(self, extra_args: Mapping[str, Any] | None) -> tuple[float, float]:
        """A request's latency targets.

        A scheduler cannot refuse a bad one, so it warns and uses the default.
        """
        if not extra_args:
            return self.targets
        targets = list(self.targets)
        for index, name in enumerate(TARGETS):
            if seconds := _as_seconds(extra_args.get(name, targets[index])):
                targets[index] = seconds
            else:
                logger.warning(
                    "A request's %s is not a number of seconds above 0. It gets the default.", name
                )
        return targets[0], targets[1]


def _as_seconds(value: Any) -> float | None:
    try:
        return float(value) if float(value) >= 0 else None
    except (TypeError, ValueError, OverflowError):
        return None


class PolicyFile:
    """A file that may be replaced at any time; or a folder, in which one may appear."""

    def __init__(self, path: Path, about: dict[str, Any]) -> None:
        if not path.exists():
            raise InputError(
                f"{POLICY_VARIABLE} is {path}, which does not exist. Name a policy file, or a folder in "
                "which to look for policy.safetensors."
            )
        self.path = path / "policy.safetensors" if path.is_dir() else path
        self._about = about
        self._stamp: tuple[int, ...] | None = None

    def newer(self) -> Policy | None:
        """The policy if the file has changed, else None. Raises InputError once for each unusable version."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        if (stamp := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._stamp:
            return None
        self._stamp = stamp
        policy = Policy.load(self.path)
        require_history_only(policy, self._about)
        if policy.caveat:
            logger.warning("%s", policy.caveat)
        if differences := policy.differences(policy.about | {"engine": "vllm"} | self._about):
            logger.warning(
                "The policy may be slower here (the text is unaffected): %s.", "; ".join(differences)
            )
        return policy
