"""Comparisons and `train --attach`, on a simulated H100 server. All figures are simulated.

    python -m benchmarks.rollout false-winners RUN      a controller against itself, under drifting load
    python -m benchmarks.rollout detection RUN          how soon a gain of 5% is found
    python -m benchmarks.rollout agreement RUN          a comparison's speed-up against the true one
    python -m benchmarks.rollout attach RUN             what training on the server recovers of a hidden cost

RUN is from `python -m benchmarks.results bundled`.
"""

import argparse
import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.results import HIDDEN_COSTS, Study, told_speedups
from benchmarks.simulated_server import SimulatedServer, drifting
from specrl.agents.attach import AttachedTraining
from specrl.agents.checkpoint import Checkpoint, RunFolder
from specrl.engine.control.fleet import Fleet
from specrl.engine.control.state import Choice, Trial
from specrl.engine.policy.names import parse_rule
from specrl.envs.simulator.drift import Drift
from specrl.envs.workload.requests import batch_sizes

JITTER = 0.03
RATE, CONCURRENCY = 20, 32  # requests a second, on average; and requests in hand, for training
GAIN = 1.05


def _comparing(study, folder, seed):
    server = SimulatedServer(
        study.machine, study.scored.texts, folder, drifting(RATE, seed), "auto", Drift(jitter=JITTER), seed
    )
    fleet = Fleet(folder, server.clock)
    server.serve(5)
    return server, fleet, fleet.change(lambda state: replace(state, trial=Trial("compare", Choice("auto"))))


def false_winners(args, study, folder, seed):
    """It looks after every second of traffic."""
    server, fleet, state = _comparing(study, folder, seed)
    verdicts = set()
    for _ in range(round(60 * args.minutes)):
        server.serve(1)
        verdicts.add((comparison := fleet.comparison(state)).verdict)
    return {"won": "wins" in verdicts, "lost": "loses" in verdicts, "pairs": comparison.tally.costs.count}


def detection(args, study, folder, seed):
    """The machine runs GAIN times as fast in the candidate's steps, so that the true gain is known."""
    server, fleet, state = _comparing(study, folder, seed)
    advance, drift = server.engine.advance, server.engine.arrays.state["drift"]

    def favouring(switchback):
        drift["target"] = drift["draft"] = 1 / GAIN if switchback.arm is switchback.orders.candidate else 1
        return advance(switchback)

    server.engine.advance, seconds = favouring, 0
    while (comparison := fleet.comparison(state)).verdict == "undecided" and seconds < 60 * args.minutes:
        server.serve(1)
        seconds += 1
    low, high = comparison.speedup_interval or (0, math.inf)
    return {"won": comparison.verdict == "wins", "seconds": seconds, "covers": low <= GAIN <= high}


def agreement(args, study, folder, seed):
    """A comparison of `fixed:4` with `off`, over the ratio of two servers that each run one throughout."""
    servers = [
        SimulatedServer(study.machine, study.scored.texts, own, 4, name, Drift(jitter=JITTER), seed)
        for own, name in ((folder, "off"), (folder / "off", "off"), (folder / "fixed", "fixed:4"))
    ]
    fleet = Fleet(folder, servers[0].clock)
    servers[0].serve(5)
    state = fleet.change(lambda state: replace(state, trial=Trial("compare", Choice("fixed:4"))))
    for server in servers * round(12 * args.minutes):
        server.serve(5)
    off, fixed = (server.tokens / server.busy_seconds for server in servers[1:])
    return {"true": fixed / off, "measured over true": fleet.comparison(state).speedup * off / fixed}


def attach(args, study, folder, seed):
    """Speeds are over a planner that is told of the cost, on held-out texts at the server's concurrency."""
    drift, texts = HIDDEN_COSTS[args.cost], study.tuning.texts
    server = SimulatedServer(
        study.machine, texts, folder, CONCURRENCY, args.start, replace(drift, jitter=JITTER), seed
    )
    run, state = RunFolder(folder / "run"), Checkpoint({"minutes": args.minutes, "seed": seed})
    server.serve(30)
    fleet = Fleet(folder, server.clock)
    training = AttachedTraining(fleet, run, state, server.clock)
    training.start()
    # While it explores, a twin serves the same texts with the baseline alone.
    twin = SimulatedServer(
        study.machine, texts, folder / "twin", CONCURRENCY, args.start, replace(drift, jitter=JITTER), seed
    )
    tokens = np.zeros((2, 2))  # [the server, its twin], [tokens, seconds]
    while training.poll():
        twin.switchback.own = server.switchback.baseline
        is_exploring = server.switchback.orders.network is not None
        for row, each in zip(tokens, (server, twin) if is_exploring else (server,), strict=False):
            before = each.tokens, each.busy_seconds
            each.serve(2.5)
            row += is_exploring * np.subtract((each.tokens, each.busy_seconds), before)
    training.stop()
    baseline, at = fleet.state().baseline, batch_sizes(study.machine.max_batch_size).index(CONCURRENCY)
    start, told = parse_rule(args.start).complete(), told_speedups(study, drift, seed)[at]
    before, after = (
        study.speedups(controller, seed, drift)[at] / told
        for controller in (start, fleet.folder.load(baseline.digest).controller if baseline else start)
    )
    return {
        "before": before,
        "after": after,
        "recovered": (after - before) / (1 - before),
        "cost of exploring": 1 - np.divide(*np.divide(*tokens.T)),
        "updates": state.live_updates,
        "comparisons": [f"{c.verdict} {c.speedup:.3f}" for c in training.comparisons if c.speedup],
    }


def main():
    studies = {
        study.__name__.replace("_", "-"): study for study in (false_winners, detection, agreement, attach)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("run", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=10, help="of traffic, for each seed")
    parser.add_argument("--cost", choices=HIDDEN_COSTS, default="ragged", help="for attach")
    parser.add_argument("--start", choices=("planner", "auto"), default="planner", help="for attach")
    args = parser.parse_args()
    torch.set_num_threads(1)
    study, rows = Study(args.run, 0), []
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(studies[args.study](args, study, Path(folder), seed))
        print(json.dumps({"seed": seed, **rows[-1]}), flush=True)
    numbers = {key: [row[key] for row in rows] for key, value in rows[0].items() if np.isscalar(value)}
    print(json.dumps({key: {"mean": np.mean(x), "most": float(max(x))} for key, x in numbers.items()}))


if __name__ == "__main__":
    main()
