"""Which work a time belongs to. vLLM's scheduler sees only the moments at which outputs come back."""

from collections import deque
from typing import Any

from specrl.engine.core.monitor import Monitor
from specrl.engine.vllm.setup import Setup
from specrl.engine.vllm.tracking import Step, Timing

SIMILAR_BATCH = 1.25  # the ratio within which one batch's rounds can stand for another's
MOST_UNTIMED = 16  # steps that wait for the worker's times


class StepTimes:
    def __init__(self, setup: Setup, monitor: Monitor) -> None:
        self._setup, self._monitor = setup, monitor
        self._busy_since: float | None = None
        self._before: Step | None = None  # the last step, unless the engine has been idle since
        self._untimed: deque[Step] = deque(maxlen=MOST_UNTIMED)

    def begin(self, now: float) -> None:
        if self._busy_since is None:
            self._busy_since = now

    def end(self, step: Step | None, now: float, *, is_busy: bool) -> Timing:
        """From output to output, as the drafter and the next pass overlap with the scheduler on a GPU."""
        seconds, before = 0.0 if self._busy_since is None else now - self._busy_since, self._before
        self._busy_since, self._before = (now, step) if is_busy else (None, None)
        if step is None:
            return Timing(seconds, 0, is_fitted=False)
        # The fitted pass includes the drafter's first round, which a skipped step lacks.
        is_fitted = not (step.skips_drafter or self._setup.has_true_times)
        if not self._setup.drafts_after_output or self._setup.has_true_times:
            return Timing(seconds, step.rounds, is_fitted)
        if before is None:
            return Timing(seconds, 0, is_fitted=False)
        sizes = sorted((len(step.requests), len(before.requests)))
        is_alike = sizes[1] <= SIMILAR_BATCH * sizes[0] and not (before.reading or before.skips_drafter)
        return Timing(seconds, before.rounds, is_fitted and is_alike)

    def take_true_times(self, step: Step | None, model_output: Any) -> None:
        """After the step is settled. The times come in order, usually a step late, and can skip one."""
        if not self._setup.has_true_times:
            return
        if step:
            self._untimed.append(step)
        for timed in model_output.iteration_records:
            tokens = timed.num_ctx_tokens + timed.num_generation_tokens
            if timed.is_dummy or all(waiting.tokens != tokens for waiting in self._untimed):
                continue
            while (own := self._untimed.popleft()).tokens != tokens:
                pass
            if timed.elapsed_ms and own.is_accounted and not own.skips_drafter:
                self._monitor.fit_late(own.record, timed.elapsed_ms / 1e3)
