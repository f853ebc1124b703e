"""A model's shape from its configuration, and the roofline that follows."""

import json
import re

import pytest
import torch
import transformers

from specrl.engine.costs.hardware import read_hardware
from specrl.engine.costs.shapes import read_shape, shape_of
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
FAMILIES = {
    "llama": {"head_dim": 128},
    "gemma2": {},
    "qwen2": {},
    "qwen3": {},
    "mixtral": {},
    "qwen2_moe": EXPERTS | {"num_experts": 8, "mlp_only_layers": [0]},
    "deepseek_v3": EXPERTS | {"n_routed_experts": 16, "first_k_dense_replace": 1, "num_key_value_heads": 8},
    "qwen3_next": EXPERTS | {"num_experts": 8},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_are_those_that_transformers_builds(family):
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shape = shape_of(family, json.loads(config.to_json_string()))
    assert shape.weights == pytest.approx(model.num_parameters(), rel=0.01)
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    assert shape.expert_weights == experts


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
    assert shape.sequence_bytes(50) == 4 * 50 * layer_bytes
    assert shape.sequence_bytes(1000) == (1000 * full_layers + 100 * windowed_layers) * layer_bytes


def test_recurrent_layers_keep_a_state_and_no_cache():
    linear = {
        f"linear_{key}": 4 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    }
    shape = shape_of("m", SMALL | linear | {"full_attention_interval": 4})
    assert (shape.full_cache_bytes, shape.state_bytes) == (512, 3 * 4**3 * 4)


def test_a_small_pass_reads_only_its_experts(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | EXPERTS | {"num_experts": 64}))
    machine = read_hardware(f"h100:{tmp_path}")
    cost, shape = machine.costs().target, machine.target
    assert cost.flops_per_token == 2 * shape.active_weights < shape.weights / 2
    assert cost.curve(1) == pytest.approx(2 * shape.active_weights / machine.bandwidth)
    assert cost.curve(256) == pytest.approx(shape.weight_bytes / machine.bandwidth, rel=0.01)
    assert cost.per_prompt_token == pytest.approx(cost.flops_per_token / machine.flops)


def test_more_gpus_and_narrower_weights():
    one, two, narrow = (read_hardware(h).costs().target for h in ("h100:27b", "2xh100:27b", "h100:27b@8bit"))
    assert two.seconds[0] == narrow.seconds[0] == one.seconds[0] / 2
    assert two.knee_tokens == one.knee_tokens == pytest.approx(2 * narrow.knee_tokens, abs=2)
    assert shape_of("m", SMALL | {"quantization_config": {"quant_method": "awq", "bits": 4}}).bits == 4


def test_of_a_hub_name_only_the_configuration_is_fetched(tmp_path, monkeypatch):
    (tmp_path / "org-Model-config.json").write_text(json.dumps(SMALL))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, file: tmp_path / f"{name.replace('/', '-')}-{file}"
    )
    assert read_hardware("a100:org/Model@8bit").target.weight_bytes == shape_of("m", SMALL).weights


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "not a JSON object"),
        ({}, "no num_hidden_layers"),
        (SMALL | {"hidden_size": "big"}, "hidden_size is 'big'"),
        (SMALL | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (SMALL | {"layer_types": ["conv"]}, "conv cannot be priced"),
        (SMALL | {"is_encoder_decoder": True}, "decoder alone"),
    ],
)
def test_a_configuration_that_cannot_be_priced_is_refused(tmp_path, content, cause):
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=re.escape(cause)):
        read_shape(str(tmp_path))
