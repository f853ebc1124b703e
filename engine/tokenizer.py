"""Text to token ids and back."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jinja2
from tokenizers.decoders import DecodeStream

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


class _PythonDecodeStream:
    """`DecodeStream`, for the few tokenizers that the tokenizers library does not run."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._known = 0  # how many of them have been given out

    def step(self, tokenizer: Tokenizer, token: int) -> str | None:
        self._ids.append(token)
        new = tokenizer.decode(self._ids)[len(tokenizer.decode(self._ids[: self._known])) :]
        if not new or new.endswith("\ufffd"):
            return None
        del self._ids[: self._known]  # a token's text can depend on the one before it
        self._known = len(self._ids)
        return new


class TextStream:
    """Decodes token by token, whatever a step delivers, and never lets out a piece of a stop string."""

    _MAX_PENDING = 64  # tokens; many in a row can end inside a character, but not this many in valid text

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._pending: list[int] = []  # whose text is not yet certain
        self._held = ""
        self.stopped = False
        self._restart()

    def _restart(self) -> None:
        backend = getattr(self._tokenizer.source, "backend_tokenizer", None)
        self._step: Callable[[int], str | None] = (
            partial(_PythonDecodeStream().step, self._tokenizer)
            if backend is None
            else partial(DecodeStream(skip_special_tokens=True).step, backend)
        )

    def push(self, tokens: Sequence[int], is_last: bool = False) -> tuple[str, int]:
        """The text that is now certain, and how many tokens it took: fewer if they reach a stop string."""
        text = self._held
        for count, token in enumerate(tokens, 1):
            text += self._decode(token)
            if self._stop:
                seen = text + self._pending_text()
                if cuts := [cut for stop in self._stop if (cut := seen.find(stop)) >= 0]:
                    self.stopped = True
                    return seen[: min(cuts)], count
        if is_last:
            return text + self._pending_text(), len(tokens)
        if self._stop:
            starts = range(max(0, len(text) - max(map(len, self._stop))), len(text))
            cut = next((i for i in starts if any(s.startswith(text[i:]) for s in self._stop)), len(text))
            text, self._held = text[:cut], text[cut:]
        return text, len(tokens)

    def _decode(self, token: int) -> str:
        try:
            piece = self._step(token)
        except Exception:  # the library's only class: a stray byte has changed text that is already out
            self._pending.append(token)
            return self._give_up()
        if piece is not None:
            self._pending.clear()
            return piece
        self._pending.append(token)
        if len(self._pending) % self._MAX_PENDING == 0 and self._pending_text():
            return self._give_up()
        return ""

    def _pending_text(self) -> str:
        """Broken characters and all."""
        return self._tokenizer.decode(self._pending) if self._pending else ""

    def _give_up(self) -> str:
        text = self._pending_text()
        self._pending.clear()
        self._restart()
        # SentencePiece drops the space before a text's first word, and the next word is not that.
        for token in self._tokenizer.source.encode("a", add_special_tokens=False):
            self._step(token)
        return text
