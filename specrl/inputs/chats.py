"""OpenAI and ShareGPT conversations as role and content pairs."""

from specrl.inputs.fields import RecordError, as_text, fields_of, fold, others, pick, show
from specrl.inputs.unsupported import refuse_unsupported

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
}
_MESSAGE_NAMES = frozenset(("role", "from", "content", "value", "name"))


def read_chat(turns: list[object], unused: dict[str, object]) -> list[dict[str, str]]:
    """The conversation up to the turn to answer: a recorded last answer is left off.

    Adds to `unused` the fields of messages that it does not read.
    """
    messages = [_read_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    for number, turn in enumerate(turns, 1):
        unused |= (rest := others(turn, _MESSAGE_NAMES))
        if number <= len(messages):
            refuse_unsupported(rest, f"message {number}")
    user_turns = [message["content"] for message in messages if message["role"] == "user"]
    if not user_turns or not user_turns[-1].strip():
        raise RecordError("the chat has no user message to answer. Add one, or remove the record.")
    return messages


def _read_message(turn: object, what: str) -> dict[str, str]:
    fields = fields_of(turn, what)
    speaker = pick(fields, "role", "from")
    role = _ROLES.get(fold(speaker)) if isinstance(speaker, str) else None
    if role is None:
        raise RecordError(f"the role of {what} must be system, user or assistant, but is {show(speaker)}.")
    content = pick(fields, "content", "value")
    if content is None:
        content = fields.get("content", fields.get("value"))  # blank text is still text
    if isinstance(content, list):
        content = "\n".join(_read_part(part, what) for part in content)
    if content is None:  # as in a call to a tool
        refuse_unsupported(others(turn, _MESSAGE_NAMES), what)
    message = {"role": role, "content": as_text(content, f"the content of {what}")}
    name = pick(fields, "name")  # some chat templates print the speaker's
    return message if name is None else message | {"name": as_text(name, f"the name in {what}")}


def _read_part(part: object, what: str) -> str:
    fields = fields_of(part, f"a part of {what}")
    if fields.get("text") is None and ("text" not in fields or fields.get("type") not in (None, "text")):
        raise RecordError(f"{what} has a part of type {show(fields.get('type'))}. Only text is supported.")
    return as_text(pick(fields, "text") or "", f"a part of {what}")
