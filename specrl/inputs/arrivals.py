"""Arrival traces: when each request came, and how many tokens went in and out."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs.dates import seconds_from_dates
from specrl.inputs.fields import Record, RecordError, fold, pick, show, show_names
from specrl.inputs.numbers import decimal_mark, is_number, parse_number
from specrl.inputs.records import read_records
from specrl.inputs.settings import read_number_setting
from specrl.inputs.source import located

COLUMN_ADVICE = (
    "A trace needs time, prompt_tokens and output_tokens, or Azure's or Mooncake's names for them."
)

_SAMPLED_ROWS = 100  # enough to tell dates from numbers when a few cells are neither
_MAX_TOKENS = 2**31 - 1
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "seconds"), Decimal(1)),
    **dict.fromkeys(("ms", "milliseconds"), Decimal("1e-3")),
    "us": Decimal("1e-6"),
    "ns": Decimal("1e-9"),
}
_TIME_STEMS = ("timestamp", "time", "arrival_time", "arrived_at", "arrival", "datetime")
_TIME_UNITS = {f"{stem}_{unit}": size for stem in _TIME_STEMS for unit, size in _SECONDS_PER_UNIT.items()}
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


def read_arrivals(path: Path) -> list[Arrival]:
    """Sorted by time; ties keep the file's order. One bad row fails the trace, whose load it would change."""
    return arrivals_from_records(path, read_records(path, names_arrival, COLUMN_ADVICE))


def names_arrival(names: Set[str]) -> bool:
    """Two of the three columns are enough to recognise a trace, and then to name the missing one."""
    return sum(not column.keys().isdisjoint(names) for column in _FOLDED_COLUMNS) >= 2


def arrivals_from_records(path: Path, records: Sequence[Record]) -> list[Arrival]:
    time_name, prompt_name, output_name = _column_names(path, records[0])
    times, prompt_counts, output_counts, targets = [], [], [], []
    for record in records:
        with _blaming(path, record):
            fields = record.fields()
            times.append(pick(fields, time_name))
            prompt_counts.append(pick(fields, prompt_name))
            output_counts.append(pick(fields, output_name))
            ttft = read_number_setting(fields, "slo_ttft", record.delimiter)
            targets.append((ttft, read_number_setting(fields, "slo_tpot", record.delimiter)))
    # Counts rarely show which decimal mark the file uses, and its times usually do.
    file_mark = decimal_mark(times, whole=False)
    columns = zip(
        _read_seconds(path, records, times, time_name, prompt_name),
        _read_counts(path, records, prompt_counts, prompt_name, file_mark),
        _read_counts(path, records, output_counts, output_name, file_mark),
        targets,
        strict=True,
    )
    arrivals = [Arrival(time, prompt, output, *slo) for time, prompt, output, slo in columns]
    return sorted(arrivals, key=lambda arrival: arrival.time)


@contextmanager
def _blaming(path: Path, record: Record) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise InputError(located(path, record.line, str(error))) from None


def _column_names(path: Path, first: Record) -> list[str]:
    chosen = []
    with _blaming(path, first):
        if isinstance(first.value, str):
            raise RecordError(f"{show(first.value)} is not a header or a JSON object. {COLUMN_ADVICE}")
        fields = first.fields()
        for what, column in zip(("time", "prompt length", "output length"), _FOLDED_COLUMNS, strict=True):
            found = [name for folded, name in column.items() if folded in fields]
            if not found:
                raise RecordError(f"no {what} among {show_names(first)}. {COLUMN_ADVICE}")
            if len(found) > 1:
                raise RecordError(f"the {what} could be {' or '.join(found)}. Keep one of them.")
            chosen.append(found[0])
    return chosen


def _read_numbers(
    path: Path,
    records: Sequence[Record],
    values: Sequence[object],
    name: str,
    *,
    whole: bool,
    file_mark: str | None = None,
) -> list[Decimal]:
    mark = decimal_mark(values, whole=whole) or file_mark
    numbers = []
    for record, value in zip(records, values, strict=True):
        with _blaming(path, record):
            numbers.append(parse_number(value, name, whole=whole, mark=mark, delimiter=record.delimiter))
    return numbers


def _read_counts(
    path: Path, records: Sequence[Record], values: Sequence[object], name: str, file_mark: str | None
) -> list[int]:
    numbers = _read_numbers(path, records, values, name, whole=True, file_mark=file_mark)
    counts = [int(number) for number in numbers]
    for record, count in zip(records, counts, strict=True):
        if not 1 <= count <= _MAX_TOKENS:
            message = f"{name} must be from 1 to {_MAX_TOKENS:,}, but is {count}. Correct or remove the row."
            raise InputError(located(path, record.line, message))
    return counts


def _read_seconds(
    path: Path, records: Sequence[Record], values: Sequence[object], name: str, prompt_name: str
) -> list[float]:
    if 2 * sum(map(is_number, values[:_SAMPLED_ROWS])) < len(values[:_SAMPLED_ROWS]):
        return seconds_from_dates(path, [record.line for record in records], values)
    numbers = _read_numbers(path, records, values, name, whole=False)
    earliest = min(numbers)
    with _blaming(path, records[0]):
        unit = _time_unit(name, prompt_name, earliest)
    return [float((number - earliest) * unit) for number in numbers]


def _time_unit(name: str, prompt_name: str, earliest: Decimal) -> Decimal:
    """Seconds in one unit of a numeric time. The prompt column's name tells whose format this is."""
    if name in _TIME_UNITS:
        return _TIME_UNITS[name]
    for unit in _SECONDS_PER_UNIT.values():
        if _UNIX_SECONDS[0] <= earliest * unit < _UNIX_SECONDS[1]:
            return unit
    if name != "timestamp" or prompt_name == "Request tokens":  # BurstGPT
        return _SECONDS_PER_UNIT["s"]
    if prompt_name == "input_length":  # Mooncake
        return _SECONDS_PER_UNIT["ms"]
    if prompt_name == "ContextTokens" and _SPREADSHEET_DAYS[0] <= earliest < _SPREADSHEET_DAYS[1]:
        return Decimal(86_400)  # Azure's dates, saved by a spreadsheet as day numbers
    raise RecordError("timestamp could be in seconds or milliseconds. Rename it timestamp_s or timestamp_ms.")
