"""The planner: from an observation and a Setting to a plan.

By the cost model, it weighs each sequence by the slack in its latency target, gives prompts the time that
the tightest request can spare, and leaves the drafts to drafting.py. Or it follows fixed depths.
"""

import math

import numpy as np

from specrl.engine.core.arrays import Array
from specrl.engine.core.compiler import allocating, compiled, subroutine
from specrl.engine.core.drafting import LAG_IN_USE, catch_up_price, choose_drafts
from specrl.engine.core.observation import ObservationArrays
from specrl.engine.core.plan import PlanArrays, default_budget
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.core.settings import Constants, Setting
from specrl.engine.costs.curve import DRAFT, TARGET

LEAST_KNEE = 8  # tokens; budgets count in knees, and a CPU's is too small a unit
LONGEST_POWER = 8  # on an answer's tokens left over the longest's: its chance of ending last
MOVED_WEIGHT = 0.3  # at most; more starves the short answers, which then keep the batch large
BEST_SPEEDUP = 4.0  # a request that needs more than this over plain decoding is lost


@subroutine
def knee_of(seen: ObservationArrays) -> int:
    return max(seen.costs[TARGET].knee_tokens, LEAST_KNEE)


@subroutine
def _favour_longest(seen: ObservationArrays, plan: PlanArrays) -> float:
    """A job pays a step's fixed cost until it ends, so weight moves to its longest answers by that share.

    Returns a factor on the weight for which rounds are chosen, since those answers want more of them.
    """
    longest, total, squares, size = 1, 0.0, 0.0, len(seen.sequences)
    for sequence in seen.sequences:
        if len(seen.waiting) or not sequence.in_job:
            return 1.0
        longest = max(longest, sequence.tokens_left)
    for sequence in seen.sequences:
        total += (sequence.tokens_left / longest) ** LONGEST_POWER
    moved = MOVED_WEIGHT * min(seen.costs[TARGET].seconds[1] / seen.batch[0].plain_seconds, 1)
    for index, sequence in enumerate(seen.sequences):
        factor = 1 - moved + moved * size * (sequence.tokens_left / longest) ** LONGEST_POWER / total
        plan.sequences[index].weight_factor *= factor
        squares += factor**2
    return float((squares / size) ** (1 / 3))


@subroutine
def _weigh_sequences(seen: ObservationArrays, plan: PlanArrays, constants: Constants, factor: float) -> None:
    """Set each sequence's slack over the horizon, and from it the weight of its tokens."""
    batch, size, total = seen.batch[0], len(seen.sequences), 0.0
    for index, own in enumerate(plan.sequences):
        sequence = seen.sequences[index]
        tokens = min(sequence.tokens_left, constants.horizon)
        spent = batch.now - min(sequence.first_token_at, batch.now)
        allowed = sequence.slo_tpot * max(sequence.generated + tokens - 1, 1) - spent
        own.needed_seconds = tokens * (size / batch.rate)
        own.slack_ratio = allowed / own.needed_seconds
        own.is_lost = (
            sequence.deadline - batch.now
        ) * BEST_SPEEDUP < sequence.tokens_left * batch.plain_seconds
        unless_lost = constants.pressed_weight if own.slack_ratio < constants.pressed_below else 1
        own.weight = constants.token_weight * (constants.lost_weight if own.is_lost else unless_lost) * factor
        own.weight *= own.weight_factor
        total += own.weight
    plan.batch[0].mean_weight = total / size


@allocating
def _is_rushed(seen: ObservationArrays, constants: Constants) -> bool:
    """Whether a short prompt's first token is close to late, if such prompts are read by deadline."""
    dues, tokens, count = np.empty(len(seen.waiting)), np.empty(len(seen.waiting)), 0
    for prompt in seen.waiting:
        if (
            prompt.has_target
            and not prompt.is_hopeless
            and prompt.unread <= constants.rush_knees * knee_of(seen)
        ):
            place = count  # they come nearly in order
            while place and dues[place - 1] > prompt.due:
                dues[place], tokens[place] = dues[place - 1], tokens[place - 1]
                place -= 1
            dues[place], tokens[place] = prompt.due, prompt.unread
            count += 1
    batch, unread = seen.batch[0], 0.0
    for place in range(count):
        unread += tokens[place]
        reading = constants.queue_stretch * unread * seen.costs[TARGET].per_prompt_token
        if dues[place] - batch.now - reading < constants.rush_steps * batch.plain_seconds:
            return True
    return False


@subroutine
def _budget(seen: ObservationArrays, plan: PlanArrays, constants: Constants) -> int:
    """As much as the tightest request that is not lost can spare, or more if a first token is at stake."""
    batch, knee = seen.batch[0], knee_of(seen)
    if not batch.has_targets:
        return max(int(constants.untargeted_budget * default_budget(seen)), 1)
    if not len(seen.waiting):
        return default_budget(seen)
    if _is_rushed(seen, constants):
        return int(constants.most_knees * knee)
    spare_seconds, share = math.inf, constants.hopeless_share
    for own in plan.sequences:
        if not own.is_lost and constants.shield_from < own.slack_ratio < math.inf:
            steps = max(own.needed_seconds / batch.plain_seconds, 1)
            spare_seconds = min(
                spare_seconds, (own.slack_ratio - 1) * own.needed_seconds / steps**constants.patience
            )
    for prompt in seen.waiting:
        share = share if prompt.is_hopeless else 1
    bearable = constants.spend * spare_seconds / seen.costs[TARGET].per_prompt_token
    return int(min(constants.most_knees * knee, max(bearable, constants.least_knees * knee) * share))


@subroutine
def assign_drafters(plan: PlanArrays) -> None:
    """Each sequence's drafter, depth and threshold, from its `uses_main`."""
    batch = plan.batch[0]
    for own in plan.sequences:
        own.drafter, own.depth = (MAIN, own.main_depth) if own.uses_main else (LOOKUP, own.lookup_depth)
        threshold = batch.threshold * batch.mean_weight / own.weight * own.threshold_factor
        own.threshold = min(threshold, 1) * own.uses_main


@subroutine
def plan_by_cost(
    seen: ObservationArrays, plan: PlanArrays, constants: Constants, keeps_budget: bool, keeps_rounds: bool
) -> None:
    """Once each sequence has its factors.

    It can keep the budget or the rounds that the plan has, and the rest then follows from them.
    """
    batch, queued = plan.batch[0], 0
    for prompt in seen.waiting:
        queued += prompt.unread * seen.batch[0].has_room
    favour = _favour_longest(seen, plan)
    _weigh_sequences(
        seen, plan, constants, constants.queued_weight if queued and seen.batch[0].has_targets else 1
    )
    batch.mean_weight *= favour
    if not keeps_budget:
        batch.prefill_budget = _budget(seen, plan, constants)
    batch.has_budget, batch.min_confidence = True, 0
    batch.by_deadline, batch.length_penalty = True, constants.length_penalty
    choose_drafts(seen, plan, constants, min(batch.prefill_budget, queued), keeps_rounds)
    assign_drafters(plan)


@subroutine
def _ema_depth(seen: ObservationArrays, setting: Setting) -> int:
    drafter, total = MAIN if seen.costs[DRAFT].exists else LOOKUP, 0.0
    for sequence in seen.sequences:
        total += sequence.history[drafter].mean_accepted
    return min(setting.depth, max(1, round(total / len(seen.sequences)) + setting.ema_lead))


@subroutine
def _plan_fixed(seen: ObservationArrays, plan: PlanArrays, setting: Setting) -> None:
    batch, draft, decoding_tokens = plan.batch[0], seen.costs[DRAFT], len(seen.sequences)
    depth = _ema_depth(seen, setting) if setting.uses_ema else setting.depth
    for index, own in enumerate(plan.sequences):
        sequence, main_depth, lookup_depth = seen.sequences[index], depth, setting.lookup_depth
        uses_lookup = 0 < setting.lookup_from <= sequence.lookup_match
        if setting.catch_up_limit and sequence.draft_lag > LAG_IN_USE:
            uses_lookup |= catch_up_price(draft, seen.batch[0].rate, sequence) > setting.catch_up_limit
        if setting.is_oracle:
            main_depth = min(main_depth, sequence.foreseen[MAIN])
            lookup_depth = min(lookup_depth, sequence.foreseen[LOOKUP])
            uses_lookup = lookup_depth >= main_depth or not draft.exists
        own.drafter, own.depth = (LOOKUP, lookup_depth) if uses_lookup else (MAIN, main_depth)
        own.threshold, own.weight = setting.threshold, 1
        decoding_tokens += own.depth
    batch.trims, batch.min_confidence = setting.trim, setting.min_confidence
    batch.has_rounds = seen.batch[0].engine.traits.drafts_ahead
    batch.max_rounds = max(setting.depth, setting.lookup_depth)
    batch.prefill_budget = max(0, setting.step_tokens - decoding_tokens)


@compiled
def plan_prompts(plan: PlanArrays, settings: Array[Setting]) -> None:
    """The whole plan for a step with nothing to decode."""
    batch, setting = plan.batch[0], settings[0]
    batch.has_budget, batch.prefill_budget = setting.step_tokens > 0, setting.step_tokens
    batch.by_deadline = not setting.step_tokens
    batch.length_penalty = setting.constants.length_penalty * setting.by_cost


@compiled
def make_plan(seen: ObservationArrays, plan: PlanArrays, settings: Array[Setting]) -> None:
    """For at least one sequence, by the first of `settings`."""
    if settings[0].by_cost:
        for own in plan.sequences:
            own.weight_factor = own.threshold_factor = 1
        plan_by_cost(seen, plan, settings[0].constants, False, False)
    else:
        plan_prompts(plan, settings)
        _plan_fixed(seen, plan, settings[0])
