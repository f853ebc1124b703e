"""What a step is worth, and each sequence's share of the credit.

Every objective becomes two prices: what a token is worth to each sequence, and what a second costs
the batch. They are the slopes of the objective at the present state, so a step's reward already
holds its long-run effect, and the learner needs no long horizon.
"""

from typing import NamedTuple

import numpy as np

from specrl.engine.control.features import PAYBACK_TOKENS, slack
from specrl.engine.control.ledger import MAIN
from specrl.engine.control.observation import Observation
from specrl.engine.control.record import StepRecord
from specrl.engine.costs import Floats, Ints
from specrl.engine.errors import InputError
from specrl.envs.twin import Outcome, TwinObservation

OBJECTIVES = ("throughput", "goodput", "makespan")
_LAG_IN_USE = 16  # tokens
_CATCH_UP_MARGIN = 1.3  # the step that tempts a catch-up is better than the average one that repays it
_DOUBT = 0.35  # how unsure a sequence's future pace is, in log units
_BACKGROUND_WORTH = 0.1  # a request that is safe or lost still frees a slot by finishing


def check_objective(objective: str) -> None:
    if objective not in OBJECTIVES:
        raise InputError(f"--objective must be one of {', '.join(OBJECTIVES)}, not {objective!r}.")


class Prices(NamedTuple):
    worths: Floats  # [N], of a delivered token
    rate: float  # of a second


def prices(observation: Observation, objective: str) -> Prices:
    size, rate = len(observation), observation.rate
    if objective == "goodput":
        # The chance of meeting a target is taken as a logistic curve in the log of the time to spare.
        margin = slack(observation)
        hoped_speedup = observation.pace.speedup * (1 + 0.5 * (margin < 0.5) * (size > 1))
        chance = 1 / (1 + np.exp(-(margin + np.log(hoped_speedup) - 0.2) / _DOUBT))
        at_stake = 4 * chance * (1 - chance) * np.sqrt(32 / np.maximum(observation.tokens_left, 8))
        pace_needed = np.exp(-margin) / observation.plain_seconds  # tokens a second
        worths = at_stake + _BACKGROUND_WORTH
        price = float(at_stake @ pace_needed) + _BACKGROUND_WORTH * rate
        return Prices(worths / worths.mean(), price / float(worths.mean()))  # so that calm steps teach too
    if objective == "makespan" and not observation.queue_length:
        # With nothing queued, the job ends with its longest sequence: the others get a free ride.
        worths = (observation.tokens_left / observation.tokens_left.max()) ** 2 + _BACKGROUND_WORTH
        return Prices(worths / worths.mean(), rate)
    return Prices(np.ones(size), rate)


def credit_prices(observation: Observation, objective: str) -> Prices:
    """`prices`, knowing that a long context is read again in every step that its sequence still needs."""
    at = prices(observation, objective)
    return Prices(observation.relative_cost, at.rate) if objective == "throughput" else at


def step_reward(record: StepRecord, at: Prices) -> float:
    """For throughput, `delivered tokens - rate * step seconds`."""
    return float(at.worths @ record.delivered - at.rate * record.decode_seconds)


def _reading_charge(catch_up_seconds: Floats, undrafted: Ints, observation: Observation) -> Floats:
    """What this step should pay for the draft model's reading of tokens that it did not write.

    A long catch-up serves all the tokens still to come, so a step pays its share. Charged in full,
    resuming the drafter always looks like a loss and a policy stops drafting for good; left out, it
    drafts too readily under load. A drafter that is in use will soon read whatever it is skipping,
    so there the step that creates the lag pays for it.
    """
    horizon = np.minimum(observation.tokens_left, PAYBACK_TOKENS)
    share = np.minimum(1, max(2.0, observation.pace.tokens_per_sequence) / horizon)
    draft = observation.priors.costs.draft
    owed = np.maximum(undrafted, 0) * (
        draft.per_prefill_token * observation.pace.draft_ratio if draft else 0.0
    )
    return np.where(observation.draft_lag <= _LAG_IN_USE, owed, catch_up_seconds * share * _CATCH_UP_MARGIN)


def outcome_values(
    outcome: Outcome, observation: TwinObservation, at: Prices, progress: Floats, *, luck: bool = True
) -> Floats:
    """The reward of each what-if. `progress` [N, max depth + 1] weighs each sequence's next tokens.

    Without `luck`, a model's draft is paid what its calibrated confidences promise, which is far less noisy.
    """
    rows = np.arange(len(observation))
    gained = progress.cumsum(-1)[rows, outcome.delivered - 1]
    if not luck:
        promised = np.hstack([progress[:, :1], observation.survival[:, MAIN] * progress[:, 1:]]).cumsum(-1)
        useful = np.minimum(outcome.used, observation.remaining - 1)
        gained = np.where(outcome.drafters == MAIN, promised[rows, useful], gained)
    undrafted = outcome.delivered - outcome.drafted * (outcome.drafters == MAIN)
    reading = _reading_charge(outcome.catch_up_seconds, undrafted, observation).sum(-1)
    seconds = outcome.drafting_seconds + outcome.pass_seconds + reading
    values: Floats = gained @ at.worths - at.rate * seconds
    return values


def measured_credit(record: StepRecord, at: Prices) -> Floats:
    """For a live step: the tokens that a draft added, less the price of the measured time that it took.

    The profile only apportions that time, by what the step would have saved without each draft.
    """
    observation, costs = record.observation, record.observation.priors.costs
    without = np.vstack([np.ones(len(observation), int), 1 - np.eye(len(observation), dtype=int)])
    verifying = costs.verify_seconds(observation.context, without * record.used)
    drafting = costs.drafting_seconds(observation.context, without * record.main_drafted)
    seconds = (1 - verifying[1:] / verifying[0]) * (record.verify_seconds + record.other_seconds)
    if drafting[0] > 0:
        seconds += (1 - drafting[1:] / drafting[0]) * (record.draft_seconds - record.catch_up_seconds.sum())
    seconds += _reading_charge(record.catch_up_seconds, record.delivered - record.main_drafted, observation)
    credit: Floats = at.worths * (record.delivered - 1) - at.rate * seconds
    return credit
