"""Prometheus metrics. A step only tallies; tables are built when they are scraped."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from specrl.engine.core.record import StepRecord
from specrl.engine.core.sequences import DRAFTER_NAMES
from specrl.engine.policy.guard import FALLBACK_REASONS

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class _Drafts(Collector):
    """Depths, and acceptance by position, from one tally of outcomes."""

    def __init__(self) -> None:
        self.outcomes: Tally[tuple[int, int, int]] = Tally()  # by drafter, depth used and accepted

    def collect(self) -> Iterator[Metric]:
        depths: Tally[tuple[str, int]] = Tally()
        verified, accepted = depths.copy(), depths.copy()
        for (drafter, depth, hits), count in dict(self.outcomes).items():  # a copy: steps go on meanwhile
            source = DRAFTER_NAMES[drafter] if depth else "none"
            depths[source, depth] += count
            for position in range(1, depth + 1):
                verified[source, position] += count
                accepted[source, position] += count * (position <= hits)
        for name, meaning, label, tally in (
            ("specrl_depth", "Steps of a sequence, by the depth verified.", "depth", depths),
            ("specrl_draft_tokens", "Draft tokens verified.", "position", verified),
            ("specrl_accepted_tokens", "Draft tokens accepted and delivered.", "position", accepted),
        ):
            family = CounterMetricFamily(name, meaning, labels=["source", label])
            for (source, value), count in sorted(tally.items()):
                family.add_metric([source, str(value)], count)
            yield family


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._drafts = _Drafts()
        registry.register(self._drafts)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"specrl_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"specrl_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"specrl_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of admitted sequences.")
        self.sequences = counter("sequences", "Sequences ended: stop, length, abort or error.", "reason")
        self.refused = counter("refused_requests", "Requests refused before they were queued.", "status")
        self.reloads = counter("policy_reloads", "Reloads: loaded or failed.", "result")
        self._recordings = counter("recordings", "Recorded sequences: saved or lost.", "result")
        self.fallbacks = counter("policy_fallbacks", "Times that the guard took over.", "reason")
        self.fallen_back = gauge("policy_fallback_active", "1 while the guard has taken over.")
        self.failed_steps = counter("failed_steps", "Steps that raised, and cost their requests.")
        self.healthy = gauge("engine_healthy", "0 once the engine has failed for good.")
        self.running = gauge("running_sequences", "Sequences in the batch.")
        self.waiting = gauge("queue_length", "Sequences waiting, or having their prompt read.")
        self.kv_use = gauge("kv_cache_use", "Share of the target's KV cache in use.")
        self._tokens = counter("generated_tokens", "Tokens delivered.")
        self._prefill_tokens = counter("prefill_tokens", "Prompt tokens read, and not found in the cache.")
        self._flops = counter("flops", "Matmul work of decoding, in both models.")
        self._wasted_flops = counter("wasted_flops", "Work beyond what plain decoding needs.")
        self._missed = counter("missed_targets", "Sequences that finished but missed a latency target.")
        self._draft_seconds = counter("draft_seconds", "Time spent drafting.")
        self._verify_seconds = counter("verify_seconds", "Time spent verifying.")
        self._step = seconds("step", "A decode step, without the target's prefill.")
        self._ttft = seconds("ttft", "From arrival to the first token.")
        self._tpot = seconds("tpot", "A sequence's mean time for each later token.")
        self.healthy.set(1)
        for reason in FALLBACK_REASONS:  # an alert on an increase needs the zero before it
            self.fallbacks.labels(reason)

    def notice(self, record: StepRecord) -> None:
        self._drafts.outcomes.update(
            zip(record.drafters.tolist(), record.used.tolist(), record.accepted.tolist(), strict=True)
        )
        self._tokens.inc(int(record.delivered.sum()))
        self._prefill_tokens.inc(record.prefill.tokens)
        self._flops.inc(record.flops)
        self._wasted_flops.inc(max(0.0, record.wasted_flops))
        self._draft_seconds.inc(record.draft_seconds)
        self._verify_seconds.inc(record.verify_seconds)
        if len(record.observation):
            self._step.observe(record.decode_seconds)
        self.kv_use.set(record.observation.kv_use)
        for done in record.finished:
            self._ttft.observe(done.ttft)
            self._tpot.observe(done.tpot)
            self._missed.inc(not done.met_targets)

    def count_recordings(self, result: str, sequences: int) -> None:
        self._recordings.labels(result).inc(sequences)

    def render(self) -> bytes:
        return generate_latest(self._registry)
