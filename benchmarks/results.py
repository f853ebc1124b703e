"""The simulated tables of docs/results.md. Each study prints one JSON object for each seed.

    python -m benchmarks.results bundled RUN                  # first: makes RUN of the bundled recordings
    python -m benchmarks.results record RUN held-out.jsonl    # or, for a run of your own; loads the models
    python -m benchmarks.results capacity|reward RUN --trace azure_conv.csv --out DIR
    python -m benchmarks.results throughput|hidden-costs RUN

Policies and rules learn from RUN's recordings and the trace's later rows. They are scored on other
recordings and the trace's first 2,000 rows.
"""

import argparse
import json
import subprocess
import sys
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

from specrl import Policy, SamplingParams
from specrl.agents.checkpoint import RunFolder
from specrl.agents.gains import Gain
from specrl.agents.live import USUAL_BATCH, LiveSource
from specrl.agents.ppo import Learner
from specrl.agents.preparation import tuning_task
from specrl.agents.search import tune_constants
from specrl.agents.task import Task
from specrl.agents.tuning import Tuner
from specrl.api import config_for
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.load import open_engine
from specrl.engine.policy.auto import auto
from specrl.engine.policy.file import from_stored_form
from specrl.engine.policy.names import RuleSpec
from specrl.engine.policy.rules import OFF, PLANNER
from specrl.engine.recording.recordings import RecordingSet
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import BUNDLED, bundled_recordings
from specrl.envs.workload.requests import Targets, split_held_out
from specrl.envs.workload.scenario import Scenario
from specrl.inputs.arrivals import read_arrivals
from specrl.inputs.prompts import read_prompts
from specrl.inputs.requests import usable_requests

H100, SCORED_ROWS = "h100:27b:0.5b", 2000
TARGETS = Targets((1.5,), (0.016, 0.06))
LIVE_STEPS, REWARD_RATE, REWARD_EPISODES = 30_000, 2.0, 8
HIDDEN_COSTS = {
    "ragged": Drift(ragged=0.25),
    "late": Drift(late=0.9),
    "stairs": Drift(graph_tokens=256),
    "experts": Drift(experts=0.8),
    "stale": Drift(stale=0.5),
}
RIVALS = ("fixed", "table", "lookup", "confidence", "dspark", "best-rule")


class Study:
    """A simulated machine, with one task to tune on and one to score on."""

    def __init__(self, run, seed, hardware=H100, ragged_charge=0.0, trace=None, hide_lengths=False):
        recorded, size = on_hardware(RecordingSet.load(run), hardware), 256 if hardware else 32
        self.machine = Machine.of(recorded, size, 8, None, ragged_charge)
        self.scenario = Scenario(max_batch_size=size, seed=seed)
        learned_on = scored_on = self.scenario
        if trace:
            rows = read_arrivals(trace)
            self.scenario = replace(
                self.scenario, objective="goodput", targets=TARGETS, hide_lengths=hide_lengths
            )
            learned_on = replace(self.scenario, trace=rows[SCORED_ROWS:])
            scored_on = replace(self.scenario, trace=rows[:SCORED_ROWS], num_requests=SCORED_ROWS)
        scored = RecordingSet.load(run / "scored.safetensors").recordings
        texts = [[replay_request(r) for r in each] for each in (recorded.recordings, scored)]
        attainment = 0.9 if trace else None
        self.tuning = Task(self.machine, texts[0], learned_on, 8000, attainment)
        self.scored = Task(self.machine, texts[1], scored_on, 12000, attainment)

    def speedups(self, controller, seed, drift=Drift()):  # noqa: B008 (frozen)
        """At each batch size, on the scored texts in this seed's order."""
        task, rng = self.scored, np.random.default_rng(seed)
        order = [task.texts[index] for index in rng.permutation(len(task.texts))]
        return np.divide(
            replace(task, texts=order, drift=drift).scores(controller), replace(task, texts=order).scores(OFF)
        )

    def later_rows(self, folder):
        """The trace's rows to learn from, as a file."""
        folder.mkdir(parents=True, exist_ok=True)
        rows = (
            f"{row.time:.6f},{row.prompt_tokens},{row.output_tokens}\n" for row in self.tuning.scenario.trace
        )
        (path := folder / "later-rows.csv").write_text("time_s,prompt_tokens,output_tokens\n" + "".join(rows))
        return path


def train(args, name, seed, *flags):
    """Runs `specrl train` unless that run exists. Returns its export and its tuned rules."""
    folder = RunFolder(args.out / f"{name}-{seed}")
    if not folder.summary.exists():
        texts = args.out / f"texts-{seed}"  # with the run's own held-out ones, since training holds out again
        texts.mkdir(parents=True, exist_ok=True)
        for part in ("recordings", "held-out"):
            RecordingSet.load(args.run / f"{part}.safetensors").save(texts / f"recordings-{part}.safetensors")
        command = [
            "train",
            "--simulate",
            "--recordings",
            texts,
            "--minutes",
            args.minutes,
            "--seed",
            seed,
            *flags,
        ]
        words = [sys.executable, "-m", "specrl", *map(str, command), "--out", str(folder.path)]
        subprocess.run(words, check=True, stdout=sys.stderr)
    policy, state = Policy.load(folder.policy), folder.load_checkpoint()
    rules = {name: from_stored_form(stored, {}) for name, stored in state.rules.items()}
    return policy, rules


def record(args, seed):
    trained = RecordingSet.load(args.run)
    engine = open_engine(config_for({}, trained.about))
    found = engine.record(usable_requests(read_prompts(args.prompts), engine, SamplingParams(seed=0)))
    replace(trained, recordings=list(found.values())).save(args.run / "scored.safetensors")
    return {"recorded": len(found)}


def bundled(args, seed):
    """The bundled held-out texts are scored, so the run holds out others for training to choose on."""
    recorded, scored = bundled_recordings(), RecordingSet.load(RunFolder(BUNDLED).held_out).recordings
    parts = dict(zip(("recordings", "held-out"), split_held_out(recorded.recordings), strict=True))
    args.run.mkdir(parents=True)
    for name, texts in (parts | {"scored": scored}).items():
        replace(recorded, recordings=texts).save(args.run / f"{name}.safetensors")
    return {name: len(texts) for name, texts in parts.items()} | {"scored": len(scored)}


def capacity(args, seed):
    study = Study(args.run, seed, trace=args.trace, hide_lengths=args.hide_lengths)
    flags = ["--hardware", H100, "--max-batch-size", 256, "--arrivals", study.later_rows(args.out)]
    flags += ["--slo-ttft", 1.5, "--slo-tpot", "0.016,0.06", *["--hide-lengths"] * args.hide_lengths]
    policy, rules = train(args, "hidden" if args.hide_lengths else "capacity", seed, *flags)
    controllers = {"export": policy.controller, "auto": auto()}
    controllers |= {name: rules[name] for name in ("slack", "planner", "chunked")}
    result = {name: study.scored.capacity(controller) for name, controller in controllers.items()}
    return (
        result
        | {"chunked is": str(rules["chunked"])}
        | {key: policy.summary[key] for key in ("chosen", "gains")}
    )


def reward(args, seed):
    """The export's latencies over `auto`'s, with no targets, after training for the p99 of TPOT."""
    study = Study(args.run, seed, trace=args.trace)
    flags = ["--hardware", H100, "--max-batch-size", 256, "--arrivals", study.later_rows(args.out)]
    policy, _ = train(
        args, "reward", seed, *flags, "--rate", REWARD_RATE, "--reward", "benchmarks.rewards:p99_tpot"
    )
    scenario = replace(study.scored.scenario, objective="throughput", targets=Targets(), num_requests=500)
    task, episode = replace(study.scored, scenario=scenario), SimulatedEpisode(study.machine)

    def log_percentiles(controller, load):
        episode.play(controller, load)
        return np.log(np.quantile(episode.latencies(), [0.5, 0.99], axis=1)).T.ravel()

    loads = [task.arriving(REWARD_RATE, 100 * seed + index) for index in range(REWARD_EPISODES)]
    ours, theirs = (
        np.array([log_percentiles(c, load) for load in loads]).T for c in (policy.controller, auto())
    )
    names = ("median TTFT", "p99 TTFT", "median TPOT", "p99 TPOT")
    result = {name: np.exp(Gain.of(*pair)[:3]) for name, *pair in zip(names, ours, theirs, strict=True)}
    return result | {"auto's": np.exp(theirs.mean(1)), "gains": policy.summary["gains"]}


@cache
def _rivals(run, hardware, charge):
    """They know how long the scored prompts are, as in `specrl eval`."""
    study = Study(run, 0, hardware, charge)
    task = tuning_task(study.machine, study.tuning.texts, study.scored.texts, study.scenario)
    tuner = Tuner(replace(task, effort=12000))
    return study, {rival: tuner.tune(RuleSpec(rival)) for rival in RIVALS}


def throughput(args, seed):
    result = {}
    for hardware, charge in ((None, 0), (None, 0.14), (H100, 0), (H100, 0.14)):
        study, tuned = _rivals(args.run, hardware, charge)
        rivals = {name: study.speedups(rule, seed) for name, rule in tuned.items()}
        best = np.max([*rivals.values(), np.ones(len(rivals["fixed"]))], axis=0)
        ours = {
            f"{name} over it": study.speedups(c, seed) / best
            for name, c in (("auto", auto()), ("planner", PLANNER))
        }
        result[f"{'h100' if hardware else 'cpu'}-{charge}"] = {
            "best rival": best,
            "fixed": rivals["fixed"],
            **ours,
        }
    return result


def told_speedups(study, drift, seed):
    """The speeds of a planner that knows of the cost. It has no term for staleness, so there it is tuned."""
    machine, task, controller = study.machine, study.scored, PLANNER
    priors = replace(machine.priors, costs=drift.true_costs(machine.priors.costs))
    told = copy(study)
    told.scored = replace(
        task,
        machine=replace(machine, priors=priors, traits=replace(machine.traits, ragged_charge=drift.ragged)),
    )
    if drift.stale:
        controller = tune_constants(replace(study.tuning, drift=drift, effort=3000), 20)
    speedups = told.speedups(controller, seed, Drift(stale=drift.stale))
    return speedups * np.divide(told.scored.scores(OFF), task.scores(OFF))


def hidden_costs(args, seed):
    """Live PPO from `auto`, with the simulator in the live engine's place. Over a told planner."""
    study, result = Study(args.run, seed), {}
    seconds = LIVE_STEPS * study.machine.priors.costs.target.curve(USUAL_BATCH)
    for name, drift in HIDDEN_COSTS.items():
        engine = Simulator(study.machine, replace(drift, jitter=0.03), seed)
        source = LiveSource(engine, study.tuning.texts, study.scenario, seconds)
        learner = Learner(source, auto(), source.settings, seed, auto())
        while learner.played.steps < LIVE_STEPS:
            learner.update(learner.played.steps / LIVE_STEPS)
        told, controllers = (
            told_speedups(study, drift, seed),
            {"planner": PLANNER, "auto": auto(), "live": learner.network},
        )
        ratios = {label: study.speedups(each, seed, drift) / told for label, each in controllers.items()}
        result[name] = {label: np.array([geometric_mean(x), x.min()]) for label, x in ratios.items()}
    return result


def main():
    studies = (bundled, record, capacity, reward, throughput, hidden_costs)
    by_name = {study.__name__.replace("_", "-"): study for study in studies}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=by_name)
    parser.add_argument("run", type=Path)
    parser.add_argument("prompts", type=Path, nargs="?")
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/results"), help="for the trainings")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--minutes", type=float, default=5, help="of each training")
    parser.add_argument("--hide-lengths", action="store_true", help="for capacity")
    args = parser.parse_args()
    if args.study != "record":
        torch.set_num_threads(1)
    for seed in args.seeds[: 1 if args.study in ("bundled", "record") else None]:
        result = by_name[args.study](args, seed)
        print(json.dumps({"seed": seed, **result}, default=lambda array: array.round(3).tolist()), flush=True)


if __name__ == "__main__":
    main()
