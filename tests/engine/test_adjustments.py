"""Biases, min-p, least lengths, stop tokens and prompt scores: right, and the same under any controller."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from specrl.engine.core.plan import Plan
from specrl.engine.requests import Request, SamplingParams
from tests.tiny import GraphBackend, Scripted, open_tiny, run

PROMPT = [5, 6, 7, 5, 6, 7, 5]


@pytest.fixture(scope="module", params=["cpu", "graphs"])
def engine(request, tiny_target, tiny_draft):
    return open_tiny(tiny_target, tiny_draft, GraphBackend() if request.param == "graphs" else None)


@pytest.fixture(scope="module")
def reference(tiny_target):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_target)


def answer(engine, **params):
    """The same at depth 0, and at random depths among neighbours."""
    rng, request = np.random.default_rng(0), Request(PROMPT, SamplingParams(**{"max_tokens": 24} | params))
    (plain,) = run(engine, [request])[0]
    crowd = [Request([9, 8], SamplingParams(30)), request]
    drafted = run(engine, crowd, Scripted(lambda seen: rng.integers(1, 7, len(seen))))[0][1]
    assert drafted[1:] == plain[1:]
    return plain


def test_a_bias_moves_the_logits_as_in_transformers(engine, reference):
    unbiased = answer(engine).token_ids
    bias = {unbiased[0]: -100.0, 11: 2.5, 12: 1.5}
    wanted = reference.generate(
        torch.tensor([PROMPT]), max_new_tokens=24, sequence_bias=[[[token], by] for token, by in bias.items()]
    )
    assert answer(engine, logit_bias=bias).token_ids == wanted[0, len(PROMPT) :].tolist() != unbiased


def test_min_p_keeps_tokens_near_the_likeliest(engine, reference):
    def ratios(min_p):
        tokens = answer(engine, temperature=1.5, seed=1, min_p=min_p, top_p=0.99, top_k=200).token_ids
        logits = reference(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1] / 1.5
        return (logits[range(24), tokens] - logits.amax(1)).exp()

    assert ratios(0).min() < 0.4 <= ratios(0.4).min() < 0.6


def test_a_stop_token_ends_the_text_and_is_not_in_it(engine):
    tokens = answer(engine).token_ids
    end = tokens.index(tokens[5])
    stopped = answer(engine, stop_token_ids=[tokens[5]], ignore_eos=True)
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[: end + 1], "stop")
    assert stopped.text == engine.tokenizer.decode(tokens[:end])


@pytest.mark.parametrize("as_eos", [False, True])
def test_nothing_ends_a_text_before_min_tokens(engine, monkeypatch, as_eos):
    monkeypatch.setattr(engine.tokenizer, "eos_ids", {3} if as_eos else set())
    eager = {"logit_bias": {3: 100}, "stop_token_ids": [] if as_eos else [3], "temperature": 1, "seed": 0}
    for least in (0, 1, 7):
        assert answer(engine, min_tokens=least, **eager).token_ids[least:] == [3]


def test_a_prompt_is_scored_in_chunks_beside_others_and_despite_the_cache(engine, reference):
    prompts = [list(range(70)), list(range(70)), [4], list(range(50, 90))]
    scored = SamplingParams(4, logprobs=2, prompt_logprobs=True)
    run(engine, [Request(prompts[0])])
    engine.submit(Request([1, 2], SamplingParams(40)))
    ids = [engine.submit(Request(prompt, scored)) for prompt in prompts]
    chunked = Scripted(lambda seen: replace(Plan.of_depths([2] * len(seen)), prefill_budget=25))
    found = {}
    while engine.num_requests:
        for output in engine.advance(chunked).outputs:
            if output.prompt_logprobs is not None:
                assert found.setdefault(output.id, output.prompt_logprobs) is output.prompt_logprobs
    assert found.keys() == set(ids)
    for request_id, prompt in zip(ids, prompts, strict=True):
        wanted = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        own = wanted[range(len(prompt) - 1), prompt[1:]].tolist()
        assert [entry.logprob for entry in found[request_id]] == pytest.approx(own, abs=1e-4)
        assert [entry.top[0][0] for entry in found[request_id]] == wanted.argmax(1).tolist()
