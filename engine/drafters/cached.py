"""A drafter that runs a model with a paged cache of its own."""

import numpy as np
from torch import Tensor

from specrl.engine.builtin.sampling import Sampler
from specrl.engine.config import EngineConfig
from specrl.engine.core.arrays import Ints
from specrl.engine.costs.model import PassCost
from specrl.engine.costs.profiling import guess_pass
from specrl.engine.drafters.base import MainDrafter
from specrl.engine.errors import InputError
from specrl.engine.models.base import PagedModel, Rows
from specrl.engine.models.graphs import runner_for
from specrl.engine.models.runner import Runner, Segments
from specrl.engine.requests import Request
from specrl.kernels.reference import Backend

QUANTIZE_FROM = 20_000_000  # parameters; a smaller drafter is read from the CPU's cache anyway
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 256, 4096  # in catching up; they bound the activations' memory


def wants_quantizing(config: EngineConfig, backend: Backend, num_parameters: int) -> bool:
    if config.quantize_draft and not backend.can_quantize:
        raise InputError(
            f"--quantize-draft needs the compiled CPU kernels, and the back end here is {backend.name}. "
            "Leave it out."
        )
    if config.quantize_draft is not None:
        return config.quantize_draft
    return backend.can_quantize and config.draft != config.target and num_parameters >= QUANTIZE_FROM


def _read_only(rows: Rows) -> tuple[Tensor, ...]:
    return ()


class CachedDrafter(MainDrafter):
    _model: PagedModel
    _max_depth: int

    def attach(self, target: Runner, sampler: Sampler) -> None:
        room = target.state_room._replace(rereads_last=True)
        self.runner = runner_for(self._model, target.texts, target.pages.pool.num_pages, 1, room)
        self._texts, self._device_state, self._pages = target.texts, target.device_state, self.runner.pages
        self._sampler = sampler

    def guess_cost(self) -> PassCost:
        return self.describe(guess_pass(self._model))

    def admit(self, slot: int, request: Request) -> None:
        salt = request.cache_salt
        self._pages.start(slot, self._pages.find_prefix(self._texts.of(slot), salt), salt)

    def clear(self) -> None:
        self._pages.clear()

    def release(self, slot: int) -> None:
        self._pages.release(slot)

    def _catch_up(self, slots: Ints, ends: Ints) -> Ints:
        """Read towards `ends`, packed together, until the rest can ride in the next pass; returns its counts.

        The lag that one step leaves always can.
        """
        counts: Ints = ends - self._pages.cached.host[slots]
        limit = max(
            GPU_PASS_TOKENS if self._device_state.is_cuda else CPU_PASS_TOKENS,
            len(slots) * (self._max_depth + 2),
        )
        while sum(counts.tolist()) > limit:
            read = np.diff(np.minimum(np.maximum(counts - 1, 0).cumsum(), limit), prepend=0)
            reading = read.nonzero()[0]
            self.runner.run(Segments(slots[reading], read[reading], 0 * reading), _read_only)
            counts = counts - read
        return counts
