"""Which flags mean something when no model is loaded."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from specrl.engine.errors import InputError
from specrl.engine.recordings import RecordingSet
from specrl.engine.requests import SamplingParams

_SIMULATED = ("max_batch_size", "max_depth", "kv_cache_tokens", "seed")
_FLAGS = {"engine_args": "engine-arg"}


def require_simulable(recorded: RecordingSet, settings: Mapping[str, Any], params: SamplingParams) -> None:
    """The recordings fix the models and the texts. A flag that only repeats what they say is harmless."""
    usual = asdict(SamplingParams())
    given = {name: value for name, value in asdict(params).items() if value != usual[name]}
    given |= {name: value for name, value in settings.items() if value is not None}
    temperatures = {recording.temperature for recording in recorded.recordings}
    facts = recorded.about | {"temperature": temperatures.pop() if len(temperatures) == 1 else None}
    for name, value in given.items():
        if name not in _SIMULATED and value != facts.get(name):
            flag = _FLAGS.get(name, name.replace("_", "-"))
            raise InputError(
                f"--simulate replays the recordings as they were made, so --{flag} would have no effect. "
                "Leave it out, or record with it."
            )
