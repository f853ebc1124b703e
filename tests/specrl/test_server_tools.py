"""Schemas, tool calls and reasoning, as OpenAI's client sees them."""

import json
from contextlib import ExitStack
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.policy.rules import PLANNER
from specrl.server.parameters import ChatCall
from specrl.server.tool_formats import ToolFormat
from tests.serving import ALLOW_COMPLETIONS, serving
from tests.tiny import open_tiny
from tests.tiny_chat import PERSON, TEMPLATES, chat_pair, chat_tokenizer

pytestmark = ALLOW_COMPLETIONS

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 200}
TOOLS = [
    {"type": "function", "function": {"name": "enrol", "parameters": PERSON, "strict": True}},
    {"type": "function", "function": {"name": "rest"}},
]
ENROL = {"type": "function", "function": {"name": "enrol"}}


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "cloudy"]
    is_warm: bool


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ExitStack() as stack:
        pairs = {name: chat_pair(tmp_path_factory.mktemp("chat"), name) for name in TEMPLATES}
        yield {name: stack.enter_context(serving(open_tiny(*pair), PLANNER)) for name, pair in pairs.items()}


@pytest.fixture
def server(servers):
    return servers["no tools"]


def token_of(server, text):
    (token,) = server.engine.tokenizer.encode(text)
    return str(token)


def without_thinking(server):
    added = server.engine.tokenizer.source.get_added_vocab()
    return {str(added["<think>"]): -100} if "<think>" in added else {}


def both_ways(server, **given):
    """The whole answer's choice, once a stream has given the same."""
    given = ASK | {"logit_bias": without_thinking(server)} | given
    whole = server.client.chat.completions.create(**given).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**given, stream=True):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices[0]

    def said(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return (
            choice.finish_reason,
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", ""),
            calls,
        )

    assert said(streamed) == said(whole)
    return whole


@pytest.mark.parametrize("template", TEMPLATES)
def test_parse_gives_the_model(servers, template):
    server = servers[template]
    given = ASK | {"response_format": Weather, "logit_bias": without_thinking(server)}
    parsed = server.client.chat.completions.parse(**given).choices[0].message.parsed
    with server.client.chat.completions.stream(**given) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Weather)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_tool_loop(servers, template):
    server = servers[template]
    choice = both_ways(server, tools=TOOLS, tool_choice=ENROL)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "enrol")
    jsonschema.validate(json.loads(call.function.arguments), PERSON)
    messages = [
        *ASK["messages"],
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "done!"},
    ]
    tokens = server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    prompt = server.engine.tokenizer.decode(tokens)
    assert "done!" in prompt and "age_in_years" in prompt and "rest" in prompt
    assert both_ways(server, messages=messages, tools=TOOLS, tool_choice="none", max_tokens=8).message.content
    required = both_ways(server, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert [(one.function.name, one.function.arguments) for one in required.message.tool_calls] == [
        ("rest", "{}")
    ]


def test_a_strict_call_that_the_model_chooses_follows_its_schema(servers):
    server = servers["qwen"]
    bias = without_thinking(server) | {token_of(server, "<tool_call>"): 30}
    (call,) = both_ways(
        server, tools=TOOLS[:1], logit_bias=bias, parallel_tool_calls=False
    ).message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PERSON)


def test_a_schema_binds_only_what_follows_the_reasoning(servers):
    server = servers["qwen"]
    bias = {token_of(server, "<think>"): 50, token_of(server, "</think>"): 0.5}
    schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    message = both_ways(server, response_format=schema, logit_bias=bias, max_tokens=900).message
    jsonschema.validate(json.loads(message.content), PERSON)
    assert message.reasoning_content and "think>" not in message.reasoning_content


CALLED = [("enrol", {"given_name": "<b>", "age_in_years": 3})]
ARGUMENTS = json.dumps(CALLED[0][1])
QWEN = f'<tool_call>\n{{"name": "enrol", "arguments": {ARGUMENTS}}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=enrol>\n<parameter=given_name>\n<b>\n</parameter>\n"
    "<parameter=age_in_years>\n3\n</parameter>\n</function>\n</tool_call>"
)


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content", "calls"),
    [
        (
            "qwen",
            f"<think>\na < b</think>\n\nOne moment.\n{QWEN}\n{QWEN}",
            "a < b",
            "One moment.",
            2 * CALLED,
        ),
        ("qwen", "Just <b>text</b> with <think> in it. ", "", "Just <b>text</b> with <think> in it. ", []),
        (
            "qwen",
            "So <tool_call>\n{oops}\n</tool_call> on",
            "",
            "So <tool_call>\n{oops}\n</tool_call> on",
            [],
        ),
        ("qwen", "So " + QWEN[:40], "", "So " + QWEN[:40], []),
        ("qwen", "<think>cut off", "cut off", "", []),
        ("qwen-xml", f"<think>hm</think>\n\n{XML}", "hm", "", CALLED),
        ("llama", f'{{"name": "enrol", "parameters": {ARGUMENTS}}}', "", "", CALLED),
        ("llama", '{"name": "Ann"} is JSON', "", '{"name": "Ann"} is JSON', []),
        ("no tools", QWEN, "", "", CALLED),
    ],
)
def test_an_answer_is_split_alike_in_any_chunks(template, text, reasoning, content, calls):
    tools = [{"type": "function", "function": {"name": "enrol", "parameters": PERSON}}]
    form, call = ToolFormat(Tokenizer(chat_tokenizer(template))), ChatCall.read(ASK | {"tools": tools})
    for size in (1, 7, len(text)):
        parser, starts = form.parser(call, form.prompt(call)), range(0, len(text), size)
        deltas = [parser.delta(text[start : start + size], start == starts[-1]) for start in starts]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas).strip() == reasoning
        assert "".join(delta["content"] for delta in deltas) == content
        made = [one["function"] for delta in deltas for one in delta.get("tool_calls", ())]
        assert [(one["name"], json.loads(one["arguments"])) for one in made] == calls


def test_a_models_own_response_template_is_used():
    source = chat_tokenizer()
    fields = {"thinking": {"open": "[[", "close": "]]", "content": "text"}, "content": {}}
    source.response_template = {"start_anchor": "<assistant>", "fields": fields}
    form, call = ToolFormat(Tokenizer(source)), ChatCall.read(ASK)
    delta = form.parser(call, form.prompt(call)).delta("[[why]]because", True)
    assert (delta["reasoning_content"], delta["content"]) == ("why", "because")


def test_vllms_structured_outputs_bind_both_apis(server):
    body = {"structured_outputs": {"choice": ["left", "right"]}}
    assert server.complete(extra_body=body).choices[0].text in ("left", "right")
    assert server.chat(extra_body=body).choices[0].message.content in ("left", "right")
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        ("response_format", {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ("structured_outputs", {"structured_outputs": {"json": {"not": {}}}}, "not"),
        (
            "structured_outputs",
            {"structured_outputs": {"regex": "a{99999}{99999}{99999}" * 9999}},
            "characters",
        ),
        ("structured_outputs", {"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern"),
        ("tool_choice", {"tools": TOOLS[1:], "tool_choice": ENROL}, "not in tools"),
        (
            "tools",
            {
                "tools": [
                    {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": 3}}}
                ]
            },
            "type",
        ),
        ("tools", {"tools": TOOLS * 65}, "128"),
        (
            "continue_final_message",
            {"continue_final_message": True, "add_generation_prompt": True},
            "not both",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_schema_or_tool_gets_a_400_with_its_cause(server, name, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        server.chat(extra_body=body)
    assert caught.value.param.startswith(name) and server.chat().choices


def test_token_ids_are_those_that_the_model_read_and_wrote(server):
    wanted = {"return_token_ids": True}
    answer, tokenizer = server.chat(extra_body=wanted), server.engine.tokenizer
    counted = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hello"}]}).json()
    assert answer.prompt_token_ids == counted["tokens"] and counted["count"] == answer.usage.prompt_tokens
    ids = answer.choices[0].token_ids
    assert tokenizer.decode(ids) == answer.choices[0].message.content
    chunks = list(server.chat(extra_body=wanted, stream=True))
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == ids
    (choice,) = server.complete(counted["tokens"], extra_body=wanted).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (counted["tokens"], ids)
    assert server.http.post("/tokenize", json={"prompt": "age"}).json()["tokens"] == tokenizer.encode("age")


def test_a_final_message_can_be_continued(servers):
    server, messages = servers["llama"], [*ASK["messages"], {"role": "assistant", "content": "It is"}]
    answer = server.chat(
        messages=messages, extra_body={"continue_final_message": True, "return_token_ids": True}
    )
    assert server.engine.tokenizer.decode(answer.prompt_token_ids).endswith("<assistant>It is")


@pytest.mark.parametrize("length", [3000, 100_000])
def test_an_overflow_has_openais_code(server, length):
    with pytest.raises(openai.BadRequestError, match="too long") as caught:
        server.chat("#" * length)
    assert caught.value.code == "context_length_exceeded"
