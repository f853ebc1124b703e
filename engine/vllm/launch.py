"""Starts vLLM's engine in this process."""

import contextlib
import importlib.util
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from specrl.engine.config import EngineConfig
from specrl.engine.drafters.heads.kinds import head_kind
from specrl.engine.errors import InputError
from specrl.engine.vllm.command import engine_arguments, installed_release, steered_config

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 20.0
LOCKSTEP_SCHEDULER = "specrl.engine.vllm.lockstep.Scheduler"


def prepare_environment(arguments: dict[str, Any]) -> None:
    """Set vLLM's variables, before it is imported. The user's win, except on where the scheduler runs."""
    if importlib.util.find_spec("vllm") is None:
        raise InputError(
            "vLLM is not installed here. Install it with `pip install '.[vllm]'` in a checkout, or see "
            "docs/vllm.md for adding specrl to an environment that has vLLM."
        )
    defaults = {
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    if arguments.get("distributed_executor_backend") != "ray" and arguments.get("nnodes", 1) == 1:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
        if sys.platform == "linux":
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # vLLM's CPU worker calls vars() on every global of every module. The library handle of numba's llvmlite
    # takes `__dict__` for the name of a C function, and what it returns crashes the worker.
    if llvm := sys.modules.get("llvmlite.binding.ffi"):
        llvm.lib._fntab["__dict__"] = {}


def live_arguments(config: EngineConfig) -> dict[str, Any]:
    """vLLM's engine arguments for training and evaluation."""
    about: dict[str, Any] = {
        "target": config.target,
        "draft": config.draft,
        "engine_args": config.engine_args,
        "share_suffix": config.share_suffix,
    }
    about["draft_method"] = head_kind(config.draft)
    release = installed_release()
    given = engine_arguments(about)
    for key, flag in (("model", "--target"), ("max_num_seqs", "--max-batch-size"), ("scheduler_cls", None)):
        if key in given:
            remedy = f"Use {flag}." if flag else "Leave it out."
            raise InputError(f"specrl sets vLLM's {key} itself. {remedy}")
    if config.kv_cache_tokens or config.device.startswith("cuda:"):
        raise InputError(
            "vLLM places the models and sizes the cache. Use CUDA_VISIBLE_DEVICES for --device cuda:N, "
            "and --engine-arg kv_cache_memory_bytes=N for --kv-cache-tokens."
        )
    places = max(config.max_batch_size, config.max_depth + 1)  # a table has at most a depth for each
    arguments = {
        "model": config.target,
        "dtype": config.dtype,
        "max_num_seqs": places,
        "speculative_config": steered_config(about, config.max_depth, places, release),
        "scheduler_cls": LOCKSTEP_SCHEDULER,
        "use_tqdm_on_load": False,
    }
    if config.max_model_len:
        arguments["max_model_len"] = config.max_model_len
    if config.random_weights:
        arguments["load_format"] = "dummy"
    return arguments | given


@contextlib.contextmanager
def _heartbeat() -> Iterator[None]:
    is_over, began = threading.Event(), time.monotonic()

    def beat() -> None:
        while not is_over.wait(HEARTBEAT_SECONDS):
            logger.info("vLLM is still starting, after %.0f s.", time.monotonic() - began)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def start_vllm(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """vLLM's `LLMEngine`, and the scheduler inside it."""
    prepare_environment(arguments)
    with contextlib.redirect_stdout(sys.stderr), _heartbeat():  # stdout is for results
        logger.info("Importing vLLM.")
        from vllm import LLM

        logger.info("Starting vLLM, which loads, compiles and warms up. VLLM_LOGGING_LEVEL=INFO shows each.")
        try:
            engine = LLM(**arguments).llm_engine
        except InputError:
            raise
        except (TypeError, ValueError, OSError, NotImplementedError) as error:
            raise InputError(
                f"vLLM cannot start: {error}\nCheck the models and each --engine-arg."
            ) from error
    return engine, engine.engine_core.engine_core.scheduler


def wait_for_device(worker: Any) -> None:
    """For `collective_rpc`: a step's output comes back before its drafter has run."""
    import torch

    torch.accelerator.synchronize()


def samples_drafts_soundly() -> bool:
    """Whether a started CPU engine verifies drafts at the right temperature.

    For a started CPU engine. Without Triton, vLLM 0.32 verifies drafts at uninitialised temperatures.
    """
    import torch

    try:
        from vllm.v1.sample.rejection_sampler import expand_batch_to_tokens
    except ImportError:
        return True
    spread = expand_batch_to_tokens(torch.tensor([0.75]), torch.tensor([2], dtype=torch.int32), 2)
    return bool((spread == 0.75).all())
