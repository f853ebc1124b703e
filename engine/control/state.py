"""What the servers of a control folder are to run. docs/rollout.md gives the format."""

import math
import re
import uuid
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from specrl.engine.control.comparison import Comparison

ENGINE = "engine"  # the name for vLLM's own behaviour
OWN_FLAGS = "each server's own controller"
MOST_ROLLBACKS = 50
Mode = Literal["shadow", "compare", "explore"]


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Choice:
    """A rule, by its name; or a stored policy, by its hash, with a name that is only shown."""

    name: str
    digest: str | None = None
    proof: Comparison | None = field(default=None, compare=False)  # after which it was promoted

    def __post_init__(self) -> None:
        if not (self.name.isprintable() and re.fullmatch("[0-9a-f]{64}", self.digest or 64 * "0")):
            raise ValueError("it names a controller wrongly")

    def __str__(self) -> str:
        return f"{self.name}@{self.digest[:8]}" if self.digest else self.name

    @classmethod
    def from_json(cls, data: dict[str, Any] | None) -> "Choice | None":
        if data is None:
            return None
        return cls(data["name"], data["digest"], data["proof"] and Comparison.from_json(data["proof"]))


@dataclass(frozen=True)
class Trial:
    """What is being done with a candidate."""

    mode: Mode
    candidate: Choice
    share: float = 0.5  # of a server's time, that the candidate decides
    stretch_seconds: float | None = None  # None leaves the length to each server
    # For exploring: the standard deviation of each of the network's outputs, without targets and with them.
    noise: tuple[tuple[float, ...], ...] = ()
    trainer: str | None = None  # the id of the training run that started it
    follows_promotion: bool = False  # by that run, so that a rollback undoes the promotion too
    id: str = field(default_factory=new_id)

    def __post_init__(self) -> None:
        is_in_range = 0 < self.paired_share <= 1 and 0 < (self.stretch_seconds or 1) < math.inf
        is_noise_sound = all(0 <= deviation <= 1 for row in self.noise for deviation in row)
        if not (self.mode in get_args(Mode) and is_in_range and is_noise_sound):
            raise ValueError("its trial is out of range")

    @property
    def paired_share(self) -> float:
        """Of a server's time. The baseline takes half of a comparison's pairs, and none of exploring's."""
        return self.share * (2 if self.mode == "compare" else 1)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Trial":
        if (candidate := Choice.from_json(data["candidate"])) is None:
            raise ValueError("its trial has no candidate")
        converted: dict[str, Any] = {"candidate": candidate, "noise": tuple(map(tuple, data["noise"]))}
        return cls(**data | converted)


@dataclass(frozen=True)
class State:
    baseline: Choice | None = None  # None for what each server was started with
    earlier: tuple[Choice | None, ...] = ()  # baselines, the latest last
    trial: Trial | None = None
    last_comparison: Comparison | None = None  # that has ended
    revision: str = ""  # new with each write, so that servers can say which one they follow

    @property
    def baseline_name(self) -> str:
        return str(self.baseline or OWN_FLAGS)

    def with_baseline(self, baseline: Choice) -> "State":
        earlier = self.earlier if baseline == self.baseline else (*self.earlier, self.baseline)
        return replace(self, baseline=baseline, earlier=earlier[-MOST_ROLLBACKS:], trial=None)

    def rolled_back(self) -> "State":
        """Without its last change: the trial if there is one, and else the baseline."""
        if not self.earlier or (self.trial and not self.trial.follows_promotion):
            return replace(self, trial=None)
        return replace(self, baseline=self.earlier[-1], earlier=self.earlier[:-1], trial=None)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "State":
        return cls(
            Choice.from_json(data["baseline"]),
            tuple(map(Choice.from_json, data["earlier"])),
            data["trial"] and Trial.from_json(data["trial"]),
            data["last_comparison"] and Comparison.from_json(data["last_comparison"]),
            str(data["revision"]),
        )
