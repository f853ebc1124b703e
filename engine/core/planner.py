"""The rule behind `auto` and `slack`: a prefill budget and worths from slack, and drafts from the cost model.

`auto` is this rule with the constants below. `slack` has them tuned for a load, and a policy changes them
from step to step.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from specrl.engine.core.drafting import Drafts, Habits, choose_drafts
from specrl.engine.core.observation import Observation, Priors
from specrl.engine.core.plan import IDLE, Plan, default_budget
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.costs.model import Bools, Floats

LEAST_KNEE = 8  # tokens; budgets count in knees, and a CPU's is too small a unit
BEST_SPEEDUP = 4.0  # a request that needs more than this over plain decoding is lost


def _tuned(default: float, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Constants:
    """Each with the range in which tuning looks. Leeway is the time allowed over the time needed."""

    token_worth: float = _tuned(0.8, 0.3, 2)  # under 1: an accepted token would have come cheaply anyway
    streak: float = _tuned(0.35, 0.02, 0.6)  # these three are Habits
    floor_scale: float = _tuned(0.8, 0.3, 2)
    catch_up_margin: float = _tuned(1.5, 0.3, 6)
    horizon: float = _tuned(48, 8, 2048)  # tokens that a request is trusted to go on for
    queued_worth: float = _tuned(0.45, 0.1, 1.5)  # a factor while prompts wait, since they want the time too
    pressed_below: float = _tuned(2.0, 0.8, 4)  # leeway
    pressed_worth: float = _tuned(2.5, 1, 10)
    lost_worth: float = _tuned(0.45, 0.1, 1.5)
    shield_from: float = _tuned(0.8, 0.5, 1.6)  # the least leeway for which prompts are held back
    patience: float = _tuned(0.5, 0.05, 1)  # spare time is spread over the steps left, to this power
    spend: float = _tuned(0.4, 0.1, 10)  # of a step's spare time, on prompts
    least_knees: float = _tuned(0.55, 0.05, 3)
    most_knees: float = _tuned(1.5, 0.5, 32)
    hopeless_share: float = _tuned(0.8, 0.03, 1)  # of the budget, when only hopeless prompts wait
    queue_stretch: float = _tuned(0.9, 0.5, 4)  # how much longer than its arithmetic the queue will take
    rush_steps: float = _tuned(1.0, 0.2, 40)  # a first token that is this close to late gets the most budget
    rush_knees: float = _tuned(4.0, 1, 256)  # unless its prompt is longer than this
    length_penalty: float = _tuned(5.0, 0.1, 100)  # see Plan

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in vars(self).values()) or not (
            min(self.token_worth, self.queued_worth, self.pressed_worth, self.lost_worth, self.horizon) > 0
            and self.streak < 1
        ):
            raise ValueError("a constant of its rule is out of range")

    @property
    def habits(self) -> Habits:
        return Habits(self.streak, self.floor_scale, self.catch_up_margin)


class Pressure(NamedTuple):
    """[N]: how each running request stands with its target, over the horizon."""

    leeway: Floats  # infinite without a target
    needed: Floats  # seconds, at the present pace and with no prompts in the way
    is_lost: Bools


class Advice(NamedTuple):
    """All that the rule decides."""

    pressure: Pressure
    budget: int
    worths: Floats
    drafts: Drafts
    length_penalty: float

    def plan(self, seen: Observation, uses_main: Bools | None = None) -> Plan:
        drafts, traits = self.drafts, seen.traits
        uses_main = drafts.uses_main if uses_main is None else uses_main
        floors = np.minimum(drafts.floor * self.worths.mean() / self.worths, 1) * uses_main
        return Plan(
            np.where(uses_main, drafts.main_depths, drafts.lookup_depths),
            np.where(uses_main, MAIN, LOOKUP),
            floors,
            self.worths if traits.sees_logits and not drafts.is_uniform else None,
            prefill_budget=self.budget,
            max_rounds=drafts.rounds if seen.costs.draft else None,
            length_penalty=self.length_penalty,
        )


def knee_of(seen: Observation) -> int:
    return max(seen.costs.target.knee_tokens, LEAST_KNEE)


def is_lost(seen: Observation) -> Bools:
    """[N]: whether a running request can no longer meet its targets."""
    allowed = seen.sequences["deadline"] - seen.now
    lost: Bools = allowed * BEST_SPEEDUP < seen.tokens_left * seen.plain_seconds
    return lost


def pressure_on(seen: Observation, horizon: float) -> Pressure:
    states, tokens = seen.sequences, np.minimum(seen.tokens_left, horizon)
    spent = seen.now - np.minimum(states["first_token_at"], seen.now)
    allowed = states["slo_tpot"] * np.maximum(states["generated"] + tokens - 1, 1) - spent
    needed = tokens * (len(seen) / seen.rate)
    return Pressure(allowed / needed, needed, is_lost(seen))


def _is_rushed(seen: Observation, constants: Constants) -> bool:
    waiting = seen.waiting
    counts = (
        waiting.has_target & ~waiting.is_hopeless & (waiting.unread <= constants.rush_knees * knee_of(seen))
    )
    order = waiting.due[counts].argsort(kind="stable")
    reading = waiting.unread[counts][order].cumsum() * seen.costs.target.per_prompt_token
    margins = waiting.due[counts][order] - seen.now - constants.queue_stretch * reading
    return bool(margins.min(initial=np.inf) < constants.rush_steps * seen.plain_seconds)


def _budget(seen: Observation, constants: Constants, pressure: Pressure) -> int:
    """As much as the tightest request with a chance will bear, or more if a first token is at stake."""
    if not (len(seen.waiting.unread) and seen.has_targets):
        return default_budget(seen)
    knee, (leeway, needed, lost) = knee_of(seen), pressure
    most = constants.most_knees * knee
    if _is_rushed(seen, constants):
        return int(most)
    spare = (leeway - 1) * needed / np.maximum(needed / seen.plain_seconds, 1) ** constants.patience
    tightest = spare.min(initial=np.inf, where=~lost & (leeway > constants.shield_from))
    bearable = max(
        constants.spend * tightest / seen.costs.target.per_prompt_token, constants.least_knees * knee
    )
    return int(min(most, bearable * (constants.hopeless_share if seen.waiting.is_hopeless.all() else 1)))


def advise(
    seen: Observation, constants: Constants, budget: int | None = None, rounds: int | None = None
) -> Advice:
    """A `budget` or `rounds` overrules the rule's, and the rest follows from it."""
    pressure = pressure_on(seen, constants.horizon)
    budget = _budget(seen, constants, pressure) if budget is None else budget
    unless_lost = np.where(pressure.leeway < constants.pressed_below, constants.pressed_worth, 1)
    worths = constants.token_worth * np.where(pressure.is_lost, constants.lost_worth, unless_lost)
    queued = int(seen.waiting.unread.sum()) if seen.has_room else 0
    if queued and seen.has_targets:
        worths = worths * constants.queued_worth
    drafts = choose_drafts(seen, constants.habits, float(worths.mean()), min(budget, queued), rounds)
    return Advice(pressure, budget, worths, drafts, constants.length_penalty)


@dataclass(frozen=True)
class SlackRule:
    constants: Constants = Constants()
    priors: Priors | None = None

    def decide(self, observation: Observation) -> Plan:
        return advise(observation, self.constants).plan(observation)

    @property
    def idle_plan(self) -> Plan:
        return replace(IDLE, length_penalty=self.constants.length_penalty)

    def __str__(self) -> str:
        return " ".join(f"{name}={value:.3g}" for name, value in asdict(self.constants).items())


AUTO = SlackRule()
