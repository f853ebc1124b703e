"""From an EngineConfig to a running engine."""

import logging
from typing import Any

import torch

from specrl.engine.builtin import BuiltinEngine
from specrl.engine.config import NGRAM, EngineConfig
from specrl.engine.drafters import MAIN_DRAFTERS
from specrl.engine.errors import InputError
from specrl.engine.hardware import choose_device, free_bytes, hardware_name
from specrl.engine.interface import LiveEngine
from specrl.engine.models.checkpoints import Checkpoint, context_of
from specrl.engine.models.decoder import FAMILIES, is_lean
from specrl.engine.models.graphs import runner_for
from specrl.engine.models.link import Link
from specrl.engine.models.texts import Texts
from specrl.engine.models.weights import held_bytes, load_model
from specrl.engine.pages import pages_for
from specrl.engine.profiling import PROFILED_SEQUENCES
from specrl.kernels.layout import PAGE_SIZE
from specrl.kernels.reference import Backend
from specrl.kernels.select import select_backend

logger = logging.getLogger(__name__)

CACHE_SHARE = {"cpu": 0.6, "cuda": 0.85}  # of the memory left after the weights
GRAPH_BYTES = 2 * 10**9  # the graphs' buffers and pool, which come after the cache


def open_engine(config: EngineConfig, slots: int = 0) -> LiveEngine:
    """The built-in engine or vLLM, ready to be timed. `slots` is how many sequences its lanes will hold."""
    if config.engine == "vllm":
        from specrl.engine.vllm.live import VllmEngine

        return VllmEngine(config)
    try:
        engine = load_engine(config, slots=slots)
        engine.warm_up()
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(
            "There is too little memory for these models. Choose smaller ones, or free some."
        ) from error
    return engine


def load_engine(config: EngineConfig, backend: Backend | None = None, slots: int = 0) -> BuiltinEngine:
    """Everything that can be refused is refused before any weights are read."""
    device = backend.device if backend else choose_device(config.device)
    checkpoint = Checkpoint.open(config.target, random_weights=config.random_weights)
    default, longest = context_of(checkpoint.config)
    max_length = config.max_model_len or default
    if not config.max_model_len and default < longest:
        logger.info("The context is %d tokens. With --max-model-len it can be up to %d.", default, longest)
    if max_length > longest:
        raise InputError(
            f"--max-model-len is {max_length}, but {config.target} reaches only {longest}. Lower it."
        )
    backend = backend or select_backend(device, _dtype(config.dtype, device, checkpoint.config))
    target_backend = _exact(backend, checkpoint) if config.exact else backend  # a drafter cannot change text
    tokenizer, drafter = checkpoint.tokenizer, None
    if config.draft != NGRAM:
        kind = next(kind for kind in MAIN_DRAFTERS if kind.claims(config.draft))
        drafter = kind(config, checkpoint, backend)
    weight_bytes = held_bytes(checkpoint, target_backend) + (drafter.weight_bytes if drafter else 0)
    _require_memory(weight_bytes, device, "The weights need")

    model = load_model(checkpoint, target_backend, max_length)
    if drafter:
        drafter.load(max_length)
    slots = max(slots, config.max_batch_size)
    texts = Texts(Link(backend), max(slots + 1, PROFILED_SEQUENCES), max_length)
    page_bytes = model.page_bytes + (drafter.page_bytes if drafter else 0)
    target = runner_for(
        model, texts, _cache_pages(config, slots, page_bytes, max_length, device), 1 + config.max_depth
    )
    about = {
        "engine": "builtin",
        "target": config.target,
        "draft": config.draft,
        "hardware": hardware_name(device),
        "backend": target_backend.name,
        "max_depth": config.max_depth,
    }
    if drafter and drafter.method != "draft_model":
        about["draft_method"] = drafter.method
    return BuiltinEngine(target, drafter, tokenizer, config.max_batch_size, config.max_depth, about)


def _dtype(name: str, device: torch.device, target_config: Any) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    return torch.float32 if device.type == "cpu" else target_config.dtype or torch.bfloat16


def _exact(backend: Backend, checkpoint: Checkpoint) -> Backend:
    if not is_lean(checkpoint.config):
        raise InputError(
            f"--exact covers the {', '.join(FAMILIES)} families, and {checkpoint.name} runs on transformers' "
            "layers, whose sums may depend on the batch. Leave it out."
        )
    if (exact := backend.batch_invariant(checkpoint.skeleton.model.layers[0].self_attn.head_dim)) is None:
        raise InputError(
            "--exact needs the Triton kernels, or the compiled CPU ones with heads that are a multiple of "
            f"16 wide; the back end here is {backend.name}. Leave it out."
        )
    return exact


def _require_memory(needed: int, device: torch.device, what: str) -> None:
    if needed > (free := free_bytes(device)):
        raise InputError(
            f"There is too little memory. {what} {needed / 1e9:.1f} GB, "
            f"and {device} has {free / 1e9:.1f} GB free. "
            "Choose smaller models, lower --kv-cache-tokens, or free some."
        )


def _cache_pages(
    config: EngineConfig, slots: int, page_bytes: int, max_length: int, device: torch.device
) -> int:
    """The target and the drafter get the same number."""
    reserve = GRAPH_BYTES if device.type == "cuda" else 0
    affordable = int(CACHE_SHARE[device.type] * (free_bytes(device) - reserve)) // page_bytes
    useful = slots * pages_for(max_length)
    pages = (
        config.kv_cache_tokens // PAGE_SIZE if config.kv_cache_tokens else min(useful, max(affordable, 16))
    )
    _require_memory(pages * page_bytes, device, f"A cache of {pages * PAGE_SIZE} tokens needs")
    return pages
