"""The live engine's scheduler: one pass at a time, so that each time belongs to one plan."""

from typing import Any

from specrl.engine.vllm.bases import CheckedScheduler, build_scheduler
from specrl.engine.vllm.limits import Limits, imposed
from specrl.engine.vllm.setup import has_second_runner
from specrl.engine.vllm.tracking import Step


class LockstepScheduler(CheckedScheduler):
    """Call `prepare`, then step vLLM while `is_pending`; `output` is then that pass's."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.is_pending = self._is_in_flight = False
        self._loses_drafts = self.setup.asynchronous and not has_second_runner(vllm_config)

    def prepare(self, limits: Limits, step: Step | None = None) -> None:
        self._limits, self._step, self.is_pending = limits, step, True

    def has_requests(self) -> bool:
        """False while a pass is in flight, so that vLLM queues no second one to overlap its timing."""
        return self.is_pending and not self._is_in_flight

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        for request in self._limits.held if self._loses_drafts else ():
            request.spec_token_ids = []  # placeholders, for drafts that this pass will overwrite
        with imposed(self, self._limits):
            self.output = super().schedule(*args, **kwargs)
        if self._step:
            self._step.follow(self.output)
        self._is_in_flight = True
        return self.output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if self._step:
            self._step.read_output(scheduler_output, model_runner_output, trims=self.setup.trims)
        self.is_pending = self._is_in_flight = False
        return super().update_from_output(scheduler_output, model_runner_output)


class Scheduler:
    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        return build_scheduler(LockstepScheduler, vllm_config, *args, **kwargs)
