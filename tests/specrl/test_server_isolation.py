"""No client gains speed from another's text, so none can confirm it by timing."""

import openai
import pytest

from specrl.engine.policy.rules import OFF
from specrl.engine.requests import Request, SamplingParams
from tests.serving import ALLOW_COMPLETIONS, serving
from tests.tiny import Scripted, open_tiny, run

pytestmark = ALLOW_COMPLETIONS

PROMPT = "Record 4471 of the northern clinic: the diagnosis is private. Summarise this for the ward."
DEEP = Scripted(lambda observation: [4] * len(observation))


def test_a_prefix_is_shared_only_within_one_client(tiny_target):
    clients = [
        ("a", {}),
        ("b", {}),
        *(("a", {name: "x"}) for name in ("user", "cache_salt", "safety_identifier", "prompt_cache_key")),
        ("b", {"user": "x"}),
        ("a", {"user": "y"}),
        ("a", {"user": "x", "cache_salt": "yz"}),
        ("a", {"user": "zx", "cache_salt": "y"}),
    ]
    with serving(open_tiny(tiny_target, "ngram"), OFF, api_key="a, b,") as server:
        server.http.headers["Authorization"] = "Bearer a"

        def tokens_read(key, fields):
            before = server.metric("prefill_tokens_total")
            client = server.client.with_options(api_key=key)
            client.completions.create(model="tiny", prompt=PROMPT, max_tokens=1, extra_body=fields)
            return server.metric("prefill_tokens_total") - before

        assert {tokens_read(*client) for client in clients} == {len(PROMPT) - 1}
        assert max(tokens_read(*client) for client in clients) < 16
        with pytest.raises(openai.BadRequestError, match="cache_salt"):
            tokens_read("a", {"cache_salt": ""})


def test_each_key_opens_the_metrics_and_nothing_else_does(tiny_target):
    with serving(open_tiny(tiny_target, "ngram"), OFF, api_key="a,b,") as server:
        for header, status in {"Bearer a": 200, "Bearer b": 200, "Bearer a,b,": 401, "Bearer": 401}.items():
            assert server.http.get("/metrics", headers={"Authorization": header}).status_code == status
        assert server.http.get("/metrics").status_code == 401
        assert not server.samples("engine_healthy")


def test_the_draft_models_cache_keeps_clients_apart(tiny_target, tiny_draft):
    engine = open_tiny(tiny_target, tiny_draft)
    engine.prepare_to_serve()

    def lag(salt):
        engine.submit(Request(list(range(70)), SamplingParams(4), cache_salt=salt))
        engine.fill()
        unread = int(engine.observe().draft_lag[0])
        while engine.num_requests:
            engine.advance(DEEP)
        return unread

    assert [lag(salt) for salt in "aba"] == [69, 69, 5]


def test_the_suffix_table_keeps_clients_apart(tiny_target):
    engine = open_tiny(tiny_target, "suffix", share_suffix=True)
    engine.prepare_to_serve()

    def steps(salt):
        request = Request([1, 2, 3], SamplingParams(60, 1.5, seed=1, ignore_eos=True), cache_salt=salt)
        return len(run(engine, [request], DEEP)[1])

    first, stranger, unsalted, again = map(steps, ("a", "b", "", "a"))
    assert min(first, stranger, unsalted) > 2 * again
