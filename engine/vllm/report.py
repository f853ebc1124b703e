"""What the controller does inside vLLM, as a line in its log and as Prometheus metrics."""

import functools
from typing import Annotated

import numpy as np
from prometheus_client import REGISTRY

from specrl.engine.control.switchback import Switchback
from specrl.engine.core.arrays import Array, Ints, zeros
from specrl.engine.core.compiler import compiled
from specrl.engine.core.record import StepArrays, StepRecord
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.metrics import ACCEPTED_TOKENS, DEPTH, BaseMetrics
from specrl.engine.vllm.environment import logger


class _Metrics(BaseMetrics):
    """vLLM serves /metrics from another process, which reads these through PROMETHEUS_MULTIPROC_DIR."""

    def __init__(self, rank: int) -> None:
        super().__init__(REGISTRY, engine=str(rank))  # vLLM's own label for a data-parallel rank
        counter, gauge = self._counter, self._gauge
        self.depths = counter(*DEPTH, "depth")
        self.accepted = counter(*ACCEPTED_TOKENS)
        self.skipped = counter("skipped_drafter_steps", "Steps in which the drafter did not run at all.")
        self.rounds = gauge("draft_rounds", "How deep the drafter ran in the last step.")
        self.budget = gauge("prefill_budget", "Prompt tokens last allowed in a pass; -1 if left to vLLM.")
        self.speedup = gauge("estimated_speedup", "Decoding speed over that of steps that verify no draft.")
        self.bypasses = self.fallbacks.labels("bookkeeping")


_metrics = functools.cache(_Metrics)  # the process's registry takes each name only once


class _Counts:
    steps: int
    ragged_steps: int
    accepted: int
    depths: Annotated[Ints, DEPTH_LIMIT + 1]  # steps of a sequence, by the depth verified


@compiled
def _count(counts: Array[_Counts], step: StepArrays) -> None:
    total, least, most = counts[0], DEPTH_LIMIT, 0
    for own in step.sequences:
        if own.delivered:
            total.depths[own.used] += 1
            total.accepted += own.accepted
            least, most = min(least, own.used), max(most, own.used)
    total.steps += 1
    total.ragged_steps += least < most


def _by_depth(counts: _Counts) -> dict[int, int]:
    return {depth: count for depth, count in enumerate(counts.depths.tolist()) if count}


class Report:
    """`notice` only counts, to keep the scheduler fast. `publish` updates the metrics and the log."""

    def __init__(self, log_seconds: float, now: float, rank: int) -> None:
        self.budget: int | None = None
        self._log_seconds, self._logged_at = log_seconds, now
        self._last: tuple[StepRecord, int] | None = None
        self._unpublished, self._unlogged = zeros(_Counts), zeros(_Counts)
        self._missed = self._skipped = 0
        self.metrics = _metrics(rank)

    def notice(self, record: StepRecord, rounds: int, was_skipped: bool) -> None:
        _count(self._unpublished, record.arrays)
        self._skipped += was_skipped
        self._missed += sum(not done.met_targets for done in record.finished)
        self._last = record, rounds

    def reloaded(self, result: str) -> None:
        self.metrics.reloads.labels(result).inc()

    def recorded(self, result: str, sequences: int) -> None:
        self.metrics.count_recordings(result, sequences)

    def bypassed(self) -> None:
        self.metrics.bypasses.inc()
        self.metrics.fallen_back.set(1)

    def publish(self, switchback: Switchback, now: float) -> None:
        metrics, counts = self.metrics, self._unpublished[0]
        metrics.count_fallbacks(switchback)
        metrics.budget.set(-1 if self.budget is None else self.budget)
        if not (self._last and counts.steps):
            return
        last, rounds = self._last
        for depth, count in _by_depth(counts).items():
            metrics.depths.labels(depth).inc(count)
        metrics.accepted.inc(int(counts.accepted))
        metrics.missed.inc(self._missed)
        metrics.skipped.inc(self._skipped)
        metrics.rounds.set(rounds)
        metrics.speedup.set(last.observation.averages.speedup)
        self._unlogged.view(np.int64)[:] += self._unpublished.view(np.int64)
        self._unpublished, self._missed, self._skipped = zeros(_Counts), 0, 0
        if now - self._logged_at >= self._log_seconds:
            self._log(self._unlogged[0], last, switchback.fallback)
            self._unlogged, self._logged_at = zeros(_Counts), now

    def _log(self, counts: _Counts, last: StepRecord, fallback_reason: str | None) -> None:
        logger.info(
            "specrl: %d steps, %d with different depths; verified depths %s; %d of %d draft tokens accepted; "
            "last step verified %s%s",
            counts.steps,
            counts.ragged_steps,
            _by_depth(counts),
            counts.accepted,
            counts.depths @ np.arange(DEPTH_LIMIT + 1),
            last.used[:16].tolist(),
            f"; fallen back ({fallback_reason})" if fallback_reason else "",
        )
