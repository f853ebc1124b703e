"""Measures and checks the GPU path, on random weights of real shapes. It needs no network and no install.

Each stage has its own process and time limit, and every figure is printed and saved as it comes, so a crash
or a hang loses only the rest of its own stage. A missed speed target is reported, and fails nothing.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Each stage's time limit in seconds. The measurements run first, as far as the time for all allows.
LIMITS = {
    "steps": 180,
    "kernels": 120,
    "logits": 120,
    "load": 240,
    "hybrid": 180,
    "tiles": 120,
    "memory": 120,
    "exact": 240,
    "tests": 400,
    "training": 240,
}
OUT_OF_TIME = "left for another run (--stages)"
TESTS = [
    "tests/kernels/test_triton.py",
    "tests/kernels/test_triton_generation.py",
    "tests/kernels/test_triton_hybrid.py",
    "tests/engine/test_graphs.py",
    "tests/engine/test_sampling.py",
]


def command_for(stage, smoke, scratch):
    if stage == "tests":
        return ["pytest", "-q", "-p", "no:cacheprovider", *TESTS]
    if stage == "training":
        pair = ("tiny-target", "tiny-draft", "cpu") if smoke else ("llama-8b", "llama-1b", "cuda")
        flags = "--target {} --draft {} --device {}".format(*pair).split()
        minutes = "0.2" if smoke else "1"
        return [
            "specrl",
            "train",
            "--live-only",
            "--random-weights",
            *flags,
            "--minutes",
            minutes,
            "--out",
            scratch,
        ]
    return ["benchmarks.gpu_stages", stage, *["--smoke"] * smoke]


def run_stage(command, seconds, environment, on_line):
    """Returns "passed", "FAILED" or "TIMED OUT"."""
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        reader = threading.Thread(target=lambda: [on_line(line.rstrip()) for line in process.stdout])
        reader.start()
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its children too, which would hold the GPU
            reader.join()


def save(path, report):
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(report, indent=2) + "\n")
    partial.replace(path)


def check(commands, limits, environment, out=None, seconds=math.inf):
    report, deadline = {}, time.monotonic() + seconds
    for stage, command in commands.items():
        entry, started = report.setdefault(stage, {"result": "running", "output": []}), time.monotonic()
        print(f"\n== {stage}", flush=True)

        def on_line(line, entry=entry):
            print(line, flush=True)
            entry["output"].append(line)
            if out:
                save(out, report)

        left = deadline - started
        result = (
            run_stage(command, min(limits[stage], left), environment, on_line) if left > 0 else "TIMED OUT"
        )
        entry["result"] = OUT_OF_TIME if result == "TIMED OUT" and left < limits[stage] else result
        on_line(f"== {stage}: {entry['result']} after {time.monotonic() - started:.0f} s")
    print("\n" + ", ".join(f"{stage}: {entry['result']}" for stage, entry in report.items()))
    return all(entry["result"] in ("passed", OUT_OF_TIME) for entry in report.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stages", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--skip-training", action="store_true", help="leave out the live PPO")
    parser.add_argument("--out", type=Path, help="also keep the report in this JSON file")
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies the time limits")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all stages together")
    parser.add_argument("--smoke", action="store_true", help="run on a CPU, with tiny models")
    options = parser.parse_args()
    if options.out and (options.out.is_dir() or not options.out.parent.is_dir()):
        parser.error(f"Cannot write {options.out}. Name a file in a folder that exists.")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    if options.smoke:
        print("A smoke test under Triton's interpreter: the timings mean nothing.")
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif subprocess.call(
        [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    ):
        parser.error("PyTorch sees no CUDA device here. Add --smoke to run on the CPU.")
    with tempfile.TemporaryDirectory() as scratch:
        commands = {
            stage: [sys.executable, "-m", *command_for(stage, options.smoke, scratch)]
            for stage in LIMITS
            if stage in options.stages and not (stage == "training" and options.skip_training)
        }
        limits = {stage: options.patience * seconds for stage, seconds in LIMITS.items()}
        return 0 if check(commands, limits, environment, options.out, 60 * options.minutes) else 1


if __name__ == "__main__":
    sys.exit(main())
