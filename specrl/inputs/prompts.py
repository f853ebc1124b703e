"""Prompt files: which field of a record is the prompt, and what comes with it."""

import dataclasses
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.cells import CHAT, STRING_LIST, parse_cell
from specrl.inputs.chats import read_chat
from specrl.inputs.fields import (
    LIST_FIELDS,
    Record,
    RecordError,
    as_text,
    fields_of,
    fold,
    is_blank,
    located,
    others,
    pick,
    report_unused,
    show,
    show_names,
)
from specrl.inputs.material import MATERIAL_NAMES, instances_of, refuse_material, with_material, with_system
from specrl.inputs.records import read_records
from specrl.inputs.settings import SETTING_NAMES, read_settings
from specrl.inputs.unsupported import refuse_unsupported

_PROMPT_FIELDS = ("prompt", "text", "question", "instruction", *LIST_FIELDS)
FIELD_ADVICE = "Name the prompt's field or column `prompt`, or choose it with --prompt-field."

_CHAT_URL = "/v1/chat/completions"
_COMPLETIONS_URL = "/v1/completions"
# These parts of a batch request cannot change its text, whatever their values.
_BOOKKEEPING = frozenset(map(fold, ("model", "user", "metadata", "store", "stream", "stream_options")))
_TOTALS = ("total", "totals", "grandtotal", "sum")


@dataclass(frozen=True)
class Prompt:
    """Exactly one of `text` and `messages` is set, unless `error` is."""

    text: str | None  # a single user message
    messages: list[dict[str, str]] | None  # a chat that ends on the turn to answer
    line: int
    custom_id: str | None = None
    raw: bool = False  # `text` is to be continued as it is, with no chat template
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None


def read_prompts(path: Path, field: str | None = None, sheet: str | None = None) -> list[Prompt]:
    """A prompt for every record, in order. A bad record keeps its place and carries an `error`."""
    records = read_records(path, lambda names: names_prompt(names, field), FIELD_ADVICE, sheet)
    return prompts_from_records(path, records, field)


def names_prompt(names: Set[str], field: str | None = None) -> bool:
    """Whether a record with these folded field names holds a prompt."""
    if field is not None:
        return fold(field) in names - {""}
    return not names.isdisjoint(_PROMPT_FIELDS)


def prompts_from_records(path: Path, stream: Iterator[Record], field: str | None = None) -> list[Prompt]:
    records = list(islice(stream, limits.MAX_RECORDS + 1))
    if len(records) > limits.MAX_RECORDS:
        raise InputError(f"{path} has more than {limits.MAX_RECORDS:,} records. Use a part of it.")
    unused: dict[str, object] = {}
    prompts = [_read_record(path, record, field, unused) for record in records]
    if len(records) > 1 and records[-1].delimiter and fold(prompts[-1].text or "") in _TOTALS:
        message = "this looks like a row of totals. Remove it, or move it up if it is a prompt."
        prompts[-1] = Prompt(None, None, records[-1].line, error=located(path, records[-1].line, message))
    if all(prompt.error for prompt in prompts):
        raise InputError(f"{prompts[0].error} No record in the file can be used.")
    report_unused(path, unused)
    return prompts


def _read_record(path: Path, record: Record, field: str | None, unused: dict[str, object]) -> Prompt:
    """This and the functions below add to `unused` the fields that they leave unread."""
    custom_id = None
    try:
        if field is None and isinstance(record.value, str | list):
            return _read_content(record.value, "prompt", record.line, unused)
        if field is not None and isinstance(record.value, str):
            raise RecordError(f"plain text has no field {show(field)}. Leave out --prompt-field.")
        fields = record.fields()
        if (given_id := pick(fields, "custom_id")) is not None:
            custom_id = str(given_id) if type(given_id) is int else as_text(given_id, "custom_id")
        body = fields.get("body")
        if isinstance(body, dict) and (field is None or fold(field) not in fields.keys() - {"body"}):
            rest = others(record.value, {"customid", "method", "url", "body"})
            if stray := [name for name in rest if fold(name) in SETTING_NAMES | MATERIAL_NAMES]:
                raise RecordError(f"{show(stray[0])} is outside the request's body. Move or remove it.")
            prompt = _read_batch_request(body, pick(fields, "url"), record.line, unused)
        else:
            name = field or _choose_field(path, record, fields)
            rest = others(record.value, SETTING_NAMES | MATERIAL_NAMES | {"customid", fold(name)})
            prompt = _read_fields(fields, name, record, unused)
        refuse_unsupported(rest, "the record")
        unused |= rest
        return dataclasses.replace(prompt, custom_id=custom_id)
    except RecordError as error:
        return Prompt(None, None, record.line, custom_id, error=located(path, record.line, str(error)))


def _choose_field(path: Path, record: Record, fields: Mapping[str, object]) -> str:
    present = [name for name in _PROMPT_FIELDS if name in fields]
    # Some data sets count their turns in a field of that name.
    filled = [name for name in present if not is_blank(fields[name]) and not isinstance(fields[name], int)]
    if len(filled) > 1:
        message = f"the prompt could be {' or '.join(filled)}. Choose one with --prompt-field."
        raise InputError(located(path, record.line, message))
    if not present:
        raise RecordError(f"no prompt among {show_names(record)}. {FIELD_ADVICE}")
    return (filled or present)[0]


def _read_fields(
    fields: Mapping[str, object], name: str, record: Record, unused: dict[str, object]
) -> Prompt:
    if fold(name) not in fields:
        raise RecordError(f"no field {show(name)} among {show_names(record)}. Check --prompt-field.")
    value, holds_list = pick(fields, name), fold(name) in LIST_FIELDS
    if isinstance(value, str) and (record.delimiter or holds_list):
        is_list_cell = record.delimiter and holds_list and value.startswith("[")
        if is_list_cell or CHAT.match(value) or (STRING_LIST.fullmatch(value) and value.strip("[ ]")):
            value = parse_cell(value, name)
    if isinstance(value, list) and len(value) > 1 and isinstance(value[0], str):
        if not holds_list:
            raise RecordError(
                f"{name} is a list of {len(value)} texts, which could be turns or separate prompts. "
                "Name the field `turns`, or give one text in each record."
            )
        value, unused[f"{name} after the first"] = value[0], True
    prompt = _read_content(value, name, record.line, unused)
    beside = {key: item for key, item in fields.items() if key != fold(name)}
    if len(instances_of(beside)) > 1:
        unused["instances after the first"] = True
    if prompt.messages:
        refuse_material(beside)
        text, messages = None, with_system(prompt.messages, beside)
    else:
        text = with_material(prompt.text or "", fold(name), beside)
        messages = with_system([{"role": "user", "content": text}], beside)
    settings = read_settings(beside, record.delimiter)
    if text and len(messages) == 1:
        return Prompt(text, None, record.line, settings=settings)
    return Prompt(None, messages, record.line, settings=settings)


def _read_content(value: object, name: str, line: int, unused: dict[str, object]) -> Prompt:
    if isinstance(value, list):
        if value and isinstance(value[0], dict):
            return Prompt(None, read_chat(value, unused), line)
        if len(value) > 1:
            raise RecordError(f"{name} is a list of {len(value)} items. Give one text in each record.")
        value = value[0] if value else None
    if is_blank(value):
        raise RecordError(f"{name} is empty. Fill it in or remove the record.")
    return Prompt(as_text(value, name), None, line)


def _read_batch_request(
    given: dict[str, object], url: object, line: int, unused: dict[str, object]
) -> Prompt:
    body = fields_of(given, "body")
    url = url or (_CHAT_URL if "messages" in body else _COMPLETIONS_URL)
    endpoint = "/v1/" + as_text(url, "url").strip().lower().strip("/").removeprefix("v1/")
    if endpoint not in (_CHAT_URL, _COMPLETIONS_URL):
        raise RecordError(f"url must be {_CHAT_URL} or {_COMPLETIONS_URL}, but is {show(url)}.")
    raw = endpoint == _COMPLETIONS_URL
    name = "prompt" if raw else "messages"
    prompt = _read_content(pick(body, name), name, line, unused)
    if raw != (prompt.messages is None):
        raise RecordError(f"{name} must be {'text' if raw else 'a list of messages'} for {endpoint}.")
    unused |= (rest := others(given, SETTING_NAMES | {name}))
    refuse_unsupported(others(rest, _BOOKKEEPING), "the body", also_unknown=True)
    return dataclasses.replace(prompt, raw=raw, settings=read_settings(body, None))
