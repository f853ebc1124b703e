"""Splits an answer into reasoning, content and tool calls, the same whole as in chunks."""

import json
import re
import uuid
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from specrl.server.parameters import ChatCall

Json = dict[str, Any]
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_AT_MARKERS = re.compile("(?=<)|(?<=>)")


class MessageParser:
    """A call is sent once it is whole. One that is malformed or cut off is content, as is all after it."""

    def __init__(self, template: Json, prefix: str, call: ChatCall) -> None:
        tools: list[Any] = [tool.model_dump() for tool in call.tools]
        self._parser: ResponseParser | None = ResponseParser(template, prefix, tools=tools)
        self._most_calls = None if call.may_repeat_calls else 1
        self._takes_calls = bool(call.callable_functions)
        self._unsent = ""  # as it was written, since the last text or call that was given out
        self._is_at_start = False  # of what follows reasoning or a call, whose blank lines are the format's
        self.num_calls = 0

    def delta(self, text: str, is_last: bool) -> Json:
        news: Json = {"content": ""}
        # In pieces, so that a malformed call takes nothing before it along.
        for piece in [*_AT_MARKERS.split(text), *[None] * is_last]:
            self._unsent += piece or ""
            try:
                if self._parser:
                    self._take(
                        self._parser.finalize()[1] if piece is None else self._parser.feed(piece), news
                    )
            except (ValueError, LookupError, TypeError, RecursionError):
                self._parser = None
            if not self._parser:
                news["content"], self._unsent = news["content"] + self._unsent, ""
        if "reasoning" in news:  # clients know it by either name
            news["reasoning_content"] = news["reasoning"]
        return news

    def _take(self, events: list[Json], news: Json) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if field == "tool_calls" and kind == "region_close":
                value = event["value"]
                for one in value if isinstance(value, list) else [value]:
                    self._add_call(one["function"], news)
                self._unsent, self._is_at_start = "", True
            elif field in _REASONING_FIELDS and kind == "region_close":
                self._unsent, self._is_at_start = "", True
            elif field in ("content", *_REASONING_FIELDS) and kind == "region_chunk":
                name = "content" if field == "content" else "reasoning"
                text = event["text"].lstrip() if self._is_at_start else event["text"]
                news[name] = news.get(name, "") + text
                self._is_at_start &= not text
                if event["text"]:  # the parser may be holding back what follows it
                    self._unsent = self._unsent.partition(event["text"])[2]

    def _add_call(self, function: Json, news: Json) -> None:
        name, arguments = function["name"], function.get("arguments", {})
        if not (self._takes_calls and isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("not a call")
        if self.num_calls != self._most_calls:
            called = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            made = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": called}
            news.setdefault("tool_calls", []).append({"index": self.num_calls, **made})
            self.num_calls += 1
