"""Qwen3.5 and mixtures of experts: exact text, saved states, the prediction head, and memory."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from specrl.engine.core.settings import Setting
from specrl.engine.errors import InputError
from specrl.engine.models.base import ModelShape
from specrl.engine.models.decoder import Decoder
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.recording.recordings import UNKNOWN
from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.cpu.backend import CpuBackend
from specrl.kernels.layout import DeltaShape
from specrl.kernels.reference import Backend
from tests.engine.traffic import check_random_traffic, texts
from tests.tiny import (
    EXPERTS,
    HYBRID,
    GraphBackend,
    Segment,
    bare_runner,
    blurred,
    build_model,
    forward,
    open_tiny,
    run,
    save_model,
)
from tests.tiny_heads import save_eagle3, save_qwen3_5

HYBRID_EXPERTS = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}
CRAMPED = {"kv_cache_tokens": 128, "max_batch_size": 4}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    hybrid, both = build_model("qwen3_5_text", **HYBRID), build_model("qwen3_5_moe_text", **HYBRID_EXPERTS)
    mixture = build_model("qwen3_moe", **EXPERTS, head_dim=32, num_hidden_layers=4)
    for model in (both, mixture):
        model.model.embed_tokens.weight.data *= 30  # so that a head that copies the embedding often hits
    return {
        "draft model": (
            save_model(hybrid, folder("hybrid")),
            save_model(blurred(hybrid, 0.003), folder("draft")),
        ),
        "mtp": (save_qwen3_5(both, folder("both"), is_multimodal=True), "mtp"),
        "eagle3": (save_model(mixture, folder("mixture")), save_eagle3(mixture, folder("head"))),
    }


@pytest.fixture(scope="module", params=["draft model", "mtp", "eagle3", "draft model, graphs"])
def engines(request, pairs):
    pair, is_graphed = pairs[request.param.partition(",")[0]], "graphs" in request.param
    cramped = open_tiny(*pair, GraphBackend() if is_graphed else None, **CRAMPED)
    cramped.prepare_to_serve()
    (plain := open_tiny(pair[0], "ngram")).share_prompts(False)
    return plain, cramped


def test_random_traffic_gives_plain_text(engines):
    records, is_graphed = [], isinstance(engines[1].target.model.backend, GraphBackend)

    @settings(max_examples=6 if is_graphed else 40, derandomize=True, deadline=None, database=None)
    @given(seed=st.integers(0, 2**32))
    def check(seed):
        records.extend(check_random_traffic(*engines, seed))

    check()
    assert 0 < sum(record.accepted.sum() for record in records) < sum(record.used.sum() for record in records)
    assert is_graphed or engines[1].preemptions


@pytest.mark.parametrize("kind", [Backend, CpuBackend])
def test_a_tokens_logits_have_the_same_bits_in_a_prompt_a_draft_and_a_replay(kind):
    backend = kind(torch.device("cpu"), torch.float32).batch_invariant()
    model = Decoder(blurred(build_model("qwen3_5_moe_text", **HYBRID_EXPERTS), 0.1), backend, 64)
    text, pages, runner = np.random.default_rng(0).integers(256, size=40), [0, 1, 2], bare_runner(model, 3)
    whole, pieces = forward(bare_runner(model, 3), text, [Segment(0, 40, pages, 40)]), []
    for start, accepted, rejected in ((0, 17, 0), (17, 3, 5), (20, 1, 8), (21, 9, 0), (30, 10, 0)):
        runner.texts.lengths[0] = start + (1 if accepted < 10 else accepted)
        tokens, count = [*text[start : start + accepted], *[7] * rejected], accepted + rejected
        pieces.append(forward(runner, tokens, [Segment(start, count, pages, count)])[:accepted])
    assert torch.equal(torch.cat(pieces), whole)


def read_tokens(engine, prompt, salt=""):
    """Of its prompt, and its answer."""
    engine.submit(Request(prompt, SamplingParams(6), cache_salt=salt))
    records = []
    while engine.num_requests:
        records.append(engine.advance(OFF))
    answer = [token for record in records for output in record.outputs for token in output.token_ids]
    return sum(record.prefill.tokens for record in records), answer


def test_a_chats_next_turn_and_a_shared_system_prompt_start_from_saved_states(pairs):
    engine, fresh = (open_tiny(pairs["draft model"][0], "ngram") for _ in range(2))
    fresh.share_prompts(False)
    system, first, second, third = np.random.default_rng(0).integers(256, size=(4, 70)).tolist()
    asked = [system + first, system + first[:-3] + second, system + second, system + third]
    read, answers = zip(*(read_tokens(engine, prompt) for prompt in asked), strict=True)
    # The third shows where prompts part, but finds no state saved there.
    assert [len(prompt) - 1 - tokens for prompt, tokens in zip(asked, read, strict=True)] == [0, 128, 0, 64]
    assert list(answers) == [read_tokens(fresh, prompt)[1] for prompt in asked]
    assert read_tokens(engine, asked[0], "another client")[0] == len(asked[0]) - 1


def test_saved_states_keep_to_their_budget_and_the_least_recently_used_goes(pairs):
    engine = open_tiny(pairs["draft model"][0], "ngram", kv_cache_tokens=512)
    budget = engine.target.state_room.snapshots
    assert engine.target.cache.states.shape[1] == engine.target.texts.num_slots + budget
    prompts = np.random.default_rng(0).integers(256, size=(budget + 1, 40)).tolist()
    for prompt in [*prompts[:-1], prompts[0], prompts[-1]]:
        read_tokens(engine, prompt)
    assert [read_tokens(engine, prompt)[0] for prompt in prompts[:2]] == [7, 39]


def test_drafts_add_little_to_the_state_of_qwen3_5_27b():
    model = Decoder.__new__(Decoder)
    model.backend = Backend(torch.device("cpu"), torch.bfloat16)
    model.shape = ModelShape(
        0, 0, 16, 4, 256, 0, 0, recurrent_layers=48, delta=DeltaShape(16, 48, 128, 128, 4)
    )
    assert 151e6 < model.state_bytes(0) < 155e6 and model.state_bytes(8) / model.state_bytes(0) < 1.06


def test_the_cache_holds_just_the_states_that_are_counted(pairs):
    runner = open_tiny(pairs["mtp"][0], "ngram", max_depth=5).target
    held = runner.cache.states[:, 0].nbytes + runner.cache.recent[:, 0].nbytes
    assert held == runner.model.state_bytes(5) > runner.model.state_bytes(4)


def test_states_that_do_not_fit_are_refused_with_the_flag_to_lower(pairs, monkeypatch):
    monkeypatch.setattr("specrl.engine.models.device.free_bytes", lambda _: 10**7)
    with pytest.raises(InputError, match=r"recurrent states .* lower --max-batch-size"):
        open_tiny(pairs["mtp"][0], "ngram", max_batch_size=1024)


@pytest.mark.parametrize("pair", ["draft model", "mtp"])
def test_a_recording_predicts_live_acceptance_and_a_profile_spoils_nothing(pairs, pair):
    engine, request = open_tiny(*pairs[pair]), Request(list(range(40)), SamplingParams(40))
    wanted = texts(engine, [request])
    assert engine.profile(0).draft.seconds[0] > 0
    recording, position = engine.record([request])[0], 0
    assert UNKNOWN not in recording.hits[1:-1] and texts(engine, [request], Rule({1: Setting(3)})) == wanted
    for record in run(engine, [request], Rule({1: Setting(4)}))[1]:
        assert record.accepted[0] == min(record.used[0], recording.draft_run[position])
        position += int(record.delivered[0])


def test_a_profile_of_experts_wakes_them_with_different_tokens(pairs, monkeypatch):
    engine, woken = open_tiny(pairs["eagle3"][0], "ngram", Backend(torch.device("cpu"), torch.float32)), set()
    real = Backend.experts

    def counting(backend, experts, x, batch):
        woken.add(len(experts.router(x).topk(experts.top_k).indices.unique()))
        return real(backend, experts, x, batch)

    monkeypatch.setattr(Backend, "experts", counting)
    monkeypatch.setattr("specrl.engine.costs.profiling.MAX_ROUNDS", 1)
    guess, shape = engine.priors.costs.target, engine.target.model.shape
    engine.profile(0)
    assert {2, 4} <= woken and shape.expert_bytes > 0 and guess.curve(2) > 1.1 * guess.curve(1)


def edited(folder, tmp_path, edit):
    for path in Path(folder).iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config, weights = (
        json.loads((tmp_path / "config.json").read_text()),
        load_file(Path(folder) / "model.safetensors"),
    )
    edit(config.get("text_config", config), weights)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    return str(tmp_path)


@pytest.mark.parametrize(
    ("pair", "edit", "cause"),
    [
        ("draft model", lambda config, weights: None, "no mtp.* tensors"),
        ("eagle3", lambda config, weights: None, "Qwen3.5's head"),
        ("mtp", lambda config, weights: config.update(mtp_num_hidden_layers=2), "of one layer"),
        ("mtp", lambda config, weights: weights.pop("mtp.pre_fc_norm_hidden.weight"), "pre_fc_norm_hidden"),
        ("mtp", lambda config, weights: weights.pop("mtp.layers.0.self_attn.o_proj.weight"), "o_proj"),
        ("mtp", lambda config, weights: weights.update({"mtp.extra.weight": torch.ones(2)}), "unused"),
        ("mtp", lambda config, weights: config.update(attn_output_gate=False), "attn_output_gate"),
    ],
)
def test_a_head_or_a_setting_that_cannot_be_run_is_refused(pairs, tmp_path, pair, edit, cause):
    with pytest.raises(InputError, match=cause):
        open_tiny(edited(pairs[pair][0], tmp_path, edit), "mtp")
