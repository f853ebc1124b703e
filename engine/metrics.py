"""The Prometheus metrics that `specrl serve` and the vLLM scheduler share. Each adds its own in a subclass.

This runs inside vLLM, so it may import only what vLLM already has.
"""

import math

from prometheus_client import CollectorRegistry, Counter, Gauge

from specrl.engine.control.comparison import Comparison, Tally
from specrl.engine.control.switchback import Switchback
from specrl.engine.policy.guard import FALLBACK_REASONS

PREFIX = "specrl_"
# Name and help text. The labels are each server's own: only `specrl serve` has drafter and position.
DEPTH = "depth", "Steps of a sequence, by the depth verified."
ACCEPTED_TOKENS = "accepted_tokens", "Draft tokens accepted and delivered."


class BaseMetrics:
    def __init__(self, registry: CollectorRegistry, **own: str) -> None:
        """`own` are labels that keep this process's gauges apart from others' on the same page."""
        self._registry, self._own = registry, own
        self._shown: set[tuple[str, str]] = set()
        self._controllers = self._gauges("controller_info", "1 for each one that runs.", "role", "controller")
        self._speedups = self._gauges("measured_speedup", "By a comparison; NaN without.", "role", "bound")
        self._share_gains = self._gauges("measured_share_met_gain", "By the same.", "role", "bound")
        self._problems = self._gauge("control_problems", "Chores that fail in the control folder.")
        self._is_stopped = self._gauge("candidate_stopped", "1 while the candidate is stopped for losing.")
        self.missed = self._counter("missed_targets", "Sequences that finished but missed a latency target.")
        self.reloads = self._counter("policy_reloads", "Policy reloads: loaded or failed.", "result")
        self.fallbacks = self._counter("policy_fallbacks", "Times that the guard took over.", "reason")
        self.fallen_back = self._gauge("policy_fallback_active", "1 while the guard has taken over.")
        self._recordings = self._counter("recordings", "Recorded sequences: saved or lost.", "result")
        for reason in FALLBACK_REASONS:  # an alert on an increase needs the zero before it
            self.fallbacks.labels(reason)
        self._recordings.labels("lost")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, meaning, labels, registry=self._registry)

    def _gauges(self, name: str, meaning: str, *labels: str) -> Gauge:
        names = (*self._own, *labels)
        return Gauge(PREFIX + name, meaning, names, registry=self._registry, multiprocess_mode="mostrecent")

    def _gauge(self, name: str, meaning: str) -> Gauge:
        gauge = self._gauges(name, meaning)
        return gauge.labels(**self._own) if self._own else gauge

    def count_recordings(self, result: str, sequences: int) -> None:
        self._recordings.labels(result).inc(sequences)

    def count_fallbacks(self, switchback: Switchback) -> None:
        """Publish whether the baseline's guard is active, and move all guards' counts into the counter."""
        self.fallen_back.set(switchback.fallback is not None)
        for guard in switchback.guards:
            while guard.fallbacks:
                reason, count = guard.fallbacks.popitem()
                self.fallbacks.labels(reason).inc(count)

    def show_controllers(self, baseline: str, trial: tuple[str, str] | None) -> None:
        """`trial` is its mode and its candidate. vLLM's page cannot drop a series, so it goes to 0."""
        running = {("baseline", baseline), *filter(None, [trial])}
        for labels in running | self._shown:
            self._controllers.labels(*self._own.values(), *labels).set(labels in running)
        self._shown = running

    def show_gain(self, role: str, comparison: Comparison | None) -> None:
        comparison = comparison or Comparison("", "", Tally())
        met, unknown = comparison.shares_met, (math.nan, math.nan)
        for gauges, estimate, interval in (
            (self._speedups, comparison.speedup, comparison.speedup_interval),
            (self._share_gains, met[1] - met[0] if met else None, comparison.share_gain_interval),
        ):
            values = math.nan if estimate is None else estimate, *(interval or unknown)
            for bound, value in zip(("estimate", "low", "high"), values, strict=True):
                gauges.labels(*self._own.values(), role, bound).set(value)

    def show_control(self, *, problems: int, is_stopped: bool) -> None:
        self._problems.set(problems)
        self._is_stopped.set(is_stopped)
