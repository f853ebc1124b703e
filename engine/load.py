"""From an EngineConfig to a running engine."""

from typing import Any

import torch

from specrl.engine.builtin import BuiltinEngine
from specrl.engine.config import NGRAM, EngineConfig
from specrl.engine.errors import InputError
from specrl.engine.hardware import choose_device, free_bytes, hardware_name
from specrl.engine.interface import LiveEngine
from specrl.engine.models import checkpoints
from specrl.engine.models.base import Model
from specrl.engine.models.decoder import Decoder, is_lean
from specrl.engine.models.generic import GenericModel
from specrl.engine.models.runner import Runner
from specrl.engine.pages import pages_for
from specrl.engine.tokenizer import Tokenizer
from specrl.kernels.layout import PAGE_SIZE
from specrl.kernels.reference import Backend
from specrl.kernels.select import select_backend

CACHE_SHARE = {"cpu": 0.6, "cuda": 0.85}  # of the memory left after the weights
GRAPH_BYTES = 2 * 10**9  # the graphs' buffers and pool, which come after the cache
QUANTIZE_FROM = 20_000_000  # parameters; a smaller drafter is read from the CPU's cache anyway


def open_engine(config: EngineConfig) -> LiveEngine:
    """The built-in engine or vLLM, as `config.engine` says."""
    if config.engine == "vllm":
        from specrl.engine.vllm.live import VllmEngine

        return VllmEngine(config)
    return load_engine(config)


def load_engine(config: EngineConfig, backend: Backend | None = None) -> BuiltinEngine:
    """Everything that can be refused is refused before any weights are read."""
    device = backend.device if backend else choose_device(config.device)
    names = [config.target] if config.draft == NGRAM else [config.target, config.draft]
    configs = [checkpoints.load_config(name, random_weights=config.random_weights) for name in names]
    for name, model_config in zip(names, configs, strict=True):
        checkpoints.require_attention_only(name, model_config)
    tokenizer = _shared_tokenizer(names, configs, config.random_weights)
    longest = checkpoints.context_length(configs[0])
    max_length = config.max_model_len or longest
    if max_length > longest:
        raise InputError(
            f"--max-model-len is {max_length}, but {config.target} reaches only {longest}. Lower it."
        )
    backend = backend or select_backend(device, _dtype(config.dtype, device, configs[0]))
    sizes = [checkpoints.count_parameters(*pair) for pair in zip(names, configs, strict=True)]
    stored = [getattr(model_config.dtype, "itemsize", 2) for model_config in configs]
    widths = stored if device.type == "cpu" else [backend.dtype.itemsize] * len(sizes)
    _require_memory(
        sum(size * width for size, width in zip(sizes, widths, strict=True)), device, "The weights need"
    )

    quantize = config.quantize_draft
    if quantize is None:
        quantize = config.draft != config.target and sizes[-1] >= QUANTIZE_FROM
    try:
        models = [
            _load_model(
                name, model_config, backend, max_length, config.random_weights, quantize and index == 1
            )
            for index, (name, model_config) in enumerate(zip(names, configs, strict=True))
        ]
        num_pages = _cache_pages(config, models, device)
        target, *draft = (_runner(model, num_pages) for model in models)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(
            "There is too little memory for these models. Choose smaller ones, or free some."
        ) from error
    about = {
        "engine": "builtin",
        "target": config.target,
        "draft": config.draft,
        "hardware": hardware_name(device),
        "backend": backend.name,
        "max_depth": config.max_depth,
    }
    return BuiltinEngine(
        target, draft[0] if draft else None, tokenizer, config.max_batch_size, config.max_depth, about
    )


def _shared_tokenizer(names: list[str], configs: list[Any], random_weights: bool) -> Tokenizer:
    if random_weights:
        return Tokenizer(checkpoints.byte_tokenizer())
    target, *draft = (checkpoints.load_tokenizer(*pair) for pair in zip(names, configs, strict=True))
    if draft:
        checkpoints.require_same_vocabulary(names[0], target, names[1], draft[0])
    return target


def _dtype(name: str, device: torch.device, target_config: Any) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    return torch.float32 if device.type == "cpu" else target_config.dtype or torch.bfloat16


def _require_memory(needed: int, device: torch.device, what: str) -> None:
    if needed > (free := free_bytes(device)):
        raise InputError(
            f"There is too little memory. {what} {needed / 1e9:.1f} GB, "
            f"and {device} has {free / 1e9:.1f} GB free. "
            "Choose smaller models, lower --kv-cache-tokens, or free some."
        )


def _load_model(
    name: str, config: Any, backend: Backend, max_length: int, random: bool, quantize: bool
) -> Model:
    source = (
        checkpoints.random_model(config, backend.device) if random else checkpoints.load_weights(name, config)
    )
    max_length = min(max_length, checkpoints.context_length(config))
    return (Decoder if is_lean(config) else GenericModel)(source, backend, max_length, quantize=quantize)


def _cache_pages(config: EngineConfig, models: list[Model], device: torch.device) -> int:
    """Both models get the same number."""
    page_bytes = sum(model.page_bytes for model in models)
    reserve = GRAPH_BYTES if device.type == "cuda" else 0
    affordable = int(CACHE_SHARE[device.type] * (free_bytes(device) - reserve)) // page_bytes
    useful = config.max_batch_size * pages_for(models[0].shape.max_length)
    pages = (
        config.kv_cache_tokens // PAGE_SIZE if config.kv_cache_tokens else min(useful, max(affordable, 16))
    )
    _require_memory(pages * page_bytes, device, f"A cache of {pages * PAGE_SIZE} tokens needs")
    return pages


def _runner(model: Model, num_pages: int) -> Runner:
    if not model.capturable:
        return Runner(model, num_pages)
    from specrl.engine.models.graphs import GraphRunner

    runner = GraphRunner(model, num_pages)
    runner.warm_up()
    return runner
