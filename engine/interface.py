"""The interface that the built-in engine, the simulator and vLLM implement."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from specrl.engine.core.monitor import Monitor
from specrl.engine.core.observation import EngineTraits, MovingAverages, Observation, Priors
from specrl.engine.core.plan import Controller, Plan, idle_plan
from specrl.engine.core.record import StepRecord
from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.engine.recording.recordings import Recording
from specrl.engine.requests import Request

if TYPE_CHECKING:
    from specrl.engine.models.tokenizer import Tokenizer

Chore = Callable[[], object]
STALE = "A step needs a fresh observation, and a depth for each of its sequences."


class Engine(ABC):
    """Call `observe` and then `step`; or `advance`, which does both. Only methods change an engine."""

    simulated = False

    def __init__(self, priors: Priors, max_batch_size: int, max_depth: int, traits: EngineTraits) -> None:
        self._monitor = Monitor(priors, max_depth, traits)
        self._max_batch_size = max_batch_size
        self._traits = traits

    @property
    def traits(self) -> EngineTraits:
        return self._traits

    @property
    def max_batch_size(self) -> int:
        return self._max_batch_size

    @property
    def max_depth(self) -> int:
        return self._monitor.max_depth

    @property
    def priors(self) -> Priors:
        return self._monitor.priors

    @property
    def costs(self) -> Costs:
        """The priors' costs, fitted to the steps since."""
        return self._monitor.costs

    @property
    def averages(self) -> MovingAverages:
        return self._monitor.arrays.engine[0].averages

    @property
    def num_requests(self) -> int:
        """Waiting and running."""
        return len(self._monitor.table.row_of)

    @abstractmethod
    def submit(self, request: Request) -> int:
        """Queue a request and return its id. Raises InputError for one that can never run."""

    @abstractmethod
    def abort(self, request_id: int) -> None:
        """Drop a request, if it is still here. Not between `observe` and `step`."""

    @abstractmethod
    def reset(self, max_batch_size: int | None = None) -> None:
        """Drop all requests, and forget what steps have measured. A lower limit holds until the next one."""

    @abstractmethod
    def observe(self) -> Observation:
        """Changes nothing."""

    @abstractmethod
    def step(
        self, observation: Observation, plan: Plan, started: float | None = None, meanwhile: Chore = list
    ) -> StepRecord:
        """Schedule, draft, trim, verify and commit. The record's time counts from `started`, or from now.

        `meanwhile` is the caller's work that the step does not need, such as streaming the last one's
        text. It is called once, where it delays the device least, and must not change the engine.
        """

    @abstractmethod
    def fill(self) -> float:
        """Read every waiting prompt that has room, decoding nothing. Returns the seconds that it took."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """At least `engine`, `target`, `draft` and `hardware`."""

    def now(self) -> float:
        return time.perf_counter()

    def wait_until(self, moment: float) -> None:
        time.sleep(max(0.0, moment - self.now()))

    def advance(self, controller: Controller, meanwhile: Chore = list) -> StepRecord:
        """One whole step. The controller is asked only if there is a sequence to decode."""
        started = self.now()
        if (priors := controller.priors) is not None:
            self.adopt(priors)
        observation = self.observe()
        plan = controller.decide(observation) if len(observation) else idle_plan(controller)
        return self.step(observation, plan, started, meanwhile)

    def adopt(self, priors: Priors) -> None:
        """Fit the costs and the acceptance model from these on, unless it already does."""
        self._monitor.adopt(priors)

    def load_for(self, controller: Controller) -> None:  # noqa: B027 (optional)
        """Only this controller will run, so what it never uses need take no memory."""

    def split_for_turns(self, count: int) -> "Sequence[Engine]":
        """Engines on the same models, each with its own requests, for controllers that take turns.

        Empty if there cannot be that many. Each one's clock runs only during its `turn`.
        """
        return ()

    def turn(self) -> AbstractContextManager[None]:
        return nullcontext()

    @property
    def preemptions(self) -> int:
        """So far, where the engine knows."""
        return 0

    def hold_out(self, requests: Sequence[Request]) -> None:  # noqa: B027 (optional)
        """These are about to be measured, so no drafter may know their answers from earlier."""

    def share_prompts(self, share: bool) -> None:  # noqa: B027 (optional)
        """Whether the target may skip the prefill of a prompt that it has seen. On to begin with."""


class LiveEngine(Engine):
    """An engine that runs real models, and can measure what the simulator needs."""

    tokenizer: "Tokenizer"
    max_model_len: int

    @property
    def max_request_tokens(self) -> int:
        """Of prompt and answer: the context, or less where the cache is smaller than that."""
        return self.max_model_len

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raise the InputError that `submit` would."""

    @abstractmethod
    def recover(self) -> list[int]:
        """After a step that raised, wherever it did: drop its requests, and all it may have half written.

        Returns the ids of the requests that are left.
        """

    def self_test(self) -> None:
        """After `recover`: free what memory can be freed, and raise unless the engine can still generate."""
        raise RuntimeError("This engine has no way to show that it is sound after a failed step.")

    def load_weights(self, named_tensors: Iterable[tuple[str, Any]]) -> None:
        """While idle: replace these parameters of the target, and forget cached prefixes."""
        raise InputError("load_weights needs the built-in engine. Leave out `engine`.")

    def sleep(self) -> Callable[[], None]:
        """While idle: free the device's memory. Nothing else may be called before the function returned."""
        raise InputError("sleep needs the built-in engine. Leave out `engine`.")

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
