"""From a checkpoint to a model on a back end, and the memory that this will take."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from specrl.engine.models.base import Model
from specrl.engine.models.checkpoints import (
    Checkpoint,
    context_of,
    load_weights,
    random_model,
    with_fixed_rotations,
)
from specrl.engine.models.decoder import Decoder
from specrl.engine.models.families import is_lean
from specrl.engine.models.generic import GenericModel
from specrl.kernels.reference import Backend


def held_bytes(checkpoint: Checkpoint, backend: Backend, *, quantize: bool = False) -> int:
    """The memory that a model's weights will take once loaded.

    Matrices are packed. The lean decoder's embeddings stay as stored; all else takes the back end's type.

    On a CPU that widens the experts of another family's mixture, which are no ordinary matrices, to float32.
    """
    stored, skeleton = checkpoint.config.dtype or torch.bfloat16, checkpoint.skeleton
    sample = torch.linspace(-1, 1, 64 * 64).view(64, 64).to(stored)
    packed_width = backend.pack(sample, quantize=quantize).nbytes / sample.numel()
    other_width = stored.itemsize if is_lean(checkpoint.config) else backend.dtype.itemsize

    def is_packed(module: nn.Module, parameter: nn.Parameter) -> bool:
        are_experts = parameter.ndim == 3 and is_lean(checkpoint.config)
        return are_experts or type(module) in (nn.Linear, Conv1D)

    return round(
        sum(
            parameter.numel() * (packed_width if is_packed(module, parameter) else other_width)
            for module in skeleton.modules()
            for parameter in module.parameters(recurse=False)  # a tied matrix is held both ways
        )
    )


def load_model(checkpoint: Checkpoint, backend: Backend, max_length: int, *, quantize: bool = False) -> Model:
    max_length = min(max_length, context_of(checkpoint.config).longest)
    config = with_fixed_rotations(checkpoint.config, max_length)
    source = (
        random_model(config, backend.device) if checkpoint.is_random else load_weights(checkpoint, config)
    )
    return (Decoder if is_lean(config) else GenericModel)(source, backend, max_length, quantize=quantize)
