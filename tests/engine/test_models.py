"""Each model family against transformers."""

import copy

import pytest
import torch

from specrl.engine.errors import InputError
from specrl.engine.models.decoder import Decoder
from specrl.engine.models.families import is_lean
from specrl.engine.models.generic import GenericModel
from specrl.engine.requests import Request, SamplingParams
from specrl.kernels.cpu.backend import CpuBackend
from specrl.kernels.reference import Backend
from tests.tiny import (
    EXPERTS,
    HYBRID,
    Scripted,
    Segment,
    bare_runner,
    blurred,
    build_model,
    forward,
    open_tiny,
    run,
    save_model,
)


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **more}}


SHORT = {"original_max_position_embeddings": 32}
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 14, "max_window_layers": 1}
LEAN = {
    "grouped": ("llama", {}),
    "ungrouped": ("llama", {"num_key_value_heads": 4}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd-sizes": ("llama", {"head_dim": 24, "intermediate_size": 77, "vocab_size": 259}),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "yarn": ("llama", rope("yarn", **SHORT) | {"max_position_embeddings": 128}),
    "linear": ("llama", rope("linear")),
    "dynamic": ("llama", rope("dynamic")),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 14}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", SECOND_LAYER_SLIDES),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-window": ("qwen3", SECOND_LAYER_SLIDES),
}
LEAN |= {
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 14}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-odd": (
        "qwen3_moe",
        EXPERTS | SECOND_LAYER_SLIDES | {"mlp_only_layers": [0], "num_experts": 5},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-odd": ("qwen3_5_text", HYBRID | {"linear_value_head_dim": 24, "linear_conv_kernel_dim": 3}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 48}),
}
GENERIC = {
    "gpt2": ("gpt2", {}),
    "gpt2-layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-bigcode": ("gpt_bigcode", {}),
    "gemma2": ("gemma2", {"sliding_window": 14, "attn_logit_softcapping": 1.0}),
    "gemma3": ("gemma3_text", {"sliding_window": 14}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {"sliding_window": 14}),
    "opt": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32}),
    "gpt-neox": ("gpt_neox", {}),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "olmo2": ("olmo2", {}),
    "starcoder2": ("starcoder2", {"sliding_window": 14}),
    "qwen2-moe": ("qwen2_moe", EXPERTS | SECOND_LAYER_SLIDES | {"shared_expert_intermediate_size": 32}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
}


@pytest.fixture(scope="module", params=[Backend, CpuBackend], ids=["reference", "cpu"])
def backend(request):
    return request.param(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("name", LEAN | GENERIC)
def test_logits_match_transformers(name, backend):
    model_type, overrides = (LEAN | GENERIC)[name]
    source = blurred(build_model(model_type, **overrides), 0.1)  # biases and norms start out trivial
    source.set_attn_implementation("eager")
    first, second = torch.randint(256, (2, 45))
    with torch.no_grad():
        expected = source(torch.stack([first, second]), use_cache=False).logits

    assert is_lean(source.config) == (name in LEAN)
    runner = bare_runner((Decoder if name in LEAN else GenericModel)(copy.deepcopy(source), backend, 64), 6)
    done_first = done_second = 0
    for a, b in [(20, 3), (1, 33), (24, 9)]:
        tokens = torch.cat([first[done_first : done_first + a], second[done_second : done_second + b]])
        segments = [Segment(done_first, a, [4, 0, 2], a), Segment(done_second, b, [1, 5, 3], 1)]
        wanted = torch.cat([expected[0, done_first : done_first + a], expected[1, None, done_second + b - 1]])
        torch.testing.assert_close(forward(runner, tokens, segments), wanted, atol=3e-4, rtol=1e-3)
        done_first, done_second = done_first + a, done_second + b


@pytest.mark.parametrize(
    "model_type",
    ["llama", "qwen3", "gpt2", "opt", "gemma2", "mixtral", "qwen3-moe", "qwen3.5", "qwen3.5-moe"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_text_matches_greedy_generate(model_type, dtype, tmp_path):
    model_type, overrides = LEAN.get(model_type, (model_type, {}))
    model = build_model(model_type, **overrides).to(dtype)
    target, draft = save_model(model, tmp_path / "target"), save_model(blurred(model), tmp_path / "draft")
    model = type(model).from_pretrained(target, dtype=torch.float32, attn_implementation="eager")
    prompts = [[5], list(range(30, 70))]
    expected = [
        model.generate(torch.tensor([p]), max_new_tokens=20, do_sample=False)[0, len(p) :].tolist()
        for p in prompts
    ]
    requests = [Request(prompt, SamplingParams(20)) for prompt in prompts]
    outputs, _ = run(
        open_tiny(target, draft, dtype="float32"), requests, Scripted(lambda seen: [3] * len(seen))
    )
    assert [output.token_ids for output in outputs] == expected


@pytest.mark.parametrize("model_type", ["bloom", "mpt"])
def test_attention_that_cannot_be_replaced_is_refused(model_type, tmp_path):
    folder = save_model(build_model(model_type), tmp_path)
    with pytest.raises(InputError, match=f"cannot run {model_type}"):
        open_tiny(folder, "ngram")


def test_a_16_bit_model_keeps_its_rotary_frequencies(monkeypatch):
    def load():
        source = build_model("gpt_neox", max_position_embeddings=100_000, initializer_range=0.3)
        source.gpt_neox.rotary_emb.inv_freq += 0.01  # so that bfloat16 holds none of them exactly
        return source, GenericModel(source, Backend(torch.device("cpu"), torch.bfloat16), 100_000)

    source, _ = load()
    assert source.gpt_neox.rotary_emb.inv_freq.dtype == torch.float32
    assert {parameter.dtype for parameter in source.parameters()} == {torch.bfloat16}
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, _: module.bfloat16())  # buffers and all
    with pytest.raises(InputError, match="logits differ"):
        load()


@pytest.mark.hub
def test_a_real_model_matches_greedy_generate():
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    engine = open_tiny(name, name, quantize_draft=True, kv_cache_tokens=256)
    prompt = engine.tokenizer.encode_prompt("Why is the sky blue?")
    (output,), records = run(engine, [Request(prompt, SamplingParams(24))], Scripted(lambda _: [4]))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :]
    assert output.token_ids == expected.tolist()
    assert output.text == engine.tokenizer.decode(output.token_ids)
    assert len(records) <= 8  # the 8-bit copy nearly always agrees
