"""The server's own settings."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from specrl.engine.errors import InputError

API_KEY_VARIABLE = "SPECRL_API_KEY"


@dataclass(frozen=True)
class ServerConfig:
    api_key: str | None = field(default=None, repr=False)  # or several, with commas between
    policy_path: Path | None = None  # what a reload reads; None for a rule or a function
    controller_name: str = "own"  # as the flag gave it
    control: Path | None = None
    record: Path | None = None
    slo_ttft: float = math.inf  # seconds, for requests that name no target
    slo_tpot: float = math.inf
    max_queue: int = 1024  # sequences beyond a full batch
    drain_seconds: float = 30.0
    profile_seconds: float = 3.0  # at the start, for a controller that brings no costs

    @property
    def api_keys(self) -> list[str]:
        return [key.strip() for key in (self.api_key or "").split(",") if key.strip()]

    def __post_init__(self) -> None:
        if self.api_key and not self.api_keys:
            raise InputError(
                f"{API_KEY_VARIABLE} holds no key, only commas or spaces. Set it to KEY or KEY,KEY."
            )
        checks = {
            "slo_ttft": (self.slo_ttft > 0, "a number of seconds above 0"),
            "slo_tpot": (self.slo_tpot > 0, "a number of seconds above 0"),
            "max_queue": (self.max_queue >= 0, "0 or more"),
            "drain_seconds": (0 <= self.drain_seconds <= 86_400, "from 0 to 86400"),
        }
        for name, (holds, wanted) in checks.items():
            if not holds:
                raise InputError(f"--{name.replace('_', '-')} must be {wanted}, not {getattr(self, name)!r}.")
