"""`specrl generate`."""

import json
import logging
import sys
import time
from dataclasses import replace
from typing import Annotated, Any

import typer

from specrl.api import LLM, complete
from specrl.cli.file_flags import Sheet
from specrl.cli.options import (
    AsJson,
    ControllerName,
    PromptField,
    PromptFile,
    engine_flags,
    sampling_flags,
    with_flags,
)
from specrl.engine.errors import InputError
from specrl.engine.requests import SamplingParams
from specrl.inputs.prompts import Prompt, read_prompts
from specrl.inputs.requests import to_request

logger = logging.getLogger(__name__)


@with_flags(settings=engine_flags, params=sampling_flags)
def generate(
    settings: dict[str, Any],
    params: SamplingParams,
    prompt: Annotated[list[str] | None, typer.Option(help="A user's message. Repeatable.")] = None,
    prompt_file: PromptFile = None,
    prompt_field: PromptField = None,
    sheet: Sheet = None,
    controller: ControllerName = "off",
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    as_json: AsJson = False,
) -> None:
    """Generate text, with a policy or a rule choosing the draft depths.

    Example: specrl generate --controller auto --prompt "Why is the sky blue?"
    """
    prompts = [Prompt(text, None, line=0) for text in prompt or ()]
    if prompt_file:
        prompts += read_prompts(prompt_file, prompt_field, sheet)
    elif prompt_field or sheet:
        raise InputError("--prompt-field and --sheet go with --prompts. Give that file, or leave them out.")
    if not prompts:
        raise InputError("There is nothing to generate from. Give --prompt TEXT or --prompts FILE.")
    llm = LLM(controller, **settings)
    requests = [to_request(replace(p, raw=p.raw or raw), llm.engine, params) for p in prompts]

    started, tokens, failures, cut = time.perf_counter(), 0, 0, 0
    for source, result in zip(prompts, complete(llm.engine, llm.controller, requests), strict=True):
        tokens += len(result.token_ids)
        cut += result.finish_reason == "length"
        if result.error:
            failures += 1
            logger.error("%s", result.error)
        if as_json:
            keys = ("error",) if result.error else ("text", "token_ids", "finish_reason")
            label = {} if source.custom_id is None else {"custom_id": source.custom_id}
            print(json.dumps(label | {key: getattr(result, key) for key in keys}), flush=True)
        elif not result.error:
            print(_printable(result.text), end="\n\n" if len(prompts) > 1 else "\n", flush=True)
    seconds = time.perf_counter() - started
    if tokens:
        logger.info(
            "%d tokens in %.1f s: %.1f a second, prefill included.", tokens, seconds, tokens / seconds
        )
    if cut:
        logger.warning(
            "%s cut short at a limit of tokens. Raise --max-tokens (%d), a record's own max_tokens, "
            "or --max-model-len (%d).",
            "The answer was" if len(prompts) == 1 else f"{cut} of {len(prompts)} answers were",
            params.max_tokens,
            llm.engine.max_model_len,
        )
    if failures:
        raise typer.Exit(2)


def _printable(text: str) -> str:
    """Neutralise escape sequences in a model's output when it goes to a terminal."""
    return text.replace("\x1b", "\\x1b").replace("\x9b", "\\x9b") if sys.stdout.isatty() else text
