"""The step record: what happened in one step. The env, the metrics and the reports all read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np

from specrl.engine.core.acceptance import probability
from specrl.engine.core.arrays import Array, Bools, Column, Floats, Ints, Scalar, zeros
from specrl.engine.core.compiler import compiled, subroutine
from specrl.engine.core.ngram import FORCED
from specrl.engine.core.observation import Observation, ObservationArrays
from specrl.engine.core.plan import Plan, PlanArrays, feasible
from specrl.engine.core.sequences import MAIN
from specrl.engine.costs.curve import (
    DEPTH_LIMIT,
    DRAFT,
    TARGET,
    Prefill,
    Work,
    add_draft,
    add_prefill,
    add_verification,
    clear_work,
    work_seconds,
)
from specrl.engine.requests import Output


class SequenceStep:
    """drafted >= used >= accepted, unless the engine `drafts_ahead`."""

    drafter: int
    drafted: int
    used: int  # sent to the target
    accepted: int  # never counts tokens dropped after the end of a text
    delivered: int
    has_ended: bool
    target_confidence: float  # in its last token
    signals: Annotated[Floats, DEPTH_LIMIT]  # of the drafted tokens
    survival: Annotated[Floats, DEPTH_LIMIT]  # the probability that all up to each are accepted
    # The monitor adds the rest.
    first_position: int  # of the delivered tokens, in its output
    luck: float  # tokens accepted beyond what the signals promised; its mean is 0, whatever the plan
    catch_up_seconds: float  # its part of the drafter's time, shared out as the profile would


class BatchStep:
    prefill: Prefill
    has_signals: bool
    draft_seconds: float  # catching up included
    pass_seconds: float  # the target's, for drafts and prompts together
    other_seconds: float  # the rest of the step's wall time
    # `count_work` adds these.
    verifying: Work
    drafting: Work
    verify_share: float  # of the pass's time, that it would take without its prompts, by the cost model
    flops: float  # matmul work of decoding, in both models
    wasted_flops: float  # beyond what plain decoding needs for the same tokens
    tokens: int  # delivered
    # The monitor adds these.
    verify_seconds: float
    decode_seconds: float  # all but the target's prefill


class StepArrays(NamedTuple):
    batch: Array[BatchStep]
    sequences: Array[SequenceStep]

    @classmethod
    def blank(cls, size: int) -> "StepArrays":
        return cls(zeros(BatchStep), zeros(SequenceStep, size))


@compiled
def start_drafts(seen: ObservationArrays, plan: PlanArrays, step: StepArrays) -> bool:
    """Set each sequence's `drafter`, and `drafted` to the most that it may draft. Returns whether any may."""
    has_drafts = False
    for index, own in enumerate(step.sequences):
        own.drafter, own.drafted = feasible(seen, plan, index, True)
        has_drafts |= own.drafted > 0
    return has_drafts


@compiled
def add_survival(seen: ObservationArrays, step: StepArrays) -> None:
    """Once the drafted tokens have their signals."""
    step.batch[0].has_signals = True
    for index, own in enumerate(step.sequences):
        model, so_far = seen.acceptance[seen.sequences[index].band], 1.0
        for position in range(own.drafted):
            so_far *= probability(model, own.drafter, own.signals[position])
            own.survival[position] = so_far


@compiled
def count_work(seen: ObservationArrays, step: StepArrays) -> None:
    """Once the tokens are verified: what each model has done."""
    batch, target, draft = step.batch[0], seen.costs[TARGET], seen.costs[DRAFT]
    verifying, drafting, tokens = batch.verifying, batch.drafting, 0
    clear_work(verifying)
    clear_work(drafting)
    for index, own in enumerate(step.sequences):
        sequence = seen.sequences[index]
        tokens += own.delivered
        add_verification(verifying, sequence.context, own.used)
        if own.drafter == MAIN and own.drafted:
            rounds = read = 0  # a forced token takes no round, and rides in the next
            for position in range(own.drafted):
                if own.signals[position] != FORCED:
                    rounds, read = rounds + 1, position + 1
            if rounds:
                add_draft(drafting, draft, sequence.context, rounds, sequence.draft_lag + read - rounds)
    batch.tokens, batch.verify_share = tokens, 1
    batch.flops = target.flops_per_token * verifying.passes[0]
    batch.flops += draft.flops_per_token * (drafting.sequences + drafting.prefill_tokens)
    batch.wasted_flops = batch.flops - target.flops_per_token * tokens
    if batch.prefill.tokens:
        without_prompts = work_seconds(target, verifying)
        add_prefill(verifying, batch.prefill)
        batch.verify_share = without_prompts / work_seconds(target, verifying)


@subroutine
def is_ragged(seen: ObservationArrays, step: StepArrays) -> bool:
    """A draft that the end of its answer cuts short is not the controller's doing."""
    deepest, differs = 0, False
    for own in step.sequences:
        deepest = max(deepest, own.used)
    for index, own in enumerate(step.sequences):
        differs |= own.used < min(deepest, seen.sequences[index].tokens_left - 1)
    return differs


@dataclass(frozen=True)
class Finished:
    """A request that has ended. Latencies are in seconds."""

    id: int
    generated: int
    arrival: float
    temperature: float
    ttft: float
    tpot: float
    met_targets: bool
    slo_ttft: float
    slo_tpot: float
    token_ids: Sequence[int] = ()  # prompt and output; none in the simulator
    max_tokens: int = 0  # its cap
    was_forced: Sequence[bool] = ()  # for each token of an answer that has a grammar


class StepRecord:
    """Python's view of StepArrays. Arrays follow the observation, and are empty if only prompts were read."""

    drafters = Column[Ints]("drafter")
    drafted = Column[Ints]("drafted")
    used = Column[Ints]("used")
    accepted = Column[Ints]("accepted")
    delivered = Column[Ints]("delivered")
    has_ended = Column[Bools]("has_ended")
    signals = Column[Floats]("signals")
    survival = Column[Floats]("survival")
    target_confidence = Column[Floats]("target_confidence")
    first_positions = Column[Ints]("first_position")
    catch_up_seconds = Column[Floats]("catch_up_seconds")
    has_signals = Scalar[bool]()
    draft_seconds = Scalar[float]()
    pass_seconds = Scalar[float]()
    other_seconds = Scalar[float]()
    verify_seconds = Scalar[float]()
    decode_seconds = Scalar[float]()
    flops = Scalar[float]()
    wasted_flops = Scalar[float]()
    tokens = Scalar[int]()

    def __init__(self, observation: Observation, plan: Plan) -> None:
        self.observation, self.plan, self.arrays = observation, plan, StepArrays.blank(len(observation))
        self.finished: list[Finished] = []
        self.make_outputs: Callable[[], list[Output]] = list

    @cached_property
    def outputs(self) -> list[Output]:
        """Detokenised on first use. Left alone, that happens while the next pass runs."""
        return self.make_outputs()

    @property
    def prefill(self) -> Prefill:
        return self.arrays.batch[0].prefill

    @property
    def seconds(self) -> float:
        """All of the step's wall time."""
        return self.draft_seconds + self.pass_seconds + self.other_seconds

    @property
    def tried(self) -> Ints:
        """Draft tokens that the target compared with its own: up to the first miss, within the text."""
        return np.minimum(self.used, self.delivered)

    def extend_to(self, seconds: float) -> None:
        """Count what the step's wall time has beyond the record's as `other_seconds`."""
        _extend_to(self.arrays.batch, seconds, len(self.observation))


@subroutine
def split_seconds(batch: BatchStep, size: int) -> None:
    batch.verify_seconds = batch.pass_seconds * batch.verify_share
    batch.decode_seconds = batch.draft_seconds + batch.verify_seconds + batch.other_seconds if size else 0


@compiled
def _extend_to(batches: Array[BatchStep], seconds: float, size: int) -> None:
    batch = batches[0]
    batch.other_seconds = max(0, seconds - batch.draft_seconds - batch.pass_seconds)
    split_seconds(batch, size)
