"""A policy as the configuration of another engine."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from specrl.api import policy_file
from specrl.engine.config import NGRAM, SUFFIX
from specrl.engine.errors import InputError
from specrl.engine.policy.agent import Agent
from specrl.engine.policy.file import Policy
from specrl.engine.vllm.command import SUFFIX_CACHE_KEY, serve_command, server_program, speculative_config
from specrl.export.static_settings import Choice, Draft, Static, choose

LONGEST_MATCH = 6  # for engines that try every n-gram length up to a limit, on the host
LARGEST_BATCH = 65_536  # TensorRT-LLM stops drafting above its schedule's last key
SGLANG_TABLE_FILE = "specrl-adaptive.json"
NEEDS_TARGETS = (
    "It needs latency targets: set SPECRL_SLO_TTFT and SPECRL_SLO_TPOT, or send them with requests."
)
TENSORRT_KEYS = (
    "Meant for TensorRT-LLM 1.2.1 and later. Its versions take the keys for lower or for upper bounds, "
    "so the schedule has both ends of each range."
)
NO_GAIN = 1.005
HOW_TO_SHARE = (
    f"With {SUFFIX_CACHE_KEY} above 0, suffix drafts from earlier answers too. "
    "That is faster, but lets one client time what another was sent."
)
ONLY_A_START = (
    "This was tuned on the costs of the engine that the policy was trained on, so it is only a start on "
    "another engine or machine: measure it there against plain decoding."
)


class Pair(NamedTuple):
    target: str
    draft: str
    method: str  # vLLM's name for the kind of drafter
    about: dict[str, Any]


Rendered = tuple[str, list[str]]  # the configuration, and notes on using it


@dataclass(frozen=True)
class Export:
    engine: str
    config: str
    notes: list[str]
    rule: str
    gain_kept: float | None = None  # the share of the policy's gain over plain decoding; None if unknown
    simulated: bool = True


def _without_confidence(static: Static) -> Static:
    return static.changed(lambda draft: draft._replace(min_confidence=0.0))


def _depths_alone(static: Static) -> Static:
    return static.changed(lambda draft: Draft(draft.depth))


def _first_draft(static: Static) -> Draft:
    return next((draft for _, draft in sorted(static.drafts.items()) if draft.depth), Draft())


def _vocabulary_size(name: str) -> int | None:
    """From a folder or the hub's cache: exporting needs no network."""
    from huggingface_hub import try_to_load_from_cache  # slow, and every command imports this module

    try:
        file = (
            Path(name, "config.json") if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
        )
        config = json.loads(Path(str(file)).read_bytes())
        return int(config.get("text_config", config)["vocab_size"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _vocabulary_warning(pair: Pair) -> list[str]:
    sizes = _vocabulary_size(pair.target), _vocabulary_size(pair.draft)
    if pair.method != "draft_model" or (sizes[0] and sizes[0] == sizes[1]):
        return []
    found = (
        f"These have {sizes[0]:,} and {sizes[1]:,}." if all(sizes) else "Their configurations are not here."
    )
    return [
        f"vLLM refuses two models whose vocab_size differs. {found} For such a pair, add "
        '"use_heterogeneous_vocab": true to --speculative-config.'
    ]


def _express_vllm(static: Static, _: Pair) -> Static:
    min_match = _first_draft(static).min_match
    return _without_confidence(static).changed(lambda draft: draft._replace(min_match=min_match))


def _render_vllm(static: Static, pair: Pair) -> Rendered:
    words = [*server_program(), pair.target]
    if static.is_off:
        return shlex.join(words), []
    config = speculative_config({"draft": "ngram"} if static.is_lookup else pair.about, static.depths)
    if static.is_lookup:
        config["prompt_lookup_min"] = min(_first_draft(static).min_match, config["prompt_lookup_max"])
    notes = ["To run a policy itself inside vLLM, train it with `specrl train --engine vllm`."]
    notes += [] if static.is_lookup else _vocabulary_warning(pair)
    if len(static.depths) > 1:
        notes.append("vLLM ignores the table of depths under data parallelism.")
    return shlex.join([*words, "--speculative-config", json.dumps(config)]), notes


def _express_sglang(static: Static, pair: Pair) -> Static:
    is_eagle = not static.is_lookup and pair.method.startswith("eagle")
    return _depths_alone(static if is_eagle else static.single())


def _render_sglang(static: Static, pair: Pair) -> Rendered:
    words = ["python", "-m", "sglang.launch_server", "--model-path", pair.target]
    if static.is_off:
        return shlex.join(words), []
    depth = _first_draft(static).depth
    flags: dict[str, object]
    if static.is_lookup:
        flags = {"algorithm": "NGRAM", "ngram-max-bfs-breadth": 1}
    else:
        algorithm = "STANDALONE" if pair.method == "draft_model" else pair.method.upper()
        flags = {"algorithm": algorithm, "draft-model-path": pair.draft, "num-steps": depth, "eagle-topk": 1}
    flags["num-draft-tokens"] = depth + 1  # SGLang counts the token that the draft follows
    words += [word for name, value in flags.items() for word in (f"--speculative-{name}", str(value))]
    if static.is_lookup or pair.method == "draft_model":
        return shlex.join(words), [
            "SGLang has a table of depths only for EAGLE drafters, so this is one depth."
        ]
    if len(static.depths) == 1:
        return shlex.join(words), []
    table = json.dumps({size: {"candidate_steps": [steps]} for size, steps in static.depths.items()})
    words += ["--speculative-adaptive", "--speculative-adaptive-config", SGLANG_TABLE_FILE]
    notes = ["SGLang looks a batch up in the table after padding it to a CUDA graph's size."]
    return f"echo {shlex.quote(table)} > {SGLANG_TABLE_FILE}\n{shlex.join(words)}", notes


def _express_tensorrt(static: Static, _: Pair) -> Static:
    sizes = sorted(static.drafts)  # its schedule must never rise
    depths = accumulate((static.drafts[size].depth for size in sizes), min)
    return replace(static, drafts=dict(zip(sizes, map(Draft, depths), strict=True)))


def _render_tensorrt(static: Static, pair: Pair) -> Rendered:
    command = shlex.join(["trtllm-serve", pair.target, "--extra_llm_api_options", "spec.yaml"])
    notes = [f"Save it as spec.yaml and run `{command}`."]
    if static.is_off:
        return "speculative_config: null", notes
    depths = static.depths
    fields: dict[str, object] = (
        {"decoding_type": "NGram", "max_matching_ngram_size": LONGEST_MATCH}
        if static.is_lookup
        else {"decoding_type": "DraftTarget", "speculative_model": json.dumps(pair.draft, ensure_ascii=False)}
    )
    fields["max_draft_len"] = depths[1]
    if len(depths) > 1:
        last_sizes = [*(size - 1 for size in depths if size > 1), LARGEST_BATCH]
        ranges = zip(depths, last_sizes, depths.values(), strict=True)
        schedule = {size: depth for first, last, depth in ranges for size in (first, last)}
        fields["draft_len_schedule"] = schedule
        notes.append(TENSORRT_KEYS)
    lines = ["speculative_config:", *(f"  {key}: {value}" for key, value in fields.items())]
    return "\n".join(["disable_overlap_scheduler: true", *lines] if static.is_lookup else lines), notes


def _express_transformers(static: Static, _: Pair) -> Static:
    return static.single().changed(lambda draft: draft._replace(min_match=1))


def _render_transformers(static: Static, pair: Pair) -> Rendered:
    draft = static.at(1)
    if static.is_off:
        return "{}", []
    if static.is_lookup:
        lookup = {"prompt_lookup_num_tokens": draft.depth, "max_matching_ngram_size": LONGEST_MATCH}
        return json.dumps(lookup, indent=2), ["Use it as `target.generate(**inputs, **config)`."]
    config = {
        "num_assistant_tokens": draft.depth,
        "num_assistant_tokens_schedule": "constant",
        "assistant_confidence_threshold": draft.min_confidence,  # even 0: the default is not
    }
    notes = [
        f"It belongs to the assistant, {pair.draft}: `assistant.generation_config.update(**config)`, then "
        "`target.generate(**inputs, assistant_model=assistant)`."
    ]
    if draft.min_confidence:
        notes.append("With scikit-learn installed, transformers refits the threshold as it runs.")
    return json.dumps(config, indent=2), notes


def _express_llama_cpp(static: Static, _: Pair) -> Static:
    # Its lookup drafts nothing, silently, if the n-gram is longer than the draft.
    return static.single().changed(lambda draft: draft._replace(min_match=min(draft.min_match, draft.depth)))


def _render_llama_cpp(static: Static, pair: Pair) -> Rendered:
    draft = static.at(1)
    target_file, draft_file = (f"{PurePath(name).name}.gguf" for name in (pair.target, pair.draft))
    notes = ["Put the paths of your own GGUF files in place of these."]
    flags: dict[str, object]
    if static.is_off:
        flags = {"type": "none"}
    elif static.is_lookup:
        flags = {
            "type": "ngram-simple",
            "ngram-simple-size-n": draft.min_match,
            "ngram-simple-size-m": draft.depth,
        }
    else:
        kind = "draft-simple" if pair.method == "draft_model" else f"draft-{pair.method}"
        flags = {"type": kind} | ({} if pair.method == "mtp" else {"draft-model": draft_file})
        flags |= {"draft-n-min": 0, "draft-p-min": draft.min_confidence}
    if not static.is_off:
        flags["draft-n-max"] = draft.depth
    if draft.min_confidence:
        notes.append("llama.cpp drops the token that falls below p-min, which the simulator still verifies.")
    words = [word for name, value in flags.items() for word in (f"--spec-{name}", str(value))]
    return shlex.join(["llama-server", "-m", target_file, *words]), notes


class _Format(NamedTuple):
    express: Callable[[Static, Pair], Static]
    render: Callable[[Static, Pair], Rendered]
    methods: tuple[str, ...] | None  # the drafters, lookup aside, that we can name in it; None for all
    batch_1_only: bool = False


FORMATS = {
    "vllm": _Format(_express_vllm, _render_vllm, None),
    "sglang": _Format(_express_sglang, _render_sglang, ("draft_model", "eagle", "eagle3")),
    "tensorrt-llm": _Format(_express_tensorrt, _render_tensorrt, ("draft_model",)),
    "transformers": _Format(_express_transformers, _render_transformers, ("draft_model",), True),
    "llama.cpp": _Format(_express_llama_cpp, _render_llama_cpp, ("draft_model", "eagle3", "mtp"), True),
}


def export_policy(path: Path, engine: str) -> Export:
    """`path` is a policy file or the run folder that holds it. No model is loaded."""
    if engine not in FORMATS:
        raise InputError(f"--to must be one of {', '.join(FORMATS)}, not {engine!r}.")
    path = policy_file(path)
    policy, form = Policy.load(path), FORMATS[engine]
    pair = _pair_of(policy)
    sharing = [HOW_TO_SHARE] if pair.method == SUFFIX else []
    caveat = [policy.caveat] if policy.caveat else []
    if engine == "vllm" and not policy.needs_logits:
        notes = [
            *caveat,
            "This runs the policy itself, in vLLM's scheduler. Install specrl beside vLLM.",
            *_agent_notes(policy),
            *([NEEDS_TARGETS] if policy.objective == "goodput" else []),
            *sharing,
            ONLY_A_START,
        ]
        return Export(engine, serve_command(policy, path), notes, "policy", 1.0, simulated=False)
    if form.methods is not None and pair.method not in form.methods and pair.draft != NGRAM:
        raise InputError(
            f"This policy's drafter is {pair.method}, which cannot be exported to {engine}. Use --to vllm."
        )
    choice = choose(policy, lambda static: form.express(static, pair), batch_1_only=form.batch_1_only)
    config, usage = form.render(choice.static, pair)
    share, gain = _gain_kept(choice)
    verdict = [f"Nothing that {engine} can express beats plain decoding, so this turns speculation off."]
    notes = [*caveat, *(verdict if choice.static.is_off else []), gain, *usage, *sharing, ONLY_A_START]
    return Export(engine, config, notes, choice.rule, share, simulated=choice.speedup is not None)


def _agent_notes(policy: Policy) -> list[str]:
    if not isinstance(agent := policy.controller, Agent):
        return []
    return [
        f"It needs onnxruntime there too. It has {agent.slots} slots, so `planner` decides any larger batch: "
        f"--max-num-seqs {agent.slots} prevents that."
    ]


def _pair_of(policy: Policy) -> Pair:
    target, draft = policy.about.get("target"), policy.about.get("draft")
    if not (isinstance(target, str) and isinstance(draft, str)):
        raise InputError(
            "This policy does not name its models. Use one that `specrl train` wrote, "
            "or give `save_policy` the env."
        )
    return Pair(target, draft, speculative_config(policy.about, {1: 1})["method"], policy.about)


def _gain_kept(choice: Choice) -> tuple[float | None, str]:
    if choice.speedup is None or choice.policy_speedup is None:
        return (
            None,
            "This follows the policy's mean depths. The gain kept is unknown: it has no simulated results.",
        )
    first, last = choice.loads[0], choice.loads[-1]
    sizes = f"batch size {first}" if first == last else f"batch sizes {first} to {last}"
    bound = "at most " if choice.is_upper_bound else ""
    speeds = (
        f"{bound}{choice.speedup:.2f} times plain decoding's speed against the policy's "
        f"{choice.policy_speedup:.2f}, at {sizes}"
    )
    if choice.policy_speedup < NO_GAIN:
        return None, f"The policy has no gain to keep here (simulated): {speeds}."
    share = (choice.speedup - 1) / (choice.policy_speedup - 1)
    return (
        share,
        f"The `{choice.rule}` rule keeps {bound}{share:.0%} of the policy's gain (simulated): {speeds}.",
    )
