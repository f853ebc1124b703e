"""Faults that other engines shipped. The target as its own draft makes step boundaries known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from specrl.engine.control.rules import OFF, Rule, Setting
from specrl.engine.errors import InputError
from specrl.engine.requests import Request, SamplingParams
from tests.tiny import (
    Scripted,
    all_pages_are_free,
    blurred,
    build_model,
    open_tiny,
    run,
    sample_rows,
    save_model,
)

PROMPT = [10, 20, 30, 40, 50]
GREEDY = SamplingParams(24)


def depth(tokens):
    return Rule({1: Setting(tokens)})


def one(engine, params=GREEDY, controller=OFF, prompt=PROMPT):
    return run(engine, [Request(prompt, params)], controller)[0][0]._replace(id=0)


def tokens_of(engine, requests, controller=OFF):
    return [output.token_ids for output in run(engine, requests, controller)[0]]


@pytest.fixture(scope="module")
def own_draft(tiny_target):
    return open_tiny(tiny_target, tiny_target)


@pytest.fixture(scope="module")
def pair(tiny_target, tiny_draft):
    return open_tiny(tiny_target, tiny_draft)


def test_fault_01_eos_inside_a_step(own_draft, monkeypatch):
    plain = one(own_draft).token_ids
    for eos in plain[:8]:
        monkeypatch.setattr(own_draft.tokenizer, "eos_ids", {eos})
        output = one(own_draft, controller=depth(5))
        assert (output.token_ids, output.finish_reason) == (plain[: plain.index(eos) + 1], "stop")
        assert output.text == own_draft.tokenizer.decode(output.token_ids[:-1])
        assert one(own_draft, replace(GREEDY, ignore_eos=True), depth(5)).token_ids == plain


@pytest.fixture(scope="module")
def stopping(own_draft):
    """Settings whose stop string is two whole tokens of the plain text, and the text before it."""
    plain = one(own_draft, SamplingParams(60))
    pieces = (own_draft.tokenizer.decode(plain.token_ids[i : i + 2]) for i in range(2, 58))
    stop = next(piece for piece in pieces if piece.isascii())
    return SamplingParams(60, stop=(stop,), logprobs=2), plain.text[: plain.text.index(stop)]


@pytest.mark.parametrize("tokens", range(9))
def test_fault_02_a_stop_string_inside_or_across_steps(own_draft, stopping, tokens):
    params, text = stopping
    output = one(own_draft, params, depth(tokens))
    assert (output.text, output.finish_reason) == (text, "stop")


def test_fault_03_no_surplus_tokens_or_logprobs_after_a_stop(own_draft, stopping):
    plain = one(own_draft, stopping[0])
    for tokens in range(1, 9):
        output = one(own_draft, stopping[0], depth(tokens))
        assert output.token_ids == plain.token_ids
        assert len(output.logprobs) == len(plain.token_ids)


def test_fault_04_tokens_past_the_end_are_not_counted(own_draft, monkeypatch):
    monkeypatch.setattr(own_draft.tokenizer, "eos_ids", {one(own_draft).token_ids[2]})
    (output,), (record,) = run(own_draft, [Request(PROMPT, GREEDY)], depth(7))
    assert record.delivered[0] == record.accepted[0] == record.finished[0].generated == 3
    assert len(output.token_ids) == 3


@pytest.mark.parametrize(("target_width", "draft_width"), [(320, 256), (256, 320)])
def test_fault_05_embedding_tables_of_different_sizes(target_width, draft_width, tmp_path):
    target = save_model(build_model(vocab_size=target_width), tmp_path / "target")
    engine = open_tiny(target, save_model(build_model(vocab_size=draft_width), tmp_path / "draft"))
    for temperature in (0, 1):
        params = SamplingParams(60, temperature, seed=1, repetition_penalty=1.1, frequency_penalty=0.1)
        plain = one(engine, params)
        assert one(engine, params, depth(4)) == plain
        assert (max(plain.token_ids) >= 256) == (target_width > 256)
        assert len(engine.record([Request(PROMPT, params)])[0]) == 60


def test_fault_07_a_text_outgrows_the_draft_context(tiny_target, tmp_path):
    draft = save_model(blurred(build_model(max_position_embeddings=64)), tmp_path)
    engine = open_tiny(tiny_target, draft, max_model_len=256)
    requests = [Request(list(range(length)), SamplingParams(30)) for length in (5, 60, 100)]
    outputs, records = run(engine, requests, depth(4), fill=True)
    assert [output.token_ids for output in outputs] == tokens_of(engine, requests)
    assert records[0].used.tolist() == [4, 4, 0]
    assert not any(record.used[record.observation.context > 64].any() for record in records)
    assert len(engine.record(requests)) == 3


def filtered(logits):
    scores = TopKLogitsWarper(3)(None, logits.float() / 0.7)
    return TopPLogitsWarper(0.8)(None, scores).softmax(-1).double()


def assert_fits(counts, chances):
    assert not counts[chances == 0].any()
    expected = chances[chances > 0] / chances.sum() * counts.sum()
    assert chisquare(counts[chances > 0], expected).pvalue > 1e-3


def test_fault_08_samples_follow_the_filtered_target(tmp_path):
    target, draft = (build_model(seed=seed, vocab_size=8, initializer_range=0.06) for seed in (0, 1))
    engine = open_tiny(
        save_model(target, tmp_path / "a"), save_model(draft, tmp_path / "b"), max_batch_size=256
    )
    texts = torch.cartesian_prod(torch.tensor([1]), *[torch.arange(8)] * 3)
    with torch.no_grad():
        steps = filtered(target(texts[:, :-1]).logits.flatten(0, 1)).view(-1, 3, 8)
    chances = steps.gather(2, texts[:, 1:, None]).prod(1)[:, 0].numpy()
    requests = [Request([1], SamplingParams(3, 0.7, 3, 0.8, seed)) for seed in range(4000)]
    drawn = tokens_of(engine, requests, Scripted(lambda seen: np.arange(len(seen)) % 3))
    assert_fits(np.bincount(np.array(drawn) @ [64, 8, 1], minlength=512), chances)


def test_fault_08_bfloat16_logits_are_sampled_without_bias(pair):
    logits = torch.tensor([[0.1, 1.3, -2, 1.0, 0.9, 0, 0.5, -1]], dtype=torch.bfloat16)
    drawn, _ = sample_rows(
        pair.target.model.backend, logits.expand(20_000, 8), SamplingParams(1, 0.7, 3, 0.8), 0
    )
    assert_fits(np.bincount(drawn, minlength=8), filtered(logits)[0].numpy())


def test_fault_09_a_seed_holds_among_any_neighbours(pair):
    seeded = SamplingParams(24, temperature=1, seed=7)
    alone, greedy = one(pair, seeded).token_ids, one(pair).token_ids
    unseeded = replace(seeded, seed=None)
    mix = [GREEDY, unseeded, seeded, replace(seeded, seed=8), unseeded, GREEDY, seeded]
    requests = [*(Request(PROMPT, params) for params in mix), Request(PROMPT, seeded, choice=1)]
    for controller in (OFF, depth(3), Rule({1: Setting(8, floor=0.2, trim=True)})):
        texts = tokens_of(pair, requests, controller)
        assert texts[2] == texts[6] == alone and texts[0] == texts[5] == greedy
        assert len(set(map(tuple, texts))) == 6


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_fault_10_penalties_count_every_token(own_draft, penalty):
    model, prompt = build_model(), own_draft.tokenizer.encode("go go go go")
    text = torch.tensor([prompt])
    for _ in range(48):
        logits = model(text).logits[:, -1].detach()
        counts = torch.bincount(text[0, len(prompt) :], minlength=256)
        if penalty == "repetition_penalty":
            logits = RepetitionPenaltyLogitsProcessor(1.3)(text, logits)
        else:
            logits = logits - 1.3 * (counts if penalty == "frequency_penalty" else counts > 0)
        text = torch.cat([text, logits.argmax(-1, keepdim=True)], 1)
    expected = text[0, len(prompt) :].tolist()
    assert expected != one(own_draft, SamplingParams(48), prompt=prompt).token_ids
    for tokens in (0, 1, 6):
        request = Request(prompt, SamplingParams(48, **{penalty: 1.3}))
        (output,), records = run(own_draft, [request], depth(tokens))
        assert output.token_ids == expected
        assert all(record.accepted == record.used for record in records)  # the drafter is penalised too


@pytest.mark.parametrize("alternatives", [0, 3])
def test_fault_11_speculated_tokens_have_the_targets_logprobs(pair, alternatives):
    requests = [Request([1], GREEDY), Request(PROMPT, replace(GREEDY, logprobs=alternatives))]
    output = run(pair, requests, depth(4))[0][1]
    logits = build_model()(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    for token, entry, row in zip(
        output.token_ids, output.logprobs, logits.detach().log_softmax(-1), strict=True
    ):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-4)
        assert [token for token, _ in entry.top] == row.topk(alternatives).indices.tolist()


def test_fault_12_the_draft_cache_catches_up_after_a_pause(own_draft):
    steps, pattern = iter(range(1000)), np.array([4, 0, 0, 0, 4, 0, 4])
    controller = Scripted(lambda seen: pattern[(next(steps) + np.arange(len(seen))) % 7])
    _, records = run(own_draft, [Request([n] * 20, SamplingParams(60)) for n in range(3)], controller)
    assert all((record.accepted == record.used).all() for record in records)
    assert max(record.observation.draft_lag[record.used > 0].max(initial=0) for record in records[4:]) == 4
    for record in records:
        lagging = (record.used > 0) & (record.observation.draft_lag > 0)
        assert ((record.catch_up_seconds > 0) == lagging).all()


def test_fault_13_the_drafter_does_only_the_work_asked(pair, monkeypatch):
    fed, forward = [], pair.drafter.runner.run
    monkeypatch.setattr(
        pair.drafter.runner, "run", lambda parts, tail: fed.append(len(parts.slots)) or forward(parts, tail)
    )
    for _ in range(3):
        pair.submit(Request(PROMPT, GREEDY))
    pair.fill()
    pair.advance(Scripted(lambda _: [0, 0, 0]))
    assert fed == []
    record = pair.advance(Scripted(lambda _: [0, 1, 3]))
    pair.reset()
    assert fed == [2, 1, 1] and record.drafted.tolist() == [0, 1, 3]


def test_fault_14_a_full_cache_preempts(pair, tiny_target, tiny_draft):
    engine = open_tiny(tiny_target, tiny_draft, kv_cache_tokens=256)
    with pytest.raises(InputError, match="300 tokens of cache"):
        engine.submit(Request([1] * 240, SamplingParams(60)))
    requests = [Request(list(range(n, n + 30)), SamplingParams(60)) for n in range(8)]
    outputs, plain = run(engine, requests, depth(8))[0], run(pair, requests)[0]
    assert [(o.token_ids, o.text) for o in outputs] == [(o.token_ids, o.text) for o in plain]
    assert engine.scheduler.preemptions > 0


def test_fault_15_every_page_comes_back(tiny_target, tmp_path):
    engine = open_tiny(tiny_target, save_model(build_model(seed=5), tmp_path), kv_cache_tokens=512)
    engine.tokenizer.eos_ids = frozenset(range(16))
    rng, reasons = np.random.default_rng(0), set()
    for _ in range(200):
        engine.submit(Request(rng.integers(256, size=rng.integers(1, 30)).tolist(), SamplingParams(12)))
    while engine.num_requests:
        record = engine.advance(Scripted(lambda seen: rng.integers(9, size=len(seen))))
        reasons |= {output.finish_reason for output in record.outputs}
        if record.outputs and record.outputs[0].id % 3 == 0:  # the others run to their end
            engine.abort(record.outputs[0].id)
    assert reasons == {None, "stop", "length"}
    assert all_pages_are_free(engine)


def test_fault_20_impossible_depths_are_clamped_and_recorded(own_draft):
    requests = [Request(PROMPT, SamplingParams(tokens)) for tokens in (1, 3, 30, 30)]
    _, records = run(own_draft, requests, Scripted(lambda seen: [8, 8, 99, -1][-len(seen) :]))
    assert records[0].used.tolist() == [0, 2, 8, 0]
    own_draft.submit(requests[0])
    own_draft.fill()
    with pytest.raises(ValueError, match="a depth for each"):
        own_draft.advance(Scripted(lambda _: [8, 8]))
    own_draft.reset()
