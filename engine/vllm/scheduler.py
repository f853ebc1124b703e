"""vLLM's scheduler, with a controller sharing out each step."""

from functools import partial
from typing import Any

from specrl.engine.vllm.bases import Steerable, build_scheduler
from specrl.engine.vllm.command import TABLE_KEY
from specrl.engine.vllm.environment import Environment, logger
from specrl.engine.vllm.serving import Serving


class PolicyScheduler(Steerable):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        environment = Environment.read()
        self.serving = Serving(self.setup, environment)
        logger.info("specrl: running %s.", environment.policy if self.serving.guard.priors else "auto")
        if vllm_config.speculative_config is None:
            logger.warning(
                "Without --speculative-config there are no drafts, so specrl schedules only prompts."
            )
        elif not self.setup.shortens:
            self.dynamic_sd_lookup = None  # a table of depths would shorten them too
            logger.warning("This vLLM goes wrong on shortened drafts for this model, so all stay whole.")
        elif vllm_config.device_config.device_type != "cpu" and not getattr(
            vllm_config.speculative_config, TABLE_KEY
        ):
            logger.info("specrl: only depths in %s get full CUDA graphs; see docs/vllm.md.", TABLE_KEY)
        if environment.record_folder and not getattr(vllm_config, "shutdown_timeout", None):
            logger.warning("Add --shutdown-timeout 20, or stopping vLLM loses the last minute's recordings.")

    def add_request(self, request: Any) -> None:
        is_new = request.request_id not in self.requests
        super().add_request(request)
        if is_new:
            self.serving.add(request)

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
