"""Sets up rule tuning outside a training run, on texts and arrivals that are not scored."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from specrl.agents.task import Task
from specrl.agents.tuning import Tuner
from specrl.engine.control.heartbeat import Description
from specrl.engine.core.observation import Priors
from specrl.engine.core.plan import Controller
from specrl.engine.costs.model import Costs
from specrl.engine.interface import LiveEngine
from specrl.engine.policy.file import Policy
from specrl.engine.policy.names import SCHEDULING_RULES, RuleSpec
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.workload.capacity import ATTAINMENT
from specrl.envs.workload.requests import Targets, bundled_prompts, cycled, resized
from specrl.envs.workload.scenario import Row, Scenario, TraceRow

logger = logging.getLogger(__name__)

MOST_EFFORT = 6000
FEWEST_TUNING_ROWS = 50
ON_THE_SPOT_SECONDS = 20.0  # of measuring
USUAL_TTFT_STEPS, USUAL_TPOT_STEPS = 75, (1.5, 4.0)  # latency targets, in plain steps at batch 1


def targets_in_plain_steps(costs: Costs, tpot_steps: Sequence[float]) -> Targets:
    plain = costs.target.seconds[0]
    return Targets((USUAL_TTFT_STEPS * plain,), tuple(steps * plain for steps in tpot_steps))


def effort_for(texts: Sequence[Request]) -> int:
    """A task's `effort`: two passes over the texts, since more replays add no information."""
    return min(MOST_EFFORT, 2 * sum(len(text.recording or ()) for text in texts))


def measure_for_tuning(engine: LiveEngine, requests: Sequence[Request], seconds: float) -> RecordingSet:
    """A profile and a few recordings, for when there is no run to take them from."""
    costs = engine.profile(seconds / 4)
    engine.adopt(Priors(costs))
    recordings = engine.record(requests, seconds * 3 / 4)
    return RecordingSet(
        list(recordings.values()), costs, engine.describe() | {"traits": asdict(engine.traits)}
    )


def tune_on_the_spot(engine: LiveEngine, spec: RuleSpec, scenario: Scenario | None = None) -> Controller:
    """Measures the engine briefly, and tunes the parameters that the rule leaves out."""
    logger.info("Tuning the rule %s for this machine. `auto` and a trained policy start at once.", spec.name)
    room = engine.max_model_len // 2
    requests = [Request(engine.tokenizer.encode_prompt(text)[-room:]) for text in bundled_prompts()[:12]]
    recorded = measure_for_tuning(
        engine, [replace(r, params=replace(r.params, max_tokens=48)) for r in requests], ON_THE_SPOT_SECONDS
    )
    return _tune(spec, recorded, Machine.of(recorded, engine.max_batch_size, engine.max_depth), scenario)


def tuned_policy(spec: RuleSpec, server: Description, recorded: RecordingSet) -> Policy:
    """For a server that cannot be stopped to be measured: its fitted costs, with these recordings' hits."""
    recorded = replace(recorded, costs=server.costs, about=server.about)
    machine = Machine.of(recorded, server.max_batch_size, server.max_depth)
    limits = server.max_depth, server.traits.sees_logits
    return Policy(_tune(spec, recorded, machine, None), machine.priors, *limits, about=server.about)


def _tune(
    spec: RuleSpec, recorded: RecordingSet, machine: Machine, scenario: Scenario | None
) -> Rule | Network:
    texts = [replay_request(recording) for recording in recorded.recordings]
    task = Task(
        machine, texts, scenario or Scenario(max_batch_size=machine.max_batch_size), effort_for(texts)
    )
    if not scenario and spec.name in SCHEDULING_RULES:  # these need arrivals to schedule
        targets = targets_in_plain_steps(recorded.costs, USUAL_TPOT_STEPS)
        arrivals = replace(task.scenario, pattern="poisson", objective="goodput", targets=targets)
        task = replace(task, scenario=arrivals, attainment=ATTAINMENT).within_reach()
    rule = Tuner(task).tune(spec)
    logger.info("%s: %s", spec.name, rule)
    return rule


def _shuffled(trace: Sequence[TraceRow], rng: np.random.Generator) -> list[TraceRow]:
    """The trace's gaps and lengths in a new order, so that no rule is fitted to the bursts that score it."""
    times = [0.0, *rng.permutation(np.diff([row.time for row in trace])).cumsum().tolist()]
    rows = (trace[index] for index in rng.permutation(len(trace)).tolist())
    return [
        Row(time, row.prompt_tokens, row.output_tokens, row.slo_ttft, row.slo_tpot)
        for time, row in zip(times, rows, strict=True)
    ]


def tuning_task(
    machine: Machine,
    tuning: Sequence[Request],
    scored: Sequence[Request],
    scenario: Scenario,
    scored_rows: int = 0,
    attainment: float | None = None,
) -> Task:
    """The `tuning` texts, with only the lengths and latency targets of the `scored` requests.

    Of a trace it takes the rows after the first `scored_rows`, or a shuffled copy if those are too few.
    """
    count = max(len(tuning), min(len(scored), 500))
    shaped = [
        replace(
            resized(text, len(like.prompt_ids)),
            params=replace(text.params, max_tokens=like.params.max_tokens, ignore_eos=like.params.ignore_eos),
            slo_ttft=like.slo_ttft,
            slo_tpot=like.slo_tpot,
        )
        for text, like in zip(cycled(tuning, count), cycled(scored, count), strict=True)
    ]
    rows = scenario.trace[scored_rows:]
    if scored_rows and scenario.trace and len(rows) < FEWEST_TUNING_ROWS:
        rows = _shuffled(scenario.trace, np.random.default_rng(scenario.seed))
    return Task(
        machine, shaped, replace(scenario, trace=rows, num_requests=None), effort_for(tuning), attainment
    )
