"""How many pages the cache gets. The measurement on a GPU has run only against mocked counters."""

import gc
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from specrl.engine.builtin.engine import GPU_PREFILL_TOKENS, BuiltinEngine
from specrl.engine.builtin.pages import pages_for
from specrl.engine.config import EngineConfig
from specrl.engine.core.plan import Plan
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.errors import InputError
from specrl.engine.models.device import free_bytes, require_memory
from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.paging import PAGE_SIZE

# Of the memory left for it. A GPU's allocator fragments; a CPU's passes and neighbours are not measured.
CACHE_SHARE = {"cpu": 0.6, "cuda": 0.95}
LEAST_PAGES = 16
SNAPSHOT_SHARE, SNAPSHOTS = 0.25, (4, 256)  # of the pages' memory; the fewest and the most
SHORT_PROMPT = 3  # equal tokens, so that lookup has a match
# Each of these settings takes copies of the logits.
COSTLIEST = SamplingParams(
    max_tokens=2**20,
    temperature=1,
    top_k=50,
    top_p=0.9,
    seed=0,
    ignore_eos=True,
    frequency_penalty=0.1,
    logprobs=20,
)

Assemble = Callable[[int, int], BuiltinEngine]  # from the pages of its cache, and its batch size


class CacheUnits(NamedTuple):
    """Of the target and the drafter together."""

    page_bytes: int
    state_bytes: int  # of one sequence, in recurrent layers
    slots: int  # each of which holds such a state

    def snapshots(self, pages: int) -> int:
        """Saved states, from which a cached prefix can go on."""
        if not self.state_bytes:
            return 0
        return int(np.clip(SNAPSHOT_SHARE * pages * self.page_bytes // self.state_bytes, *SNAPSHOTS))

    def bytes_for(self, pages: int) -> int:
        return pages * self.page_bytes + (self.slots + self.snapshots(pages)) * self.state_bytes


def cache_pages(
    config: EngineConfig, device: torch.device, slots: int, unit: CacheUnits, max_length: int, trial: Assemble
) -> int:
    """The number of KV cache pages. The target and the drafter each get this many."""
    states = f"The recurrent states of {unit.slots} sequences need"
    require_memory(unit.bytes_for(0), device, states, "--max-batch-size")
    if config.kv_cache_tokens:
        pages = config.kv_cache_tokens // PAGE_SIZE
    else:
        room = free_bytes(device)
        if device.type == "cuda":
            room -= _working_bytes(config, device, unit, max_length, trial)
        wanted = range(slots * pages_for(max_length) + 1)
        affordable = bisect_right(wanted, int(CACHE_SHARE[device.type] * room), key=unit.bytes_for) - 1
        pages = min(wanted[-1], max(affordable, LEAST_PAGES))
    require_memory(unit.bytes_for(pages), device, f"A cache of {pages * PAGE_SIZE} tokens needs")
    return pages


def _working_bytes(
    config: EngineConfig, device: torch.device, unit: CacheUnits, max_length: int, trial: Assemble
) -> int:
    """GPU memory used beyond the weights and the KV cache, measured on a trial engine with a small cache.

    Graphs hold the cache's address, so that engine cannot be kept.
    """
    growth = 2 * (1 + config.max_depth)  # in two steps
    long = max(1, min(GPU_PREFILL_TOKENS + 1, max_length - growth))
    decoding = [min(SHORT_PROMPT, long)] * config.max_batch_size
    reading = [long] * min(-(-GPU_PREFILL_TOKENS // long), config.max_batch_size)
    pages = sum(pages_for(length + growth) + 2 for length in decoding + reading)  # admission wants 2 spare
    before = free_bytes(device)
    try:
        engine = trial(pages, len(decoding + reading))
        engine.warm_up()
        # The driver's count includes the graphs and the kernels' code, which torch's does not.
        held = before - free_bytes(device)
        torch.cuda.reset_peak_memory_stats(device)
        at_rest = torch.cuda.memory_reserved(device)
        _run_largest_steps(engine, decoding, reading)
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"There is too little memory. The weights leave {before / 1e9:.1f} GB of {device}, which does "
            f"not hold the largest pass of {config.max_batch_size} sequences. Lower --max-batch-size or "
            "--max-depth, choose smaller models, or size the cache yourself with --kv-cache-tokens."
        ) from error
    passing = torch.cuda.max_memory_reserved(device) - at_rest
    cache = unit._replace(slots=engine.target.texts.num_slots).bytes_for(pages)
    del engine
    gc.collect()
    return int(held + passing - cache)


def _run_largest_steps(engine: BuiltinEngine, decoding: list[int], reading: list[int]) -> None:
    """A full batch verifies its deepest drafts while prompts of the `reading` lengths are read and scored.

    Lookup drafts first, since it reaches any depth. Then the main drafter catches up on all, and drafts.
    """
    engine.share_prompts(False)
    for length in decoding:
        engine.submit(Request([0] * length, COSTLIEST))
    engine.fill()
    for length in reading:
        engine.submit(Request([0] * length, replace(COSTLIEST, prompt_logprobs=True)))
    for drafter in (LOOKUP, MAIN):
        size = len(seen := engine.observe())
        depths, drafters = np.full(size, engine.max_depth), np.full(size, drafter)
        engine.step(seen, Plan(depths, drafters, np.zeros(size), prefill_budget=GPU_PREFILL_TOKENS))
