"""Tunes the hand-written rules in the simulator. They are the baselines that a policy must beat."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from statistics import geometric_mean
from typing import Any

from specrl.agents.search import tune_constants
from specrl.agents.task import Task
from specrl.engine.core.settings import Setting
from specrl.engine.errors import InputError
from specrl.engine.policy.names import RuleSpec
from specrl.engine.policy.network import Network
from specrl.engine.policy.rules import Rule

NEED_LOGITS = ("confidence", "dspark", "best-rule", "lookup")
OF_ONE_DEPTH = ("fixed", "disable-above")  # the same at every batch size that drafts
PATIENCE = 2  # steps along an axis that may fail to improve before the search turns back
CONFIDENCE_THRESHOLDS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.6)
CATCH_UP_LIMITS = (0.003, 0.01, 0.03, 0.06, 0.1, 0.2, 0.4, 0.8, 0.0)
STEP_TOKENS = tuple(round(base * 2**power) for power in range(12) for base in (4, 5, 6, 7))
EFFORT_PER_GENERATION = 200
Axes = dict[str, Sequence[Any]]


class Tuner:
    """Searches rules' parameters. At the `deadline`, on time.monotonic, it keeps the best so far."""

    def __init__(self, task: Task, deadline: float = math.inf) -> None:
        self.task, self.machine, self.deadline = task, task.machine, deadline
        self._closed_loop = task.for_throughput() if task.scenario.is_open else task
        self._scores: dict[tuple[int, tuple[tuple[int, Setting], ...]], float] = {}

    def tune(self, spec: RuleSpec) -> Rule | Network:
        """The rule with its missing parameters filled in; for each load, where the rule allows."""
        if spec.name in NEED_LOGITS and not self.machine.traits.sees_logits:
            raise InputError(
                f"The rule {spec.name} needs the built-in engine. On vLLM, use auto, table or ema."
            )
        return replace(spec.complete() or self._search(spec), priors=self.machine.priors)

    def _search(self, spec: RuleSpec) -> Rule:
        if spec.name == "slack":
            return tune_constants(self.task, max(2, self.task.effort // EFFORT_PER_GENERATION), self.deadline)
        if spec.name == "chunked":
            return self._chunked(spec)
        one_depth = spec.name in OF_ONE_DEPTH
        rule = Rule(self._with_one_depth(spec) if one_depth else self._per_size(spec))
        is_open = self.task.scenario.is_open and self.task.objective != "throughput"
        return self.refine(spec, rule) if is_open else rule

    @cached_property
    def sizes(self) -> list[int]:
        return sorted(self._closed_loop.by_size)

    def _score_at(self, size: int, setting: Setting, smaller: Mapping[int, Setting]) -> float:
        load = self._closed_loop.by_size[size]
        # Fixed concurrency runs only at its own batch size; a job drains through the smaller ones.
        settings = {size: setting} if load.has_fixed_concurrency else {**smaller, size: setting}
        if (key := (size, tuple(settings.items()))) not in self._scores:
            self._scores[key] = self._closed_loop.score_at(Rule(settings), load)
        return self._scores[key]

    def _space(self, spec: RuleSpec) -> tuple[Setting, Axes]:
        """Where a search starts, and the parameters that it may change."""
        deepest = self.machine.max_depth
        depths, middle, matches = range(deepest + 1), min(3, deepest), (1, 2, 3, 4, 6, 8, 12, 0)
        spaces: dict[str, tuple[Setting, Axes]] = {
            "table": (Setting(middle), {"depth": depths}),
            "lookup": (
                Setting(lookup_from=2, lookup_depth=middle),
                {"lookup_depth": depths, "lookup_from": matches},
            ),
            "ema": (
                Setting(middle, uses_ema=True, ema_lead=1),
                {"depth": depths, "ema_lead": (-1, 0, 1, 2, 3)},
            ),
            "confidence": (
                Setting(middle, min_confidence=0.3),
                {"depth": depths, "min_confidence": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)},
            ),
            "dspark": (Setting(middle, trim=True), {"depth": depths}),
            "best-rule": (
                Setting(deepest, threshold=0.2, trim=True, lookup_from=4, lookup_depth=deepest),
                {
                    "lookup_from": matches,
                    "threshold": CONFIDENCE_THRESHOLDS,
                    "catch_up_limit": CATCH_UP_LIMITS,
                    "depth": depths,
                    "lookup_depth": depths,
                    "trim": (False, True),
                },
            ),
            "oracle": (
                Setting(deepest, lookup_depth=deepest, is_oracle=True),
                {"depth": depths, "lookup_depth": depths},
            ),
        }
        start, axes = spaces[spec.name]
        return replace(start, **spec.given), {
            name: values for name, values in axes.items() if name not in spec.given
        }

    def _climb(self, starts: Iterable[Setting], axes: Axes, score: Callable[[Setting], float]) -> Setting:
        """Coordinate ascent from the best start, until no axis improves the score."""
        first, *others = starts
        best, before = max([first, *(s for s in others if time.monotonic() < self.deadline)], key=score), None
        while best != before:
            before = best
            for name, values in axes.items():
                at = values.index(getattr(best, name))
                for direction in (values[at + 1 :], values[:at][::-1]):
                    misses = 0
                    for value in direction:
                        if misses == PATIENCE or time.monotonic() > self.deadline:
                            break
                        candidate = replace(best, **{name: value})
                        if score(candidate) > score(best):
                            best, misses = candidate, 0
                        else:
                            misses += 1
        return best

    def _per_size(self, spec: RuleSpec) -> dict[int, Setting]:
        start, axes = self._space(spec)
        simpler = [
            self._per_size(RuleSpec(name))
            for name in ("table", "dspark", "lookup")
            if spec.name == "best-rule"
        ]
        settings: dict[int, Setting] = {}
        for size in self.sizes:
            starts = [start, *list(settings.values())[-1:]]
            if "depth" in axes:  # under load the best depth is often 0, past a local optimum
                starts += [replace(setting, depth=0) for setting in starts]
            for rule in simpler:  # it must never lose to a rule that it contains
                starts += [rule[size], replace(rule[size], trim=True, lookup_depth=start.lookup_depth)]
            if (
                simpler
            ):  # both drafters together: long matches are rare, so the score is flat around no lookup
                starts += [replace(simpler[1][size], lookup_from=n, lookup_depth=start.depth) for n in (2, 4)]
                starts += [replace(setting, catch_up_limit=x) for setting in starts for x in (0.03, 0.2)]
            settings[size] = self._climb(starts, axes, lambda s, size=size: self._score_at(size, s, settings))  # type: ignore[misc]
        return settings

    def _with_one_depth(self, spec: RuleSpec) -> dict[int, Setting]:
        """`fixed`, and `disable-above`, which is `fixed` up to a batch size."""
        sizes = self.sizes
        limits = [math.inf] if spec.name == "fixed" else [spec.given["above"]] if spec.given else sizes

        def overall(setting: Setting, limit: float) -> float:
            return geometric_mean(
                [self._score_at(size, setting if size <= limit else Setting(), {}) for size in sizes]
            )

        depths = range(1, self.machine.max_depth + 1)
        best = self._climb(
            [Setting(min(2, depths[-1]))], {"depth": depths}, lambda s: max(overall(s, x) for x in limits)
        )
        limit = max(limits, key=lambda limit: overall(best, limit))
        return {1: best} if limit == math.inf else {1: best, int(limit) + 1: Setting()}

    def _chunked(self, spec: RuleSpec) -> Rule:
        """One token budget and one depth for all loads."""

        @cache
        def score(setting: Setting) -> float:
            return geometric_mean(self.task.scores(Rule({1: setting})))

        knee = self.machine.priors.costs.target.knee_tokens
        budgets = [min(STEP_TOKENS, key=lambda tokens: abs(tokens - knees * knee)) for knees in (1.5, 4, 16)]
        depths = sorted({0, min(2, self.machine.max_depth)})
        starts = [replace(Setting(depth, step_tokens=n), **spec.given) for n in budgets for depth in depths]
        axes: Axes = {"depth": range(self.machine.max_depth + 1), "step_tokens": STEP_TOKENS}
        return Rule({1: self._climb(starts, {k: v for k, v in axes.items() if k not in spec.given}, score)})

    def refine(self, spec: RuleSpec, rule: Rule) -> Rule:
        """Go on tuning under arrivals, where the batch size varies, one batch size at a time."""
        task = self.task
        capacity, steady = task.search(rule) if task.attainment else (0.0, None)

        @cache
        def score(*settings: tuple[int, Setting]) -> float:
            if steady:
                return task.trial(Rule(dict(settings)), steady, 1.1 * capacity).score
            return geometric_mean(task.scores(Rule(dict(settings))))

        def score_with(size: int, setting: Setting) -> float:
            return score(*{**settings, size: setting}.items())

        settings = dict(rule.settings)
        one_depth = spec.name in OF_ONE_DEPTH
        axes: Axes = {"depth": range(1, self.machine.max_depth + 1)} if one_depth else self._space(spec)[1]
        for size in [1] if one_depth else sorted(settings):
            starts = dict.fromkeys([settings[size], *([] if one_depth else settings.values())])
            settings[size] = self._climb(starts, axes, partial(score_with, size))
        return Rule(settings)
