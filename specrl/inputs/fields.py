"""Records, and looking up their fields however the names are spelled."""

import logging
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from specrl.inputs import limits

logger = logging.getLogger(__name__)

LIST_FIELDS = ("turns", "messages", "conversations", "conversation")

# Says whether these folded names belong to a record, as opposed to a title or a wrapping object.
Recogniser = Callable[[Set[str]], bool]

# Stands for a name given twice with different values, which matters only if the field is used.
_CONFLICT = object()

_MAX_NAMED = 100
_SHORT = reprlib.Repr()
_SHORT.maxstring = 60
_SHORT.maxlevel = 2


class RecordError(ValueError):
    """What is wrong with one record. Whoever catches it adds the file and the line."""


@dataclass(frozen=True, slots=True)
class Record:
    """A JSON value, a table row (as a dict) or a line of text; or the reason it could not be parsed."""

    line: int
    value: object = None
    error: str | None = None
    delimiter: str | None = None  # of a table row; it hints at the decimal mark

    def fields(self) -> dict[str, object]:
        if self.error is not None:
            raise RecordError(self.error)
        return fields_of(self.value, "the record")


def located(path: Path, line: int, message: str) -> str:
    return f"{path}, line {line}: {message}"


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """Normalise a field name, so that `Context Tokens`, `context_tokens` and `ContextTokens` are equal."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def collect(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    collected: dict[str, object] = {}
    for name, value in pairs:
        collected[name] = _CONFLICT if name in collected and collected[name] != value else value
    return collected


def fields_of(value: object, what: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise RecordError(f"{what} must have named fields, but is {show(value)}.")
    return collect((fold(str(name)), item) for name, item in value.items())


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def pick(fields: Mapping[str, object], *names: str) -> object:
    """The value under the first of `names` that is not blank, or None."""
    for name in names:
        value = fields.get(fold(name))
        if value is _CONFLICT:
            raise RecordError(f"{name} is given twice with different values. Keep one.")
        if not is_blank(value):
            return value
    return None


def others(value: object, used: Set[str]) -> dict[str, object]:
    """The filled fields whose folded names are not `used`, as the file spells them."""
    given = value.items() if isinstance(value, dict) else ()
    return {str(name): item for name, item in given if fold(str(name)) not in used and not is_blank(item)}


def report_unused(path: Path, names: Iterable[str]) -> None:
    if shown := [show(name) for name in names if name]:  # a data frame's index has no name
        more = f" and {len(shown) - _MAX_NAMED:,} more" if len(shown) > _MAX_NAMED else ""
        logger.warning("%s: not used: %s%s.", path, ", ".join(shown[:_MAX_NAMED]), more)


def as_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise RecordError(f"{what} must be text, but is {show(value)}.")
    if len(value) > limits.MAX_TEXT_CHARS:
        raise RecordError(f"{what} is longer than {limits.MAX_TEXT_CHARS:,} characters. Shorten it.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RecordError(f"{what} holds half of a surrogate pair. Remove the broken \\u escape.") from None
    return value


def show(value: object) -> str:
    """A short form for messages, with control characters escaped."""
    return "empty" if value is None else _SHORT.repr(value)


def show_names(record: Record) -> str:
    names = list(record.value) if isinstance(record.value, dict) else []
    return ", ".join(map(show, names[:12])) + (", ..." if len(names) > 12 else "") or "no fields"
