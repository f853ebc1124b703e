"""`specrl eval`: tune the rules on some texts, then score every controller on others."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from specrl.agents.comparison import Evaluation, compare
from specrl.agents.loads import cycled, loads_for
from specrl.agents.scenario import Scenario
from specrl.agents.tuning import Tuner
from specrl.engine.control.observation import Priors
from specrl.engine.control.plan import Controller
from specrl.engine.control.policy import Policy
from specrl.engine.control.rules import Rule, RuleSpec
from specrl.engine.interface import Engine, LiveEngine
from specrl.engine.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.twin import Machine, replay_request
from specrl.envs.workloads import batch_sizes, bundled_prompts, resized

logger = logging.getLogger(__name__)

EFFORT = 1500  # twin tokens behind each candidate's score at batch 1
REFINING_REQUESTS = 200


def measure_for_tuning(engine: LiveEngine, requests: Sequence[Request], seconds: float) -> RecordingSet:
    """A profile and a few recordings, for when there is no run to take them from."""
    costs = engine.profile(seconds / 4)
    engine.adopt(Priors(costs))
    recordings = engine.record(requests, seconds * 3 / 4)
    return RecordingSet(
        list(recordings.values()), costs, engine.describe() | {"traits": asdict(engine.traits)}
    )


def tune_on_the_spot(engine: LiveEngine, spec: RuleSpec, seconds: float = 20.0) -> Rule:
    """For `generate` and `serve`, given a rule with parameters left out."""
    logger.info("Tuning the rule %s for this machine. A trained policy starts at once.", spec.name)
    room = engine.max_model_len // 2
    requests = [Request(engine.tokenizer.encode_prompt(text)[-room:]) for text in bundled_prompts()[:12]]
    recorded = measure_for_tuning(
        engine, [replace(r, params=replace(r.params, max_tokens=48)) for r in requests], seconds
    )
    machine = Machine.of(recorded, engine.max_batch_size, engine.max_depth)
    replays = [replay_request(recording) for recording in recorded.recordings]
    rule = Tuner(machine, loads_for("throughput", replays, batch_sizes(engine.max_batch_size), 200)).tune(
        spec
    )
    logger.info("%s: %s", spec.name, rule)
    return rule


def tune_rules(
    specs: Mapping[str, RuleSpec],
    machine: Machine,
    tuning: Sequence[Request],
    scored: Sequence[Request],
    scenario: Scenario,
    effort: int = EFFORT,
    on_status: Callable[[str], None] = lambda _: None,
) -> dict[str, Rule]:
    """Of `scored`, tuning sees only how long the prompts and answers may be, as an operator would know."""
    shaped = [
        replace(
            resized(text, len(like.prompt_ids)),
            params=replace(text.params, max_tokens=like.params.max_tokens),
        )
        for text, like in zip(
            cycled(tuning, max(len(tuning), min(len(scored), 500))), cycled(scored, 10**4), strict=False
        )
    ]
    sizes = batch_sizes(scenario.max_batch_size) if scenario.is_open else sorted(set(scenario.concurrency))
    if scenario.objective == "makespan":  # a job drains through every smaller batch
        sizes = sorted({*sizes, *batch_sizes(sizes[-1])})
    if scenario.is_open:
        rates = sorted(scenario.rates)
        arriving = scenario.open_load(
            tuning, rates[len(rates) // 2] if rates else None, REFINING_REQUESTS, seed=1
        )
        shaped = [replace(request, arrival=None) for request in arriving.requests]
    # Under open arrivals, the held loads only give the search a good start.
    objective = "throughput" if scenario.is_open else scenario.objective
    tuner = Tuner(machine, loads_for(objective, shaped, sizes, effort, scenario.targets), objective)
    rules = {}
    for name, spec in specs.items():
        on_status(f"Tuning in the twin: {name}")
        rules[name] = tuner.tune(spec)
        if scenario.is_open and scenario.objective != objective:
            rules[name] = Tuner(machine, {}, scenario.objective).refine(spec, rules[name], arriving)
    return rules


def score_controllers(
    engine: Engine,
    controllers: Mapping[str, Controller],
    scored: Sequence[Request],
    scenario: Scenario,
    about: dict[str, Any],
    on_status: Callable[[str], None] = lambda _: None,
) -> Evaluation:
    comparisons = [
        compare(engine, controllers, label, rounds, on_run=lambda run: on_status(f"Scoring {run}"))
        for label, rounds in scenario.loads(scored, engine.simulated).items()
    ]
    return Evaluation(comparisons, controllers, about, scenario.objective)


def with_costs_of(policy: Policy, machine: Machine) -> Policy:
    """Every controller in a comparison knows the same profile; a policy keeps its own calibration."""
    return replace(policy, priors=Priors(machine.priors.costs, policy.priors.calibration))
