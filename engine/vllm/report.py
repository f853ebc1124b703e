"""What the controller does inside vLLM, as a line in its log and as Prometheus metrics."""

import functools
from collections import Counter

import numpy as np
from prometheus_client import REGISTRY

from specrl.engine.core.plan import DEPTH_LIMIT
from specrl.engine.core.record import StepRecord
from specrl.engine.metrics import ACCEPTED_TOKENS, DEPTH, BaseMetrics
from specrl.engine.policy.guard import Guard
from specrl.engine.vllm.environment import logger


class _Metrics(BaseMetrics):
    """vLLM serves /metrics from another process, which reads these through PROMETHEUS_MULTIPROC_DIR."""

    def __init__(self) -> None:
        super().__init__(REGISTRY)
        counter, gauge = self._counter, self._gauge
        self.depths = counter(*DEPTH, "depth")
        self.accepted = counter(*ACCEPTED_TOKENS)
        self.rounds = gauge("draft_rounds", "How deep the drafter ran in the last step.")
        self.budget = gauge("prefill_budget", "Prompt tokens last allowed in a pass; -1 if left to vLLM.")
        self.speedup = gauge("estimated_speedup", "Decoding speed over that of steps that verify no draft.")
        self.bypasses = self.fallbacks.labels("bookkeeping")


_metrics = functools.cache(_Metrics)  # the process's registry takes each name only once


class Report:
    """`notice` only stores the step, to keep the scheduler fast. `publish` updates metrics and log."""

    def __init__(self, log_seconds: float, now: float) -> None:
        self.budget: int | None = None
        self._log_seconds, self._logged_at = log_seconds, now
        self._steps: list[tuple[StepRecord, int]] = []
        self._depths: Counter[int] = Counter()  # these four are since the last line
        self._num_steps = self._ragged_steps = self._accepted = 0
        _metrics()

    def notice(self, record: StepRecord, rounds: int) -> None:
        self._steps.append((record, rounds))

    def reloaded(self, result: str) -> None:
        _metrics().reloads.labels(result).inc()

    def recorded(self, result: str, sequences: int) -> None:
        _metrics().count_recordings(result, sequences)

    def bypassed(self) -> None:
        _metrics().bypasses.inc()
        _metrics().fallen_back.set(1)

    def publish(self, guard: Guard, now: float) -> None:
        metrics, steps, self._steps = _metrics(), self._steps, []
        metrics.count_fallbacks(guard)
        metrics.budget.set(-1 if self.budget is None else self.budget)
        if not steps:
            return
        last, rounds = steps[-1]
        counts = np.array([np.bincount(r.used[r.delivered > 0], minlength=DEPTH_LIMIT + 1) for r, _ in steps])
        depths = {depth: count for depth, count in enumerate(counts.sum(0).tolist()) if count}
        accepted = sum(int(record.accepted.sum()) for record, _ in steps)
        for depth, count in depths.items():
            metrics.depths.labels(depth).inc(count)
        metrics.accepted.inc(accepted)
        metrics.missed.inc(sum(not done.met_targets for record, _ in steps for done in record.finished))
        metrics.rounds.set(rounds)
        metrics.speedup.set(last.observation.averages.speedup)

        self._depths.update(depths)
        self._num_steps += len(steps)
        self._ragged_steps += int((np.count_nonzero(counts, axis=1) > 1).sum())
        self._accepted += accepted
        if now - self._logged_at >= self._log_seconds:
            self._log(last, guard.reason)
            self._logged_at = now

    def _log(self, last: StepRecord, fallback_reason: str | None) -> None:
        logger.info(
            "specrl: %d steps, %d with different depths; verified depths %s; %d of %d draft tokens accepted; "
            "last step verified %s%s",
            self._num_steps,
            self._ragged_steps,
            dict(sorted(self._depths.items())),
            self._accepted,
            sum(depth * count for depth, count in self._depths.items()),
            last.used[:16].tolist(),
            f"; fallen back ({fallback_reason})" if fallback_reason else "",
        )
        self._depths.clear()
        self._num_steps = self._ragged_steps = self._accepted = 0
