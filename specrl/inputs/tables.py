"""Records from CSV and TSV, and from the rows of a workbook."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.fields import Recogniser, Record, collect, fold, located, show
from specrl.inputs.source import split_lines

logger = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # the line it starts on, and its cells

# Text never holds a NUL, so with that a table of one column keeps the commas in its unquoted rows.
_DELIMITERS = "\0,;\t|"
_MAX_HEADER_CHARS = 2**16
_NAME = re.compile(r"(?:Unnamed: \d+|[\w ()\[\]/#%.-]{0,40})")  # the first is pandas' for a column with none


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str = ","
    is_spaced: bool = False

    @property
    def could_be_prose(self) -> bool:
        """Whether the line could be a prompt: `Question, then: why?` or `Text`, but not `id,question`."""
        return self.is_spaced or sum(map(bool, self.names)) < 2

    @property
    def has_only_names(self) -> bool:
        """Whether every cell looks like a column name. False of `Text|Image: which is better?`."""
        return all(map(_NAME.fullmatch, self.names))


def text_headers(text: str) -> Iterator[Header]:
    """Each line near the top under each delimiter, with the most cells first."""
    for number, line in enumerate(islice(split_lines(text), limits.MAX_TITLE_LINES + 1), 1):
        readings = []
        for mark in _DELIMITERS if len(line) <= _MAX_HEADER_CHARS else "":
            cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
            readings.append(Header(number, [cell.strip() for cell in cells], mark, f"{mark} " in line))
        yield from sorted(readings, key=lambda header: -len(header.names))


def find_header(candidates: Iterable[Header], recognises: Recogniser) -> Header | None:
    """The first candidate header that names the wanted columns."""
    headers = (header for header in candidates if recognises(set(map(fold, header.names))))
    first = next(headers, None)
    if first is not None and sum(map(bool, first.names)) == 1:
        following = next((header for header in headers if header.line > first.line), None)
        if following is not None and following.has_only_names and not following.could_be_prose:
            return following  # the first was a title that happens to be a column's name
    return first


def holds_table(path: Path, text: str, header: Header) -> bool:
    """Whether a file with no telling extension is a table. Otherwise its apparent header is a prompt."""
    if header.could_be_prose:
        return False
    lines = split_lines(text)
    has_title = any(map(fold, list(islice(lines, header.line))[:-1]))
    _allow_long_cells()
    try:
        rows = list(
            islice(filter(any, csv.reader(lines, delimiter=header.delimiter)), limits.MAX_TITLE_LINES)
        )
    except csv.Error:  # a quote that never closes
        return False
    # In prose, a space follows a comma.
    fits = [len(row) > 1 and not any(cell.startswith(" ") for cell in row[1:]) for row in rows]
    if not any(fits) or not (all(fits) or header.has_only_names):
        return False
    # A spreadsheet's own text format has tabs, and may have a title.
    if header.has_only_names and (header.delimiter == "\t" or (all(fits) and not has_title)):
        return True
    remedy = "End the file's name in .csv if it is a table, or save the prompts as JSON Lines."
    raise InputError(located(path, header.line, f"this could be a table's header or a prompt. {remedy}"))


def _allow_long_cells() -> None:
    """The csv module has only a process-wide limit, and its default is below a long prompt."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_TEXT_CHARS))


def text_rows(path: Path, text: str, header: Header) -> Iterator[Row]:
    lines = split_lines(text)
    yield from enumerate(([title] for title in islice(lines, header.line)), 1)
    _allow_long_cells()
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in rows:
            yield line, cells
            line = header.line + rows.line_num + 1
    except csv.Error as error:
        # After a stray quote there is no telling where the next row starts.
        message = f"broken quoting ({error}). Close the quoted cell, and double any quote inside it."
        raise InputError(located(path, line, message)) from None


def table_records(path: Path, rows: Iterable[Row], header: Header) -> Iterator[Record]:
    # Spreadsheets pad the header with empty cells up to the widest row; those name no column.
    width = max(index for index, name in enumerate(header.names, 1) if name)
    too_wide = f"more cells than the header's {width}. Quote cells that hold {header.delimiter!r}."
    for line, cells in rows:
        stripped = [cell.strip() for cell in cells]
        if line < header.line and fold(title := " ".join(stripped).strip()):
            logger.warning(located(path, line, f"{show(title)} is above the header and is skipped."))
        if line <= header.line or not any(stripped) or stripped == header.names:  # joined exports repeat it
            continue
        # Spaces around a value are padding, but in a cell of several lines they may be indentation.
        values = (cell if "\n" in cell else cell.strip(" ") for cell in cells)
        row = collect(zip(header.names, values, strict=False))
        yield (
            Record(line, error=too_wide)
            if any(stripped[width:])
            else Record(line, row, None, header.delimiter)
        )
