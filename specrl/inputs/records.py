"""Telling a file's format from its content and its name, and reading it into records."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.binary import MAGICS, binary_records
from specrl.inputs.fields import Recogniser, Record, located, show
from specrl.inputs.json_records import json_records
from specrl.inputs.source import decode, read_bytes, split_lines
from specrl.inputs.tables import find_header, table_records, text_headers, text_rows

logger = logging.getLogger(__name__)

# Narrow enough that prompts such as "[INST] ..." and "{topic} in brief" stay plain text.
_JSON_START = re.compile(r'[\s\[]*+\{\s*+"|\s*+\[\s*+["\]]')
# Data copied from a web page or a chat may come inside one Markdown code block.
_FENCE = re.compile(r"(\s*+)```\w*+((?:\n(?!```).*+)*+\n)```\s*+")


def read_records(
    path: Path,
    recognises: Recogniser,
    advice: str,
    is_trace: Callable[[Sequence[Record]], bool] = lambda records: False,
    limit: int | None = None,
) -> list[Record]:
    """From one to `limit` records. `advice` is the remedy for a header that is not recognised."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    needs_head = limit is not None and limit <= limits.HEAD_ROWS and suffix in (".csv", ".tsv", ".jsonl")
    content, is_whole = read_bytes(path, limits.HEAD_BYTES if needs_head else limits.MAX_FILE_BYTES)
    most = f"{limits.MAX_RECORDS:,} records" if is_whole else f"{limits.MAX_FILE_BYTES:,} bytes"
    too_large = InputError(f"{path} has more than {most}. Use a part of it.")
    if not is_whole and (suffix == ".json" or content.startswith(MAGICS) or b"\n" not in content):
        raise too_large
    if content.startswith(MAGICS):
        parsed, num_lines = binary_records(path, content, recognises, advice), 0
    else:
        text = decode(path, content)
        text = text if is_whole else text[: text.rfind("\n") + 1]
        parsed, num_lines = _parse(path, suffix, text, recognises, advice), text.count("\n")
    records = list(islice(parsed, limit or limits.HEAD_ROWS))
    if not records:
        raise InputError(f"{path} is empty: it holds no records. Add at least one.")
    # Parsing millions of rows only to find them too many would take a minute.
    looks_huge = is_trace(records) and num_lines * len(records) / records[-1].line > limits.MAX_RECORDS
    if is_whole and not looks_huge and limit is None:
        records += islice(parsed, limits.MAX_RECORDS)
    if len(records) == limit or (is_whole and not looks_huge and len(records) <= limits.MAX_RECORDS):
        return records
    if not is_trace(records):
        raise too_large
    del records[limit or limits.HEAD_ROWS :]
    logger.warning(f"{path} is too long to read whole, so only its first {len(records):,} rows are read.")
    return records


def _parse(path: Path, suffix: str, text: str, recognises: Recogniser, advice: str) -> Iterator[Record]:
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1] + fenced[2]
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return json_records(path, text, recognises)
    is_table = suffix in (".csv", ".tsv")
    header = find_header(text_headers(text), recognises)
    if header is not None and (is_table or not header.could_be_prose):
        return table_records(path, text_rows(path, text, header), header)
    plain = (Record(number, line.strip()) for number, line in enumerate(split_lines(text), 1) if line.strip())
    if is_table and (first := next(plain, None)):
        cause = f"no known header at or below {show(first.value)}"
        raise InputError(located(path, first.line, f"{cause}. {advice}"))
    return plain
