"""A pass on the CPU, over the slower of streaming its weights and multiplying at torch's float32 rate.

    python -m benchmarks.roofline [--target MODEL] [--draft MODEL] [--dtype bfloat16]

Each round measures both rates and then every pass, so a ratio compares moments that are seconds apart. Every
token of a pass gets logits, as in verifying a draft.
"""

import argparse
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # as the command line does, before torch loads

import numpy as np
import torch

from specrl.engine.config import DEFAULT_DRAFT, EngineConfig
from specrl.engine.load import load_engine
from specrl.engine.models.runner import Runner, Segments
from specrl.kernels.cpu.huge_pages import empty_on_huge_pages

TOKENS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128)
CONTEXT = 128


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def run_pass(runner: Runner, tokens: int) -> None:
    runner.pages.cached.put(0, CONTEXT)
    runner.texts.lengths[0] = CONTEXT + 1
    runner.forward(Segments(*np.array([[0], [tokens], [tokens]])))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    engine = load_engine(
        EngineConfig(args.target, args.draft, device="cpu", dtype=args.dtype, kv_cache_tokens=2048)
    )
    runners = [engine.target, *([engine.drafter.runner] if engine.drafter else [])]
    shape = engine.target.model.shape
    block = empty_on_huge_pages((1 << 28,), torch.float32).fill_(1)
    x, weight = torch.randn(1024, 2048), torch.randn(2048, 2048)
    rates, rows = [], {tokens: [] for tokens in TOKENS}
    with ExitStack() as stack:
        for runner in runners:  # or passes would read one shared page of zeros
            stack.enter_context(runner.pages.borrowed(1, CONTEXT + TOKENS[-1]))
            runner.cache.keys.zero_(), runner.cache.values.zero_()
        for _ in range(args.rounds):
            for tokens, row in rows.items():
                bandwidth = block.nbytes / seconds_of(block.sum)
                flops = 2 * len(x) * weight.numel() / seconds_of(partial(torch.mm, x, weight))
                bound = max(shape.weight_bytes / bandwidth, 2 * tokens * shape.num_parameters / flops)
                seconds, *drafting = (seconds_of(partial(run_pass, r, tokens)) for r in runners)
                rates.append((bandwidth, flops))
                row.append((1e3 * seconds, 1e3 * sum(drafting), seconds / bound))
    print("{target} with {draft} on {hardware}, {backend}".format(**engine.describe()))
    print("torch: {:.1f} GB/s, {:.0f} GFLOP/s".format(*np.median(rates, 0) / 1e9))
    print("tokens  target ms  draft ms  over the roofline (quartiles)")
    for tokens, row in rows.items():
        low, (target_ms, draft_ms, ratio), high = np.percentile(row, (25, 50, 75), axis=0)
        print(f"{tokens:6}{target_ms:11.1f}{draft_ms:10.1f}  {ratio:.2f} ({low[2]:.2f} to {high[2]:.2f})")


if __name__ == "__main__":
    main()
