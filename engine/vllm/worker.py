"""vLLM's worker, which can skip its drafter for a step when specrl's scheduler says so."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import vllm
from vllm.platforms import current_platform

from specrl.engine.errors import InputError
from specrl.engine.vllm.command import release_of, stays_current
from specrl.engine.vllm.skipping import SKIP_ATTRIBUTE

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker
else:
    raise InputError("specrl's worker is for CUDA, ROCm and CPUs. Leave out --worker-cls.")


class Worker(PlatformWorker):  # type: ignore[misc]
    _skips_drafter = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        speculation = self.vllm_config.speculative_config
        if not speculation or stays_current(speculation.method, release_of(vllm.__version__)):
            return  # the scheduler takes such a drafter's cache to be whole
        # Each returns what its drafter does at 0 rounds. Only the last pipeline stage has a drafter.
        if speculator := getattr(self.model_runner, "speculator", None):  # the second model runner's
            self._skip_with(speculator, lambda batch, *_, **__: speculator.draft_tokens[: batch.num_reqs])
        elif drafter := getattr(self.model_runner, "drafter", None):

            def no_drafts(*, next_token_ids: Any, **_: Any) -> Any:
                drafter._last_draft_probs = None
                return next_token_ids.new_empty(len(next_token_ids), 0).long()

            self._skip_with(drafter, no_drafts)

    def _skip_with(self, drafter: Any, stand_in: Callable[..., Any]) -> None:
        propose = drafter.propose

        @wraps(propose)
        def unless_skipped(*args: Any, **kwargs: Any) -> Any:
            skips = self._skips_drafter and not kwargs.get("dummy_run")  # which follows no scheduled step
            return (stand_in if skips else propose)(*args, **kwargs)

        drafter.propose = unless_skipped

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._skips_drafter = getattr(scheduler_output, SKIP_ATTRIBUTE, False)
        return super().execute_model(scheduler_output, *args, **kwargs)
