"""Drafts change no distribution, seed, penalty or log-probability."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from specrl.engine.core.settings import Setting
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.requests import Request, SamplingParams
from tests.engine.answers import GREEDY, PROMPT, depth, one, tokens_of
from tests.tiny import Scripted, build_model, open_tiny, run, sample_rows, save_model


def filtered(logits):
    scores = TopKLogitsWarper(3)(None, logits.float() / 0.7)
    return TopPLogitsWarper(0.8)(None, scores).softmax(-1).double()


def assert_fits(counts, chances):
    assert not counts[chances == 0].any()
    expected = chances[chances > 0] / chances.sum() * counts.sum()
    assert chisquare(counts[chances > 0], expected).pvalue > 1e-3


def test_samples_follow_the_filtered_target(tmp_path):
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


def test_bfloat16_logits_are_sampled_without_bias(pair):
    logits = torch.tensor([[0.1, 1.3, -2, 1.0, 0.9, 0, 0.5, -1]], dtype=torch.bfloat16)
    drawn, _ = sample_rows(
        pair.target.model.backend, logits.expand(20_000, 8), SamplingParams(1, 0.7, 3, 0.8), 0
    )
    assert_fits(np.bincount(drawn, minlength=8), filtered(logits)[0].numpy())


def test_a_seed_holds_among_any_neighbours(pair):
    seeded = SamplingParams(24, temperature=1, seed=7)
    alone, greedy = one(pair, seeded).token_ids, one(pair).token_ids
    unseeded = replace(seeded, seed=None)
    mix = [GREEDY, unseeded, seeded, replace(seeded, seed=8), unseeded, GREEDY, seeded]
    requests = [*(Request(PROMPT, params) for params in mix), Request(PROMPT, seeded, choice=1)]
    for controller in (OFF, depth(3), Rule({1: Setting(8, threshold=0.2, trim=True)})):
        texts = tokens_of(pair, requests, controller)
        assert texts[2] == texts[6] == alone and texts[0] == texts[5] == greedy
        assert len(set(map(tuple, texts))) == 6


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_penalties_count_every_token(own_draft, penalty):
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
def test_speculated_tokens_have_the_targets_logprobs(pair, alternatives):
    requests = [Request([1], GREEDY), Request(PROMPT, replace(GREEDY, logprobs=alternatives))]
    output = run(pair, requests, depth(4))[0][1]
    logits = build_model()(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    for token, entry, row in zip(
        output.token_ids, output.logprobs, logits.detach().log_softmax(-1), strict=True
    ):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-4)
        assert [token for token, _ in entry.top] == row.topk(alternatives).indices.tolist()
