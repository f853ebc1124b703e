"""What a record adds to its prompt: a system message, and the text that the prompt is about."""

from collections.abc import Mapping

from specrl.inputs.cells import STRING_LIST, parse_cell
from specrl.inputs.fields import RecordError, as_text, fields_of, fold, pick

_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "prefix")  # the last: guidellm
_CONTEXT = ("context", "contexts", "passage", "passages")
MATERIAL_NAMES = frozenset(map(fold, (*_SYSTEM, *_CONTEXT, "input", "instances")))


def with_material(text: str, name: str, fields: Mapping[str, object]) -> str:
    """Join a prompt to its context and inputs.

    SQuAD and BoolQ put the context first; Alpaca, Dolly and Self-Instruct put the instruction first.
    """
    # Some data sets keep a finished prompt beside the parts that it was made from.
    context, inputs = (
        [part for part in parts if name == "instruction" or f"\n{part.strip()}\n" not in f"\n{text}\n"]
        for parts in _material(fields)
    )
    return "\n\n".join([text, *inputs, *context] if name == "instruction" else [*context, text, *inputs])


def refuse_material(fields: Mapping[str, object]) -> None:
    if any(_material(fields)):
        raise RecordError("a chat has no place for the record's input or context. Put it in a message.")


def with_system(messages: list[dict[str, str]], fields: Mapping[str, object]) -> list[dict[str, str]]:
    given = {as_text(value, name) for name in _SYSTEM if (value := pick(fields, name)) is not None}
    if not given:
        return messages
    own = {message["content"] for message in messages if message["role"] == "system"}
    if len(given | own) > 1:
        raise RecordError("the record has two different system messages. Keep one.")
    return messages if own else [{"role": "system", "content": given.pop()}, *messages]


def instances_of(fields: Mapping[str, object]) -> list[object]:
    """Self-Instruct's examples of a task."""
    instances = pick(fields, "instances")
    if isinstance(instances, str) and instances.startswith("["):
        instances = parse_cell(instances, "instances")
    return instances if isinstance(instances, list) else [instances] if isinstance(instances, dict) else []


def _material(fields: Mapping[str, object]) -> tuple[list[str], list[str]]:
    """The contexts and the inputs."""
    sources = [fields, *(fields_of(first, "the first instance") for first in instances_of(fields)[:1])]
    context, inputs = (
        [text for source in sources for name in names for text in _texts(pick(source, name), name)]
        for names in (_CONTEXT, ("input",))
    )
    return context, inputs


def _texts(value: object, name: str) -> list[str]:
    if name != "input" and isinstance(value, str) and STRING_LIST.fullmatch(value):
        value = parse_cell(value, name)
    return [
        as_text(item, name) for item in (value if isinstance(value, list) else [value]) if item is not None
    ]
