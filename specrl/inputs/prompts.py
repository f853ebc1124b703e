"""Prompt files: which field of a record is the prompt, and what comes with it."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from specrl.engine.errors import InputError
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
    pick,
    show,
    show_names,
)
from specrl.inputs.records import read_records
from specrl.inputs.settings import SETTING_NAMES, read_settings

logger = logging.getLogger(__name__)

_PROMPT_FIELDS = ("prompt", "text", "question", "instruction", *LIST_FIELDS)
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
    warn_once = cache(lambda message: logger.warning("%s: %s", path, message))
    prompts = [_read_record(path, record, field, warn_once) for record in records]
    if all(prompt.error for prompt in prompts):
        raise InputError(f"{prompts[0].error} No record in the file can be used.")
    if records[-1].delimiter and fold(prompts[-1].text or "") in ("total", "grandtotal", "sum"):
        warn_once("the last row looks like a row of totals, but is sent as a prompt. Remove it if it is one.")
    return prompts


def _read_record(path: Path, record: Record, field: str | None, warn: Callable[[str], None]) -> Prompt:
    custom_id = None
    try:
        if field is None and isinstance(record.value, str | list):
            return _read_content(record.value, "prompt", record.line)
        if field is not None and isinstance(record.value, str):
            raise RecordError(f"plain text has no field {show(field)}. Leave out --prompt-field.")
        fields = record.fields()
        if (given_id := pick(fields, "custom_id")) is not None:
            custom_id = str(given_id) if type(given_id) is int else as_text(given_id, "custom_id")
        body = fields.get("body")
        if isinstance(body, dict) and (field is None or fold(field) not in fields.keys() - {"body"}):
            prompt = _read_batch_request(body, pick(fields, "url"), record.line)
        else:
            prompt = _read_fields(fields, field or _choose_field(path, record, fields), record, warn)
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
    fields: Mapping[str, object], name: str, record: Record, warn: Callable[[str], None]
) -> Prompt:
    if fold(name) not in fields:
        raise RecordError(f"no field {show(name)} among {show_names(record)}. Check --prompt-field.")
    value, holds_list = pick(fields, name), fold(name) in LIST_FIELDS
    if isinstance(value, str) and (record.delimiter or holds_list):
        is_list_cell = record.delimiter and holds_list and value.startswith("[")
        if is_list_cell or CHAT.match(value) or (STRING_LIST.fullmatch(value) and value.strip("[ ]")):
            value = parse_cell(value, name)
    if isinstance(value, list) and len(value) > 1 and isinstance(value[0], str):
        value = value[0]
        if not holds_list:
            warn(f"a list under {name} is taken as the turns of a chat, and only the first is sent.")
    prompt = _read_content(value, name, record.line)
    text = prompt.text and _with_material(prompt.text, fold(name), fields, warn)
    return dataclasses.replace(prompt, text=text, settings=read_settings(fields, record.delimiter))


def _read_content(value: object, name: str, line: int) -> Prompt:
    if isinstance(value, list):
        if value and isinstance(value[0], dict):
            return Prompt(None, read_chat(value), line)
        if len(value) > 1:
            raise RecordError(f"{name} is a list of {len(value)} items. Give one text in each record.")
        value = value[0] if value else None
    if is_blank(value):
        raise RecordError(f"{name} is empty. Fill it in or remove the record.")
    return Prompt(as_text(value, name), None, line)


def _with_material(text: str, name: str, fields: Mapping[str, object], warn: Callable[[str], None]) -> str:
    """Add what the text is about, from where SQuAD, BoolQ, Self-Instruct, Alpaca and Dolly keep it."""
    if name == "question" and (context := pick(fields, "context", "passage")):
        passages = context if isinstance(context, list) else [context]
        if all(isinstance(passage, str) for passage in passages):
            return "\n\n".join([*(as_text(passage, "context") for passage in passages), text])
        warn("a context that is not text is left out. Join it to the question to have it sent.")
    if name == "instruction":
        instances = pick(fields, "instances")
        if isinstance(instances, str) and instances.startswith("[{"):
            instances = parse_cell(instances, "instances")
        if isinstance(instances, list) and instances:
            fields = fields_of(instances[0], "the first instance")
        if (material := pick(fields, "input", "context")) is not None:
            return f"{text}\n\n{as_text(material, 'input')}"
    return text


def _read_batch_request(given: dict[str, object], url: object, line: int) -> Prompt:
    body = fields_of(given, "body")
    url = url or (_CHAT_URL if "messages" in body else _COMPLETIONS_URL)
    endpoint = "/v1/" + as_text(url, "url").strip().lower().strip("/").removeprefix("v1/")
    if endpoint not in (_CHAT_URL, _COMPLETIONS_URL):
        raise RecordError(f"url must be {_CHAT_URL} or {_COMPLETIONS_URL}, but is {show(url)}.")
    raw = endpoint == _COMPLETIONS_URL
    name = "prompt" if raw else "messages"
    prompt = _read_content(pick(body, name), name, line)
    if raw != (prompt.messages is None):
        raise RecordError(f"{name} must be {'text' if raw else 'a list of messages'} for {endpoint}.")
    known = SETTING_NAMES | _BOOKKEEPING | {name}
    for key, value in given.items():
        if fold(key) not in known and value and value != _DEFAULTS.get(fold(key)):
            raise RecordError(f"{show(key)} is not supported in a prompt file. Remove it from the body.")
    return dataclasses.replace(prompt, raw=raw, settings=read_settings(body, None))
