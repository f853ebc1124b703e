"""specrl beside other engines on the CPU: greedy decoding, and reading a prompt.

Every engine gets the same token ids, output length and threads, and a peer gets the processor's fastest
arithmetic. Its speculation is tuned at each batch size on prompts that are not measured. It then takes
turns of a second with specrl, each round on the next prompts, until the interval is narrow or the time is up.
"""

import argparse
import json
import os
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from peer_processes import MODES, PEERS, SPECRL, Run, Worker, WorkerError, run_in_turns, why_missing
from scipy import stats
from workers.protocol import SCORE, Job, Setup, Tokens

from specrl.cli.main import OPENMP_DEFAULTS
from specrl.engine.config import DEFAULT_DRAFT, DEFAULT_TARGET
from specrl.engine.errors import InputError
from specrl.engine.models import checkpoints
from specrl.engine.models.device import hardware_name
from specrl.engine.policy.file import Policy
from specrl.inputs.requests import prompts_or_bundled
from specrl.kernels.cpu.build import cache_folder, processor_info

CONFIDENCE = 0.4  # transformers' default; tried beside the fixed depths, with the deepest
STILL_CLOSE = 0.95  # deeper drafts are tried while the last is within this of the best so far
FEWEST_ROUNDS = 3
PASSAGES = 20
DTYPES = ("auto", "float32", "bfloat16")
Setting = dict[str, Any]


def _counts(text: str) -> list[int]:
    return [_count(word) for word in text.split(",")]


def _count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--target", help=f"default: the policy's, or {DEFAULT_TARGET}")
    add("--draft", help=f"default: the policy's, or {DEFAULT_DRAFT}")
    add("--policy", help="a policy file or `auto`; without one, specrl only decodes plainly")
    add("--quantize", choices=["int8"], help="8-bit weights in every engine, with each one's perplexity")
    add("--prompts", type=Path, help="default: the bundled prompts, which a policy may have trained on")
    add("--peers", nargs="+", choices=PEERS)
    add("--modes", nargs="+", choices=MODES, default=MODES, help="of the peers")
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES[:1], help="of specrl's arithmetic")
    for name in ("llama", "openvino", "vllm"):
        variable = f"{name.upper()}_PYTHON"
        add(f"--{name}-python", default=os.environ.get(variable) or sys.executable, help=f"or {variable}")
    add("--llama-server", default=os.environ.get("LLAMA_SERVER"), help="the program, or LLAMA_SERVER")
    add("--batch-sizes", type=_counts, default=[1, 4, 16])
    add("--speculate-up-to", type=_count, default=16, help="at larger batches, peers only decode plainly")
    add("--depths", type=_counts, default=[1, 2, 3, 5, 8], help="tried in tuning")
    add("--rounds", type=_count, default=40, help="at most, for one comparison")
    add("--minutes", type=float, default=3, help="after which a comparison starts no more rounds")
    add("--within", type=float, default=0.03, help="an interval this close to its ratio ends a comparison")
    add("--max-tokens", type=_count, default=128)
    add("--tuning-tokens", type=_count, default=48, help="of an answer in tuning")
    add("--max-prompt-tokens", type=_count, default=128, help="longer prompts are skipped")
    add("--read-tokens", type=int, default=512, help="of the prompt whose reading is timed; 0 for none")
    add("--min-prompts", type=_count, default=3, help="in tuning; smaller batches run one after another")
    add("--threads", type=_count, default=torch.get_num_threads())
    add("--json", action="store_true", help="print a JSON line for each result")
    return parser.parse_args()


def local_folder(name: str) -> str:
    if Path(name).is_dir():
        return str(Path(name).resolve())
    return snapshot_download(
        name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"], ignore_patterns="*/*"
    )


def encode_prompts(arguments: argparse.Namespace, target: str) -> tuple[list[Tokens], list[Tokens]]:
    """As they are sent; and passages for perplexity, without the system prompt that would dominate it."""
    tokenizer = checkpoints.load_tokenizer(target, checkpoints.load_config(target))
    prompts = [prompt for prompt in prompts_or_bundled(arguments.prompts, None) if not prompt.error]
    sent = [
        tokenizer.encode_chat(p.messages) if p.messages else tokenizer.encode_prompt(p.text or "")
        for p in prompts
    ]
    texts = (tokenizer.encode(p.messages[-1]["content"] if p.messages else p.text or "") for p in prompts)
    length = arguments.max_prompt_tokens + arguments.max_tokens
    return sent, sorted((ids[:length] for ids in texts), key=len, reverse=True)[:PASSAGES]


def _rate(runs: list[Run]) -> float:
    return sum(run.tokens for run in runs) / sum(run.seconds for run in runs)


def speedup(ours: list[Run], theirs: list[Run]) -> list[float]:
    """The ratio of total times for equal work, and its 95% interval over the paired rounds, in logarithms."""
    a, b = (np.array([1 / run.rate for run in runs]) for runs in (ours, theirs))
    ratio = b.sum() / a.sum()
    margin = stats.t.ppf(0.975, len(a) - 1) * stats.sem(np.log(b / a)) if len(a) > 1 else np.inf
    return [ratio, ratio * np.exp(-margin), ratio * np.exp(margin)]


def _label(mode: str, setting: Setting) -> str:
    return " ".join([mode, *(f"{key}={value}" for key, value in setting.items() if value)])


@dataclass
class Bench:
    arguments: argparse.Namespace
    specrl: dict[str, Worker]  # by dtype
    tuning_prompts: list[Tokens]
    prompts: list[Tokens]
    long_prompts: list[Tokens]
    passages: list[Tokens]

    def report(self, text: str, **facts: Any) -> None:
        print(json.dumps(facts) if self.arguments.json else text, flush=True)

    def tuning_rate(self, worker: Worker, mode: str, setting: Setting, size: int) -> float:
        pool, starts = self.tuning_prompts, range(0, self.arguments.min_prompts, size)
        batches = [[pool[(start + index) % len(pool)] for index in range(size)] for start in starts]
        jobs = [Job(mode, setting, batch, self.arguments.tuning_tokens) for batch in batches]
        return _rate([run_in_turns([(worker, job)])[0] for job in jobs])

    def tune(self, name: str, worker: Worker, size: int) -> tuple[str, Setting]:
        """The peer's fastest mode and setting."""
        peer, depths = worker.peer, self.arguments.depths
        largest = self.arguments.speculate_up_to if peer.speculates_in_batches else 1
        modes = [mode for mode in MODES if mode in self.arguments.modes]
        if size > largest or modes == ["plain"]:
            return "plain", {}
        tried: list[tuple[float, str, Setting]] = []
        for mode in modes:
            settings = [{}] if mode == "plain" else [{"depth": d, "confidence": 0.0} for d in depths]
            rates: list[float] = []
            for setting in settings:
                rates.append(self.tuning_rate(worker, mode, setting, size))
                tried.append((rates[-1], mode, setting))
                if rates[-1] < STILL_CLOSE * max(rates):
                    break
            if mode == "draft" and peer.stops_on_confidence:
                setting = {"depth": max(depths), "confidence": CONFIDENCE}
                tried.append((self.tuning_rate(worker, mode, setting, size), mode, setting))
        by_label = {_label(mode, setting): round(rate, 1) for rate, mode, setting in tried}
        self.report(
            f"{name}, batch {size}, tokens/s in tuning: {by_label}", engine=name, batch=size, tuning=by_label
        )
        return max(tried, key=lambda one: one[0])[1:]

    def compare(self, name: str, worker: Worker, job: Job, own_mode: str, size: int) -> None:
        """Times the peer and specrl on `size` of the job's prompts a round, and reports the ratio."""
        runs: list[list[Run]] = [[] for _ in range(1 + len(self.specrl))]
        deadline = time.monotonic() + 60 * self.arguments.minutes
        for done in count(1):
            prompts = [job.prompts[((done - 1) * size + index) % len(job.prompts)] for index in range(size)]
            own = Job(own_mode, {}, prompts, job.max_tokens)
            entries = [(worker, replace(job, prompts=prompts)), *((w, own) for w in self.specrl.values())]
            for so_far, run in zip(runs, run_in_turns(entries, [_rate(r) for r in runs if r]), strict=True):
                if not run.tokens or any(len(output) != job.max_tokens for output in run.outputs):
                    raise WorkerError("Its answers have the wrong length, or are too short to time.")
                so_far.append(run)
            ratios = [speedup(ours, runs[0]) for ours in runs[1:]]
            is_narrow = all(high <= ratio * (1 + self.arguments.within) for ratio, _, high in ratios)
            is_over = done >= FEWEST_ROUNDS and (is_narrow or time.monotonic() > deadline)
            if is_over or done == self.arguments.rounds:
                break
        load = f"batch {size}" if job.max_tokens > 1 else f"reading {len(job.prompts[0])} tokens"
        for dtype, ours, (ratio, low, high) in zip(self.specrl, runs[1:], ratios, strict=True):
            texts = ([output for run in side for output in run.outputs] for side in (ours, runs[0]))
            same = [a == b for a, b in zip(*texts, strict=True)]
            self.report(
                f"{load}: specrl {own_mode} in {dtype} {_rate(ours):.1f} tokens/s, "
                f"{name} {_label(job.mode, job.setting)} {_rate(runs[0]):.1f}; "
                f"{ratio:.2f} times ({low:.2f} to {high:.2f}), {done} rounds, "
                f"same text {sum(same)}/{len(same)}",
                load=load,
                specrl={"mode": own_mode, "dtype": dtype, "tokens_per_second": _rate(ours)},
                peer={
                    "engine": name,
                    "mode": job.mode,
                    "setting": job.setting,
                    "tokens_per_second": _rate(runs[0]),
                },
                speedup=[ratio, low, high],
                rounds=done,
                same_text=sum(same) / len(same),
            )

    def score(self, name: str, worker: Worker) -> None:
        job = Job(SCORE, {}, self.passages, 0)
        theirs, ours, *_ = (each.score(job) for each in (worker, *self.specrl.values()))
        self.report(
            f"perplexity: specrl {ours:.3f}, {name} {theirs:.3f}",
            engine=name,
            perplexity={"specrl": ours, "peer": theirs},
        )

    def measure(self, name: str, worker: Worker) -> None:
        if self.arguments.quantize:
            self.score(name, worker)
        if self.long_prompts:
            for each in (worker, *self.specrl.values()):  # a first long prompt allocates memory
                run_in_turns([(each, Job("plain", {}, self.long_prompts[-1:], 1))])
            self.compare(name, worker, Job("plain", {}, self.long_prompts, 1), "plain", 1)
        own_mode = "policy" if self.arguments.policy else "plain"
        for size in self.arguments.batch_sizes:
            plain = Job("plain", {}, self.prompts, self.arguments.max_tokens)
            mode, setting = self.tune(name, worker, size)
            self.compare(name, worker, replace(plain, mode=mode, setting=setting), own_mode, size)
            if size == 1 and {mode, own_mode} != {"plain"}:
                self.compare(name, worker, plain, "plain", size)


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are closed
    torch.set_num_threads(arguments.threads)
    trained_on = {} if arguments.policy in (None, "auto") else Policy.load(arguments.policy).about
    target = arguments.target or trained_on.get("target", DEFAULT_TARGET)
    draft = arguments.draft or trained_on.get("draft", DEFAULT_DRAFT)
    checkpoints.load_config(draft)  # the peers need a draft model
    arguments.peers = arguments.peers or [n for n in PEERS if PEERS[n].quantizes or not arguments.quantize]
    if arguments.quantize and (unable := [name for name in arguments.peers if not PEERS[name].quantizes]):
        raise InputError(f"--quantize does not cover {unable[0]}. Leave it out of --peers.")
    (every, passages), length = encode_prompts(arguments, target), arguments.read_tokens
    prompts = [ids for ids in every if len(ids) <= arguments.max_prompt_tokens]
    if len(prompts) < 2:
        raise InputError("Fewer than two prompts are short enough. Raise --max-prompt-tokens.")
    text = list(chain(*every))
    long_prompts = [text[end - length : end] for end in range(length, len(text), length)] if length else []
    longest = arguments.max_prompt_tokens + max(arguments.max_tokens, arguments.tuning_tokens)
    setup = Setup(
        local_folder(target),
        local_folder(draft),
        arguments.threads,
        max(arguments.batch_sizes),
        max(longest, length) + max(arguments.depths) + 1,
        str(cache_folder() / "peers"),
        "bfloat16" if "avx512_bf16" in processor_info()["flags"] else "float32",
        arguments.policy,
        arguments.llama_server,
        arguments.quantize,
    )
    held_out, failed = min(max(*arguments.batch_sizes, arguments.min_prompts), len(prompts) // 2), False
    with ExitStack() as stack:
        specrl = {
            dtype: stack.enter_context(
                closing(Worker(SPECRL, sys.executable, replace(setup, dtype=dtype), **OPENMP_DEFAULTS))
            )
            for dtype in arguments.dtypes
        }
        bench = Bench(arguments, specrl, prompts[:held_out], prompts[held_out:], long_prompts, passages)
        hardware = hardware_name(torch.device("cpu"))
        bench.report(f"{target} with {draft} on {hardware}", target=target, draft=draft, hardware=hardware)
        for name in arguments.peers:
            option = PEERS[name].python_option
            python = getattr(arguments, option) if option else sys.executable
            if reason := why_missing(name, python, setup):
                bench.report(f"{name} was not found: {reason}.", engine=name, missing=reason)
                continue
            with closing(Worker(PEERS[name], python, setup)) as worker:
                try:
                    bench.measure(name, worker)
                except WorkerError as error:
                    bench.report(
                        f"The comparison with {name} failed:\n{error}", engine=name, error=str(error)
                    )
                    failed = True
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
