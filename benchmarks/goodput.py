"""The load and the baseline of the live goodput benchmarks, on the built-in engine and on vLLM."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from specrl.agents.preparation import tuning_task
from specrl.agents.tuning import Tuner
from specrl.engine.policy.names import RuleSpec
from specrl.engine.policy.rules import Rule
from specrl.engine.requests import Request
from specrl.envs.simulator.machine import Machine
from specrl.envs.workload.requests import Targets
from specrl.envs.workload.scenario import Scenario
from specrl.inputs.arrivals import read_arrivals

TUNING_FROM_ROW = 2000  # earlier rows of the trace are scored
ATTAINMENT = 0.7


def add_trace_flags(parser: argparse.ArgumentParser, requests: int) -> None:
    parser.add_argument("--trace", type=Path, help="for goodput")
    parser.add_argument("--requests", type=int, default=requests, help="rows of the trace to score")
    parser.add_argument(
        "--rate", type=float, help=f"default: where `chunked` meets {100 * ATTAINMENT:.0f}%% in the simulator"
    )


def tuned_baseline(
    args: argparse.Namespace, machine: Machine, texts: Sequence[Request], targets: Targets, **limits: int
) -> tuple[Scenario, Rule, float]:
    """The trace scaled down for a CPU, `chunked` tuned for it, and the requests a second to run it at."""
    trace = read_arrivals(args.trace)
    scenario = Scenario(
        trace=trace,
        objective="goodput",
        targets=targets,
        max_model_len=2048,
        input_scale=1 / 16,
        output_scale=1 / 4,
        **limits,
    )
    task = tuning_task(machine, texts, texts, scenario, TUNING_FROM_ROW, attainment=ATTAINMENT)
    chunked = Tuner(task).tune(RuleSpec("chunked"))
    scored = replace(scenario, trace=trace[: args.requests], num_requests=args.requests)
    return scenario, chunked, args.rate or replace(task, scenario=scored).capacity(chunked)
