"""The Prometheus metrics that `specrl serve` and the vLLM scheduler share. Each adds its own in a subclass.

This runs inside vLLM, so it may import only what vLLM already has.
"""

from prometheus_client import CollectorRegistry, Counter, Gauge

from specrl.engine.policy.guard import FALLBACK_REASONS, Guard

PREFIX = "specrl_"
# Name and help text. The labels are each server's own: only `specrl serve` has drafter and position.
DEPTH = "depth", "Steps of a sequence, by the depth verified."
ACCEPTED_TOKENS = "accepted_tokens", "Draft tokens accepted and delivered."


class BaseMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self.missed = self._counter("missed_targets", "Sequences that finished but missed a latency target.")
        self.reloads = self._counter("policy_reloads", "Policy reloads: loaded or failed.", "result")
        self.fallbacks = self._counter("policy_fallbacks", "Times that the guard took over.", "reason")
        self.fallen_back = self._gauge("policy_fallback_active", "1 while the guard has taken over.")
        self._recordings = self._counter("recordings", "Recorded sequences: saved or lost.", "result")
        for reason in FALLBACK_REASONS:  # an alert on an increase needs the zero before it
            self.fallbacks.labels(reason)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, meaning, labels, registry=self._registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(PREFIX + name, meaning, registry=self._registry, multiprocess_mode="mostrecent")

    def count_recordings(self, result: str, sequences: int) -> None:
        self._recordings.labels(result).inc(sequences)

    def count_fallbacks(self, guard: Guard) -> None:
        """Publish whether the guard is active, and move its fallback counts into the counter."""
        self.fallen_back.set(guard.reason is not None)
        while guard.fallbacks:
            reason, count = guard.fallbacks.popitem()
            self.fallbacks.labels(reason).inc(count)
