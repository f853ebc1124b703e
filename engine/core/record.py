"""What happened in one step. The env, metrics and reports all read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from specrl.engine.core.observation import Observation
from specrl.engine.core.sequences import MAIN
from specrl.engine.costs.model import NO_PREFILL, Floats, Ints, Prefill
from specrl.engine.requests import Output


@dataclass(frozen=True)
class Finished:
    """A request that has ended. Latencies are in seconds."""

    id: int
    generated: int
    arrival: float
    temperature: float
    ttft: float
    tpot: float
    slo_ttft: float
    slo_tpot: float
    token_ids: Sequence[int] = ()  # prompt and output; none in the twin
    max_tokens: int = 0  # its cap

    @property
    def met_targets(self) -> bool:
        return self.ttft <= self.slo_ttft and self.tpot <= self.slo_tpot


@dataclass(eq=False)
class StepRecord:
    """Arrays follow `observation.sequences`: asked >= drafted >= used >= accepted, unless it `drafts_ahead`.

    In a step that only reads prompts they are empty.
    """

    observation: Observation
    asked: Ints
    drafters: Ints
    drafted: Ints
    used: Ints  # sent to the target
    accepted: Ints  # never counts tokens dropped after the end of a text
    delivered: Ints
    draft_seconds: float  # catching up included
    pass_seconds: float  # the target's, for drafts and prompts together
    other_seconds: float = 0.0  # the rest of the step's wall time
    prefill: Prefill = NO_PREFILL
    signals: Floats | None = None  # [N, max depth], of the drafted tokens; None where the engine has none
    target_confidence: Floats | None = None  # in each sequence's last token
    first_positions: Ints = field(init=False)  # of the delivered tokens, in each output; set by the monitor
    finished: list[Finished] = field(default_factory=list)
    make_outputs: Callable[[], list[Output]] = list

    @cached_property
    def outputs(self) -> list[Output]:
        """Detokenised on first use. Left alone, that happens while the next pass runs."""
        return self.make_outputs()

    @property
    def seconds(self) -> float:
        """All of the step's wall time."""
        return self.draft_seconds + self.pass_seconds + self.other_seconds

    @cached_property
    def verify_seconds(self) -> float:
        """What the pass would have taken without its prompts, by the cost model."""
        if not self.prefill.tokens:
            return self.pass_seconds
        costs, context = self.observation.costs, self.observation.context
        mixed = costs.verify_seconds(context, self.used, self.prefill)
        return self.pass_seconds * float(costs.verify_seconds(context, self.used) / mixed)

    @property
    def decode_seconds(self) -> float:
        """All but the target's prefill."""
        return self.draft_seconds + self.verify_seconds + self.other_seconds if len(self.used) else 0.0

    @cached_property
    def main_drafted(self) -> Ints:
        drafted: Ints = self.drafted * (self.drafters == MAIN)
        return drafted

    @property
    def tried(self) -> Ints:
        """Draft tokens that the target judged: up to the first miss, within the text."""
        return np.minimum(self.used, self.delivered)

    @property
    def luck(self) -> Floats:
        """Tokens accepted beyond what the calibrated signals promised. Its mean is 0, whatever the plan."""
        if self.signals is None:
            return np.zeros(len(self.used))
        seen = self.observation
        survival = seen.chances.survival(seen.sequences["band"], self.drafters, self.signals)
        is_verified = np.arange(survival.shape[1]) < self.used[:, None]
        luck: Floats = self.accepted - survival.sum(1, where=is_verified)
        return luck

    @cached_property
    def catch_up_seconds(self) -> Floats:
        """Each sequence's part of `draft_seconds`, shared out as the profile would."""
        seen, drafted = self.observation, self.main_drafted
        if not (self.draft_seconds and drafted.any()):
            return np.zeros(len(drafted))
        costs = seen.priors.costs
        catch_up: Floats = costs.catch_up_seconds(seen.context, seen.draft_lag) * (drafted > 0)
        whole = float(costs.drafting_seconds(seen.context, drafted) + catch_up.sum())
        return catch_up * (self.draft_seconds / whole)

    @property
    def flops(self) -> float:
        """Matmul work of decoding, in both models."""
        costs, drafted = self.observation.costs, self.main_drafted
        draft_tokens = costs.draft_passes(drafted).sum() + self.observation.draft_lag @ (drafted > 0)
        draft_flops = costs.draft.flops_per_token * draft_tokens if costs.draft else 0
        return float(costs.target.flops_per_token * (len(self.used) + self.used.sum()) + draft_flops)

    @property
    def wasted_flops(self) -> float:
        """The work beyond what plain decoding needs for the same tokens."""
        return self.flops - self.observation.costs.target.flops_per_token * float(self.delivered.sum())
