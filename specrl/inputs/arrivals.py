"""Arrival traces: when each request came, and how many tokens went in and out."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.columns import COLUMN_ADVICE, SECONDS_IN, Columns
from specrl.inputs.dates import seconds_from_dates
from specrl.inputs.fields import Record, RecordError, fold, located, others, pick, report_unused
from specrl.inputs.numbers import decimal_mark, is_number, parse_number
from specrl.inputs.records import read_records
from specrl.inputs.settings import TARGET_NAMES, read_targets

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 100  # enough to tell dates from numbers when a few cells are neither
_MAX_TOKENS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Arrival:
    time: float  # seconds from the first arrival
    prompt_tokens: int
    output_tokens: int
    slo_ttft: float | None = None  # seconds
    slo_tpot: float | None = None  # seconds


def read_arrivals(path: Path, columns: Columns | None = None, sheet: str | None = None) -> list[Arrival]:
    """A trace's arrivals, sorted by time. One bad row fails the whole trace."""
    columns = columns or Columns()
    return arrivals_from_records(path, read_records(path, columns.are_in, COLUMN_ADVICE, sheet), columns)


def arrivals_from_records(path: Path, records: Iterator[Record], columns: Columns) -> list[Arrival]:
    kept = list(islice(records, limits.MAX_RECORDS + 1))
    if len(kept) > limits.MAX_RECORDS:
        logger.warning(
            f"{path} has more than {limits.MAX_RECORDS:,} rows, so only its earliest {limits.KEPT_ROWS:,} "
            "are used. Finding them can take minutes: give a part of the file to save that."
        )
        while len(kept) > limits.KEPT_ROWS:
            kept = _Rows(path, kept, columns).earliest(limits.KEPT_ROWS)
            kept += islice(records, limits.MAX_RECORDS - limits.KEPT_ROWS)
    return _Rows(path, kept, columns).arrivals()


class _Rows:
    """Parses a trace column by column, since one cell can settle what another's 1.250 or 01/02 means."""

    def __init__(self, path: Path, records: Sequence[Record], columns: Columns) -> None:
        self._path, self._records, self._columns = path, records, columns
        (self._names,) = self._each(columns.names_in, records[:1])
        self._cells: list[list[object]] = [[], [], []]  # times, prompt lengths and answer lengths
        self._targets = self._each(self._take, records)
        sample = self._cells[0][:_SAMPLED_ROWS]
        self._has_dates = 2 * sum(map(is_number, sample)) < len(sample)
        # Counts rarely show which decimal mark the file uses, and its times usually do.
        self._file_mark = None if self._has_dates else decimal_mark(self._cells[0], whole=False)

    def earliest(self, count: int) -> list[Record]:
        order = sorted(range(len(self._records)), key=self._seconds().__getitem__)
        return [self._records[index] for index in sorted(order[:count])]

    def arrivals(self) -> list[Arrival]:
        seconds, records = self._seconds(), self._records
        counts = list(zip(map(int, self._numbers(1)), map(int, self._numbers(2)), strict=True))
        for index, pair in enumerate(counts):
            if min(pair) < 0 or max(pair) > _MAX_TOKENS:
                message = f"token counts must be from 0 to {_MAX_TOKENS:,}. Correct or remove the row."
                raise self._blame(index, message)
        if failed := [record.line for record, pair in zip(records, counts, strict=True) if not all(pair)]:
            found = f"{len(failed):,} of {len(records):,} requests have 0 tokens in or out, as failed ones do"
            message = f"{found}. Each 0 is taken as 1. Remove rows to omit them."
            logger.warning(located(self._path, failed[0], message))
        names = {name: True for row in records if isinstance(row.value, dict) for name in row.value}
        report_unused(self._path, others(names, TARGET_NAMES.union(map(fold, self._names))))
        arrivals = (
            Arrival(time, prompt or 1, output or 1, **slo)
            for time, (prompt, output), slo in zip(seconds, counts, self._targets, strict=True)
        )
        return sorted(arrivals, key=lambda arrival: arrival.time)

    def _take(self, record: Record) -> dict[str, float]:
        fields = record.fields()
        for name, cells in zip(self._names, self._cells, strict=True):
            cells.append(pick(fields, name))
        return read_targets(fields, record.delimiter)

    def _seconds(self) -> list[float]:
        if self._has_dates:
            seconds = seconds_from_dates(self._cells[0], self._blame)
            if self._columns.time_unit:
                raise self._blame(0, f"{self._names[0]} holds dates, not numbers. Leave out --time-unit.")
            return seconds
        times = self._numbers(0)
        try:
            unit = self._columns.unit_of(times, self._names[0], self._records[0].fields().keys())
        except RecordError as error:
            raise InputError(f"{self._path}: {error}") from None
        earliest, size = min(times), SECONDS_IN[unit]
        return [float((time - earliest) * size) for time in times]

    def _numbers(self, column: int) -> list[Decimal]:
        cells, whole, delimiter = self._cells[column], column > 0, self._records[0].delimiter
        mark = (whole and decimal_mark(cells, whole=True)) or self._file_mark
        read = partial(parse_number, name=self._names[column], whole=whole, mark=mark, delimiter=delimiter)
        return self._each(read, cells)

    def _each(self, read: Callable[..., Any], values: Iterable[object]) -> list[Any]:
        results = []
        try:
            for value in values:
                results.append(read(value))
        except RecordError as error:
            raise self._blame(len(results), str(error)) from None
        return results

    def _blame(self, index: int, message: str) -> InputError:
        return InputError(located(self._path, self._records[index].line, message))
