"""How a simulated machine really runs, against the profile that its controller is given."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from specrl.engine.costs.model import Costs, PassCost

SPELL_TOKENS, STALE_TOKENS = 8, 48  # a drafter that sits out more than the first is stale for the second
CLIFF = 0.4  # what a pass with no graph takes more, in one-token passes
EXPERT_TOKENS = 12  # in a pass that reaches most of the experts that the profile left asleep


@dataclass(frozen=True)
class Drift:
    """Controllers see only the effects. The last five are hidden costs, which docs/training.md describes."""

    target: float = 1.0
    draft: float = 1.0
    jitter: float = 0.0  # standard deviation of a step's log time
    ragged: float = 0.0  # the share by which a step is slower when its depths differ
    late: float = 0.0  # the share of drafting time that shows in the next step's pass
    graph_tokens: int = 0  # a pass is padded to a power of two up to this one; 0 for no padding
    experts: float = 0.0  # what a large pass takes more than profiled, in one-token passes
    stale: float = 0.0  # the share of a stale drafter's drafts that miss at once

    def true_costs(self, profile: Costs) -> Costs:
        """With the hidden costs that depend only on the size of a pass."""
        is_changed = self.graph_tokens or self.experts
        return _changed(profile, self.graph_tokens, self.experts) if is_changed else profile


@lru_cache(8)  # one draw is played many times
def _changed(profile: Costs, graph_tokens: int, experts: float) -> Costs:
    target: PassCost = profile.target
    graphs = 2 ** np.arange(graph_tokens.bit_length())
    sizes = np.unique([*target.tokens, *graphs, *(graphs + 1), 4 * graph_tokens or 1]).astype(int)
    padded = np.where(sizes <= graph_tokens, 2 ** np.ceil(np.log2(sizes)), sizes)
    extra = experts * (1 - np.exp((1 - sizes) / EXPERT_TOKENS)) + CLIFF * (sizes > (graph_tokens or np.inf))
    seconds = target.curve(padded) + extra * target.seconds[0]
    return Costs(
        replace(target, tokens=tuple(sizes.tolist()), seconds=tuple(seconds.tolist())), profile.draft
    )
