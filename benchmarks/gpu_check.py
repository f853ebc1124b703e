"""Checks and times the GPU path on random weights of real shapes, with no network.

Fails if a kernel disagrees with its reference or training fails. A missed speed target is only reported.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

if "--smoke" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

import numpy as np
import torch
import triton
from torch import Tensor

from specrl.engine.builtin import BuiltinEngine
from specrl.engine.clock import Stopwatch
from specrl.engine.config import EngineConfig
from specrl.engine.control.record import StepRecord
from specrl.engine.control.rules import Rule, Setting
from specrl.engine.hardware import hardware_name
from specrl.engine.load import load_engine
from specrl.engine.models.checkpoints import load_config
from specrl.engine.models.runner import Segment, pack_segments, to_device
from specrl.engine.pages import pages_for
from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.layout import PAGE_SIZE, RaggedBatch
from specrl.kernels.noise import noise_key
from specrl.kernels.reference import Backend

MIN_ROOFLINE_SHARE = 0.7  # the targets, for an H100
MAX_VERIFY_RATIO = 1.1
VERIFY_TOKENS = 8
KERNEL_TOLERANCE = 0.03  # of the largest output: a few bfloat16 roundings
HIT_RATE = 0.75  # about what a small model of the target's family achieves on chat
TRAINING_GRACE_SECONDS = 150  # for loading, capturing and exporting


@dataclass(frozen=True)
class Scale:
    target: str
    draft: str
    device: str
    dtype: torch.dtype
    copy_bytes: int
    repeats: int
    attention_cases: tuple[tuple[int, int, int], ...]  # sequences, new tokens in each, context
    prompt_tokens: int
    output_tokens: int
    batch_sizes: tuple[int, ...]
    depths: tuple[int, ...]
    training_minutes: float


FULL = Scale(
    target="llama-8b",
    draft="llama-1b",
    device="cuda",
    dtype=torch.bfloat16,
    copy_bytes=2**30,
    repeats=20,
    attention_cases=((1, 1, 512), (1, 8, 512), (1, 1, 8000), (1, 8, 8000), (32, 4, 2048), (1, 256, 2048)),
    prompt_tokens=256,
    output_tokens=192,
    batch_sizes=(1, 8, 32),
    depths=(2, 4, 7),
    training_minutes=1,
)
SMOKE = Scale(
    target="tiny-target",
    draft="tiny-draft",
    device="cpu",
    dtype=torch.float32,
    copy_bytes=2**24,
    repeats=1,
    attention_cases=((2, 3, 150),),
    prompt_tokens=4,
    output_tokens=9,
    batch_sizes=(2,),
    depths=(2,),
    training_minutes=0.2,
)


def seconds_per_call(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median of three runs of back-to-back calls, after one call to warm up."""
    call()
    watch = Stopwatch(device)
    for _ in range(3):
        for _ in range(repeats):
            call()
        watch.mark()
    return median(watch.laps()[:3]) / repeats


def replayed_seconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The device's time alone, as inside a step: a small kernel runs faster than it can be launched."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return seconds_per_call(graph.replay, device, 3) / repeats


def copy_bandwidth(scale: Scale, device: torch.device) -> float:
    """Bytes a second, counting those read and those written."""
    source, copy = torch.randint(256, (2, scale.copy_bytes), dtype=torch.uint8, device=device)
    return 2 * scale.copy_bytes / seconds_per_call(lambda: copy.copy_(source), device, scale.repeats)


def _batch(sequences: int, new: int, context: int, device: torch.device) -> RaggedBatch:
    tables = torch.randperm(sequences * pages_for(context)).view(sequences, -1).tolist()
    host = pack_segments([Segment(context - new, new, pages, 0) for pages in tables])
    positions, slots, starts, lengths, table = (to_device(array, device) for array in host[:5])
    return RaggedBatch(positions, slots, starts, lengths, table, new)


def kernel_cases(scale: Scale, device: torch.device) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    """A back-end method, a label and its arguments, at the target's shapes."""
    config = load_config(scale.target, random_weights=True)
    heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    randn = partial(torch.randn, dtype=scale.dtype, device=device)
    tokens, label = VERIFY_TOKENS, f"{VERIFY_TOKENS} tokens"

    x, residual = randn(2, tokens, config.hidden_size)
    yield "add_rms_norm", label, (x, residual, randn(config.hidden_size), config.rms_norm_eps)
    yield "gated_activation", label, (randn(tokens, 2 * config.intermediate_size),)
    qkv = randn(tokens, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], dim=1)
    angles, cache = randn(PAGE_SIZE, head_dim // 2).float(), randn(2, 1, kv_heads, PAGE_SIZE, head_dim)
    batch = _batch(1, tokens, PAGE_SIZE, device)
    yield "rotate_and_store", label, (*qkv, angles.cos(), angles.sin(), *cache, batch)
    for sequences, new, context in scale.attention_cases:
        cache = randn(2, sequences * pages_for(context), kv_heads, PAGE_SIZE, head_dim)
        q, batch = randn(sequences * new, heads, head_dim), _batch(sequences, new, context, device)
        yield (
            "attention",
            f"{sequences} x {new} tokens, context {context}",
            (q, *cache, batch, head_dim**-0.5),
        )
    logits = randn(tokens, config.vocab_size)
    keys = to_device([noise_key(0, 0, position) for position in range(tokens)], device)
    yield "sample", f"{label}, greedy", (logits, None)
    yield "sample", f"{label}, with noise", (logits, keys)
    fed, sampled, starts = list(range(tokens)), [1, 2, 3] + [0] * (tokens - 3), [0, tokens]
    yield "accepted_lengths", label, tuple(to_device(values, device) for values in (fed, sampled, starts))


def _error(actual: Tensor | tuple[Tensor, ...], expected: Tensor | tuple[Tensor, ...]) -> float:
    """The largest difference, relative to the largest output. Integers must be equal."""
    if isinstance(actual, tuple) or isinstance(expected, tuple):
        return float(np.max([_error(*pair) for pair in zip(actual, expected, strict=True)]))
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else np.inf
    return float((actual.float() - expected.float()).abs().max() / expected.abs().max())


def check_kernels(scale: Scale, device: torch.device) -> bool:
    backends = TritonBackend(device, scale.dtype), Backend(device, scale.dtype)
    print(f"\n{'Kernel, in microseconds':<52}{'reference':>10}{'Triton':>10}{'in a graph':>12}{'error':>10}")
    all_agree = True
    for method, label, arguments in kernel_cases(scale, device):
        ours, reference = (partial(getattr(backend, method), *arguments) for backend in backends)
        error = _error(ours(), reference())
        agrees = error <= KERNEL_TOLERANCE
        all_agree &= agrees
        eager = "".join(
            f"{1e6 * seconds_per_call(call, device, scale.repeats):10.1f}" for call in (reference, ours)
        )
        replayed = (
            f"{1e6 * replayed_seconds(ours, device, scale.repeats):.1f}" if device.type == "cuda" else "-"
        )
        print(f"{method + ', ' + label:<52}{eager}{replayed:>12}{error:10.1e}{'' if agrees else '  WRONG'}")
    return all_agree


def play(engine: BuiltinEngine, scale: Scale, batch_size: int, depth: int) -> list[StepRecord]:
    """Steps at a full batch, until a text ends. Every depth meets the same prompts and the same hits."""
    generator = np.random.default_rng(0)
    prompts = generator.integers(256, size=(batch_size, scale.prompt_tokens)).tolist()
    params = SamplingParams(max_tokens=scale.output_tokens, ignore_eos=True)
    hits = {
        engine.submit(Request(prompt, params)): generator.random(scale.output_tokens) < HIT_RATE
        for prompt in prompts
    }
    engine.forced_hits = lambda request_id, position: bool(hits[request_id][position])
    rule, records = Rule({1: Setting(depth)}), []
    while engine.num_requests == batch_size:
        if record := engine.advance(rule, fill=True):
            records.append(record)
    engine.reset()
    return records


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def report_steps(engine: BuiltinEngine, scale: Scale, bandwidth: float) -> None:
    plain, deep = (play(engine, scale, 1, depth) for depth in (0, VERIFY_TOKENS - 1))
    deep = [record for record in deep if record.used[0] == VERIFY_TOKENS - 1]
    model, context = engine.target.model, scale.prompt_tokens + scale.output_tokens // 2
    roofline = (model.shape.weight_bytes + context * model.page_bytes / PAGE_SIZE) / bandwidth
    step, verify = median(r.seconds for r in plain), median(r.verify_seconds for r in deep)
    # Both sides of the ratio leave out the host's work before and after the pass.
    share, ratio = roofline / step, verify / median(r.verify_seconds for r in plain)
    draft = median(record.draft_seconds for record in deep) / (VERIFY_TOKENS - 1)
    print(f"\nBatch 1, context about {context}, medians")
    print(f"Roofline         {1e3 * roofline:8.2f} ms  weights and cache at the copy bandwidth")
    print(
        f"Plain step       {1e3 * step:8.2f} ms  {share:.0%} of the roofline "
        f"(target {MIN_ROOFLINE_SHARE:.0%}: {_verdict(share >= MIN_ROOFLINE_SHARE)})"
    )
    print(
        f"Verify {VERIFY_TOKENS} tokens  {1e3 * verify:8.2f} ms  {ratio:.2f} times one token "
        f"(target {MAX_VERIFY_RATIO}: {_verdict(ratio <= MAX_VERIFY_RATIO)})"
    )
    print(f"Draft one token  {1e3 * draft:8.2f} ms")


def report_speculation(engine: BuiltinEngine, scale: Scale) -> None:
    def tokens_per_second(batch_size: int, depth: int) -> float:
        records = play(engine, scale, batch_size, depth)
        return float(sum(r.delivered.sum() for r in records) / sum(r.seconds for r in records))

    print(f"\nSYNTHETIC: real timings, but each draft token is a hit by a recorded {HIT_RATE:.0%} coin toss")
    print(f"{'Batch':>5}{'plain tokens/s':>16}" + "".join(f"{f'fixed:{d}':>10}" for d in scale.depths))
    for size in scale.batch_sizes:
        plain = tokens_per_second(size, 0)
        speed_ups = "".join(f"{tokens_per_second(size, depth) / plain:9.2f}x" for depth in scale.depths)
        print(f"{size:5}{plain:16.1f}{speed_ups}")


def check_training(scale: Scale) -> bool:
    print(f"\nLive PPO for {60 * scale.training_minutes:.0f} seconds", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "specrl", "train", "--live-only", "--random-weights"]
        command += ["--target", scale.target, "--draft", scale.draft, "--device", scale.device]
        command += ["--minutes", str(scale.training_minutes), "--out", folder]
        try:
            subprocess.run(
                command,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                timeout=60 * scale.training_minutes + TRAINING_GRACE_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError as error:
            print(error, file=sys.stderr)
            return False
        return os.path.exists(os.path.join(folder, "policy.safetensors"))


def measure(scale: Scale) -> bool:
    """Prints the tables; returns whether the kernels agree with their references."""
    device = torch.device(scale.device)
    torch.manual_seed(0)
    print(f"{hardware_name(device)}, torch {torch.__version__}, triton {triton.__version__}")
    print(f"{scale.target} with {scale.draft}, random weights, {scale.dtype}")
    bandwidth = copy_bandwidth(scale, device)
    print(f"Copy bandwidth {bandwidth / 1e9:.0f} GB/s")
    kernels_agree = check_kernels(scale, device)
    config = EngineConfig(
        scale.target,
        scale.draft,
        max_batch_size=max(scale.batch_sizes),
        max_model_len=2 * (scale.prompt_tokens + scale.output_tokens),
        random_weights=True,
    )
    engine = load_engine(config, TritonBackend(device, scale.dtype))
    report_steps(engine, scale, bandwidth)
    report_speculation(engine, scale)
    return kernels_agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--smoke", action="store_true", help="tiny models on the CPU, to test this script")
    parser.add_argument("--skip-training", action="store_true", help="leave out the live PPO")
    options = parser.parse_args()
    if options.smoke:
        print("Smoke run under Triton's interpreter: the timings mean nothing.")
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device here. Add --smoke to try the script on the CPU.")
    scale = SMOKE if options.smoke else FULL
    results = {"Kernels": measure(scale)}
    if not options.skip_training:
        gc.collect()
        torch.cuda.empty_cache()  # the trainer loads its own models
        results["Training"] = check_training(scale)
    print("\n" + ", ".join(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in results.items()))
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
