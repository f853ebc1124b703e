"""The built-in engine on the CPU, against its own targets for overhead, scaling and memory."""

import argparse
import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from specrl.api import config_for
from specrl.engine.builtin.engine import BuiltinEngine
from specrl.engine.builtin.pages import pages_for
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Controller
from specrl.engine.costs.peak_rates import measure_peak_rates
from specrl.engine.errors import InputError
from specrl.engine.load import load_engine
from specrl.engine.models.runner import Runner, Segments
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.agent import Network, layer_shapes
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import OFF
from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.cpu.build import load_library
from specrl.kernels.cpu.forms import time_forms, working_forms

CPU = torch.device("cpu")
CONTEXT, BATCH, QUEUE = 128, 32, 100  # the usual ones
CACHE_TOKENS = 2048
SAMPLED = SamplingParams(256, temperature=0.7, top_p=0.9, seed=0, ignore_eos=True)
GREEDY = SamplingParams(256, ignore_eos=True)


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    at_most: float | None = None


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def _runners(engine: BuiltinEngine) -> list[Runner]:
    return [engine.target, *([engine.drafter.runner] if engine.drafter else [])]


@torch.inference_mode()
def _pass_seconds(runner: Runner, context: int, repeats: int) -> float:
    """One token, sampled."""

    def one_token() -> None:
        runner.pages.cached.put(0, context)
        runner.model.backend.sample(runner.forward(Segments(*np.array([[0], [1], [1]]))).logits, None)

    with runner.pages.borrowed(1, context + 1):
        return _median_seconds(one_token, repeats)


def _stand_in_policy(engine: BuiltinEngine) -> Policy:
    """As dear to run as a trained one. It asks the model for depth 3, and leaves the rest to the rule."""
    actions, weights = Actions(engine.max_depth), {}
    for name, shape in layer_shapes(actions).items():
        weights[f"{name}.weight"], weights[f"{name}.bias"] = (
            np.zeros(shape, np.float32),
            np.zeros(shape[0], np.float32),
        )
    weights["batch_head.bias"][np.cumsum(actions.batch_sizes) - 1] = weights["sequence_head.bias"][3] = 1
    return Policy(Network(weights, actions), Priors(engine.profile(8)), engine.max_depth)


def _fill(
    engine: BuiltinEngine, requests: int, params: SamplingParams, max_batch_size: int | None = None
) -> None:
    """Very short prompts: prefill is not measured, and they make the overhead's share its largest."""
    engine.reset(max_batch_size)
    for index in range(requests):
        engine.submit(Request(engine.tokenizer.encode(f"{index % 10}. The"), params))
    engine.fill()


@contextmanager
def _timed_passes(engine: BuiltinEngine) -> Iterator[list[float]]:
    seconds: list[float] = []

    def timed(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def run(*arguments: Any) -> torch.Tensor:
            started = time.perf_counter()
            logits = forward(*arguments)
            seconds.append(time.perf_counter() - started)
            return logits

        return run

    models = [runner.model for runner in _runners(engine)]
    for model in models:
        vars(model)["forward"] = timed(model.forward)
    try:
        yield seconds
    finally:
        for model in models:
            del vars(model)["forward"]


def _overhead(engine: BuiltinEngine, controller: Controller, steps: int) -> tuple[float, float]:
    """Seconds of a step outside the models, and in all."""
    engine.advance(controller)
    with _timed_passes(engine) as passes:
        started = time.perf_counter()
        for _ in range(steps):
            engine.advance(controller)
        seconds = time.perf_counter() - started
    return (seconds - sum(passes)) / steps, seconds / steps


def memory(engine: BuiltinEngine) -> Iterator[Figure]:
    """Writes the whole cache, which also keeps later passes from reading one shared page of zeros."""
    weights = cache = 0
    for runner in _runners(engine):
        weights += runner.model.shape.weight_bytes
        cache += runner.cache.keys.zero_().nbytes + runner.cache.values.zero_().nbytes
    _fill(engine, BATCH, GREEDY)
    engine.advance(OFF)
    engine.reset()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    yield Figure("weights", weights / 1e9, "GB")
    yield Figure("KV cache", cache / 1e9, "GB")
    yield Figure("peak memory", peak / 1e9, "GB", (1.3 * weights + cache) / 1e9 + 1)


def streaming(engine: BuiltinEngine, repeats: int) -> Iterator[Figure]:
    bandwidth = measure_peak_rates(CPU).bandwidth
    yield Figure("memory bandwidth", bandwidth / 1e9, "GB/s")
    for name, runner in zip(("target", "draft"), _runners(engine), strict=False):
        seconds = _pass_seconds(runner, CONTEXT, repeats * (5 if name == "draft" else 1))
        ratio = seconds * bandwidth / runner.model.shape.weight_bytes
        yield Figure(f"{name} step", 1e3 * seconds, "ms")
        yield Figure(
            f"{name} step over streaming its weights", ratio, "times", 2 if name == "draft" else None
        )


def overheads(engine: BuiltinEngine, policy: Policy, repeats: int) -> Iterator[Figure]:
    for size, steps in ((1, 2 * repeats), (BATCH, max(1, repeats // 2))):
        for label, params in (("greedy", GREEDY), ("top-p", SAMPLED)):
            _fill(engine, size, params)
            outside, whole = _overhead(engine, policy, steps)
            yield Figure(
                f"scheduler, sampling and policy: batch {size}, {label}", 100 * outside / whole, "%", 3
            )
    observation = engine.observe()
    seconds = _median_seconds(lambda: policy.decide(observation), 500)
    yield Figure(f"Policy.decide, {len(observation)} sequences", 1e3 * seconds, "ms", 0.3)


def scaling(engine: BuiltinEngine, repeats: int) -> Iterator[Figure]:
    engine.reset()
    far = min(10 * CONTEXT, engine.max_model_len - 1)
    near_seconds, far_seconds = (_pass_seconds(engine.target, n, repeats) for n in (CONTEXT, far))
    near_bytes, far_bytes = (
        engine.target.model.shape.weight_bytes + engine.target.model.page_bytes * pages_for(n)
        for n in (CONTEXT, far)
    )
    yield Figure(f"step at context {far} over {CONTEXT}", far_seconds / near_seconds, "times")
    yield Figure(f"bytes read at context {far} over {CONTEXT}", far_bytes / near_bytes, "times")
    for queue in (QUEUE, 10 * QUEUE):
        _fill(engine, 4 + queue, GREEDY, max_batch_size=4)
        outside, whole = _overhead(engine, OFF, repeats)
        yield Figure(f"step with {queue} waiting", 1e3 * whole, "ms")
        yield Figure("  of which outside the model", 1e3 * outside, "ms")


def matmul_forms() -> Iterator[Figure]:
    seconds = time_forms(working_forms(load_library(), allow_bfloat16=False))
    for name in sorted(seconds, key=seconds.__getitem__):
        yield Figure(f"matmul form {name}, over the fastest", seconds[name] / min(seconds.values()), "times")


def figures(engine: BuiltinEngine, policy: Policy | None, repeats: int) -> Iterator[Figure]:
    yield from memory(engine)  # first: the other measurements allocate memory of their own
    yield from streaming(engine, repeats)
    yield from overheads(engine, policy or _stand_in_policy(engine), repeats)
    yield from scaling(engine, repeats)
    yield from matmul_forms()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="default: the policy's, or specrl's")
    parser.add_argument("--draft")
    parser.add_argument("--policy", help="default: an untrained one")
    parser.add_argument("--repeats", type=int, default=9, choices=range(1, 13), metavar="1..12")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each figure")
    arguments = parser.parse_args()
    policy = Policy.load(arguments.policy) if arguments.policy else None
    settings = {"target": arguments.target, "draft": arguments.draft, "device": "cpu"}
    engine = load_engine(
        config_for(settings | {"kv_cache_tokens": CACHE_TOKENS}, policy.about if policy else None)
    )
    about = engine.describe()
    print(
        json.dumps(about)
        if arguments.json
        else "{target} with {draft} on {hardware}, {backend}".format(**about)
    )
    for figure in figures(engine, policy, arguments.repeats):
        line = f"{figure.name:<52}{figure.value:>9.3f} {figure.unit:<6}"
        if figure.at_most is not None:
            line += f"{'within' if figure.value <= figure.at_most else 'MISSES'} {figure.at_most:.3g}"
        print(json.dumps(figure._asdict()) if arguments.json else line, flush=True)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
