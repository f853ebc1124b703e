"""The stages that gpu_check.py runs, one to a process. Each prints figures, and says if it passed."""

import argparse
import copy
import gc
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, starmap
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch import Tensor

from benchmarks.scripted_models import script
from specrl.engine.builtin.engine import BuiltinEngine
from specrl.engine.builtin.pages import pages_for
from specrl.engine.config import MTP, EngineConfig
from specrl.engine.core.observation import Priors
from specrl.engine.core.record import StepRecord
from specrl.engine.core.settings import Setting
from specrl.engine.load import load_engine
from specrl.engine.models.checkpoints import load_config, random_model
from specrl.engine.models.clock import Stopwatch
from specrl.engine.models.decoder import Decoder
from specrl.engine.models.device import hardware_name
from specrl.engine.models.device_state import DeviceState
from specrl.engine.models.graphs import runner_for
from specrl.engine.models.runner import Segments
from specrl.engine.models.texts import Texts
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.gpu import matmul
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.layout import RaggedBatch
from specrl.kernels.noise import noise_keys
from specrl.kernels.paging import PAGE_SIZE
from specrl.kernels.reference import Backend

MIN_ROOFLINE_SHARE = 0.8  # the targets, for an H100
MAX_VERIFY_RATIO = 1.1
VERIFY_TOKENS = 8
KERNEL_TOLERANCE = 0.03  # of the largest output: a few bfloat16 roundings
LOGITS_TOLERANCE = 2.0  # times the error of transformers itself in 16 bits, both against float32
CHECKED_LAYERS = 4  # so that a float32 copy fits beside the others
GREEDY = SamplingParams(10**6, ignore_eos=True)
NUCLEUS = replace(GREEDY, temperature=0.7, top_p=0.9, seed=0)


@dataclass(frozen=True)
class Scale:
    target: str
    draft: str
    hybrid: str  # with recurrent layers and a prediction head
    experts: str
    device: torch.device
    dtype: torch.dtype
    copy_bytes: int
    repeats: int
    attention_cases: tuple[tuple[int, int, int], ...]  # sequences, new tokens in each, context
    prompt_tokens: int
    long_prompt_tokens: int
    steps: int  # behind each figure
    batch_sizes: tuple[int, ...]
    depth: int
    tiles: tuple[matmul.Tile, ...]

    @property
    def backend(self) -> TritonBackend:
        return TritonBackend(self.device, self.dtype)


FULL = Scale(
    target="llama-8b",
    draft="llama-1b",
    hybrid="qwen3.5-27b",
    experts="qwen3-30b-a3b",
    device=torch.device("cuda", 0),
    dtype=torch.bfloat16,
    copy_bytes=2**30,
    repeats=20,
    attention_cases=((1, 1, 512), (1, 8, 512), (1, 1, 8000), (1, 8, 8000), (256, 5, 512), (1, 256, 2048)),
    prompt_tokens=128,
    long_prompt_tokens=4000,
    steps=40,
    batch_sizes=(1, 32, 256),
    depth=4,
    tiles=tuple(starmap(matmul.Tile, product((16, 64), (32, 64, 128), (128, 256), (4,), (4, 6)))),
)
SMOKE = Scale(
    target="tiny-target",
    draft="tiny-draft",
    hybrid="tiny-hybrid",
    experts="tiny-experts",
    device=torch.device("cpu"),
    dtype=torch.float16,  # the interpreter has no bfloat16
    copy_bytes=2**24,
    repeats=1,
    attention_cases=((2, 3, 150),),
    prompt_tokens=4,
    long_prompt_tokens=20,
    steps=2,
    batch_sizes=(2,),
    depth=2,
    tiles=tuple(matmul.TILES.values())[:1],
)


def seconds_per_call(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median of three runs of back-to-back calls, after one call to warm up."""
    call()
    watch = Stopwatch(device)
    for _ in range(3):
        for _ in range(repeats):
            call()
        watch.mark()
    return median(watch.laps()) / repeats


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
    table = torch.randperm(sequences * pages_for(context)).view(sequences, -1)
    positions = torch.arange(context - new, context).expand(sequences, new)
    places = table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
    starts, lengths = new * torch.arange(sequences + 1), torch.full((sequences,), context)
    arrays = (positions.flatten(), places.flatten(), starts, lengths, table)
    return RaggedBatch(*(array.to(device, torch.int32) for array in arrays), new)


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
    keys = noise_keys(torch.tensor(1), torch.arange(tokens)).to(device)
    yield "sample", f"{label}, greedy", (logits, None)
    yield "sample", f"{label}, with noise", (logits, keys)
    for name, top_k, top_p in (("top-k", 50, 1.0), ("top-p", 0, 0.9)):
        limits = (torch.full((tokens,), value, device=device) for value in (top_k, top_p))
        yield "keep_likeliest", f"{label}, {name}", (4 * logits.float(), *limits)


def _call(backend: Backend, method: str, *arguments: Any) -> Any:
    if method != "keep_likeliest":
        return getattr(backend, method)(*arguments)
    scores = arguments[0].clone()  # it works in place
    backend.keep_likeliest(scores, *arguments[1:])
    return scores.softmax(-1)


def _error(actual: Tensor | tuple[Tensor, ...], expected: Tensor | tuple[Tensor, ...]) -> float:
    """The largest difference, relative to the largest output. Integers must be equal."""
    if isinstance(actual, tuple) or isinstance(expected, tuple):
        return float(np.max([_error(*pair) for pair in zip(actual, expected, strict=True)]))
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else np.inf
    return float((actual.float() - expected.float()).abs().max() / expected.abs().max())


def kernels(scale: Scale) -> bool:
    device, backends = scale.device, (scale.backend, Backend(scale.device, scale.dtype))
    print(f"{'Kernel, in microseconds':<52}{'reference':>10}{'Triton':>10}{'in a graph':>12}{'error':>10}")
    all_agree = True
    for method, label, arguments in kernel_cases(scale, device):
        ours, reference = (partial(_call, backend, method, *arguments) for backend in backends)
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


def logits(scale: Scale) -> bool:
    """A prompt, then a draft, then one token, through the cache and the graphs, against transformers."""
    all_agree, length = True, scale.long_prompt_tokens // 4 + VERIFY_TOKENS + 1
    for name in (scale.target, scale.draft, scale.hybrid, scale.experts):
        config = load_config(name, random_weights=True)
        config.num_hidden_layers = layers = min(config.num_hidden_layers, CHECKED_LAYERS)
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
        source, text = random_model(config, scale.device), torch.randint(config.vocab_size, (1, length))
        for parameter in source.parameters():
            parameter.data = parameter.data.to(scale.dtype)
        wanted = {"input_ids": text.to(scale.device), "logits_to_keep": VERIFY_TOKENS + 1}
        truth = copy.deepcopy(source).float()(**wanted).logits[0]
        allowed = LOGITS_TOLERANCE * _error(source(**wanted).logits[0], truth)
        for backend in (scale.backend, scale.backend.batch_invariant()):
            texts, slot = Texts(DeviceState(backend), 1, length), np.zeros(1, np.int64)
            runner = runner_for(
                Decoder(copy.deepcopy(source), backend, length), texts, pages_for(length), VERIFY_TOKENS
            )
            texts.start(0, text[0].numpy())
            runner.pages.reserve(slot, slot + length)
            passes = ((length - VERIFY_TOKENS - 1, 0), (VERIFY_TOKENS, VERIFY_TOKENS), (1, 1))
            ours = [
                runner.forward(Segments(slot, slot + new, slot + rows)).logits.clone() for new, rows in passes
            ]
            error = _error(torch.cat(ours), truth)
            all_agree &= error <= allowed
            print(f"{name}, {backend.name}: error {error:.1e}, against {allowed:.1e} allowed")
    return all_agree


def engine_for(
    scale: Scale, batch_size: int, *, is_scripted: bool = True, exact: bool = True
) -> BuiltinEngine:
    """If scripted, each pass runs in full but its tokens are replaced, so that 75% of draft tokens hit."""
    gc.collect()  # frees the previous engine
    started, each = time.perf_counter(), scale.prompt_tokens + (scale.steps + 2) * VERIFY_TOKENS
    config = EngineConfig(
        scale.target,
        scale.draft,
        max_batch_size=batch_size + 1,
        max_model_len=each + scale.long_prompt_tokens,
        kv_cache_tokens=(batch_size + 2) * (each + 2 * PAGE_SIZE) + scale.long_prompt_tokens + 2 * PAGE_SIZE,
        exact=exact,
        random_weights=True,
    )
    engine = load_engine(config, scale.backend)
    if is_scripted:
        script(engine.target.model, is_drafter=False, is_free=False)
        script(engine.drafter.runner.model, is_drafter=True, is_free=False)
    engine.warm_up()
    engine.share_prompts(False)
    print(
        f"{scale.target} with {scale.draft}, {scale.dtype}: loaded in {time.perf_counter() - started:.0f} s"
    )
    return engine


def submit_batch(
    engine: BuiltinEngine, scale: Scale, prompts: range, params: SamplingParams = GREEDY
) -> None:
    """Starts a new batch. Its prompts differ in length, so that the scripted hits do not coincide."""
    engine.reset()
    for index in prompts:
        length = scale.prompt_tokens - index % (scale.prompt_tokens // 2)
        engine.submit(Request(np.random.default_rng(index).integers(256, size=length).tolist(), params))
    engine.fill()


def run_steps(
    engine: BuiltinEngine, scale: Scale, size: int, setting: Setting, params: SamplingParams = GREEDY
) -> list[StepRecord]:
    """A batch's step records, without the first, in which the drafter reads the prompts."""
    submit_batch(engine, scale, range(size), params)
    return [engine.advance(Rule({1: setting})) for _ in range(1 + scale.steps)][1:]


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def steps(scale: Scale) -> bool:
    print(f"{hardware_name(scale.device)}, torch {torch.__version__}, triton {triton.__version__}")
    bandwidth = copy_bandwidth(scale, scale.device)
    print(f"Copy bandwidth   {bandwidth / 1e9:8.0f} GB/s")
    _print_steps(engine_for(scale, 1), scale, bandwidth)
    return True


def _print_steps(engine: BuiltinEngine, scale: Scale, bandwidth: float) -> None:
    model, plain = engine.target.model, run_steps(engine, scale, 1, Setting())
    roofline = (model.shape.weight_bytes + scale.prompt_tokens * model.page_bytes / PAGE_SIZE) / bandwidth
    step = median(record.seconds for record in plain)
    print(f"Roofline         {1e3 * roofline:8.2f} ms  weights and cache at the copy bandwidth")
    print(
        f"Plain step       {1e3 * step:8.2f} ms  {roofline / step:.0%} of the roofline "
        f"(target {MIN_ROOFLINE_SHARE:.0%}: {_verdict(roofline / step >= MIN_ROOFLINE_SHARE)})"
    )
    deep = run_steps(engine, scale, 1, Setting(VERIFY_TOKENS - 1))
    verify = median(record.seconds - record.draft_seconds for record in deep)
    print(
        f"Verify {VERIFY_TOKENS} tokens  {1e3 * verify:8.2f} ms  {verify / step:.2f} times the plain step "
        f"(target {MAX_VERIFY_RATIO}: {_verdict(verify / step <= MAX_VERIFY_RATIO)})"
    )
    print(f"Draft round      {1e3 * median(r.draft_seconds for r in deep) / (VERIFY_TOKENS - 1):8.2f} ms")


def hybrid(scale: Scale) -> bool:
    """Qwen3.5 with its prediction head: the figures of `steps`, and that drafts change no token."""
    scale = replace(scale, target=scale.hybrid, draft=MTP)
    engine = engine_for(scale, size := min(8, max(scale.batch_sizes)), is_scripted=False)
    _print_steps(engine, scale, copy_bandwidth(scale, scale.device))
    flips, tokens = _flips(engine, replace(scale, steps=min(scale.steps, 16)), size)
    print(f"{flips} of {tokens} tokens flipped")
    return flips == 0


def tiles(scale: Scale) -> bool:
    """The time of one layer's matmuls with each tile, as JSON lines, the fastest first."""
    config, times = load_config(scale.target, random_weights=True), []
    width, inner, backend = config.hidden_size, config.intermediate_size, scale.backend.batch_invariant()
    randn = partial(torch.randn, dtype=scale.dtype, device=scale.device)
    # Several layers, so that none stays in the second-level cache.
    layers = [[backend.pack(randn(size)) for size in ((2 * inner, width), (width, inner))] for _ in range(2)]

    def run(x: Tensor) -> None:
        for gate_up, down in layers:
            down.in_parts(gate_up.gated(x))

    timed = replayed_seconds if scale.device.type == "cuda" else seconds_per_call
    for tile in scale.tiles:
        with patch.object(matmul, "TILES", {np.inf: tile}), suppress(triton.OutOfResources):
            passes = (partial(run, randn(rows, width)) for rows in (VERIFY_TOKENS, 4 * scale.prompt_tokens))
            times.append((*(timed(one, scale.device, scale.repeats) / len(layers) for one in passes), tile))
    for narrow, wide, tile in sorted(times):
        bandwidth = sum(linear.nbytes for linear in layers[0]) / narrow / 1e9
        print(json.dumps(tile._asdict() | {"narrow_gb_per_second": round(bandwidth), "wide_ms": 1e3 * wide}))
    return bool(times)


def memory(scale: Scale) -> bool:
    """A step that runs out of memory loses only its own requests, and the engine goes on."""
    engine, hoard = engine_for(replace(scale, target=scale.draft), 1, is_scripted=False), []
    before = [step.outputs[0].token_ids for step in run_steps(engine, scale, 1, Setting())]
    if scale.device.type == "cuda":
        with suppress(torch.OutOfMemoryError):
            while True:
                hoard.append(torch.empty(2**24, dtype=torch.uint8, device=scale.device))
        try:
            engine.submit(
                Request([1] * scale.long_prompt_tokens, replace(GREEDY, logprobs=1, prompt_logprobs=True))
            )
            engine.fill()
        except torch.OutOfMemoryError:
            print("A prompt ran out of memory, as it was meant to.")
        else:
            return False
    hoard.clear()
    engine.recover()
    engine.self_test()
    return before == [step.outputs[0].token_ids for step in run_steps(engine, scale, 1, Setting())]


def load(scale: Scale) -> bool:
    engine, depth = engine_for(scale, max(scale.batch_sizes)), scale.depth
    if scale.device.type == "cuda":  # the interpreter would take an hour
        engine.adopt(Priors(engine.profile(10)))
    print(f"Knee: {engine.priors.costs.target.knee_tokens} tokens. SYNTHETIC: real timings, scripted hits")
    print(f"{'Batch':>5}  {'':<24}{'tokens/s':>10}{'step ms':>10}{'draft':>8}{'verify':>8}{'other':>8}")
    for size in scale.batch_sizes:
        for name, setting, params in (
            ("plain", Setting(), GREEDY),
            (f"depth {depth}", Setting(depth), GREEDY),
            ("with top-p", Setting(depth), NUCLEUS),
            ("with a threshold", Setting(depth, threshold=0.3), GREEDY),
            ("with threshold and trim", Setting(depth, threshold=0.3, trim=True), GREEDY),
        ):
            records = run_steps(engine, scale, size, setting, params)
            rate = sum(r.delivered.sum() for r in records) / sum(r.seconds for r in records)
            parts = [(r.seconds, r.draft_seconds, r.pass_seconds, r.other_seconds) for r in records]
            times = "{:10.2f}{:8.2f}{:8.2f}{:8.2f}".format(*1e3 * np.median(parts, axis=0))
            print(f"{size:5}  {name:<24}{rate:10.1f}{times}")
    for size in (0, *scale.batch_sizes):
        submit_batch(engine, scale, range(size))
        engine.submit(Request([1] * scale.long_prompt_tokens))
        records = []
        while len(engine.observe().arrays.waiting):
            records.append(engine.advance(OFF))
        seconds = sum(record.seconds for record in records)
        print(
            f"A prompt of {scale.long_prompt_tokens} beside {size} sequences: {len(records)} steps of "
            f"{1e3 * seconds / len(records):.1f} ms, {scale.long_prompt_tokens / seconds:.0f} tokens/s"
        )
    return True


def _flips(engine: BuiltinEngine, scale: Scale, size: int) -> tuple[int, int]:
    """How many texts drafted in a batch differ from plain decoding's at batch 1, and the tokens compared."""

    def texts(prompts: range, setting: Setting) -> list[list[int]]:
        submit_batch(engine, scale, prompts)
        outputs = [engine.advance(Rule({1: setting})).outputs for _ in range(scale.steps)]
        return [[token for step in own for token in step.token_ids] for own in zip(*outputs, strict=True)]

    together = texts(range(size), Setting(scale.depth, lookup_from=1, lookup_depth=scale.depth))
    alone = [texts(range(index, index + 1), Setting())[0] for index in range(size)]
    agrees = np.cumprod(
        [np.equal(own, other[: len(own)]) for own, other in zip(alone, together, strict=True)], 1
    )
    flips = int((agrees[:, -1] == 0).sum())
    return flips, int(agrees.sum()) + flips


def exact(scale: Scale) -> bool:
    """The cost of `--exact`, and flipped tokens. Random weights meet more near-ties than trained ones."""
    seconds, flips, sizes = {}, 0, sorted({1, min(32, max(scale.batch_sizes))})
    for is_exact in (False, True):
        engine = engine_for(scale, sizes[-1], is_scripted=False, exact=is_exact)
        for size in sizes:
            seconds[size, is_exact] = median(
                record.seconds for record in run_steps(engine, scale, size, Setting())
            )
            print(f"Plain step at batch {size}: {1e3 * seconds[size, is_exact]:.2f} ms")
        flips, tokens = _flips(engine, scale, sizes[-1])
        print(f"With {'--exact' if is_exact else '--no-exact'}, {flips} of {tokens} tokens flipped")
        del engine
    for size in sizes:
        print(f"--exact at batch {size}: {seconds[size, True] / seconds[size, False]:.2f} times as long")
    return flips == 0


if __name__ == "__main__":
    stages = {stage.__name__: stage for stage in (steps, load, exact, kernels, logits, hybrid, tiles, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        sys.exit(not stages[options.stage](SMOKE if options.smoke else FULL))
