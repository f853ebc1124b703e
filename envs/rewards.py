"""What a step is worth, and each sequence's share of the credit.

Every objective becomes two prices: what a token is worth to each sequence, and what a second costs
the batch. They are the slopes of the objective at the present state, so a step's reward already
holds its long-run effect, and the learner needs no long horizon.
"""

from typing import NamedTuple

import numpy as np

from specrl.engine.control.features import PAYBACK_TOKENS, slack
from specrl.engine.control.monitor import StepRecord
from specrl.engine.control.observation import Observation
from specrl.engine.control.plan import Plan
from specrl.engine.costs import Floats
from specrl.engine.errors import InputError
from specrl.envs.twin import Outcome, Twin

OBJECTIVES = ("throughput", "goodput", "makespan")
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
        return Prices(at_stake + _BACKGROUND_WORTH, float(at_stake @ pace_needed) + _BACKGROUND_WORTH * rate)
    if objective == "makespan" and not observation.queue_length:
        # With nothing queued, the job ends with its longest sequence: the others get a free ride.
        worths = (observation.tokens_left / observation.tokens_left.max()) ** 2 + _BACKGROUND_WORTH
        return Prices(worths / worths.mean(), rate)
    return Prices(np.ones(size), rate)


def step_reward(record: StepRecord, at: Prices) -> float:
    """For throughput, `delivered tokens - rate * step seconds`."""
    return float(at.worths @ record.delivered - at.rate * record.seconds)


def _amortised(catch_up_seconds: Floats, observation: Observation) -> Floats:
    """This step's share of catching up, which serves all the tokens still to come.

    Charged in full, resuming the drafter always looks like a loss and a policy stops drafting for
    good. Left out, it drafts too readily under load.
    """
    horizon = np.minimum(observation.tokens_left, PAYBACK_TOKENS)
    share: Floats = np.minimum(1, max(2.0, observation.pace.tokens_per_sequence) / horizon)
    return catch_up_seconds * share


def outcome_values(outcome: Outcome, observation: Observation, at: Prices) -> Floats:
    """The reward of each what-if."""
    catch_up = _amortised(outcome.catch_up_seconds, observation).sum(-1)
    values: Floats = outcome.delivered @ at.worths - at.rate * (
        outcome.drafting_seconds + outcome.verify_seconds + catch_up
    )
    return values


def step_with_exact_credit(twin: Twin, plans: Plan, at: Prices) -> tuple[StepRecord, Floats]:
    """Run the first of N + 1 stacked plans. Plan i + 1 has a reference choice for sequence i.

    A sequence's credit is what the whole batch gained by its choice over that reference. The same
    hits resolve both, so luck cancels.
    """
    outcomes = twin.what_if(plans)
    values = outcome_values(outcomes, twin.observation, at)
    record = twin.commit(plans.depths[0], Outcome(*(part[0] for part in outcomes)))
    return record, values[0] - values[1:]


def measured_credit(record: StepRecord, at: Prices) -> Floats:
    """For a live step: the tokens that a draft added, less the price of the measured time that it took.

    The profile only apportions that time, by what the step would have saved without each draft.
    """
    observation, costs = record.observation, record.observation.priors.costs
    without = np.vstack([np.ones(len(observation), int), 1 - np.eye(len(observation), dtype=int)])
    verifying = costs.verify_seconds(observation.context, without * record.used)
    drafting = costs.drafting_seconds(observation.context, without * record.model_drafted)
    seconds = (1 - verifying[1:] / verifying[0]) * (record.verify_seconds + record.other_seconds)
    if drafting[0] > 0:
        seconds += (1 - drafting[1:] / drafting[0]) * (record.draft_seconds - record.catch_up_seconds.sum())
    seconds += _amortised(record.catch_up_seconds, observation)
    credit: Floats = at.worths * (record.delivered - 1) - at.rate * seconds
    return credit
