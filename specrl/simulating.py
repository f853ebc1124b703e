"""When no model is loaded: which flags mean something, and what the simulator then assumes."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from specrl.engine.costs.assumptions import assumed, assuming
from specrl.engine.costs.gpus import ENGINES
from specrl.engine.costs.hardware import names_gpus, on_hardware
from specrl.engine.errors import InputError
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import SamplingParams
from specrl.envs.simulator.recordings import at_acceptance

_SIMULATED = ("max_batch_size", "max_depth", "kv_cache_tokens", "seed")


def flag_of(name: str) -> str:
    return "--engine-arg" if name == "engine_args" else "--" + name.replace("_", "-")


def refuse_simulator_flags(flags: Mapping[str, Any]) -> None:
    """For a live run: raises if `flags`, by name, set one that only the simulator reads."""
    for name in ("hardware", "acceptance", "hide_lengths", "ragged_charge"):
        if flags.get(name) is not None:
            raise InputError(f"{flag_of(name)} changes the simulator. Add --simulate.")


def given_flags(settings: Mapping[str, Any], params: SamplingParams) -> dict[str, Any]:
    """The engine and sampling settings that the user changed."""
    usual = asdict(SamplingParams())
    given = {name: value for name, value in asdict(params).items() if value != usual[name]}
    return given | {name: value for name, value in settings.items() if value is not None}


def split_engine(settings: Mapping[str, Any], hardware: str | None) -> tuple[str | None, dict[str, Any]]:
    """With named GPUs, `--engine` says whose overheads apply. Returns it, and the other settings."""
    engine = settings.get("engine")
    if not names_gpus(hardware) or engine in (None, "builtin"):
        if engine in ENGINES and engine != "vllm":
            raise InputError(
                f"--engine {engine} can only be simulated. Name GPUs, as in --hardware h100:27b."
            )
        return None, dict(settings)
    if engine not in ENGINES:
        raise InputError(f"In a simulation --engine is one of {', '.join(ENGINES)}, not {engine!r}.")
    return engine, {name: value for name, value in settings.items() if name != "engine"}


def require_simulable(recorded: RecordingSet, settings: Mapping[str, Any], params: SamplingParams) -> None:
    """Raises for an engine or sampling flag that differs from what the recordings were made with."""
    temperatures = {recording.temperature for recording in recorded.recordings}
    facts = recorded.about | {"temperature": temperatures.pop() if len(temperatures) == 1 else None}
    for name, value in given_flags(settings, params).items():
        if name not in _SIMULATED and value != facts.get(name):
            is_priced = name in ("target", "draft", "engine")
            other = " --hardware h100:TARGET:DRAFT prices other models and engines." if is_priced else ""
            raise InputError(
                f"--simulate replays the recordings as they were made, so {flag_of(name)} would have no "
                f"effect. Leave it out, or record with it.{other}"
            )


def simulation_of(
    recorded: RecordingSet,
    hardware: str | None,
    acceptance: float | None,
    cache_tokens: int | None,
    engine: str | None = None,
    context: int | None = None,
) -> RecordingSet:
    """The recordings as the flags change them, with every assumption listed in `about`."""
    recorded = at_acceptance(on_hardware(recorded, hardware, engine, context), acceptance)
    about, texts = recorded.about, recorded.recordings
    if not assumed(about, "costs"):
        machine = about.get("hardware") or "the server that wrote the recordings"
        about = assuming(about, "costs", f"Step times are as recorded, on {machine}.")
    if not assumed(about, "texts"):
        about = assuming(about, "texts", f"Texts are recordings of {about.get('target')}.")
    if not assumed(about, "acceptance"):
        about = assuming(about, "acceptance", *_recorded_acceptance(recorded))
    prompt = sum(text.prompt_tokens for text in texts) / len(texts)
    cache = f"holds {cache_tokens:,} tokens" if cache_tokens else "never fills (see --kv-cache-tokens)"
    if (sizes := about.get("deployment")) and not cache_tokens:
        cache = f"holds {sizes['cache_tokens']:,} tokens"
        if sizes["plain_cache_tokens"] > sizes["cache_tokens"]:
            cache += f", and {sizes['plain_cache_tokens']:,} under rules that need no drafter loaded"
    load = (
        f"Recorded prompts average {prompt:.0f} tokens and answers {sum(map(len, texts)) / len(texts):.0f}; "
        f"a trace or --lengths brings others. The cache {cache}."
    )
    if budget := (about.get("deployment") or {}).get("token_budget"):
        load += f" Rules that set no budget fill each pass to {budget:,} tokens, first come, first served."
    return replace(recorded, about=assuming(about, "load", load))


def _recorded_acceptance(recorded: RecordingSet) -> list[str]:
    hits, misses = (sum(int((r.hits == outcome).sum()) for r in recorded.recordings) for outcome in (1, 0))
    if recorded.costs.draft is None or not hits + misses:
        return []
    return [f"Acceptance is the recorded pair's, {hits / (hits + misses):.2f} on average (see --acceptance)."]
