"""The classes for `vllm serve --scheduler-cls specrl.vllm.Scheduler --worker-cls specrl.vllm.Worker`."""

from typing import Any

from specrl.engine.vllm.scheduler import Scheduler

__all__ = ["Scheduler"]


def __getattr__(name: str) -> Any:
    """The worker is imported only where it runs, since it brings in the device's libraries."""
    if name != "Worker":
        raise AttributeError(name)
    from specrl.engine.vllm.worker import Worker

    return Worker
