"""Text to token ids and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from specrl.engine.errors import InputError


class Tokenizer:
    """Wraps a transformers tokenizer."""

    def __init__(self, source: Any, eos_ids: Sequence[int] = ()) -> None:
        self.source = source
        self.eos_ids = frozenset(eos_ids or ([] if source.eos_token_id is None else [source.eos_token_id]))

    def encode(self, text: str) -> list[int]:
        """A raw prompt, with whatever special tokens the model starts with."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Ready for the assistant's answer. Without a chat template, the messages joined by blank lines."""
        if not self.source.chat_template:
            return self.encode("\n\n".join(message["content"] for message in messages))
        try:
            text = self.source.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses these messages: {error}") from error
        return self._encode(text, add_special_tokens=False)

    def encode_prompt(self, text: str, *, raw: bool = False) -> list[int]:
        """One user message, or with `raw` the text as it is."""
        if not text.strip():
            raise InputError("The prompt is empty. Give it some text.")
        return self.encode(text) if raw else self.encode_chat([{"role": "user", "content": text}])

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise InputError("The prompt is not valid Unicode. Save it as UTF-8.") from None
        return list(self.source.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, token_ids: Sequence[int], *, special: bool = False) -> str:
        """Ids past the vocabulary, which a padded embedding table can produce, have no text."""
        return str(
            self.source.decode(
                list(token_ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
        )


class TextStream:
    """Decodes token by token, and never lets out a piece of a stop string."""

    _MAX_PENDING = 64  # tokens; many in a row can end inside a character, but not this many in valid text

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._decoded: list[int] = []  # the last piece: a token's text can depend on the one before it
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that is now certain."""
        self._pending.append(token)
        return self._release(final=False)

    def flush(self) -> str:
        return "" if self.stopped else self._release(final=True)

    def _release(self, final: bool) -> str:
        decode = self._tokenizer.decode
        new = decode(self._decoded + self._pending)[len(decode(self._decoded)) :]
        text = self._held + new
        if cuts := [cut for stop in self._stop if (cut := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(cuts)]
        if final:
            return text
        if new.endswith("\ufffd") and len(self._pending) < self._MAX_PENDING:
            return ""
        self._decoded, self._pending = self._pending if new else self._decoded, []
        first = max(0, len(text) - max(map(len, self._stop), default=0))
        doubtful = (
            i for i in range(first, len(text)) if any(stop.startswith(text[i:]) for stop in self._stop)
        )
        cut = next(doubtful, len(text))
        self._held = text[cut:]
        return text[:cut]
