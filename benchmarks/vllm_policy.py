"""A policy and `auto` in real vLLM, against vLLM's own settings. Run nothing else meanwhile.

    python -m benchmarks.vllm_policy throughput RUN held-out.jsonl
    python -m benchmarks.vllm_policy goodput RUN held-out.jsonl --trace azure_conv.csv --slo-ttft 3 ...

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
from specrl.engine.models.checkpoints import load_tokenizer
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.vllm import command
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.requests import Targets
from specrl.inputs.requests import prompts_or_bundled, usable_requests

PLAIN, OURS = "no speculation", ("policy", "auto")
TURN_SECONDS, AUTO_SECONDS = 0.4, 120
BLOCKS = 12  # of a run, for its interval
LONGEST_PROMPT = 400  # tokens

report = partial(print, file=sys.stderr, flush=True)


class Comparison:
    """The contenders, on a vLLM with specrl's scheduler and, `with_plain`, one without speculation."""

    def __init__(self, stack, args, with_plain):
        self.policy = Policy.load(args.run / "policy.safetensors")
        about, self.processes = self.policy.about, {}
        shared = {
            "model": about["target"],
            "dtype": about["dtype"],
            "max_num_seqs": args.max_batch_size,
            "block_size": 32,  # small, so that the prefix cache spares most of a prompt's later readings
            "use_tqdm_on_load": False,
            "async_scheduling": False,
        } | command.engine_arguments(about)
        speculation = command.steered_config(about, self.policy.max_depth, args.max_batch_size)
        with_specrl = shared | {"speculative_config": speculation, "scheduler_cls": command.SCHEDULER}
        start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), Worker)
        self.with_specrl, *plain = (
            stack.enter_context(start((one,))) for one in [with_specrl, shared][: 1 + with_plain]
        )
        starting = [process.submit(in_worker, "add_contender", PLAIN) for process in plain]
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


def throughput(args, comparison):
    for depth in range(1, comparison.policy.max_depth + 1):
        comparison.add(f"depth {depth}", None, depth)
    names, sizes = list(comparison.processes), args.concurrency
    others, scored = (
        comparison.requests(None, args.max_tokens),
        comparison.requests(args.prompts, args.max_tokens),
    )
    comparison.run(names, others[-2:], 2, 2 * len(names) * TURN_SECONDS)  # warm-up
    for index, size in enumerate(sizes):
        comparison.run(["auto"], others[32 * index :], size, AUTO_SECONDS / len(sizes))
    rng, rows, draws = np.random.default_rng(0), [], {name: [] for name in OURS}
    for size in sizes:
        results = comparison.run(names, scored, size, 60 * args.minutes / len(sizes))
        blocks = in_blocks(results)
        rates = {name: np.divide(*one.sum(0)) for name, one in blocks.items()}
        rival = max((name for name in names if name not in OURS), key=rates.get)
        picks = rng.integers(BLOCKS, size=(2000, BLOCKS))
        drawn = {name: np.divide(*one[picks].sum(1).T) for name, one in blocks.items()}
        row = {"concurrency": size, "steps": len(results[rival]["steps"]), "rival": rival, "rates": rates}
        for name in OURS:
            draws[name].append(drawn[name] / drawn[rival])
            row[name] = [rates[name] / rates[rival], *np.quantile(draws[name][-1], [0.025, 0.975])]
        row["fallbacks"] = {name: results[name]["fallback"] for name in OURS}
        rows.append(row | {"differing texts": differing_texts(results)})
        report(json.dumps(rows[-1]))
    overall = {
        name: [
            statistics.geometric_mean(row[name][0] for row in rows),
            *np.quantile(np.exp(np.log(draws[name]).mean(0)), [0.025, 0.975]),
        ]
        for name in OURS
    }
    return {"rows": rows, "geometric mean": overall}


def goodput(args, comparison):
    """The share of a trace's requests that meet their targets, beside vLLM at three token budgets."""
    recorded = RecordingSet.load(args.run)
    machine = Machine.of(recorded, args.max_batch_size, comparison.policy.max_depth)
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
    fallbacks = {name: results[name]["fallback"] for name in OURS}
    return {"rate": rate, "met": met, "fallbacks": fallbacks, "differing texts": differing_texts(results)}


def main():
    studies = {study.__name__: study for study in (throughput, goodput)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("run", type=Path)
    parser.add_argument("prompts", type=Path)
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
    with ExitStack() as stack:
        print(json.dumps(studies[args.study](args, Comparison(stack, args, args.study == "throughput"))))


if __name__ == "__main__":
    main()
