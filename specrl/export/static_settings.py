"""The static settings that training tuned beside a policy, and the best that an engine can express."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import geometric_mean
from typing import Any, NamedTuple

from specrl.engine.core.settings import Setting
from specrl.engine.errors import InputError
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import Rule, at_batch_size

# Where an engine forces a setting that the simulator never ran, this share of the gain counts in the choice.
UNTRIED_CREDIT = 0.5
LONGEST_MATCH = 6  # for engines that try every n-gram length up to a limit, on the host


class Draft(NamedTuple):
    depth: int = 0
    min_match: int = 1  # for lookup
    min_confidence: float = 0.0  # for a draft model


@dataclass(frozen=True)
class Static:
    """One drafter, with settings keyed by the smallest batch size that each applies to."""

    is_lookup: bool
    drafts: dict[int, Draft]

    def at(self, batch_size: int) -> Draft:
        return at_batch_size(self.drafts, batch_size)

    def changed(self, change: Callable[[Draft], Draft]) -> "Static":
        drafts = {size: change(draft) for size, draft in self.drafts.items()}
        return replace(
            self, drafts={size: draft if draft.depth else Draft() for size, draft in drafts.items()}
        )

    def single(self) -> "Static":
        """Batch size 1's setting, for every size."""
        return replace(self, drafts={1: self.at(1)})

    @property
    def first(self) -> Draft:
        """The setting at the smallest batch size that drafts."""
        return next((draft for _, draft in sorted(self.drafts.items()) if draft.depth), Draft())

    @property
    def depths(self) -> dict[int, int]:
        """From batch size 1, with equal neighbours merged."""
        pairs = [(size, self.at(size).depth) for size in sorted({1, *self.drafts})]
        return dict(next(run) for _, run in groupby(pairs, key=lambda pair: pair[1]))

    @property
    def is_off(self) -> bool:
        return not any(self.depths.values())


@dataclass(frozen=True)
class Choice:
    """Speed-ups are simulated: geometric means over `loads`, or None if the policy stores no such results."""

    rule: str
    static: Static
    loads: tuple[int, ...] = ()
    speedup: float | None = None
    policy_speedup: float | None = None
    is_upper_bound: bool = False  # the engine cannot express the rule exactly


def choose(
    policy: Policy, express: Callable[[Static], Static], *, lookup_only: bool, batch_1_only: bool
) -> Choice:
    """`express` gives the nearest setting that the engine has."""
    try:
        if results := policy.summary.get("twin"):
            ranked = _rank(results, lookup_only, express, batch_1_only)
            return max(ranked, key=lambda pair: pair[0])[1]
        if means := policy.summary.get("depth_by_batch_size"):
            drafts = {int(size): Draft(int(depth + 0.5)) for size, depth in means.items()}
            return Choice("mean depth", express(Static(lookup_only, drafts)))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The policy's training summary is damaged ({error!r}). Train a new one.") from error
    raise InputError(
        "This policy holds no tuned settings to export. Use one that `specrl train` wrote, "
        "or that `save_policy` made with a simulated env."
    )


def _rank(
    results: dict[str, Any], lookup_only: bool, express: Callable[[Static], Static], batch_1_only: bool
) -> Iterator[tuple[float, Choice]]:
    """Each rule with its merit, the simplest first so that it wins a tie."""
    loads = tuple(results["loads"][:1] if batch_1_only else results["loads"])
    policy_speedup = geometric_mean(results["speedup"]["policy"][: len(loads)])
    yield 1.0, Choice("off", Static(False, {1: Draft()}), loads, 1.0, policy_speedup)
    for name in ("fixed", "table", "confidence", "lookup"):
        if (
            name not in results["rules"]
            or name not in results["speedup"]
            or (lookup_only and name == "confidence")
        ):
            continue
        settings = Rule.from_json(results["rules"][name]).settings
        drafts = {size: _draft(setting, name) for size, setting in settings.items()}
        tuned = Static(lookup_only or name == "lookup", drafts).changed(lambda draft: draft)
        static = express(tuned)
        speedups, merits = [], []
        for load, speedup in zip(loads, results["speedup"][name], strict=False):
            is_tried, is_plain = static.at(load) == tuned.at(load), not static.at(load).depth
            speedups.append(1.0 if is_plain else speedup)
            merits.append(speedups[-1] if is_tried or is_plain else _untried_merit(speedup))
        is_upper_bound = merits != speedups
        choice = Choice(name, static, loads, geometric_mean(speedups), policy_speedup, is_upper_bound)
        yield geometric_mean(merits), choice


def _untried_merit(tuned_speedup: float) -> float:
    """Drafting at a load where the tuned rule does not draft is a loss, of unknown size."""
    return 1 + UNTRIED_CREDIT * (tuned_speedup - 1) if tuned_speedup > 1.01 else 0.8 * tuned_speedup


def _draft(setting: Setting, rule: str) -> Draft:
    if rule == "lookup":
        return Draft(setting.lookup_depth, setting.lookup_from) if setting.lookup_from else Draft()
    return Draft(setting.depth, min_confidence=setting.min_confidence)
