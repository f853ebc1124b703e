"""Text to token ids and back."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers.decoders import ByteLevel

from specrl.engine.errors import InputError


class Tokenizer:
    """Wraps a transformers tokenizer."""

    def __init__(self, source: Any, eos_ids: Sequence[int] = ()) -> None:
        self.source = source
        # A generation configuration often names only the base model's, and the tokenizer the chat's.
        self.eos_ids = frozenset([*eos_ids, source.eos_token_id]) - {None}
        # A byte-level token that is whole characters has the same text wherever it stands.
        self.is_byte_level = isinstance(
            getattr(getattr(source, "backend_tokenizer", None), "decoder", None), ByteLevel
        )

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The tokens that `decode` leaves out, longest first."""
        added = {
            index: token.content for index, token in self.source.added_tokens_decoder.items() if token.special
        }
        return dict(sorted(added.items(), key=lambda item: -len(item[1])))

    @cached_property
    def known_pieces(self) -> dict[int, str]:
        """The text of tokens that need no context. The detokenizer adds those that it meets."""
        return dict.fromkeys(self.special_tokens if self.is_byte_level else (), "")

    @cached_property
    def some_word(self) -> list[int]:
        return self._encode("a", add_special_tokens=False)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, with whatever special tokens the model starts with."""
        return self._encode(text, add_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Any] = (),
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Ready for the assistant's answer. Without a chat template, the messages joined by blank lines.

        `variables` are for the template, such as Qwen3's `enable_thinking`.
        """
        render, variables = self.source.apply_chat_template, variables or {}
        # Among these is the template itself, which would be a client's code run on the server.
        if reserved := variables and variables.keys() & inspect.signature(render).parameters.keys():
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)}. Leave it out.")
        # A multimodal model's template would write an image's placeholders, with nothing to fill them.
        if any(not isinstance(message.get("content"), str) for message in messages):
            raise InputError("A message's content must be a string: specrl reads no images, audio or video.")
        if not self.source.chat_template:
            return self.encode("\n\n".join(message["content"] for message in messages))
        try:
            text = render(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is the model's own program, and can raise anything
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
