"""vLLM's scheduler, with a controller choosing each step's draft depths and prefill budget."""

from functools import partial
from typing import Any

from vllm import SamplingParams

from specrl.engine.vllm.advice import start_up_warnings
from specrl.engine.vllm.bases import CheckedScheduler, build_scheduler
from specrl.engine.vllm.environment import Environment, logger
from specrl.engine.vllm.serving import Serving, is_sampled


class PolicyScheduler(CheckedScheduler):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.serving = Serving(self.setup, Environment.read())
        logger.info("specrl: running %s.", self.serving.switchback.own.name)
        for warning in start_up_warnings(vllm_config, self.setup):
            logger.warning("%s", warning)
        if not self.setup.shortens:
            self.dynamic_sd_lookup = None  # a table of depths would shorten them too

    def add_request(self, request: Any) -> None:
        is_new = request.request_id not in self.requests
        if self.setup.drafts_need_greedy and is_sampled(request):
            # Top-k alone crashes that vLLM in a pass with no draft. This top-p is 1 in its float32.
            request.sampling_params.top_p = min(request.sampling_params.top_p, 1 - 1e-12)
            if not self.setup.shortens:
                self._refuse(request)
        super().add_request(request)
        if is_new:
            self.serving.add(self, request)

    def _refuse(self, request: Any) -> None:
        """Fail a request.

        A scheduler can do so only after a pass, so the request is made greedy for that pass.
        """
        reason = "This vLLM cannot sample rightly beside this model's drafts. Send temperature 0."
        logger.error(reason)
        request.sampling_params, request.max_tokens = SamplingParams(temperature=0, ignore_eos=True), 2
        if isinstance(failed := self.grammar_compile_error_reqs, set):
            failed.add(request.request_id)
        else:  # vLLM 0.36 tells the client why
            from vllm.outputs import RequestError

            failed[request.request_id] = RequestError("validation_error", reason)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        return self.serving.schedule(self, partial(super().schedule, *args, **kwargs))

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        update = partial(super().update_from_output, scheduler_output, model_runner_output)
        return self.serving.update(self, scheduler_output, model_runner_output, update)

    def shutdown(self) -> None:
        self.serving.close()
        super().shutdown()


class Scheduler:
    """For `--scheduler-cls`. It builds a synchronous or an asynchronous scheduler, as vLLM is configured."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        return build_scheduler(PolicyScheduler, vllm_config, *args, **kwargs)
