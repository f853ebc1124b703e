"""How `auto` drafts: the rounds, the floor and each sequence's drafter, by expected tokens less priced time.

It weighs a grid of rounds against cutoffs. A cutoff is the least survival that is worth verifying, and stands
for what the trim will do once the drafts are known.
"""

from typing import NamedTuple

import numpy as np

from specrl.engine.core.ngram import match_signals
from specrl.engine.core.observation import Observation
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.model import Bools, Floats, Ints

# At 0 every sequence verifies the main drafter's whole draft, which is the way to avoid a ragged charge.
CUTOFFS = np.array([0, 0.03, 0.1, 0.18, 0.27, 0.37, 0.48, 0.6, 0.72, 0.85])
HIGHEST_FLOOR = 0.9
PAYBACK_TOKENS = 128  # a text may end well before max_tokens, so catching up must pay within this many
LAG_IN_USE = 16  # tokens; a drafter that lags less will soon read whatever it skips
OWN_RATE_TRIALS = 6.0  # the weight of the engine's hit rate in a sequence's own


class Habits(NamedTuple):
    """The constants of drafting."""

    streak: float  # how much of a miss's chance goes once the token before has hit
    floor_scale: float  # on the survival at which one more round breaks even
    catch_up_margin: float  # the step that tempts a catch-up is better than those that must repay it


class Drafts(NamedTuple):
    rounds: int
    floor: float
    uses_main: Bools  # [N]
    main_depths: Ints  # [N], for a sequence that does
    lookup_depths: Ints
    is_uniform: bool


class _Chain(NamedTuple):
    """What the main drafter is expected to give one sequence. Arrays are [rounds from 0, cutoffs]."""

    verified: Floats
    accepted: Floats
    own_seconds: Floats  # of drafting, that the sequence adds
    shared_seconds: Floats  # of drafting, however few take part
    floors: Floats  # [cutoffs]


def catch_up_price(seen: Observation) -> Floats:
    """[N]: the tokens that catching up would cost, for each token that it will serve."""
    seconds = seen.costs.catch_up_seconds(seen.context, seen.draft_lag)
    price: Floats = seen.rate * seconds / np.minimum(seen.tokens_left, PAYBACK_TOKENS)
    return price


def _survival(hit_rate: Floats, streak: float, depth: int) -> Floats:
    """[..., depth], for each hit rate of a first token."""
    survival: Floats = hit_rate[..., None] * (hit_rate + streak * (1 - hit_rate))[..., None] ** np.arange(
        depth
    )
    return survival


def _main_chain(seen: Observation, habits: Habits, price: float) -> _Chain:
    """A drafted token's survival is taken as Beta(shape, 1): its mean is known, and its CDF is a power."""
    size, draft = len(seen), seen.costs.draft
    if draft is None:
        return _Chain._make([*np.zeros((4, 1, len(CUTOFFS))), np.zeros(len(CUTOFFS))])
    hit_rate = seen.averages.hit_rate
    mean = _survival(np.array(hit_rate), habits.streak, seen.max_depth)[:, None]
    reading = draft.per_sequence + draft.per_context * float(seen.context.sum()) / size
    drafted, floors = np.ones((seen.max_depth, len(CUTOFFS))), np.zeros(len(CUTOFFS))
    if seen.traits.sees_logits:
        break_even = CUTOFFS + (not draft.block) * price * (float(draft.curve(size)) / size + reading)
        floors = np.minimum(habits.floor_scale * break_even, HIGHEST_FLOOR) * (CUTOFFS > 0)
        shape = mean / (1 - mean)
        below_cutoff, below_floor = CUTOFFS**shape, floors ** shape[:-1]
        drafted[1:] = 1 - below_floor
        verified, accepted = np.minimum(1 - below_cutoff, drafted), mean * (1 - below_cutoff * CUTOFFS)
        accepted[1:] = np.minimum(accepted[1:], mean[1:] * (1 - below_floor * floors))
    else:
        verified = 1.0 * (mean >= CUTOFFS)
        accepted = mean * verified
    runs = 1 - (1 - drafted) ** size  # the chance that a round runs at all
    shared = runs * draft.seconds[0]
    whole = runs * draft.curve(np.maximum(size * drafted / np.maximum(runs, 1e-12), 1))
    by_rounds = np.zeros((4, seen.max_depth + 1, len(CUTOFFS)))
    own = (whole - shared) / size + drafted * reading
    if seen.traits.drafts_ahead:
        own[0] = shared[0] = 0
    if draft.block:
        own[1:] = shared[1:] = verified[draft.block :] = accepted[draft.block :] = 0
    by_rounds[:, 1:] = np.cumsum([verified, accepted, own, shared], 1)
    return _Chain._make([*by_rounds, floors])


def _lookup_chain(seen: Observation) -> tuple[Floats, Floats]:
    """Tokens verified and accepted, [N, cutoffs]. Lookup's survival is known before it drafts."""
    depth = seen.max_depth
    survival = seen.chances.survival(seen.sequences["band"], LOOKUP, match_signals(seen.lookup_match, depth))
    limits = np.minimum(seen.outlook.room[LOOKUP], seen.tokens_left - 1)
    if seen.costs.draft and not seen.traits.sees_logits:  # such an engine has one drafter
        limits = 0 * limits
    survival = survival * (np.arange(depth) < limits[:, None])
    is_kept = survival[:, :, None] >= np.where(CUTOFFS > 0, CUTOFFS, np.inf)
    return is_kept.sum(1, dtype=float), (survival[:, None] @ is_kept)[:, 0]


def choose_drafts(
    seen: Observation, habits: Habits, worth: float, prompt_tokens: int, rounds: int | None = None
) -> Drafts:
    """`worth` is a token's, on average; `prompt_tokens` will ride in the pass. `rounds` overrules it."""
    size, costs, traits, price = len(seen), seen.costs, seen.traits, seen.rate / worth
    main, (looked_up, lookup_gain) = _main_chain(seen, habits, price), _lookup_chain(seen)
    main_gain, owed = main.accepted - price * main.own_seconds, np.zeros(size)
    if costs.draft:
        is_in_use = seen.draft_lag <= LAG_IN_USE
        share = habits.catch_up_margin * max(2.0, seen.averages.tokens_per_sequence) / worth
        owed = ~is_in_use * share * catch_up_price(seen)
        skipping = is_in_use * (price * costs.draft.per_prefill_token)
        lookup_gain = lookup_gain - skipping[:, None] * (1 + lookup_gain)

    # From here on, [rounds, N, cutoffs] and its sums over N.
    edge = (main_gain - CUTOFFS * main.verified)[:, None] - owed[:, None]
    uses_main = (edge > lookup_gain - CUTOFFS * looked_up) | (CUTOFFS == 0) | (not traits.sees_logits)
    if traits.sees_logits:
        uses_main &= (np.minimum(seen.outlook.room[MAIN], seen.tokens_left - 1) > 0)[:, None]
    uses_main[0] = False
    gain = np.where(uses_main, main_gain[:, None] - owed[:, None], lookup_gain).sum(1)
    tokens = np.where(uses_main, main.verified[:, None], looked_up).sum(1)
    seconds = (
        costs.target.curve(size + prompt_tokens + tokens)
        + tokens * (costs.target.per_pair * float(seen.context.sum()) / size)
        + main.shared_seconds * uses_main.any(1)
    )
    if traits.ragged_charge and size > 1:
        step = seconds + seen.reading_seconds + main.own_seconds * uses_main.sum(1)
        seconds += traits.ragged_charge * step * (CUTOFFS > 0)
    surplus = gain - price * seconds
    if not traits.ragged_charge or size == 1:
        surplus[:, 0] = -np.inf
    if rounds is None or costs.draft is None:
        rounds = _first_best(surplus.max(1))
    column = _first_best(surplus[rounds])

    main_depths, lookup_depths = np.full(size, rounds), looked_up[:, column].astype(np.int64)
    if column and traits.sees_logits:  # the trim will cut them, with more to go on
        lookup_depths = np.full(size, seen.max_depth)
    elif column and rounds:
        hits, trials = seen.acceptance.hits[:, MAIN], seen.acceptance.trials[:, MAIN]
        own = (hits + OWN_RATE_TRIALS * seen.averages.hit_rate) / (trials + OWN_RATE_TRIALS)
        main_depths = (_survival(own, habits.streak, rounds) >= CUTOFFS[column]).sum(1)
    floor = float(main.floors[column])
    return Drafts(rounds, floor, uses_main[rounds, :, column], main_depths, lookup_depths, not column)


def _first_best(surplus: Floats) -> int:
    """Rounding must not settle a tie."""
    return int((surplus >= surplus.max() - 1e-6).argmax())
