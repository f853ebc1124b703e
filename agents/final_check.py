"""The last stage of training: the policy against the rules, on texts that neither has seen."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specrl.agents.comparison import Evaluation, compare
from specrl.agents.loads import Load, cycled, loads_for
from specrl.agents.measure import Details
from specrl.engine.control.plan import Controller
from specrl.engine.control.rules import Rule
from specrl.engine.interface import LiveEngine
from specrl.engine.requests import Request
from specrl.envs.twin import Machine, Twin
from specrl.envs.workloads import Targets, batch_sizes, resized

BUSY_BATCH = 8  # the second live load: past the knee on a CPU, and still quick to prefill
MAX_LIVE_TOKENS = 4096  # in one run; more would add nothing to a check


def check_in_twin(
    machine: Machine,
    controllers: Mapping[str, Controller],
    replays: Sequence[Request],
    objective: str,
    effort: int,
    targets: Targets,
    about: dict[str, Any],
) -> Evaluation:
    loads = loads_for(objective, replays, batch_sizes(machine.max_batch_size), effort, targets)
    comparisons = [
        compare(Twin(machine), controllers, f"batch {size}", [load]) for size, load in loads.items()
    ]
    return Evaluation(comparisons, controllers, about, objective)


def through_a_burst(machine: Machine, controller: Controller, replays: Sequence[Request]) -> Details:
    """A trickle of requests, then a batch's worth at once, which drains."""
    size, step = machine.max_batch_size, machine.priors.costs.target.seconds[0]
    times = sorted([30 * step * index for index in range(4)] + [120 * step] * size)
    requests = [
        replace(resized(r, 32, 24 + 5 * (i % 16)), arrival=times[i])
        for i, r in enumerate(cycled(replays, len(times)))
    ]
    details = Details()
    Load(requests, size).run(Twin(machine), controller, details)
    return details


def twin_summary(twin: Evaluation) -> dict[str, Any]:
    """What `specrl export` needs, kept in the policy file."""
    return {
        "loads": [c.rounds[0].concurrency for c in twin.comparisons],
        "speedup": {
            name: [c.tokens_per_second(name) / c.tokens_per_second("off") for c in twin.comparisons]
            for name in twin.controllers
        },
        "rules": {name: rule.to_json() for name, rule in twin.controllers.items() if isinstance(rule, Rule)},
    }


def check_live(
    engine: LiveEngine,
    controllers: Mapping[str, Controller],
    requests: Sequence[Request],
    seconds: float,
    targets: Targets,
    on_status: Callable[[str], None],
) -> Evaluation:
    """Throughput at two loads, in two rounds each, sized from the profile to fit `seconds`."""
    end, rng = time.monotonic() + seconds, np.random.default_rng(0)
    high = engine.max_batch_size if engine.priors.costs.target.knee_tokens > 4 * BUSY_BATCH else BUSY_BATCH
    sizes = sorted({1, min(high, engine.max_batch_size)})
    comparisons = []
    for index, size in enumerate(sizes):
        share = (end - time.monotonic()) / (len(sizes) - index)
        seconds_per_run = 0.7 * share / (2 * len(controllers))
        steps = seconds_per_run / float(engine.priors.costs.target.curve(size) * engine.pace.verify_ratio)
        tokens = int(np.clip(size * steps, 2 * size, max(MAX_LIVE_TOKENS, 32 * size)))
        count = max(size, tokens // 100)
        rounds = []
        for first in (0, count if size == 1 else 0):
            seeded = [
                replace(r, params=replace(r.params, seed=r.params.seed or 0))
                for r in cycled(requests, count, first)
            ]
            rounds.append(Load([targets.assign(request, rng) for request in seeded], size, tokens))
        deadline = time.monotonic() + share
        comparisons.append(
            compare(
                engine,
                controllers,
                f"batch {size}",
                rounds,
                deadline,
                lambda run: on_status(f"Checking live, {run}"),
            )
        )
    return Evaluation(comparisons, controllers, engine.describe())
