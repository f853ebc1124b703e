"""Comparisons over several loads, and what follows from them: which controller to deploy."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from specrl.engine.core.plan import Controller
from specrl.engine.costs.assumptions import assumed
from specrl.engine.policy.rules import Rule
from specrl.envs.workload.requests import too_little_text
from specrl.evaluation.comparison import Comparison, interval_of

FEWEST_REQUESTS = 20  # finished ones that a verdict on goodput needs
STEADY = 1.25  # the most that the machine's speed may differ between runs, for a verdict
LEVEL = 1.01  # figures with no interval that are closer than this cannot be told apart
MEASURES = {"throughput": "throughput", "goodput": "goodput", "makespan": "speed at finishing a job"}


class Ratio(NamedTuple):
    """A geometric mean over loads, with its 95% interval if it has one."""

    value: float
    interval: list[float] | None

    @property
    def is_loss(self) -> bool:
        return self.interval[1] < 1 - 1e-9 if self.interval else self.value < 1 / LEVEL

    @property
    def is_win(self) -> bool:
        return self.interval[0] > 1 + 1e-9 if self.interval else self.value > LEVEL

    def __str__(self) -> str:
        return "95% interval {:.3f} to {:.3f}".format(*self.interval) if self.interval else "no interval"


def ratio_of(comparisons: Sequence[Comparison], name: str, other: str, objective: str) -> Ratio:
    value = math.exp(
        np.mean([math.log(c.score(name, objective) / c.score(other, objective)) for c in comparisons])
    )
    if objective == "makespan" or comparisons[0].capacities:
        return Ratio(value, None)
    logs = [
        np.log(c.resampled(name, objective, seed) / c.resampled(other, objective, seed))
        for seed, c in enumerate(comparisons)
    ]
    return Ratio(value, interval_of(np.exp(np.mean(logs, axis=0))))


@dataclass
class Evaluation:
    """Comparisons of the same controllers. The first controller is the subject of the verdict."""

    comparisons: list[Comparison]
    controllers: Mapping[str, Controller]
    about: dict[str, Any]
    objective: str = "throughput"
    flaws: Sequence[str] = ()  # faults in the setup; with any, there is no verdict

    @property
    def simulated(self) -> bool:
        return self.comparisons[0].simulated

    @property
    def assumptions(self) -> list[str]:
        return assumed(self.about)

    @property
    def is_of_capacity(self) -> bool:
        return bool(self.comparisons[0].capacities)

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
            if isinstance(rule, Rule) and name not in ("off", "planner")
        }

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return [c.row(name, self.baseline) for c in self.comparisons for name in self.controllers]

    @cached_property
    def ratios(self) -> list[dict[str, Any]]:
        """The subject's tokens a second, or its capacity, over each other controller's."""
        ratios = []
        for name in list(self.controllers)[1:]:
            value, interval = ratio_of(self.comparisons, self.subject, name, "throughput")
            lowest = min(c.score(self.subject) / c.score(name) for c in self.comparisons)
            ratios.append(
                {
                    "controller": self.subject,
                    "against": name,
                    "ratio": value,
                    "interval": interval,
                    "lowest": lowest,
                }
            )
        return ratios

    def ratio(self, name: str, other: str) -> Ratio:
        return ratio_of(self.comparisons, name, other, self.objective)

    def losses(self, name: str, other: str) -> list[tuple[Comparison, float]]:
        """The loads at which `name` loses to `other`, with the ratios. A mean over loads can hide these."""
        ratios = ((c, ratio_of([c], name, other, self.objective)) for c in self.comparisons)
        return [(comparison, ratio.value) for comparison, ratio in ratios if ratio.is_loss]

    def _best_of(self, names: Sequence[str]) -> str:
        return max(names, key=lambda name: self.ratio(name, self.subject).value)

    def _rivals_of(self, name: str) -> list[str]:
        return [other for other in self.controllers if other not in (name, "oracle")]

    @cached_property
    def deploy(self) -> str | None:
        """Of those that never lose to plain decoding: the subject, unless the best clearly beats it."""
        if self.doubts or not self._rivals_of(self.subject):
            return None
        safe = [n for n in self._rivals_of("") if "off" not in self.controllers or not self.losses(n, "off")]
        best = self._best_of(safe)
        return self.subject if self.subject in safe and not self.ratio(self.subject, best).is_loss else best

    def verdict(self) -> str:
        prefix = "Simulated: " if self.simulated else ""
        if not self._rivals_of(self.subject):
            return f"{prefix}{self.subject} ran alone. Add another --controller for a verdict."
        if self.deploy is None:
            return f"{prefix}No verdict: {'; '.join(self.doubts)}. Give it more time, prompts or requests."
        sentences = [] if self.deploy == self.subject else self._standing(self.subject)
        sentences += [f"Deploy {self.deploy}.", *self._standing(self.deploy)]
        return prefix + " ".join(sentences)

    def _standing(self, name: str) -> list[str]:
        if not (rivals := self._rivals_of(name)):
            return []
        rival, measure = (
            self._best_of(rivals),
            "capacity" if self.is_of_capacity else MEASURES[self.objective],
        )
        ratio, mean = (
            self.ratio(name, rival),
            "; geometric mean over loads" if len(self.comparisons) > 1 else "",
        )
        outcome = "beats" if ratio.is_win else "loses to" if ratio.is_loss else "cannot be told from"
        sentences = [
            f"{name} {outcome} its strongest rival, {rival}: "
            f"{ratio.value:.3f} times its {measure} ({ratio}{mean})."
        ]
        if "off" in rivals and rival != "off":
            plain = self.ratio(name, "off")
            is_zero = any(c.score("off", self.objective) < 1e-3 for c in self.comparisons)
            sentences.append(
                f"Plain decoding has no {measure} at some load."
                if is_zero and self.objective == "goodput"
                else f"It has {plain.value:.3f} times the {measure} of plain decoding ({plain})."
            )
        worst: dict[str, tuple[float, str]] = {}  # by load
        for other in rivals if len(self.comparisons) > 1 else ():
            for comparison, value in self.losses(name, other) if other != "off" else ():
                worst[comparison.label] = min(worst.get(comparison.label, (1, "")), (value, other))
        if "off" in rivals and (lost := self.losses(name, "off")):
            sentences.append(
                f"It is slower than plain decoding at {', '.join(f'{c.label} ({x:.2f})' for c, x in lost)}."
            )
        if worst:
            places = (f"{other} at {label} ({value:.3f})" for label, (value, other) in worst.items())
            sentences.append(f"It trails {', '.join(places)}.")
        return sentences

    @property
    def doubts(self) -> list[str]:
        """Why there is no verdict."""
        return [*(self.flaws or self._lack_of_evidence()), *self._disturbances()]

    def _disturbances(self) -> list[str]:
        """Disturbances that affect one controller's whole run, which the bootstrap cannot detect."""
        reasons = []
        if (worst := max(comparison.unsteadiness for comparison in self.comparisons)) > STEADY:
            reasons.append(f"the machine's speed differed by {worst - 1:.0%} between runs (stop other work)")
        runs = (run for c in self.comparisons if c.is_in_turns for runs in c.runs.values() for run in runs)
        if not self.simulated and any(run.was_cramped for run in runs):
            reasons.append("the controllers filled the cache that they share (raise --kv-cache-tokens)")
        return reasons

    def _lack_of_evidence(self) -> list[str]:
        runs = [run for comparison in self.comparisons for run in comparison.runs[self.subject]]
        longest: dict[Hashable, int] = {}
        for run in runs:
            for text, tokens in run.coverage.items():
                longest[text] = max(tokens, longest.get(text, 0))
        finished, reasons = sum(run.finished for run in runs), too_little_text(longest.values())
        if self.objective == "goodput" and finished < FEWEST_REQUESTS:
            reasons.append(f"only {finished} requests finished")
        capacities = self.comparisons[0].capacities.values()
        if math.inf in capacities:
            reasons.append("these few requests meet their targets even if they all come at once")
        if capacities and not any(capacities):
            reasons.append("no controller meets these targets at any rate")
        return reasons

    def to_json(self) -> dict[str, Any]:
        return {
            "simulated": self.simulated,
            "objective": self.objective,
            "about": self.about,
            "assumptions": self.assumptions,
            "baseline": self.baseline,
            "rows": self.rows,
            "ratios": self.ratios,
            "rules": self.rules,
            "deploy": self.deploy,
            "verdict": self.verdict(),
        }
