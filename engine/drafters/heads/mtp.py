"""Qwen3.5's multi-token prediction head: one more decoder layer, in the checkpoint's `mtp.*` tensors."""

import math
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from specrl.engine.drafters.heads.features import FeatureReader
from specrl.engine.errors import InputError
from specrl.engine.models.base import Layout, Rows
from specrl.engine.models.checkpoints import Checkpoint, model_of, opening, random_model, read_tensors
from specrl.engine.models.decoder import Decoder
from specrl.engine.models.families import HYBRIDS
from specrl.engine.models.files import stored_types
from specrl.engine.models.runner import Runner
from specrl.engine.models.stacks import StackBuilder
from specrl.kernels.layout import KVCache, RaggedBatch
from specrl.kernels.reference import Backend

PREFIX = "mtp."


def _own_shapes(width: int) -> dict[str, tuple[int, ...]]:
    """Of its tensors that are not its layer's."""
    norms = {f"pre_fc_norm_{part}.weight": (width,) for part in ("embedding", "hidden")}
    return {"fc.weight": (width, 2 * width), **norms}


def count_parameters(target: Checkpoint) -> int:
    """About as many as its head has. Raises InputError if it has none that the built-in engine runs."""
    config = target.config
    if config.model_type not in HYBRIDS or getattr(config, "mtp_num_hidden_layers", 1) > 1:
        raise InputError(
            f"--draft mtp runs Qwen3.5's head of one layer, and {target.name} ({config.model_type}) has none "
            "such. Choose another --draft, or use --engine vllm."
        )
    with opening(target.name, "weights"):
        if not (target.is_random or f"{PREFIX}fc.weight" in stored_types(target.files)):
            raise InputError(
                f"{target.name} has no {PREFIX}* tensors, which saving with transformers drops. "
                "Use the published checkpoint, or choose another --draft."
            )
    layer = target.skeleton.model.layers[config.layer_types.index("full_attention")]
    own = sum(map(math.prod, _own_shapes(config.hidden_size).values()))
    return own + sum(parameter.numel() for parameter in layer.parameters())


def _read(target: Checkpoint, device: torch.device) -> tuple[Any, dict[str, Tensor]]:
    """Its layer and last norm as a transformers model with a vocabulary of one, and its other tensors."""
    config, shapes = deepcopy(target.config), _own_shapes(target.config.hidden_size)
    config.num_hidden_layers, config.layer_types, config.vocab_size = 1, ["full_attention"], 1
    config.tie_word_embeddings = True
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    if target.is_random:
        own = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
        return random_model(config, device), own
    with opening(target.name, "prediction head"):
        stored = read_tensors(target, lambda name: name.startswith(PREFIX))
        own = {name: stored.pop(PREFIX + name, torch.empty(0)) for name in shapes}
        for name, shape in shapes.items():
            if own[name].shape != shape:
                raise InputError(
                    f"{target.name} has no {PREFIX}{name} of the shape {list(shape)}. Choose another --draft."
                )
        tensors = {f"model.{name.removeprefix(PREFIX)}": tensor for name, tensor in stored.items()}
        unused = {"model.embed_tokens.weight": own["fc.weight"].new_zeros(1, config.hidden_size)}
        return model_of(f"the prediction head of {target.name}", config, unused | tensors), own


class PredictionHead(FeatureReader):
    """Entry t of its cache pairs the target's last hidden state at t with the token at t + 1."""

    def __init__(self, target: Checkpoint, backend: Backend, max_length: int, quantize: bool) -> None:
        config, (source, own) = target.config, _read(target, backend.device)
        builder = StackBuilder(source.config, backend, quantize=quantize)
        self.backend, self.capturable = backend, backend.capturable
        self.width, self._taps = config.hidden_size, (config.num_hidden_layers,)
        self._embedding_norm = builder.norm(own["pre_fc_norm_embedding.weight"])
        self._state_norm = builder.norm(own["pre_fc_norm_hidden.weight"])
        self._fc = builder.pack(SimpleNamespace(weight=own["fc.weight"]))
        self._stack = builder.stack(source.model, max_length)
        self.shape = self._own_shape = builder.shape(self._stack, config.vocab_size)

    def attach(self, target: Runner) -> None:
        super().attach(target)
        assert isinstance(target.model, Decoder)
        self._target_norm, own = target.model.stack.final_norm, self._own_shape
        # The target's output layer is often most of a round.
        parameters, nbytes = own.vocab_size * self.width, self._score_with.nbytes
        self.shape = replace(
            own, num_parameters=own.num_parameters + parameters, weight_bytes=own.weight_bytes + nbytes
        )

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.backend.head_norm(x[:, None], weight, self._stack.eps)[:, 0]

    def _feature_of(self, taps: Tensor) -> Tensor:
        return self._norm(taps[:, 0], self._target_norm)

    def read(self, texts: Tensor, layout: Layout, batch: RaggedBatch, cache: KVCache) -> Rows:
        slots, positions = layout.token_slots, batch.positions
        tokens = texts[slots, positions + 1]
        embedded = self._norm(self._embed(tokens), self._embedding_norm)
        x = self._fc(
            torch.cat([embedded, self._norm(self._states_at(slots, positions), self._state_norm)], 1)
        )
        state = self.backend.run_stack(self._stack, x, cache, batch)[layout.rows]
        self._last_states[layout.row_slots] = state
        return Rows(
            self._score_with(state), layout.row_slots, positions[layout.rows] + 1, tokens[layout.rows]
        )
