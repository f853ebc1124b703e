"""vLLM's two scheduler classes, and how one name on its command line stands for both."""

from dataclasses import replace
from typing import Any

import vllm

from specrl.engine.vllm.compatibility import changed_interface, check_interface
from specrl.engine.vllm.setup import Setup

try:
    from vllm.platforms import current_platform
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.request_queue import FCFSRequestQueue
    from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
except ImportError as error:
    raise changed_interface(vllm.__version__, str(error)) from error


class CheckedScheduler(SyncScheduler):  # type: ignore[misc]
    """vLLM's scheduler, with a start-up check that it has every attribute that specrl uses."""

    plain_queue = FCFSRequestQueue

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        _check(self)
        # On CUDA this asks NVML, so it starts no context in the scheduler's process.
        device_name = current_platform.get_device_name() if current_platform.is_cuda() else ""
        self.setup = Setup.of(vllm_config, vllm.__version__, device_name)
        if self.setup.has_true_times and not self.collect_stats:  # --disable-log-stats: no step is timed
            self.setup = replace(self.setup, has_true_times=False)


def build_scheduler(cls: type, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Instantiate `cls`, a synchronous scheduler class, mixing in AsyncScheduler if vLLM chose that."""
    if vllm_config.scheduler_config.async_scheduling:
        cls = type(f"Async{cls.__name__}", (cls, AsyncScheduler), {})
    return cls(vllm_config, *args, **kwargs)


def _check(scheduler: Any) -> None:
    try:
        request = Request("sample", [0], vllm.SamplingParams(), None)
    except TypeError as error:
        raise changed_interface(vllm.__version__, str(error)) from error
    samples = {
        "Scheduler": scheduler,
        "Request": request,
        "SchedulerOutput": SchedulerOutput,
        "ModelRunnerOutput": ModelRunnerOutput,
    }
    check_interface(vllm.__version__, samples)
