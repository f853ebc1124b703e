"""Fields that would change an answer in a way that specrl cannot follow. They make a record bad."""

import json
from collections.abc import Mapping
from contextlib import suppress

from specrl.inputs.fields import RecordError, fold, is_blank, show
from specrl.inputs.neutral_values import NEUTRAL_VALUES

_TOOLS = "tool_calls function_calls"
_MEDIA = "image images image_url image_path img picture photo video videos audio audios"
_MORE_TEXT = "history chat_history documents choices options reasoning_content"
_FORMS = "guided_json guided_regex guided_choice guided_grammar structured_outputs grammar json_schema"
_TEMPLATES = "chat_template chat_template_kwargs reasoning_effort"
_SAMPLING = "allowed_token_ids stop_sequences stop_strings truncate_prompt_tokens min_new_tokens"
_NESTED = "sampling_params generation_config generation_kwargs parameters extra_body"
_SWITCHES = "do_sample enable_thinking add_special_tokens"
_ONLY_IF_EMPTY = " ".join((_TOOLS, _MEDIA, _MORE_TEXT, _FORMS, _TEMPLATES, _SAMPLING, _NESTED, _SWITCHES))

# By folded name, the values that have no effect. An empty value never has one.
_HARMLESS: dict[str, tuple[object, ...]] = {
    **{fold(name): () for name in _ONLY_IF_EMPTY.split()},
    **{fold(name): (1,) for name in ("n", "num_beams", "num_return_sequences", "typical_p")},
    **{fold(name): values for name, values in NEUTRAL_VALUES.items()},
}


def refuse_unsupported(given: Mapping[str, object], where: str, *, also_unknown: bool = False) -> None:
    """Raise RecordError for an unsupported field. `given` has the unread fields, as the file spells them."""
    for name, value in given.items():
        harmless = _HARMLESS.get(fold(name), (False,) if also_unknown else None)
        if harmless is not None and not is_blank(value) and _typed(value) not in (*harmless, None, [], {}):
            raise RecordError(
                f"{show(name)} is not supported, and would change the answer. Remove it from {where}."
            )


def _typed(value: object) -> object:
    """Parse a table cell's text, such as 1, FALSE or [], as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower())
    return value
