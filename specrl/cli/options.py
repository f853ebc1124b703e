"""Flags that several commands share, declared once so that they mean the same everywhere."""

import functools
import inspect
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from specrl.engine.config import DEFAULT_DRAFT, DEFAULT_TARGET
from specrl.engine.errors import InputError
from specrl.engine.requests import SamplingParams

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
PromptFile = Annotated[Path | None, Option("--prompts", help="A file of prompts (see docs/inputs.md).")]
PromptField = Annotated[str | None, Option(help="The field or column that holds the prompt.")]
ControllerName = Annotated[
    str, Option("--controller", help="A policy file, a rule such as fixed:3, or MODULE:FUNCTION.")
]
Objective = Annotated[
    str | None,
    Option(
        help="throughput, goodput or makespan. Default: goodput under --capacity or train --arrivals, "
        "else throughput.",
        show_default=False,
    ),
]
SloTtft = Annotated[
    str | None, Option(help="Seconds to the first token. With a list, each request draws one.")
]
SloTpot = Annotated[
    str | None, Option(help="Seconds for each later token. With a list, each request draws one.")
]
HARDWARE_FORMS = (
    "a saved profile, or GPUs and models such as h100:27b:0.5b (GPU, target, drafter) or "
    "2xh100:Qwen/Qwen3-32B@fp8:eagle3. A model is a size, a config.json, its folder or a hub name."
)
Hardware = Annotated[str | None, Option(help=f"With --simulate: {HARDWARE_FORMS}")]
Acceptance = Annotated[
    float | None,
    Option(
        help="With --simulate: the probability that a draft model's token is accepted. Default: as recorded."
    ),
]
Lengths = Annotated[
    str | None, Option(metavar="IN:OUT", help="The tokens of every prompt and answer, such as 1024:256.")
]
InputScale = Annotated[float, Option(help="Multiplies a trace's prompt lengths.")]
OutputScale = Annotated[float, Option(help="Multiplies a trace's answer lengths.")]
HideLengths = Annotated[
    bool, Option("--hide-lengths", help="With --simulate: a trace's answers end unforeseen, under one cap.")
]
RaggedCharge = Annotated[
    float | None,
    Option(help="With --simulate: a step whose depths differ is slower by this share, such as 0.14."),
]
Recordings = Annotated[
    Path | None,
    Option(
        help="A run folder, or one from `specrl serve --record`. --simulate has bundled ones to fall back on."
    ),
]
_ARITHMETIC = "Arithmetic"  # a panel of their own: pairs of names would squeeze the other flags' help


def _engine(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Engine", show_default=False)


def _sampling(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Sampling")


def engine_flags(
    target: Annotated[
        str | None, _engine(f"Hub name or folder. Default: the policy's, or {DEFAULT_TARGET}.")
    ] = None,
    draft: Annotated[
        str | None,
        _engine(f"A model, a head, mtp, suffix or ngram. Default: the policy's, or {DEFAULT_DRAFT}."),
    ] = None,
    engine: Annotated[
        str | None, _engine("builtin (default) or vllm. With --hardware: vllm, sglang or trtllm.")
    ] = None,
    device: Annotated[str | None, _engine("auto (default), cpu, cuda or cuda:N.")] = None,
    dtype: Annotated[
        str | None,
        _engine("float32, bfloat16 or float16. Default: auto, which is the checkpoint's."),
    ] = None,
    max_batch_size: Annotated[
        int | None,
        _engine("Sequences in a step. Default: 32; in eval and profile with --hardware, what fits."),
    ] = None,
    max_model_len: Annotated[
        int | None, _engine("Tokens of prompt and answer. Default: the target's limit.")
    ] = None,
    max_depth: Annotated[int | None, _engine("Draft tokens for a sequence in a step. Default: 8.")] = None,
    kv_cache_tokens: Annotated[
        int | None, _engine("Size of the KV cache. Default: from free memory.")
    ] = None,
    quantize: Annotated[
        str | None,
        Option(
            help="int8 for 8-bit target weights: faster, and another text than without.",
            rich_help_panel=_ARITHMETIC,
            show_default=False,
        ),
    ] = None,
    quantize_draft: Annotated[
        bool | None,
        Option(
            "--quantize-draft/--no-quantize-draft",
            help="8-bit draft weights. Default: from 20M parameters.",
            rich_help_panel=_ARITHMETIC,
            show_default=False,
        ),
    ] = None,
    exact: Annotated[
        bool | None,
        Option(
            "--exact/--no-exact",
            help="Keep near-ties from changing text. Default: wherever that can be done.",
            rich_help_panel=_ARITHMETIC,
            show_default=False,
        ),
    ] = None,
    random_weights: Annotated[bool, _engine("Load no weights; for timing only.", "--random-weights")] = False,
    engine_arg: Annotated[
        list[str] | None, _engine("KEY=VALUE for vLLM; VALUE may be JSON. Repeatable.")
    ] = None,
) -> dict[str, Any]:
    """The fields of EngineConfig that the user set."""
    given = {key: value for key, value in locals().items() if value is not None}
    if not random_weights:
        del given["random_weights"]
    if pairs := given.pop("engine_arg", None):
        given["engine_args"] = dict(map(_engine_argument, pairs))
    return given


def _engine_argument(pair: str) -> tuple[str, Any]:
    key, equals, value = pair.partition("=")
    if not key or not equals:
        raise InputError(f"--engine-arg takes KEY=VALUE, such as tensor_parallel_size=2, not {pair!r}.")
    key = key.lstrip("-").replace("-", "_")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def sampling_flags(
    max_tokens: Annotated[int, _sampling("The longest answer.")] = 128,
    temperature: Annotated[float, _sampling("0 is greedy.")] = 0.0,
    top_p: Annotated[float, _sampling("Keep the likeliest tokens that make up this share.")] = 1.0,
    top_k: Annotated[int, _sampling("Keep this many tokens; 0 for all.")] = 0,
    min_p: Annotated[
        float, _sampling("Drop tokens under this share of the likeliest one's probability.")
    ] = 0.0,
    stop: Annotated[list[str] | None, _sampling("End the answer before this string. Repeatable.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past the end-of-text token.", "--ignore-eos")] = False,
    seed: Annotated[int | None, _sampling("Makes sampling, workloads and training repeatable.")] = None,
) -> SamplingParams:
    return SamplingParams(
        max_tokens, temperature, top_k, top_p, seed, tuple(stop or ()), ignore_eos, min_p=min_p
    )


def with_flags(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace each named parameter of a command by its group's flags; it gets the group's result.

    typer has no option groups of its own: it reads a command's signature, so this extends that.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}
        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        parameters = [*own, *(flag for group in flags.values() for flag in group.values())]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            built = {
                name: groups[name](**{flag: values.pop(flag) for flag in group})
                for name, group in flags.items()
            }
            command(**values, **built)

        signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def numbers(text: str | None, flag: str, kind: Callable[[str], Any] = float) -> tuple[Any, ...]:
    """A comma-separated list of positive numbers."""
    try:
        values = tuple(kind(word) for word in text.split(",")) if text is not None else ()
        if all(0 < value < math.inf for value in values):
            return values
    except ValueError:
        pass
    raise InputError(f"{flag} takes positive numbers with commas between them, such as 1,2,4; not {text!r}.")
