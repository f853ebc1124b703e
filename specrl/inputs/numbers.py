"""Numbers as JSON holds them and as spreadsheets spell them: 0,7 and 1,234 and 1 234,5."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from specrl.inputs.fields import RecordError, show

_MAX_CHARS = 40
_MAX_MAGNITUDE = 10**20  # above any seed or time in nanoseconds
_SPACING = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_EXPONENT = r"(?:[eE][+-]?\d{1,3})?"
_BY_DECIMAL_MARK = {
    ".": re.compile(rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}})(?:\.\d*)?|\.\d+){_EXPONENT}"),
    ",": re.compile(rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:\.\d{{3}})+)(?:,\d+)?|,\d+){_EXPONENT}"),
}


def is_number(value: object) -> bool:
    return bool(_readings(value, whole=False))


def decimal_mark(values: Iterable[object], *, whole: bool) -> str | None:
    """The decimal mark that a column's unambiguous values agree on, if there is one."""
    readings = (_readings(value, whole) for value in values if isinstance(value, str) and not value.isdigit())
    marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
    return marks.pop() if len(marks) == 1 else None


def parse_number(
    value: object, name: str, *, whole: bool = False, mark: str | None = None, delimiter: str | None = None
) -> Decimal:
    """`mark` is the column's decimal mark if known; `delimiter` is the table's, if this is a cell."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return Decimal(value)  # most of a trace's millions of cells
    readings = _readings(value, whole)
    if not readings:
        raise RecordError(f"{name} must be a {'whole ' * whole}number, but is {show(value)}.")
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if mark is not None:
        return readings[mark]
    # Where commas are decimal, spreadsheets separate cells with semicolons.
    # Elsewhere, 1,000 is how a count is written and 1.000 how a fraction is.
    if delimiter != ";" and whole == ("," in str(value)):
        return readings["."]
    either, other = (f"{number.normalize():f}" for number in sorted(readings.values()))
    raise RecordError(
        f"{name} {show(value)} could be {either} or {other}. "
        "Save numbers without thousands separators, or with more than three decimals."
    )


def _readings(value: object, whole: bool) -> dict[str, Decimal]:
    """What the value means under each decimal mark that makes sense of it."""
    if isinstance(value, bool) or not isinstance(value, int | float | str | Decimal):
        return {}
    # A leading apostrophe is how a spreadsheet marks a number as text.
    text = str(value).strip().removeprefix("'").replace("\u2212", "-")
    if len(text) > _MAX_CHARS:
        return {}
    text = _SPACING.sub("", unicodedata.normalize("NFKC", text))
    readings = {}
    for mark in ".," if isinstance(value, str) else ".":
        if _BY_DECIMAL_MARK[mark].fullmatch(text):
            number = Decimal(text.replace("," if mark == "." else ".", "").replace(",", "."))
            if abs(number) < _MAX_MAGNITUDE and not (whole and number != number.to_integral_value()):
                readings[mark] = number
    return readings
