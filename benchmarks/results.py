"""The simulated tables of docs/results.md. Each study prints one JSON object for each seed.

    python -m benchmarks.results bundled RUN                  # first: makes RUN of the bundled recordings
    python -m benchmarks.results record RUN held-out.jsonl    # or, for a run of your own; loads the models
    python -m benchmarks.results capacity|hidden RUN --trace azure_conv.csv --out DIR
    python -m benchmarks.results throughput|live-only RUN --out DIR
    python -m benchmarks.results ablations RUN --trace azure_conv.csv

Policies and rules learn from RUN's recordings and the trace's later rows. They are scored on other
recordings and the trace's first 2,000 rows.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

from specrl import Policy, SamplingParams
from specrl.agents import ppo
from specrl.agents.checkpoint import RunFolder
from specrl.agents.curriculum import LOADS_AROUND_CAPACITY
from specrl.agents.preparation import tuning_task
from specrl.agents.task import Task
from specrl.agents.tuning import Tuner
from specrl.api import config_for
from specrl.engine.costs.hardware import on_hardware
from specrl.engine.load import open_engine
from specrl.engine.policy.actions import Actions
from specrl.engine.policy.file import from_stored_form
from specrl.engine.policy.rules import AUTO, OFF
from specrl.engine.policy.names import RuleSpec
from specrl.engine.recording.recordings import RecordingSet
from specrl.envs.env import StepEnv
from specrl.envs.episode import EngineEpisode
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import BUNDLED, bundled_recordings
from specrl.envs.simulator.drift import Drift
from specrl.envs.workload.requests import Targets, split_held_out
from specrl.envs.workload.scenario import Scenario
from specrl.inputs.arrivals import read_arrivals
from specrl.inputs.prompts import read_prompts
from specrl.inputs.requests import usable_requests

H100, SCORED_ROWS = "h100:27b:0.5b", 2000
TARGETS = Targets((1.5,), (0.016, 0.06))
OTHER_TARGETS = {
    "first token in 0.8 s": Targets((0.8,), (0.016, 0.06)),
    "all at 14 ms": Targets((1.5,), (0.014,)),
    "3 s, and 12, 25 or 100 ms": Targets((3.0,), (0.012, 0.025, 0.1)),
}
DRIFTS = {"target twice as slow": Drift(target=2), "drafter twice as slow": Drift(draft=2)}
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

    def speedups(self, controller):
        return np.divide(self.scored.scores(controller), self.scored.scores(OFF))

    def under(self, targets=TARGETS, drift=Drift()):  # noqa: B008 (frozen)
        return replace(self.scored, scenario=replace(self.scored.scenario, targets=targets), drift=drift)


def train(args, name, seed, *flags):
    """Runs `specrl train` unless that run exists. Returns its export, last network and tuned rules."""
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
    return policy, ppo.network_in(state.network, Actions(8, rules.get("slack", AUTO).constants)), rules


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


def capacity(args, seed, hide_lengths=False):
    study = Study(args.run, seed, trace=args.trace, hide_lengths=hide_lengths)
    later_rows = args.out / f"later-rows-{seed}.csv"
    later_rows.parent.mkdir(parents=True, exist_ok=True)
    rows = (
        f"{row.time:.6f},{row.prompt_tokens},{row.output_tokens}\n" for row in study.tuning.scenario.trace
    )
    later_rows.write_text("time_s,prompt_tokens,output_tokens\n" + "".join(rows))
    flags = ["--hardware", H100, "--max-batch-size", 256, "--arrivals", later_rows, "--slo-ttft", 1.5]
    flags += ["--slo-tpot", "0.016,0.06", *["--hide-lengths"] * hide_lengths]
    policy, network, rules = train(args, "hidden" if hide_lengths else "capacity", seed, *flags)
    slack = rules["slack"]
    controllers = {
        "export": policy.controller,
        "slack": slack,
        "last network": network,
        "auto": AUTO,
        "chunked": rules["chunked"],
    }
    result = {name: study.scored.capacity(controller) for name, controller in controllers.items()}
    at_once = SimulatedEpisode(study.machine).play(slack, study.scored.arriving(1e6))
    result |= {"chosen": policy.summary["chosen"], "chunked is": str(controllers["chunked"])}
    result["slack's rate with all requests at once"] = SCORED_ROWS / at_once.busy_seconds
    others = {name: study.under(targets) for name, targets in OTHER_TARGETS.items()}
    others |= {
        name: study.under(Targets((1.5 * d.target,), tuple(x * d.target for x in TARGETS.tpot)), d)
        for name, d in DRIFTS.items()
    }
    for name, task in () if hide_lengths else others.items():
        result[name] = {n: task.capacity(controllers[n]) for n in ("export", "slack", "auto")}
    return result


def hidden(args, seed):
    return capacity(args, seed, hide_lengths=True)


def throughput(args, seed):
    result = {}
    for hardware, charge in ((None, 0), (None, 0.14), (H100, 0), (H100, 0.14)):
        study, name = Study(args.run, seed, hardware, charge), f"{'h100' if hardware else 'cpu'}-{charge}"
        flags = ["--hardware", H100, "--max-batch-size", 256] if hardware else []
        policy = train(args, name, seed, *flags, "--ragged-charge", charge)[0]
        # The rivals know how long the scored prompts are, as in `specrl eval`.
        tuner = Tuner(
            replace(
                tuning_task(study.machine, study.tuning.texts, study.scored.texts, study.scenario),
                effort=12000,
            )
        )
        rivals = {rival: study.speedups(tuner.tune(RuleSpec(rival))) for rival in RIVALS}
        best = np.max([*rivals.values(), np.ones(len(rivals["fixed"]))], axis=0)
        ours = {"export": policy if policy.is_plain else policy.controller, "auto": AUTO}
        result[name] = {"chosen": policy.summary["chosen"], "best rival": best, **rivals}
        result[name] |= {
            f"{label} over it": study.speedups(controller) / best for label, controller in ours.items()
        }
    return result


def live_only(args, seed):
    """`--live-only` training, with the simulator in the live engine's place, over `best-rule`."""
    study, result = Study(args.run, seed), {}
    best_rule = study.speedups(Tuner(study.tuning).tune(RuleSpec("best-rule")))
    for name, changes in (("as trained", {}), ("no warm start", {"rule_share": None})):
        episode = EngineEpisode(Simulator(study.machine), Actions(8))
        seconds = 25_000 * study.machine.priors.costs.target.seconds[0]
        env, settings = ppo.live_setup(
            episode, study.tuning.texts, study.scenario, seconds, from_scratch=True
        )
        learner = ppo.Learner([env], replace(settings, **changes), seed)
        while learner.steps + settings.hold * settings.rollout_steps <= 25_000:
            learner.update(learner.steps / 25_000)
        ratios = study.speedups(learner.network) / best_rule
        result[name] = {"steps": learner.steps, "mean": geometric_mean(ratios), "lowest": ratios.min()}
    return result


def ablations(args, seed):
    """Capacity after PPO with one part removed. A warm start hides the effect, so some variants have none."""
    study, result = Study(args.run, seed, trace=args.trace), {}
    rate = study.tuning.capacity(AUTO)
    task = study.tuning.at_rates([share * rate for share in LOADS_AROUND_CAPACITY])
    whole = ppo.IN_SIMULATION["goodput"]
    cold = replace(whole, rule_share=None)
    variants = {
        "whole": whole,
        "no horizon": replace(whole, discount=0.0),
        "cold": cold,
        "cold, no held actions": replace(cold, hold=1, rollout_steps=256, discount=0.99, gae_lambda=0.95),
        "cold, no randomisation": cold,
    }
    for name in args.only or variants:
        randomise = "no randomisation" not in name
        envs = [
            StepEnv(SimulatedEpisode(study.machine), task.texts, task.scenario, randomise=randomise)
            for _ in range(ppo.SIMULATED_ENVS)
        ]
        learner = ppo.Learner(envs, variants[name], seed)
        while learner.steps < args.steps:
            learner.update(learner.steps / args.steps)
        tasks = (study.scored, study.under(OTHER_TARGETS["all at 14 ms"]))
        result[name] = [task.capacity(learner.network) for task in tasks]
    return result


def main():
    studies = (bundled, record, capacity, hidden, throughput, live_only, ablations)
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
    parser.add_argument("--minutes", type=float, default=8, help="of each training")
    parser.add_argument("--steps", type=int, default=600_000, help="of PPO, for each ablation")
    parser.add_argument("--only", nargs="+", help="these ablations")
    args = parser.parse_args()
    if args.study != "record":
        torch.set_num_threads(1)
    for seed in args.seeds[: 1 if args.study in ("bundled", "record") else None]:
        result = by_name[args.study](args, seed)
        print(json.dumps({"seed": seed, **result}, default=lambda array: array.round(3).tolist()), flush=True)


if __name__ == "__main__":
    main()
