"""What goes into an engine, and what comes out."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Literal, NamedTuple

from specrl.engine.errors import ContextLengthError, InputError
from specrl.engine.recording.recordings import Recording
from specrl.engine.structured import StructuredOutputsParams

FinishReason = Literal["stop", "length"]


def _is_token_id(value: object) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) < 2**31


@dataclass(frozen=True)
class SamplingParams:
    """How to turn logits into text. The defaults are greedy."""

    max_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None  # report each token's log-probability, with this many alternatives
    min_p: float = 0.0  # of the likeliest token's probability
    min_tokens: int = 0  # before which nothing but max_tokens ends the text
    stop_token_ids: tuple[int, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    prompt_logprobs: bool = False  # report `logprobs` for the prompt's tokens too
    n: int = 1  # samples of each prompt; `samples_of` makes a request of each
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True  # in the text

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        checks = {
            "n": (isinstance(self.n, Integral) and self.n >= 1, "a whole number from 1"),
            "structured_outputs": (
                isinstance(self.structured_outputs, StructuredOutputsParams | None),
                "a StructuredOutputsParams",
            ),
            "max_tokens": (self.max_tokens >= 1, "at least 1"),
            "temperature": (0 <= self.temperature <= 100, "from 0 to 100"),
            "top_k": (self.top_k >= 0, "0 (off) or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "stop": (all(self.stop), "strings that are not empty"),
            "frequency_penalty": (-2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            "presence_penalty": (-2 <= self.presence_penalty <= 2, "from -2 to 2"),
            "repetition_penalty": (0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            "logprobs": (0 <= (self.logprobs or 0) <= 20, "from 0 to 20"),
            "prompt_logprobs": (self.logprobs is not None or not self.prompt_logprobs, "given with logprobs"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "min_tokens": (0 <= self.min_tokens <= self.max_tokens, "from 0 to max_tokens"),
            "stop_token_ids": (all(map(_is_token_id, self.stop_token_ids)), "token ids"),
            "logit_bias": (
                all(_is_token_id(token) and abs(bias) <= 100 for token, bias in self.logit_bias.items()),
                "token ids, each with a bias from -100 to 100",
            ),
        }
        for name, (holds, wanted) in checks.items():
            if not holds:
                raise InputError(f"{name} must be {wanted}, not {reprlib.repr(getattr(self, name))}.")

        for name in ("min_tokens", "ignore_eos") if self.structured_outputs else ():
            if getattr(self, name):
                raise InputError(
                    f"{name} cannot go with a schema or grammar, which ends the text. Leave it out."
                )

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less could overflow the logits

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True, eq=False)
class Group:
    """The samples of one prompt. It is read once, and they draft from one another."""

    size: int


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    params: SamplingParams = field(default_factory=SamplingParams)
    choice: int = 0  # which of several samples with one seed
    arrival: float | None = None  # on the engine's clock; None for the moment it is submitted
    slo_ttft: float = math.inf  # seconds to the first token
    slo_tpot: float = math.inf  # mean seconds for each later token
    recording: Recording | None = None  # what the simulator replays
    ends_after: int | None = None  # tokens, in the simulator: an end of text that controllers cannot foresee
    original_prompt: tuple[int, ...] | None = None  # what a load cut or repeated to make this one
    cache_salt: str = ""  # nothing that a request leaves behind speeds up one with another salt
    group: Group | None = None
    in_job: bool = False  # its caller waits for the last answer of many, so the objective is makespan


def samples_of(request: Request) -> list[Request]:
    if (count := request.params.n) == 1:
        return [request]
    params, group = replace(request.params, n=1), Group(count)
    return [replace(request, params=params, choice=choice, group=group) for choice in range(count)]


def check_request(request: Request, max_model_len: int, vocab_size: int) -> None:
    prompt_ids, params = request.prompt_ids, request.params
    if not len(prompt_ids):
        raise InputError("The prompt is empty. Give it some text.")
    if len(prompt_ids) >= max_model_len:
        raise ContextLengthError(
            f"The prompt is too long: {len(prompt_ids)} tokens, and the context holds {max_model_len} "
            "with the answer. Shorten it, or raise --max-model-len if the model allows."
        )
    if params.n > 1:
        raise InputError("n is only for LLM.generate and the server. Leave it out, and repeat the prompts.")
    if min(prompt_ids) < 0 or max(prompt_ids) >= vocab_size:
        raise InputError(
            "The prompt has a token id outside the model's vocabulary. Use the model's tokenizer."
        )
    for name in ("logit_bias", "stop_token_ids"):
        if max(getattr(params, name), default=0) >= vocab_size:
            raise InputError(f"{name} has an id past the model's {vocab_size} tokens. Use its tokenizer.")
    if params.min_tokens and 2 * len(params.stop_token_ids) > vocab_size:
        raise InputError("stop_token_ids leaves too few tokens to reach min_tokens with. Give fewer.")


class TokenLogprobs(NamedTuple):
    """From the target's own logits, before penalties and temperature."""

    logprob: float
    top: list[tuple[int, float]]


class Output(NamedTuple):
    """What one step added to one request."""

    id: int
    token_ids: list[int]
    text: str = ""  # held back while it might begin a stop string or end in half a character
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first; from the prompt's second token on
