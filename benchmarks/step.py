"""The engine's step beside that of a release, each in its own process, taking turns.

python -m benchmarks.step host                    # host time, with models that cost nothing
python -m benchmarks.step shared                  # two engines on the same cores
python -m benchmarks.step capacity --run RUN --trace azure_conv.csv    # simulated; the release alone
python -m benchmarks.step fit --run RUN           # simulated; this checkout alone
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.releases import RELEASE, ROOT, source_of
from specrl.cli.main import OPENMP_DEFAULTS
from specrl.engine.config import DEFAULT_TARGET
from specrl.engine.core.observation import Priors
from specrl.engine.core.settings import Setting
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recordings import FORMAT_VERSION, RecordingSet
from specrl.engine.storage import open_arrays, save_arrays
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.step import Drift
from specrl.envs.workload.requests import resized


@contextmanager
def worker(root):
    command = [sys.executable, ROOT / "benchmarks" / "step_worker.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    defaults = OPENMP_DEFAULTS if root == ROOT else {}  # as each side's own command line has it
    with subprocess.Popen(command, env=defaults | os.environ | {"PYTHONPATH": str(root)}, **pipes) as process:

        def ask(method, **arguments):
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@contextmanager
def both_sides(commit):
    """The release's worker, and this checkout's."""
    with ExitStack() as stack:
        folder = stack.enter_context(source_of(commit))
        yield [stack.enter_context(worker(root)) for root in (folder, ROOT)]


def interleaved(sides, starts, turns, steps, **load):
    """[turns, side, (seconds, tokens)]. Who goes first alternates."""
    results = np.zeros((starts * turns, 2, 2))
    for turn in range(starts * turns):
        if turn % turns == 0:
            for ask in sides:
                ask("start", **load)
        for side in (turn % 2, 1 - turn % 2):
            results[turn, side] = list(sides[side]("run", steps=steps).values())
    return results


def speedup(results):
    """This checkout's tokens a second over the release's, with a 95% interval from resampling the turns."""
    picks = np.random.default_rng(0).integers(len(results), size=(2000, len(results)))
    totals = np.concatenate([results.sum(0)[None], results[picks].sum(1)])
    rates = totals[..., 1] / totals[..., 0]
    ratios = rates[:, 1] / rates[:, 0]
    return "{:.2f} ({:.2f} to {:.2f})".format(ratios[0], *np.quantile(ratios[1:], [0.025, 0.975]))


def host(args):
    settings = {
        "depth 4": {"depth": 4},
        "with floor and trim": {"depth": 4, "floor": 1e-9, "trim": True},
        "plain": {},
    }
    with both_sides(args.release) as sides:
        for (name, setting), batch in product(settings.items(), (256, 32, 1)):
            results = interleaved(sides, 3 if batch > 1 else 10, 4, 16, batch=batch, setting=setting)
            before, after = 1e3 * results[..., 0].mean(0) / 16
            print(f"{name}, batch {batch}: {before:.2f} ms, now {after:.2f}; {speedup(results)} times less")


def shared(args):
    """Two engines on the same cores, against one alone. A fair share is half."""
    with ExitStack() as stack:
        pairs = list(zip(*(stack.enter_context(both_sides(args.release)) for _ in range(2)), strict=True))
        for name, pair in zip(("the release", "this checkout"), pairs, strict=True):
            for ask in pair:
                ask("start", batch=1, setting={"depth": 2}, target=DEFAULT_TARGET)
            with ThreadPoolExecutor(2) as pool:
                turns = [
                    [pair[0]("run", steps=8), *pool.map(lambda ask: ask("run", steps=8), pair)]
                    for _ in range(8)
                ]
            alone, *together = np.array([[part["seconds"] for part in turn] for turn in turns]).sum(0)
            print(f"{name}: each of two runs at {alone / np.mean(together):.2f} of its speed alone")


def capacity(args):
    """The release's, for docs/results.md. Its depth is chosen on the scored rows, which favours it."""
    settings = [{"depth": 6}, {"depth": 8, "trim": True}, {"depth": 5, "trim": True}]
    with both_sides(args.release) as (release, _), tempfile.TemporaryDirectory() as run:
        for name in ("recordings.safetensors", "scored.safetensors"):  # it reads only version 1
            with open_arrays(args.run / name, "recordings", FORMAT_VERSION) as (header, arrays):
                for request in header["requests"]:
                    request.pop("max_tokens", None)
                save_arrays(Path(run, name), "recordings", 1, header | {"version": 1}, arrays)
        share_met = partial(release, "share_met", run=run, trace=str(args.trace))
        best, low, high = max(settings, key=lambda setting: share_met(rate=2.8, setting=setting)), 1.5, 4.0
        for _ in range(7):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if share_met(rate=middle, setting=best) >= 0.9 else (low, middle)
        print(f"Simulated, the release: {low:.2f} requests a second, with {best}")


def fit(args):
    """Steps vary by 10%, and one in 25 stalls for five times as long."""
    recorded = RecordingSet.load(args.run)
    texts = [resized(replay_request(recording), None, 2000) for recording in recorded.recordings]
    for hardware, batch in ((None, 1), (None, 8), ("h100:27b:0.5b", 8), ("h100:27b:0.5b", 128)):
        machine = Machine.of(on_hardware(recorded, hardware), batch, 8)
        truth, knee = machine.priors.costs, machine.priors.costs.target.knee_tokens
        flat = replace(
            truth.target, seconds=tuple(np.maximum(truth.target.seconds, 2 * truth.target.curve(knee)))
        )
        cases = {
            "twice as slow": (truth, 2.0),
            "twice as fast": (truth, 0.5),
            "bent": (replace(truth, target=flat), 1.0),
        }
        for name, (profile, drift) in cases.items():
            errors = [_fit_error(machine, texts, profile, drift, seed) for seed in range(20)]
            label = f"{hardware or 'the run'}, batch {batch}, {name}"
            print(f"Simulated, {label}: {np.mean(errors):.1%} on average, {max(errors):.1%} at worst")


def _fit_error(machine, texts, profile, drift, seed):
    """The mean error in the cost of the passes that ran, 50 steps after the change."""
    twin, rng, records = Simulator(machine, seed=seed), np.random.default_rng(seed), []
    twin.adopt(Priors(profile, machine.priors.calibration))
    for index in range(machine.max_batch_size):
        twin.submit(texts[(seed + index) % len(texts)])
    twin.fill()
    for factor in [1.0] * 100 * (drift != 1) + [drift] * 50:
        twin.set_drift(Drift(target=factor * (5 if rng.random() < 0.04 else 1), jitter=0.1))
        records.append(twin.advance(Rule({1: Setting(int(rng.integers(5)))})))
    passes = [(record.observation.context, record.used) for record in records[-50:]]
    truth = machine.priors.costs
    return np.mean(
        [abs(twin.costs.verify_seconds(*p) / (drift * truth.verify_seconds(*p)) - 1) for p in passes]
    )


def main():
    studies = {study.__name__: study for study in (host, shared, capacity, fit)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="study", required=True)
    for name, needs in {
        "host": (),
        "shared": (),
        "capacity": ("run", "trace"),
        "fit": ("run",),
    }.items():
        command = commands.add_parser(name)
        for flag in needs:
            command.add_argument(f"--{flag}", type=lambda text: Path(text).resolve(), required=True)
        if name != "fit":
            command.add_argument("--release", default=RELEASE, help="the commit to compare with")
    args = parser.parse_args()
    studies[args.study](args)


if __name__ == "__main__":
    main()
