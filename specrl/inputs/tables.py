"""Records from CSV and TSV, as spreadsheets save them."""

import csv
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.fields import Recogniser, Record, collect, fold, show
from specrl.inputs.source import located, split_lines

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
# Text never holds a NUL, so a table of one column keeps the commas in its unquoted rows.
_NO_DELIMITER = "\0"
_MAX_HEADER_CHARS = 2**16


@dataclass(frozen=True)
class Header:
    line: int
    text: str
    delimiter: str
    names: list[str]

    @cached_property
    def width(self) -> int:
        """Spreadsheets pad the header with empty cells up to the widest row; those name no column."""
        return max(index for index, name in enumerate(self.names, 1) if name)

    @property
    def could_be_prose(self) -> bool:
        """True of `Question, then: why?` and `Text`; false of `id,question`."""
        return sum(map(bool, self.names)) < 2 or f"{self.delimiter} " in self.text


def find_header(path: Path, text: str, recognises: Recogniser) -> Header | None:
    """The first line near the top that names the wanted columns."""
    lines = enumerate(islice(split_lines(path, text), limits.MAX_TITLE_LINES + 1), 1)
    candidates = (_as_header(number, line, recognises) for number, line in lines if line.strip())
    header = next(filter(None, candidates), None)
    if header is not None and sum(map(bool, header.names)) == 1:
        following = next(candidates, None)
        if following is not None and not following.could_be_prose:
            return following  # the first was a title that happens to be a column's name
    return header


def table_records(path: Path, text: str, header: Header) -> Iterator[Record]:
    lines = split_lines(path, text)
    for number, title in enumerate(islice(lines, header.line - 1), 1):
        if fold(title):
            logger.warning(
                located(path, number, f"{show(title.strip())} is above the header and is skipped.")
            )
    next(lines)
    # The csv module has only a process-wide limit, and its default is below a long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_CHARS))
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in rows:
            stripped = [cell.strip() for cell in cells]
            # Joining exports repeats the header.
            if any(stripped) and stripped != header.names:
                yield _as_record(line, cells, header)
            line = header.line + rows.line_num + 1
    except csv.Error as error:
        # After a stray quote there is no telling where the next row starts.
        message = f"broken quoting ({error}). Close the quoted cell, and double any quote inside it."
        raise InputError(located(path, line, message)) from None


def _as_header(number: int, line: str, recognises: Recogniser) -> Header | None:
    if len(line) > _MAX_HEADER_CHARS:
        return None
    readings = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if recognises({fold(cell) for cell in cells}):
            readings.append(Header(number, line, delimiter, [cell.strip() for cell in cells]))
    return max(readings, key=lambda header: len(header.names), default=None)


def _as_record(line: int, cells: list[str], header: Header) -> Record:
    if any(cell.strip() for cell in cells[header.width :]):
        cause = f"more cells than the header's {header.width}. Quote cells that hold {header.delimiter!r}."
        return Record(line, error=cause)
    # Spaces around a value are padding, but in a cell of several lines they may be indentation.
    values = (cell if "\n" in cell else cell.strip(" ") for cell in cells)
    return Record(line, collect(zip(header.names, values, strict=False)), delimiter=header.delimiter)
