"""Sampling settings and latency targets that a record carries."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from specrl.engine.errors import InputError
from specrl.engine.requests import SamplingParams
from specrl.inputs.cells import STRING_LIST, parse_cell
from specrl.inputs.fields import RecordError, as_text, fold, pick, show
from specrl.inputs.numbers import parse_number

_WHOLE = ("max_tokens", "min_tokens", "top_k", "seed")
_FRACTIONS = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_OTHERS = ("stop", "stop_token_ids", "logit_bias", "ignore_eos")
_SPELLINGS = {
    "max_tokens": (
        *("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"),
        *("output_tokens_count", "completion_tokens_count", "output_tokens", "output_len", "output_length"),
    ),
    "slo_ttft": ("slo_ttft", "slo_ttft_s", "slo_ttft_ms"),
    "slo_tpot": ("slo_tpot", "slo_tpot_s", "slo_tpot_ms"),
}
_PARAMS = TypeAdapter(SamplingParams)

TARGET_NAMES = frozenset(map(fold, _SPELLINGS["slo_ttft"] + _SPELLINGS["slo_tpot"]))
SETTING_NAMES = TARGET_NAMES.union(map(fold, _WHOLE + _FRACTIONS + _OTHERS + _SPELLINGS["max_tokens"]))


def read_settings(fields: Mapping[str, object], delimiter: str | None) -> dict[str, Any]:
    """Only the settings that are given. `delimiter` is the table's, if the record is a row."""
    settings: dict[str, Any] = {name: _read_number(fields, name, delimiter) for name in _WHOLE + _FRACTIONS}
    settings |= {name: _read_other(fields, name, is_cell=delimiter is not None) for name in _OTHERS}
    settings = {name: value for name, value in settings.items() if value is not None}
    if settings.get("top_k") == -1:  # vLLM's spelling of no limit
        settings["top_k"] = 0
    try:
        # A max_tokens left to the command line is checked against min_tokens when the request is made.
        params = _PARAMS.validate_python({"max_tokens": max(settings.get("min_tokens", 1), 1), **settings})
    except (InputError, ValidationError) as error:
        raise RecordError(_explain(error)) from None
    for stop in params.stop:
        as_text(stop, "stop")
    return {name: getattr(params, name) for name in settings} | read_targets(fields, delimiter)


def read_targets(fields: Mapping[str, object], delimiter: str | None) -> dict[str, float]:
    targets = {}
    for name in () if TARGET_NAMES.isdisjoint(fields) else ("slo_ttft", "slo_tpot"):
        if (seconds := _read_number(fields, name, delimiter)) is not None:
            if seconds <= 0:
                raise RecordError(f"{name} must be above 0, not {seconds}.")
            targets[name] = seconds
    return targets


def _read_number(fields: Mapping[str, object], name: str, delimiter: str | None) -> float | None:
    given = {}
    for spelling in _SPELLINGS.get(name, (name,)):
        if (value := pick(fields, spelling)) is not None:
            whole, in_milliseconds = name in _WHOLE, spelling.endswith("_ms")
            # None of the fractional settings reaches a thousand, so their comma can only be decimal.
            mark = None if whole or in_milliseconds else "," if "," in str(value) else "."
            exact = parse_number(value, spelling, whole=whole, mark=mark, delimiter=delimiter)
            given[spelling] = int(exact) if whole else float(exact / 1000 if in_milliseconds else exact)
    if len(set(given.values())) > 1:
        raise RecordError(f"{' and '.join(given)} are one setting, with different values. Keep one.")
    return next(iter(given.values()), None)


def _read_other(fields: Mapping[str, object], name: str, is_cell: bool) -> object:
    value = pick(fields, name)
    if name == "stop" and not is_cell and value is None:
        value = fields.get(name) or None  # a line feed looks blank, and is the commonest stop string
    elif isinstance(value, str) and (name != "stop" or (is_cell and STRING_LIST.fullmatch(value))):
        value = value.strip() if name == "ignore_eos" else parse_cell(value, name)
    if isinstance(value, dict):  # Arrow gives every row the keys of all rows, and fills them with nulls
        return {token: bias for token, bias in value.items() if bias is not None}
    return [value] if name.startswith("stop") and isinstance(value, str | int) else value


def _explain(error: InputError | ValidationError) -> str:
    if isinstance(error, InputError):
        return str(error)
    first = error.errors()[0]
    if not first["loc"]:
        return first["msg"].removeprefix("Value error, ")
    return f"{first['loc'][0]} holds {show(first['input'])}. {first['msg']}."
