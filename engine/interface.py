"""The interface behind which the built-in engine, the twin and vLLM stand."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from specrl.engine.control.monitor import StepRecord
from specrl.engine.control.observation import Observation, Pace, Priors
from specrl.engine.control.plan import Controller, Plan
from specrl.engine.costs import Costs
from specrl.engine.recordings import Recording
from specrl.engine.requests import Request

if TYPE_CHECKING:
    from specrl.engine.tokenizer import Tokenizer

PREFILL_CHUNK = 256  # tokens read between two steps


@dataclass(frozen=True)
class Traits:
    """How an engine differs from the built-in one, so that the twin can play it."""

    sees_logits: bool = True  # without them there is no floor, no trim and no choice of source
    drafts_ahead: bool = False  # the drafter has already run, to the depth of a table, when depths are picked
    feedback_delay: int = 0  # steps, beyond the next, before a step's outcome is seen


class Engine(ABC):
    """Call `observe`, and if it shows any sequences, `step`; or `advance`, which does both."""

    simulated = False
    traits = Traits()

    def __init__(self, priors: Priors, max_batch_size: int, max_depth: int) -> None:
        self.priors = priors
        self.max_batch_size = max_batch_size
        self.max_depth = max_depth
        self.pace = Pace()
        # Where `traits.drafts_ahead`: how deep the drafter runs, from each batch size up. None for max_depth.
        self.draft_table: dict[int, int] | None = None
        self.prefill_seconds = 0.0  # the target's, in total

    @abstractmethod
    def submit(self, request: Request) -> int:
        """Queue a request and return its id. Raises InputError for one that can never run."""

    @abstractmethod
    def abort(self, request_id: int) -> None:
        """Drop a request, if it is still here. Not between `observe` and `step`."""

    @abstractmethod
    def reset(self) -> None:
        """Drop all requests and forget the measured pace."""

    @property
    @abstractmethod
    def num_requests(self) -> int:
        """Waiting and running."""

    @abstractmethod
    def observe(self, *, fill: bool = False) -> Observation:
        """Admit requests and read one chunk of their prompts, or with `fill` all of them."""

    @abstractmethod
    def step(self, plan: Plan, decide_seconds: float = 0.0) -> StepRecord:
        """Draft, trim, verify and commit, for the sequences last observed."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """At least `engine`, `target`, `draft` and `hardware`."""

    def now(self) -> float:
        return time.perf_counter()

    def wait_until(self, moment: float) -> None:
        time.sleep(max(0.0, moment - self.now()))

    def advance(self, controller: Controller, *, fill: bool = False) -> StepRecord | None:
        """One step; None if no sequence was ready for one."""
        if (priors := controller.priors) is not None:
            self.adopt(priors)
        observation = self.observe(fill=fill)
        if not observation:
            return None
        started = self.now()
        plan = controller.decide(observation)
        return self.step(plan, self.now() - started)

    def depth_drafted_ahead(self, batch_size: int) -> int:
        """What `draft_table` says for this batch size."""
        table = self.draft_table or {1: self.max_depth}
        return table[max((size for size in table if size <= batch_size), default=min(table))]

    def share_prompts(self, share: bool) -> None:  # noqa: B027 (optional)
        """Whether the target may skip the prefill of a prompt that it has seen. On to begin with."""

    def adopt(self, priors: Priors) -> None:
        """Use a controller's priors, keeping our own word on whether there is a draft model."""
        if priors is self.priors:
            return
        if (priors.costs.draft is None) == (self.priors.costs.draft is None):
            self.priors = priors
        else:
            self.priors = Priors(Costs(priors.costs.target, self.priors.costs.draft), priors.calibration)


class LiveEngine(Engine):
    """An engine that runs real models, and can measure what the twin needs."""

    tokenizer: "Tokenizer"
    max_model_len: int

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raise the InputError that `submit` would."""

    def prepare_to_serve(self) -> None:
        """Turn on savings that would distort a measurement."""

    @abstractmethod
    def profile(self, seconds: float) -> Costs:
        """Measure costs for about this long, while idle."""

    @abstractmethod
    def record(
        self,
        requests: Sequence[Request],
        seconds: float = math.inf,
        on_progress: Callable[[dict[int, Recording]], None] = lambda _: None,
    ) -> dict[int, Recording]:
        """Generate, while idle, from as many requests as fit the time (at least one); keyed by index.

        `on_progress` gets the recordings so far, whenever there are more.
        """
