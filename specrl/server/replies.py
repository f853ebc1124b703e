"""The JSON of answers, whole and in chunks, for both APIs."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from specrl.engine.requests import Output, TokenLogprobs
from specrl.server.parameters import Call
from specrl.server.spelling import Spelling

Json = dict[str, Any]
Pieces = Iterable[tuple[int, Output]]  # each with the index of its choice
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Reply(ABC):
    """One call's answer. Give it every piece once, in order."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, call: Call, model: str, prompt_tokens: int, spell: Callable[[int], Spelling]) -> None:
        self._call = call
        self._spell = spell
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens
        self._delivered: Counter[int] = Counter()  # tokens, by choice
        self._offsets: Counter[int] = Counter()  # characters of those tokens, when they are spelled

    def whole(self, pieces: Pieces) -> Json:
        choices = list(self._choices(pieces))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, pieces: Pieces) -> list[Json]:
        return [self._chunk([choice], None) for choice in self._choices(pieces)]

    def closing_chunks(self) -> list[Json]:
        return [self._chunk([], self._usage())] if self._call.include_usage else []

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._call.include_usage else chunk

    def _usage(self) -> Json:
        completion_tokens = self._delivered.total()
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
        }

    def _choices(self, pieces: Pieces) -> Iterator[Json]:
        """All that is new for each choice, as one entry."""
        grouped: dict[int, list[Output]] = {}
        for index, output in pieces:
            grouped.setdefault(index, []).append(output)
        for index, outputs in sorted(grouped.items()):
            tokens = [token for output in outputs for token in output.token_ids]
            entries = [entry for output in outputs for entry in output.logprobs or ()]
            wants_logprobs = self._call.params.logprobs is not None
            yield {
                "index": index,
                **self._content(index, "".join(output.text for output in outputs)),
                "logprobs": self._logprobs(index, tokens, entries) if wants_logprobs else None,
                "finish_reason": outputs[-1].finish_reason,
            }
            self._delivered[index] += len(tokens)

    @abstractmethod
    def _content(self, index: int, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: list[int], entries: list[TokenLogprobs]) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, index: int, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, tokens: list[int], entries: list[TokenLogprobs]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # A character counts at its first byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._spell(token).utf8)
        return {
            "tokens": [self._spell(token).text for token in tokens],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [  # this API always lists the chosen token
                {self._spell(one).text: _finite(value) for one, value in [*entry.top, (token, entry.logprob)]}
                for token, entry in zip(tokens, entries, strict=True)
            ],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, index: int, text: str) -> Json:
        role = {} if index in self._delivered else {"role": "assistant"}
        return {"delta" if self._call.stream else "message": role | {"content": text}}

    def _logprobs(self, index: int, tokens: list[int], entries: list[TokenLogprobs]) -> Json:
        content = [
            self._entry(token, entry.logprob) | {"top_logprobs": [self._entry(*one) for one in entry.top]}
            for token, entry in zip(tokens, entries, strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        text, utf8 = self._spell(token)
        return {"token": text, "logprob": _finite(logprob), "bytes": list(utf8)}


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
