"""Telling a file's format from its content and its name, and reading it into records."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs.binary import MAGICS, WORKBOOKS, binary_records
from specrl.inputs.fields import Recogniser, Record, located, show
from specrl.inputs.json_records import json_records
from specrl.inputs.source import decode, read_bytes, split_lines, tidy_lines
from specrl.inputs.tables import find_header, holds_table, table_records, text_headers, text_rows

# Narrow enough that prompts such as "[INST] ..." and "{topic} in brief" stay plain text.
_JSON_START = re.compile(r'[\s\[]*+\{\s*+"|\s*+\[\s*+["\]]')
# Data copied from a web page or a chat may come inside one Markdown code block.
_FENCE = re.compile(r"(\s*+)```\w*+((?:\n(?!```).*+)*+\n)```\s*+")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(
    path: Path, recognises: Recogniser, advice: str, sheet: str | None = None
) -> Iterator[Record]:
    """At least one record. `advice` is the remedy for a header that is not recognised."""
    content = read_bytes(path)
    if sheet is not None and not content.startswith(WORKBOOKS):
        raise InputError(f"{path} is not a workbook, so it has no sheets. Leave out --sheet.")
    if content.startswith(MAGICS):
        records = binary_records(path, content, recognises, advice, sheet)
    else:
        records = _parse(path, tidy_lines(path, decode(content)), recognises, advice)
    if (first := next(records, None)) is None:
        raise InputError(f"{path} is empty: it holds no records. Add at least one.")
    return chain([first], records)


def _parse(path: Path, text: str, recognises: Recogniser, advice: str) -> Iterator[Record]:
    suffix = suffix_of(path)
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1] + fenced[2]
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return json_records(path, text, recognises)
    is_table = suffix in (".csv", ".tsv")
    header = find_header(text_headers(text), recognises)
    if header is not None and (is_table or holds_table(path, text, header)):
        return table_records(path, text_rows(path, text, header), header)
    plain = (Record(number, line.strip()) for number, line in enumerate(split_lines(text), 1) if line.strip())
    if is_table and (first := next(plain, None)):
        cause = f"no known header at or below {show(first.value)}"
        raise InputError(located(path, first.line, f"{cause}. {advice}"))
    return plain
