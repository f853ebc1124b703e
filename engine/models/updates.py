"""Writes new weights, under transformers' names, into a model that is already packed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specrl.engine.errors import InputError
from specrl.kernels.layout import Linear
from specrl.kernels.reference import Backend

Tensors = Mapping[str, Tensor]


class _Holder(NamedTuple):
    names: list[str]  # of the parameters that it is made of
    write: Callable[[Tensors], None]  # gets at least one of them


class Updater:
    """Make it while `source` still has its parameters, and tell it where each one goes."""

    def __init__(self, source: Any, backend: Backend) -> None:
        self._backend, self._holders = backend, list[_Holder]()
        self._name_of = {id(parameter): name for name, parameter in source.named_parameters()}
        # A tied parameter has several names. The first stands for all.
        self._known: dict[str, tuple[str, torch.Size]] = {
            name: (self._name_of[id(parameter)], parameter.shape)
            for name, parameter in source.named_parameters(remove_duplicate=False)
        }

    def hold(self, parameter: Tensor, write: Callable[[Tensor], object]) -> None:
        name = self._name_of[id(parameter)]

        def write_own(given: Tensors) -> None:
            write(given[name])

        self._holders.append(_Holder([name], write_own))

    def hold_matrix(
        self,
        linear: Linear,
        modules: Sequence[Any],
        pack: Callable[[Tensor, Tensor | None], Linear],
        order: Tensor | None = None,
        *,
        is_transposed: bool = False,
    ) -> None:
        """`linear` is what `pack` made of the modules' outputs, joined and then put in that `order`."""
        weights = [self._name_of[id(module.weight)] for module in modules]
        biases = {
            self._name_of[id(module.bias)]: module.bias.detach().clone()
            for module in modules
            if getattr(module, "bias", None) is not None
        }
        sizes, backend = [module.weight.shape[is_transposed] for module in modules], self._backend
        inputs, order = modules[0].weight.shape[not is_transposed], None if order is None else order.cpu()

        def in_order(parts: Iterable[Tensor]) -> Tensor:
            joined = torch.cat([part.to(backend.device) for part in parts])
            return joined if order is None else joined[order]

        def write(given: Tensors) -> None:
            parts = {
                name: given[name].T if is_transposed else given[name] for name in weights if name in given
            }
            if len(parts) < len(weights):  # any packed form gives its weights back for unit inputs
                held = linear(backend.place(torch.eye(inputs))).T
                held = held - in_order(biases.values())[:, None].to(held.dtype) if biases else held
                held = held if order is None else held[order.argsort()]
                parts = dict(zip(weights, held.split(sizes), strict=True)) | parts
            biases.update({name: given[name].clone() for name in biases if name in given})
            bias = in_order(biases.values()) if biases else None
            backend.overwrite(linear, pack(in_order(parts[name] for name in weights), bias))

        self._holders.append(_Holder([*weights, *biases], write))

    @torch.no_grad()
    def load(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """All are checked before any is written."""
        given: dict[str, Tensor] = {}
        for pair in named_tensors if isinstance(named_tensors, Iterable) else [named_tensors]:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Tensor)):
                raise InputError("Give pairs of a name and a tensor, as `model.named_parameters()` does.")
            first, tensor = self._checked(*pair), pair[1].detach()
            if first in given and not torch.equal(given[first], tensor):
                raise InputError(f"{pair[0]} and {first} are one parameter here, and they differ. Give one.")
            given[first] = tensor
        for holder in self._holders:
            if not given.keys().isdisjoint(holder.names):
                holder.write(given)

    def _checked(self, name: str, tensor: Tensor) -> str:
        known = self._known.get(name) or self._known.get(str(name).replace(".language_model.", "."))
        if known is None:
            raise InputError(
                f"The target has no parameter {name!r}. Use the names of its transformers model."
            )
        if tensor.shape != known[1]:
            raise InputError(
                f"{name} has the shape {list(tensor.shape)}. Give it whole, as {list(known[1])}."
            )
        if tensor.is_meta or not (tensor.is_floating_point() and tensor.isfinite().all()):
            raise InputError(f"{name} is not all finite floats. Check the trainer's weights.")
        return known[0]
