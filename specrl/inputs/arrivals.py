"""Arrival traces: when each request came, and how many tokens went in and out."""

import logging
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from specrl.engine.errors import InputError
from specrl.inputs.dates import seconds_from_dates
from specrl.inputs.fields import Record, RecordError, fold, located, pick, show, show_names
from specrl.inputs.numbers import decimal_mark, is_number, parse_number
from specrl.inputs.records import read_records
from specrl.inputs.settings import read_targets

logger = logging.getLogger(__name__)

COLUMN_ADVICE = "A trace needs time, prompt_tokens and output_tokens, or a public trace's names for them."

_SAMPLED_ROWS = 100  # enough to tell dates from numbers when a few cells are neither
_MAX_TOKENS = 2**31 - 1
_SECONDS_IN = {"seconds": 1, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9, "days": 86_400}
_UNITS = {"s": "seconds", "sec": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_TIME_STEMS = ("timestamp", "time", "arrival_time", "arrived_at", "arrival", "datetime")
_TIME_UNITS = {f"{stem}_{end}": pair[1] for stem in _TIME_STEMS for pair in _UNITS.items() for end in pair}
_TIME_NAMES = (*_TIME_UNITS, *_TIME_STEMS, "timestamp_utc", "time_utc")
_PROMPT_NAMES = ("prompt_tokens", "ContextTokens", "input_length", "input_tokens", "Request tokens")
_OUTPUT_NAMES = ("output_tokens", "GeneratedTokens", "output_length", "completion_tokens", "Response tokens")
_FOLDED_COLUMNS = [
    {fold(name): name for name in names} for names in (_TIME_NAMES, _PROMPT_NAMES, _OUTPUT_NAMES)
]
_UNIX_SECONDS = (10**9, 4 * 10**9)  # 2001 to 2096
_SPREADSHEET_DAYS = (36_526, 73_051)  # 2000 to 2100, counted from 1900


@dataclass(frozen=True)
class Arrival:
    time: float  # seconds from the first arrival
    prompt_tokens: int
    output_tokens: int
    slo_ttft: float | None = None  # seconds
    slo_tpot: float | None = None  # seconds


def read_arrivals(path: Path, limit: int | None = None) -> list[Arrival]:
    """The file's first `limit` rows, or all, sorted by time. One bad row fails the trace: it is one load."""
    records = read_records(path, names_arrival, COLUMN_ADVICE, lambda records: True, limit)
    return arrivals_from_records(path, records)


def names_arrival(names: Set[str]) -> bool:
    """Two of the three columns are enough to recognise a trace, and then to name the missing one."""
    return sum(not column.keys().isdisjoint(names) for column in _FOLDED_COLUMNS) >= 2


def arrivals_from_records(path: Path, records: Sequence[Record]) -> list[Arrival]:
    def blame(index: int, message: str) -> InputError:
        return InputError(located(path, records[index].line, message))

    def each(read: Callable[..., Any], values: Iterable[object]) -> list[Any]:
        results = []
        try:
            for value in values:
                results.append(read(value))
        except RecordError as error:
            raise blame(len(results), str(error)) from None
        return results

    def numbers(name: str, whole: bool) -> list[Decimal]:
        mark, delimiter = decimal_mark(columns[name], whole=whole) or file_mark, records[0].delimiter
        read = partial(parse_number, name=name, whole=whole, mark=mark, delimiter=delimiter)
        return each(read, columns[name])

    (names,), rows = each(_column_names, records[:1]), each(Record.fields, records)
    columns = {name: each(lambda row, name=name: pick(row, name), rows) for name in names}
    sample = columns[names[0]][:_SAMPLED_ROWS]
    if 2 * sum(map(is_number, sample)) < len(sample):
        file_mark, seconds = None, seconds_from_dates(columns[names[0]], blame)
    else:
        # Counts rarely show which decimal mark the file uses, and its times usually do.
        file_mark = decimal_mark(columns[names[0]], whole=False)
        seconds = _seconds(path, numbers(names[0], whole=False), names[0], names[1])
    counts = list(zip(numbers(names[1], whole=True), numbers(names[2], whole=True), strict=True))
    for index, pair in enumerate(counts):
        if min(pair) < 0 or max(pair) > _MAX_TOKENS:
            raise blame(index, f"token counts must be from 0 to {_MAX_TOKENS:,}. Correct or remove the row.")
    if failed := [record.line for record, pair in zip(records, counts, strict=True) if not all(pair)]:
        found = f"{len(failed):,} of {len(records):,} requests have 0 tokens in or out, as failed ones do"
        logger.warning(located(path, failed[0], f"{found}. Each 0 is taken as 1. Remove rows to omit them."))
    targets = each(partial(read_targets, delimiter=records[0].delimiter), rows)
    arrivals = (
        Arrival(time, int(prompt) or 1, int(output) or 1, **slo)
        for time, (prompt, output), slo in zip(seconds, counts, targets, strict=True)
    )
    return sorted(arrivals, key=lambda arrival: arrival.time)


def _column_names(first: Record) -> list[str]:
    if isinstance(first.value, str):
        raise RecordError(f"{show(first.value)} is not a header or a JSON object. {COLUMN_ADVICE}")
    fields, chosen = first.fields(), []
    for what, column in zip(("time", "prompt length", "output length"), _FOLDED_COLUMNS, strict=True):
        found = [name for folded, name in column.items() if folded in fields]
        if not found:
            raise RecordError(f"no {what} among {show_names(first)}. {COLUMN_ADVICE}")
        if len(found) > 1:
            raise RecordError(f"the {what} could be {' or '.join(found)}. Keep one of them.")
        chosen += found
    return chosen


def _seconds(path: Path, times: Sequence[Decimal], name: str, prompt_name: str) -> list[float]:
    unit = _TIME_UNITS.get(name) or _likely_unit(times, name, prompt_name)
    remedy = "To state its unit, rename it timestamp_s or timestamp_ms."
    if unit is None:
        raise InputError(f"{path}: {name} could be in seconds or milliseconds. {remedy}")
    earliest, size = min(times), Decimal(str(_SECONDS_IN[unit]))
    seconds = [float((time - earliest) * size) for time in times]
    if name not in _TIME_UNITS:
        logger.warning(f"{path}: {name} is taken as {unit}, a span of {max(seconds):,.1f} s. {remedy}")
    return seconds


def _likely_unit(times: Sequence[Decimal], name: str, prompt_name: str) -> str | None:
    """The prompt column's name tells whose format this is."""
    earliest = float(min(times))
    for unit in _UNITS.values():
        if _UNIX_SECONDS[0] <= earliest * _SECONDS_IN[unit] < _UNIX_SECONDS[1]:
            return unit
    if name != "timestamp" or prompt_name == "Request tokens":  # BurstGPT
        return "seconds"
    if prompt_name == "input_length":  # Mooncake has whole milliseconds; Qwen-Bailian and guidellm, seconds
        return "seconds" if any(time % 1 for time in times) else "milliseconds"
    if prompt_name == "ContextTokens" and _SPREADSHEET_DAYS[0] <= earliest < _SPREADSHEET_DAYS[1]:
        return "days"  # Azure's dates, saved by a spreadsheet as day numbers
    return None
