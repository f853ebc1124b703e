"""Learned draft depths for speculative decoding. docs/python.md describes the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specrl.api import LLM, Completion
    from specrl.engine.errors import InputError
    from specrl.engine.policy.file import Policy
    from specrl.engine.requests import SamplingParams
    from specrl.engine.structured import StructuredOutputsParams
    from specrl.environments import baseline
    from specrl.evaluation.evaluate import evaluate
    from specrl.export.agent import save_policy

__all__ = [
    "LLM",
    "Completion",
    "InputError",
    "Policy",
    "SamplingParams",
    "StructuredOutputsParams",
    "baseline",
    "evaluate",
    "save_policy",
]

# Imported on first use: vLLM's scheduler loads this package without most of its dependencies.
_HOMES = {
    "LLM": "specrl.api",
    "Completion": "specrl.api",
    "InputError": "specrl.engine.errors",
    "Policy": "specrl.engine.policy.file",
    "SamplingParams": "specrl.engine.requests",
    "StructuredOutputsParams": "specrl.engine.structured",
    "baseline": "specrl.environments",
    "evaluate": "specrl.evaluation.evaluate",
    "save_policy": "specrl.export.agent",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'specrl' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
