"""A controller changes speed, never text."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from specrl.engine.builtin.detokenizer import TextStream
from specrl.engine.core.settings import Setting
from specrl.engine.errors import InputError
from specrl.engine.models.tokenizer import Tokenizer
from specrl.engine.policy.rules import Rule
from specrl.engine.recording.recordings import UNKNOWN
from specrl.engine.requests import Request, SamplingParams
from tests.engine.traffic import check_random_traffic, texts
from tests.tiny import GraphBackend, all_pages_are_free, open_tiny, run

WARM = SamplingParams(40, temperature=1, seed=3)
PROMPTS = [[7], [1, 2, 3] * 9, list(range(256)), list(range(100, 117))]
SETTINGS = [
    Setting(1),
    Setting(8),
    Setting(8, threshold=0.3),
    Setting(6, trim=True),
    Setting(8, min_confidence=0.4),
    Setting(8, ema_lead=1),
    Setting(lookup_from=1, lookup_depth=8),
    Setting(5, threshold=0.1, trim=True, lookup_from=2, lookup_depth=4),
]


@pytest.fixture(scope="module")
def engine(tiny_target, tiny_draft):
    return open_tiny(tiny_target, tiny_draft)


@pytest.fixture(scope="module", params=[None, GraphBackend()], ids=["cpu", "graphs"])
def cramped(request, tiny_target, tiny_draft):
    engine = open_tiny(tiny_target, tiny_draft, request.param, kv_cache_tokens=128, max_batch_size=4)
    engine.prepare_to_serve()
    return engine


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_every_rule_gives_plain_text(engine, setting):
    requests = [Request(p, params) for p in PROMPTS for params in (WARM, replace(WARM, top_k=9, top_p=0.8))]
    outputs, records = run(engine, requests, Rule({1: setting}))
    assert [(o.token_ids, o.text, o.finish_reason) for o in outputs] == texts(engine, requests)
    assert all(output.text == engine.tokenizer.decode(output.token_ids) for output in outputs)
    assert sum(record.drafted.sum() for record in records) > 0
    for r in records:
        assert (np.diff([r.plan.depths, r.drafted, r.used, r.accepted], axis=0) <= 0).all()


def test_without_a_draft_model_depths_go_to_lookup(engine, tiny_target):
    requests = [Request(prompt, WARM) for prompt in PROMPTS]
    outputs, records = run(open_tiny(tiny_target, "ngram"), requests, Rule({1: Setting(4)}))
    assert [output.token_ids for output in outputs] == [tokens for tokens, _, _ in texts(engine, requests)]
    assert any(record.used.any() for record in records)


def test_both_models_reuse_a_prefix(tiny_target):
    engine, shared = open_tiny(tiny_target, tiny_target), list(range(64))
    request, rule = Request([*shared, 9, 9], WARM), Rule({1: Setting(3)})
    expected = texts(open_tiny(tiny_target, "ngram"), [request])[0][0]
    engine.prepare_to_serve()
    run(engine, [Request([*shared, 1], WARM)], rule)
    engine.submit(request)
    assert engine.advance(rule).prefill.tokens == 1
    engine.reset()
    (output,), records = run(engine, [request], rule)
    assert output.token_ids == expected
    assert records[0].observation.draft_lag[0] == 1
    assert all((record.accepted == record.used).all() for record in records)


def test_a_text_ends_at_the_context_limit(tiny_target, tiny_draft):
    engine = open_tiny(tiny_target, tiny_draft, max_model_len=32)
    (output,), _ = run(engine, [Request([1] * 20, WARM)], Rule({1: Setting(8)}))
    assert (len(output.token_ids), output.finish_reason) == (12, "length")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [([], "empty"), ([1] * 2048, "too long"), ([256], "vocabulary"), ([-1], "vocabulary")],
)
def test_an_impossible_prompt_is_refused(engine, prompt, cause):
    with pytest.raises(InputError, match=cause):
        engine.submit(Request(prompt))
    assert engine.num_requests == 0


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    is_compiled=st.booleans(),
    text=st.text("ab é語🙂", max_size=20),
    stop=st.lists(st.text("ab語", min_size=1, max_size=3), max_size=2),
)
def test_a_stream_gives_the_text_before_the_first_stop(engine, is_compiled, text, stop):
    source, names = engine.tokenizer.source, ("encode", "decode", "eos_token_id", "added_tokens_decoder")
    tokenizer = (
        engine.tokenizer
        if is_compiled
        else Tokenizer(SimpleNamespace(**{name: getattr(source, name) for name in names}))
    )
    stream, streamed = TextStream(tokenizer, stop), ""
    for token in engine.tokenizer.encode(text):
        if not stream.stopped:
            streamed += stream.push([token])[0]
    seen = next((text[:n] for n in range(len(text) + 1) if any(s in text[:n] for s in stop)), text)
    streamed += "" if stream.stopped else stream.push([], is_last=True)[0]
    assert streamed == seen[: min((seen.find(s) for s in stop if s in seen), default=None)]


def test_a_stray_byte_costs_the_next_word_no_space():
    pieces = ["▁a", "<0xC3>", "<0xA9>", "<0x80>", "▁b", "a"]
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = tokenizers.decoders
    raw.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    stream = TextStream(Tokenizer(PreTrainedTokenizerFast(tokenizer_object=raw)), ())
    assert stream.push([0, 1, 2, 3, 4, 4], is_last=True)[0] == "aé\ufffd b b"


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_random_traffic_gives_plain_text_and_returns_every_page(engine, cramped, seed):
    check_random_traffic(engine, cramped, seed)


@pytest.mark.parametrize("params", [SamplingParams(60), WARM, replace(WARM, top_k=5, presence_penalty=1)])
@pytest.mark.parametrize("setting", [Setting(4), Setting(lookup_from=1, lookup_depth=4)], ids=str)
def test_a_recording_predicts_live_acceptance_exactly(engine, params, setting):
    request = Request(PROMPTS[1], params)
    recording = engine.record([request])[0]
    assert len(recording) == params.max_tokens and UNKNOWN not in recording.hits
    position = 0
    for record in run(engine, [request], Rule({1: setting}))[1]:
        used, accepted = int(record.used[0]), int(record.accepted[0])
        assert record.observation.lookup_match[0] == recording.lookup_match[position]
        if setting.depth:
            assert accepted == recording.hits[position : position + used].cumprod().sum()
            miss = position + accepted
            path = np.array([*recording.confidence[position : miss + 1], *recording.after_miss[miss]])[:used]
            np.testing.assert_allclose(record.signals[0, :used][path > 0], path[path > 0], atol=1e-4)
        else:
            assert accepted == min(used, recording.lookup_run[position])
        position += accepted + 1
    assert all_pages_are_free(engine)


def test_recording_with_no_time_still_gives_one(engine):
    assert engine.record([Request(prompt, WARM) for prompt in PROMPTS * 5], seconds=0)
    assert engine.num_requests == 0 and all_pages_are_free(engine)


@pytest.mark.parametrize(
    "limits",
    [{}, {"max_batch_size": 1, "max_depth": 1}, {"max_model_len": 2}, {"kv_cache_tokens": 16}],
    ids=str,
)
def test_a_profile_covers_both_models_and_spoils_no_cached_text(tiny_target, tiny_draft, limits):
    engine = open_tiny(tiny_target, tiny_draft, **limits)
    requests = [Request([1] if limits else list(range(50)), replace(WARM, max_tokens=9))]
    expected = texts(engine, requests)
    costs = engine.profile(0)
    assert costs.target.tokens[:4] == costs.draft.tokens[:4] == (1, 2, 4, 8)
    assert costs.target.knee_tokens >= 1 and costs.target.flops_per_token > 0
    assert all_pages_are_free(engine)
    assert texts(engine, requests) == expected
