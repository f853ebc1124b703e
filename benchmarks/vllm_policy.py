"""`auto` and a policy in real vLLM, against vLLM's own settings. Run nothing else meanwhile.

    python -m benchmarks.vllm_policy throughput held-out.jsonl --target MODEL --draft MODEL
    python -m benchmarks.vllm_policy goodput held-out.jsonl --run RUN --trace azure_conv.csv --slo-ttft 3 ...

RUN is from `specrl train --engine vllm`. The contenders take short turns on the same prompts.
Throughput is output tokens over the time of the steps that only decode, at a fixed concurrency. The best
rival is chosen on the run that scores it, which favours it.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.goodput import add_trace_flags, tuned_baseline
from benchmarks.vllm_turns import Worker, in_worker
from specrl import Policy, SamplingParams
from specrl.cli.options import numbers
from specrl.engine.config import DEFAULT_DRAFT, DEFAULT_TARGET
from specrl.engine.models.checkpoints import load_tokenizer
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.vllm import command
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.requests import Targets
from specrl.inputs.requests import prompts_or_bundled, usable_requests

PLAIN = "no speculation"
TURN_SECONDS, AUTO_SECONDS = 0.4, 150
HEAT_SHARE, FAR_BEHIND = 0.2, 0.85  # a setting that is this far behind after a first heat is dropped
BLOCKS = 12  # of a run, for its interval
LONGEST_PROMPT = 400  # tokens

report = partial(print, file=sys.stderr, flush=True)


class Comparison:
    """The contenders, on a vLLM with specrl's scheduler and, `with_plain`, one without speculation."""

    def __init__(self, stack, args, with_plain):
        policy = args.run and Policy.load(args.run / "policy.safetensors")
        pair = {"target": args.target, "draft": args.draft, "dtype": "float32"}
        about = policy.about if policy else pair | {"engine_args": {"enforce_eager": True}}
        self.max_depth, self.processes = policy.max_depth if policy else 4, {}
        self.ours = ["auto", *["policy"] * bool(policy)]
        shared = {
            "model": about["target"],
            "dtype": about["dtype"],
            "max_num_seqs": args.max_batch_size,
            "block_size": 32,  # small, so that the prefix cache spares most of a prompt's later readings
            "use_tqdm_on_load": False,
            "async_scheduling": False,
        } | command.engine_arguments(about)
        speculation = command.steered_config(
            about, self.max_depth, args.max_batch_size, command.installed_release()
        )
        classes = {"scheduler_cls": command.SCHEDULER, "worker_cls": command.WORKER}
        with_specrl = shared | {"speculative_config": speculation} | classes
        start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), Worker)
        self.with_specrl, *plain = (
            stack.enter_context(start((one,))) for one in [with_specrl, shared][: 1 + with_plain]
        )
        starting = [process.submit(in_worker, "add_contender", PLAIN) for process in plain]
        if policy:
            self.add("policy", args.run / "policy.safetensors")
        self.add("auto")
        for process, started in zip(plain, starting, strict=True):
            started.result()
            self.processes[PLAIN] = process
        self._engine = SimpleNamespace(tokenizer=load_tokenizer(about["target"]), check=lambda _: None)

    def add(self, name, *settings):
        self.processes[name] = self.with_specrl
        self.call(name, "add_contender", *settings)

    def call(self, name, method, *arguments):
        return self.processes[name].submit(in_worker, method, name, *arguments).result()

    def requests(self, path, max_tokens):
        every = usable_requests(prompts_or_bundled(path, None), self._engine, SamplingParams(max_tokens))
        return [request for request in every if len(request.prompt_ids) <= LONGEST_PROMPT]

    def run(self, names, requests, concurrency=0, seconds=float("inf")):
        """Runs the named contenders in turns on the same requests. The one furthest behind goes next."""
        for name in names:
            self.call(name, "load", requests, concurrency)
        progress, deadline = dict.fromkeys(names, 0), time.monotonic() + seconds
        while progress and time.monotonic() < deadline:
            name = min(progress, key=progress.get)
            progress[name] = self.call(name, "turn", TURN_SECONDS)
            progress = {name: done for name, done in progress.items() if done is not None}
        results = {name: self.call(name, "result") for name in names}
        for name in names:
            self.call(name, "load", [])
        return results


def differing_texts(results):
    """For each contender, how many of its texts differ from the last contender's, as far as both go."""
    *_, reference = (result["texts"] for result in results.values())
    return {
        name: sum(
            any(a != b for a, b in zip(text, reference.get(index, ()), strict=False))
            for index, text in result["texts"].items()
        )
        for name, result in results.items()
    }


def in_blocks(results):
    """[BLOCKS, (tokens, seconds)] for each contender. All write the same stretch of text in a block."""
    steps = {name: np.array(result["steps"]).T for name, result in results.items()}
    edges = np.linspace(0, min(progress[-1] for *_, progress in steps.values()), BLOCKS + 1)
    return {
        name: np.array([np.diff(np.interp(edges, progress, x.cumsum(), left=0)) for x in (tokens, seconds)]).T
        for name, (tokens, seconds, progress) in steps.items()
    }


def rates_of(blocks):
    return {name: np.divide(*one.sum(0)) for name, one in blocks.items()}


def throughput(args, comparison):
    for depth in range(1, comparison.max_depth + 1):
        comparison.add(f"depth {depth}", None, depth)
    names, sizes = list(comparison.processes), args.concurrency
    others, scored = (
        comparison.requests(None, args.max_tokens),
        comparison.requests(args.prompts, args.max_tokens),
    )
    comparison.run(names, others[-2:], 2, 2 * len(names) * TURN_SECONDS)  # warm-up
    for index, size in enumerate(sizes):
        comparison.run(["auto"], others[32 * index :], size, AUTO_SECONDS / len(sizes))
    rng, rows, draws = np.random.default_rng(0), [], {name: [] for name in comparison.ours}
    for size in sizes:
        seconds, settings = 60 * args.minutes / len(sizes), [n for n in names if n not in comparison.ours]
        heat = rates_of(in_blocks(comparison.run(settings, scored, size, HEAT_SHARE * seconds)))
        close = [name for name in settings if heat[name] > FAR_BEHIND * max(heat.values())]
        results = comparison.run([*comparison.ours, *close], scored, size, (1 - HEAT_SHARE) * seconds)
        rates = rates_of(blocks := in_blocks(results))
        rival = max((name for name in results if name not in comparison.ours), key=rates.get)
        picks = rng.integers(BLOCKS, size=(2000, BLOCKS))
        drawn = {name: np.divide(*one[picks].sum(1).T) for name, one in blocks.items()}
        row = {
            "concurrency": size,
            "steps": len(results[rival]["steps"]),
            "rival": rival,
            "rates": rates,
            "heat": heat,
        }
        for name in comparison.ours:
            draws[name].append(drawn[name] / drawn[rival])
            row[name] = [rates[name] / rates[rival], *np.quantile(draws[name][-1], [0.025, 0.975])]
        row["fallbacks"] = {name: results[name]["fallback"] for name in comparison.ours}
        rows.append(row | {"differing texts": differing_texts(results)})
        report(json.dumps(rows[-1]))
    overall = {
        name: [
            statistics.geometric_mean(row[name][0] for row in rows),
            *np.quantile(np.exp(np.log(draws[name]).mean(0)), [0.025, 0.975]),
        ]
        for name in comparison.ours
    }
    return {"rows": rows, "geometric mean": overall}


def goodput(args, comparison):
    """The share of a trace's requests that meet their targets, beside vLLM at three token budgets."""
    recorded = RecordingSet.load(args.run)
    machine = Machine.of(recorded, args.max_batch_size, comparison.max_depth)
    texts, targets = [replay_request(r) for r in recorded.recordings], Targets(args.slo_ttft, args.slo_tpot)
    scenario, tuned, rate = tuned_baseline(args, machine, texts, targets, max_batch_size=args.max_batch_size)
    setting = tuned.setting(1)
    report(f"{rate:.2f} requests a second; the simulator's best: {tuned}")
    for budget in (setting.step_tokens // 2, setting.step_tokens, 2 * setting.step_tokens):
        comparison.add(f"budget {budget}, depth {setting.depth}", None, setting.depth, budget)
    names, requests = list(comparison.processes), comparison.requests(args.prompts, 1)
    comparison.run(names, comparison.requests(None, 16)[:2], 2, 2 * len(names) * TURN_SECONDS)  # warm-up
    results = comparison.run(names, scenario.open_load(requests, rate, args.requests).requests)
    picks, met = np.random.default_rng(0).integers(BLOCKS, size=(2000, BLOCKS)), {}
    for name, result in results.items():  # neighbours are correlated, so resample whole blocks
        shares = np.array([part.mean() for part in np.array_split(np.array(result["met"]), BLOCKS)])
        met[name] = [np.mean(result["met"]), *np.quantile(shares[picks].mean(1), [0.025, 0.975])]
    fallbacks = {name: results[name]["fallback"] for name in comparison.ours}
    return {"rate": rate, "met": met, "fallbacks": fallbacks, "differing texts": differing_texts(results)}


def main():
    studies = {study.__name__: study for study in (throughput, goodput)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--run", type=Path, help="its policy contends too, and its models are used")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--max-batch-size", type=int, default=16)
    parser.add_argument(
        "--concurrency", type=partial(numbers, flag="--concurrency", kind=int), default=(1, 4, 16)
    )
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--minutes", type=float, default=8, help="of scoring throughput")
    add_trace_flags(parser, requests=150)
    for flag in ("--slo-ttft", "--slo-tpot"):
        parser.add_argument(flag, type=partial(numbers, flag=flag), default=())
    args = parser.parse_args()
    if args.study == "goodput" and not args.run:
        parser.error("goodput needs --run, whose recordings set the rate.")
    with ExitStack() as stack:
        print(json.dumps(studies[args.study](args, Comparison(stack, args, args.study == "throughput"))))


if __name__ == "__main__":
    main()
