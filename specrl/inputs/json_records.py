"""Records from JSON Lines, a JSON array, an object that wraps one, or indented objects in a row."""

import json
import re
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.fields import Recogniser, Record, RecordError, collect, fold
from specrl.inputs.source import check_record_length, located, split_lines

# Not strict: a tab typed inside a string means a tab.
_DECODER = json.JSONDecoder(object_pairs_hook=collect, strict=False)
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*[,:]?\s*")
_COMMENT_LINES = re.compile(r"(?:\s*+(?://|#).*+)*+")
_ARRAY_START = re.compile(r"\s*\[")


def json_records(path: Path, text: str, recognises: Recogniser) -> Iterator[Record]:
    text = _without_opening_comments(text)
    if _skip(_SPACE, text, 0) == len(text):
        return iter(())
    document = _Document(path, text)
    try:
        first, end = document.first_value()
    except InputError:
        if _ARRAY_START.match(text) or not _has_whole_object_line(text):
            raise
        return _line_records(path, text)  # only the first line is broken
    if end is None:
        return document.array_records()
    if _skip(_SPACE, text, end) == len(text):
        wrapped = _wrapped_list_name(first, recognises)
        return document.value_records() if wrapped is None else document.member_records(wrapped)
    spans_lines = "\n" in text[:end].lstrip()
    return document.value_records() if spans_lines else _line_records(path, text)


def parse_json(text: str) -> object:
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise RecordError(_explain(error)) from None
    if _is_too_deep(value):
        raise RecordError(_explain(RecursionError()))
    return value


def _without_opening_comments(text: str) -> str:
    """Keeps line numbers."""
    end = _skip(_COMMENT_LINES, text, 0)
    return "\n" * text.count("\n", 0, end) + text[end:] if end else text


def _line_records(path: Path, text: str) -> Iterator[Record]:
    for number, line in enumerate(split_lines(path, text), 1):
        if line.strip() and not line.lstrip().startswith(("//", "#")):
            try:
                yield Record(number, parse_json(line.rstrip().removesuffix(",")))
            except RecordError as error:
                yield Record(number, error=str(error))


class _Document:
    """Walks JSON that spans lines one record at a time, so that each record knows its line."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text
        self._start = _skip(_SPACE, text, 0)
        self._counted_to = 0
        self._line = 1

    def first_value(self) -> tuple[object, int | None]:
        """The first value and its end. The end is None for an array that is the whole document."""
        if self._text.startswith("[", self._start) and not self._is_array_per_line():
            return None, None
        return self._decode(self._start)

    def array_records(self) -> Iterator[Record]:
        end = yield from self._items(self._start)
        if end < len(self._text):
            raise self._error(json.JSONDecodeError("Text after the end of the array", self._text, end), end)

    def value_records(self) -> Iterator[Record]:
        position = self._start
        while position < len(self._text):
            record, end = self._record(position)
            yield record
            position = _skip(_SEPARATOR, self._text, end)

    def member_records(self, wanted: str) -> Iterator[Record]:
        """The items of the array under the name `wanted`. The object must be known to be valid."""
        position = _skip(_SPACE, self._text, self._start + 1)
        while True:
            name, end = self._decode(position)
            position = _skip(_SEPARATOR, self._text, end)
            if name == wanted:
                return self._items(position)
            position = _skip(_SEPARATOR, self._text, self._decode(position)[1])

    def _is_array_per_line(self) -> bool:
        line_end = self._text.find("\n", self._start)
        if line_end < 0 or not _ARRAY_START.match(self._text, line_end):
            return False
        return self._text[self._start : line_end].rstrip().endswith("]")

    def _items(self, opening: int) -> Generator[Record, None, int]:
        position = _skip(_SPACE, self._text, opening + 1)
        while not self._text.startswith("]", position):
            record, end = self._record(position)
            yield record
            position = _skip(_SPACE, self._text, end)
            if self._text.startswith(",", position):
                position = _skip(_SPACE, self._text, position + 1)
            elif not self._text.startswith("]", position):
                raise self._error(
                    json.JSONDecodeError("Expecting ',' or ']'", self._text, position), position
                )
        return _skip(_SPACE, self._text, position + 1)

    def _record(self, position: int) -> tuple[Record, int]:
        value, end = self._decode(position)
        # Counting on from the last record keeps the whole walk linear.
        self._line += self._text.count("\n", self._counted_to, position)
        self._counted_to = position
        check_record_length(self._path, self._line, end - position)
        if _is_too_deep(value):
            return Record(self._line, error=_explain(RecursionError())), end
        return Record(self._line, value), end

    def _decode(self, position: int) -> tuple[object, int]:
        try:
            return _DECODER.raw_decode(self._text, position)
        except (ValueError, RecursionError) as error:
            raise self._error(error, position) from None

    def _error(self, error: Exception, position: int) -> InputError:
        if isinstance(error, json.JSONDecodeError):
            position = error.pos
        return InputError(located(self._path, self._text.count("\n", 0, position) + 1, _explain(error)))


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _has_whole_object_line(text: str) -> bool:
    """Whether an unindented line near the top is an object by itself, as in JSON Lines."""
    for match in islice(re.finditer(r"(?m)^\{.*", text), limits.MAX_TITLE_LINES):
        try:
            parse_json(match.group())
        except RecordError:
            continue
        return True
    return False


def _wrapped_list_name(value: object, recognises: Recogniser) -> str | None:
    """The name of the one list in an object such as `{"version": 1, "data": [...]}`."""
    if not isinstance(value, dict) or recognises({fold(name) for name in value}):
        return None
    names: list[str] = [name for name, item in value.items() if isinstance(item, list)]
    if len(names) != 1:
        return None
    # A lone record's `"tags": ["a", "b"]` must not pass for a list of prompts.
    holds_records = any(isinstance(item, dict) for item in value[names[0]])
    return names[0] if holds_records or fold(names[0]) in ("prompts", "questions", "data") else None


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(limits.MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"JSON nested more than {limits.MAX_NESTING} deep. Flatten or remove this record."
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at")
        return f"invalid JSON ({cause} at column {error.colno}). Repair or remove this record."
    return "a number with thousands of digits. Repair or remove this record."
