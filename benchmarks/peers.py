"""specrl beside llama.cpp, transformers and vLLM on the CPU: greedy decode tokens per second.

Every engine gets the same token ids, output length and threads. A peer's speculation settings are
tuned at each batch size on prompts that are not measured. Its runs then alternate with specrl's, each
round on the next prompts, and a ratio compares runs of one round. One peer is in memory at a time.
"""

import argparse
import json
import os
import signal
import sys
from contextlib import closing
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peer_processes import PEERS, SPECRL, Worker, WorkerError, why_missing
from workers.protocol import Job, Result, Setup, Tokens

from specrl.engine.config import DEFAULT_DRAFT, DEFAULT_TARGET
from specrl.engine.control.policy import Policy
from specrl.engine.errors import InputError
from specrl.engine.hardware import hardware_name
from specrl.engine.models import checkpoints
from specrl.inputs.prompts import read_prompts
from specrl.kernels.cpu.build import cache_folder

MODES = ("plain", "lookup", "draft")
CONFIDENCE = 0.4  # transformers' default; tried beside the fixed depths, with the deepest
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
    add("--policy", help="a policy file; without one, specrl only decodes plainly")
    add("--prompts", type=Path, help="default: the bundled prompts, which a policy may have trained on")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--modes", nargs="+", choices=MODES, default=MODES, help="of the peers")
    add("--llama-python", default=os.environ.get("LLAMA_PYTHON") or sys.executable, help="or LLAMA_PYTHON")
    add("--vllm-python", default=os.environ.get("VLLM_PYTHON") or sys.executable, help="or VLLM_PYTHON")
    add("--llama-server", default=os.environ.get("LLAMA_SERVER"), help="the program, or LLAMA_SERVER")
    add("--batch-sizes", type=_counts, default=[1, 4, 16])
    add("--speculate-up-to", type=_count, default=16, help="at larger batches, peers only decode plainly")
    add("--depths", type=_counts, default=[2, 3, 5], help="tried in tuning")
    add("--rounds", type=_count, default=3)
    add("--max-tokens", type=_count, default=64)
    add("--max-prompt-tokens", type=_count, default=96, help="longer prompts are skipped")
    add("--min-prompts", type=_count, default=2, help="in a run; smaller batches are run one after another")
    add("--threads", type=_count, default=torch.get_num_threads())
    add("--json", action="store_true", help="print a JSON line for each result")
    return parser.parse_args()


def local_folder(name: str) -> str:
    if Path(name).is_dir():
        return str(Path(name).resolve())
    return snapshot_download(
        name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"], ignore_patterns="*/*"
    )


def encode_prompts(arguments: argparse.Namespace, target: str) -> list[Tokens]:
    tokenizer = checkpoints.load_tokenizer(target, checkpoints.load_config(target))
    path = arguments.prompts or Path(str(resources.files("specrl.envs") / "prompts.jsonl"))
    encoded = (
        tokenizer.encode_chat(prompt.messages)
        if prompt.messages
        else tokenizer.encode_prompt(prompt.text or "")
        for prompt in read_prompts(path)
        if not prompt.error
    )
    prompts = [ids for ids in encoded if len(ids) <= arguments.max_prompt_tokens]
    if len(prompts) < 2:
        raise InputError(f"Fewer than two prompts of {path} are short enough. Raise --max-prompt-tokens.")
    return prompts


def _rate(result: Result) -> float:
    return result.timed_tokens / result.seconds


def _spread(values: list[float]) -> dict[str, float]:
    return {"mean": geometric_mean(values), "min": min(values), "max": max(values)}


def _shown(spread: dict[str, float]) -> str:
    return "{mean:.2f} ({min:.2f} to {max:.2f})".format(**spread)


@dataclass
class Bench:
    arguments: argparse.Namespace
    specrl: Worker
    tuning_prompts: list[Tokens]
    prompts: list[Tokens]

    def report(self, text: str, **facts: Any) -> None:
        print(json.dumps(facts) if self.arguments.json else text, flush=True)

    def run(self, worker: Worker, mode: str, setting: Setting, size: int, turn: int | None) -> Result:
        """Batches of `size`: on the tuning prompts, or with a `turn` on that round's."""
        pool = self.tuning_prompts if turn is None else self.prompts
        count = size * -(-self.arguments.min_prompts // size)
        prompts = [pool[((turn or 0) * count + index) % len(pool)] for index in range(count)]
        parts = [
            worker.run(Job(mode, setting, prompts[start : start + size], self.arguments.max_tokens))
            for start in range(0, count, size)
        ]
        result = Result(
            [output for part in parts for output in part.outputs],
            sum(part.timed_tokens for part in parts),
            sum(part.seconds for part in parts),
            sum(part.excluded_seconds for part in parts),
        )
        if not result.timed_tokens or any(len(o) != self.arguments.max_tokens for o in result.outputs):
            raise WorkerError(
                "Its answers have the wrong length, or are too short to time. Raise --max-tokens."
            )
        return result

    def tune(self, worker: Worker, mode: str, sizes: list[int]) -> dict[int, Setting]:
        """The fastest setting for each batch size at which the peer runs this mode."""
        if mode == "plain":
            return {size: {} for size in sizes}
        largest = self.arguments.speculate_up_to if worker.peer.speculates_in_batches else 1
        sizes = [size for size in sizes if size <= largest]
        settings: list[Setting] = [{"depth": depth} for depth in self.arguments.depths]
        if mode == "draft" and worker.peer.stops_on_confidence:
            settings = [setting | {"confidence": 0.0} for setting in settings]
            settings.append({"depth": max(self.arguments.depths), "confidence": CONFIDENCE})
        if len(settings) == 1:
            return dict.fromkeys(sizes, settings[0])
        rates = [{n: _rate(self.run(worker, mode, setting, n, None)) for n in sizes} for setting in settings]
        return {n: max(zip(rates, settings, strict=True), key=lambda pair: pair[0][n])[1] for n in sizes}

    def compare(self, name: str, worker: Worker, size: int, settings: dict[str, Setting]) -> None:
        ours = ["plain", "policy"] if self.arguments.policy else ["plain"]
        entrants = [("specrl", self.specrl, mode, {}) for mode in ours]
        entrants += [(name, worker, mode, setting) for mode, setting in settings.items()]
        runs: dict[tuple[str, str], list[Result]] = {(engine, mode): [] for engine, _, mode, _ in entrants}
        for turn in range(self.arguments.rounds):
            for engine, runner, mode, setting in entrants[:: -1 if turn % 2 else 1]:
                runs[engine, mode].append(self.run(runner, mode, setting, size, turn))
                rate = _rate(runs[engine, mode][-1])
                print(f"  batch {size}, round {turn + 1}: {engine} {mode} {rate:.2f}", file=sys.stderr)

        expected = [output for run in runs["specrl", "plain"] for output in run.outputs]
        for engine, _, mode, setting in entrants:
            results = runs[engine, mode]
            speed = _spread([_rate(result) for result in results])
            ratios = {
                own: _spread([_rate(a) / _rate(b) for a, b in zip(runs["specrl", own], results, strict=True)])
                for own in ours
                if engine != "specrl" or (own, mode) == ("policy", "plain")
            }
            same = sum(a == b for a, b in zip(expected, (o for r in results for o in r.outputs), strict=True))
            excluded = sum(r.excluded_seconds for r in results) / sum(r.seconds for r in results)
            label = " ".join([engine, mode, *(f"{key}={value}" for key, value in setting.items() if value)])
            notes = [f"specrl {own} is {_shown(ratio)} times this" for own, ratio in ratios.items()]
            notes.append(f"same text {same}/{len(expected)}")
            notes += [f"{excluded:.1%} of Python left out"] if excluded else []
            self.report(
                f"batch {size:<3}{label:<44}{_shown(speed)} tokens/s; {'; '.join(notes)}",
                beside=name,
                batch_size=size,
                engine=engine,
                mode=mode,
                setting=setting,
                tokens_per_second=speed,
                specrl_over_this=ratios,
                same_text=same / len(expected),
                excluded_share=excluded,
            )

    def measure(self, name: str, worker: Worker) -> None:
        modes, sizes = self.arguments.modes, self.arguments.batch_sizes
        for group in [[mode] for mode in modes] if worker.peer.fixed_at_start else [modes]:
            tuned = {mode: self.tune(worker, mode, sizes) for mode in group}
            for size in sizes:
                if settings := {mode: by_size[size] for mode, by_size in tuned.items() if size in by_size}:
                    self.compare(name, worker, size, settings)


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are closed
    torch.set_num_threads(arguments.threads)
    trained_on = Policy.load(arguments.policy).about if arguments.policy else {}
    target = arguments.target or trained_on.get("target", DEFAULT_TARGET)
    draft = arguments.draft or trained_on.get("draft", DEFAULT_DRAFT)
    checkpoints.load_config(draft)  # the peers need a draft model
    prompts = encode_prompts(arguments, target)
    largest = max(*arguments.batch_sizes, arguments.min_prompts)
    setup = Setup(
        local_folder(target),
        local_folder(draft),
        arguments.threads,
        max(arguments.batch_sizes),
        arguments.max_prompt_tokens + arguments.max_tokens + max(arguments.depths) + 1,
        str(cache_folder() / "gguf"),
        arguments.policy,
        arguments.llama_server,
    )
    # A small pool, so that large batches reuse their prefill from round to round.
    held_out = min(largest, len(prompts) // 2)
    measured = prompts[held_out:][: max(largest, arguments.rounds * arguments.min_prompts)]
    failed = False
    with closing(Worker(SPECRL, sys.executable, setup)) as specrl:
        bench = Bench(arguments, specrl, prompts[:held_out], measured)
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
