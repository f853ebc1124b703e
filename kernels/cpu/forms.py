"""The ways to multiply by a weight matrix on a CPU, and which is fastest on this one."""

import contextlib
import ctypes
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from specrl.kernels.cpu.build import cache_folder, fingerprint
from specrl.kernels.cpu.native import NativeLinear, narrowest
from specrl.kernels.layout import Linear
from specrl.kernels.reference import PlainLinear

logger = logging.getLogger(__name__)

Form = Callable[[Tensor, Tensor | None], Linear]

# The native forms also fuse the decoder, which the race does not time, so another must clearly beat them.
NATIVE_FORMS = ("native-bfloat16", "native-int16", "native")  # the fastest first
NATIVE_ADVANTAGE = 1.15
REMATCHES = 2  # the choice is kept for good, so one busy moment must not decide it


@dataclass(frozen=True)
class _PackedLinear:
    multiply: Callable[[Tensor], Tensor]
    nbytes: int

    def __call__(self, x: Tensor) -> Tensor:
        return (
            self.multiply(x) if len(x) else x.new_empty(0, self.multiply(x.new_zeros(1, x.shape[1])).shape[1])
        )


def _plain(weight: Tensor, bias: Tensor | None) -> Linear:
    return PlainLinear(weight.float(), None if bias is None else bias.float())


def _onednn(weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.float32) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 8)
    bias = None if bias is None else bias.to(dtype)
    linear = torch.ops.mkldnn._linear_pointwise
    return _PackedLinear(
        lambda x: linear(x.to(dtype), packed, bias, "none", [], "").float(), weight.numel() * dtype.itemsize
    )


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Linear:
    # bfloat16 fits float16 but for values under 2^-17, which move by less than 2^-25.
    if narrowest(weight).dtype == torch.float32 or weight.abs().max() > torch.finfo(torch.float16).max:
        return _PackedLinear(plain := _plain(weight, bias), plain.nbytes)
    with warnings.catch_warnings(action="ignore"):  # deprecated API; a form that is gone is skipped
        packed = torch.ops.quantized.linear_prepack_fp16(
            weight.float(), None if bias is None else bias.float()
        )
    return _PackedLinear(lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed), 2 * weight.numel())


def working_forms(library: ctypes.CDLL | None, dtype: torch.dtype) -> dict[str, Form]:
    """The forms that run here. Only a 16-bit `dtype` allows those that round activations."""
    forms: dict[str, Form] = {"plain": _plain, "onednn-float32": _onednn, "fbgemm-float16": _fbgemm}
    if dtype == torch.bfloat16:
        forms["onednn-bfloat16"] = lambda weight, bias: _onednn(weight, bias, torch.bfloat16)
    if library is not None:
        forms["native"] = partial(NativeLinear, library)
        if dtype == torch.bfloat16 and library.has_bfloat16_dots():
            forms["native-bfloat16"] = partial(NativeLinear, library, arithmetic="bfloat16")
        if dtype != torch.float32 and library.has_int16_dots():
            forms["native-int16"] = partial(NativeLinear, library, arithmetic="int16")
    for name, form in list(forms.items()):
        try:
            form(torch.ones(32, 32), None)(torch.ones(2, 32))
        except (RuntimeError, AttributeError):
            del forms[name]
    return forms


def exact_form(forms: dict[str, Form]) -> str:
    """A batch-invariant form: a compiled one, or else one that `TiledLinear` can check.

    The compiled ones round differently, so no race chooses among them: like machines must give like text.
    """
    compiled = [name for name in NATIVE_FORMS if name in forms]
    if not compiled:
        return fastest_form({name: form for name, form in forms.items() if name != "onednn-bfloat16"})
    return _forced(compiled) or compiled[0]


def time_forms(forms: dict[str, Form]) -> dict[str, float]:
    """Seconds per pass: the geometric mean over the step sizes that speculation uses."""
    weight = torch.randn(4096, 2048, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
    seconds = {}
    for name, form in forms.items():
        linears = [form(weight.clone(), None) for _ in range(8)]  # 128 MB or more: beyond most caches
        best = []
        for tokens in (1, 6, 24):
            x, times = torch.ones(tokens, 2048), []
            for _ in range(3):
                start = time.perf_counter()
                for linear in linears:
                    linear(x)
                times.append(time.perf_counter() - start)
            best.append(min(times))
        seconds[name] = math.prod(best) ** (1 / len(best))
    return seconds


def _winner(seconds: dict[str, float]) -> str:
    return min(seconds, key=lambda name: seconds[name] / (NATIVE_ADVANTAGE if name in NATIVE_FORMS else 1))


def _forced(names: Collection[str]) -> str | None:
    if (forced := os.environ.get("SPECRL_MATMUL")) and forced not in names:
        logger.warning(
            "SPECRL_MATMUL=%s cannot serve here, so the fastest of these does: %s.", forced, ", ".join(names)
        )
    return forced if forced in names else None


def fastest_form(forms: dict[str, Form]) -> str:
    """The form that SPECRL_MATMUL names, or the fastest, measured once for each machine."""
    if forced := _forced(forms):
        return forced
    if len(forms) == 1:
        return next(iter(forms))
    choice = cache_folder() / f"matmul-{fingerprint(torch.__version__, str(torch.get_num_threads()), *forms)}"
    with contextlib.suppress(OSError, UnicodeError):
        if (remembered := choice.read_text()) in forms:  # anything else is a torn write
            return remembered
    seconds = time_forms(forms)
    for _ in range(REMATCHES):
        if "native" in forms and (rival := _winner(seconds)) not in NATIVE_FORMS:
            again = time_forms({name: form for name, form in forms.items() if name in (*NATIVE_FORMS, rival)})
            seconds |= {name: min(seconds[name], again[name]) for name in again}
    name = _winner(seconds)
    with contextlib.suppress(OSError):
        choice.parent.mkdir(parents=True, exist_ok=True)
        choice.write_text(name)
    return name
