"""From a call to the engine's requests. It only reads the engine, so any thread may run it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from specrl.engine.errors import ContextLengthError, InputError
from specrl.engine.interface import LiveEngine
from specrl.engine.requests import Request, samples_of
from specrl.engine.structured import GrammarError
from specrl.server import limits
from specrl.server.config import ServerConfig
from specrl.server.errors import ApiError
from specrl.server.parameters import Call, ChatCall, CompletionCall
from specrl.server.tool_formats import ToolFormat

_GRAMMAR_PARAMETERS = ("response_format", "structured_outputs", "tools")


@contextmanager
def _blaming(call: Call) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        suspects = _GRAMMAR_PARAMETERS if isinstance(error, GrammarError) else str(error).split()[:1]
        blamed = next((name for name in suspects if name in call.model_fields_set), call.prompt_name)
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        raise ApiError(400, str(error), blamed, code) from None


def prompts_of(call: ChatCall | CompletionCall, engine: LiveEngine, form: ToolFormat) -> list[list[int]]:
    with _blaming(call):
        if isinstance(call, ChatCall):
            others = call.model_dump(include={"tools": True, "messages": {"__all__": {"tool_calls"}}})
            has_others = call.tools or any(one.tool_calls for one in call.messages)
            texts = sum(len(one.content + one.reasoning_content) for one in call.messages)
            _check_length(texts + (len(json.dumps(others, ensure_ascii=False)) if has_others else 0), engine)
            return [form.prompt(call)]
        _check_length(max(map(len, call.prompt), default=0), engine)
        encode, adds = engine.tokenizer.encode, call.add_special_tokens
        return [encode(one, add_special_tokens=adds) if isinstance(one, str) else one for one in call.prompt]


def to_requests(
    call: ChatCall | CompletionCall,
    engine: LiveEngine,
    form: ToolFormat,
    config: ServerConfig,
    arrival: float,
    salt: str,
) -> list[Request]:
    """One engine request for each choice, in the answer's order: `n` for the first prompt, and so on."""
    ttft, tpot = call.slo_ttft or config.slo_ttft, call.slo_tpot or config.slo_tpot
    with _blaming(call):
        if isinstance(call, ChatCall):
            prompts = prompts_of(call, engine, form)
            params = replace(
                call.sampling(room=engine.max_request_tokens - len(prompts[0])),
                structured_outputs=form.grammar(call, prompts[0]),
                skip_special_tokens=call.skip_special_tokens and not form.needs_special_tokens(call),
            )
        else:
            params = replace(call.sampling(), structured_outputs=call.structure())
            prompts = prompts_of(call, engine, form)
        wanted = (Request(ids, params, 0, arrival, ttft, tpot, cache_salt=salt) for ids in prompts)
        requests = [sample for request in wanted for sample in samples_of(request)]
        for request in requests[:: call.n]:
            engine.check(request)
    return requests


def _check_length(characters: int, engine: LiveEngine) -> None:
    if characters > limits.MAX_CHARS_PER_TOKEN * engine.max_model_len:
        raise ContextLengthError(
            f"The prompt is too long for a context of {engine.max_model_len} tokens. Shorten it."
        )
