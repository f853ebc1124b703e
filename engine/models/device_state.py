"""Transfers between the host and the device. Only `Download.wait` synchronises."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from specrl.kernels.reference import Backend


class DeviceState:
    """The device and its transfers. A CPU shares the host's memory, unless its back end emulates a GPU's."""

    def __init__(self, backend: Backend) -> None:
        self.device = backend.device
        self.is_shared = backend.device.type == "cpu" and not backend.capturable
        self.is_cuda = backend.device.type == "cuda"  # torch takes microseconds to say
        self.read_backs = 0  # times that the host has waited

    def staged(self, array: NDArray[Any]) -> Tensor:
        """A copy in pinned memory, for an asynchronous upload.

        The host may be several passes ahead, so each upload has its own block. torch caches pinned blocks,
        and hands one out again only once the copy that reads it has run.
        """
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.is_cuda else tensor.clone()

    def upload(self, array: NDArray[Any]) -> Tensor:
        if self.is_shared:
            return torch.from_numpy(array)
        return self.staged(array).to(self.device, non_blocking=True)

    def wait(self) -> None:
        self.read_backs += 1
        if self.is_cuda:
            torch.cuda.current_stream(self.device).synchronize()


class Download:
    """An asynchronous copy to the host. Waiting for one also completes all earlier ones."""

    def __init__(self, device_state: DeviceState, tensor: Tensor) -> None:
        self._device_state, self._begun_after = device_state, device_state.read_backs
        self._tensor = tensor if device_state.is_shared else tensor.to("cpu", non_blocking=True, copy=True)

    def wait(self) -> NDArray[Any]:
        if self._device_state.read_backs == self._begun_after:
            self._device_state.wait()
        array: NDArray[Any] = self._tensor.numpy()
        return array


class Mirror:
    """A device array with a copy on the host. Only changed entries are uploaded."""

    def __init__(self, device_state: DeviceState, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._device_state = device_state
        self.host: NDArray[Any] = np.zeros(shape, dtype)  # which takes no memory until it is written
        self.device = torch.from_numpy(self.host)
        if not device_state.is_shared:
            self.device = torch.zeros_like(self.device, device=device_state.device)

    def put(self, index: Any, values: Any) -> None:
        """`index` is an integer, a slice or an array of integers, or a tuple of those."""
        self.host[index] = values
        self.send(index)

    def send(self, index: Any) -> None:
        """After `host` has changed there."""
        if self._device_state.is_shared:
            return
        upload, parts = self._device_state.upload, index if isinstance(index, tuple) else (index,)
        where = tuple(upload(part.copy()) if isinstance(part, np.ndarray) else part for part in parts)
        self.device[where] = upload(np.array(self.host[index]))
