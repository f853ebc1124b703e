"""The Python API as an RL trainer uses it."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from specrl import LLM, InputError, SamplingParams
from specrl.engine.core.settings import Setting
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.engine.requests import Request, samples_of
from tests.stand_in import StandIn
from tests.tiny import EXPERTS, HYBRID, blurred, build_model, open_tiny, run, save_model

PROMPT = {"prompt_token_ids": list(range(40))}
SAMPLED = SamplingParams(12, temperature=0.8, seed=1, n=3)
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": HYBRID,
    "gpt2": {},
}


@pytest.fixture(scope="module")
def llm(tiny_target, tiny_draft):
    return LLM("fixed:3", target=tiny_target, draft=tiny_draft, device="cpu")


@torch.no_grad()
def assert_logprobs_are(model, completions):
    for one in completions:
        logits = model(torch.tensor([one.prompt_token_ids + one.token_ids])).logits[
            0, -len(one.token_ids) - 1 : -1
        ]
        wanted = logits.log_softmax(-1)[range(len(logits)), one.token_ids]
        np.testing.assert_allclose(one.logprobs, wanted, atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_transformers_before_and_after_new_weights(family, tmp_path):
    old = build_model(family, **FAMILIES[family])
    new, folder = blurred(old, 0.05), save_model(old, tmp_path)
    llm = LLM("fixed:3", target=folder, draft=folder, device="cpu", max_model_len=128)
    assert_logprobs_are(old, before := llm.generate(PROMPT, SAMPLED))
    llm.load_weights(new.named_parameters())
    assert_logprobs_are(new, after := llm.generate(PROMPT, SAMPLED))
    assert after != before
    for pair in old.state_dict().items():  # one at a time, so that each joined matrix keeps its other parts
        llm.load_weights([pair])
    assert_logprobs_are(old, llm.generate(PROMPT, SAMPLED))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_new_weights_in_16_or_8_bits_are_as_if_loaded_from_a_folder(quantize, tmp_path):
    models = [build_model(seed=seed).bfloat16() for seed in (0, 1)]
    ours, fresh = (
        LLM(target=save_model(model, tmp_path / str(index)), draft="ngram", device="cpu", quantize=quantize)
        for index, model in enumerate(models)
    )
    ours.load_weights(models[1].float().state_dict())
    assert ours.generate(PROMPT, SAMPLED) == fresh.generate(PROMPT, SAMPLED)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (("model.nrom.weight", torch.ones(64)), "no parameter"),
        (("model.norm.weight", torch.ones(32)), "shape"),
        (("model.norm.weight", torch.full((64,), torch.nan)), "finite"),
        (torch.ones(64), "pairs"),
    ],
)
def test_wrong_weights_change_nothing(llm, last, cause):
    before = llm.generate(PROMPT, SAMPLED)
    with pytest.raises(InputError, match=cause):
        llm.load_weights([*list(build_model(seed=1).named_parameters())[:5], last])
    assert llm.generate(PROMPT, SAMPLED) == before


def test_prompts_take_ids_and_their_own_params_and_samples_differ(llm):
    params = [SAMPLED, SamplingParams(5, logprobs=2), SamplingParams(n=2)]
    *samples, chat, bad, bad_too = llm.generate([PROMPT, "Hi", {"prompt_token_ids": "x"}], params)
    assert len({tuple(one.token_ids) for one in samples}) == 3 and bad == bad_too and "prompt" in bad.error
    assert [len(top) for top in chat.top_logprobs] == [2] * 5
    plain = LLM(target=llm.engine.describe()["target"], draft="ngram", device="cpu")
    assert plain.generate({"prompt_token_ids": torch.arange(40)}, SAMPLED) == samples
    with pytest.raises(InputError, match="one for each"):
        llm.generate(["a", "b"], params)


def test_a_groups_prompt_is_read_once(tiny_target):
    engine = open_tiny(tiny_target, "ngram")
    for request in samples_of(Request([*range(200), 1], SamplingParams(2, n=8))):
        engine.submit(request)
    read = 0
    while engine.num_requests:
        read += engine.advance(PLANNER).arrays.batch[0].prefill.tokens
    assert read == 200 + 7 * (200 % 16)


def test_samples_draft_from_one_another(tiny_target):
    engine, lookup = (
        open_tiny(tiny_target, "ngram", max_batch_size=1),
        Rule({1: Setting(lookup_from=1, lookup_depth=8)}),
    )
    together, apart = (
        samples_of(Request([1, 2, 3], SamplingParams(40, n=2))),
        [Request([1, 2, 3], SamplingParams(40))] * 2,
    )
    (texts, steps), (same, more_steps) = run(engine, together, lookup), run(engine, apart, lookup)
    assert [one.text for one in texts] == [one.text for one in same]
    assert len(steps) <= len(more_steps) / 2 + 6


def test_expected_acceptance_falls_once_the_target_has_left_its_drafter(tiny_target):
    engine = open_tiny(tiny_target, tiny_target)
    requests = [Request([n, 2, 3], SamplingParams(150)) for n in range(32)]
    run(engine, requests, Rule({1: Setting(4)}))
    before = engine.observe().arrays.batch[0].engine.averages.hit_rate
    engine.load_weights(build_model(seed=1).named_parameters())
    run(engine, requests, Rule({1: Setting(4)}))
    assert engine.observe().arrays.batch[0].engine.averages.hit_rate < 0.2 < 0.8 < before


def test_sleep_frees_the_cache_and_waking_gives_the_same_text(llm):
    before, cache = llm.generate(PROMPT, SAMPLED), llm.engine.target.cache
    llm.sleep(), llm.sleep()
    assert cache.keys.numel() == llm.engine.drafter.runner.cache.values.numel() == 0
    with pytest.raises(InputError, match="wake_up"):
        llm.generate(PROMPT)
    llm.wake_up(), llm.wake_up()
    assert llm.generate(PROMPT, SAMPLED) == before


def test_a_devices_graphs_read_new_weights(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr("specrl.engine.models.graphs.BUCKETS", (4,))
    monkeypatch.setattr("specrl.engine.models.graphs.WIDE_BUCKETS", ())
    device, new, request = StandIn(), build_model(seed=1), Request([1, 2, 3], SamplingParams(6))
    (wanted,), _ = run(open_tiny(save_model(new, tmp_path), "ngram"), [request])
    with device.installed(monkeypatch):
        engine = open_tiny(
            tiny_target, "ngram", device.backend(), max_batch_size=1, max_model_len=32, kv_cache_tokens=64
        )
        engine.warm_up()
        engine.load_weights(new.named_parameters())
        assert run(engine, [request])[0][0].token_ids == wanted.token_ids


def test_the_manuals_grpo_loop_raises_the_reward(tiny_target):
    page, names = (Path(__file__).parents[2] / "docs" / "rl.md").read_text(), {}
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_target).replace("1e-4", "1e-2"), names)
    assert np.mean(names["mean_rewards"][-3:]) > 2 * np.mean(names["mean_rewards"][:2])
