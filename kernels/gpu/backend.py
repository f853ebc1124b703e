"""The CUDA back end: Triton for everything but the matmuls."""

import torch
from torch import Tensor

from specrl.kernels.gpu.acceptance import accepted_lengths
from specrl.kernels.gpu.activation import gated_activation
from specrl.kernels.gpu.attention import attention
from specrl.kernels.gpu.norm import add_rms_norm
from specrl.kernels.gpu.rotary import rotate_and_store
from specrl.kernels.gpu.sampling import sample
from specrl.kernels.layout import RaggedBatch
from specrl.kernels.reference import Backend

PROGRAMS_PER_MULTIPROCESSOR = 2  # attention programs that fit in its shared memory together
INTERPRETED_PROGRAMS = 4  # the interpreter runs one at a time; a few still split long contexts


class TritonBackend(Backend):
    """No operation waits for the device or sizes its grid by a tensor's values, so a pass can be
    captured in a CUDA graph. Takes CPU tensors under TRITON_INTERPRET=1, though not in bfloat16."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.resident_programs = INTERPRETED_PROGRAMS
        if device.type == "cuda":
            multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
            self.resident_programs = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors

    # Triton launches on the calling thread's current device, wherever the tensors are: hence `device_of`.

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(x):
            return add_rms_norm(x, residual, weight, eps)

    def gated_activation(self, gate_up: Tensor) -> Tensor:
        with torch.cuda.device_of(gate_up):
            return gated_activation(gate_up)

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
            return attention(q, keys, values, batch, scale, window, softcap, self.resident_programs)

    def sample(self, logits: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(logits):
            return sample(logits, keys)

    def accepted_lengths(self, fed: Tensor, sampled: Tensor, starts: Tensor) -> Tensor:
        with torch.cuda.device_of(fed):
            return accepted_lengths(fed, sampled, starts)
