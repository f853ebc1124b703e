"""What a client gets while the server speculates: stops, sampling, logprobs, and freed sequences."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from specrl.engine.policy.rules import OFF
from specrl.engine.policy.version1 import DepthActions
from specrl.engine.requests import Request, SamplingParams
from tests.serving import ALLOW_COMPLETIONS, pinned_policy, serving, wait_for
from tests.tiny import Scripted, all_pages_are_free, open_tiny, run

pytestmark = ALLOW_COMPLETIONS

PROMPT = "Once upon"


@pytest.fixture(scope="module")
def self_draft_server(tiny_target):
    with serving(open_tiny(tiny_target, tiny_target), OFF) as server:
        yield server


@pytest.fixture
def server(self_draft_server):
    yield self_draft_server
    self_draft_server.engine.tokenizer.eos_ids = frozenset()


def set_depth(server, depth):
    guard = server.service.worker.controller.switchback.own.guard
    guard.controller, guard.reason = Scripted(lambda observation: [depth] * len(observation)), None


@pytest.fixture(scope="module")
def plain(tiny_target):
    engine = open_tiny(tiny_target, "ngram")
    return lambda prompt, **params: run(
        engine, [Request(engine.tokenizer.encode(prompt), SamplingParams(**params))]
    )[0][0]


def streamed(chunks):
    chunks = [chunk for chunk in chunks if chunk.choices]
    return "".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason


def test_an_eos_inside_a_step_ends_the_text(server, plain):
    tokens, tokenizer = plain(PROMPT, max_tokens=8).token_ids, server.engine.tokenizer
    set_depth(server, 5)
    for token in tokens:
        tokenizer.eos_ids = frozenset([token])
        wanted = tokenizer.decode(tokens[: tokens.index(token)])
        assert streamed(server.complete(PROMPT, stream=True)) == (wanted, "stop")


@pytest.fixture(scope="module")
def stop_case(plain):
    """A prompt, a stop string of two tokens that starts after the second, and the text before it."""
    for prompt in (f"Story {number}" for number in range(100)):
        text = plain(prompt, max_tokens=12).text
        for start in range(2, len(text) - 1):
            if (stop := text[start : start + 2]).isascii() and text.index(stop) == start:
                return prompt, stop, text[:start]


def test_a_stop_string_is_seen_at_every_depth(server, stop_case):
    prompt, stop, wanted = stop_case
    for depth in range(9):
        set_depth(server, depth)
        choice = server.complete(prompt, stop=stop).choices[0]
        assert (choice.text, choice.finish_reason) == (wanted, "stop")
        assert streamed(server.complete(prompt, stop=[stop], stream=True)) == (wanted, "stop")


def test_tokens_and_logprobs_end_with_the_text(server, plain, stop_case):
    prompt, stop, _ = stop_case
    wanted = plain(prompt, stop=stop, logprobs=2)
    spellings = set()
    for depth in range(9):
        set_depth(server, depth)
        reply = server.complete(prompt, stop=stop, logprobs=2)
        logprobs = reply.choices[0].logprobs
        assert reply.usage.completion_tokens == len(logprobs.tokens) == len(wanted.token_ids)
        assert logprobs.token_logprobs == pytest.approx([one.logprob for one in wanted.logprobs], abs=1e-4)
        assert {len(top) for top in logprobs.top_logprobs} == {2}
        parts = [c.choices[0].logprobs for c in server.complete(prompt, stop=stop, logprobs=2, stream=True)]
        assert [offset for part in parts for offset in part.text_offset] == logprobs.text_offset
        spellings |= {tuple(logprobs.tokens), tuple(token for part in parts for token in part.tokens)}
    assert len(spellings) == 1


def test_metrics_count_nothing_past_the_end(server, plain):
    tokens = plain(PROMPT, max_tokens=3).token_ids
    server.engine.tokenizer.eos_ids = frozenset([tokens[2]])
    set_depth(server, 7)
    generated, accepted = server.metric("generated_tokens_total"), server.metric("accepted_tokens_total")
    assert server.complete(PROMPT).usage.completion_tokens == 3
    assert server.metric("generated_tokens_total") - generated == 3
    assert server.metric("accepted_tokens_total") - accepted <= 3


def test_a_seed_holds_among_any_neighbours(server, plain):
    seeded, greedy = {"seed": 7, "temperature": 1}, {"temperature": 0}
    crowd = [seeded, greedy, {"temperature": 1}, {"seed": 8, "temperature": 1}] * 2
    wanted = [plain(PROMPT, max_tokens=16, **settings).text for settings in (seeded, greedy)]
    for depth in (0, 4):
        set_depth(server, depth)
        assert [server.complete(PROMPT, **seeded).choices[0].text for _ in range(2)] == [wanted[0]] * 2
        with ThreadPoolExecutor(8) as pool:
            texts = list(pool.map(lambda given: server.complete(PROMPT, **given).choices[0].text, crowd))
        assert texts[:2] == texts[4:6] == wanted
        assert texts[2] != texts[6]


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 1.5}, {"repetition_penalty": 1.3}, {"presence_penalty": 1.5}]
)
def test_penalties_apply_to_every_token(server, plain, penalty):
    wanted = plain("go go go go", max_tokens=60, **penalty).text
    assert wanted != plain("go go go go", max_tokens=60).text
    for depth in (0, 1, 6):
        set_depth(server, depth)
        assert server.complete("go go go go", max_tokens=60, extra_body=penalty).choices[0].text == wanted


@pytest.mark.parametrize("alternatives", [0, 3])
def test_logprobs_are_the_targets(server, plain, alternatives):
    wanted = plain("<user>Hello\n<assistant>", max_tokens=16, logprobs=alternatives).logprobs
    set_depth(server, 4)
    content = server.chat("Hello", logprobs=True, top_logprobs=alternatives).choices[0].logprobs.content
    for entry, (logprob, top) in zip(content, wanted, strict=True):
        assert entry.logprob == pytest.approx(logprob, abs=1e-4)
        assert [one.logprob for one in entry.top_logprobs] == pytest.approx([v for _, v in top], abs=1e-4)


def test_a_full_cache_preempts(tiny_target, tiny_draft, plain):
    engine = open_tiny(tiny_target, tiny_draft, kv_cache_tokens=256)
    prompts = [f"{number}" * 30 for number in range(8)]
    with serving(engine, Scripted(lambda observation: [8] * len(observation))) as server:
        chunks = server.complete(prompts, max_tokens=60, stream=True)
        with pytest.raises(openai.BadRequestError, match="300 tokens of cache"):
            server.complete("x" * 30, max_tokens=270)
        texts = [""] * 8
        for chunk in chunks:
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert server.chat("x" * 200, max_tokens=openai.omit).usage.total_tokens == 256
    assert texts == [plain(prompt, max_tokens=60).text for prompt in prompts]
    assert engine.scheduler.preemptions


def test_a_client_that_leaves_frees_its_sequence(tiny_target, tiny_draft, plain):
    engine = open_tiny(tiny_target, tiny_draft, max_batch_size=1)
    long = {"prompt": "a", "max_tokens": 2000}
    with serving(engine, Scripted(lambda observation: [1] * len(observation))) as server:

        def leave(connection, aborts):
            connection.close()
            wait_for(lambda: server.metric("sequences_total", reason="abort") == aborts)

        unstreamed = server.send_without_reading(**long)
        wait_for(lambda: len(engine.scheduler.running))
        queued = server.send_without_reading(**long, stream=True)
        wait_for(lambda: len(engine.scheduler.waiting))
        leave(queued, 1)
        leave(unstreamed, 2)
        stream = server.complete(**long, stream=True)
        next(stream)
        bystander = server.complete(PROMPT, stream=True)
        leave(stream, 3)
        assert streamed(bystander) == (plain(PROMPT, max_tokens=16).text, "length")
    assert not engine.num_requests
    assert all_pages_are_free(engine)


@pytest.mark.parametrize(("action", "depth"), [(0, 2), (-1, 5)])
def test_actions_map_to_depths(tiny_target, action, depth):
    engine = open_tiny(tiny_target, tiny_target)
    policy = pinned_policy(engine.priors, {}, action, DepthActions(min_depth=2, max_depth=5, depth_only=True))
    with serving(engine, policy) as server:
        server.complete(max_tokens=18)
        assert server.depths() == {depth}
