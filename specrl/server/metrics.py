"""The server's Prometheus metrics. Those by depth and position are computed only when scraped."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from specrl.engine.core.record import StepRecord
from specrl.engine.core.sequences import DRAFTER_NAMES
from specrl.engine.metrics import ACCEPTED_TOKENS, DEPTH, PREFIX, BaseMetrics

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class _DraftCollector(Collector):
    """Depths, and acceptance by position, from one tally of outcomes."""

    def __init__(self) -> None:
        self.outcomes: Counter[tuple[int, int, int]] = Counter()  # by drafter, depth used and accepted

    def collect(self) -> Iterator[Metric]:
        depths: Counter[tuple[str, int]] = Counter()
        verified, accepted = depths.copy(), depths.copy()
        for (drafter, depth, hits), count in dict(self.outcomes).items():  # a copy: steps go on meanwhile
            source = DRAFTER_NAMES[drafter] if depth else "none"
            depths[source, depth] += count
            for position in range(1, depth + 1):
                verified[source, position] += count
                accepted[source, position] += count * (position <= hits)
        for name, meaning, label, tally in (
            (*DEPTH, "depth", depths),
            ("draft_tokens", "Draft tokens verified.", "position", verified),
            (*ACCEPTED_TOKENS, "position", accepted),
        ):
            family = CounterMetricFamily(PREFIX + name, meaning, labels=["source", label])
            for (source, value), count in sorted(tally.items()):
                family.add_metric([source, str(value)], count)
            yield family


class Metrics(BaseMetrics):
    def __init__(self) -> None:
        super().__init__(CollectorRegistry())
        self._drafts = _DraftCollector()
        self._registry.register(self._drafts)
        ProcessCollector(registry=self._registry)
        counter, gauge = self._counter, self._gauge

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"{PREFIX}{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of admitted sequences.")
        self.sequences = counter("sequences", "Sequences ended: stop, length, abort or error.", "reason")
        self.refused = counter("refused_requests", "Requests refused before they were queued.", "status")
        self.failed_steps = counter("failed_steps", "Steps that raised, and cost their requests.")
        self.healthy = gauge("engine_healthy", "0 once the engine has failed for good.")
        self.running = gauge("running_sequences", "Sequences in the batch.")
        self.waiting = gauge("queue_length", "Sequences waiting, or having their prompt read.")
        self.kv_use = gauge("kv_cache_use", "Share of the target's KV cache in use.")
        self._tokens = counter("generated_tokens", "Tokens delivered.")
        self._prefill_tokens = counter("prefill_tokens", "Prompt tokens read, and not found in the cache.")
        self._flops = counter("flops", "Matmul work of decoding, in both models.")
        self._wasted_flops = counter("wasted_flops", "Work beyond what plain decoding needs.")
        self._draft_seconds = counter("draft_seconds", "Time spent drafting.")
        self._verify_seconds = counter("verify_seconds", "Time spent verifying.")
        self._step = seconds("step", "A decode step, without the target's prefill.")
        self._ttft = seconds("ttft", "From arrival to the first token.")
        self._tpot = seconds("tpot", "A sequence's mean time for each later token.")
        self.healthy.set(1)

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
            self.missed.inc(not done.met_targets)

    def render(self) -> bytes:
        return generate_latest(self._registry)
