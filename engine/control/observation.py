"""What a controller sees. The built-in engine, the twin and vLLM all fill in these same classes."""

import math
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from specrl.engine.control.calibration import Calibration
from specrl.engine.costs import Costs, Floats


@dataclass(frozen=True)
class Priors:
    """What was measured before serving."""

    costs: Costs
    calibration: Calibration = field(default_factory=Calibration)


@dataclass(slots=True)
class Acceptance:
    """One sequence's history with one drafter. Tokens after a miss were never tried."""

    recent_hits: float = 0.0
    recent_trials: float = 0.0
    hits: int = 0
    trials: int = 0
    last_accepted: int = 0
    last_was_whole: bool = False  # censored: the draft might have gone on hitting
    mean_accepted: float = 2.0

    def update(self, used: int, accepted: int) -> None:
        trials = min(used, accepted + 1)
        self.recent_hits = 0.7 * self.recent_hits + accepted
        self.recent_trials = 0.7 * self.recent_trials + trials
        self.hits += accepted
        self.trials += trials
        self.last_accepted = accepted
        self.last_was_whole = accepted == used
        self.mean_accepted += 0.2 * (accepted - self.mean_accepted)


@dataclass(slots=True, eq=False)
class SequenceState:
    """One request. The engine sets the first two groups; `monitor.settle` keeps the counts."""

    id: int | str
    context: int  # prompt and output so far
    tokens_left: int
    arrival: float = 0.0
    temperature: float = 0.0
    slo_ttft: float = math.inf
    slo_tpot: float = math.inf

    lookup_match: int = 0
    draft_lag: int = 0  # tokens, other than the last, that the draft model has not read
    draft_room: int = 0  # how deep the draft model's context lets it go
    target_confidence: float = 0.5
    draft_confidence: float = 0.5

    generated: int = 0
    first_token_at: float = math.inf
    deadline: float = math.inf  # for the last token; -inf once a target is missed for good
    model: Acceptance = field(default_factory=Acceptance)
    lookup: Acceptance = field(default_factory=Acceptance)


@dataclass(slots=True)
class Pace:
    """Measured latency, mostly as moving averages."""

    verify_ratio: float = 1.0  # measured over profiled
    draft_ratio: float = 1.0
    last_verify_seconds: float = 0.0
    last_draft_seconds: float = 0.0
    tokens_per_sequence: float = 1.0  # delivered in a step
    stretch: float = 1.0  # a step's time over a plain step's

    @property
    def speedup(self) -> float:
        return self.tokens_per_sequence / self.stretch


# Grouped so that the features can transform each group in one operation.
HITS = ("model.recent_hits", "model.hits", "lookup.recent_hits", "lookup.hits")
TRIALS = ("model.recent_trials", "model.trials", "lookup.recent_trials", "lookup.trials")
COUNTS = (
    "context",
    "tokens_left",
    "lookup_match",
    "draft_lag",
    "model.last_accepted",
    "lookup.last_accepted",
)
LEVELS = (
    "temperature",
    "model.last_was_whole",
    "lookup.last_was_whole",
    "target_confidence",
    "draft_confidence",
)
_read_columns = attrgetter(*HITS, *TRIALS, *COUNTS, *LEVELS, "draft_room", "deadline")


class Observation:
    """A snapshot of the running batch. Arrays have an entry for each of `sequences`, in order."""

    def __init__(
        self,
        sequences: list[SequenceState],
        priors: Priors,
        pace: Pace,
        max_depth: int,
        now: float,
        queue_length: int = 0,
        kv_use: float = 0.0,
    ) -> None:
        self.sequences = sequences
        self.priors = priors
        self.pace = pace
        self.max_depth = max_depth
        self.now = now
        self.queue_length = queue_length
        self.kv_use = kv_use
        table: Floats = np.array([_read_columns(s) for s in sequences], float).reshape(-1, 21).T
        self.hits, self.trials, self.counts, self.levels = table[:4], table[4:8], table[8:14], table[14:19]
        self.context, self.tokens_left, self.lookup_match, self.draft_lag = table[8:12]
        self.draft_room, self.deadline = table[19:]
        target = priors.costs.target
        size = len(sequences)
        self.reading_seconds = size * target.per_sequence + target.per_context * float(self.context.sum())
        self.profiled_plain_seconds = float(target.curve(size)) + self.reading_seconds

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def plain_seconds(self) -> float:
        """What a step without drafts would take now."""
        return self.profiled_plain_seconds * self.pace.verify_ratio

    @property
    def rate(self) -> float:
        """Decode tokens per busy second at this batch size: the price of time."""
        return len(self) * self.pace.speedup / self.plain_seconds

    @property
    def relative_cost(self) -> Floats:
        """Each sequence's share of a step's time over an equal share: a long context takes more."""
        size, seconds = len(self), self.profiled_plain_seconds * max(self.pace.stretch, 1.0)
        extra = self.context * size - self.context.sum()
        cost: Floats = 1 + extra * (self.priors.costs.target.per_context / seconds)
        return cost
