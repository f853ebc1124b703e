"""When speculation pays: costs and acceptance, combined for each depth and batch size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from specrl.engine.costs.assumptions import assumed
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.recording.recordings import UNKNOWN, Recording
from specrl.envs.workload.requests import batch_sizes
from specrl.reports.page import render

MIN_SPEEDUP = 1.03  # a smaller speed-up is within the noise of a profile


@dataclass(frozen=True)
class StepTokens:
    """The tokens that one sequence drafts and delivers in an average step at a fixed depth."""

    depth: int
    drafted: float
    delivered: float


@dataclass(frozen=True)
class DepthRow:
    depth: int
    tokens_per_step: float
    flops_per_token: float  # of both models, for each token delivered
    wasted_share: float  # of those, beyond what plain decoding needs
    speedup: dict[int, float]  # over plain decoding, by batch size


@dataclass(frozen=True)
class BudgetRow:
    """One way to fill a step of `budget` tokens."""

    budget: int
    sequences: int
    depth: int
    tokens_per_second: float
    per_sequence: float


@dataclass(frozen=True)
class Profile:
    about: dict[str, Any]
    drafter: str  # "model" or "lookup": the one that the depths are for
    bandwidth_gb_per_second: float | None  # saved costs do not hold it
    peak_gflops: float
    knee_tokens: int
    target_ms: dict[int, float]
    draft_ms: dict[int, float]
    target_gflops: dict[int, float]
    recorded_tokens: int
    context_tokens: int
    hit_rate: float
    depths: list[DepthRow]
    budgets: list[BudgetRow]
    thin: bool  # too few timings agreed to trust it
    stops_paying_at: int | None  # the batch size from which no depth pays; None if the largest still does
    simulated: bool = False
    largest_batch_in_memory: int | None = None
    largest_plain_batch_in_memory: int | None = None  # with no drafter loaded

    @property
    def assumptions(self) -> list[str]:
        return assumed(self.about)

    def fits(self, batch_size: int) -> bool:
        return batch_size <= (self.largest_batch_in_memory or batch_size)

    def label_of(self, batch_size: int) -> str:
        return str(batch_size) if self.fits(batch_size) else f"{batch_size}*"

    @property
    def batch_labels(self) -> list[str]:
        return [self.label_of(size) for size in self.batch_sizes]

    @property
    def batch_sizes(self) -> list[int]:
        return list(self.depths[0].speedup)

    def best(self, batch_size: int) -> DepthRow:
        row = max(self.depths, key=lambda row: row.speedup[batch_size])
        return row if row.speedup[batch_size] >= MIN_SPEEDUP else self.depths[0]

    @property
    def verdict(self) -> str:
        knee = f"A step takes little longer for {self.knee_tokens} tokens than for one."
        if self.knee_tokens == 1:
            knee = "Every token added to a step costs time."
        if self.thin:
            knee = f"This profile is thin: too few timings agreed. {knee}"
        if self.simulated:
            knee = f"Simulated: {knee}"
        return " ".join(filter(None, (knee, self._gain(), self._memory())))

    def _gain(self) -> str:
        paying = [size for size in self.batch_sizes if self.best(size).depth]
        if not paying:
            return "No fixed depth beats plain decoding, though choosing when to draft still may."
        size, best = paying[0], self.best(paying[0])
        largest = self.best(paying[-1])
        end = (
            f"It stops paying at batch {self.stops_paying_at}."
            if self.stops_paying_at
            else f"It still pays at the largest, {paying[-1]}, where depth {largest.depth} is "
            f"{largest.speedup[paying[-1]]:.2f} times as fast."
        )
        return (
            f"At batch {size}, depth {best.depth} does {1 / (1 - best.wasted_share):.1f} times "
            f"the work of plain decoding and is {best.speedup[size]:.2f} times as fast. "
            f"A fixed depth pays at batch {', '.join(map(str, paying))}. {end}"
        )

    def _memory(self) -> str:
        if (fitting := self.largest_batch_in_memory) is None:
            return ""
        room = f"At {self.context_tokens:,} tokens of context, memory holds a batch of {fitting:,} at most"
        if self.fits(self.batch_sizes[-1]):
            return f"{room}."
        return f"{room}, by a guess at the cache: larger ones (*) do not fit. A configuration would tell."

    def to_json(self) -> dict[str, Any]:
        best = {size: self.best(size).depth for size in self.batch_sizes}
        return asdict(self) | {"best_depth": best, "verdict": self.verdict, "assumptions": self.assumptions}

    def to_html(self) -> str:
        total: dict[str, list[tuple[float, float]]] = {}
        each: dict[str, list[tuple[float, float]]] = {}
        for row in sorted(self.budgets, key=lambda row: row.depth):
            name = f"depth {row.depth}" if row.depth else "no draft"
            total.setdefault(name, []).append((row.budget, row.tokens_per_second))
            each.setdefault(name, []).append((row.budget, row.per_sequence))
        curves = {"target": list(self.target_ms.items()), "draft": list(self.draft_ms.items())}
        return render(
            "profile.html",
            profile=self,
            assumptions=self.assumptions,
            step_times={name: points for name, points in curves.items() if points},
            total=total,
            each=each,
            speedups=[list(row.speedup.values()) for row in self.depths],
        )


def _replay(recordings: Sequence[Recording], depth: int, by_lookup: bool) -> StepTokens:
    """Expected tokens per step. The recordings are joined, so that short ones do not understate deep drafts.

    Where the draft model was never asked, it hits at its average rate.
    """
    hits, match, run = (
        np.concatenate([getattr(recording, name) for recording in recordings])
        for name in ("hits", "lookup_match", "lookup_run")
    )
    has_runs = all(recording.draft_run is not None for recording in recordings)
    if has_runs and not by_lookup:
        run = np.concatenate([recording.draft_run for recording in recordings])
    known = hits != UNKNOWN
    probs = np.resize(np.where(known, hits, hits[known].sum() / max(known.sum(), 1)), len(hits) + depth)
    visits = np.zeros(len(hits) + depth + 1)  # the probability that a step starts at each position
    visits[0], drafted, delivered = 1, 0.0, 0.0
    for position in range(len(hits)):
        ahead = (
            np.arange(depth) < run[position] if by_lookup or has_runs else probs[position : position + depth]
        )
        survival = np.array([1, *ahead.cumprod(), 0], float)
        visits[position + 1 : position + depth + 2] -= visits[position] * np.diff(survival)
        drafted += visits[position] * depth * (not by_lookup or match[position] > 0)
        delivered += visits[position] * survival.sum()
    steps = visits[: len(hits)].sum()
    return StepTokens(depth, float(drafted / steps), float(delivered / steps))


def _tokens_per_second(costs: Costs, context: float, sequences: int, step: StepTokens) -> float:
    """Lookup drafts only where it has a match, and cost is not linear: average over how many have one."""
    share = min(1, step.drafted / max(step.depth, 1))
    probs = np.ones(1)
    for _ in range(sequences):
        probs = np.convolve(probs, [1 - share, share])
    contexts = np.full(sequences, context)
    depths = step.depth * np.tri(sequences + 1, sequences, -1, int)
    seconds = probs @ [costs.verify_seconds(contexts, used) for used in depths]
    seconds += costs.drafting_seconds(contexts, np.full(sequences, step.depth))
    return float(sequences * step.delivered / seconds)


def _milliseconds(cost: PassCost | None, sizes: Sequence[int] = ()) -> dict[int, float]:
    """A pass's time at `sizes`, or by default at the profiled sizes."""
    return {n: 1e3 * float(cost.curve(n)) for n in sizes or cost.tokens} if cost else {}


def _stops_paying_at(sizes: Sequence[int], pays: Callable[[int], bool]) -> int | None:
    """The batch size from which no depth pays, sought between the last of `sizes` that pays and the next."""
    last = max(filter(pays, sizes), default=0)
    if last == sizes[-1]:
        return None
    between = range(last + 1, min(size for size in sizes if size > last) + 1)
    return between[bisect_left(between, True, key=lambda size: not pays(size))]


def analyse(
    costs: Costs,
    recordings: Sequence[Recording],
    *,
    about: dict[str, Any],
    bandwidth: float | None,
    flops: float,
    max_batch_size: int,
    max_depth: int,
    acceptance: float | None = None,
    context: float | None = None,
) -> Profile:
    """`acceptance` and `context` stand in for those of the recordings."""
    target, by_lookup = costs.target, costs.draft is None
    mean_context = context or float(np.mean([r.prompt_tokens + len(r) / 2 for r in recordings]))
    steps = [
        _replay(recordings, depth, by_lookup)
        if acceptance is None
        else StepTokens(depth, depth, sum(acceptance**position for position in range(depth + 1)))
        for depth in range(max_depth + 1)
    ]
    sizes = batch_sizes(max_batch_size)

    def rate(sequences: int, step: StepTokens) -> float:
        return _tokens_per_second(costs, mean_context, sequences, step)

    def pays(sequences: int) -> bool:
        return max(rate(sequences, step) for step in steps) / rate(sequences, steps[0]) >= MIN_SPEEDUP

    def depth_row(step: StepTokens) -> DepthRow:
        passes = min(step.drafted, 1) if costs.draft and costs.draft.block else step.drafted
        drafting = costs.draft.flops_per_token * passes if costs.draft else 0
        work = (target.flops_per_token * (1 + step.drafted) + drafting) / step.delivered
        speedup = {size: rate(size, step) / rate(size, steps[0]) for size in sizes}
        return DepthRow(
            step.depth, step.delivered, work, 1 - target.flops_per_token / work if work else 0, speedup
        )

    budgets = []
    for budget in sorted({2**power for power in range(1, max_batch_size.bit_length() + 1)}):
        for step in steps:
            sequences, left_over = divmod(budget, 1 + step.depth)
            if not left_over and sequences <= max_batch_size:
                total = rate(sequences, step)
                budgets.append(BudgetRow(budget, sequences, step.depth, total, total / sequences))
    # A simulated curve's knots are not those that a table should show.
    doublings = (2**power for power in range(target.tokens[-1].bit_length()))
    shown = sorted({*doublings, target.knee_tokens}) if assumed(about, "costs") else ()
    target_ms = _milliseconds(target, shown)
    target_gflops = {n: n * target.flops_per_token / ms / 1e6 for n, ms in target_ms.items()}
    return Profile(
        about=about,
        drafter="lookup" if by_lookup else "model",
        bandwidth_gb_per_second=bandwidth and bandwidth / 1e9,
        peak_gflops=max(flops / 1e9, *target_gflops.values()),  # what a pass reached is no less real
        knee_tokens=target.knee_tokens,
        target_ms=target_ms,
        draft_ms=_milliseconds(costs.draft, shown),
        target_gflops=target_gflops,
        recorded_tokens=sum(map(len, recordings)),
        context_tokens=round(mean_context),
        hit_rate=steps[1].delivered - 1,
        depths=[depth_row(step) for step in steps],
        budgets=budgets,
        thin=costs.is_thin,
        stops_paying_at=_stops_paying_at(sizes, pays),
    )
