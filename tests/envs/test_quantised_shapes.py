"""The precision of each part of a checkpoint, in each of the ways that checkpoints state it."""

import re

import pytest

from specrl.engine.costs.checkpoints import shape_of

# Attention has 4 of each layer's 16 squares of weights, and the feed-forward network 12.
DENSE = {"vocab_size": 1000, "hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8}
SPARSE = DENSE | {"num_experts": 4, "num_experts_per_tok": 2}
FP8, AWQ = {"quant_method": "fp8"}, {"quant_method": "awq", "bits": 4, "group_size": 128}
FOUR = {"num_bits": 4, "type": "float", "group_size": 16}


def quantised(scheme, model=DENSE):
    return shape_of("m", model | {"quantization_config": scheme})


def compressed(*groups, **others):
    numbered = {f"group_{number}": {"targets": ["Linear"]} | group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": numbered, "ignore": ["lm_head"]} | others


def quark(tensor):
    settings = {"weight": tensor, "input_tensors": tensor}
    return {"quant_method": "quark", "global_quant_config": settings, "exclude": ["lm_head"]}


def test_gpt_oss_20b_reads_its_attention_and_output_layer_whole():
    config = {
        **{"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24},
        **{"head_dim": 64, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 201_088},
        **{"num_local_experts": 32, "num_experts_per_tok": 4},
    }
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    shape = quantised({"quant_method": "mxfp4", "modules_to_not_convert": kept}, config)
    assert shape.bytes_for_a_token == pytest.approx(3.71e9, rel=0.005)


def test_a_70b_model_that_only_its_sidecar_marks_as_fp8_takes_73_gb():
    config = {
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "vocab_size": 128_256,
    }
    config |= {"model_type": "llama", "num_attention_heads": 64, "num_key_value_heads": 8}
    shape = shape_of("m", config, {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}})
    assert (shape.weight_bytes, shape.bytes_for_a_token) == pytest.approx((72.7e9, 70.6e9), rel=0.005)


@pytest.mark.parametrize(
    ("scheme", "bits", "arithmetic_bits"),
    [
        (FP8 | {"weight_block_size": [128, 128], "activation_scheme": "dynamic"}, 8 + 32 / 128**2, 8),
        (AWQ | {"zero_point": True, "version": "gemm"}, 4 + 20 / 128, 16),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, 4 + 20 / 32, 16),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 16),
        ({"quant_algo": "NVFP4"}, 4.5, 4),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, 4.5, 16),
        (compressed({"weights": FOUR, "input_activations": FOUR}), 4.5, 4),
        (compressed({"weights": {"num_bits": 8}, "input_activations": {"num_bits": 8}}), 8, 8),
        (compressed({"weights": {"num_bits": 4, "type": "int", "group_size": 128}}), 4.125, 16),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, 4.5, 16),
        (quark({"dtype": "fp4", "group_size": 32}), 4.25, 4),
    ],
)
def test_each_format_has_its_scales_and_arithmetic(scheme, bits, arithmetic_bits):
    shape = quantised(scheme)
    assert shape.dense.precision == pytest.approx((bits, arithmetic_bits))
    assert (shape.output.precision.bits, shape.embedding.precision.bits, shape.cache_bits) == (16, 16, 16)


@pytest.mark.parametrize(
    ("key", "names", "whole_share"),
    [
        ("modules_to_not_convert", ["self_attn"], 1 / 4),
        ("modules_to_not_convert", ["gate", "visual", "model.layers.0.input_layernorm"], 0),
        ("ignored_layers", ["model.layers.1"], 1 / 12),
        ("ignored_layers", ["model.layers.1.self_attn.qkv_proj"], 3 / 16 / 12),
        ("exclude_modules", ["model.language_model.layers.1.*", "mtp.layers.0*", "model.layers.12*"], 1 / 12),
        ("exclude_modules", ["*.mlp"], 3 / 4),
        ("ignore", [r"re:model\.layers\.[01]\.", "re:.*down_proj$"], 2 / 12 + 10 / 12 / 4),
        ("llm_int8_skip_modules", ["o_proj"], 1 / 16),
    ],
)
def test_parts_that_are_listed_stay_whole(key, names, whole_share):
    assert quantised(FP8 | {key: names}).dense.precision.bits == pytest.approx(8 + 8 * whole_share)


def test_a_pattern_for_the_dense_network_leaves_experts_quantised():
    ignored = ["re:.*self_attn.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    shape = quantised(compressed({"weights": FOUR}, ignore=ignored), SPARSE)
    assert [part.precision.bits for part in (shape.dense, shape.experts, shape.output)] == [16, 4.5, 4.5]


def test_single_experts_and_expert_dtype():
    one_whole = quantised(FP8 | {"ignore": ["model.layers.0.block_sparse_moe.experts.3"]}, SPARSE)
    assert one_whole.experts.precision.bits == pytest.approx(8 + 8 / 48)
    assert quantised(FP8, SPARSE | {"expert_dtype": "fp4"}).experts.precision.bits == 4.25


def test_mixed_precision_is_pooled_by_size():
    layers = {f"model.layers.{layer}.mlp": {"quant_algo": "NVFP4"} for layer in range(12)}
    layers |= {"model.layers.0.self_attn": {"quant_algo": "FP8"}, "lm_head": {"quant_algo": "FP8"}}
    shape = quantised({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    assert shape.dense.precision == pytest.approx((0.75 * 4.5 + 0.25 * (8 + 11 * 16) / 12, 4))
    assert shape.output.precision == (8, 8)
    groups = compressed({"weights": {"num_bits": 8}}, {"weights": FOUR, "targets": ["re:.*mlp.*"]})
    assert quantised(groups).dense.precision.bits == pytest.approx(0.75 * 4.5 + 0.25 * 8)


def test_mlx_quantises_the_embedding_too():
    scheme = {"group_size": 64, "bits": 4, "lm_head": {"group_size": 32, "bits": 8}}
    shape = shape_of("m", DENSE | {"quantization": scheme, "quantization_config": scheme})
    assert [part.precision.bits for part in (shape.dense, shape.embedding, shape.output)] == [4.5, 4.5, 9]


@pytest.mark.parametrize("scheme", [{"kv_cache_quant_algo": "FP8"}, {"kv_cache_scheme": {"num_bits": 8}}])
def test_a_quantised_cache_takes_half_the_bytes(scheme):
    assert quantised(FP8 | scheme).sequence_bytes(100) == quantised(FP8).sequence_bytes(100) / 2


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "aqlm", "bits": 2}, "quant_method is 'aqlm'"),
        ({"bits": 4}, "quant_method is None"),
        ({"quant_algo": "FP3"}, "quant_algo is 'FP3'"),
        ({"quant_algo": "MIXED_PRECISION"}, "no quantized_layers"),
        (AWQ | {"bits": "four"}, "bits are 'four'"),
        (AWQ | {"modules_in_block_to_quantize": [["mlp"]]}, "modules_in_block_to_quantize"),
        (FP8 | {"kv_cache_scheme": {"num_bits": 3}}, "kv_cache_scheme"),
        (FP8 | {"ignore": "lm_head"}, "ignore is not a list"),
        (FP8 | {"ignore": ["re:("]}, "not a regular expression"),
        (FP8 | {"ignore": ["transformer.h.0.attn.c_attn"]}, "h.0.attn.c_attn"),
        (compressed({"weights": FOUR}, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        ("fp8", "quantization_config is not a JSON object"),
    ],
)
def test_a_quantisation_that_is_not_understood_is_refused_by_name(scheme, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        quantised(scheme)
