"""Records from Parquet, Arrow and workbooks, through the libraries of the `tables` extra."""

import io
import logging
import re
import zipfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from xml.etree import ElementTree

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.fields import Recogniser, Record, fold, show
from specrl.inputs.tables import Header, Row, find_header, table_records

logger = logging.getLogger(__name__)

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
MAGICS = (_PARQUET, _ARROW_FILE, _ARROW_STREAM, *WORKBOOKS)


def binary_records(
    path: Path, content: bytes, recognises: Recogniser, advice: str, sheet: str | None
) -> Iterator[Record]:
    is_workbook = content.startswith(WORKBOOKS)
    kind = "a spreadsheet workbook" if is_workbook else "a Parquet or Arrow file"
    try:
        yield from (
            _sheet_records(path, content, recognises, advice, sheet)
            if is_workbook
            else _arrow_records(content)
        )
    except ImportError as error:
        remedy = "Run pip install '.[tables]' in your clone of specrl, or save the file as CSV or JSON Lines."
        raise InputError(f"{path} looks like {kind}, which needs {error.name}. {remedy}") from None
    except InputError:
        raise
    except Exception as error:  # damage surfaces as any of a dozen types
        remedy = "Copy or export it again, or unpack it if it is an archive."
        raise InputError(f"{path} cannot be read as {kind} ({error!r}). {remedy}") from None


def _arrow_records(content: bytes) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet

    if content.startswith(_PARQUET):
        batches = pyarrow.parquet.ParquetFile(pa.BufferReader(content)).iter_batches(4096)
    elif content.startswith(_ARROW_FILE):
        batches = pa.ipc.open_file(content).read_all().to_batches(4096)
    else:
        batches = pa.ipc.open_stream(content)
    line = 0
    for batch in batches:
        batch.validate(full=True)  # damaged offsets would otherwise crash the process
        for index, field in enumerate(batch.schema):
            # Python's own types would refuse nanoseconds, and make 0.699999988 of a 32-bit 0.7.
            if pa.types.is_timestamp(field.type) or pa.types.is_float32(field.type):
                batch = batch.set_column(index, field.name, batch[index].cast(pa.string()))
        for row in batch.to_pylist():
            yield Record(line := line + 1, row)


def _sheet_records(
    path: Path, content: bytes, recognises: Recogniser, advice: str, chosen: str | None
) -> Iterator[Record]:
    from python_calamine import CalamineWorkbook

    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    names = book.sheet_names
    if chosen is not None:
        names = [chosen] if chosen in names else [name for name in names if fold(name) == fold(str(chosen))]
        if not names:
            choices = ", ".join(map(show, book.sheet_names))
            raise InputError(f"{path} has no sheet {show(chosen)}. Give --sheet one of {choices}.")
    tables: dict[str, tuple[list[Row], Header]] = {}
    unknown = []
    for name in names:
        sheet = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        rows = [(line, list(map(_cell_text, cells))) for line, cells in enumerate(sheet, 1)]
        for line, column, error in _error_cells(content, name):
            rows += [(number, []) for number in range(len(rows) + 1, line + 1)]
            cells = rows[line - 1][1]
            cells += [""] * (column - len(cells))
            cells[column - 1] = error
        top = rows[: limits.MAX_TITLE_LINES + 1]
        header = find_header((Header(line, list(map(str.strip, row))) for line, row in top), recognises)
        if header and any(any(cells) for _, cells in rows[header.line :]):
            tables[name] = rows, header
        elif not header and any(any(cells) for _, cells in rows):
            unknown.append(name)
    if not tables:
        which = "no sheet with" if chosen is None else f"in {show(chosen)} no table with"
        raise InputError(f"{path} has {which} a known header and rows below it. {advice}")
    if len(tables) > 1:
        choices = ", ".join(map(show, tables))
        raise InputError(f"{path} has several sheets of data: {choices}. Choose one with --sheet.")
    if unknown:
        logger.warning("%s: not used, with no known header: sheet %s.", path, ", ".join(map(show, unknown)))
    return table_records(path, *tables.popitem()[1])


def _error_cells(content: bytes, sheet: str) -> Iterator[tuple[int, int, str]]:
    """The row, column and text of each cell such as #DIV/0! in an xlsx file. calamine gives them as empty."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as book:
        if "xl/workbook.xml" not in book.namelist():
            return
        sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        entry = next(each for each in sheets if each.get("name") == sheet)
        link = next(value for key, value in entry.items() if key.endswith("}id"))
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
        part = book.read(target[1:] if target.startswith("/") else f"xl/{target}")
    for cell in ElementTree.fromstring(part).iterfind(".//{*}c[@t='e']") if b't="e"' in part else ():
        if place := re.fullmatch(r"([A-Z]{1,3})([1-9]\d{0,6})", cell.get("r", "")):
            column = sum(
                (ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(place[1][::-1])
            )
            yield int(place[2]), column, cell.findtext("{*}v") or "#N/A"


def _cell_text(cell: object) -> str:
    if type(cell) is date:  # how calamine gives a time that falls on midnight
        return f"{cell} 00:00"
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
