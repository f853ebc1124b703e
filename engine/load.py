"""From an EngineConfig to a running engine."""

import logging
from typing import Any

import torch

from specrl.engine.builtin.cache_size import CacheUnits, cache_pages
from specrl.engine.builtin.engine import BuiltinEngine
from specrl.engine.builtin.states import StateRoom
from specrl.engine.config import NGRAM, EngineConfig
from specrl.engine.core.compiler import load_compiled
from specrl.engine.costs.profiling import PROFILED_SEQUENCES
from specrl.engine.drafters import MAIN_DRAFTERS
from specrl.engine.errors import InputError
from specrl.engine.interface import LiveEngine
from specrl.engine.models.checkpoints import Checkpoint, context_of
from specrl.engine.models.device import choose_device, hardware_name, require_memory
from specrl.engine.models.device_state import DeviceState
from specrl.engine.models.families import FAMILY_NAMES, is_lean
from specrl.engine.models.graphs import runner_for
from specrl.engine.models.texts import Texts
from specrl.engine.models.weights import held_bytes, load_model
from specrl.kernels.reference import Backend
from specrl.kernels.select import UnknownBackendError, select_backend

logger = logging.getLogger(__name__)


def open_engine(config: EngineConfig, slots: int = 0) -> LiveEngine:
    """The built-in engine or vLLM, warmed up.

    `slots` counts the sequences of all controllers that take turns.
    """
    if config.engine == "vllm":
        from specrl.engine.vllm.live import VllmEngine

        load_compiled()
        return VllmEngine(config)
    load_compiled()
    try:
        engine = load_engine(config, slots=slots)
        engine.warm_up()
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(
            "There is too little memory for these models. Choose smaller ones, or free some."
        ) from error
    return engine


def load_engine(config: EngineConfig, backend: Backend | None = None, slots: int = 0) -> BuiltinEngine:
    """Build the built-in engine. The configuration is validated before any weights are read."""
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
    try:
        backend = backend or _backend(config.dtype, device, checkpoint.config)
    except UnknownBackendError as error:
        raise InputError(str(error)) from error
    target_backend = _target_backend(config.exact, backend, checkpoint)  # a drafter cannot change text
    if (quantize := config.quantize is not None) and not target_backend.can_quantize:
        raise InputError(
            f"--quantize needs the compiled kernels, and the back end here is {backend.name}. Leave it out."
        )
    tokenizer, drafter = checkpoint.tokenizer, None
    if config.draft != NGRAM:
        kind = next(kind for kind in MAIN_DRAFTERS if kind.claims(config.draft))
        drafter = kind(config, checkpoint, target_backend if target_backend.skips_padding else backend)
    weight_bytes = held_bytes(checkpoint, target_backend, quantize=quantize)
    require_memory(weight_bytes + (drafter.weight_bytes if drafter else 0), device, "The weights need")

    model = load_model(checkpoint, target_backend, max_length, quantize=quantize)
    if drafter:
        drafter.load(max_length)
    about = {
        "engine": "builtin",
        "target": config.target,
        "draft": config.draft,
        "hardware": hardware_name(device),
        "backend": target_backend.name + f", {config.quantize} weights" * quantize,
        "max_depth": config.max_depth,
    }
    if drafter and drafter.method != "draft_model":
        about["draft_method"] = drafter.method

    def num_slots(batch_size: int) -> int:
        return max(slots + 1, batch_size + 1, PROFILED_SEQUENCES)

    def assemble(pages: int, batch_size: int) -> BuiltinEngine:
        texts = Texts(DeviceState(backend), num_slots(batch_size), max_length)
        room = StateRoom(config.max_depth, unit.snapshots(pages))
        target = runner_for(model, texts, pages, 1 + config.max_depth, room)
        return BuiltinEngine(target, drafter, tokenizer, batch_size, config.max_depth, about)

    slots = max(slots, config.max_batch_size)
    unit = CacheUnits(
        model.page_bytes + (drafter.page_bytes if drafter else 0),
        model.state_bytes(config.max_depth) + (drafter.state_bytes if drafter else 0),
        num_slots(config.max_batch_size),
    )
    pages = cache_pages(config, device, slots, unit, max_length, assemble)
    return assemble(pages, config.max_batch_size)


def _backend(dtype: str, device: torch.device, target_config: Any) -> Backend:
    if dtype != "auto":
        return select_backend(device, getattr(torch, dtype))
    unstated = torch.float32 if device.type == "cpu" else torch.bfloat16
    return select_backend(device, target_config.dtype or unstated, may_widen=True)


def _target_backend(exact: bool | None, backend: Backend, checkpoint: Checkpoint) -> Backend:
    if exact is not None and not exact:
        return backend
    invariant = backend.batch_invariant()
    if not is_lean(checkpoint.config):
        obstacle = (
            f"covers {FAMILY_NAMES}, and {checkpoint.name} runs on transformers' "
            "layers, whose sums may depend on the batch"
        )
    elif invariant is None:
        obstacle = f"needs the Triton kernels on a GPU, and the back end here is {backend.name}"
    else:
        return invariant
    if exact:
        raise InputError(f"--exact {obstacle}. Leave it out.")
    logger.info("Near-ties can change the text: --exact %s.", obstacle)
    # On a CPU the invariant matmuls are also the fastest, and remove most of the rounding that varies.
    return invariant if invariant and not backend.capturable else backend
