"""A request's JSON body, checked. Every parameter is used, known to be harmless, or refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from specrl.engine.errors import InputError
from specrl.engine.requests import SamplingParams
from specrl.engine.structured import StructuredOutputsParams
from specrl.inputs.neutral_values import NEUTRAL_VALUES
from specrl.server import limits
from specrl.server.errors import ApiError

# Whatever their values, these cannot change an answer.
_IGNORED = {"model", "metadata", "request_id", "store", "service_tier"}
_IGNORED |= {"prompt_cache_retention", "prediction", "priority"}


def _as_whole(value: object) -> object:
    return int(value) if type(value) is float and value.is_integer() else value


def _as_stops(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    is_one = not isinstance(value, list) or all(type(item) is int for item in value)
    return [value] if is_one else value


def _as_text(value: object) -> object:
    if not isinstance(value, list):
        return value
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in value)


def _as_arguments(value: object) -> object:
    """OpenAI's are JSON text, and chat templates want the object."""
    try:
        return json.loads(value or "{}") if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


Whole = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_as_whole)]
Alternatives = Annotated[Whole, Field(ge=0, le=limits.MAX_ALTERNATIVES)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARS)]
Prompt = Annotated[str | list[int], Field(min_length=1)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Function(_Object):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    @model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        if self.parameters.get("type", "object") != "object":
            raise ValueError('its parameters must have the type "object"')
        return self


class Tool(_Object):
    type: Literal["function"]
    function: Function


class _Called(_Object):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_as_arguments)]


class ToolCall(_Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _Schema(_Object):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class Structure(_Object):
    """vLLM's `structured_outputs`."""

    model_config = ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Message(_Object):
    """A chat message. Unknown keys are ignored, since clients send answers back with all of their keys."""

    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda r: "system" if r == "developer" else r),
    ]
    content: Annotated[str, BeforeValidator(_as_text)] = ""
    name: str = ""
    reasoning_content: str = ""  # some templates show it
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    function_call: None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and not self.tool_calls and self.role != "tool":
            raise ValueError("a message needs content or tool_calls")
        return self

    def for_template(self) -> dict[str, Any]:
        return {key: value for key, value in self.model_dump().items() if value or key == "content"}


class Call(_Object):
    """The parameters common to completions and chat. SamplingParams validates the sampling ranges."""

    model_config = ConfigDict(extra="allow")
    prompt_name: ClassVar[str]

    max_tokens: Whole | None = None
    min_tokens: Whole = 0
    temperature: float = 1.0
    top_k: Annotated[Whole, Field(ge=-1)] = 0  # vLLM's clients send -1 for all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: Whole | None = None
    stop: Annotated[list[Stop], Field(max_length=limits.MAX_STOPS), BeforeValidator(_as_stops)] = []
    stop_token_ids: list[Whole] = Field([], max_length=limits.MAX_STOP_TOKENS)
    logit_bias: dict[Annotated[int, Field(strict=False)], float] = {}
    ignore_eos: bool = False
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    n: Annotated[Whole, Field(ge=1, le=limits.MAX_N)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Structure | None = None
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    slo_ttft: float | None = Field(None, gt=0)  # seconds
    slo_tpot: float | None = Field(None, gt=0)
    # These tell clients apart. OpenAI has split `user` into the last two.
    cache_salt: str | None = Field(None, min_length=1)
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @classmethod
    def read(cls, body: object) -> Self:
        try:
            call = cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(
                part for part in first["loc"][:3] if isinstance(part, str) and part.isidentifier()
            )
            raise ApiError(400, f"{name[:64] or 'The body'} is wrong. {first['msg']}.", name[:64]) from None
        for name, value in (call.model_extra or {}).items():
            if name not in _IGNORED and value not in NEUTRAL_VALUES.get(name, ()):
                message = f"{name[:64]} is not supported. Leave it out."
                raise ApiError(400, message, name[:64], "unsupported_parameter")
        return call

    @property
    def has_structure(self) -> bool:
        return bool(self.structured_outputs) or self.response_format.type != "text"

    def structure(self) -> StructuredOutputsParams | None:
        kind, schema = self.response_format.type, self.response_format.json_schema
        if self.structured_outputs and kind != "text":
            raise ApiError(400, "Give response_format or structured_outputs, not both.", "response_format")
        if (kind == "json_schema") != bool(schema):
            message = 'response_format needs json_schema.schema with the type "json_schema", and only then.'
            raise ApiError(400, message, "response_format")
        if self.structured_outputs:
            return StructuredOutputsParams(**self.structured_outputs.model_dump(by_alias=True))
        if schema:
            return StructuredOutputsParams(json=schema.content)
        return StructuredOutputsParams(json_object=True) if kind == "json_object" else None

    def _sampling(self, **own: Any) -> SamplingParams:
        shared = self.model_dump(include=Call.model_fields.keys() & SamplingParams.__dataclass_fields__)
        shared |= {"top_k": max(0, self.top_k), "structured_outputs": None}
        try:
            return SamplingParams(**shared | own)
        except InputError as error:
            raise ApiError(400, str(error), param=str(error).split()[0]) from None


class CompletionCall(Call):
    prompt_name = "prompt"

    prompt: Annotated[list[Prompt], BeforeValidator(_as_prompts)]
    max_tokens: Whole = 16  # OpenAI's default
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def sampling(self) -> SamplingParams:
        if self.n * len(self.prompt) > limits.MAX_SEQUENCES:
            raise ApiError(400, f"Prompts times n must be at most {limits.MAX_SEQUENCES}.", "prompt")
        return self._sampling(
            max_tokens=self.max_tokens or int(self.echo),  # a prompt's scores come with its first token
            logprobs=self.logprobs,
            prompt_logprobs=self.echo and self.logprobs is not None,
        )


class ChatCall(Call):
    prompt_name = "messages"

    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    max_completion_tokens: Annotated[Whole, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    @property
    def starts_answer(self) -> bool:
        if self.add_generation_prompt and self.continue_final_message:
            message = "Give add_generation_prompt or continue_final_message, not both."
            raise ApiError(400, message, "continue_final_message")
        return self.add_generation_prompt is not False and not self.continue_final_message

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable_functions(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            functions = [one for one in functions if one.name == self.tool_choice.function.name]
        if self.must_call and not functions:
            raise ApiError(
                400, "tool_choice asks for a function that is not in tools. Add it.", "tool_choice"
            )
        return functions

    @property
    def may_repeat_calls(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)

    @property
    def is_constrained(self) -> bool:
        """As at OpenAI, a call that the model is free to make follows its schema only if that is strict."""
        return self.has_structure or self.must_call or any(one.strict for one in self.callable_functions)

    def sampling(self, room: int) -> SamplingParams:
        """Without a limit, the answer may take `room` tokens."""
        given = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(given) > 1:
            raise ApiError(400, "Give max_tokens or max_completion_tokens, not both.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "logprobs must be true when top_logprobs is given.", "logprobs")
        return self._sampling(
            max_tokens=given.pop() if given else max(1, room),
            logprobs=self.top_logprobs if self.logprobs else None,
        )
