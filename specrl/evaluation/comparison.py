"""Controllers side by side under one load: the same requests for each, in turns, with intervals."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Floats
from specrl.engine.core.plan import Controller
from specrl.engine.core.record import Finished
from specrl.engine.core.sequences import DRAFTER_NAMES
from specrl.engine.interface import Engine
from specrl.engine.policy.file import Policy
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import OFF, Rule
from specrl.envs.simulator.drift import Drift
from specrl.envs.simulator.episode import SimulatedEpisode
from specrl.envs.workload.capacity import LIVE, SIMULATED, CapacitySearch, Found, find_capacity, first_guess
from specrl.envs.workload.loads import Load
from specrl.envs.workload.requests import answer_length, resized
from specrl.envs.workload.scenario import count_jobs
from specrl.evaluation.runs import Details, Run, Runner, run_alone, take_turns

MIN_BLOCKS = 16  # for the paired block bootstrap
RESAMPLES = 2000
LEAST_SCORE = 1e-4  # so that every ratio exists
DETAILED_REQUESTS = 1000  # at most, of a simulated capacity, are played a step at a time


def interval_of(resampled: Floats) -> list[float]:
    """The 95% interval of bootstrap samples."""
    interval: list[float] = np.quantile(resampled, [0.025, 0.975]).tolist()
    return interval


@dataclass
class Comparison:
    """Every controller's runs under one load, one run for each of its `rounds`."""

    label: str
    rounds: Sequence[Load]
    simulated: bool
    runs: dict[str, list[Run]] = field(default_factory=dict)
    details: dict[str, Details] = field(default_factory=dict)
    seconds_per_prompt_token: float = 0.0  # where prompts were prefilled once for all
    is_in_turns: bool = False  # controllers alternated every few steps, not run by run
    capacities: dict[str, float] = field(default_factory=dict)  # if set, each ran at its own capacity

    @property
    def has_fixed_concurrency(self) -> bool:
        return self.rounds[0].has_fixed_concurrency

    def blocks(self, name: str) -> Floats:
        """[blocks, 2]: tokens and seconds, each round cut at the same shares of its tokens."""
        parts = math.ceil(MIN_BLOCKS / len(self.rounds))
        blocks = []
        for run in self.runs[name]:
            tokens, seconds = np.cumsum([(0, 0.0), *run.steps], axis=0).T
            cuts = np.linspace(0, run.tokens, parts + 1)
            elapsed = np.interp(cuts, tokens, seconds) * run.decode_seconds / seconds[-1]
            blocks.append(np.diff([cuts, elapsed]).T)
        return np.concatenate(blocks)

    def met_blocks(self, name: str) -> Floats:
        """[blocks, 2]: requests that met their targets, and all. In order, since misses come in bursts."""
        met = [
            done.met_targets
            for run in self.runs[name]
            for done in sorted(run.requests, key=lambda done: done.id)
        ]
        return np.array(
            [(part.sum(), len(part)) for part in np.array_split(np.array(met, float), MIN_BLOCKS)]
        )

    def resampled(self, name: str, objective: str = "throughput", seed: int = 0) -> Floats:
        """Bootstrap samples of `score`. One seed draws the same blocks for all, which pairs them."""
        if self.capacities or objective == "makespan":  # these come as one figure
            return np.full(RESAMPLES, self.score(name, objective))
        blocks = self.met_blocks(name) if objective == "goodput" else self.blocks(name)
        picks = np.random.default_rng(seed).integers(len(blocks), size=(RESAMPLES, len(blocks)))
        amounts, out_of = blocks[picks].sum(1).T
        scores: Floats = np.maximum(amounts / np.maximum(out_of, 1e-12), LEAST_SCORE)
        return scores

    def score(self, name: str, objective: str = "throughput") -> float:
        """Higher is better, and it is finite and above 0."""
        runs = self.runs[name]
        if self.capacities:
            return min(max(self.capacities[name], LEAST_SCORE), 1 / LEAST_SCORE**2)
        if objective == "goodput":
            return max(sum(run.met for run in runs) / max(sum(run.finished for run in runs), 1), LEAST_SCORE)
        if objective == "makespan":
            return 1 / sum(run.busy_seconds for run in runs)
        return self.tokens_per_second(name)

    def tokens_per_second(self, name: str) -> float:
        return sum(run.tokens for run in self.runs[name]) / sum(run.decode_seconds for run in self.runs[name])

    @property
    def unsteadiness(self) -> float:
        """How much the machine's speed varied: measured over profiled verify time, slowest run to fastest."""
        if self.is_in_turns:
            return 1.0
        ratios = [r.verify_seconds / r.profiled_verify_seconds for runs in self.runs.values() for r in runs]
        return max(ratios) / min(ratios) if min(ratios) > 0 else 1.0

    def differing_texts(self, name: str, baseline: str) -> int:
        """How many texts differ from the baseline's. Unfinished ones are compared as far as both go."""
        pairs = [
            (text, theirs.texts.get(index, []))
            for ours, theirs in zip(self.runs[name], self.runs[baseline], strict=True)
            for index, text in ours.texts.items()
        ]
        return sum(a[: len(b)] != b[: len(a)] for a, b in pairs)

    def row(self, name: str, baseline: str) -> dict[str, Any]:
        runs, details = self.runs[name], self.details[name]
        finished = [done for run in runs for done in run.requests]
        met = sum(done.met_targets for done in finished)
        busy = sum(run.busy_seconds for run in runs)
        shared_prefill = self.seconds_per_prompt_token * sum(run.prompt_tokens for run in runs)
        jobs = sum(map(count_jobs, self.rounds))  # the gaps between them are no part of any
        wall = busy if jobs else sum(run.wall_seconds for run in runs) + shared_prefill
        speedup = self.tokens_per_second(name) / self.tokens_per_second(baseline)
        ratios = np.full(1, speedup) if self.capacities else self.resampled(name) / self.resampled(baseline)
        capacity = self.capacities.get(name)
        tokens, goodput = sum(run.tokens for run in runs) / wall, sum(run.met for run in runs) / wall
        if capacity and capacity < math.inf:  # in the steady state, requests end as fast as they come
            tokens = capacity * float(np.mean([done.generated for done in finished]))
            goodput = capacity * met / len(finished)
        return {
            "controller": name,
            "load": self.label,
            "concurrency": self.rounds[0].concurrency,
            "simulated": self.simulated,
            "tokens_per_second": self.tokens_per_second(name),
            "speedup": speedup,
            "speedup_interval": interval_of(ratios),
            "end_to_end_tokens_per_second": tokens,
            "goodput": goodput,
            "share_met": met / len(finished) if finished else None,
            "share_met_interval": interval_of(self.resampled(name, "goodput"))
            if finished and not self.capacities
            else None,
            **({} if capacity is None else {"capacity": capacity if capacity < math.inf else None}),
            "requests": len(finished),
            "busy_seconds": busy,
            **({"job_seconds": busy / jobs} if jobs else {}),
            **_percentiles("ttft", [done.ttft for done in finished]),
            **_percentiles("tpot", [done.tpot for done in finished if done.generated > 1]),
            "mean_depth": float(np.mean([depth for _, _, depth in details.timeline])),
            "depth_by_drafter": dict(zip(DRAFTER_NAMES, details.depth_by_drafter(), strict=True)),
            "acceptance_by_position": details.acceptance_by_position(),
            "wasted_flops_share": details.wasted_flops / max(details.flops, 1),
            "differing_texts": None if self.simulated else self.differing_texts(name, baseline),
        }


def _percentiles(name: str, seconds: list[float]) -> dict[str, float | None]:
    median, p99 = np.quantile(seconds, [0.5, 0.99]).tolist() if seconds else (None, None)
    return {f"{name}_median": median, f"{name}_p99": p99}


@contextmanager
def _sharing_prompts(engine: Engine, share: bool) -> Iterator[None]:
    engine.share_prompts(share)
    try:
        yield
    finally:
        engine.share_prompts(True)


def _run_all(
    engine: Engine,
    entries: Sequence[tuple[Controller, Load, Details]],
    deadline: float = math.inf,
    on_run: Callable[[int | None], None] = lambda _: None,
) -> tuple[list[Run], bool]:
    """Runs in turns if the engine has room, else one after another. Also returns whether in turns."""
    views = engine.split_for_turns(len(entries))
    if views and views[0].max_batch_size >= max(load.concurrency for _, load, _ in entries):
        on_run(None)
        return take_turns(
            [Runner(view, *entry) for view, entry in zip(views, entries, strict=True)], deadline
        ), True
    runs = []
    for index, entry in enumerate(entries):
        on_run(index)
        runs += take_turns([Runner(engine, *entry)], share_of(deadline, len(entries) - index))
    return runs, False


def share_of(deadline: float, parts: int) -> float:
    """The deadline of the first of `parts` equal shares of the time left."""
    return time.monotonic() + (deadline - time.monotonic()) / parts


def compare(
    engine: Engine,
    controllers: Mapping[str, Controller],
    label: str,
    rounds: Sequence[Load],
    deadline: float = math.inf,
    on_run: Callable[[str], None] = lambda _: None,
) -> Comparison:
    """The rounds share the time up to `deadline` (on time.monotonic) equally, and stop early if they must."""
    result = Comparison(label, rounds, engine.simulated)
    result.runs = {name: [] for name in controllers}
    result.details = {name: Details() for name in controllers}
    # At fixed concurrency prefill is not part of the score, so it is done once for all controllers.
    shared = rounds[0].fills and not engine.simulated
    if shared:
        result.seconds_per_prompt_token = engine.priors.costs.target.per_prefill_token
    with _sharing_prompts(engine, shared):
        for index, load in enumerate(rounds):
            if shared:
                on_run(f"{label}: reading prompts")
                run_alone(engine, OFF, Load([resized(r, None, 1) for r in load.requests], load.concurrency))
            names = list(controllers)[:: -1 if index % 2 else 1]  # a steady drift then favours nobody
            runs, result.is_in_turns = _run_all(
                engine,
                [(controllers[name], load, result.details[name]) for name in names],
                share_of(deadline, len(rounds) - index),
                lambda at, names=names: on_run(f"{label}: {'in turns' if at is None else names[at]}"),  # type: ignore[misc]
            )
            for name, run in zip(names, runs, strict=True):
                result.runs[name].append(run)
    return result


def _unwrapped(controller: Controller) -> Controller:
    """What a policy holds, if that decides just as the policy does while requests have targets."""
    if isinstance(controller, Policy) and isinstance(controller.controller, Rule | Network):
        return controller if any(controller.is_plain.values()) else controller.controller
    return controller


def compare_capacities(
    engine: Engine,
    controllers: Mapping[str, Controller],
    load: Load,
    attainment: float,
    fast_episode: SimulatedEpisode | None = None,
    on_run: Callable[[str], None] = lambda _: None,
) -> Comparison:
    """Finds each controller's capacity. `load` has one request a second.

    If given, `fast_episode` searches, and `engine` plays a sample at the result, for the steps' details.
    """
    result = Comparison("capacity", [load], engine.simulated)
    result.is_in_turns = True  # each run is at its own rate, so their speeds say nothing of the machine's
    guess = first_guess(engine.priors.costs, load.requests)
    if fast_episode and fast_episode.machine:
        # Only rules and networks stay in compiled code, and all controllers must get the same arrivals.
        searched = {name: _unwrapped(controller) for name, controller in controllers.items()}
        is_compiled = all(isinstance(controller, Rule | Network) for controller in searched.values())
        rigour = SIMULATED if is_compiled else replace(SIMULATED, fewest_scored=0)
        for name, controller in controllers.items():
            on_run(f"capacity: {name}")
            play = partial(fast_episode.outcomes, searched[name], drift=Drift())
            found = find_capacity(play, load, guess, attainment, rigour)
            result.capacities[name], result.details[name] = found.capacity, Details()
            sample = replace(load, requests=load.requests[:DETAILED_REQUESTS], speed=found.rate)
            run = run_alone(engine, controller, sample, result.details[name])
            run.requests = _scored_requests(found, fast_episode.machine.front_end_seconds) or run.requests
            result.runs[name] = [run]
        return result
    searches = {name: CapacitySearch(load, guess, attainment, LIVE) for name in controllers}
    with _sharing_prompts(engine, False):
        while going := {name: search for name, search in searches.items() if not search.is_done}:
            on_run(f"capacity: {', '.join(f'{name} at {each.rate:.3g}' for name, each in going.items())}")
            entries = [(controllers[name], s.steady.at(s.rate), Details()) for name, s in going.items()]
            runs, _ = _run_all(engine, entries)
            for (name, search), run, (_, played, details) in zip(going.items(), runs, entries, strict=True):
                outcomes = run.outcomes(played)
                is_scored = search.steady.is_scored(outcomes["ended_at"], played.speed)
                if search.report(search.steady.trial(outcomes, played.speed)) or not search.has_passed:
                    run.requests = list(compress(run.requests, is_scored)) or run.requests
                    result.runs[name], result.details[name] = [run], details
    result.capacities = {name: search.capacity for name, search in searches.items()}
    return result


def _scored_requests(found: Found, front_end_seconds: float) -> list[Finished]:
    scored = []
    for index in np.flatnonzero(found.steady.is_scored(found.outcomes["ended_at"], found.rate)).tolist():
        request, (first, end, met) = (
            found.steady.load.requests[index],
            found.outcomes[index : index + 1].item(),
        )
        arrival, generated = (request.arrival or 0.0) / found.rate, answer_length(request)
        latencies = first - arrival + front_end_seconds, (end - first) / max(generated - 1, 1)
        targets = request.slo_ttft, request.slo_tpot
        scored.append(
            Finished(index, generated, arrival, request.params.temperature, *latencies, met, *targets)
        )
    return scored
