"""The CUDA back end: Triton for everything but the matmuls, and for those too when exact."""

import torch
from torch import Tensor

from specrl.kernels.gpu.activation import gated_activation
from specrl.kernels.gpu.attention import attention
from specrl.kernels.gpu.delta import delta_net
from specrl.kernels.gpu.experts import StackedWeights, run_experts
from specrl.kernels.gpu.matmul import CurrentPass, InvariantLinear
from specrl.kernels.gpu.norm import add_rms_norm
from specrl.kernels.gpu.rotary import rotate_and_store
from specrl.kernels.gpu.sampling import sample
from specrl.kernels.gpu.truncation import keep_likeliest
from specrl.kernels.layout import DeltaNet, Experts, GroupedLinear, KVCache, Linear, RaggedBatch, Stack, Taps
from specrl.kernels.quantisation import as_int8
from specrl.kernels.reference import Backend

PROGRAMS_PER_MULTIPROCESSOR = 2  # attention programs that fit in its shared memory together
INTERPRETED_PROGRAMS = 4  # the interpreter runs one at a time; a few still split long contexts


class TritonBackend(Backend):
    """The back end of Triton kernels.

    No operation waits for the device or sizes its grid by a tensor's values, so a pass can be
    captured in a CUDA graph. Takes CPU tensors under TRITON_INTERPRET=1, though not in bfloat16.
    """

    name = "triton"
    capturable = can_quantize = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._current, self.resident_programs = CurrentPass(), INTERPRETED_PROGRAMS
        if device.type == "cuda":
            multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
            self.resident_programs = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors

    def batch_invariant(self) -> Backend:
        return ExactTritonBackend(self.device, self.dtype)

    def _stored(self, weight: Tensor, quantize: bool) -> tuple[Tensor, Tensor | None]:
        weight = self.place(weight).contiguous()
        return as_int8(weight) if quantize else (weight, None)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, *, quantize: bool = False, is_head: bool = False
    ) -> Linear:
        if not (quantize or self.is_exact):
            return super().pack(weight, bias)
        bias, out_dtype = None if bias is None else self.place(bias), torch.float32 if is_head else self.dtype
        return InvariantLinear(*self._stored(weight, quantize), bias, out_dtype, self._current)

    def _gated(self, gate_up: Linear, x: Tensor) -> Tensor:
        return gate_up.gated(x) if isinstance(gate_up, InvariantLinear) else super()._gated(gate_up, x)

    def _before_norm(self, linear: Linear, x: Tensor) -> Tensor:
        return linear.in_parts(x) if isinstance(linear, InvariantLinear) else linear(x)

    def run_stack(
        self, stack: Stack, x: Tensor, cache: KVCache, batch: RaggedBatch, taps: Taps | None = None
    ) -> Tensor:
        self._current.num_tokens = batch.query_starts[-1:]
        try:
            return super().run_stack(stack, x, cache, batch, taps)
        finally:
            self._current.num_tokens = None

    # Triton launches on the calling thread's current device, wherever the tensors are: hence `device_of`.

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(x):
            return add_rms_norm(x, residual, weight, eps)

    def head_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        heads = x.flatten(0, 1)
        return self.add_rms_norm(heads, torch.zeros_like(heads), weight, eps)[0].view(x.shape)

    def gated_activation(self, gate_up: Tensor) -> Tensor:
        with torch.cuda.device_of(gate_up):
            return gated_activation(gate_up)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()  # on a GPU, every element takes the same path

    def pack_experts(self, weights: Tensor, *, quantize: bool = False) -> GroupedLinear:
        stored, scales = self._stored(weights.flatten(0, 1), quantize)
        return StackedWeights(stored.view(weights.shape), scales)

    def experts(self, experts: Experts, x: Tensor, batch: RaggedBatch) -> Tensor:
        shared = self.mlp(experts.shared, x) if experts.shared else None
        with torch.cuda.device_of(x):
            return run_experts(experts, x, shared, batch)

    def delta_net(
        self, net: DeltaNet, projected: Tensor, states: Tensor, recent: Tensor, batch: RaggedBatch, eps: float
    ) -> Tensor:
        with torch.cuda.device_of(projected):
            return delta_net(net, projected, states, recent, batch, eps)

    def rotate_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: RaggedBatch,
    ) -> Tensor:
        with torch.cuda.device_of(q):
            return rotate_and_store(q, k, v, cos, sin, keys, values, batch)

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
        with torch.cuda.device_of(q):
            return attention(
                q, keys, values, batch, scale, window, softcap, self.resident_programs, self.is_exact
            )

    def sample(self, logits: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(logits):
            return sample(logits, keys)

    def keep_likeliest(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        with torch.cuda.device_of(scores):
            keep_likeliest(scores, top_k, top_p)


class ExactTritonBackend(TritonBackend):
    """The batch-invariant back end: matmuls and attention sum in a fixed order, and logits are float32."""

    name = "triton (exact)"
    is_exact = skips_padding = True
