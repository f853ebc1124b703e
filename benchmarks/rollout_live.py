"""`specrl rollout` on real servers. Run nothing else meanwhile.

    python -m benchmarks.rollout_live rollback [--engine vllm]     two replicas under load
    python -m benchmarks.rollout_live compare PROMPTS              `off` and `fixed:4`, against `specrl eval`

A rollback is timed from the start of the command until both replicas' metrics name the old controller.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.servers import page, started, under_load
from specrl.engine.config import DEFAULT_DRAFT
from specrl.engine.vllm import command
from specrl.envs.workload.requests import bundled_prompts

SPECRL = [sys.executable, "-m", "specrl"]
ROLLBACKS, CONCURRENCY, MAX_TOKENS = 5, 4, 128


def specrl(*words):
    return subprocess.run([*SPECRL, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def _replica(args, scratch, name):
    """The small model with lookup, so that two fit on two cores."""
    variables = {"SPECRL_CONTROL": str(scratch / "control"), "OMP_NUM_THREADS": "1"}
    words = [*SPECRL, "serve", "--target", DEFAULT_DRAFT, "--draft", "ngram"]
    if args.engine == "vllm":
        speculation = command.steered_config({"draft": "ngram"}, 4, 16, command.installed_release())
        words = [*command.server_program(), DEFAULT_DRAFT, *command.steering_flags(speculation)]
        words += ["--max-num-seqs", 16, "--dtype", "float32", "--enforce-eager", "--max-model-len", 1024]
        variables["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(dir=scratch)
    return started(words, scratch / f"{name}.log", **variables)


def rollback(args, scratch):
    folder, seconds = scratch / "control", []
    before, after = "engine" if args.engine == "vllm" else "off", "auto"

    def runs(url, name):
        lines = page(f"{url}/metrics").splitlines()
        return any(f'controller="{name}"' in line and line.endswith(" 1.0") for line in lines)

    with ExitStack() as stack:
        urls = [url() for url in [stack.enter_context(_replica(args, scratch, name)) for name in "ab"]]
        specrl("rollout", "set", folder, before)
        with under_load(urls, bundled_prompts()[:3], 24, 2) as answers:
            for _ in range(ROLLBACKS):
                time.sleep(2)
                specrl("rollout", "set", folder, after)
                time.sleep(2)
                began = time.monotonic()
                with subprocess.Popen([*SPECRL, "rollout", "rollback", folder], stdout=subprocess.DEVNULL):
                    while not all(runs(url, before) for url in urls):
                        time.sleep(0.1)
                    seconds.append(round(time.monotonic() - began, 2))
    return {"seconds": seconds, "texts for each prompt": [len(texts) for texts in answers.values()]}


def compare(args, scratch):
    """A server's speed-up counts all of its time, so eval's figure is the one from end to end."""
    folder, lines = scratch / "control", args.prompts.read_text().splitlines()
    with started([*SPECRL, "serve", "--control", folder], scratch / "log") as url:
        address, prompts = url(), [json.loads(line)["prompt"] for line in lines]
        specrl("rollout", "set", folder, "off")
        specrl("rollout", "compare", folder, "fixed:4")
        with under_load([address], prompts, MAX_TOKENS, CONCURRENCY):
            time.sleep(60 * args.minutes)
            live = json.loads(specrl("rollout", "status", folder, "--json"))
    flags = ["--prompts", args.prompts, "--concurrency", CONCURRENCY, "--max-tokens", MAX_TOKENS, "--json"]
    controllers = ["--controller", "off", "--controller", "fixed:4"]
    rows = json.loads(specrl("eval", *controllers, *flags, *args.eval_flags))["rows"]
    off, fixed = (row["end_to_end_tokens_per_second"] for row in rows)
    return {key: live[key] for key in ("speedup", "speedup_interval", "pairs")} | {"eval": fixed / off}


def main():
    studies = {study.__name__: study for study in (rollback, compare)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("prompts", type=Path, nargs="?")
    parser.add_argument("--engine", choices=("builtin", "vllm"), default="builtin", help="for rollback")
    parser.add_argument("--minutes", type=float, default=4, help="of the live comparison")
    args, eval_flags = parser.parse_known_args()
    args.eval_flags = eval_flags
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(studies[args.study](args, Path(scratch))))


if __name__ == "__main__":
    main()
