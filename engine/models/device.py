"""The device: choosing it, naming it, and how much memory it has left."""

import contextlib
from pathlib import Path

import psutil
import torch

from specrl.engine.errors import InputError
from specrl.kernels.cpu.build import processor_info


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"PyTorch sees no {name} device here. Use --device cpu, or install a CUDA build of torch."
        )
    device = torch.device("cuda", int(index or 0))
    torch.cuda.set_device(device)
    return device


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    flags = processor_info()["flags"].split()
    vectors = next((flag for flag in ("amx_bf16", "avx512f", "avx2", "asimd") if flag in flags), "no SIMD")
    return f"{processor_info()['name']} ({vectors}, {torch.get_num_threads()} threads)"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # a container may have less than its host
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def require_memory(needed: int, device: torch.device, what: str, flag: str = "--kv-cache-tokens") -> None:
    if needed > (free := free_bytes(device)):
        raise InputError(
            f"There is too little memory. {what} {needed / 1e9:.1f} GB, "
            f"and {device} has {free / 1e9:.1f} GB free. "
            f"Choose smaller models, lower {flag}, or free some."
        )
