"""specrl's share of a step in vLLM's scheduler, beside vLLM's own. No model runs: its outputs are made up.

    python -m benchmarks.vllm_overhead PROMPTS [--policy FILE] [--requests 256]

Prompts and answers are real text, each of about 1,000 tokens. Requests that end are
replaced, so steps read prompts too. With latency targets, some of the requests wait their turn.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from specrl.engine.config import DEFAULT_DRAFT, DEFAULT_TARGET
from specrl.engine.vllm.command import POLICY_VARIABLE, SCHEDULER, steered_config
from specrl.engine.vllm.launch import prepare_environment

PROMPT_TOKENS, ANSWER_TOKENS, DEPTH = 1000, 1000, 4
WARM_STEPS, STEPS = 100, 400


def made_up_output(kind, names, sampled):
    """vLLM 0.32's class also wants each request's row."""
    has_rows = "req_id_to_index" in getattr(kind, "__dataclass_fields__", ())
    rows = {"req_id_to_index": {name: row for row, name in enumerate(names)}} if has_rows else {}
    return kind(req_ids=names, sampled_token_ids=sampled, **rows)


def cache_group():
    """One layer of full attention, in the terms of vLLM 0.32 or of 0.36."""
    import torch
    from vllm.v1 import kv_cache_interface as cache

    shape = {"block_size": 16, "num_kv_heads": 1, "head_size": 32, "dtype": torch.float32}
    if hasattr(cache, "FullAttentionSpec"):
        return cache.KVCacheGroupSpec(["layer"], cache.FullAttentionSpec(**shape))
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    manager = cache.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return cache.KVCacheGroup({"layer": cache.AttentionSpec(**shape)}, manager, 16)


def without_kernels():
    """vLLM 0.36 checks for Triton as it is configured, though its scheduler needs none."""
    from vllm.config import VllmConfig
    from vllm.platforms import current_platform

    if hasattr(VllmConfig, "use_v2_model_runner"):
        return nullcontext()
    return mock.patch.object(type(current_platform), "check_and_update_config")


def bare_scheduler(blocks, asynchronous=False, **arguments):
    """vLLM's real scheduler for these engine arguments, with `add` and `offer_drafts` for driving it."""
    from vllm import EngineArgs, SamplingParams
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import DraftTokenIds
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    before = dict(os.environ)  # the CPU back end sets LD_PRELOAD and more
    defaults = {"dtype": "float32", "enforce_eager": True, "block_size": 16, "scheduler_cls": SCHEDULER}
    with without_kernels():
        config = EngineArgs(**defaults | arguments).create_engine_config()
    os.environ.clear()
    os.environ.update(before)
    config.scheduler_config.async_scheduling = asynchronous  # which the CPU back end turns off
    config.cache_config.num_gpu_blocks = blocks
    scheduler = config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(blocks, [], [cache_group()]),
        structured_output_manager=StructuredOutputManager(config),
        block_size=16,
    )
    init_none_hash(digest := get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo))
    hasher = get_request_block_hasher(16, digest) if config.cache_config.enable_prefix_caching else None

    def add(name, prompt, max_tokens, priority=0, **targets):
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, extra_args=targets)
        prompt = [1] * prompt if isinstance(prompt, int) else prompt
        request = Request(name, prompt, params, None, priority=priority, block_hasher=hasher)
        scheduler.add_request(request)
        return request

    scheduler.add = add
    scheduler.offer_drafts = lambda names, depth: scheduler.update_draft_token_ids(
        DraftTokenIds(names, [[1] * depth for _ in names])
    )
    return scheduler


def measure(corpus, draft, num_requests, has_targets):
    """Mean milliseconds a step."""
    from vllm.v1.outputs import ModelRunnerOutput

    scheduler = bare_scheduler(
        num_requests * 2 * (PROMPT_TOKENS + ANSWER_TOKENS) // 16,
        model=DEFAULT_TARGET,
        max_num_seqs=num_requests,
        max_num_batched_tokens=8192,
        speculative_config=steered_config({"draft": draft}, DEPTH, num_requests),
    )
    rng, names, starts, ours, whole = random.Random(0), map(str, itertools.count()), {}, [], []

    def timed(call, into):
        def wrapper(*arguments):
            started = time.perf_counter()
            result = call(*arguments)
            into[-1] += 1e3 * (time.perf_counter() - started)
            return result

        return wrapper

    theirs, sizes, serving = [], [], scheduler.serving
    for method in ("schedule", "update"):  # their last argument is vLLM's own part
        call = getattr(serving, method)
        setattr(serving, method, lambda *given, call=call: call(*given[:-1], timed(given[-1], theirs)))
    serving.add = timed(serving.add, ours)
    for step in range(WARM_STEPS + STEPS):
        for tally in (ours, theirs, whole):
            tally.append(0.0)
        for name in itertools.islice(names, num_requests - len(scheduler.requests)):
            start = starts[name] = rng.randrange(len(corpus) - PROMPT_TOKENS - 2 * ANSWER_TOKENS)
            targets = {"slo_ttft": 2.0, "slo_tpot": 0.05} if has_targets and step > WARM_STEPS // 2 else {}
            scheduler.add(
                name,
                corpus[start : start + PROMPT_TOKENS],
                rng.randint(100, 2 * ANSWER_TOKENS - 100),
                **targets,
            )
        output = timed(scheduler.schedule, whole)()
        batch, sampled = [scheduler.requests[name] for name in output.num_scheduled_tokens], []
        for request in batch:
            drafted = len(output.scheduled_spec_decode_tokens.get(request.request_id, ()))
            at = starts[request.request_id] + request.num_tokens
            sampled.append(
                [] if request.is_prefill_chunk else corpus[at : at + 1 + min(rng.randrange(4), drafted)]
            )
        ids = [request.request_id for request in batch]
        result = made_up_output(ModelRunnerOutput, ids, sampled)
        timed(scheduler.update_from_output, whole)(output, result)
        timed(timed(scheduler.offer_drafts, theirs), whole)(ids, output.num_spec_tokens_to_schedule)
        ours[-1] += whole[-1] - theirs[-1]
        sizes.append(len(batch))
    if serving.is_bypassed:
        raise RuntimeError("specrl did not steer to the end.")
    own, added = (statistics.mean(tally[WARM_STEPS:]) for tally in (theirs, ours))
    return {
        "batch": statistics.mean(sizes[WARM_STEPS:]),
        "vllm_ms": own,
        "specrl_ms": added,
        "share": added / own,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--policy")
    parser.add_argument("--requests", type=int, default=256)
    args = parser.parse_args()
    prepare_environment({})
    from specrl.engine.models.checkpoints import load_tokenizer
    from specrl.inputs.prompts import read_prompts

    os.environ[POLICY_VARIABLE] = args.policy or ""
    corpus = load_tokenizer(DEFAULT_TARGET).encode(
        "\n".join(p.text or "" for p in read_prompts(args.prompts))
    )
    for draft, has_targets in itertools.product(("ngram", DEFAULT_DRAFT), (False, True)):
        result = measure(corpus, draft, args.requests, has_targets)
        print(json.dumps({"draft": draft, "has targets": has_targets} | result))


if __name__ == "__main__":
    main()
