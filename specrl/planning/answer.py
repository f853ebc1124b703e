"""What `specrl plan` answers. docs/planning.md defines each field."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    """One way to meet the targets, with its fewest replicas. Times are in seconds, and costs in dollars."""

    gpu: str
    gpus: int  # of all replicas together
    tensor_parallel: int
    replicas: int
    drafter: str
    controller: str
    capacity: float  # requests a second, of one replica
    users_per_replica: float | None  # at that capacity, under a load of users
    rate: float  # requests a second, of all replicas
    share_met: float
    ttft_median: float
    ttft_p99: float
    tpot_median: float
    tpot_p99: float
    cost_per_hour: float | None
    cost_per_million_tokens: float | None
    confirmed: bool = False  # whether the rate is well under the capacity, or was kept up over a long run
    # Shares of this split's GPUs, before rounding to whole replicas. None where there is nothing to compare.
    speculation_saves: float | None = None  # the best fixed depth, against `off`
    controller_saves: float | None = None  # `auto`, against the best fixed depth; with no drafter, `off`

    @property
    def cost(self) -> float:
        """What rows are ranked by: dollars an hour, or GPUs if there is no price."""
        return self.cost_per_hour or self.gpus

    @property
    def kind(self) -> str:
        return self.controller if self.controller in ("off", "auto") else "fixed"

    @property
    def load_per_replica(self) -> float:
        return self.users_per_replica or self.capacity


@dataclass(frozen=True)
class Rejected:
    gpu: str
    tensor_parallel: int
    drafter: str | None  # None for all of them
    controller: str | None
    reason: str
    fits: bool = False


@dataclass(frozen=True)
class Answer:
    model: str
    load: str
    verdict: str
    rows: list[Row]  # best first
    rejected: list[Rejected]
    assumptions: list[str]
    error: dict[str, float]  # of the cost model, in cross-validation
    extrapolations: list[str]
    command: str | None = None
    command_notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {"simulated": True, **asdict(self)}


def frontier(rows: list[Row]) -> list[Row]:
    """By rising cost, each row whose median TPOT is lower than that of every cheaper one."""
    kept: list[Row] = []
    for row in sorted(rows, key=lambda row: (row.cost, row.tpot_median)):
        if not kept or row.tpot_median < kept[-1].tpot_median:
            kept.append(row)
    return kept
