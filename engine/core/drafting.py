"""The planner's choice of drafts: the rounds, the confidence threshold, and each sequence's drafter.

It maximises expected tokens less the price of time, over a grid of rounds and cutoffs. A cutoff is the least
survival that is worth verifying, and stands for what the trim will do once the drafts are known.
"""

import math
from typing import Annotated, Any

import numpy as np

from specrl.engine.core.acceptance import probability
from specrl.engine.core.arrays import Array, Floats, dtype_of
from specrl.engine.core.compiler import allocating, subroutine, vectorised
from specrl.engine.core.ngram import lookup_signal
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import PlanArrays, free_tokens
from specrl.engine.core.sequences import LOOKUP, MAIN, SequenceState
from specrl.engine.core.settings import Constants
from specrl.engine.costs.curve import DEPTH_LIMIT, DRAFT, TARGET, Curve, catch_up_seconds, pass_seconds

# At 0 every sequence verifies the main drafter's whole draft, which is the way to avoid a ragged charge.
CUTOFFS = np.array([0, 0.03, 0.1, 0.18, 0.27, 0.37, 0.48, 0.6, 0.72, 0.85])
NUM_CUTOFFS = len(CUTOFFS)
HIGHEST_THRESHOLD = 0.9
LOG_NEGLIGIBLE = -25.0  # of a probability
PAYBACK_TOKENS = 128  # a text may end well before max_tokens, so catching up must pay within this many
LAG_IN_USE = 16  # tokens; a drafter that lags less will soon read whatever it skips
OWN_RATE_TRIALS = 6.0  # the weight of the engine's hit rate in a sequence's own
# What each sequence would get from lookup, as an array [cutoffs, these three, N].
LOOKUP_TOKENS = 0  # verified
LOOKUP_GAIN = 1  # accepted tokens less priced time; with the price of the catching up that it avoids
BAR = 2  # what the main drafter's `edge` must exceed, for the sequence to use that instead


class Grid:
    """What the main drafter is expected to give one sequence, [rounds from 0, cutoffs]."""

    verified: Annotated[Floats, DEPTH_LIMIT + 1, NUM_CUTOFFS]
    gain: Annotated[Floats, DEPTH_LIMIT + 1, NUM_CUTOFFS]  # accepted tokens, less the price of `own_seconds`
    own_seconds: Annotated[Floats, DEPTH_LIMIT + 1, NUM_CUTOFFS]  # of drafting, that the sequence adds
    shared_seconds: Annotated[Floats, DEPTH_LIMIT + 1, NUM_CUTOFFS]  # of drafting, however few take part
    surplus: Annotated[Floats, DEPTH_LIMIT + 1, NUM_CUTOFFS]  # of the whole batch
    thresholds: Annotated[Floats, NUM_CUTOFFS]


_GRID = dtype_of(Grid)
Alternatives = Annotated[Floats, 3]


@subroutine
def catch_up_price(draft: Curve, rate: float, sequence: SequenceState) -> float:
    """The tokens that catching up would cost, for each token that it will serve."""
    seconds = catch_up_seconds(draft, sequence.context, sequence.draft_lag)
    return rate * seconds / min(sequence.tokens_left, PAYBACK_TOKENS)


@subroutine
def _most_rounds(seen: ObservationArrays) -> int:
    """Of the main drafter. One that drafts a block gives no more tokens than the block has."""
    draft, max_depth = seen.costs[DRAFT], seen.batch[0].engine.max_depth
    return min(draft.block or max_depth, max_depth) * draft.exists


@subroutine
def _later_hit_rate(hit_rate: float, constants: Constants) -> float:
    """Of a token whose predecessor has hit."""
    return hit_rate + constants.streak * (1 - hit_rate)


@subroutine
def _expect_main(
    seen: ObservationArrays, constants: Constants, price: float, grid: Grid, column: int
) -> None:
    """Fill in one cutoff's column.

    A drafted token's survival is taken as Beta(shape, 1): its mean is known, and its CDF is a power.
    """
    engine, draft, size = seen.batch[0].engine, seen.costs[DRAFT], len(seen.sequences)
    cutoff, share, price = CUTOFFS[column], 1 / size, price * constants.draft_price
    attention = draft.per_sequence + draft.per_context * seen.batch[0].context / size
    stops, threshold = engine.traits.sees_logits and column > 0, 0.0
    if stops:
        round_price = 0 if draft.block else price * (pass_seconds(draft, size) / size + attention)
        threshold = min(constants.threshold_scale * (cutoff + round_price), HIGHEST_THRESHOLD)
    grid.thresholds[column] = threshold

    log_cutoff, log_threshold = math.log(cutoff), math.log(threshold)
    mean, later = engine.averages.hit_rate, _later_hit_rate(engine.averages.hit_rate, constants)
    verified = accepted = own_seconds = shared_seconds = 0.0
    stopped, log_stopped = 0.0, -math.inf  # the probability that the threshold has ended the draft
    for rounds in range(1, _most_rounds(seen) + 1):
        if not (
            draft.block if rounds > 1 else engine.traits.drafts_ahead
        ):  # the token takes a pass of its own
            runs, in_round = 1.0, size * (1 - stopped)
            if size * log_stopped > LOG_NEGLIGIBLE:  # all may have stopped, and then the round does not run
                runs = 1 - math.exp(size * log_stopped)
                in_round /= max(runs, 1e-12)
            beyond_one = pass_seconds(draft, max(in_round, 1)) - draft.seconds[1]
            shared_seconds += runs * draft.seconds[1]
            own_seconds += runs * beyond_one * share + (1 - stopped) * attention
        if stops:
            shape = mean / (1 - mean)
            trimmed = math.exp(shape * log_cutoff)
            verified += 1 - max(trimmed, stopped)
            accepted += mean * (1 - max(trimmed * cutoff, stopped * threshold))
            log_stopped = shape * log_threshold
            stopped = math.exp(log_stopped)
        elif mean >= cutoff:
            verified += 1
            accepted += mean
        mean *= later
        grid.verified[rounds, column], grid.gain[rounds, column] = verified, accepted - price * own_seconds
        grid.own_seconds[rounds, column] = own_seconds * constants.draft_price
        grid.shared_seconds[rounds, column] = shared_seconds * constants.draft_price


@subroutine
def _expect_lookup(
    seen: ObservationArrays, constants: Constants, weight: float, index: int, alternatives: Alternatives
) -> None:
    """Fill in one sequence's entries. Lookup's survival is known before it drafts."""
    sequence, batch, draft = seen.sequences[index], seen.batch[0], seen.costs[DRAFT]
    sees_logits, owed, skipping = batch.engine.traits.sees_logits, 0.0, 0.0
    if sequence.draft_lag > LAG_IN_USE:
        tokens = max(2.0, batch.engine.averages.tokens_per_sequence)
        owed = constants.catch_up_margin * tokens / weight * catch_up_price(draft, batch.rate, sequence)
    else:  # the main drafter will have to read each token that lookup gives
        skipping = batch.rate / weight * draft.per_prefill_token

    free, forced, match = free_tokens(seen, index), sequence.forced, sequence.lookup_match
    limit = min(sequence.lookup_room, sequence.tokens_left - 1, batch.engine.max_depth) - free
    if draft.exists and not sees_logits:  # such an engine has one drafter
        limit = 0
    model, can_draft = (
        seen.acceptance[sequence.band],
        min(sequence.main_room, sequence.tokens_left - 1, batch.engine.max_depth) > free,
    )
    verified, accepted, survival = 0, 0.0, probability(model, LOOKUP, lookup_signal(forced, match, free))
    for column in range(NUM_CUTOFFS - 1, -1, -1):  # each lower cutoff keeps more of the draft
        while verified < limit and survival >= CUTOFFS[column]:
            verified += 1
            accepted += survival
            survival *= probability(model, LOOKUP, lookup_signal(forced, match, free + verified))
        if column == 0:
            verified, accepted = 0, 0.0
        gain = accepted - skipping * (1 + accepted) + owed
        bar = gain - CUTOFFS[column] * verified if column and sees_logits else -math.inf
        alternatives[column, LOOKUP_TOKENS, index], alternatives[column, LOOKUP_GAIN, index] = verified, gain
        alternatives[column, BAR, index] = bar if can_draft or not sees_logits else math.inf


@subroutine
def _edge(grid: Grid, rounds: int, column: int) -> float:
    """The main drafter's gain for one sequence, with its verified tokens priced at the cutoff."""
    return (
        float(grid.gain[rounds, column] - CUTOFFS[column] * grid.verified[rounds, column])
        if rounds
        else -math.inf
    )


@vectorised
def _share_out(alternatives: Alternatives, column: int, edge: float) -> tuple[float, float, float]:
    """How many sequences use the main drafter; and the verified tokens and the gain of all the others."""
    users = tokens = gain = 0.0
    for index in range(alternatives.shape[2]):
        uses_main = 1.0 if edge > alternatives[column, BAR, index] else 0.0
        users += uses_main
        tokens += (1 - uses_main) * alternatives[column, LOOKUP_TOKENS, index]
        gain += (1 - uses_main) * alternatives[column, LOOKUP_GAIN, index]
    return users, tokens, gain


@subroutine
def _surplus(
    seen: ObservationArrays,
    grid: Grid,
    alternatives: Alternatives,
    rounds: int,
    column: int,
    price: float,
    charge: float,
    prompt_tokens: int,
) -> float:
    """The batch's expected tokens less the price of the step's time, but for what no choice changes."""
    batch, target, size = seen.batch[0], seen.costs[TARGET], len(seen.sequences)
    if not (column or charge):
        return -math.inf
    users, tokens, gain = _share_out(alternatives, column, _edge(grid, rounds, column))
    tokens += users * grid.verified[rounds, column]
    seconds = (
        pass_seconds(target, size + prompt_tokens + tokens) + tokens * target.per_pair * batch.context / size
    )
    seconds += grid.shared_seconds[rounds, column] * (users > 0)
    if column:
        seconds += charge * (seconds + batch.attention_seconds + users * grid.own_seconds[rounds, column])
    return float(gain + users * grid.gain[rounds, column] - price * seconds)


@subroutine
def _first_best(grid: Grid, first_rounds: int, last_rounds: int) -> tuple[int, int]:
    """The rounds and the column. Rounding must not settle a tie."""
    best = -math.inf
    for rounds in range(first_rounds, last_rounds + 1):
        for column in range(NUM_CUTOFFS):
            best = max(best, grid.surplus[rounds, column])
    for rounds in range(first_rounds, last_rounds + 1):
        for column in range(NUM_CUTOFFS):
            if grid.surplus[rounds, column] >= best - 1e-6:
                return rounds, column
    return first_rounds, 1


@subroutine
def _depth_by_history(
    sequence: SequenceState, hit_rate: float, constants: Constants, cutoff: float, rounds: int
) -> int:
    """Without logits there is no trim, so a sequence's own record stands in for it."""
    history, depth = sequence.history[MAIN], 0
    survival = (history.hits + OWN_RATE_TRIALS * hit_rate) / (history.trials + OWN_RATE_TRIALS)
    later = _later_hit_rate(survival, constants)
    while depth < rounds and survival >= cutoff:
        depth += 1
        survival *= later
    return depth


@subroutine
def _choose(
    seen: ObservationArrays,
    plan: PlanArrays,
    constants: Constants,
    prompt_tokens: int,
    keeps_rounds: bool,
    grids: Array[Grid],
    alternatives: Alternatives,
) -> None:
    engine, batch, size = seen.batch[0].engine, plan.batch[0], len(seen.sequences)
    price, has_main = seen.batch[0].rate / batch.mean_weight, seen.costs[DRAFT].exists
    grid, charge = grids[0], (engine.traits.ragged_charge + max(constants.ragged_factor - 1, 0)) * (size > 1)
    for column in range(NUM_CUTOFFS * has_main):
        _expect_main(seen, constants, price, grid, column)
    for index in range(size):
        _expect_lookup(seen, constants, batch.mean_weight, index, alternatives)
        prompt_tokens += free_tokens(seen, index)  # the pass has them whatever is chosen
    first, last = 0, _most_rounds(seen)
    if keeps_rounds:
        first = last = min(batch.max_rounds, last)
    for rounds in range(first, last + 1):
        for column in range(NUM_CUTOFFS):
            grid.surplus[rounds, column] = _surplus(
                seen, grid, alternatives, rounds, column, price, charge, prompt_tokens
            )
    rounds, column = _first_best(grid, first, last)

    batch.has_rounds, batch.max_rounds, batch.threshold = has_main, rounds, grid.thresholds[column]
    batch.trims = engine.traits.sees_logits and column > 0
    for index, own in enumerate(plan.sequences):
        own.uses_main = _edge(grid, rounds, column) > alternatives[column, BAR, index]
        free = free_tokens(seen, index)
        own.main_depth = min(rounds + free, engine.max_depth)
        own.lookup_depth = int(alternatives[column, LOOKUP_TOKENS, index]) + free
        if batch.trims:  # the trim will cut it, with more to go on
            own.lookup_depth = engine.max_depth
        elif column:
            cutoff = CUTOFFS[column] * own.threshold_factor / own.weight_factor
            own.main_depth = _depth_by_history(
                seen.sequences[index], engine.averages.hit_rate, constants, cutoff, rounds
            )


@allocating
def choose_drafts(
    seen: ObservationArrays, plan: PlanArrays, constants: Constants, prompt_tokens: int, keeps_rounds: bool
) -> None:
    """Once the plan has its weights. The pass will also read `prompt_tokens`."""
    grids: Any = np.zeros(1, _GRID)
    _choose(
        seen,
        plan,
        constants,
        prompt_tokens,
        keeps_rounds,
        grids,
        np.empty((NUM_CUTOFFS, 3, len(seen.sequences))),
    )
