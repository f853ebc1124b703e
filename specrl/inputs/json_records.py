"""Records from JSON Lines, a JSON array, indented objects in a row, or one object that holds them all."""

import json
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.fields import Recogniser, Record, collect, fold, located
from specrl.inputs.frames import frame_rows
from specrl.inputs.source import split_lines

# Not strict: a tab typed inside a string means a tab.
_DECODER = json.JSONDecoder(object_pairs_hook=collect, strict=False)
_SEPARATOR = re.compile(r"\s*[,:]?\s*")
_COMMENT_LINES = re.compile(r"(?:\s*+(?://|#).*+)*+")
_ARRAY_PER_LINE = re.compile(r"\[.*\][^\S\n]*\n\s*\[")


def json_records(path: Path, text: str, recognises: Recogniser) -> Iterator[Record]:
    text = _COMMENT_LINES.sub(lambda comments: "\n" * comments[0].count("\n"), text, count=1).rstrip()
    start = len(text) - len(text.lstrip())
    try:
        if text.startswith("[", start) and not _ARRAY_PER_LINE.match(text, start):
            yield from (record for _, record in _walk(text, start + 1, closing="]"))
        elif _is_json_lines(text, start):
            for number, line in enumerate(split_lines(text), 1):
                if line.strip() and not line.lstrip().startswith(("//", "#")):
                    yield _line_record(number, line)
        else:
            records = [record for _, record in _walk(text, start, closing="")]
            yield from _unwrap(text, start, records[0], recognises) if len(records) == 1 else records
    except (ValueError, RecursionError) as error:
        raise InputError(located(path, getattr(error, "lineno", 1), _explain(error))) from None


def _is_json_lines(text: str, start: int) -> bool:
    try:
        end = _DECODER.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        # Only the first line is broken, if an unindented one near it is an object by itself.
        lines = islice(re.finditer(r"(?m)^\{.*", text), limits.MAX_TITLE_LINES)
        return any(_line_record(0, line[0]).error is None for line in lines)
    return end < len(text) and "\n" not in text[start:end]


def _line_record(number: int, line: str) -> Record:
    try:
        return Record(number, _DECODER.decode(line.rstrip().removesuffix(",")))
    except (ValueError, RecursionError) as error:
        return Record(number, error=_explain(error))


def _walk(text: str, position: int, closing: str | None) -> Iterator[tuple[int, Record]]:
    """Values in a row, one at a time so that each knows its line. Only `closing` may follow them."""
    line, counted_to = 1, 0
    while gap := _SEPARATOR.match(text, position):
        start = gap.end()
        if text[start : start + 1] in "]}":
            break
        value, position = _DECODER.raw_decode(text, start)
        line += text.count("\n", counted_to, start)
        counted_to = start
        yield start, Record(line, value)
    if closing is not None and text[start:] != closing:
        raise json.JSONDecodeError("Brackets do not match", text, start)


def _unwrap(text: str, start: int, only: Record, recognises: Recogniser) -> list[Record]:
    """A lone object may be a data frame, a wrapper such as `{"version": 1, "data": [...]}`, or a record."""
    if not isinstance(only.value, dict):
        return [only]
    if (rows := frame_rows(only.value, recognises)) is not None:
        return [Record(number, row) for number, row in enumerate(rows, 1)]
    lists = [name for name, item in only.value.items() if isinstance(item, list)]
    if len(lists) != 1 or recognises(set(map(fold, only.value))):
        return [only]
    # A lone record's `"tags": ["a", "b"]` must not pass for a list of prompts.
    holds_records = any(isinstance(item, dict) for item in only.value[lists[0]])
    if not holds_records and fold(lists[0]) not in ("prompts", "questions", "data"):
        return [only]
    members = islice(pairwise(_walk(text, start + 1, closing=None)), 0, None, 2)
    opening = next(position for (_, name), (position, _) in members if name.value == lists[0])
    records = [record for _, record in _walk(text, opening + 1, closing=None)]
    # What stands beside the list, such as a system message, holds for every record in it.
    if not (shared := {name: item for name, item in only.value.items() if name != lists[0]}):
        return records
    return [
        Record(each.line, shared | (each.value if isinstance(each.value, dict) else {"prompt": each.value}))
        for each in records
    ]


def _explain(error: Exception) -> str:
    cause = "nested too deep" if isinstance(error, RecursionError) else "a number with thousands of digits"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return f"invalid JSON ({cause}). Repair or remove this record."
