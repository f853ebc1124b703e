"""A column of dates and times, in whichever spelling, as seconds from the earliest."""

import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs.fields import show
from specrl.inputs.source import located

_MAX_CHARS = 80
_REMEDY = "Write times like 2024-01-31 18:15:46.680."
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FILLER = re.compile(r"\b(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|at|of)\b|(?<=\d)(?:st|nd|rd|th|t)\b")
_CLOCK = re.compile(
    r"(?<!\d)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>[.,]\d+)?)?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?P<utc>z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?"
)
# What Excel makes of a timestamp with a fraction: minutes, seconds and tenths, with no hour.
_MINUTES_ONLY = re.compile(r"\d\d:\d\d[.,]\d+")


def seconds_from_dates(path: Path, lines: Sequence[int], values: Sequence[object]) -> list[float]:
    """Whether 01/02 is in January is settled by the whole column, or else must make no difference."""
    readings = [_readings(value) for value in values]
    for line, value, reading in zip(lines, values, readings, strict=True):
        if reading == (None, None):
            lost_hour = _MINUTES_ONLY.fullmatch(str(value).strip())
            cause = "has lost its date and hour in a spreadsheet" if lost_hour else "is not a date and time"
            problem = "the time is empty" if value is None else f"{show(value)} {cause}"
            raise InputError(located(path, line, f"{problem}. {_REMEDY}"))

    def refuse(index: int, cause: str) -> InputError:
        return InputError(located(path, lines[index], f"{show(values[index])} {cause}. {_REMEDY}"))

    columns = list(zip(*readings, strict=True))
    complete = [column for column in columns if None not in column]
    if not complete:
        raise refuse(max(column.index(None) for column in columns), "swaps the day and month of earlier rows")
    for index, moment in enumerate(complete[0]):
        if (moment.tzinfo is None) != (complete[0][0].tzinfo is None):
            raise refuse(index, "and the first row must both have a time zone, or neither")
    for index, moments in enumerate(zip(*complete, strict=True)):
        if moments[0] - complete[0][0] != moments[-1] - complete[-1][0]:
            raise refuse(index, "could have the day or the month first")
    earliest = min(complete[0])
    return [(moment - earliest).total_seconds() for moment in complete[0]]


def _readings(value: object) -> tuple[datetime | None, datetime | None]:
    """The moment if days come before months, and if they come after."""
    if not isinstance(value, str) or len(value) > _MAX_CHARS or ":" not in value:
        return None, None
    text = value.strip().removeprefix("'")
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        text = text.lower()
        return _spelled_moment(text, day_first=True), _spelled_moment(text, day_first=False)
    return moment, moment


def _spelled_moment(text: str, day_first: bool) -> datetime | None:
    clock = _CLOCK.search(text)
    if clock is None:
        return None
    try:
        day = _parse_date(f"{text[: clock.start()]} {text[clock.end() :]}", day_first)
        fraction = float((clock["fraction"] or "0").replace(",", "."))
        return datetime.combine(day, _parse_clock(clock)) + timedelta(seconds=fraction)
    except (ValueError, OverflowError):
        return None


def _parse_clock(clock: re.Match[str]) -> time:
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    zone = clock["offset"] or ("Z" if clock["utc"] else "")
    return time.fromisoformat(f"{hour:02}:{clock['minute']}:{clock['second'] or '00'}{zone}")


@lru_cache(maxsize=256)
def _parse_date(text: str, day_first: bool) -> date:
    parts: list[str] = re.findall(r"\d+|[^\W\d_]+", _FILLER.sub(" ", text))
    month_names = [part for part in parts if not part.isdigit()]
    if month_names:
        month = str(_MONTHS.index(month_names[0][:3]) + 1)
        first, second = (part for part in parts if part != month_names[0])
        year, day = (first, second) if len(first) == 4 else (second, first)
    else:
        first, second, third = parts
        if len(first) == 4:
            year, month, day = first, second, third
        elif day_first or "." in text:  # nobody writes the month first with dots
            day, month, year = first, second, third
        else:
            month, day, year = first, second, third
    return date(int(year) + (2000 if len(year) == 2 else 0), int(month), int(day))
