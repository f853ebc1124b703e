"""What a controller decides, and how every engine applies it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from specrl.engine.control.observation import Observation, Priors
from specrl.engine.costs import Bools, Floats, Ints

DEPTH_LIMIT = 16  # the largest --max-depth


@dataclass(frozen=True)
class Plan:
    """Arrays are [N], one entry for each observed sequence; the twin also stacks what-ifs, [W, N]."""

    depths: Ints
    use_lookup: Bools  # the source: n-gram lookup, or the draft model
    floors: Floats  # stop drafting once the draft so far is less likely than this to survive
    worths: Floats | None = None  # what the trim takes each sequence's token to be worth; None for no trim
    min_confidence: float = 0.0  # stop drafting after a token with less raw confidence

    @classmethod
    def of_depths(cls, depths: Sequence[int] | Ints) -> "Plan":
        return cls(np.asarray(depths, np.int64), np.zeros(len(depths), bool), np.zeros(len(depths)))


class Controller(Protocol):
    @property
    def priors(self) -> Priors | None:
        """The costs and calibration that it was tuned with, for the engine to use; None if it has none."""

    def decide(self, observation: Observation) -> Plan: ...


def feasible(plan: Plan, observation: Observation) -> tuple[Ints, Bools]:
    """The depths and sources that can really be drafted.

    A step always adds one token of the target's, so a sequence with one token left drafts none.
    Without a draft model, every draft comes from lookup.
    """
    use_lookup = plan.use_lookup | (observation.priors.costs.draft is None)
    room = np.where(use_lookup, (observation.lookup_match > 0) * DEPTH_LIMIT, observation.draft_room)
    limit = np.minimum(np.minimum(room, observation.tokens_left - 1), observation.max_depth)
    return np.maximum(np.minimum(plan.depths, limit), 0).astype(np.int64), use_lookup


def trim(survival: Floats, drafted: Ints, worths: Floats, observation: Observation) -> Ints:
    """How many drafted tokens to verify, so as to maximise expected worth less the price of the time.

    `survival` [..., N, K] is the chance that a draft is accepted up to and including each token.
    It never rises along a draft, so the best tokens overall are a prefix of each.
    """
    size, depth = survival.shape[-2:]
    target = observation.priors.costs.target
    price = observation.rate * observation.pace.verify_ratio  # tokens per profiled second
    order = np.arange(size * depth + 1)
    gains = survival * worths[..., None] - (price * target.per_pair) * observation.context[:, None]
    gains -= 1e-9 * order[1:].reshape(size, depth)  # ties would carry the count past a stair's edge
    gains[order[:depth] >= drafted[..., None]] = -1e9
    ranked = np.sort(gains.reshape(*gains.shape[:-2], -1))[..., ::-1]
    seconds = target.curve(size + order)
    surplus = ranked.cumsum(-1) - price * (seconds[1:] - seconds[0])
    count = np.where(surplus.max(-1) > 0, surplus.argmax(-1) + 1, 0)
    cutoff = np.where(order[1:] <= count[..., None], ranked, np.inf).min(-1)
    kept: Ints = (gains >= cutoff[..., None, None]).sum(-1)
    return kept
