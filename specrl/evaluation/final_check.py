"""A training's final check: the policy against the rules on held-out texts, simulated and live."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specrl.agents.task import Task
from specrl.engine.core.plan import Controller
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import OFF, Rule, at_batch_size
from specrl.engine.requests import Request
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import cycled, resized
from specrl.envs.workload.scenario import Scenario, label_of
from specrl.evaluation.comparison import MIN_BLOCKS, compare, share_of
from specrl.evaluation.runs import Details, run_alone
from specrl.evaluation.verdict import Evaluation

BUSY_BATCH = 8  # the second live load: past the knee on a CPU, and still quick to prefill
MAX_LIVE_TOKENS = 4096  # in one run; more would add nothing to a check
LIVE_CONTROLLERS = 7  # at most; each has its own share of the engine's slots


def check_in_simulator(
    task: Task, controllers: Mapping[str, Controller], about: dict[str, Any]
) -> Evaluation:
    labels = [f"batch {load.concurrency}" for load in task.loads]
    if task.scenario.is_open:
        labels = [*map(label_of, task.scenario.rates)] or [label_of(None)]
    comparisons = [
        compare(Simulator(task.machine), controllers, label, [load])
        for label, load in zip(labels, task.loads, strict=True)
    ]
    return Evaluation(comparisons, controllers, about, task.objective)


def through_a_burst(machine: Machine, controller: Controller, replays: Sequence[Request]) -> Details:
    """Simulates a few spaced requests and then a full batch at once, for the report's timeline."""
    size, step = machine.max_batch_size, machine.priors.costs.target.seconds[0]
    times = sorted([30 * step * index for index in range(4)] + [120 * step] * size)
    requests = [
        replace(resized(r, 32, 24 + 5 * (i % 16)), arrival=times[i])
        for i, r in enumerate(cycled(replays, len(times)))
    ]
    details = Details()
    run_alone(Simulator(replace(machine, cache_tokens=None)), controller, Load(requests, size), details)
    return details


def speedup_summary(task: Task, controllers: Mapping[str, Controller]) -> dict[str, Any]:
    """What `specrl export` needs, kept in the policy file: speed-ups at fixed concurrency."""
    plain = np.array(task.scores(OFF))
    return {
        "loads": [load.concurrency for load in task.loads],
        "speedup": {
            name: (task.scores(controller) / plain).tolist() for name, controller in controllers.items()
        },
        "rules": {
            name: rule.to_json()
            for name, rule in controllers.items()
            if isinstance(rule, Rule) and not rule.constants
        },
    }


def depth_summary(check: Evaluation, name: str) -> dict[str, Any]:
    """That controller's mean verified depth, by batch size."""
    by_size = {size: at for c in check.comparisons for size, at in sorted(c.details[name].by_size.items())}
    depths = {str(size): float(at.verified.sum() / at.sequences) for size, at in by_size.items()}
    return {"depth_by_batch_size": depths}


def check_live(
    engine: LiveEngine,
    controllers: Mapping[str, Controller],
    requests: Sequence[Request],
    seconds: float,
    scenario: Scenario,
    on_status: Callable[[str], None],
) -> Evaluation:
    """Under the scenario's arrivals if it has any; else throughput at two loads. Sized to fit `seconds`."""
    end = time.monotonic() + seconds
    seeded = [replace(r, params=replace(r.params, seed=r.params.seed or 0)) for r in requests]
    if scenario.is_open:
        rate = scenario.lowest_rate
        count = int(np.clip(0.7 * seconds * rate / len(controllers), 2, len(scenario.trace) or 1000))
        loads = {label_of(rate): [scenario.open_load(seeded, rate, count)]}
    else:
        high = (
            engine.max_batch_size if engine.priors.costs.target.knee_tokens > 4 * BUSY_BATCH else BUSY_BATCH
        )
        sizes = sorted({1, min(high, engine.max_batch_size)})
        run_seconds = 0.7 * seconds / (2 * len(sizes) * len(controllers))
        loads = {
            f"batch {size}": _fixed_concurrency_rounds(engine, seeded, size, run_seconds, scenario)
            for size in sizes
        }
    comparisons = []
    for index, (label, rounds) in enumerate(loads.items()):
        deadline = share_of(end, len(loads) - index)
        comparisons.append(
            compare(
                engine, controllers, label, rounds, deadline, lambda run: on_status(f"Checking live, {run}")
            )
        )
    return Evaluation(
        comparisons,
        controllers,
        engine.describe(),
        "goodput" if scenario.objective == "goodput" else "throughput",
    )


def _fixed_concurrency_rounds(
    engine: LiveEngine, requests: Sequence[Request], size: int, seconds: float, scenario: Scenario
) -> list[Load]:
    rng, steps = np.random.default_rng(0), seconds / float(engine.costs.target.curve(size))
    tokens = int(np.clip(size * steps, 2 * size, max(MAX_LIVE_TOKENS, 32 * size)))
    count = max(size, tokens // 100)
    return [
        Load([scenario.targets.assign(r, rng) for r in cycled(requests, count, first)], size, tokens)
        for first in (0, count if size == 1 else 0)
    ]


def plain_where_it_lost(policy: Policy, check: Evaluation, name: str, sizes: Sequence[int]) -> Policy:
    """Turns speculation off from each batch size where it lost to `off`, up to the next size checked.

    `sizes` are the batch sizes at which the policy stores that choice.
    """
    losses = check.losses(name, "off") if check.deploy else []  # thin evidence changes nothing
    lost = {
        comparison.rounds[0].concurrency
        for comparison, _ in losses
        if comparison.has_fixed_concurrency
        and sum(len(run.steps) for run in comparison.runs[name]) >= MIN_BLOCKS
    }
    if not lost:
        return policy
    live = {c.rounds[0].concurrency: c.rounds[0].concurrency in lost for c in check.comparisons}
    return replace(
        policy, is_plain={size: at_batch_size(live, size) or policy.is_plain_at(size) for size in sizes}
    )
