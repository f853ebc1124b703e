"""From a JSON body to a checked call. Every parameter is used, known to be harmless, or refused."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from specrl.engine.errors import InputError
from specrl.engine.requests import SamplingParams
from specrl.server import limits
from specrl.server.errors import ApiError

COMPLETION_MAX_TOKENS = 16  # OpenAI's default; a chat's is the rest of the context
_LARGEST_INTEGER = 2**63 - 1
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_LABELS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key")  # never affect an answer
# Features that we lack, with the values that ask for nothing. Clients often send these unprompted.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "min_p": (0,),
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "skip_special_tokens": (True,),
    "stream_options.include_obfuscation": (False,),
    "stream_options.continuous_usage_stats": (False,),
    "messages.tool_calls": ([],),
    "messages.annotations": ([],),
}


class Targets(NamedTuple):
    """Latency targets, in seconds."""

    ttft: float = math.inf
    tpot: float = math.inf


@dataclass(frozen=True)
class Call:
    """A chat has `messages`; a completion has `prompts`, as text or as token ids."""

    messages: list[dict[str, str]]
    prompts: list[str | list[int]]
    params: SamplingParams
    open_ended: bool  # no max_tokens: as many as fit
    n: int
    stream: bool
    include_usage: bool
    targets: Targets


class _Fields:
    """Hands out an object's fields one by one, so that what is left over can be refused. Null is absent."""

    def __init__(self, values: object, within: str = "") -> None:
        if not isinstance(values, dict):
            raise ApiError(400, f"{within} must hold JSON objects.", within)
        self._values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
        self._prefix = f"{within}." if within else ""

    def take(self, name: str, default: Any = None) -> Any:
        return self._values.pop(name, default)

    def wrong(self, name: str, wanted: str) -> ApiError:
        return ApiError(400, f"{self._prefix}{name} must be {wanted}.", self._prefix + name)

    def flag(self, name: str) -> bool:
        if type(value := self.take(name, False)) is not bool:
            raise self.wrong(name, "true or false")
        return value

    def integer(self, name: str, low: int, high: int = _LARGEST_INTEGER) -> int | None:
        value = self.take(name)
        if type(value) is float and value.is_integer():
            value = int(value)
        if value is None or (type(value) is int and low <= value <= high):
            return value
        raise self.wrong(name, f"a whole number from {low} to {high}")

    def number(self, name: str, default: float) -> float:
        if (value := self.take(name)) is None:
            return default
        if type(value) not in (int, float) or not abs(value) < 1e300:
            raise self.wrong(name, "a finite number")
        return float(value)

    def refuse_the_rest(self) -> None:
        for key, value in self._values.items():
            name = self._prefix + key[:64]
            if value not in _HARMLESS.get(name, ()):
                raise ApiError(400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter")


def read_call(body: dict[str, Any], default_targets: Targets, *, chat: bool) -> Call:
    fields = _Fields(body)
    for label in _LABELS:
        fields.take(label)
    messages, prompts = (_messages(fields), []) if chat else ([], _prompts(fields))
    max_tokens = _chat_max_tokens(fields) if chat else fields.integer("max_tokens", 1)
    params = _sampling(fields, max_tokens or COMPLETION_MAX_TOKENS, _alternatives(fields, chat))
    n = fields.integer("n", 1, limits.MAX_N) or 1
    if n * len(prompts) > limits.MAX_SEQUENCES:
        raise ApiError(400, f"Prompts times n must be at most {limits.MAX_SEQUENCES}.", "prompt")
    stream = fields.flag("stream")
    options = _Fields(fields.take("stream_options", {}), "stream_options")
    include_usage = options.flag("include_usage")
    targets = Targets(
        _seconds(fields, "slo_ttft", default_targets.ttft), _seconds(fields, "slo_tpot", default_targets.tpot)
    )
    options.refuse_the_rest()
    fields.refuse_the_rest()
    return Call(messages, prompts, params, chat and max_tokens is None, n, stream, include_usage, targets)


def _seconds(fields: _Fields, name: str, default: float) -> float:
    if (seconds := fields.number(name, default)) <= 0:
        raise fields.wrong(name, "a number of seconds above 0")
    return seconds


def _chat_max_tokens(fields: _Fields) -> int | None:
    old, new = fields.integer("max_tokens", 1), fields.integer("max_completion_tokens", 1)
    if old and new and old != new:
        raise fields.wrong("max_tokens", "left out when max_completion_tokens is given")
    return new or old


def _alternatives(fields: _Fields, chat: bool) -> int | None:
    if not chat:
        return fields.integer("logprobs", 0, limits.MAX_ALTERNATIVES)
    count = fields.integer("top_logprobs", 0, limits.MAX_ALTERNATIVES)
    if fields.flag("logprobs"):
        return count or 0
    if count:
        raise fields.wrong("logprobs", "true when top_logprobs is given")
    return None


def _sampling(fields: _Fields, max_tokens: int, alternatives: int | None) -> SamplingParams:
    stop = fields.take("stop", [])
    stop = [stop] if isinstance(stop, str) else stop
    if not (
        isinstance(stop, list)
        and len(stop) <= limits.MAX_STOPS
        and all(isinstance(text, str) and 0 < len(text) <= limits.MAX_STOP_CHARS for text in stop)
    ):
        raise fields.wrong(
            "stop", f"up to {limits.MAX_STOPS} strings of 1 to {limits.MAX_STOP_CHARS} characters"
        )
    try:
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=fields.number("temperature", 1.0),
            top_k=max(0, fields.integer("top_k", -1) or 0),  # vLLM's clients send -1 for all
            top_p=fields.number("top_p", 1.0),
            seed=fields.integer("seed", -_LARGEST_INTEGER - 1),
            stop=tuple(stop),
            ignore_eos=fields.flag("ignore_eos"),
            frequency_penalty=fields.number("frequency_penalty", 0.0),
            presence_penalty=fields.number("presence_penalty", 0.0),
            repetition_penalty=fields.number("repetition_penalty", 1.0),
            logprobs=alternatives,
        )
    except InputError as error:
        raise ApiError(400, str(error), param=str(error).split()[0]) from None


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _prompts(fields: _Fields) -> list[str | list[int]]:
    prompt = fields.take("prompt")
    prompts = prompt if isinstance(prompt, list) and not _is_token_ids(prompt) else [prompt]
    if not all(one and (isinstance(one, str) or _is_token_ids(one)) for one in prompts):
        raise fields.wrong("prompt", "a string, a list of token ids, or a list of either, and not empty")
    return prompts


def _messages(fields: _Fields) -> list[dict[str, str]]:
    messages = fields.take("messages")
    if not isinstance(messages, list) or not 1 <= len(messages) <= limits.MAX_MESSAGES:
        raise fields.wrong("messages", f"a list of 1 to {limits.MAX_MESSAGES} messages")
    return [_message(_Fields(message, "messages")) for message in messages]


def _message(fields: _Fields) -> dict[str, str]:
    role, content, name = fields.take("role"), fields.take("content"), fields.take("name", "")
    if not isinstance(role, str) or role not in _ROLES:
        raise fields.wrong("role", f"one of {', '.join(_ROLES)}")
    if not isinstance(name, str):
        raise fields.wrong("name", "a string")
    fields.refuse_the_rest()
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise fields.wrong("content", "a string or a list of text parts; only text is supported")
    return {"role": _ROLES[role], "content": content} | ({"name": name} if name else {})


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
