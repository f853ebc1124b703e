"""The CPU back end: compiled kernels where they can be built, packed PyTorch matmuls otherwise."""

import ctypes
from copy import copy

import torch
from torch import Tensor

from specrl.kernels.cpu import native
from specrl.kernels.cpu.build import load_library
from specrl.kernels.cpu.forms import NATIVE_FORMS, exact_form, fastest_form, working_forms
from specrl.kernels.cpu.packing import Packer
from specrl.kernels.cpu.stack import NativeStack, is_native
from specrl.kernels.invariance import TiledLinear
from specrl.kernels.layout import GroupedLinear, KVCache, Linear, RaggedBatch, Stack, Taps
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.reference import Backend


class CpuBackend(Backend):
    """Activations are float32. A 16-bit `dtype` rounds weights and matmuls' inputs; bfloat16, the cache."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, compiler_flags: tuple[str, ...] = ()
    ) -> None:
        super().__init__(device, torch.float32)
        self._weight_dtype = dtype
        self.cache_dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self._library = load_library(*compiler_flags)
        forms = working_forms(self._library, dtype)
        self.can_quantize = self._library is not None
        self._forms = forms
        self._stacks: dict[int, NativeStack] = {}
        self._use(fastest_form(forms))

    def _use(self, form: str) -> None:
        self.form, self.name, self._pack = form, f"cpu ({form})", self._forms[form]

    def batch_invariant(self) -> Backend:
        exact = copy(self)
        exact.is_exact = True
        exact._use(exact_form(self._forms))
        return exact

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, *, quantize: bool = False, is_head: bool = False
    ) -> Linear:
        if quantize and self._library is not None:
            return native.NativeLinear(self._library, weight, bias, "int8")
        linear = self._pack(
            weight if self._weight_dtype == torch.float32 else weight.to(self._weight_dtype), bias
        )
        if self.is_exact and self.form not in NATIVE_FORMS:
            return TiledLinear.of(linear, weight.shape[1], self.dtype)
        return linear

    def overwrite(self, old: Linear | GroupedLinear, new: Linear | GroupedLinear) -> None:
        """In new memory, since weights that were held in 16 bits with no loss may now need 32."""
        vars(old).update(vars(new))
        self._stacks.clear()

    def overwrite_tensor(self, old: Tensor, new: Tensor) -> None:
        old.data = new.to(self.device, self._weight_dtype, copy=True)

    def _attention_library(self, head_dim: int) -> ctypes.CDLL | None:
        return self._library if head_dim % 16 == 0 else None

    def store(self, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, batch: RaggedBatch) -> None:
        super().store(k, v, self._in_reference_order(keys), values, batch)

    def _in_reference_order(self, keys: Tensor) -> Tensor:
        """The compiled attention keeps key pages transposed."""
        if self._attention_library(keys.shape[-1]) is None:
            return keys
        return keys.view(*keys.shape[:2], -1, PAGE_SIZE).transpose(2, 3)

    def attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: RaggedBatch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
    ) -> Tensor:
        library = self._attention_library(q.shape[-1])
        if library is None or softcap:
            return super().attention(q, self._in_reference_order(keys), values, batch, scale, window, softcap)
        return native.attention(library, q, keys, values, batch, scale, window)

    def run_stack(
        self, stack: Stack, x: Tensor, cache: KVCache, batch: RaggedBatch, taps: Taps | None = None
    ) -> Tensor:
        library = self._attention_library(stack.head_dim)
        if library is None or not is_native(stack):
            return super().run_stack(stack, x, cache, batch, taps)
        if id(stack) not in self._stacks:
            self._stacks[id(stack)] = NativeStack(library, stack)
        return self._stacks[id(stack)](x, cache, batch, taps)

    def packer(self, texts: Tensor, table: Tensor, cached: Tensor, vocab: int) -> Packer | None:
        return None if self._library is None else Packer(self._library, texts, table, cached, vocab)

    def keep_likeliest(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        if self._library is None:
            super().keep_likeliest(scores, top_k, top_p)
        else:
            native.keep_likeliest(self._library, scores, top_k, top_p)

    def sample(self, logits: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        if self._library is None:
            return super().sample(logits, keys)
        return native.sample(self._library, logits, keys)
