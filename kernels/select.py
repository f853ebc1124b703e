"""Picks the back end for a device."""

import importlib.util
import os

import torch

from specrl.kernels.reference import Backend

BACKENDS = {"cpu": ("cpu", "reference", "triton"), "cuda": ("triton", "reference")}  # by kind of device


class UnknownBackendError(ValueError):
    """SPECRL_BACKEND names none that runs on the device."""


def select_backend(device: torch.device, dtype: torch.dtype, *, may_widen: bool = False) -> Backend:
    """The fastest back end here, or the one that SPECRL_BACKEND names.

    With `may_widen`, a CPU takes float32 but for the compiled kernels, which alone are faster in 16 bits.
    """
    name = os.environ.get("SPECRL_BACKEND")
    if name and name not in (known := BACKENDS[device.type]):
        raise UnknownBackendError(
            f"On {device}, SPECRL_BACKEND must be one of {', '.join(known)}, not {name!r}. Or unset it."
        )
    if not name and device.type == "cuda" and importlib.util.find_spec("triton"):
        name = "triton" if torch.cuda.get_device_capability(device) >= (8, 0) else "reference"
    if not name and device.type == "cpu":
        name = "cpu"
    if may_widen and device.type == "cpu" and name != "cpu":
        dtype = torch.float32
    if name == "triton":
        from specrl.kernels.gpu.backend import TritonBackend

        return TritonBackend(device, dtype)
    if name == "cpu":
        from specrl.kernels.cpu.backend import CpuBackend

        return CpuBackend(device, dtype)
    return Backend(device, dtype)
