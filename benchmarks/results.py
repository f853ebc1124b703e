"""The tables of docs/results.md. Each study prints one JSON object; the simulated ones use one core.

    python -m benchmarks.results record RUN held-out.jsonl    # first; loads the models
    python -m benchmarks.results throughput RUN               # also drift; tunes the rules for `live`
    python -m benchmarks.results live RUN held-out.jsonl --plot speedup.svg
    python -m benchmarks.results ablations|makespan|h100 RUN
    python -m benchmarks.results goodput RUN --trace azure_conv.csv

Policies and rules learn from RUN's recordings, and are scored on those of held-out.jsonl.
"""

import argparse
import json
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

from specrl.agents.comparison import Evaluation, compare
from specrl.agents.evaluation import tune_rules
from specrl.agents.loads import Load, loads_for
from specrl.agents.rehearsal import Rehearsal, blank_policy
from specrl.agents.scenario import Scenario
from specrl.agents.tuning import Tuner
from specrl.api import config_for
from specrl.engine.control.features import FEATURES
from specrl.engine.control.policy import Policy
from specrl.engine.control.rules import OFF, RULE_NAMES, Rule, RuleSpec
from specrl.engine.load import open_engine
from specrl.engine.recordings import RecordingSet
from specrl.engine.requests import SamplingParams
from specrl.envs.hardware import on_hardware
from specrl.envs.twin import Machine, Twin, Drift, replay_request
from specrl.envs.workloads import Targets, batch_sizes
from specrl.inputs.arrivals import read_arrivals
from specrl.inputs.prompts import read_prompts
from specrl.inputs.requests import usable_requests
from specrl.reports.evaluation import speedup_chart

SEEDS = (1, 2, 3)
LIVE_RULES = ("fixed", "best-rule")
# For each batch size: rounds, and the most tokens for a sequence. A step of 32 takes a second on a CPU.
LIVE_LOADS = {1: (7, 128), 2: (4, 128), 4: (3, 128), 8: (2, 96), 16: (2, 48), 32: (2, 40)}
HISTORY = ("_rate", "_last_accepted", "_last_was_whole", "_trials", "speedup", "draft_confidence")
LATENCY = ("_latency", "_drift", "tokens_per_second", "draft_round_cost")


class Study:
    def __init__(self, run, decisions, hardware=None, max_batch_size=32):
        recorded = on_hardware(RecordingSet.load(run), hardware)
        self.machine = Machine.of(recorded, max_batch_size, 8)
        self.sizes = batch_sizes(max_batch_size)
        self.tuning = [replay_request(r) for r in recorded.recordings]
        self.scored = [replay_request(r) for r in RecordingSet.load(run / "scored.safetensors").recordings]
        self.scenario = Scenario(self.sizes, max_batch_size=max_batch_size)
        self.decisions = decisions

    def rules(self, names, scenario=None, effort=3000):
        specs = {name: RuleSpec(name) for name in names}
        return tune_rules(specs, self.machine, self.tuning, self.scored, scenario or self.scenario, effort)

    def teacher(self):
        """What `specrl train` imitates: tuned with no knowledge of the scored prompts' lengths."""
        return Tuner(self.machine, loads_for("throughput", self.tuning, self.sizes, 400)).tune(
            RuleSpec("best-rule")
        )

    def train(self, teacher, seed, objective="throughput", targets=None, without=()):
        names = [name for name in FEATURES if not name.endswith(without)]
        rehearsal = Rehearsal(
            self.machine, self.tuning, blank_policy(self.machine, objective, names), teacher, seed, targets
        )
        rehearsal.imitate(8000)
        while rehearsal.decisions < self.decisions:
            rehearsal.advance(rehearsal.decisions / self.decisions)
        return rehearsal.policy()

    def speedups(self, controllers, drift=None, scenario=None):
        """Over plain decoding at each load, then their geometric mean."""
        scenario = scenario or self.scenario
        loads = [rounds[0] for rounds in scenario.loads(self.scored, simulated=True).values()]

        def scores(controller):
            return np.array(
                [load.run(Twin(self.machine, drift), controller).score(scenario.objective) for load in loads]
            )

        plain = scores(OFF)
        rows = {name: scores(controller) / plain for name, controller in controllers.items()}
        return {name: np.round([*row, geometric_mean(row)], 4).tolist() for name, row in rows.items()}


@dataclass
class OneDepth:
    """The policy's median depth for the whole batch; source, floor and worth stay per sequence."""

    policy: Policy
    priors = None

    def decide(self, observation):
        plan = self.policy.decide(observation)
        return replace(plan, depths=np.full(len(observation), int(np.median(plan.depths))))


def open_live(args):
    engine = open_engine(config_for({}, RecordingSet.load(args.run).about))
    return engine, usable_requests(read_prompts(args.prompts), engine, SamplingParams(seed=0))


def record(args):
    trained, (engine, requests) = RecordingSet.load(args.run), open_live(args)
    found = engine.record(requests)
    replace(trained, recordings=list(found.values())).save(args.run / "scored.safetensors")
    return {"recorded": len(found)}


def throughput(args):
    study = Study(args.run, args.decisions)
    teacher, rules = study.teacher(), study.rules(RULE_NAMES[1:])
    policies = (
        {"run": Policy.load(args.run / "policy.safetensors")} if (args.run / "summary.json").exists() else {}
    )
    policies |= {f"seed {seed}": study.train(teacher, seed) for seed in SEEDS}
    tuned = {name: rules[name].to_json() for name in LIVE_RULES}
    (args.run / "live-rules.json").write_text(json.dumps(tuned))
    drifting = policies | {name: rules[name] for name in ("fixed", "table", "dspark", "best-rule")}
    return {
        "rules": {name: str(rule) for name, rule in rules.items()},
        "steady": study.speedups(policies | rules),
        "draft twice as slow": study.speedups(drifting, Drift(draft=2)),
        "target twice as slow": study.speedups(drifting, Drift(target=2)),
    }


def live(args):
    """The same loads on the engine and in the twin, whose error follows."""
    study, (engine, requests) = Study(args.run, 0), open_live(args)
    tuned = json.loads((args.run / "live-rules.json").read_text())
    controllers = {"policy": Policy.load(args.run / "policy.safetensors"), "off": OFF}
    controllers |= {name: Rule.from_json(rows, study.machine.priors) for name, rows in tuned.items()}

    def evaluate(engine, pool):
        comparisons = []
        for size, (rounds, longest) in LIVE_LOADS.items():
            parts = [[(turn * size + i) % 32 for i in range(size)] for turn in range(rounds)]
            lengths = [sum(min(longest, len(study.scored[i].recording)) for i in part) for part in parts]
            loads = [Load([pool[i] for i in part], size, n) for part, n in zip(parts, lengths, strict=True)]
            comparisons.append(
                compare(engine, controllers, f"batch {size}", loads, on_run=partial(print, file=sys.stderr))
            )
        return Evaluation(comparisons, controllers, engine.describe())

    simulated, measured = evaluate(Twin(study.machine), study.scored), evaluate(engine, requests)
    if args.plot:
        opening = '<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" style="background:#fff"'
        args.plot.write_text(str(speedup_chart(measured)).replace("<svg", opening, 1) + "\n")
    pairs = zip(simulated.rows, measured.rows, strict=True)
    errors = [twin["tokens_per_second"] / real["tokens_per_second"] - 1 for twin, real in pairs]
    return {"live": measured.to_json(), "twin": simulated.to_json(), "twin errors": errors}


def ablations(args):
    study = Study(args.run, args.decisions)
    teacher = study.teacher()
    cuts = {"whole": (), "without history": HISTORY, "without latency": LATENCY}
    policies = {name: study.train(teacher, SEEDS[0], without=cut) for name, cut in cuts.items()}
    policies["one depth"] = OneDepth(policies["whole"])
    return {
        "steady": study.speedups(policies),
        "draft twice as slow": study.speedups(policies, Drift(draft=2)),
    }


def h100(args):
    study = Study(args.run, args.decisions, "h100:27b", 256)
    teacher = study.teacher()
    policies = {f"seed {seed}": study.train(teacher, seed) for seed in SEEDS}
    return study.speedups(policies | study.rules(("fixed", "table", "dspark", "best-rule"), effort=1000))


def makespan(args):
    study = Study(args.run, args.decisions)
    scenario = replace(study.scenario, concurrency=(4, 16), objective="makespan")
    policy = study.train(study.teacher(), SEEDS[0], "makespan")
    return study.speedups(
        {"policy": policy} | study.rules(("table", "best-rule"), scenario, 1000), scenario=scenario
    )


def goodput(args):
    study = Study(args.run, args.decisions)
    plain = study.machine.priors.costs.verify_seconds(np.array([128.0]), np.array([0]))
    targets = Targets(tpot=(0.8 * plain, 3 * plain))
    scenario = replace(study.scenario, trace=read_arrivals(args.trace), objective="goodput", targets=targets)
    scenario = replace(scenario, input_scale=1 / 16, output_scale=1 / 4)

    def share_met(controller, rate):
        return scenario.open_load(study.scored, rate, 2000).run(Twin(study.machine), controller).share_met

    def rate_at_70_percent(rule, low, high):
        for _ in range(4):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if share_met(rule, middle) > 0.7 else (low, middle)
        return (low * high) ** 0.5

    teacher = study.teacher()
    rate = rate_at_70_percent(teacher, 0.01 / plain, 0.03 / plain)
    rule: Rule = study.rules(["best-rule"], replace(scenario, rates=[rate]), 600)["best-rule"]
    rate = rate_at_70_percent(rule, 0.9 * rate, 1.2 * rate)
    controllers = {f"seed {seed}": study.train(teacher, seed, "goodput", targets) for seed in SEEDS}
    controllers |= {"best-rule": rule, "best-rule for throughput": teacher, "off": OFF}
    shares = {name: share_met(controller, rate) for name, controller in controllers.items()}
    return {"rate": rate, "tpot": targets.tpot, "rule": str(rule), "share met": shares}


def main():
    studies = {
        study.__name__: study for study in (record, throughput, live, ablations, h100, makespan, goodput)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("run", type=Path)
    parser.add_argument("prompts", type=Path, nargs="?")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--decisions", type=int, default=120_000, help="for each policy")
    args = parser.parse_args()
    if args.study not in ("record", "live"):
        torch.set_num_threads(1)
    print(json.dumps(studies[args.study](args)))


if __name__ == "__main__":
    main()
