"""From a call to the engine's requests. It only reads the engine, so any thread may run it."""

from specrl.engine.errors import InputError
from specrl.engine.interface import LiveEngine
from specrl.engine.requests import Request
from specrl.server import limits
from specrl.server.config import ServerConfig
from specrl.server.errors import ApiError
from specrl.server.parameters import ChatCall, CompletionCall


def to_requests(
    call: ChatCall | CompletionCall, engine: LiveEngine, config: ServerConfig, arrival: float, salt: str
) -> list[Request]:
    """One engine request for each choice, in the answer's order: `n` for the first prompt, and so on."""
    tokenizer = engine.tokenizer
    ttft, tpot = call.slo_ttft or config.slo_ttft, call.slo_tpot or config.slo_tpot
    try:
        if isinstance(call, ChatCall):
            _check_length(sum(len(one.content + one.reasoning_content) for one in call.messages), engine)
            messages = [message.model_dump(exclude_defaults=True) for message in call.messages]
            prompts = [tokenizer.encode_chat(messages, call.chat_template_kwargs)]
            params = call.sampling(room=engine.max_request_tokens - len(prompts[0]))
        else:
            params = call.sampling()
            _check_length(max(map(len, call.prompt)), engine)
            prompts = [tokenizer.encode(one) if isinstance(one, str) else one for one in call.prompt]
        requests = [
            Request(ids, params, n, arrival, ttft, tpot, cache_salt=salt)
            for ids in prompts
            for n in range(call.n)
        ]
        for request in requests[:: call.n]:
            engine.check(request)
    except InputError as error:
        blamed = str(error).split()[0]
        raise ApiError(
            400, str(error), blamed if blamed in call.model_fields_set else call.prompt_name
        ) from None
    return requests


def _check_length(characters: int, engine: LiveEngine) -> None:
    if characters > limits.MAX_CHARS_PER_TOKEN * engine.max_model_len:
        raise InputError(
            f"The prompt is too long for a context of {engine.max_model_len} tokens. Shorten it."
        )
