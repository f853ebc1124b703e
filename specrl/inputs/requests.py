"""From the prompts of a file to an engine's requests."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.engine.interface import LiveEngine
from specrl.engine.requests import Request, SamplingParams
from specrl.inputs.prompts import Prompt, read_prompts

logger = logging.getLogger(__name__)


def to_request(prompt: Prompt, engine: LiveEngine, params: SamplingParams) -> Request | InputError:
    """The prompt's own settings win over `params`. A prompt that cannot run gives the reason."""
    if prompt.error:
        return InputError(prompt.error)
    settings = dict(prompt.settings)
    targets = {name: settings.pop(name, math.inf) for name in ("slo_ttft", "slo_tpot")}
    try:
        if prompt.messages is not None:
            if prompt.raw:
                raise InputError("A chat or a system message needs the chat template. Leave out --raw.")
            ids = engine.tokenizer.encode_chat(prompt.messages)
        else:
            ids = engine.tokenizer.encode_prompt(prompt.text or "", raw=prompt.raw)
        request = Request(ids, replace(params, **settings), **targets)
        engine.check(request)
    except InputError as error:
        return InputError(f"Line {prompt.line}: {error}") if prompt.line else error
    return request


def prompts_or_bundled(path: Path | None, field: str | None, sheet: str | None = None) -> list[Prompt]:
    from specrl.envs.workload.requests import bundled_prompts

    if path:
        return read_prompts(path, field, sheet)
    if field or sheet:
        flag = "--prompt-field" if field else "--sheet"
        raise InputError(f"{flag} names a part of --prompts. Give that file, or leave it out.")
    return [Prompt(text, None, line=0) for text in bundled_prompts()]


def usable_requests(prompts: Sequence[Prompt], engine: LiveEngine, params: SamplingParams) -> list[Request]:
    """The requests of the valid prompts, with a warning for the others. For training and evaluation."""
    results = [to_request(prompt, engine, params) for prompt in prompts]
    errors = [result for result in results if isinstance(result, InputError)]
    if len(errors) == len(results):
        raise InputError(f"None of the prompts can run. {errors[0]}")
    for error in errors[:5]:
        logger.warning("Skipping a prompt. %s", error)
    if len(errors) > 5:
        logger.warning("Skipping %d more prompts.", len(errors) - 5)
    return [result for result in results if isinstance(result, Request)]
