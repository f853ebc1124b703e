"""Prompt files: which field of a record is the prompt, and what comes with it."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from specrl.engine.errors import InputError
from specrl.inputs.chats import read_chat
from specrl.inputs.fields import (
    Record,
    RecordError,
    as_text,
    fields_of,
    fold,
    is_blank,
    pick,
    show,
    show_names,
)
from specrl.inputs.json_records import parse_json
from specrl.inputs.records import read_records
from specrl.inputs.settings import SETTING_NAMES, read_settings
from specrl.inputs.source import located

_LIST_FIELDS = ("turns", "messages", "conversations", "conversation")
_PROMPT_FIELDS = ("prompt", "text", "question", "instruction", *_LIST_FIELDS)
FIELD_ADVICE = "Name the prompt's field or column `prompt`, or choose it with --prompt-field."

_CHAT_URL = "/v1/chat/completions"
_COMPLETIONS_URL = "/v1/completions"
# These parts of a batch request cannot change its text, whatever their values.
_BOOKKEEPING = frozenset(map(fold, ("model", "user", "metadata", "store", "stream", "stream_options")))
_DEFAULTS: dict[str, object] = {"n": 1, "bestof": 1, "responseformat": {"type": "text"}}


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


def read_prompts(path: Path, field: str | None = None) -> list[Prompt]:
    """A prompt for every record, in order. A bad record keeps its place and carries an `error`."""
    records = read_records(path, lambda names: names_prompt(names, field), FIELD_ADVICE)
    return prompts_from_records(path, records, field)


def names_prompt(names: Set[str], field: str | None = None) -> bool:
    """Whether a record with these folded field names holds a prompt."""
    if field is not None:
        return fold(field) in names - {""}
    return not names.isdisjoint(_PROMPT_FIELDS)


def prompts_from_records(path: Path, records: Sequence[Record], field: str | None = None) -> list[Prompt]:
    prompts = [_read_record(path, record, field) for record in records]
    if all(prompt.error for prompt in prompts):
        raise InputError(f"{prompts[0].error} No record in the file can be used.")
    return prompts


def _read_record(path: Path, record: Record, field: str | None) -> Prompt:
    custom_id = None
    try:
        if field is None and isinstance(record.value, str | list):
            return _read_content(record.value, "prompt", record.line)
        if field is not None and isinstance(record.value, str):
            raise RecordError(f"plain text has no field {show(field)}. Leave out --prompt-field.")
        fields = record.fields()
        custom_id = _read_custom_id(fields)
        if isinstance(fields.get("body"), dict) and (
            field is None or fold(field) not in fields.keys() - {"body"}
        ):
            prompt = _read_batch_request(fields, record.line)
        else:
            prompt = _read_fields(fields, field or _choose_field(path, record, fields), record)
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


def _read_fields(fields: Mapping[str, object], name: str, record: Record) -> Prompt:
    if fold(name) not in fields:
        raise RecordError(f"no field {show(name)} among {show_names(record)}. Check --prompt-field.")
    value = pick(fields, name)
    if fold(name) in _LIST_FIELDS and record.delimiter and isinstance(value, str) and value.startswith("["):
        value = parse_json(value)
    prompt = _read_content(value, name, record.line)
    text = prompt.text
    if fold(name) == "instruction" and text is not None and (material := _instruction_input(fields)):
        text = f"{text}\n\n{material}"
    return dataclasses.replace(prompt, text=text, settings=read_settings(fields, record.delimiter))


def _read_content(value: object, name: str, line: int) -> Prompt:
    if isinstance(value, list):
        if value and isinstance(value[0], dict):
            return Prompt(None, read_chat(value), line)
        if len(value) > 1 and fold(name) not in _LIST_FIELDS:
            raise RecordError(f"{name} is a list of {len(value)} items. Give one text in each record.")
        value = value[0] if value else None
    if is_blank(value):
        raise RecordError(f"{name} is empty. Fill it in or remove the record.")
    return Prompt(as_text(value, name), None, line)


def _instruction_input(fields: Mapping[str, object]) -> str | None:
    """What the instruction is about, where Self-Instruct, Alpaca and Dolly keep it."""
    instances = pick(fields, "instances")
    if isinstance(instances, list) and instances:
        fields = fields_of(instances[0], "the first instance")
    material = pick(fields, "input", "context")
    return None if material is None else as_text(material, "input")


def _read_custom_id(fields: Mapping[str, object]) -> str | None:
    value = pick(fields, "custom_id")
    if value is None:
        return None
    return str(value) if type(value) is int else as_text(value, "custom_id")


def _read_batch_request(fields: Mapping[str, object], line: int) -> Prompt:
    body = fields_of(fields["body"], "body")
    url = pick(fields, "url") or (_CHAT_URL if "messages" in body else _COMPLETIONS_URL)
    endpoint = "/v1/" + as_text(url, "url").strip().lower().strip("/").removeprefix("v1/")
    if endpoint not in (_CHAT_URL, _COMPLETIONS_URL):
        raise RecordError(f"url must be {_CHAT_URL} or {_COMPLETIONS_URL}, but is {show(url)}.")
    raw = endpoint == _COMPLETIONS_URL
    name = "prompt" if raw else "messages"
    prompt = _read_content(pick(body, name), name, line)
    if raw != (prompt.messages is None):
        raise RecordError(f"{name} must be {'text' if raw else 'a list of messages'} for {endpoint}.")
    for key, value in body.items():
        is_known = key == name or key in SETTING_NAMES or key in _BOOKKEEPING
        if not is_known and value and value != _DEFAULTS.get(key):
            spelling = next(
                given for given in cast("dict[str, object]", fields["body"]) if fold(given) == key
            )
            raise RecordError(f"{show(spelling)} is not supported in a prompt file. Remove it from the body.")
    return dataclasses.replace(prompt, raw=raw, settings=read_settings(body, None))
