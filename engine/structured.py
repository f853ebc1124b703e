"""What an answer must look like, as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specrl.engine.errors import InputError

MAX_GRAMMAR_CHARS = 2**17
# One way to space it: a model cannot loop on whitespace, and all punctuation is forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}


class GrammarError(InputError):
    """A grammar is invalid, unsupported or too large. What follows a colon may quote it."""


def json_rule(schema: str | Mapping[str, Any], *, is_strict: bool = True) -> str:
    """Unless strict, keywords that a grammar cannot hold are passed over."""
    try:
        keywords = json.loads(schema) if isinstance(schema, str) else schema
        options = _SPACING | ({} if is_strict else _LENIENT)
        return "%json " + json.dumps({**keywords, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"The schema must be a JSON object: {error}.") from None


@dataclass(frozen=True, eq=False)
class StructuredOutputsParams:
    """Exactly one of these. The names are vLLM's."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None

    def __post_init__(self) -> None:
        if sum(value is not None and value is not False for value in vars(self).values()) != 1:
            raise GrammarError("Give exactly one of json, regex, choice, grammar and json_object.")
        if self.choice is not None and (
            isinstance(self.choice, str) or {type(one) for one in self.choice} != {str}
        ):
            raise GrammarError("choice must be a list of one or more strings.")
        if any(0xD800 <= ord(character) < 0xE000 for character in (self.grammar or self.regex or "")):
            raise GrammarError("The grammar is not valid Unicode. Remove its lone surrogates.")
        if len(self.grammar or self.lark) > MAX_GRAMMAR_CHARS:
            raise GrammarError(
                f"The schemas or the grammar have more than {MAX_GRAMMAR_CHARS} characters. Shorten them."
            )

    @cached_property
    def lark(self) -> str:
        import llguidance
        from llguidance.gbnf_to_lark import any_to_lark

        if self.grammar is not None:
            try:
                return any_to_lark(self.grammar)
            except Exception as error:  # its parser raises the base class
                raise GrammarError(f"The grammar is neither Lark nor GBNF: {str(error)[:300]}") from None
        if self.regex is not None:
            return f"start: /{llguidance.regex_to_lark(self.regex)}/"
        if self.choice is not None:
            return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, self.choice))
        return "start: " + json_rule({"type": "object"} if self.json is None else self.json)
