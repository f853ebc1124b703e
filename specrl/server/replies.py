"""The JSON of answers, whole and in chunks, for both APIs."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from specrl.engine.requests import Output, Request
from specrl.server.message_parser import MessageParser
from specrl.server.parameters import Call, ChatCall, CompletionCall
from specrl.server.spelling import Spelling

Json = dict[str, Any]
Pieces = Iterable[tuple[int, Output]]  # each with the index of its choice
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Reply(ABC):
    """One call's answer. Give it every piece once, in order."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, call: Call, requests: list[Request], model: str, spell: Callable[[int], Spelling]
    ) -> None:
        self._call, self.requests, self._spell = call, requests, spell
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": model}
        self._prompt_tokens = sum(len(request.prompt_ids) for request in requests[:: call.n])
        self._delivered: Counter[int] = Counter()  # tokens, by choice
        self._offsets: Counter[int] = Counter()  # characters of those tokens, when they are spelled

    def whole(self, pieces: Pieces) -> Json:
        choices = list(self._choices(pieces))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, pieces: Pieces) -> list[Json]:
        is_running = self._call.stream_options.continuous_usage_stats
        return [self._chunk([one], self._usage() if is_running else None) for one in self._choices(pieces)]

    def closing_chunks(self) -> list[Json]:
        return [self._chunk([], self._usage())] if self._call.stream_options.include_usage else []

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if usage or self._call.stream_options.include_usage else chunk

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
            news = Output(
                index,
                [token for output in outputs for token in output.token_ids],
                "".join(output.text for output in outputs),
                [entry for output in outputs for entry in output.logprobs or ()],
                outputs[-1].finish_reason,
                outputs[0].prompt_logprobs,
            )
            if self._call.max_tokens == 0:  # only the prompt is wanted
                news = news._replace(token_ids=[], text="", logprobs=[], finish_reason="length")
            content = self._content(news, self.requests[index], is_first=index not in self._delivered)
            self._delivered[index] += len(news.token_ids)
            ids = {"token_ids": news.token_ids} if self._call.return_token_ids else {}
            yield {"index": index, "logprobs": None, "finish_reason": news.finish_reason, **content, **ids}

    @abstractmethod
    def _content(self, news: Output, request: Request, is_first: bool) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    _call: CompletionCall

    def _content(self, news: Output, request: Request, is_first: bool) -> Json:
        echoed = list(request.prompt_ids) if is_first and self._call.echo else []
        prompt = self._call.prompt[news.id // self._call.n] if echoed else ""
        if not isinstance(prompt, str):
            prompt = b"".join(self._spell(token).utf8 for token in prompt).decode(errors="replace")
        content: Json = {"text": prompt + news.text}
        if is_first and self._call.return_token_ids:
            content["prompt_token_ids"] = request.prompt_ids
        if request.params.logprobs is None:
            return content
        # The tokenizer may have put a special token or a space before the prompt's text.
        self._offsets[news.id] += len(prompt) - sum(map(self._characters, echoed))
        tokens, offsets = echoed + news.token_ids, []
        for token in tokens:
            offsets.append(max(0, self._offsets[news.id]))
            self._offsets[news.id] += self._characters(token)
        unscored = [None] if echoed else []  # nothing comes before a prompt's first token
        entries = [*(news.prompt_logprobs or ()), *(news.logprobs or ())]
        tops = [  # this API always lists the chosen token
            self._by_spelling([*entry.top, (token, entry.logprob)])
            for token, entry in zip(tokens[len(unscored) :], entries, strict=True)
        ]
        logprobs = {
            "tokens": [self._spell(token).text for token in tokens],
            "token_logprobs": [*unscored, *(_finite(entry.logprob) for entry in entries)],
            "top_logprobs": [*unscored, *tops],
            "text_offset": offsets,
        }
        return content | {"logprobs": logprobs}

    def _by_spelling(self, logprobs: list[tuple[int, float]]) -> dict[str, float]:
        """Log-probabilities by token text. Of tokens with the same text, the likeliest is kept."""
        top: dict[str, float] = {}
        for token, logprob in logprobs:
            text = self._spell(token).text
            top[text] = max(_finite(logprob), top.get(text, LOWEST_LOGPROB))
        return top

    def _characters(self, token: int) -> int:
        """The number of UTF-8 characters that start in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._spell(token).utf8)


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        call: ChatCall,
        requests: list[Request],
        model: str,
        spell: Callable[[int], Spelling],
        parsers: list[MessageParser | None],
    ) -> None:
        super().__init__(call, requests, model, spell)
        self._parsers = parsers
        self._once = {"prompt_token_ids": requests[0].prompt_ids} if call.return_token_ids else {}

    def whole(self, pieces: Pieces) -> Json:
        return super().whole(pieces) | self._once

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        once, self._once = self._once, {}
        return super()._chunk(choices, usage) | once

    def _content(self, news: Output, request: Request, is_first: bool) -> Json:
        parser, content = self._parsers[news.id], Json()
        message: Json = (
            parser.delta(news.text, bool(news.finish_reason)) if parser else {"content": news.text}
        )
        if parser and parser.num_calls and news.finish_reason == "stop":
            content["finish_reason"] = "tool_calls"
        if "tool_calls" in message:
            message["content"] = message["content"] or None
            for call in () if self._call.stream else message["tool_calls"]:
                del call["index"]
        role = {"role": "assistant"} if is_first else {}
        content = content | {"delta" if self._call.stream else "message": role | message}
        if request.params.logprobs is None:
            return content
        entries = [
            self._entry(token, entry.logprob) | {"top_logprobs": [self._entry(*one) for one in entry.top]}
            for token, entry in zip(news.token_ids, news.logprobs or (), strict=True)
        ]
        return content | {"logprobs": {"content": entries}}

    def _entry(self, token: int, logprob: float) -> Json:
        text, utf8 = self._spell(token)
        return {"token": text, "logprob": _finite(logprob), "bytes": list(utf8)}


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
