"""Any other attention-only model, run by transformers with our paged attention plugged in."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from specrl.engine.errors import InputError
from specrl.engine.models.base import Model, ModelShape
from specrl.engine.models.residency import release
from specrl.engine.models.updates import Updater
from specrl.kernels.layout import KVCache, Linear, RaggedBatch
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.reference import Backend

_ATTENTION_NAME = "specrl_ragged"
_PROBE_TOKENS = 12


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """transformers' attention interface: [1, heads, T, head_dim] in, [1, T, heads, head_dim] out."""
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
    return module.specrl_attend(q, k, v, options)[None], None


AttentionInterface.register(_ATTENTION_NAME, _attend)


def _configured_window(config: Any, layer: int) -> int | None:
    """A layer's sliding window, for models that put it only in the mask, which paged attention ignores."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None)
    return None if kinds and kinds[layer] != "sliding_attention" else getattr(text, "sliding_window", None)


class _PackedModule(nn.Module):
    def __init__(self, linear: Linear, backend: Backend) -> None:
        super().__init__()
        self.linear = linear
        self.weight = backend.place(torch.empty(0))  # some models read its dtype or device

    def forward(self, x: Tensor) -> Tensor:
        out = self.linear(x.flatten(0, -2))
        return out.view(*x.shape[:-1], out.shape[-1])


class GenericModel(Model):
    """Checks itself against the unmodified model when built, and refuses one that it would get wrong."""

    def __init__(self, source: Any, backend: Backend, max_length: int, *, quantize: bool = False) -> None:
        self.backend = backend
        self._source, self.updater = source.eval(), Updater(source, backend)
        self._pass: tuple[RaggedBatch, KVCache] | None = None
        self._head_shapes: list[tuple[int, ...]] = []  # one for each attention call of a pass
        vocab_size, size = source.get_input_embeddings().weight.shape[0], min(_PROBE_TOKENS, max_length)
        # A few tokens, spread over the whole context: an error in a rotary frequency grows with distance.
        probe = torch.stack([torch.arange(size) * 7 % vocab_size, torch.arange(size) * (max_length // size)])
        try:
            # A CPU's type loses nothing, and multiplies far faster than the checkpoint's.
            expected = None if backend.dtype == torch.float32 else self._ordinary_logits(probe)
            packed = self._pack_linears(quantize)  # first, so that no matrix is ever widened to float32
            for parameter in source.parameters():  # not the buffers: 16 bits are too few for frequencies
                parameter.data = backend.place(parameter)
                self.updater.hold(parameter, parameter.copy_)
            source.to(backend.device)
            expected = self._ordinary_logits(probe) if expected is None else expected
            source.set_attn_implementation(_ATTENTION_NAME)
            for module in source.modules():
                module.specrl_attend = self._attend
            self._ordinary_logits(probe)
            if len(set(self._head_shapes)) != 1 or len(set(self._head_shapes[0][1:])) != 1:
                raise NotImplementedError("its attention cannot be replaced, or its heads differ in size")
            sizes = (vocab_size, max_length, len(self._head_shapes), *self._head_shapes[0][:2])
            self._windows = [_configured_window(source.config, layer) for layer in range(sizes[2])]
            self._check(probe.to(backend.device), expected.to(backend.device), *sizes[2:])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"The built-in engine cannot run {source.config.model_type} models: {error}. "
                "Choose another model, or use --engine vllm."
            ) from error
        self.shape = ModelShape(*sizes, *packed)  # type: ignore[arg-type, call-arg]

    @torch.inference_mode()
    def _ordinary_logits(self, probe: Tensor) -> Tensor:
        """`probe` holds tokens and their positions. Without a mask, gaps would be read as new sequences."""
        tokens, positions = probe[:, None].to(self._source.get_input_embeddings().weight.device)
        mask = torch.ones_like(tokens)
        logits: Tensor = self._source(
            tokens, position_ids=positions, attention_mask=mask, use_cache=False
        ).logits
        return logits[0].float()

    @torch.inference_mode()
    def _check(self, probe: Tensor, expected: Tensor, layers: int, kv_heads: int, head_dim: int) -> None:
        """Two passes over one cache page must give the logits of one ordinary pass."""
        device = self.backend.device
        size = (layers, 1, kv_heads, PAGE_SIZE, head_dim)
        cache = KVCache(*(torch.zeros(size, dtype=self.backend.dtype, device=device) for _ in range(2)))
        for start, end in ((0, len(expected) // 2), (len(expected) // 2, len(expected))):
            arrays = (range(start, end), range(start, end), [0, end - start], [end], [[0]])
            positions, slots, starts, lengths, table = (
                torch.tensor(list(array), dtype=torch.int32, device=device) for array in arrays
            )
            batch = RaggedBatch(positions, slots, starts, lengths, table, end - start)
            logits = self._logits(
                probe[0, start:end],
                probe[1, start:end],
                batch,
                cache,
                torch.arange(end - start, device=device),
            )
        is_exact = self.backend.dtype == torch.float32 and "bfloat16" not in self.backend.name
        tolerance = 1e-3 if is_exact else 5e-2
        if (logits - expected[start:]).abs().max() > tolerance * expected.abs().max():
            raise NotImplementedError("its logits differ when it runs on a paged cache")

    def _pack_linears(self, quantize: bool) -> tuple[int, int]:
        """Returns the number of parameters packed, and their bytes."""
        parameters = nbytes = 0
        for parent in [module for module in self._source.modules() if list(module.children())]:
            for name, child in list(parent.named_children()):
                if type(child) in (nn.Linear, Conv1D):
                    weight = child.weight.detach().T if isinstance(child, Conv1D) else child.weight.detach()
                    bias = None if child.bias is None else child.bias.detach()
                    pack = partial(self.backend.pack, quantize=quantize)
                    linear = pack(weight, bias)
                    self.updater.hold_matrix(linear, [child], pack, is_transposed=isinstance(child, Conv1D))
                    setattr(parent, name, _PackedModule(linear, self.backend))
                    release([weight])
                    parameters, nbytes = parameters + weight.numel(), nbytes + linear.nbytes
        return parameters, nbytes

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        layer = len(self._head_shapes)
        self._head_shapes.append((*k.shape[1:], v.shape[2]))
        if options.get("s_aux") is not None:
            raise NotImplementedError("it has attention sinks")
        if self._pass is None:  # only learning the shapes
            return q
        batch, cache = self._pass
        self.backend.store(k, v, cache.keys[layer], cache.values[layer], batch)
        scale = options.get("scaling") or q.shape[-1] ** -0.5
        window = options.get("sliding_window", self._windows[layer]) or 0
        softcap = options.get("softcap") or 0.0
        return self.backend.attention(
            q, cache.keys[layer], cache.values[layer], batch, scale, window, softcap
        )

    def forward(self, tokens: Tensor, batch: RaggedBatch, cache: KVCache, rows: Tensor) -> Tensor:
        return self._logits(tokens.long(), batch.positions.long(), batch, cache, rows.long())

    def _logits(
        self, tokens: Tensor, positions: Tensor, batch: RaggedBatch, cache: KVCache, rows: Tensor
    ) -> Tensor:
        self._pass, self._head_shapes = (batch, cache), []
        logits: Tensor = self._source(
            tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=rows
        ).logits
        return logits[0] if logits.shape[1] == len(rows) else logits[0, rows]
