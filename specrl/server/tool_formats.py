"""How a model writes reasoning and tool calls: for its prompt, a grammar, and transformers' parser."""

import json
from collections.abc import Sequence
from typing import Any

from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.structured import StructuredOutputsParams, json_rule
from specrl.server.errors import ApiError
from specrl.server.message_parser import MessageParser
from specrl.server.parameters import ChatCall, Function

Json = dict[str, Any]
THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
ANY_TEXT = r"/(.|\n)*/"

_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_REASONING = {"open_pattern": rf"\A\s*{THINK}", "close": END_THINK, "content": "text"}
_QWEN_CALL = {
    "open_pattern": rf"\s*{CALL}",
    "close_pattern": rf"(?<=\}}\s*){END_CALL}",
    "content": "json",
    "transform": {"function": "{content}"},
}
_QWEN_XML_CALL = {
    "open_pattern": rf"\s*{CALL}\s*<function=(?P<name>[^>\n]+)>",
    "close_pattern": rf"</function>\s*{END_CALL}",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": _NAMED,
}
# Llama 3's call is its whole answer.
_LLAMA_CALL = {
    "open_pattern": r'\A\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
    "close_pattern": r"\}\s*\Z",
    "content": "json",
    "transform": _NAMED,
}
_OFFER = (
    "You can call these functions:\n{}\n"
    f'To call one, write {CALL}\n{{{{"name": NAME, "arguments": OBJECT}}}}\n{END_CALL}'
)


class ToolFormat:
    """Told from the chat template. A model whose template knows no tools is prompted to use Qwen's format."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, source = tokenizer, tokenizer.source
        template = json.dumps(source.chat_template)  # it may be several, or none
        self._own: Json | None = getattr(source, "response_template", None)
        self._knows_tools, self._thinks = "tools" in template, THINK in template
        self._is_llama = self._knows_tools and "<|start_header_id|>" in template and CALL not in template
        self._is_xml = "<function=" in template
        self._is_known = self._is_llama or CALL in template or not self._knows_tools
        self._added = source.get_added_vocab()

    def prompt(self, call: ChatCall) -> list[int]:
        messages = [message.for_template() for message in call.messages]
        tools = [tool.model_dump(exclude_unset=True) for tool in call.tools]
        if not self._knows_tools:
            messages, tools = _as_plain_text(messages, tools), []
        return self._tokenizer.encode_chat(
            messages,
            call.chat_template_kwargs,
            tools=tools,
            add_generation_prompt=call.starts_answer,
            continue_final_message=call.continue_final_message,
        )

    def _ending(self, prompt: Sequence[int]) -> str:
        return self._tokenizer.decode(prompt[-16:], special=True).rstrip()

    def _is_thinking(self, prompt: Sequence[int]) -> bool:
        return self._thinks and self._ending(prompt).endswith(THINK)

    def grammar(self, call: ChatCall, prompt: Sequence[int]) -> StructuredOutputsParams | None:
        answer, functions = call.structure(), call.callable_functions
        if functions and not (self._is_known or call.must_call or (self._own and not call.is_constrained)):
            raise ApiError(
                400, 'This model\'s calls can only be forced. Set tool_choice to "required".', "tools"
            )
        if not call.is_constrained or not (functions or self._thinks):
            return answer
        rules, starts = [], []
        if answer and not call.must_call:
            rules, starts = [f"answer: %lark {{\n{answer.lark}\n}}"], ["answer"]
        if functions:
            rules += self._call_rules(functions, call.may_repeat_calls)
            starts.append("calls")
        if functions and not (answer or call.must_call):
            if self._is_llama:
                starts.append(r"/[^{](.|\n)*/")
            else:
                rules.append(self._up_to("to_call", CALL))
                starts += [ANY_TEXT, "to_call rest"]
        thought = ""
        if self._thinks and not (call.continue_final_message or self._ending(prompt).endswith(END_THINK)):
            rules.append(self._up_to("thought", END_THINK))
            thought = r'thought "\n\n"'
            thought = thought if self._is_thinking(prompt) else f"({self._literal(THINK)} {thought})?"
        return StructuredOutputsParams(
            grammar="\n".join([f"start: {thought} ({' | '.join(starts)})", *rules])
        )

    def _literal(self, marker: str) -> str:
        return f"<[{self._added[marker]}]>" if marker in self._added else json.dumps(marker)

    def _up_to(self, name: str, marker: str) -> str:
        """A rule for any text and then the marker."""
        return f"{name}{'' if marker in self._added else '[lazy]'}: {ANY_TEXT} {self._literal(marker)}"

    def _call_rules(self, functions: Sequence[Function], may_repeat: bool) -> list[str]:
        """`calls`, and in Qwen's format `rest`, which is all of that after the first marker."""
        key = "parameters" if self._is_llama else "arguments"
        openings = (json.dumps(f'{{"name": "{function.name}", "{key}": ') for function in functions)
        rules = ["call: " + " | ".join(f'{opening} arguments{n} "}}"' for n, opening in enumerate(openings))]
        for index, function in enumerate(functions):
            schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
            rules.append(f"arguments{index}: {json_rule(schema, is_strict=function.strict)}")
        if self._is_llama:
            return [*rules, "calls: call"]
        more = r'("\n" calls)?' if may_repeat else ""
        rest = rf'rest: "\n" call "\n" {self._literal(END_CALL)} {more}'
        return [*rules, f"calls: {self._literal(CALL)} rest", rest]

    def needs_special_tokens(self, call: ChatCall) -> bool:
        """Whether the parser must see them in the text."""
        markers = [THINK, END_THINK] * self._thinks + [CALL, END_CALL] * bool(call.callable_functions)
        return self._uses_own(call) or not set(markers).isdisjoint(self._tokenizer.special_tokens.values())

    def _uses_own(self, call: ChatCall) -> bool:
        return bool(self._own) and not call.is_constrained

    def parser(self, call: ChatCall, prompt: Sequence[int]) -> MessageParser | None:
        """None where the whole answer is content."""
        if self._own and self._uses_own(call):
            return MessageParser(self._own, self._tokenizer.decode(prompt, special=True), call)
        fields: Json = {"reasoning_content": _REASONING} if self._thinks else {}
        if call.callable_functions:
            qwen = _QWEN_XML_CALL if self._is_xml and not call.is_constrained else _QWEN_CALL
            fields["tool_calls"] = (_LLAMA_CALL if self._is_llama else qwen) | {"repeats": True}
        template = {"start_anchor_pattern": r"\A", "fields": fields | {"content": {}}}
        return MessageParser(template, THINK * self._is_thinking(prompt), call) if fields else None


def _as_plain_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    plain = []
    for message in messages:
        calls = (json.dumps(one["function"], ensure_ascii=False) for one in message.pop("tool_calls", ()))
        message["content"] += "".join(f"{CALL}\n{call}\n{END_CALL}" for call in calls)
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        plain.append(message)
    if not tools:
        return plain
    offer = _OFFER.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    before = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
    return [{"role": "system", "content": before + offer}, *plain]
