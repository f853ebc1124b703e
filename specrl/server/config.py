"""The server's own settings."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from specrl.engine.errors import InputError


@dataclass(frozen=True)
class ServerConfig:
    api_key: str | None = field(default=None, repr=False)
    policy_path: Path | None = None  # what a reload reads; None for a rule
    record: Path | None = None
    slo_ttft: float = math.inf  # seconds, for requests that name no target
    slo_tpot: float = math.inf
    max_queue: int = 1024  # sequences beyond a full batch
    drain_seconds: float = 30.0
    profile_seconds: float = 3.0  # at the start, for a controller that brings no costs

    def __post_init__(self) -> None:
        checks = {
            "slo_ttft": (self.slo_ttft > 0, "a number of seconds above 0"),
            "slo_tpot": (self.slo_tpot > 0, "a number of seconds above 0"),
            "max_queue": (self.max_queue >= 0, "0 or more"),
            "drain_seconds": (0 <= self.drain_seconds <= 86_400, "from 0 to 86400"),
        }
        for name, (holds, wanted) in checks.items():
            if not holds:
                raise InputError(f"--{name.replace('_', '-')} must be {wanted}, not {getattr(self, name)!r}.")
