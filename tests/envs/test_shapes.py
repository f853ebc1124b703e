"""A model's shape from its configuration."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub import errors

from specrl.engine.costs.checkpoints import read_shape, shape_of
from specrl.engine.costs.families import CHECKED, TIED
from specrl.engine.errors import InputError

SMALL = {
    "vocab_size": 1000,
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = EXPERTS | {"n_routed_experts": 16, "first_k_dense_replace": 1, "num_key_value_heads": 8}
MAMBA = {"mamba_num_heads": 16, "mamba_head_dim": 64, "ssm_state_size": 16, "n_groups": 2}
FAMILIES = {
    "llama": {"head_dim": 128},
    "llama4_text": {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 1024},
    "gemma2": {},
    "gemma4_text": {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "qwen2": {},
    "qwen3": {},
    "mixtral": {},
    "qwen2_moe": EXPERTS | {"num_experts": 8, "mlp_only_layers": [0]},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT,
    "qwen3_next": EXPERTS | {"num_experts": 8},
    "nemotron_h": EXPERTS | MAMBA | {"hybrid_override_pattern": "ME*-", "moe_latent_size": 64},
}
FP8_SIDECAR = {
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
}


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_are_those_that_transformers_builds(family):
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shape = shape_of(family, config.to_dict())
    assert shape.weights == pytest.approx(model.num_parameters(), rel=0.01)
    experts = {name: weight.numel() for name, weight in model.named_parameters() if ".experts." in name}
    assert shape.experts.size == sum(experts.values())
    assert shape.expert_layers == len({name.split(".experts.")[0] for name in experts})


def test_unless_the_file_says_embeddings_are_tied_as_the_family_ties_them():
    for family in filter(transformers.CONFIG_MAPPING.__contains__, sorted(CHECKED | TIED)):
        config = transformers.AutoConfig.for_model(family)
        assert getattr(config, "tie_word_embeddings", False) == (family in TIED), family
    assert shape_of("m", {"text_config": SMALL | {"model_type": "llama4_text"}}).embedding.size == 512_000
    assert shape_of("m", SMALL | {"model_type": "gemma"}).embedding.size == 0


@pytest.mark.parametrize(
    ("changes", "full_layers", "windowed_layers"),
    [
        ({}, 4, 0),
        ({"sliding_window": 100}, 0, 4),
        ({"sliding_window": 100, "use_sliding_window": False}, 4, 0),
        ({"sliding_window": 100, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}, 1, 3),
        ({"sliding_window": 100, "model_type": "gemma2"}, 2, 2),
    ],
)
def test_the_cache_follows_shared_heads_and_windows(changes, full_layers, windowed_layers):
    shape, layer_bytes = shape_of("m", {"text_config": SMALL | changes}), 2 * 2 * 64 * 2
    assert (shape.query_heads, shape.cache_heads) == (8, 2)
    assert shape.sequence_bytes(50) == 4 * 50 * layer_bytes
    assert shape.sequence_bytes(1000) == (1000 * full_layers + 100 * windowed_layers) * layer_bytes


def test_recurrent_layers_keep_a_state_and_no_cache():
    linear = {
        f"linear_{key}": 4 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    }
    shape = shape_of("m", SMALL | linear | {"full_attention_interval": 4})
    assert (shape.cache_bytes_per_token(None), shape.state_bytes) == (512, 3 * 4**3 * 4)
    shape = shape_of("m", SMALL | MAMBA | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*M"})
    assert (shape.cache_bytes_per_token(None), shape.state_bytes) == (512, 2 * 16 * 64 * 16 * 4)


def test_an_indexer_adds_to_the_latent_cache():
    latent = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
    indexer = {"index_head_dim": 128, "index_n_heads": 2, "indexer_types": ["full", "shared"] * 2}
    shape = shape_of("m", SMALL | latent | indexer)
    assert (shape.cache_heads, shape.cache_bytes_per_token(None)) == (1, 4 * 80 * 2 + 2 * 132)


@pytest.mark.parametrize("key", ["num_nextn_predict_layers", "mtp_num_hidden_layers"])
def test_a_prediction_head_is_noticed_but_not_counted(key):
    without, with_head = (shape_of("m", SMALL | {key: layers}) for layers in (0, 1))
    assert (without.has_mtp, with_head.has_mtp, with_head.weights) == (False, True, without.weights)


@pytest.mark.parametrize(("prefix", "named"), [("", ""), ("", "config.json"), ("m_", "m_config.json")])
def test_the_sidecar_beside_a_configuration_is_read(tmp_path, prefix, named):
    (tmp_path / f"{prefix}config.json").write_text(json.dumps(SMALL), encoding="utf-8-sig")
    (tmp_path / f"{prefix}hf_quant_config.json").write_text(json.dumps(FP8_SIDECAR))
    shape = read_shape(str(tmp_path / named))
    assert (shape.dense.precision, shape.output.precision, shape.cache_bits) == ((8, 8), (16, 16), 8)


@pytest.mark.parametrize(
    ("failure", "bits", "is_noted"),
    [(None, 8, False), (errors.EntryNotFoundError, 16, False), (errors.LocalEntryNotFoundError, 16, True)],
)
def test_of_a_hub_name_the_configuration_and_sidecar_are_fetched(
    tmp_path, monkeypatch, failure, bits, is_noted
):
    def download(name, file):
        if failure and file != "config.json":
            raise failure(file)
        (tmp_path / file).write_text(
            json.dumps({"config.json": SMALL, "hf_quant_config.json": FP8_SIDECAR}[file])
        )
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    shape = read_shape("org/Model")
    assert (shape.dense.precision.bits, "hf_quant_config" in str(shape.notes)) == (bits, is_noted)


def test_counting_needs_neither_torch_nor_transformers():
    code = "import sys, specrl.engine.costs.checkpoints; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "not a JSON object"),
        ({}, "no num_hidden_layers"),
        (SMALL | {"hidden_size": "big"}, "hidden_size is 'big'"),
        (SMALL | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (SMALL | {"layer_types": ["conv"]}, "conv cannot be priced"),
        (SMALL | {"layer_types": ["full_attention"]}, "layer_types lists 1 of its 4"),
        (SMALL | {"is_encoder_decoder": True}, "decoder alone"),
        (SMALL | {"block_configs": [{}]}, "block_configs"),
        (SMALL | {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        (SMALL | {"sparse_attention_config": {"sparse_block_size": 128}}, "sparse_attention_config"),
        (SMALL | {"novel_expert_rank": 4}, "novel_expert_rank"),
        (SMALL | {"torch_dtype": "float8_e4m3fn"}, "dtype is 'float8_e4m3fn'"),
    ],
)
def test_a_configuration_that_cannot_be_priced_is_refused(tmp_path, content, cause):
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=re.escape(cause)):
        read_shape(str(tmp_path))


def test_quantisation_stated_only_in_an_older_sidecar_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    with pytest.raises(InputError, match="quantize_config"):
        read_shape(str(tmp_path))
