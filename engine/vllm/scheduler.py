"""vLLM's scheduler, with a policy choosing each request's depth."""

import os
from functools import partial
from typing import Any

from specrl.engine.config import NGRAM
from specrl.engine.errors import InputError
from specrl.engine.vllm.bases import SyncScheduler, build_scheduler, check_scheduler
from specrl.engine.vllm.command import RECORD_VARIABLE, is_lookup
from specrl.engine.vllm.serving import Serving, logger


class PolicyScheduler(SyncScheduler):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        check_scheduler(self)
        self.serving = Serving.from_environment(
            _models(vllm_config),
            self.num_spec_tokens,
            self.max_model_len,
            asynchronous=bool(vllm_config.scheduler_config.async_scheduling),
        )
        if os.environ.get(RECORD_VARIABLE) and not getattr(vllm_config, "shutdown_timeout", None):
            logger.warning("Add --shutdown-timeout 20, or stopping vLLM loses the last minute's recordings.")

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        return self.serving.schedule(self, partial(super().schedule, *args, **kwargs))

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        update = partial(super().update_from_output, scheduler_output, model_runner_output)
        return self.serving.update(self, scheduler_output, model_runner_output, update)

    def shutdown(self) -> None:
        self.serving.save_recordings()
        super().shutdown()


class Scheduler:
    """For `--scheduler-cls`. It builds a synchronous or an asynchronous scheduler, as vLLM is configured."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        return build_scheduler(PolicyScheduler, vllm_config, *args, **kwargs)


def _models(vllm_config: Any) -> dict[str, Any]:
    speculation, target = vllm_config.speculative_config, vllm_config.model_config.model
    if speculation is None:
        raise InputError(
            "There are no drafts for the policy to steer. Add --speculative-config; "
            "`specrl export POLICY --to vllm` prints the whole command."
        )
    about = {
        "target": target,
        "draft": NGRAM if is_lookup(speculation.method) else speculation.model or target,
    }
    if speculation.method not in ("ngram", "draft_model"):
        about["engine_args"] = {"method": speculation.method}
    return about
