"""`vllm serve --scheduler-cls specrl.vllm.Scheduler` runs the policy that SPECRL_POLICY names."""

from specrl.engine.vllm.scheduler import Scheduler

__all__ = ["Scheduler"]
