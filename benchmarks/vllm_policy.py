"""Throughput of real vLLM with a policy, beside no speculation, fixed depths and the best table.

    python benchmarks/vllm_policy.py POLICY PROMPTS [--minutes 8] [--json]

Two engines start, each in its own process: one without speculation, and one with specrl's scheduler,
whose policy is switched off for the fixed depths. They take turns, in a shuffled order, on the same
prompts. A figure is output tokens over the time of the steps that only decode, with the concurrency held.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from specrl.engine.control.policy import Policy
from specrl.engine.errors import InputError
from specrl.engine.models import checkpoints
from specrl.engine.vllm import command
from specrl.engine.vllm.launch import start_vllm
from specrl.inputs.prompts import read_prompts

PLAIN, POLICY = "no speculation", "policy"
OVERHEAD_REQUESTS, OVERHEAD_STEPS = 32, 200
Results = dict[int, dict[str, list[tuple[int, float]]]]  # concurrency, contender, round: (tokens, seconds)


class Worker:
    """The one vLLM engine of a process."""

    instance: "Worker"

    def __init__(self, arguments: dict[str, Any]) -> None:
        os.dup2(2, 1)  # stdout is for results
        self.engine, self.scheduler = start_vllm(arguments)
        self.names = map(str, itertools.count())
        Worker.instance = self

    def steer(self, table: dict[int, int], with_policy: bool) -> None:
        sizes = range(self.scheduler.scheduler_config.max_num_seqs + 1)
        self.scheduler.dynamic_sd_lookup = [table[max(k for k in table if k <= max(n, 1))] for n in sizes]
        serving = self.scheduler.serving
        serving.is_bypassed = not with_policy
        serving.steering.tracked.clear()

    def submit(self, prompt: list[int], max_tokens: int, **settings: Any) -> str:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        name = next(self.names)
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA, **settings
        )
        self.engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, params)
        return name

    def hold(
        self, prompts: list[list[int]], concurrency: int, tokens: int, max_tokens: int
    ) -> tuple[int, float]:
        supply, delivered, seconds = itertools.cycle(prompts), 0, 0.0
        running: set[str] = set()
        reading: set[str] = set()
        while delivered < tokens:
            reading |= {self.submit(next(supply), max_tokens) for _ in range(concurrency - len(running))}
            running |= reading
            started = time.perf_counter()
            outputs = self.engine.step()
            if not reading:
                seconds += time.perf_counter() - started
                delivered += sum(len(output.outputs[0].token_ids) for output in outputs)
            reading -= {output.request_id for output in outputs}
            running -= {output.request_id for output in outputs if output.finished}
        self.engine.abort_request(list(running))
        for _ in range(self.engine.vllm_config.max_concurrent_batches):  # so that the next run starts idle
            self.engine.step()
        return delivered, seconds

    def fallbacks(self) -> dict[str, int]:
        return dict(self.scheduler.serving.guard.fallbacks)

    def overhead(self, prompts: list[list[int]], depth: int) -> dict[str, float]:
        """Median milliseconds a step. The outputs are made up, so the engine is of no use afterwards."""
        from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

        self.steer({1: depth}, with_policy=True)
        scheduler, rng = self.scheduler, random.Random(0)
        spent = {"policy_ms": [0.0], "added_ms": [0.0]}

        def timed(call: Callable[..., Any], key: str) -> Callable[..., Any]:
            def wrapper(*arguments: Any) -> Any:
                started = time.perf_counter()
                result = call(*arguments)
                spent[key][-1] += 1e3 * (time.perf_counter() - started)
                return result

            return wrapper

        scheduler.serving.guard.decide = timed(scheduler.serving.guard.decide, "policy_ms")
        scheduler.serving._safely = timed(scheduler.serving._safely, "added_ms")  # all of specrl's work
        for prompt in itertools.islice(itertools.cycle(prompts), OVERHEAD_REQUESTS):
            self.submit(prompt[-32:], 4 * OVERHEAD_STEPS, ignore_eos=True)
        for _ in range(OVERHEAD_STEPS):
            output = scheduler.schedule()
            names, drafts = list(output.num_scheduled_tokens), output.scheduled_spec_decode_tokens
            sampled = [
                []
                if scheduler.requests[name].is_prefill_chunk
                else rng.choices(prompts[0], k=1 + min(rng.randrange(3), len(drafts.get(name, ()))))
                for name in names
            ]
            rows = {name: row for row, name in enumerate(names)}
            scheduler.update_from_output(output, ModelRunnerOutput(names, rows, sampled))
            if not scheduler.scheduler_config.async_scheduling:
                scheduler.update_draft_token_ids(DraftTokenIds(names, [[0] * depth for _ in names]))
            for values in spent.values():
                values.append(0.0)
        if scheduler.serving.is_bypassed or len(scheduler.running) != OVERHEAD_REQUESTS:
            raise RuntimeError("The scheduler did not steer all of its requests to the end.")
        return {key: statistics.median(values) for key, values in spent.items()}


def in_worker(method: str, *arguments: Any) -> Any:
    return getattr(Worker.instance, method)(*arguments)


def call(process: ProcessPoolExecutor, method: str, *arguments: Any) -> Any:
    return process.submit(in_worker, method, *arguments).result()


def encode(path: Path, target: str) -> list[list[int]]:
    tokenizer = checkpoints.load_tokenizer(target, None)
    prompts = [
        tokenizer.encode_chat(p.messages) if p.messages else tokenizer.encode_prompt(p.text or "", raw=p.raw)
        for p in read_prompts(path)
        if not p.error
    ]
    random.Random(0).shuffle(prompts)
    return prompts


def measure(options: argparse.Namespace) -> dict[str, Any]:
    deadline = time.monotonic() + 60 * options.minutes
    policy = Policy.load(options.policy)
    about, policy_table = policy.about, command.draft_table(policy)
    command.require_history_only(policy, about)
    prompts = encode(options.prompts, about["target"])
    deepest = max(*options.depths, *policy_table.values(), 1)
    shared = {
        "model": about["target"],
        "dtype": about.get("dtype", "auto"),
        "max_num_seqs": max(OVERHEAD_REQUESTS, *options.concurrency),
        "block_size": 32,  # small, so that the prefix cache spares most of a prompt's later readings
        "use_tqdm_on_load": False,
    } | command.engine_arguments(about)
    speculating = {
        "speculative_config": command.speculative_config(about, {1: deepest, 2: 0}),
        "scheduler_cls": command.SCHEDULER,
    }
    os.environ[command.POLICY_VARIABLE] = str(options.policy)
    tables = {POLICY: policy_table} | {f"depth {depth}": {1: depth} for depth in options.depths}
    results: Results = {size: {name: [] for name in (PLAIN, *tables)} for size in options.concurrency}

    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        plain, steered = (
            stack.enter_context(ProcessPoolExecutor(1, context, Worker, (arguments,)))
            for arguments in (shared, shared | speculating)
        )
        warm_up = ("hold", [prompts[-1][-8:], prompts[-2][-8:]], 2, 8, options.max_tokens)
        for started in [process.submit(in_worker, *warm_up) for process in (plain, steered)]:
            started.result()

        def run_round(concurrency: int) -> None:
            first = len(results[concurrency][PLAIN]) * concurrency % len(prompts)
            tokens = round(options.tokens * concurrency**0.5)
            for name in random.sample([PLAIN, *tables], 1 + len(tables)):
                if name != PLAIN:
                    call(steered, "steer", tables[name], name == POLICY)
                work = prompts[first:] + prompts[:first], concurrency, tokens, options.max_tokens
                results[concurrency][name].append(call(plain if name == PLAIN else steered, "hold", *work))

        # The concurrency with the fewest rounds goes next, for as long as a whole round fits the time.
        last_round = dict.fromkeys(options.concurrency, 0.0)
        while fitting := [
            size
            for size, seconds in last_round.items()
            if len(results[size][PLAIN]) < options.rounds
            and (not seconds or time.monotonic() + 1.2 * seconds + 10 < deadline)
        ]:
            size, began = min(fitting, key=lambda size: len(results[size][PLAIN])), time.monotonic()
            run_round(size)
            last_round[size] = time.monotonic() - began
            print(f"Concurrency {size}: a round took {last_round[size]:.0f} s.", file=sys.stderr)
        fallbacks = call(steered, "fallbacks")
        overhead = call(steered, "overhead", prompts, deepest)
    return {
        "about": about,
        "draft_table": policy_table,
        "fallbacks": fallbacks,
        **overhead,
        **summarise(results),
    }


def summarise(results: Results) -> dict[str, Any]:
    """The baselines are chosen on the runs that score them, which favours them."""
    rates = {
        size: {name: sum(t for t, _ in runs) / sum(s for _, s in runs) for name, runs in by_name.items()}
        for size, by_name in results.items()
    }
    depths = [name for name in next(iter(rates.values())) if name not in (PLAIN, POLICY)]
    fixed = [name for name in depths if name != "depth 0"] or depths  # only a table can say 0
    best_fixed = max(fixed, key=lambda name: statistics.geometric_mean(r[name] for r in rates.values()))
    rows: list[dict[str, Any]] = []
    for size, rate in rates.items():
        rivals = {PLAIN: PLAIN, "best fixed": best_fixed, "best table": max(depths, key=rate.__getitem__)}
        rivals["best of them"] = max(rivals.values(), key=rate.__getitem__)
        ratios = {}
        for label, name in rivals.items():
            pairs = zip(results[size][POLICY], results[size][name], strict=True)
            each = [(ours[0] / ours[1]) / (theirs[0] / theirs[1]) for ours, theirs in pairs]
            ratios[label] = {
                "is": name,
                "ratio": rate[POLICY] / rate[name],
                "min": min(each),
                "max": max(each),
            }
        rounds = len(results[size][POLICY])
        rows.append({"concurrency": size, "rounds": rounds, "tokens_per_second": rate, "policy_over": ratios})
    means = {
        label: statistics.geometric_mean(row["policy_over"][label]["ratio"] for row in rows)
        for label in rows[0]["policy_over"]
    }
    return {"rows": rows, "geometric_mean": means}


def show(report: dict[str, Any]) -> None:
    for row in report["rows"]:
        print(f"Concurrency {row['concurrency']}, {row['rounds']} rounds, tokens a second:")
        print("  " + ", ".join(f"{name} {rate:.1f}" for name, rate in row["tokens_per_second"].items()))
        for label, x in row["policy_over"].items():
            print(f"  policy over {label} ({x['is']}): {x['ratio']:.3f} ({x['min']:.2f} to {x['max']:.2f})")
    print("Geometric mean: " + ", ".join(f"{k} {v:.3f}" for k, v in report["geometric_mean"].items()))
    print(
        f"At {OVERHEAD_REQUESTS} requests a step takes {report['policy_ms']:.3f} ms in the policy, and "
        f"{report['added_ms']:.3f} ms in all of specrl. Fallbacks: {report['fallbacks'] or 'none'}."
    )


def main() -> None:
    def numbers(text: str) -> list[int]:
        return [int(word) for word in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--concurrency", type=numbers, default=[1, 4, 16])
    parser.add_argument("--depths", type=numbers, default=[0, 1, 2, 4], help="the candidate fixed depths")
    parser.add_argument("--tokens", type=int, default=48, help="in a run, times the root of the concurrency")
    parser.add_argument("--max-tokens", type=int, default=128, help="in an answer")
    parser.add_argument("--rounds", type=int, default=20, help="at most, for each concurrency")
    parser.add_argument("--minutes", type=float, default=8, help="start-up included; one round always runs")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        report = measure(options)
    except InputError as error:
        parser.error(str(error))
    print(json.dumps(report, indent=2)) if options.json else show(report)


if __name__ == "__main__":
    main()
