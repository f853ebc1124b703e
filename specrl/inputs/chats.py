"""OpenAI and ShareGPT conversations as role and content pairs."""

from specrl.inputs.fields import RecordError, as_text, fields_of, fold, pick, show

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
}


def read_chat(turns: list[object]) -> list[dict[str, str]]:
    """The conversation up to the turn to answer: a recorded last answer is left off."""
    messages = [_read_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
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
    return {"role": role, "content": as_text(content, f"the content of {what}")}


def _read_part(part: object, what: str) -> str:
    fields = fields_of(part, f"a part of {what}")
    if "text" not in fields:
        raise RecordError(f"{what} has a part of type {show(fields.get('type'))}. Only text is supported.")
    return as_text(pick(fields, "text") or "", f"a part of {what}")
