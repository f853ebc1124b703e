"""What a step costs apart from its models.

python -m benchmarks.step host         # the built-in engine's host time, with models that cost nothing
python -m benchmarks.step simulator    # the simulator's steps a second
python -m benchmarks.step fit          # simulated: how fast the cost fit follows a change
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from unittest.mock import patch

import gymnasium
import numpy as np

from benchmarks.scripted_models import script
from specrl import LLM, SamplingParams
from specrl.engine.builtin.verification import Verification
from specrl.engine.config import DEFAULT_DRAFT
from specrl.engine.core.observation import Priors
from specrl.engine.core.settings import Setting
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.models.runner import Runner
from specrl.engine.policy.auto import auto
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.engine.requests import Request
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import bundled_recordings
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import bundled_prompts, cycled, resized
from specrl.evaluation.runs import run_alone

SETTINGS = {"plain": Setting(), "depth 4": Setting(4), "with threshold and trim": Setting(4, 1e-9, True)}
H100 = "h100:27b:0.5b"


def seconds(work, repeats=9):
    """The median, after one run to warm up."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def _fill(engine, batch, **targets):
    engine.reset()
    for index, text in enumerate(cycled(bundled_prompts(), batch)):
        prompt = (engine.tokenizer.encode_prompt(text) * 300)[: 300 + index]
        engine.submit(Request(prompt, SamplingParams(450, ignore_eos=True), **targets))
    engine.fill()


def _wait_to_pass(engine, rule):
    """From the arrival of a step's tokens to the call of the next step's first pass: a GPU's idle time."""
    arrivals, gaps, wait, run = [], [], Verification.wait, Runner.run

    def waited(*arguments):
        verified = wait(*arguments)
        arrivals.append(time.perf_counter())
        return verified

    def ran(*arguments):
        if arrivals:
            gaps.append(time.perf_counter() - arrivals.pop())
        return run(*arguments)

    # On a GPU, detokenising waits until the pass is launched.
    with (
        patch.object(Verification, "wait", waited),
        patch.object(Runner, "run", ran),
        patch.object(engine, "_do_chores", lambda _: None),
    ):
        for _ in range(40):
            engine.advance(rule)
    return median(gaps)


def host():
    """Prompts have 300 tokens or more. Detokenising counts."""
    limits = {"max_batch_size": 256, "kv_cache_tokens": 200_000, "max_model_len": 1024}
    engine = LLM("off", target=DEFAULT_DRAFT, draft=DEFAULT_DRAFT, **limits).engine
    script(engine.target.model, is_drafter=False, is_free=True)
    script(engine.drafter.runner.model, is_drafter=True, is_free=True)
    for (name, setting), batch in product(SETTINGS.items(), (1, 256)):
        _fill(engine, batch)
        taken = seconds(lambda rule=Rule({1: setting}): [engine.advance(rule).outputs for _ in range(8)])  # noqa: B008
        print(f"{name}, batch {batch}: {1e3 * taken / 8:.3f} ms")
    for name, rule in [*((name, Rule({1: one})) for name, one in SETTINGS.items()), ("auto", auto())]:
        _fill(engine, 1)
        print(f"{name}, batch 1, from the wait to the next pass: {1e3 * _wait_to_pass(engine, rule):.3f} ms")
    for batch in (1, 32, 256):
        _fill(engine, batch, slo_tpot=1.0)  # with targets, both of the network's branches run
        step = seconds(lambda: [engine.advance(auto()).outputs for _ in range(4)]) / 4
        seen = engine.observe()
        ours, rule = np.median(
            [[seconds(partial(c.decide, seen)) for c in (auto(), PLANNER)] for _ in range(50)], 0
        )
        print(
            f"auto, batch {batch}: {1e3 * step:.3f} ms; "
            f"network {(ours - rule) / step:.1%}, with planner {ours / step:.1%}"
        )


def simulator():
    """At batch 32, under `planner`."""
    recorded = on_hardware(bundled_recordings(), H100)
    machine, load = (
        Machine.of(recorded, 32, 8),
        Load(list(map(replay_request, recorded.recordings)), 32, 200_000),
    )
    steps = len(run_alone(Simulator(machine), PLANNER, load).steps)
    rate = steps / seconds(lambda: SimulatedEpisode(machine).play(PLANNER, load))
    print(f"When tuning: {rate:,.0f} steps a second")
    env = gymnasium.make("specrl.envs:specrl/Twin-v1", recordings=recorded, concurrency=32)

    def play(action=env.action_space.nvec - 1):
        env.reset(seed=0)
        for _ in range(3000):
            if any(env.step(action)[2:4]):
                env.reset()

    print(f"Through Gymnasium, resets included: {3000 / seconds(play):,.0f} steps a second")


def fit():
    """Steps vary by 10%, and one in 25 stalls for five times as long."""
    recorded = bundled_recordings()
    texts = [resized(replay_request(recording), None, 2000) for recording in recorded.recordings]
    for hardware, batch in ((None, 1), (None, 8), (H100, 8), (H100, 128)):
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
            label = f"{hardware or 'the bundled CPU'}, batch {batch}, {name}"
            print(f"Simulated, {label}: {np.mean(errors):.1%} on average, {max(errors):.1%} at worst")


def _fit_error(machine, texts, profile, drift, seed):
    """The mean error in the cost of the passes that ran, 50 steps after the change."""
    simulator, rng, records = Simulator(machine, Drift(jitter=0.1), seed), np.random.default_rng(seed), []
    simulator.adopt(Priors(profile, machine.priors.calibration))
    for index in range(machine.max_batch_size):
        simulator.submit(texts[(seed + index) % len(texts)])
    simulator.fill()
    for factor in [1.0] * 100 * (drift != 1) + [drift] * 50:
        simulator.arrays.state["drift"]["target"] = factor * (5 if rng.random() < 0.04 else 1)
        records.append(simulator.advance(Rule({1: Setting(int(rng.integers(5)))})))
    passes = [(record.observation.context, record.used) for record in records[-50:]]
    truth = machine.priors.costs
    return np.mean(
        [abs(simulator.costs.verify_seconds(*p) / (drift * truth.verify_seconds(*p)) - 1) for p in passes]
    )


if __name__ == "__main__":
    studies = {study.__name__: study for study in (host, simulator, fit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    studies[parser.parse_args().study]()
