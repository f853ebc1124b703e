"""The live tables of docs/results.md. Controllers take turns on one engine; run nothing else meanwhile.

    python -m benchmarks.live throughput RUN held-out.jsonl --policy POLICY --plot docs/speedup.svg
    python -m benchmarks.live goodput RUN held-out.jsonl --trace azure_conv.csv

RUN has the recordings that rules are tuned on and, for throughput, those of `benchmarks.results record`.
The engine is profiled first, and the simulator and every controller get that profile.
"""

import argparse
import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # as the command line does, before torch loads

import numpy as np

from benchmarks.goodput import add_trace_flags, tuned_baseline
from specrl import Policy, SamplingParams
from specrl.agents.preparation import USUAL_TPOT_STEPS, USUAL_TTFT_STEPS, tuning_task
from specrl.agents.tuning import Tuner
from specrl.api import config_for
from specrl.engine.load import open_engine
from specrl.engine.policy.auto import auto
from specrl.engine.policy.names import RuleSpec
from specrl.engine.policy.rules import OFF, PLANNER
from specrl.engine.recording.recordings import RecordingSet
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import Targets, cycled
from specrl.envs.workload.scenario import Scenario
from specrl.evaluation.comparison import compare
from specrl.evaluation.verdict import Evaluation
from specrl.inputs.prompts import read_prompts
from specrl.inputs.requests import usable_requests
from specrl.reports.evaluation import speedup_chart

PROMPTS, ANSWER_TOKENS = 14, 40  # two of each kind; short answers, so that a run covers many
TOKENS = {1: 280, 2: 320, 4: 320, 8: 320, 16: 384, 32: 512}  # for each controller, by batch size

report = partial(print, file=sys.stderr, flush=True)


def prepare(args, slots):
    recorded = RecordingSet.load(args.run)
    engine = open_engine(config_for({"max_model_len": 2048}, recorded.about), slots)
    machine = Machine.of(replace(recorded, costs=engine.profile(args.profile_seconds)), 32, 8)
    engine.adopt(machine.priors)
    requests = usable_requests(read_prompts(args.prompts), engine, SamplingParams(seed=0))
    policy = args.policy and replace(Policy.load(args.policy), priors=machine.priors)
    return engine, machine, requests, policy, [replay_request(r) for r in recorded.recordings]


def throughput(args):
    """Speed-ups at each batch size, live and simulated, and the simulator's error."""
    engine, machine, requests, policy, texts = prepare(args, slots=128)
    replays = [replay_request(r) for r in RecordingSet.load(args.run / "scored.safetensors").recordings]
    requests, replays = (
        [replace(r, params=replace(r.params, max_tokens=ANSWER_TOKENS)) for r in pool[:PROMPTS]]
        for pool in (requests, replays)
    )
    dspark = Tuner(tuning_task(machine, texts, replays, Scenario(list(TOKENS)))).tune(RuleSpec("dspark"))
    controllers = {"policy": policy or auto(), "dspark": dspark, "off": OFF}

    def evaluate(engine, pool):
        comparisons = []
        for size, tokens in TOKENS.items():
            load = Load(cycled(pool, max(size, PROMPTS)), size, tokens)
            comparisons.append(compare(engine, controllers, f"batch {size}", [load], on_run=report))
            report([comparisons[-1].row(name, "off")["speedup"] for name in controllers])
        return Evaluation(comparisons, controllers, engine.describe())

    simulated, measured = evaluate(Simulator(machine), replays), evaluate(engine, requests)
    if args.plot:
        opening = '<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" style="background:#fff"'
        args.plot.write_text(str(speedup_chart(measured)).replace("<svg", opening, 1) + "\n")
    pairs = zip(simulated.rows, measured.rows, strict=True)
    errors = [sim["speedup"] / real["speedup"] - 1 for sim, real in pairs if real["controller"] != "off"]
    return {"live": measured.to_json(), "twin errors": errors, "mean twin error": np.abs(errors).mean()}


def goodput(args):
    """The share of a trace's requests that meet their targets, simulated and live."""
    engine, machine, requests, policy, texts = prepare(args, slots=128)
    plain = machine.priors.costs.target.seconds[0]
    targets = Targets((USUAL_TTFT_STEPS * plain,), tuple(steps * plain for steps in USUAL_TPOT_STEPS))
    scenario, chunked, rate = tuned_baseline(args, machine, texts, targets)
    controllers = {"auto": auto(), "planner": PLANNER, "chunked": chunked} | (
        {"policy": policy} if policy else {}
    )
    result = {"rate": rate, "targets": [*targets.ttft, *targets.tpot], "chunked": str(chunked)}
    for name, runs_on, pool in (("twin", Simulator(machine), texts), ("live", engine, requests)):
        comparison = compare(runs_on, controllers, name, [scenario.open_load(pool, rate, args.requests)])
        keys = ("share_met", "share_met_interval", "differing_texts")
        result[name] = {each: [comparison.row(each, "chunked")[key] for key in keys] for each in controllers}
        report(result)
    return result


def main():
    studies = {study.__name__: study for study in (throughput, goodput)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("run", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--policy", type=Path, help="default: auto")
    parser.add_argument("--plot", type=Path)
    add_trace_flags(parser, requests=100)
    parser.add_argument("--profile-seconds", type=float, default=60)
    args = parser.parse_args()
    print(json.dumps(studies[args.study](args)))


if __name__ == "__main__":
    main()
