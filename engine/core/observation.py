"""What a controller sees. The built-in engine, the twin and vLLM all fill in these same classes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from specrl.engine.core.acceptance import AcceptanceModel
from specrl.engine.core.calibration import USUAL_HIT_RATE, Calibration
from specrl.engine.core.sequences import LOOKUP, MAIN, NUM_DRAFTERS, Acceptance, States
from specrl.engine.costs.model import Bools, Costs, Floats, Ints


@dataclass(frozen=True)
class Priors:
    """What was measured before serving."""

    costs: Costs
    calibration: Calibration = field(default_factory=Calibration)

    @cached_property
    def chances(self) -> AcceptanceModel:
        return AcceptanceModel.of(self.calibration)


@dataclass(frozen=True)
class EngineTraits:
    """How an engine differs from the built-in one, for controllers to allow for and the twin to play."""

    sees_logits: bool = True  # without them there is no floor, no trim and no choice of drafter
    # The drafter runs after each pass, before the next one's depths are picked. Its first round keeps its
    # cache current, and so counts as part of the pass: a record's `drafted` has only the later rounds.
    drafts_ahead: bool = False
    feedback_delay: int = 0  # steps, beyond the next, before a step's outcome is seen
    ragged_charge: float = 0.0  # the share by which a step is slower when its depths differ


class MovingAverages(NamedTuple):
    """Measured latency and acceptance, mostly as moving averages."""

    verify_ratio: float = 1.0  # measured over profiled
    draft_ratio: float = 1.0
    last_verify_seconds: float = 0.0
    last_draft_seconds: float = 0.0
    tokens_per_sequence: float = 1.0  # delivered in a step
    stretch: float = 1.0  # a step's time over a plain step's
    hit_rate: float = USUAL_HIT_RATE  # of the main drafter's first token

    @property
    def speedup(self) -> float:
        return self.tokens_per_sequence / self.stretch


class DraftEstimate(NamedTuple):
    """What a drafter knows before it drafts. In an observation each array is [drafters, N]."""

    room: Ints  # how deep it can go
    lag: Ints  # tokens, other than the last, that it must read first
    match: Ints  # the length of the text that it has found again

    @classmethod
    def blank(cls, size: int) -> "DraftEstimate":
        """For an engine to fill in: no drafter can draft for any of `size` sequences."""
        return cls(*np.zeros((len(cls._fields), NUM_DRAFTERS, size), np.int64))


class Waiting(NamedTuple):
    """The prompts that are not yet read to their end, oldest first."""

    unread: Ints  # tokens
    due: Floats  # when the first token is; for a request with no target, its place in the order
    is_hopeless: Bools  # its target cannot be met even if it is read at once
    has_target: Bools


NOBODY_WAITING = Waiting(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, bool), np.zeros(0, bool))


@dataclass(frozen=True, eq=False)
class Observation:
    """A snapshot of the batch, which nothing can change. Arrays follow `sequences`, oldest first."""

    rows: Ints  # in the engine's ledger
    sequences: States  # ledger.STATE names the fields
    outlook: DraftEstimate
    waiting: Waiting
    priors: Priors
    costs: Costs  # fitted to measured steps, like `chances`; `priors` has both as they were profiled
    chances: AcceptanceModel
    averages: MovingAverages
    max_depth: int
    now: float
    queue_length: int = 0
    kv_use: float = 0.0
    has_room: bool = True  # in the batch, for another sequence
    traits: EngineTraits = EngineTraits()

    def __post_init__(self) -> None:
        for array in (self.rows, self.sequences, *self.outlook, *self.waiting):
            array.setflags(write=False)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def ids(self) -> Ints:
        return self.sequences["id"]

    @property
    def context(self) -> Ints:
        return self.sequences["context"]

    @property
    def tokens_left(self) -> Ints:
        return self.sequences["tokens_left"]

    @property
    def draft_lag(self) -> Ints:
        lag: Ints = self.outlook.lag[MAIN]
        return lag

    @property
    def lookup_match(self) -> Ints:
        match: Ints = self.outlook.match[LOOKUP]
        return match

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance(*self.sequences["history"].transpose(2, 0, 1))

    @cached_property
    def has_targets(self) -> bool:
        """Whether any request, running or waiting, has a latency target."""
        states = self.sequences
        return bool(np.isfinite(np.minimum(states["slo_tpot"], states["slo_ttft"])).any()) or bool(
            self.waiting.has_target.any()
        )

    @cached_property
    def reading_seconds(self) -> float:
        """What the sequences and their contexts add to a pass, by the profile."""
        target = self.priors.costs.target
        return len(self) * target.per_sequence + target.per_context * float(self.context.sum())

    @cached_property
    def profiled_plain_seconds(self) -> float:
        return float(self.priors.costs.target.curve(len(self))) + self.reading_seconds

    @property
    def plain_seconds(self) -> float:
        """What a step without drafts or prompts would take now."""
        return self.profiled_plain_seconds * self.averages.verify_ratio

    @property
    def rate(self) -> float:
        """Decode tokens per busy second at this batch size: the price of time."""
        return len(self) * self.averages.speedup / self.plain_seconds

    @property
    def relative_cost(self) -> Floats:
        """Each sequence's share of a step's time over an equal share: a long context takes more."""
        size, seconds = len(self), self.profiled_plain_seconds * max(self.averages.stretch, 1.0)
        extra = self.context * size - self.context.sum()
        cost: Floats = 1 + extra * (self.priors.costs.target.per_context / seconds)
        return cost
