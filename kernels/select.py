"""Picks the back end for a device."""

import importlib.util
import os

import torch

from specrl.kernels.reference import Backend

BACKENDS = {"cpu": ("cpu", "reference", "triton"), "cuda": ("triton", "reference")}  # by kind of device


class UnknownBackendError(ValueError):
    """SPECRL_BACKEND names none that runs on the device."""


def select_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """The fastest back end here, or the one that SPECRL_BACKEND names."""
    name = os.environ.get("SPECRL_BACKEND")
    if name and name not in (known := BACKENDS[device.type]):
        raise UnknownBackendError(
            f"On {device}, SPECRL_BACKEND must be one of {', '.join(known)}, not {name!r}. Or unset it."
        )
    if not name and device.type == "cuda" and importlib.util.find_spec("triton"):
        name = "triton" if torch.cuda.get_device_capability(device) >= (8, 0) else "reference"
    if not name and device.type == "cpu":
        name = "cpu"
    if name == "triton":
        from specrl.kernels.gpu.backend import TritonBackend

        return TritonBackend(device, dtype)
    if name == "cpu":
        from specrl.kernels.cpu.backend import CpuBackend

        return CpuBackend(device, dtype)
    return Backend(device, dtype)
