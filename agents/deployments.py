"""Random deployments: hardware, drafter, engine, traffic and targets. `auto` is trained on these."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specrl.agents.task import Task
from specrl.engine.config import NGRAM
from specrl.engine.core.calibration import Calibration
from specrl.engine.core.observation import EngineTraits, Priors
from specrl.engine.costs.deployment import HEADS, MODEL, Deployment
from specrl.engine.costs.gpus import ENGINES, GPUS
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.costs.shapes import PRECISIONS, Shape, Weights
from specrl.engine.policy.rules import PLANNER
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.simulator.machine import Machine, replay_request
from specrl.envs.simulator.recordings import at_acceptance
from specrl.envs.workload.capacity import ATTAINMENT, first_guess
from specrl.envs.workload.requests import Targets, log_uniform
from specrl.envs.workload.scenario import Row, Scenario, TraceRow

ACCEPTANCES = (None, None, None, None, 0.45, 0.55, 0.8, 0.9)  # None for the recordings' own
CONTEXT = 16_384  # tokens
LEAST_CACHE = 2 * CONTEXT
LARGEST_BATCH = 384
ROWS = 1500  # of a made-up trace
EPISODE_TOKENS, FEWEST_REQUESTS, MOST_REQUESTS = 20_000, 100, 300  # of answers, in a training episode
LIGHT_LOAD, LIGHT_SHARE_MET = 1 / 8, 0.97  # of the first guess at the capacity; and for each kind of target


class Texts(NamedTuple):
    recorded: RecordingSet
    calibration: Calibration
    requests: list[Request]


@cache
def texts_in(path: Path, acceptance: float | None) -> Texts:
    recorded = at_acceptance(RecordingSet.load(path), acceptance)
    return Texts(recorded, Calibration.fit(recorded.recordings), [*map(replay_request, recorded.recordings)])


def _pick(rng: np.random.Generator, *choices: Any) -> Any:
    return choices[rng.integers(len(choices))]


def _random_cpu(recorded: Costs, rng: np.random.Generator) -> Costs:
    """The recorded one, with more compute for its bandwidth or less, and with a larger drafter or none."""
    compute = log_uniform(0.8, 4, rng) if rng.random() < 0.6 else 1

    def faster(cost: PassCost) -> PassCost:
        seconds = cost.curve(1 + (np.array(cost.tokens) - 1) / compute)
        return replace(
            cost, seconds=tuple(seconds.tolist()), per_prefill_token=cost.per_prefill_token / compute
        )

    assert recorded.draft
    draft = faster(recorded.draft).scaled(log_uniform(0.7, 4.5, rng))
    return Costs(faster(recorded.target), draft if rng.random() < 0.85 else None)


def _random_gpus(rng: np.random.Generator) -> Deployment:
    while True:
        billions = log_uniform(3, 90, rng)
        target = Shape.of_size(billions)
        if rng.random() < 0.2:  # a mixture of experts, with a third of those weights outside them
            share = _pick(rng, 1 / 32, 1 / 16, 1 / 4)
            target = Shape.of_size(billions / 3)
            experts = Weights(billions * 1e9 / 4 / share)
            target = replace(target, experts=experts, expert_share=share, expert_layers=target.layers)
        if rng.random() < 0.3:
            target = target.at(PRECISIONS["fp8"])
        drafter = _pick(rng, *[MODEL] * 5, NGRAM, "eagle3", *HEADS)
        draft = HEADS[drafter](target) if drafter in HEADS else None
        if drafter == MODEL:
            draft = Shape.of_size(billions / log_uniform(8, 60, rng))
        gpus = _pick(rng, "h100", *GPUS), _pick(rng, 1, 1, 1, 1, 2, 4, 8)
        deployment = Deployment(*gpus, target, draft, drafter, _pick(rng, *ENGINES))
        is_sensible = deployment.count == 1 or deployment.weight_bytes > deployment.usable_bytes / 6
        if is_sensible and deployment.spare_bytes > deployment.sequence_bytes(LEAST_CACHE):
            return deployment


def random_machine(texts: Texts, rng: np.random.Generator) -> tuple[Machine, str]:
    """With a few words that describe it."""
    traits = (
        EngineTraits(False, _pick(rng, True, True, False), _pick(rng, 0, 1))
        if rng.random() < 0.25
        else EngineTraits()
    )
    if rng.random() < 0.15:
        traits = replace(traits, ragged_charge=rng.uniform(0.05, 0.3))
    depth, engine = _pick(rng, 4, 8, 8, 8), "built-in" if traits.sees_logits else "vLLM"
    if rng.random() < 0.2:
        priors = Priors(_random_cpu(texts.recorded.costs, rng), texts.calibration)
        return Machine(priors, _pick(rng, 16, 32, 32), depth, traits), f"cpu, {engine}"
    gpus = _random_gpus(rng)
    priors, slots = Priors(gpus.costs(), texts.calibration), _pick(rng, 32, 64, 128, 256)
    machine = Machine(priors, slots, depth, traits, gpus.cache_tokens(CONTEXT))
    kind = "experts" if gpus.target.experts.size else "dense"
    words = f"{gpus.count}x{gpus.gpu}, {gpus.target.weights / 1e9:.0f}B {kind}, {gpus.drafter}, {engine}"
    return replace(machine, front_end_seconds=gpus.gpus.constants.front_end), words


def random_trace(rng: np.random.Generator) -> list[Row]:
    """Log-normal lengths. Arrivals are Poisson ones, in half of the traces with pauses between bursts."""

    def lengths(low: float, high: float, widest: float) -> list[int]:
        spread = rng.uniform(0.5, widest) if rng.random() < 0.85 else 0
        logs = spread * rng.standard_normal(ROWS).clip(max=rng.uniform(1.3, 3))
        return np.ceil(log_uniform(low, high, rng) * np.exp(logs)).astype(int).tolist()  # type: ignore[no-any-return]

    gaps = rng.exponential(size=ROWS)
    if rng.random() < 0.5:
        burst, pause = log_uniform(4, 200, rng), log_uniform(0.3, 30, rng)
        gaps += (rng.random(ROWS) < 1 / burst) * rng.exponential(burst * pause, ROWS)
    prompts = lengths(300, 2000, 1.5)
    shortest, longest = _pick(rng, (12, 80), (80, 350), (80, 350))
    rows = zip(gaps.cumsum().tolist(), prompts, lengths(shortest, longest, 1.4), strict=True)
    return [Row(*row) for row in rows]


def _random_scenario(machine: Machine, trace: Sequence[TraceRow], rng: np.random.Generator) -> Scenario:
    is_cpu = machine.cache_tokens is None
    scenario = Scenario(
        trace=trace,
        input_scale=log_uniform(1 / 24, 1 / 4, rng) if is_cpu else _pick(rng, 0.1, 0.3, 1, 1, 2),
        output_scale=_pick(rng, 1 / 4, 1 / 4, 1 / 2) if is_cpu else 1,
        hide_lengths=bool(rng.random() < 0.6),
        max_batch_size=machine.max_batch_size,
        max_model_len=CONTEXT,
    )
    answer = scenario.output_scale * np.mean([row.output_tokens for row in trace])
    return replace(
        scenario, num_requests=int(np.clip(EPISODE_TOKENS / answer, FEWEST_REQUESTS, MOST_REQUESTS))
    )


def throughput_task(machine: Machine, texts: Texts, rng: np.random.Generator) -> Task:
    """At one random batch size, with the recordings' own lengths or a trace's."""
    requests = texts.requests
    if rng.random() < 0.5:
        scenario = _random_scenario(machine, random_trace(rng), rng)
        requests = scenario.as_traced(requests, scenario.trace[:300])
    most = LARGEST_BATCH if machine.cache_tokens else machine.max_batch_size
    size = int(log_uniform(_pick(rng, 1, 1, most / 8), most + 1, rng))  # the knee is often among the largest
    return Task(replace(machine, max_batch_size=size), requests, Scenario([size], max_batch_size=size), 4000)


def goodput_task(machine: Machine, texts: Texts, trace: Sequence[TraceRow], rng: np.random.Generator) -> Task:
    """With random targets, loosened to what the planner can meet under a light load."""
    scenario, target = _random_scenario(machine, trace, rng), machine.priors.costs.target
    prompt = scenario.input_scale * float(np.mean([row.prompt_tokens for row in trace]))
    reading = target.seconds[0] + prompt * target.per_prompt_token + machine.front_end_seconds
    ttft = reading * log_uniform(5, 60, rng)
    tpot = target.seconds[0] * log_uniform(0.7, _pick(rng, 2.5, 2.5, 8), rng)
    looser_class, kinds = _pick(rng, 1, 2, 4), _pick(rng, *[(1, 1)] * 14, (1, 0), (0, 1))

    def task_with(ttft: float, tpot: float) -> Task:
        targets = Targets((ttft,) * kinds[0], (tpot, looser_class * tpot) * kinds[1])
        return Task(
            machine, texts.requests, replace(scenario, objective="goodput", targets=targets), 6000, ATTAINMENT
        )

    load = task_with(ttft, tpot).arriving(1.0)
    load = replace(load, speed=LIGHT_LOAD * first_guess(machine.priors.costs, load.requests))
    episode = SimulatedEpisode(machine)
    episode.play(PLANNER, load)
    ttfts, tpots = episode.latencies()
    is_tight = np.array([request.slo_tpot <= tpot for request in load.requests]) | (not kinds[1])
    reached = np.quantile(ttfts, LIGHT_SHARE_MET), np.quantile(tpots[is_tight], LIGHT_SHARE_MET)
    return task_with(*np.maximum((ttft, tpot), np.multiply(reached, rng.uniform(1, 1.3, 2))).tolist())


def random_texts(path: Path, rng: np.random.Generator) -> Texts:
    return texts_in(path, _pick(rng, *ACCEPTANCES))
