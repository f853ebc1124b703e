"""What a server says of itself in the control folder."""

from dataclasses import dataclass, field
from typing import Any

from specrl.engine.control.comparison import Comparison, Tally
from specrl.engine.control.state import Choice, State
from specrl.engine.core.observation import EngineTraits
from specrl.engine.costs.model import Costs
from specrl.engine.storage import checked_about

SILENT_SECONDS = 10.0  # after which a server counts as gone


@dataclass(frozen=True)
class Description:
    """Enough to check a controller for the server, and to simulate it."""

    about: dict[str, Any]  # as `Engine.describe()`
    traits: EngineTraits
    max_depth: int
    max_batch_size: int
    costs: Costs  # as fitted to its traffic
    is_vllm_server: bool = False  # `vllm serve`, as against `specrl serve` on either engine

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Description":
        limits = int(data["max_depth"]), int(data["max_batch_size"])
        traits, costs = EngineTraits(**data["traits"]), Costs.from_json(data["costs"])
        return cls(checked_about(data["about"]), traits, *limits, costs, bool(data["is_vllm_server"]))


@dataclass
class Shadowed:
    """Sums over the steps that a candidate was shown."""

    steps: int = 0
    differing: int = 0  # in which it planned other depths
    errors: int = 0
    sequences: int = 0
    baseline_depth: int = 0
    candidate_depth: int = 0


@dataclass(frozen=True)
class Heartbeat:
    server: str
    time: float  # since the epoch
    is_serving: bool
    description: Description
    controller: str  # that it runs outside a trial's stretches
    baseline: Choice | None  # the same, if it came from the folder
    revision: str  # of the state that it follows; empty if it cannot
    trial: str | None = None  # the id of the one that the next two fields are of
    tally: Tally = field(default_factory=Tally)
    shadowed: Shadowed = field(default_factory=Shadowed)
    fallback: str | None = None  # the guard's reason
    problems: tuple[str, ...] = ()

    def is_alive(self, now: float) -> bool:
        return self.is_serving and now - self.time < SILENT_SECONDS

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Heartbeat":
        return cls(
            str(data["server"]),
            float(data["time"]),
            bool(data["is_serving"]),
            Description.from_json(data["description"]),
            str(data["controller"]),
            Choice.from_json(data["baseline"]),
            str(data["revision"]),
            data["trial"],
            Tally.from_json(data["tally"]),
            Shadowed(**{name: int(value) for name, value in data["shadowed"].items()}),
            data["fallback"],
            tuple(map(str, data["problems"])),
        )


def running_comparison(state: State, heartbeats: list[Heartbeat]) -> Comparison | None:
    """Servers that have since stopped still count."""
    if not (state.trial and state.trial.mode == "compare"):
        return None
    own = [beat for beat in heartbeats if beat.trial == state.trial.id]
    names = {beat.controller for beat in own}
    baseline = names.pop() if len(names) == 1 else state.baseline_name
    return Comparison(baseline, str(state.trial.candidate), sum((beat.tally for beat in own), Tally()))
