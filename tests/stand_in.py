"""A stand-in for a CUDA device, on which the engine's CUDA path runs with the CPU's arithmetic.

A storage is marked as the device's. Mixing the two sides fails, as does a wait inside a capture. A graph is
the list of its operations, so a replay repeats the values that the host had then, on the same addresses.
"""

import time
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from specrl.kernels.reference import Backend

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
WAITING = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "_unique2", "masked_select"}
KERNELS = ("attention", "delta_net", "experts", "keep_likeliest")  # whose references read values on the host


class DeviceError(AssertionError):
    pass


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _marked(tree):
    for tensor in _tensors(tree):
        tensor.untyped_storage().on_device = True
    return tree


@contextmanager
def _unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _tensor_at(storage, dtype, *layout):
    """One from outside a graph, which the graph does not keep alive."""
    if storage() is None:
        raise DeviceError("A graph's input was replaced, so it would read freed memory.")
    return torch.empty(0, dtype=dtype).set_(storage(), *layout)


class Graph:
    def __init__(self, device):
        self._device, self._calls, self._own = device, [], set()

    def add(self, function, arguments, results):
        def held(x):
            if id(storage := x.untyped_storage()) in self._own or not on_device(x):
                return x
            layout = x.storage_offset(), x.shape, x.stride()
            return partial(_tensor_at, weakref.ref(storage), x.dtype, *layout)

        given = {id(x.untyped_storage()) for x in _tensors(arguments)}
        made = [None if id(x.untyped_storage()) in given else x for x in _tensors(results)]
        self._calls.append((function, tree_map_only(Tensor, held, arguments), made))
        self._own |= {id(x.untyped_storage()) for x in made if x is not None}

    def replay(self):
        self._device.launches += 1
        with _unwatched():
            for function, arguments, made in self._calls:
                args, kwargs = tree_map_only(partial, lambda find: find(), arguments)
                for kept, result in zip(made, _tensors(function(*args, **kwargs)), strict=True):
                    if kept is not None:
                        kept.copy_(result)


class _Operations(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name, device = kwargs or {}, operation.overloadpacket.__name__, self._device
        given = _tensors(args, kwargs)
        if not (device.is_making or any(map(on_device, given))):
            return operation(*args, **kwargs)
        if name != "copy_" and any(x.dim() and not on_device(x) for x in given) and not device.is_making:
            raise DeviceError(f"{name} has tensors on both the host and the device.")
        if name in WAITING or (name.startswith("index") and any(x.dtype == torch.bool for x in given[1:])):
            device.wait()
        if name == "copy_" and on_device(args[0]) != on_device(args[1]) and args[1].dim():
            device.transfer(*args[2:3] or [kwargs.get("non_blocking", False)])
            return operation(*args, **kwargs)
        if operation.is_view and name not in ("to", "reshape", "contiguous", "flatten"):
            return _marked(operation(*args, **kwargs))
        return device.launch(operation, *args, **kwargs)


class _Placement(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, device = kwargs or {}, self._device
        if function == Tensor.device.__get__:
            return CUDA if on_device(args[0]) else function(*args)
        if function is Tensor.pin_memory:
            return args[0].clone()
        if function in (Tensor.numpy, Tensor.__array__) and on_device(args[0]):
            raise DeviceError("A tensor on the device has no NumPy array.")
        if function is Tensor.tolist and on_device(args[0]):
            device.wait()
        if function is Tensor.to:
            return self._to(*args, **kwargs)
        if torch.device(kwargs.get("device") or CPU).type != "cuda":
            return function(*args, **kwargs)
        device.is_making = True
        try:
            return _marked(function(*args, **kwargs | {"device": CPU}))
        finally:
            device.is_making = False

    def _to(self, x, *args, copy=False, **kwargs):
        place, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if place is None or (place.type == "cuda") == on_device(x):
            return x.to(dtype or x.dtype, copy=copy)
        self._device.transfer(non_blocking)
        with _unwatched():
            moved = x.to(dtype or x.dtype, copy=True)
        return _marked(moved) if place.type == "cuda" else moved


class _Event:
    """Events are read only after the step's wait, so they add none."""

    def __init__(self, enable_timing):
        self.synchronize = list

    def record(self, stream):
        self._moment = time.perf_counter()

    def elapsed_time(self, later):
        return 1e3 * (later._moment - self._moment)


class StandIn:
    def __init__(self):
        self.launches = self.waits = self.captures = 0
        self.is_making, self._graph = False, None

    def wait(self):
        if self._graph:
            raise DeviceError("The host waits for the device inside a capture.")
        self.waits += 1

    def transfer(self, non_blocking):
        if self._graph:
            raise DeviceError("A capture holds a transfer, whose memory on the host would not last.")
        self.waits += not non_blocking
        self.launches += 1

    def launch(self, function, *args, **kwargs):
        with _unwatched():
            results = _marked(function(*args, **kwargs))
            if self._graph:
                self._graph.add(function, (args, kwargs), results)
        self.launches += not self._graph
        return results

    def backend(self):
        backend, reference = Backend(CUDA, torch.float32), Backend(CPU, torch.float32)
        backend.capturable = backend.skips_padding = True
        for name in KERNELS:
            setattr(backend, name, partial(self.launch, getattr(reference, name)))
        return backend

    @contextmanager
    def _capturing(self, graph, *_, **__):
        self._graph, self.captures = graph, self.captures + 1
        try:
            yield
        finally:
            self._graph = None

    @contextmanager
    def installed(self, monkeypatch):
        stream = SimpleNamespace(synchronize=self.wait, wait_stream=id)
        names = {
            "CUDAGraph": partial(Graph, self),
            "Event": _Event,
            "graph": self._capturing,
            "synchronize": lambda *_: self.wait(),
            "mem_get_info": lambda _: (2**33, 2**33),
            "get_device_name": lambda _: "stand-in",
        }
        names |= dict.fromkeys(("Stream", "current_stream"), lambda *_: stream)
        names |= dict.fromkeys(("device", "stream", "graph_pool_handle"), nullcontext)
        for name, value in names.items():
            monkeypatch.setattr(torch.cuda, name, value)
        with _Placement(self), _Operations(self):
            yield self
