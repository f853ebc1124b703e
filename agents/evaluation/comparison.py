"""Controllers side by side: the same requests for each, interleaved in time, with intervals."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from specrl.agents.loads import Load
from specrl.agents.measure import Details, Run
from specrl.engine.control.plan import Controller
from specrl.engine.control.rules import OFF, Rule
from specrl.engine.costs import Floats
from specrl.engine.interface import Engine
from specrl.envs.workloads import resized

MIN_BLOCKS = 8  # paired stretches of work that the bootstrap draws from
RESAMPLES = 2000
FEWEST_TEXTS, FEWEST_TOKENS = 3, 200  # different ones, behind a verdict; replaying them adds nothing
STEADY = 1.25  # the most that the machine's speed may differ between runs without a warning


@dataclass
class Comparison:
    """One load. `rounds` are its parts; each controller ran every one."""

    label: str
    rounds: Sequence[Load]
    simulated: bool
    runs: dict[str, list[Run]] = field(default_factory=dict)
    details: dict[str, Details] = field(default_factory=dict)
    seconds_per_prompt_token: float = 0.0  # where prompts were prefilled once for all

    @property
    def is_held(self) -> bool:
        return bool(self.rounds[0].tokens)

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

    def resampled_ratios(self, name: str, baseline: str, rng: np.random.Generator) -> Floats:
        ours, theirs = self.blocks(name), self.blocks(baseline)
        picks = rng.integers(len(ours), size=(RESAMPLES, len(ours)))
        (tokens, seconds), (base_tokens, base_seconds) = ours[picks].sum(1).T, theirs[picks].sum(1).T
        ratios: Floats = (tokens / seconds) / (base_tokens / base_seconds)
        return ratios

    def tokens_per_second(self, name: str) -> float:
        return sum(run.tokens for run in self.runs[name]) / sum(run.decode_seconds for run in self.runs[name])

    @property
    def unsteadiness(self) -> float:
        """The slowest run's verify time against the profile, over the fastest's."""
        ratios = [r.verify_seconds / r.profiled_verify_seconds for runs in self.runs.values() for r in runs]
        return max(ratios) / min(ratios) if min(ratios) > 0 else 1.0

    def differing_texts(self, name: str, baseline: str) -> int:
        """Texts cut off by the end of a run are compared as far as both go."""
        pairs = [
            (text, theirs.texts.get(index, []))
            for ours, theirs in zip(self.runs[name], self.runs[baseline], strict=True)
            for index, text in ours.texts.items()
        ]
        return sum(a[: len(b)] != b[: len(a)] for a, b in pairs)

    def row(self, name: str, baseline: str) -> dict[str, Any]:
        runs, details = self.runs[name], self.details[name]
        finished = [done for run in runs for done in run.finished]
        met = sum(done.met_targets for done in finished)
        busy = sum(run.wall_seconds - run.idle_seconds for run in runs)
        shared_prefill = self.seconds_per_prompt_token * sum(run.prompt_tokens for run in runs)
        wall = sum(run.wall_seconds for run in runs) + shared_prefill
        ratios = self.resampled_ratios(name, baseline, np.random.default_rng(0))
        return {
            "controller": name,
            "load": self.label,
            "concurrency": self.rounds[0].concurrency,
            "simulated": self.simulated,
            "tokens_per_second": self.tokens_per_second(name),
            "speedup": self.tokens_per_second(name) / self.tokens_per_second(baseline),
            "speedup_interval": np.quantile(ratios, [0.025, 0.975]).tolist(),
            "end_to_end_tokens_per_second": sum(run.tokens for run in runs) / wall,
            "goodput": met / wall,
            "share_met": met / len(finished) if finished else None,
            "requests": len(finished),
            "busy_seconds": busy,
            **_percentiles("ttft", [done.ttft for done in finished]),
            **_percentiles("tpot", [done.tpot for done in finished if done.generated > 1]),
            "mean_depth": float(np.mean([depth for _, _, depth, _ in details.timeline])),
            "acceptance_by_position": details.acceptance_by_position(),
            "wasted_flops_share": details.wasted_flops / max(details.flops, 1),
            "differing_texts": None if self.simulated else self.differing_texts(name, baseline),
        }


def _percentiles(name: str, seconds: list[float]) -> dict[str, float | None]:
    median, p99 = np.quantile(seconds, [0.5, 0.99]).tolist() if seconds else (None, None)
    return {f"{name}_median": median, f"{name}_p99": p99}


def compare(
    engine: Engine,
    controllers: Mapping[str, Controller],
    label: str,
    rounds: Sequence[Load],
    deadline: float = math.inf,
    on_run: Callable[[str], None] = lambda _: None,
) -> Comparison:
    """Held runs share the time up to `deadline` (on time.monotonic) equally, and stop early if they must."""
    result = Comparison(label, rounds, engine.simulated)
    result.runs = {name: [] for name in controllers}
    result.details = {name: Details() for name in controllers}
    # Prefill is dear and, under a held load, outside the figure: so it is done once for everyone.
    shared = result.is_held and not engine.simulated
    engine.share_prompts(shared)
    if shared:
        result.seconds_per_prompt_token = engine.priors.costs.target.per_prefill_token
    names, runs_left = list(controllers), len(controllers) * len(rounds)
    try:
        for index, load in enumerate(rounds):
            if shared:
                on_run(f"{label}: reading prompts")
                Load([resized(request, None, 1) for request in load.requests], load.concurrency).run(
                    engine, OFF
                )
            for name in names[::-1] if index % 2 else names:  # a steady drift then favours nobody
                on_run(f"{label}: {name}")
                share = time.monotonic() + (deadline - time.monotonic()) / runs_left
                result.runs[name].append(load.run(engine, controllers[name], result.details[name], share))
                runs_left -= 1
    finally:
        engine.share_prompts(True)
    return result


def overall_ratio(comparisons: Sequence[Comparison], name: str, baseline: str) -> dict[str, Any]:
    """The geometric mean over loads of the ratio in tokens per second, with its 95% interval."""
    rng = np.random.default_rng(0)
    ratios = [c.tokens_per_second(name) / c.tokens_per_second(baseline) for c in comparisons]
    resampled = np.exp(
        np.mean([np.log(c.resampled_ratios(name, baseline, rng)) for c in comparisons], axis=0)
    )
    return {
        "controller": name,
        "against": baseline,
        "ratio": float(np.exp(np.mean(np.log(ratios)))),
        "interval": np.quantile(resampled, [0.025, 0.975]).tolist(),
        "lowest": min(ratios),
    }


@dataclass
class Evaluation:
    """Comparisons of the same controllers. The first controller is the one on trial."""

    comparisons: list[Comparison]
    controllers: Mapping[str, Controller]
    about: dict[str, Any]
    objective: str = "throughput"
    flaws: Sequence[str] = ()  # of how it was set up; any withholds the verdict

    @property
    def simulated(self) -> bool:
        return self.comparisons[0].simulated

    @property
    def subject(self) -> str:
        return next(iter(self.controllers))

    @property
    def baseline(self) -> str:
        return "off" if "off" in self.controllers else list(self.controllers)[-1]

    @property
    def rules(self) -> dict[str, str]:
        return {
            name: str(rule)
            for name, rule in self.controllers.items()
            if isinstance(rule, Rule) and name != "off"
        }

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return [c.row(name, self.baseline) for c in self.comparisons for name in self.controllers]

    @cached_property
    def ratios(self) -> list[dict[str, Any]]:
        return [overall_ratio(self.comparisons, self.subject, name) for name in list(self.controllers)[1:]]

    def verdict(self) -> str:
        """The bootstrap cannot see a slow spell that covers one controller's whole run, so this names it."""
        worst = max(comparison.unsteadiness for comparison in self.comparisons)
        if worst <= STEADY:
            return self._outcome()
        return (
            f"{self._outcome()} But the machine's speed differed by {worst - 1:.0%} between runs, so these "
            "figures may mislead. Stop other work, or use `specrl eval` with more --rounds."
        )

    def _outcome(self) -> str:
        rivals = [ratio for ratio in self.ratios if ratio["against"] != "oracle"]
        prefix = "Simulated: " if self.simulated else ""
        if not rivals:
            return f"{prefix}{self.subject} ran alone. Add another --controller for a verdict."
        if flaws := [*self.flaws, *self._thinness()]:
            return f"{prefix}No verdict: {'; '.join(flaws)}. Give it more time or more prompts."
        if self.objective != "throughput":
            return prefix + self._verdict_on_objective([ratio["against"] for ratio in rivals])
        closest = min(rivals, key=lambda ratio: ratio["ratio"])
        low, high = closest["interval"]
        outcome = "beats" if low > 1 else "loses to" if high < 1 else "cannot be told from"
        return (
            f"{prefix}{self.subject} {outcome} its strongest rival, {closest['against']}: "
            f"{closest['ratio']:.3f} times its throughput (95% interval {low:.3f} to {high:.3f}; "
            f"geometric mean over loads).{self._losses()}"
        )

    def _thinness(self) -> list[str]:
        longest: dict[Hashable, int] = {}
        for run in (run for comparison in self.comparisons for run in comparison.runs[self.subject]):
            for text, tokens in run.coverage.items():
                longest[text] = max(tokens, longest.get(text, 0))
        tokens = sum(longest.values())
        if len(longest) >= FEWEST_TEXTS and tokens >= FEWEST_TOKENS:
            return []
        return [f"the figures rest on only {tokens} different tokens, of {len(longest)} texts"]

    def _losses(self) -> str:
        """A mean over loads can hide the very loss that a controller is there to prevent."""
        rows = [row for row in self.rows if row["controller"] == self.subject and self.baseline == "off"]
        lost = [f"{row['load']} ({row['speedup']:.2f})" for row in rows if row["speedup_interval"][1] < 1]
        return f" It is slower than plain decoding at {', '.join(lost)}." if lost else ""

    def _verdict_on_objective(self, rivals: list[str]) -> str:
        def score(name: str) -> float:
            return float(
                np.mean([np.log(run.score(self.objective)) for c in self.comparisons for run in c.runs[name]])
            )

        rival = max(rivals, key=score)
        ratio = math.exp(score(self.subject) - score(rival))
        outcome = "is ahead of" if ratio > 1.01 else "loses to" if ratio < 0.99 else "is level with"
        measure = "goodput" if self.objective == "goodput" else "speed at finishing a job"
        return (
            f"{self.subject} {outcome} its strongest rival, {rival}: "
            f"{ratio:.3f} times its {measure} (no interval)."
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "simulated": self.simulated,
            "objective": self.objective,
            "about": self.about,
            "baseline": self.baseline,
            "rows": self.rows,
            "ratios": self.ratios,
            "rules": self.rules,
            "verdict": self.verdict(),
        }
