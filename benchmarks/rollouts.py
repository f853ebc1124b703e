"""Simulated: the time for 256 RL rollouts with long-tailed lengths on an H100, by controller."""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from specrl.engine.core.plan import Controller
from specrl.engine.core.settings import Setting
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.policy.auto import auto
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.engine.recording.recordings import Recording, RecordingSet
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import bundled_recordings
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import resized

ANSWERS, PROMPT_TOKENS, MEDIAN_TOKENS, MAX_TOKENS, JOBS = 256, 128, 400, 8192, 8
ORACLE = Rule({1: Setting(8, lookup_depth=8, is_oracle=True)})


def joined(recorded: RecordingSet, length: int, rng: np.random.Generator) -> Recording:
    """Several answers in a row. One that is repeated would stay easy or hard, as no long text does."""
    parts = [recorded.recordings[n] for n in rng.integers(len(recorded.recordings), size=1 + length // 50)]
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
    return replace(parts[0], **{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})


def job(recorded: RecordingSet, seed: int, *, hides_lengths: bool) -> Load:
    """Lengths are log-normal. A hidden one is an end of text before a cap that all share."""
    rng, requests = np.random.default_rng(seed), []
    for length in rng.lognormal(np.log(MEDIAN_TOKENS), 1, ANSWERS).clip(8, MAX_TOKENS).astype(int).tolist():
        text = replay_request(joined(recorded, length, rng))
        request = resized(text, PROMPT_TOKENS, MAX_TOKENS if hides_lengths else length)
        requests.append(replace(request, ends_after=length, in_job=True))
    return Load(requests, ANSWERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recordings", type=Path, help="default: the bundled ones")
    parser.add_argument("--hardware", nargs="+", default=["h100:8b:0.5b", "h100:8b:eagle3", "h100:27b:0.5b"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    source = RecordingSet.load(options.recordings) if options.recordings else bundled_recordings()
    for hardware in options.hardware:
        machine = Machine.of(recorded := on_hardware(source, hardware), ANSWERS, 8)

        def seconds(controller: Controller, loads: list[Load], machine: Machine = machine) -> float:
            return geometric_mean(
                SimulatedEpisode(machine).play(controller, load).busy_seconds for load in loads
            )

        for hides in (True, False):
            loads = [job(recorded, options.seed + n, hides_lengths=hides) for n in range(JOBS)]
            best, depth = min((seconds(Rule({1: Setting(depth)}), loads), depth) for depth in range(9))
            plain = [
                replace(load, requests=[replace(r, in_job=False) for r in load.requests]) for load in loads
            ]
            gains = ", ".join(
                f"{name} {best / seconds(one, loads):.3f} ({best / seconds(one, plain):.3f} for throughput)"
                for name, one in (("planner", PLANNER), ("auto", auto()), ("oracle", ORACLE))
            )
            print(
                f"{hardware}, lengths {'hidden' if hides else 'known'}: fixed:{depth} {best:.1f} s; {gains}"
            )


if __name__ == "__main__":
    main()
