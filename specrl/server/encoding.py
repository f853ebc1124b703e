"""From a call to the engine's requests. It only reads the engine, so any thread may run it."""

from bisect import bisect_left
from dataclasses import replace

from specrl.engine.errors import InputError
from specrl.engine.interface import LiveEngine
from specrl.engine.requests import Request
from specrl.server import limits
from specrl.server.errors import ApiError
from specrl.server.parameters import Call


def to_requests(call: Call, engine: LiveEngine, arrival: float) -> list[Request]:
    """One for each choice, in the order of the answer: `n` for the first prompt, and so on."""
    requests = []
    try:
        for prompt_ids in _encode(call, engine):
            request = Request(
                prompt_ids,
                call.params,
                arrival=arrival,
                slo_ttft=call.targets.ttft,
                slo_tpot=call.targets.tpot,
            )
            if call.open_ended:
                request = _longest_that_fits(request, engine)
            engine.check(request)
            requests += [replace(request, choice=choice) for choice in range(call.n)]
    except InputError as error:
        raise ApiError(400, str(error), "messages" if call.messages else "prompt") from None
    return requests


def _encode(call: Call, engine: LiveEngine) -> list[list[int]]:
    length = max([sum(len(message["content"]) for message in call.messages), *map(len, call.prompts)])
    if length > limits.MAX_CHARS_PER_TOKEN * engine.max_model_len:
        raise InputError(
            f"The prompt is too long for a context of {engine.max_model_len} tokens. Shorten it."
        )
    if call.messages:
        return [engine.tokenizer.encode_chat(call.messages)]
    return [engine.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in call.prompts]


def _longest_that_fits(request: Request, engine: LiveEngine) -> Request:
    """The rest of the context, or less where the cache is smaller than that."""

    def capped(max_tokens: int) -> Request:
        return replace(request, params=replace(request.params, max_tokens=max(1, max_tokens)))

    def is_refused(max_tokens: int) -> bool:
        try:
            engine.check(capped(max_tokens))
        except InputError:
            return True
        return False

    room = engine.max_model_len - len(request.prompt_ids)
    return capped(bisect_left(range(1, room), True, key=is_refused) if is_refused(room) else room)
