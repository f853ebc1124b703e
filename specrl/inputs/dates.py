"""A column of dates and times, in whichever spelling, as seconds from the earliest."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime

from dateutil import parser

from specrl.inputs.fields import show

_MAX_CHARS = 80
_YEAR_FIRST = re.compile(r"(?<![\d:.,+])\d{4}([-/. ])\d\d?\1\d")
_EITHER_FIRST = re.compile(r"(?<![\d:])(\d\d?)([-/ ])\d\d?\2\d{2,4}(?![\d:])")  # with dots, the day is first
# dateutil reads GMT+1 as an hour behind, and refuses 13:00 PM and a web log's 16/Nov/2023:18:15.
_STUMBLES = re.compile(
    r"(?i)(?:gmt|utc)(?=[+-])|(?<=/\d{4}):|(?<![\d:])((?:1[3-9]|2\d|00):[\d:.,]+)\s*[ap]\.?m\.?"
)


def seconds_from_dates(values: Sequence[object], blame: Callable[[int, str], Exception]) -> list[float]:
    """Parse a column of dates. The order of day and month must follow from the column, or not matter."""

    def refuse(index: int, cause: str) -> Exception:
        problem = "the time is empty" if values[index] is None else f"{show(values[index])} {cause}"
        return blame(index, f"{problem}. Write times like 2024-01-31 18:15:46.680.")

    readings = [_readings(value) for value in values]
    if (None, None) in readings:
        index = readings.index((None, None))
        lost_hour = re.fullmatch(r"\d\d:\d\d[.,]\d+", str(values[index]))  # what Excel makes of a fraction
        raise refuse(index, "has lost its date in a spreadsheet" if lost_hour else "is not a date and time")
    columns = list(zip(*readings, strict=True))
    complete = [column for column in columns if all(column)]
    if not complete:
        raise refuse(max(column.index(None) for column in columns), "swaps the day and month of earlier rows")
    moments, others = complete[0], complete[-1]
    for index, (moment, other) in enumerate(zip(moments, others, strict=True)):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise refuse(index, "and the first row must both have a time zone, or neither")
        if moment - moments[0] != other - others[0]:
            raise refuse(index, "could have the day or the month first")
    earliest = min(moments)
    return [(moment - earliest).total_seconds() for moment in moments]


def _readings(value: object) -> tuple[datetime | None, datetime | None]:
    """The moment if days come before months, and if they come after."""
    if not isinstance(value, str) or len(value) > _MAX_CHARS or ":" not in value:
        return None, None
    text = value.strip().removeprefix("'")
    with suppress(ValueError):
        return (datetime.fromisoformat(text),) * 2
    text = _STUMBLES.sub(r"\1 ", text.replace("_", " "))
    first = _parse(text, day_first=not _YEAR_FIRST.search(text))
    if not (leading := _EITHER_FIRST.search(text)):
        return first, first
    # dateutil swaps the day and month unasked when only that makes a date.
    second, number = _parse(text, day_first=False), int(leading[1])
    return (
        first if first and first.day == number else None,
        second if second and second.month == number else None,
    )


def _parse(text: str, day_first: bool) -> datetime | None:
    # dateutil knows "Tue" and "Jan", but not "Tues" or "Januar".
    text = re.sub(r"(?<=[^\W\d_]{3})[^\W\d_]+", "", text)
    with suppress(ValueError, ArithmeticError):
        moment: datetime = parser.parse(text, default=datetime.min, dayfirst=day_first, tzinfos=_offset)
        moment.utcoffset()  # raises for an offset of a day or more
        return moment if moment.year > 1 else None
    return None


def _offset(zone: str | None, seconds: int | None) -> int | None:
    if zone and seconds is None:
        raise ValueError(f"{zone} names no one offset.")
    return seconds
