"""The cost model's formulas: the work in a step, and the seconds that a model takes for it."""

from typing import Annotated

from specrl.engine.core.arrays import Array, Floats, Ints, Uint8s
from specrl.engine.core.compiler import compiled, subroutine

DEPTH_LIMIT = 16  # the largest --max-depth
TARGET, DRAFT = 0, 1  # the places of the two models' curves in an array
MAX_KNOTS = 254
INDEXED_TOKENS = 1024
KNEE_STRETCH = 1.3  # a pass at the knee takes this many one-token passes
FALSE_KNEE = 8  # times: how much cheaper a token of the largest pass must be to show one


class Curve:
    """A PassCost as compiled code reads it. Knot 0 is a pass of no tokens, and one at infinity ends them."""

    exists: bool  # False for the drafter's, where lookup is the only one
    last_knot: int
    tokens: Annotated[Floats, MAX_KNOTS + 2]
    seconds: Annotated[Floats, MAX_KNOTS + 2]
    slopes: Annotated[Floats, MAX_KNOTS + 2]
    knot_below: Annotated[Uint8s, INDEXED_TOKENS + 1]  # by the number of tokens
    per_sequence: float
    per_context: float
    per_pair: float
    per_prefill_token: float
    flops_per_token: float
    block: int
    rereads: bool
    knee_tokens: int
    per_prompt_token: float


class Prefill:
    """The prompt chunks in one pass, summed."""

    tokens: int
    chunks: int
    context: float  # cached tokens that they read
    pairs: float  # of a new token and one that it attends to


class Work:
    """What one model does in a step. Each of the last four fields is the amount that one rate prices."""

    num_passes: int
    passes: Annotated[Floats, DEPTH_LIMIT]  # the tokens in each
    sequences: float
    context: float
    pairs: float
    prefill_tokens: float


@subroutine
def knot_below(curve: Curve, tokens: float) -> int:
    knot = int(curve.knot_below[max(0, int(min(tokens, INDEXED_TOKENS)))])
    while curve.tokens[knot + 1] < tokens:
        knot += 1
    return knot


@subroutine
def pass_seconds(curve: Curve, tokens: float) -> float:
    """For a pass of this many tokens, attention aside."""
    knot = knot_below(curve, tokens)
    return float(curve.seconds[knot] + curve.slopes[knot] * (tokens - curve.tokens[knot]))


@compiled
def finish_curve(curves: Array[Curve], model: int) -> None:
    """Work out what follows from a curve's knots: its slopes, its knee and the cost of a prompt token."""
    curve = curves[model]
    tokens, seconds, last = curve.tokens, curve.seconds, curve.last_knot
    limit, knee = KNEE_STRETCH * seconds[1], 1
    for knot in range(last):
        curve.slopes[knot] = (seconds[knot + 1] - seconds[knot]) / (tokens[knot + 1] - tokens[knot])
        if seconds[knot + 1] <= limit:
            knee = knot + 1
    # Past the last measurement a pass is compute-bound: go on at the slope of the upper half.
    half = tokens[last] / 2
    curve.slopes[last] = max((seconds[last] - pass_seconds(curve, half)) / half, 0)
    beyond = (limit - seconds[knee]) / curve.slopes[knee] if knee < last else 0
    curve.knee_tokens = int(tokens[knee] + beyond + 1e-9)
    # A mixture of experts has a false knee, where a small pass reaches more experts and then levels off.
    large = 16 * curve.knee_tokens
    near, far = pass_seconds(curve, large) / large, seconds[last] / tokens[last]
    curve.per_prompt_token = far if near > FALSE_KNEE * far else near


@subroutine
def add_chunk(prefill: Prefill, tokens: int, cached: int) -> None:
    """A chunk of a prompt, after `cached` tokens of it. An empty chunk reads nothing."""
    if tokens:
        prefill.tokens += tokens
        prefill.chunks += 1
        prefill.context += cached
        prefill.pairs += tokens * (cached + tokens / 2)


@subroutine
def clear_work(work: Work) -> None:
    work.num_passes = 0
    work.sequences = work.context = work.pairs = work.prefill_tokens = 0
    for index in range(DEPTH_LIMIT):
        work.passes[index] = 0


@subroutine
def add_verification(work: Work, context: float, used: int) -> None:
    """The target reads one sequence's last token, and `used` draft tokens."""
    work.num_passes = 1
    work.passes[0] += 1 + used
    work.sequences += 1
    work.context += context
    work.pairs += used * context


@subroutine
def add_prefill(work: Work, prefill: Prefill) -> None:
    work.num_passes = 1
    work.passes[0] += prefill.tokens
    work.sequences += prefill.chunks
    work.context += prefill.context
    work.pairs += prefill.pairs


@subroutine
def catch_up_pairs(context: float, lag: int) -> float:
    return lag * (context - lag / 2)


@subroutine
def add_draft(work: Work, draft: Curve, context: float, drafted: int, lag: int) -> None:
    """The main drafter catches up on `lag` tokens of one sequence, and drafts for it."""
    passes = min(drafted, 1 if draft.block else DEPTH_LIMIT)
    work.num_passes = max(work.num_passes, passes)
    for index in range(passes):
        work.passes[index] += 1
    work.sequences += passes
    work.context += passes * context
    work.pairs += catch_up_pairs(context, lag)
    work.prefill_tokens += lag


@subroutine
def catch_up_seconds(draft: Curve, context: float, lag: int) -> float:
    """For the main drafter to read the `lag` tokens of a sequence that it has not seen."""
    return lag * draft.per_prefill_token + draft.per_pair * catch_up_pairs(context, lag)


@subroutine
def work_seconds(curve: Curve, work: Work) -> float:
    seconds = curve.per_sequence * work.sequences + curve.per_context * work.context
    seconds += curve.per_pair * work.pairs + curve.per_prefill_token * work.prefill_tokens
    for index in range(work.num_passes):
        seconds += pass_seconds(curve, work.passes[index])
    return seconds


@compiled
def curve_at(curves: Array[Curve], tokens: Floats, seconds: Floats) -> None:
    for index in range(len(tokens)):
        seconds[index] = pass_seconds(curves[0], tokens[index])


@compiled
def batch_seconds(costs: Array[Curve], model: int, context: Floats, depths: Ints, work: Array[Work]) -> float:
    """For the target to verify drafts of these depths, or for the drafter to make them. `work` is empty."""
    for index in range(len(context)):
        if model == TARGET:
            add_verification(work[0], context[index], depths[index])
        else:
            add_draft(work[0], costs[DRAFT], context[index], depths[index], 0)
    return work_seconds(costs[model], work[0])
