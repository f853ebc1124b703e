"""Which columns of a trace hold its times and lengths, and in what unit the times are."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from decimal import Decimal

from specrl.engine.errors import InputError
from specrl.inputs.fields import Record, RecordError, fold, show, show_names

COLUMN_ADVICE = (
    "A trace needs the columns time_s, prompt_tokens and output_tokens. "
    "Name others with --time-column, --input-column and --output-column."
)
SECONDS_IN = {
    unit: Decimal(size)
    for unit, size in (("s", "1"), ("ms", "1e-3"), ("us", "1e-6"), ("ns", "1e-9"), ("days", "86400"))
}

_UNIT_ENDINGS = {
    **{unit: unit for unit in ("s", "ms", "us", "ns")},
    **{"sec": "s", "seconds": "s", "milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"},
}
_TIME_STEMS = ("timestamp", "time", "arrival_time", "arrived_at", "arrival", "datetime")
_TIME_UNITS = {fold(stem + end): unit for stem in _TIME_STEMS for end, unit in _UNIT_ENDINGS.items()}
_TIME_NAMES = (
    *(f"{stem}_{end}" for stem in _TIME_STEMS for end in _UNIT_ENDINGS),
    *(*_TIME_STEMS, "timestamp_utc", "time_utc"),
)
_INPUT_NAMES = (
    *("prompt_tokens", "ContextTokens", "input_length", "input_tokens", "Request tokens"),
    *("num_prefill_tokens", "prompt_tokens_count", "input_tokens_count"),
)
_OUTPUT_NAMES = (
    *("output_tokens", "GeneratedTokens", "output_length", "completion_tokens", "Response tokens"),
    *("num_decode_tokens", "output_tokens_count", "completion_tokens_count"),
)
_USUAL_NAMES = [{fold(name): name for name in names} for names in (_TIME_NAMES, _INPUT_NAMES, _OUTPUT_NAMES)]
_ROLES = (
    ("time", "--time-column"),
    ("prompt length", "--input-column"),
    ("output length", "--output-column"),
)
_UNIX_SECONDS = (10**9, 4 * 10**9)  # 2001 to 2096
_SPREADSHEET_DAYS = (36_526, 73_051)  # 2000 to 2100, counted from 1900


@dataclass(frozen=True)
class Columns:
    """The user's overrides for a trace's columns. The fields are named after the flags."""

    time_column: str | None = None
    input_column: str | None = None
    output_column: str | None = None
    time_unit: str | None = None

    def __post_init__(self) -> None:
        if self.time_unit not in (None, *SECONDS_IN):
            raise InputError(f"--time-unit takes {', '.join(SECONDS_IN)}; not {show(self.time_unit)}.")

    def are_in(self, names: Set[str]) -> bool:
        """Whether `names` look like a trace.

        Two of the three columns suffice, so an error can name the third.
        """
        return sum(not column.keys().isdisjoint(names) for column in self._candidates()) >= 2

    def names_in(self, first: Record) -> list[str]:
        """The names of the time, prompt length and answer length columns."""
        if isinstance(first.value, str):
            raise RecordError(f"{show(first.value)} is not a header or a JSON object. {COLUMN_ADVICE}")
        fields = first.fields()
        chosen: list[str] = []
        for (what, flag), column in zip(_ROLES, self._candidates(), strict=True):
            found = [name for folded, name in column.items() if folded in fields]
            if not found:
                raise RecordError(f"no {what} among {show_names(first)}. Name one of them with {flag}.")
            if len(found) > 1:
                raise RecordError(f"the {what} could be {' or '.join(found)}. Choose one with {flag}.")
            if fold(found[0]) in map(fold, chosen):
                raise RecordError(f"{found[0]} cannot also be the {what}. Name another with {flag}.")
            chosen += found
        return chosen

    def unit_of(self, times: Sequence[Decimal], name: str, all_names: Set[str]) -> str:
        """The unit of the numeric column `name`. `all_names` are folded, and tell whose format this is."""
        stated = _TIME_UNITS.get(fold(name)) or _UNIT_ENDINGS.get(name.lower().rpartition("_")[2])
        if stated and self.time_unit not in (None, stated):
            raise RecordError(f"{name} is in {stated} by its name. Leave out --time-unit, or rename it.")
        if unit := self.time_unit or stated or _evident_unit(times, fold(name), all_names):
            return unit
        raise RecordError(
            f"{name} holds numbers with no unit, which could be seconds or milliseconds. "
            "Give --time-unit s, ms, us or ns, or name the column time_s or time_ms."
        )

    def _candidates(self) -> list[dict[str, str]]:
        given = (self.time_column, self.input_column, self.output_column)
        return [
            {fold(name): name} if name else usual for name, usual in zip(given, _USUAL_NAMES, strict=True)
        ]


def _evident_unit(times: Sequence[Decimal], name: str, all_names: Set[str]) -> str | None:
    earliest = min(times)
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_SECONDS[0] <= earliest * SECONDS_IN[unit] < _UNIX_SECONDS[1]:
            return unit
    if name == "arrivedat" and "numprefilltokens" in all_names:  # Vidur
        return "s"
    if name != "timestamp":
        return None
    if "requesttokens" in all_names or {"inputlength", "chatid"} <= all_names:  # BurstGPT, Qwen-Bailian
        return "s"
    if "contexttokens" in all_names and _SPREADSHEET_DAYS[0] <= earliest < _SPREADSHEET_DAYS[1]:
        return "days"  # Azure's dates, saved by a spreadsheet as day numbers
    if "inputlength" in all_names:
        # Mooncake has hash_ids and whole milliseconds; guidellm has the same other names, and seconds.
        has_fractions = any(time % 1 for time in times)
        if has_fractions != ("hashids" in all_names):
            return "s" if has_fractions else "ms"
    return None
