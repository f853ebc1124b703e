"""Tunes the hand-made rules in the twin, as well as we can: they are the bar to clear."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

from specrl.agents.loads import Load
from specrl.engine.control.actions import FLOORS
from specrl.engine.control.plan import Controller
from specrl.engine.control.rules import Rule, RuleSpec, Setting
from specrl.engine.errors import InputError
from specrl.envs.twin import Machine, OracleSetting, Twin

NEED_LOGITS = ("confidence", "dspark", "best-rule", "lookup")
PATIENCE = 2  # steps along an axis that may fail to improve before the search turns back
Axes = dict[str, Sequence[Any]]


class Tuner:
    """Every candidate meets the same texts on the same clock, so small differences are real."""

    def __init__(
        self,
        machine: Machine,
        loads: Mapping[int, Load],
        objective: str = "throughput",
        scores: dict[str, float] | None = None,
        on_score: Callable[[], None] = lambda: None,
    ) -> None:
        self.machine = machine
        self.loads = loads
        self.objective = objective
        self.scores = {} if scores is None else scores  # a saved one replays a search at once
        self.deadline = math.inf  # on time.monotonic; past it, searches keep the best so far
        self._on_score = on_score

    def score(self, controller: Controller, load: Load) -> float:
        return load.run(Twin(self.machine), controller).score(self.objective)

    def _score_at(self, size: int, setting: Setting, smaller: Mapping[int, Setting]) -> float:
        load = self.loads[size]
        # A held load only ever runs at its own size; a draining one passes through the smaller.
        rule = Rule({size: setting} if load.tokens else {**smaller, size: setting})
        key = f"{size} {type(setting).__name__} {rule}"
        if key not in self.scores:
            self.scores[key] = self.score(rule, load)
            self._on_score()
        return self.scores[key]

    def overall(self, rule: Rule) -> float:
        """The geometric mean of a rule's scores."""
        smaller = {size: {at: s for at, s in rule.settings.items() if at < size} for size in self.loads}
        return geometric_mean(
            [self._score_at(size, rule.setting(size), smaller[size]) for size in self.loads]
        )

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
            "ema": (Setting(middle, ema_lead=1), {"depth": depths, "ema_lead": (-1, 0, 1, 2, 3)}),
            "confidence": (
                Setting(middle, min_confidence=0.3),
                {"depth": depths, "min_confidence": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)},
            ),
            "dspark": (Setting(middle, trim=True), {"depth": depths}),
            "best-rule": (
                Setting(deepest, floor=0.2, trim=True, lookup_from=4, lookup_depth=deepest),
                {
                    "lookup_from": matches,
                    "floor": FLOORS,
                    "depth": depths,
                    "lookup_depth": depths,
                    "trim": (False, True),
                },
            ),
            "oracle": (
                OracleSetting(deepest, lookup_depth=deepest),
                {"depth": depths, "lookup_depth": depths},
            ),
        }
        start, axes = spaces[spec.name]
        return replace(start, **spec.given), {
            name: values for name, values in axes.items() if name not in spec.given
        }

    def _climb(self, starts: Iterable[Setting], axes: Axes, score: Callable[[Setting], float]) -> Setting:
        """From the best start, walk each axis both ways, until no walk improves."""
        best, before = max(starts, key=score), None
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
        for size in sorted(self.loads):
            starts = [start, *list(settings.values())[-1:]]
            if "depth" in axes:  # under load the best depth is often 0, beyond a valley
                starts += [replace(setting, depth=0) for setting in starts]
            for rule in simpler:  # it must never lose to a rule that it contains
                starts += [rule[size], replace(rule[size], trim=True, lookup_depth=start.lookup_depth)]
            if simpler:  # both drafters together: long matches are rare, so a walk from none finds no slope
                starts += [replace(simpler[1][size], lookup_from=n, lookup_depth=start.depth) for n in (2, 4)]
            settings[size] = self._climb(starts, axes, lambda s, size=size: self._score_at(size, s, settings))  # type: ignore[misc]
        return settings

    def _with_one_depth(self, spec: RuleSpec) -> dict[int, Setting]:
        """`fixed`, and `disable-above`, which is `fixed` up to a batch size."""
        sizes = sorted(self.loads)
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

    def tune(self, spec: RuleSpec) -> Rule:
        """The rule with its missing parameters filled in; for each load, where the rule allows."""
        if spec.name in NEED_LOGITS and not self.machine.traits.sees_logits:
            raise InputError(
                f"The rule {spec.name} needs the built-in engine. On vLLM, use off, fixed, table or ema."
            )
        if rule := spec.complete():
            return replace(rule, priors=self.machine.priors)
        settings = (
            self._with_one_depth(spec) if spec.name in ("fixed", "disable-above") else self._per_size(spec)
        )
        return Rule(settings, self.machine.priors)

    def refine(self, spec: RuleSpec, rule: Rule, load: Load) -> Rule:
        """Go on tuning under a load whose batch size varies, one batch size at a time."""
        if spec.complete():
            return rule
        scores: dict[str, float] = {}

        def score(settings: dict[int, Setting]) -> float:
            candidate = replace(rule, settings=settings)
            if str(candidate) not in scores:
                scores[str(candidate)] = self.score(candidate, load)
            return scores[str(candidate)]

        settings = dict(rule.settings)
        one_depth = spec.name in ("fixed", "disable-above")
        axes: Axes = {"depth": range(1, self.machine.max_depth + 1)} if one_depth else self._space(spec)[1]
        for size in [1] if one_depth else sorted(settings):
            starts = dict.fromkeys([settings[size], *([] if one_depth else settings.values())])
            settings[size] = self._climb(starts, axes, lambda s, size=size: score({**settings, size: s}))  # type: ignore[misc]
        return replace(rule, settings=settings)
