"""Gives an idle engine's memory to a trainer, and takes it back."""

import gc
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from specrl.engine.models.runner import Runner, lazy_zeros


def _tensors_in(thing: object, seen: set[int]) -> Iterator[Tensor]:
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, dict | list | tuple):
        for part in thing.values() if isinstance(thing, dict) else thing:
            yield from _tensors_in(part, seen)
    elif isinstance(thing, torch.nn.Module) or type(thing).__module__.startswith("specrl."):
        yield from _tensors_in(getattr(thing, "__dict__", None), seen)


class Sleep:
    """Making one frees the caches and the graphs, and moves a GPU's weights to the host.

    Each tensor stays the same object, since models and drafters share them.
    """

    def __init__(self, runners: Sequence[Runner]) -> None:
        seen: set[int] = set()
        self._caches = [(x, x.shape, r.model.backend) for r in runners for x in _tensors_in(r.cache, seen)]
        models = [runner.model for runner in runners]
        self._weights = [(x, x.device) for x in _tensors_in(models, seen) if x.device.type != "cpu"]
        for runner in runners:
            runner.forget_graphs()
        for tensor, _, _ in self._caches:
            tensor.data = tensor.new_empty(0)
        for tensor, _ in self._weights:
            tensor.data = tensor.to("cpu")
        gc.collect()
        torch.cuda.empty_cache()

    def end(self) -> None:
        """If memory runs out, it can be called again."""
        for tensor, device in self._weights:
            tensor.data = tensor.to(device)
        for tensor, shape, backend in self._caches:
            if tensor.shape != shape:
                tensor.data = lazy_zeros(shape, backend, tensor.dtype)
