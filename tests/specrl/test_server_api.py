"""The API, through the official client."""

import json
import math
from itertools import accumulate

import openai
import pytest

from specrl.engine.requests import Output, Request, SamplingParams, TokenLogprobs
from specrl.server import limits
from specrl.server.parameters import CompletionCall
from specrl.server.replies import CompletionReply
from specrl.server.spelling import Spelling
from tests.serving import ALLOW_COMPLETIONS, serving
from tests.tiny import Scripted, open_tiny, run

pytestmark = ALLOW_COMPLETIONS


@pytest.fixture(scope="module")
def seen():
    """The latency targets of the latest step."""
    return []


@pytest.fixture(scope="module")
def server(tiny_target, tiny_draft, seen):
    def depth_3(observation):
        seen[:] = [(state["slo_ttft"], state["slo_tpot"]) for state in observation.arrays.sequences]
        return [3] * len(observation)

    engine = open_tiny(tiny_target, tiny_draft, max_model_len=256)
    engine.prepare_to_serve()
    with serving(engine, Scripted(depth_3), slo_ttft=9.0) as server:
        yield server


@pytest.fixture(scope="module")
def plain(tiny_target):
    engine = open_tiny(tiny_target, "ngram")

    def generate(prompt, choice=0, **params):
        request = Request(
            engine.tokenizer.encode(prompt), SamplingParams(**{"max_tokens": 16} | params), choice
        )
        return run(engine, [request])[0][0]

    return generate


def test_a_completion_is_plain_decodings(server, plain):
    reply = server.complete("Once upon")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (plain("Once upon").text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (9, 16, 25)


def test_a_chat_uses_the_template_and_streams_the_same(server, plain):
    wanted = plain("<user>Hello\n<assistant>").text
    message = server.chat([{"type": "text", "text": "Hello"}]).choices[0].message
    assert (message.role, message.content) == ("assistant", wanted)
    *chunks, last = server.chat("Hello", stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage.completion_tokens) == ([], 16)


def test_a_chats_earlier_turns_are_not_read_again(server):
    first = [{"role": "system", "content": "Be brief. " * 10}, {"role": "user", "content": "Hi"}]
    answer = server.chat(messages=first).choices[0].message
    before = server.metric("prefill_tokens_total")
    reply = server.chat(messages=[*first, answer.model_dump(), {"role": "user", "content": "More"}])
    assert 0 < server.metric("prefill_tokens_total") - before < reply.usage.prompt_tokens - 100


def test_a_chat_without_max_tokens_runs_to_the_end_of_the_context(server):
    assert server.chat("x" * 200, max_tokens=openai.omit).usage.total_tokens == 256


def test_several_prompts_and_samples(server, plain):
    settings = {"temperature": 0.8, "seed": -5, "top_p": 0.9}
    wanted = [
        plain(prompt, choice, top_k=20, **settings).text for prompt in ("ab", "c") for choice in range(3)
    ]
    given = {"n": 3, "extra_body": {"top_k": 20}} | settings
    reply = server.complete(["ab", "c"], **given)
    assert [choice.text for choice in reply.choices] == wanted
    assert len(set(wanted)) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 96)
    texts = [""] * 6
    for chunk in server.complete(["ab", "c"], stream=True, **given):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == wanted


def test_a_prompt_of_token_ids(server, plain):
    assert server.complete(server.engine.tokenizer.encode("abc")).choices[0].text == plain("abc").text


@pytest.mark.parametrize("chosen", [(0, -1.0), (1, -2.0), (3, -9.0)])
def test_a_token_spelled_alike_never_replaces_a_likelier_one(chosen):
    call = CompletionCall.read({"prompt": "a", "logprobs": 3})
    spellings = [Spelling(text, text.encode()) for text in "ssts"]
    reply = CompletionReply(call, [Request([2], call.sampling())], "tiny", spellings.__getitem__)
    entry = TokenLogprobs(chosen[1], [(0, -1.0), (1, -2.0), (2, -3.0)])
    logprobs = reply.whole([(0, Output(0, [chosen[0]], "s", [entry], "length"))])["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"] == [{"s": -1.0, "t": -3.0}]
    assert logprobs["token_logprobs"] == [chosen[1]]


def test_the_bytes_of_the_tokens_spell_the_text(server):
    choice = server.chat(logprobs=True, max_tokens=40).choices[0]
    spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelled.decode(errors="replace") == choice.message.content


def test_latency_targets_reach_the_controller(server, seen):
    server.complete()
    assert seen == [(9.0, math.inf)]
    missed = server.metric("missed_targets_total")
    server.complete(extra_body={"slo_ttft": 1e-9, "slo_tpot": 0.5})
    assert seen == [(1e-9, 0.5)]
    assert server.metric("missed_targets_total") == missed + 1


def test_models_health_and_metrics(server, tiny_target):
    server.complete(max_tokens=30)
    assert [model.id for model in server.client.models.list()] == [tiny_target]
    assert server.client.models.retrieve(tiny_target).id == tiny_target
    assert server.http.get("/health").json()["status"] == "ok"
    for name in ("step_seconds_count", "wasted_flops_total", "ttft_seconds_count", "prompt_tokens_total"):
        assert server.metric(name) > 0
    assert 3 in server.depths()
    assert (
        0
        < server.metric("accepted_tokens_total", position="2")
        < server.metric("draft_tokens_total", position="2")
    )
    assert [sample.value for name in ("queue_length", "kv_cache_use") for sample in server.samples(name)] == [
        0,
        0,
    ]


def test_every_chunk_can_carry_the_usage_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(server.chat(max_tokens=200, logprobs=True, stream=True, stream_options=options))
    so_far = list(accumulate(len(chunk.choices[0].logprobs.content) for chunk in chunks[:-1]))
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*so_far, 200]


def test_template_variables_reach_the_template(server, monkeypatch):
    monkeypatch.setattr(server.engine.tokenizer.source, "chat_template", "{{ 'a' * count }}")
    assert server.chat(extra_body={"chat_template_kwargs": {"count": 7}}).usage.prompt_tokens == 7
    with pytest.raises(openai.BadRequestError, match="template refuses"):
        server.chat(extra_body={"chat_template_kwargs": {"count": "7"}})


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_gives_the_prompt_and_its_scores(server, as_ids):
    answer = server.complete("Once é", max_tokens=3, logprobs=1).choices[0]
    prompt = server.engine.tokenizer.encode("Once é") if as_ids else "Once é"
    echoed = server.complete(prompt, max_tokens=3, logprobs=1, echo=True).choices[0]
    scores = echoed.logprobs.token_logprobs
    assert echoed.text == "Once é" + answer.text
    assert echoed.logprobs.text_offset[:8] == [0, 1, 2, 3, 4, 5, 6, 6]
    assert (scores[0], scores[7:]) == (None, pytest.approx(answer.logprobs.token_logprobs))
    chunks = server.complete(prompt, max_tokens=3, logprobs=1, echo=True, stream=True)
    assert [score for chunk in chunks for score in chunk.choices[0].logprobs.token_logprobs] == scores
    alone = server.complete(prompt, max_tokens=0, logprobs=1, echo=True)
    assert (alone.choices[0].text, alone.choices[0].logprobs.token_logprobs) == ("Once é", scores[:7])
    assert alone.usage.completion_tokens == 0


def test_biases_and_stop_tokens_reach_the_engine(server):
    (token,) = server.engine.tokenizer.encode("z")
    assert server.complete(logit_bias={str(token): 100}).choices[0].text == "z" * 16
    more = {"stop_token_ids": [token], "min_tokens": 4, "min_p": 0.1}
    assert server.complete(logit_bias={str(token): 100}, extra_body=more).usage.completion_tokens == 5


def test_a_refusal_is_logged_without_the_prompt(server, caplog, monkeypatch):
    template = "{{ raise_exception(messages[0].content) }}"
    monkeypatch.setattr(server.engine.tokenizer.source, "chat_template", template)
    for more in ({}, {"best_of": 2}, {"top_p": "my secret"}):
        with pytest.raises(openai.BadRequestError):
            server.chat("my secret", extra_body=more)
    assert all(cause in caplog.text for cause in ("chat template", "best_of is not", "top_p is wrong"))
    assert "secret" not in caplog.text


def test_harmless_defaults_pass(server):
    replayed = {"role": "assistant", "content": "a", "type": "text", "refusal": None, "annotations": [1]}
    server.chat(messages=[replayed], store=True, service_tier="flex", stream_options={"other": True})
    server.complete(best_of=1, echo=False, logit_bias={}, suffix=None, user="me", extra_body={"top_k": -1})
    server.chat(tools=[], tool_choice="none", response_format={"type": "text"}, store=False, top_logprobs=0)


@pytest.mark.parametrize(
    ("api", "name", "value"),
    [
        ("chat", "echo", True),
        ("complete", "best_of", 2),
        ("complete", "logit_bias", {"1": 500}),
        ("complete", "logit_bias", {"999": 5}),
        ("complete", "logit_bias", {"word": 5}),
        ("complete", "stop_token_ids", [999]),
        ("complete", "min_tokens", 17),
        ("complete", "min_p", 2),
        ("complete", "unheard_of", 0),
        ("complete", "top_logprobs", 2),
        ("complete", "logprobs", True),
        ("complete", "logprobs", 21),
        ("complete", "max_tokens", 0),
        ("complete", "max_tokens", "9"),
        ("complete", "temperature", -1),
        ("complete", "temperature", 10**400),
        ("complete", "n", limits.MAX_N + 1),
        ("complete", "seed", 2**64),
        ("complete", "stop", [""]),
        ("complete", "stop", ["x"] * (limits.MAX_STOPS + 1)),
        ("complete", "stream", "yes"),
        ("complete", "slo_tpot", 0),
        ("complete", "prompt", ""),
        ("complete", "prompt", []),
        ("complete", "prompt", [999]),
        ("complete", "prompt", ["a", 1]),
        ("complete", "prompt", "x" * 256),
        ("complete", "prompt", "x" * 100_000),
        ("complete", "prompt", ["x"] * (limits.MAX_SEQUENCES + 1)),
        ("chat", "tools", [{"type": "web_search"}]),
        ("chat", "response_format", {"type": "json_object"}),
        ("chat", "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("chat", "messages", [{"role": "assistant", "content": "x", "tool_calls": [{"id": "a"}]}]),
        ("chat", "messages", []),
        ("chat", "messages", ["hi"]),
        ("chat", "messages", [{"role": "function", "content": "x"}]),
        ("chat", "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_or_unsupported_parameter_gets_400(server, api, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        getattr(server, api)(extra_body={name: value})
    assert caught.value.param.startswith(name)


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[]", 400),
        (b"\xff\xfe\xfd", 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "\\ud800": 1}', 400),
        (b"[" * 200_000, 400),
        (json.dumps({"prompt": "x" * limits.MAX_BODY_BYTES}).encode(), 413),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_gets_an_error_in_openais_shape(server, content, status):
    for body in (content, iter([content])):  # with a length, and in chunks
        response = server.http.post("/v1/completions", content=body)
        assert response.status_code == status
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_unknown_routes(server):
    assert server.http.post("/v1/embeddings").json()["error"]["type"] == "invalid_request_error"
    assert server.http.get("/v1/completions").status_code == 405
