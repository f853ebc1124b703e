"""What a controller sees before a step. The built-in engine, the simulator and vLLM all make it this way."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from specrl.engine.core.acceptance import AcceptanceModel, acceptance_models
from specrl.engine.core.arrays import Array, Column, Ints, Scalar, dtype_of
from specrl.engine.core.calibration import Calibration
from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.sequences import History, SequenceState
from specrl.engine.core.statistics import Residuals, Traffic
from specrl.engine.costs.curve import TARGET, Curve, pass_seconds
from specrl.engine.costs.model import Costs

# Without a target, a prompt is due after this many times its own reading time. A short one thus gets past
# a long one, and every prompt is first in the end.
SLOWDOWN = 4.0
_ROW_WORDS = dtype_of(SequenceState).itemsize // 8


@dataclass(frozen=True)
class Priors:
    """What was measured before serving: the cost profile, and the calibration of acceptance."""

    costs: Costs
    calibration: Calibration = field(default_factory=Calibration)

    @cached_property
    def acceptance(self) -> Array[AcceptanceModel]:
        return acceptance_models(self.calibration)


@dataclass(frozen=True)
class EngineTraits:
    """How an engine differs from the built-in one, for controllers and the simulator to allow for."""

    sees_logits: bool = True  # without them there is no confidence threshold, trim or choice of drafter
    # The drafter runs after each pass, before the next one's depths are picked. Its first round keeps its
    # cache current, and so counts as part of the pass: a record's `drafted` has only the later rounds.
    drafts_ahead: bool = False
    feedback_delay: int = 0  # steps by which an outcome is seen late; the simulator takes any as 1
    ragged_charge: float = 0.0  # the share by which a step is slower when its depths differ
    # If above 0, a plan with no budget fills each pass to this many tokens, first come, first served.
    token_budget: int = 0


class MovingAverages:
    """Of measured latency and acceptance."""

    verify_ratio: float  # measured over profiled
    draft_ratio: float
    last_verify_seconds: float
    last_draft_seconds: float
    tokens_per_sequence: float  # delivered in a step
    stretch: float  # a step's time over a plain step's
    speedup: float  # over plain decoding: the ratio of those two
    hit_rate: float  # of the main drafter's first token


class EngineState:
    """The part of an observation that an engine carries from step to step."""

    traits: EngineTraits
    averages: MovingAverages
    traffic: Traffic
    residuals: Residuals
    max_depth: int
    recorded_hit_rate: float
    steps_with_signals: int


class Batch:
    engine: EngineState
    now: float
    kv_use: float
    has_room: bool  # for another sequence
    has_targets: bool  # whether any request, running or waiting, has a latency target
    foresees: bool  # whether the sequences have `foreseen`
    context: int  # tokens, in all
    attention_seconds: float  # what the sequences and their contexts add to a pass, by the profile
    profiled_plain_seconds: float  # of a step without drafts or prompts
    plain_seconds: float  # the same, at the measured speed
    rate: float  # decode tokens per busy second at this batch size: the price of time


class WaitingPrompt:
    """One that is not yet read to its end."""

    unread: int  # tokens
    due: float  # the deadline of its first token; a made-up one without a target
    has_target: bool
    is_hopeless: bool  # its target cannot be met even if it is read at once


class ObservationArrays(NamedTuple):
    """The first three are a snapshot, oldest request first. The others are the engine's, and change."""

    batch: Array[Batch]
    sequences: Array[SequenceState]
    waiting: Array[WaitingPrompt]
    costs: Array[Curve]  # as fitted
    profile: Array[Curve]
    acceptance: Array[AcceptanceModel]


@subroutine
def first_token_due(sequence: SequenceState, now: float, per_token: float) -> tuple[float, bool, bool]:
    """The `due`, `has_target` and `is_hopeless` of a WaitingPrompt that takes `per_token` seconds to read."""
    has_target = sequence.slo_ttft < math.inf and not sequence.generated
    own_time = SLOWDOWN * per_token * (sequence.context - sequence.generated)
    due = sequence.arrival + (sequence.slo_ttft if has_target else own_time)
    return due, has_target, has_target and now + per_token * sequence.unread > due


@subroutine
def _attention_seconds(curve: Curve, size: int, context: int) -> float:
    return size * curve.per_sequence + context * curve.per_context


@subroutine
def plain_step_seconds(curve: Curve, size: int, context: int) -> float:
    """For one token of each of `size` sequences, which hold `context` tokens in all."""
    return pass_seconds(curve, size) + _attention_seconds(curve, size, context)


@compiled
def observe(
    seen: ObservationArrays,
    engine: Array[EngineState],
    table: Array[SequenceState],
    running: Ints,
    waiting: Ints,
    now: float,
    has_room: bool,
) -> None:
    """Fill in `seen` for these rows of the table. The engine then adds the draft estimates and `kv_use`."""
    batch, profile, size = seen.batch[0], seen.profile[TARGET], len(running)
    batch.engine, batch.now, batch.has_room = engine[0], now, has_room
    context, has_targets = 0, False
    source, copy = table.view(np.int64), seen.sequences.view(np.int64)  # numba copies a record bytewise
    for index in range(size):
        sequence = table[running[index]]
        context += sequence.context
        has_targets |= min(sequence.slo_ttft, sequence.slo_tpot) < math.inf
        words, copied = source[running[index] * _ROW_WORDS :], copy[index * _ROW_WORDS :]
        for word in range(_ROW_WORDS):
            copied[word] = words[word]
    per_token = seen.costs[TARGET].per_prompt_token
    for index in range(len(waiting)):
        sequence, prompt = table[waiting[index]], seen.waiting[index]
        prompt.unread = sequence.unread
        prompt.due, prompt.has_target, prompt.is_hopeless = first_token_due(sequence, now, per_token)
        has_targets |= prompt.has_target
    batch.context, batch.has_targets = context, has_targets
    batch.attention_seconds = _attention_seconds(profile, size, context)
    batch.profiled_plain_seconds = plain_step_seconds(profile, size, context)
    batch.plain_seconds = batch.profiled_plain_seconds * batch.engine.averages.verify_ratio
    batch.rate = size * batch.engine.averages.speedup / batch.plain_seconds


class Observation:
    """Python's view of ObservationArrays. Each array has an entry for each running sequence."""

    ids = Column[Ints]("id")
    context = Column[Ints]("context")
    tokens_left = Column[Ints]("tokens_left")
    generated = Column[Ints]("generated")
    bands = Column[Ints]("band")
    history = Column[Array[History]]("history")  # [N, drafters]
    main_room = Column[Ints]("main_room")
    lookup_room = Column[Ints]("lookup_room")
    draft_lag = Column[Ints]("draft_lag")
    forced = Column[Ints]("forced")
    lookup_match = Column[Ints]("lookup_match")
    now = Scalar[float]()
    kv_use = Scalar[float]()
    has_targets = Scalar[bool]()
    foresees = Scalar[bool]()
    profiled_plain_seconds = Scalar[float]()

    def __init__(
        self, arrays: ObservationArrays, rows: Ints, priors: Priors, traits: EngineTraits, max_depth: int
    ) -> None:
        """`rows` are the sequences' in the engine's table."""
        self.arrays, self.rows, self.priors, self.traits, self.max_depth = (
            arrays,
            rows,
            priors,
            traits,
            max_depth,
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def averages(self) -> MovingAverages:
        return self.arrays.batch[0].engine.averages

    @property
    def has_main_drafter(self) -> bool:
        return self.priors.costs.draft is not None
