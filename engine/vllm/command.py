"""vLLM's settings for a model pair, and the command that serves a policy. It imports no vLLM."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from specrl.engine.config import NGRAM, EngineConfig
from specrl.engine.control.policy import Policy
from specrl.engine.errors import InputError
from specrl.engine.lookup import MAX_MATCH

SCHEDULER = "specrl.vllm.Scheduler"
POLICY_VARIABLE = "SPECRL_POLICY"
RECORD_VARIABLE = "SPECRL_RECORD"
TABLE_KEY = "num_speculative_tokens_per_batch_size"
LAST_RANGE_END = 1024  # vLLM carries the last range's depth on to larger batches
_BARE_SPECULATIVE_KEYS = ("method", "prompt_lookup_min", "prompt_lookup_max")


def speculative_config(about: dict[str, Any], depth_by_batch_size: dict[int, int]) -> dict[str, Any]:
    """The value of `--speculative-config`. The table's keys are the smallest batch size of each range."""
    given = _given_speculation(about)
    method = given.get("method", "ngram" if about["draft"] == NGRAM else "draft_model")
    config: dict[str, Any] = {"method": method}
    if is_lookup(method):  # as the built-in lookup: the longest match, down to a single token
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": MAX_MATCH}
    elif about["draft"] != NGRAM and (method == "draft_model" or about["draft"] != about.get("target")):
        config["model"] = about["draft"]  # multi-token prediction finds its weights in the target
    ranges = _ranges(depth_by_batch_size)
    deepest = max(depth for _, _, depth in ranges)
    config |= given | {"num_speculative_tokens": max(deepest, 1)}
    config.pop(TABLE_KEY, None)
    if len(ranges) > 1 or not deepest:  # a table costs full CUDA graphs, so one depth goes without
        config[TABLE_KEY] = ranges
    return config


def is_lookup(method: str) -> bool:
    """Whether this one of vLLM's methods drafts from the text alone."""
    return method in ("ngram", "ngram_gpu", "suffix")


def engine_arguments(about: dict[str, Any]) -> dict[str, Any]:
    """The engine arguments that are not about speculation."""
    return {
        key: value
        for key, value in (about.get("engine_args") or {}).items()
        if key not in _BARE_SPECULATIVE_KEYS and key.partition(".")[0] != "speculative_config"
    }


def draft_table(policy: Policy) -> dict[int, int]:
    """How deep the drafter runs for this policy, by the smallest batch size of each range."""
    return policy.draft_table or {1: policy.max_depth}


def require_history_only(policy: Policy, about: dict[str, Any]) -> None:
    """Refuse a policy that vLLM's scheduler cannot run. `about` describes the engine to train on."""
    if not policy.needs_logits:
        return
    words = ["specrl", "train", "--engine", "vllm"]
    for key in ("target", "draft"):
        words += [f"--{key}", about.get(key, getattr(EngineConfig, key))]
    for key, value in (about.get("engine_args") or {}).items():
        words += ["--engine-arg", f"{key}={_as_word(value)}"]
    raise InputError(
        "This policy needs logits, which vLLM's scheduler cannot see. "
        f"Train one that fits with `{shlex.join(words)}`."
    )


def serve_arguments(policy: Policy) -> list[str]:
    """What follows `vllm serve`."""
    about = policy.about
    require_history_only(policy, about)
    if "target" not in about or "draft" not in about:
        raise InputError("This policy does not name its models. Train one with `specrl train --engine vllm`.")
    words = [about["target"]]
    for key, value in ({"dtype": about.get("dtype")} | engine_arguments(about)).items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", _as_word(value)]
    speculation = json.dumps(speculative_config(about, draft_table(policy)))
    return [*words, "--speculative-config", speculation, "--scheduler-cls", SCHEDULER]


def serve_command(policy: Policy, policy_path: str | os.PathLike[str]) -> str:
    """One shell command, which works from any directory."""
    path = shlex.quote(str(Path(policy_path).resolve()))
    return f"{POLICY_VARIABLE}={path} vllm serve {shlex.join(serve_arguments(policy))}"


def _given_speculation(about: dict[str, Any]) -> dict[str, Any]:
    """From `speculative_config={...}`, `speculative_config.KEY=...` and the few keys that need no prefix."""
    arguments = about.get("engine_args") or {}
    whole = arguments.get("speculative_config") or {}
    if not isinstance(whole, dict):
        raise InputError(f'speculative_config must be JSON, such as {{"method": "mtp"}}, not {whole!r}.')
    return whole | {
        key.removeprefix("speculative_config."): value
        for key, value in arguments.items()
        if key in _BARE_SPECULATIVE_KEYS or key.startswith("speculative_config.")
    }


def _ranges(depth_by_batch_size: dict[int, int]) -> list[list[int]]:
    """Inclusive [first, last, depth], from 1, with equal neighbours merged."""
    if not depth_by_batch_size:
        raise InputError("The table of depths is empty. Give it a depth for batch size 1.")
    ranges: list[list[int]] = []
    for size, depth in sorted(depth_by_batch_size.items()):
        if not ranges:
            ranges.append([1, LAST_RANGE_END, depth])
        elif depth != ranges[-1][2]:
            ranges[-1][1] = size - 1
            ranges.append([size, max(size, LAST_RANGE_END), depth])
    return ranges


def _as_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
