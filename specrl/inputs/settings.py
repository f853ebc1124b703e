"""Sampling settings and latency targets that a record carries."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specrl.inputs.fields import RecordError, as_text, fold, pick, show
from specrl.inputs.json_records import parse_json
from specrl.inputs.numbers import parse_number


class _Range(NamedTuple):
    whole: bool
    allows: Callable[[float], bool]
    description: str


_PENALTY = _Range(False, lambda number: -2 <= number <= 2, "from -2 to 2")
_POSITIVE = _Range(False, lambda number: number > 0, "above 0")
_RANGES = {
    "max_tokens": _Range(True, lambda number: number >= 1, "at least 1"),
    "temperature": _Range(False, lambda number: number >= 0, "at least 0"),
    "top_p": _Range(False, lambda number: 0 < number <= 1, "above 0 and at most 1"),
    "top_k": _Range(True, lambda number: number >= -1, "at least 1, or 0 or -1 for no limit"),
    "seed": _Range(True, lambda number: -(2**63) <= number < 2**63, "a signed 64-bit integer"),
    "frequency_penalty": _PENALTY,
    "presence_penalty": _PENALTY,
    "repetition_penalty": _POSITIVE,
    "slo_ttft": _POSITIVE,
    "slo_tpot": _POSITIVE,
}
_SPELLINGS = {
    "max_tokens": ("max_completion_tokens", "max_tokens", "max_new_tokens"),
    "slo_ttft": ("slo_ttft", "slo_ttft_s", "slo_ttft_ms"),
    "slo_tpot": ("slo_tpot", "slo_tpot_s", "slo_tpot_ms"),
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

SETTING_NAMES = frozenset(
    fold(spelling) for name in (*_RANGES, "stop", "ignore_eos") for spelling in _SPELLINGS.get(name, (name,))
)


def read_settings(fields: Mapping[str, object], delimiter: str | None) -> dict[str, Any]:
    """Only the settings that are given. `delimiter` is the table's, if the record is a row."""
    settings: dict[str, Any] = {name: read_number_setting(fields, name, delimiter) for name in _RANGES}
    settings["stop"] = _read_stop(fields, is_cell=delimiter is not None)
    settings["ignore_eos"] = _read_flag(fields, "ignore_eos")
    if settings["top_k"] == -1:  # vLLM's spelling of no limit
        settings["top_k"] = 0
    return {name: value for name, value in settings.items() if value is not None}


def read_number_setting(fields: Mapping[str, object], name: str, delimiter: str | None) -> float | None:
    whole, allows, description = _RANGES[name]
    for spelling in _SPELLINGS.get(name, (name,)):
        value = pick(fields, spelling)
        if value is None:
            continue
        in_milliseconds = spelling.endswith("_ms")
        # None of the fractional settings reaches a thousand, so their comma can only be decimal.
        mark = None if whole or in_milliseconds else "," if "," in str(value) else "."
        exact = parse_number(value, spelling, whole=whole, mark=mark, delimiter=delimiter)
        number = int(exact) if whole else float(exact / 1000 if in_milliseconds else exact)
        if not allows(number):
            raise RecordError(f"{spelling} must be {description}, but is {show(value)}.")
        return number
    return None


def _read_stop(fields: Mapping[str, object], is_cell: bool) -> tuple[str, ...] | None:
    value = pick(fields, "stop")
    if value is None and not is_cell:
        value = fields.get("stop") or None  # a line feed looks blank, and is the commonest stop string
    if value is None:
        return None
    if is_cell and isinstance(value, str) and value.startswith(('["', "[]")):
        value = parse_json(value)
    stops = tuple(as_text(item, "stop") for item in (value if isinstance(value, list) else [value]))
    if "" in stops:
        raise RecordError("stop holds an empty string. Remove it.")
    return stops


def _read_flag(fields: Mapping[str, object], name: str) -> bool | None:
    value = pick(fields, name)
    if value is None:
        return None
    flag = _BOOLEANS.get(str(value).strip().lower())
    if flag is None:
        raise RecordError(f"{name} must be true or false, but is {show(value)}.")
    return flag
