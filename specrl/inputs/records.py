"""Telling a file's format from its content and its name, and reading it into records."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.fields import Recogniser, Record, show
from specrl.inputs.json_records import json_records
from specrl.inputs.source import located, read_text, split_lines
from specrl.inputs.tables import find_header, table_records

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
# Narrow enough that prompts such as "[INST] ..." and "{topic} in brief" stay plain text.
_JSON_START = re.compile(r'[\s\[]*+\{\s*+"|\s*+\[\s*+["\]]')
_OPENING_FENCE = re.compile(r"\s*+```\w*+(?=\n)")


def read_records(path: Path, recognises: Recogniser, header_advice: str) -> list[Record]:
    """At least one record. `header_advice` is the remedy for a table whose header is not recognised."""
    text = _without_fence(read_text(path))
    parsed = _parse(path, text, recognises, header_advice) if text and not text.isspace() else iter(())
    records = list(islice(parsed, limits.MAX_RECORDS + 1))
    if not records:
        raise InputError(f"{path} is empty: it holds no records. Add at least one.")
    if len(records) > limits.MAX_RECORDS:
        raise InputError(f"{path} has more than {limits.MAX_RECORDS:,} records. Use a part of it.")
    return records


def _without_fence(text: str) -> str:
    """Data copied from a web page or a chat may come inside one Markdown code block. Keeps line numbers."""
    opening = _OPENING_FENCE.match(text)
    if opening is None or text.count("\n```", opening.end()) != 1 or not text.rstrip().endswith("\n```"):
        return text
    return "\n" * opening.group().count("\n") + text[opening.end() : text.rindex("```")]


def _parse(path: Path, text: str, recognises: Recogniser, header_advice: str) -> Iterator[Record]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return json_records(path, text, recognises)
    header = find_header(path, text, recognises)
    if header is not None and (suffix in _TABLE_SUFFIXES or not header.could_be_prose):
        return table_records(path, text, header)
    lines = enumerate(split_lines(path, text), 1)
    plain = (Record(number, line.strip()) for number, line in lines if line.strip())
    if suffix in _TABLE_SUFFIXES:
        first = next(plain)
        message = f"no known header at or below {show(first.value)}. {header_advice}"
        raise InputError(located(path, first.line, message))
    return plain
