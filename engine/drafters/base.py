"""What the engine needs from a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from specrl.engine.builtin.sampling import Sampler
from specrl.engine.config import EngineConfig
from specrl.engine.core.acceptance import AcceptanceModel, survival
from specrl.engine.core.arrays import Array, Floats, Ints
from specrl.engine.core.observation import Observation
from specrl.engine.costs.model import PassCost
from specrl.engine.costs.profiling import PassTimer
from specrl.engine.models.checkpoints import Checkpoint
from specrl.engine.models.runner import Runner
from specrl.engine.recording.recordings import Recording
from specrl.engine.requests import Request
from specrl.kernels.reference import Backend


class Order(NamedTuple):
    """The drafts that a step wants of one drafter. Arrays are [N]."""

    slots: Ints
    depths: Ints  # at least 1, and within the drafter's room
    thresholds: Floats  # stop once a draft is less likely than this to be accepted
    bands: Ints  # of each sequence's temperature
    min_confidence: float
    acceptance: Array[AcceptanceModel]
    stays_on_device: bool = False  # a drafter that runs there must then not wait for it

    @property
    def may_stop(self) -> bool:
        return bool(self.min_confidence or self.thresholds.any())

    def survival(self, drafter: int, signals: Floats) -> Floats:
        """For `signals` [N, depth]: the probability that a draft is accepted as far as each token."""
        return survival(self.acceptance, self.bands, drafter, signals)


class DeviceDrafts(NamedTuple):
    drafted: Tensor  # [N], int32
    survival: Tensor  # [N, deepest]


class Proposal(NamedTuple):
    drafted: Ints  # [N]; with `on_device`, the most that each can be
    # [N, deepest], for the acceptance model. Calling it may wait for the device.
    signals: Callable[[], Floats]
    on_device: DeviceDrafts | None = None


class Drafter(ABC):
    """It writes its guesses into `Texts`, after each text's end. State is indexed by slot."""

    def admit(self, slot: int, request: Request) -> None:  # noqa: B027 (optional)
        """The slot has a new text, which may gain only from texts with the same salt."""

    def clear(self) -> None:  # noqa: B027 (optional)
        """A step has failed: every slot is empty, and no cached state can be trusted."""

    def release(self, slot: int) -> None:  # noqa: B027 (optional)
        """The slot's text has ended, or must wait."""

    def prepare_to_serve(self) -> None:  # noqa: B027 (optional)
        """Turn on savings that would distort a measurement."""

    def warm_up(self) -> None:  # noqa: B027 (optional)
        """Compile and capture, so that no timed step pays for it."""

    @abstractmethod
    def estimate(self, slots: Ints, observation: Observation) -> None:
        """Write its part of the draft estimate into the observation, where it is zeros so far."""

    @abstractmethod
    def propose(self, order: Order) -> Proposal:
        """Catch up, then draft."""

    def learn_depths(self, slots: Ints, drafted: Ints) -> None:  # noqa: B027 (optional)
        """Once the host knows where the device stopped the drafts of the last proposal."""

    @abstractmethod
    def keep(self, slots: Ints) -> None:
        """After each commit, for the whole batch: the texts have grown, and drafts beyond them are stale."""


class MainDrafter(Drafter):
    """One that --draft names. Its signal is a confidence from 0 to 1.

    It comes up in three stages, so that nothing is read before all that can be refused has been, and the
    cache is sized by the memory that the weights leave.
    """

    method = ""  # vLLM's name for its kind
    can_trace = False  # otherwise it is recorded by drafting at every position while the text is generated
    weight_bytes = 0  # that `load` will take
    page_bytes = 0  # that it needs beside each page of the target's cache; known after `load`
    state_bytes = 0  # and for each sequence

    @staticmethod
    @abstractmethod
    def claims(name: str) -> bool:
        """Whether this value of --draft is its own."""

    def __init__(self, config: EngineConfig, target: Checkpoint, backend: Backend) -> None:
        """Raises InputError if it cannot draft for this target."""

    def load(self, max_length: int) -> None:
        """Read the weights."""

    @abstractmethod
    def attach(self, target: Runner, sampler: Sampler) -> None:
        """Take what it needs of the target: its texts, its sampling and the size of its cache."""

    @abstractmethod
    def guess_cost(self) -> PassCost:
        """Of a round, by the sequences in it. The engine fits it to measured steps."""

    def timer(self, max_batch_size: int) -> PassTimer | None:
        """For the profile, which otherwise takes the guess."""
        return None

    def describe(self, cost: PassCost) -> PassCost:
        """Adds to a pass's cost what timing cannot show."""
        return cost

    def trace(self, slot: int, recording: Recording) -> None:
        """Fill in its hits and confidences along the slot's whole text, which is not being generated.

        Only for one whose guess at a position is the same wherever its draft began.
        """

    def remember(self, text: Ints, prompt_length: int, slot: int | None) -> None:
        """An answer has ended in this slot; or, with None, has been recorded."""

    def hold_out(self, prompts: Collection[Sequence[int]]) -> None:
        """Until the next call, draft as if the answers to these had never been remembered."""
