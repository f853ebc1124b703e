"""A checkpoint is computed as it was saved, or refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from specrl.engine.errors import InputError
from specrl.engine.models.checkpoints import byte_tokenizer, context_of
from specrl.engine.requests import Request, SamplingParams
from tests.tiny import build_model, open_tiny, run, save_model

UP = "model.layers.0.mlp.up_proj.weight"
each_path = pytest.mark.parametrize("family", ["llama", "olmo2"], ids=["native", "transformers"])


def saved(folder, model, settings=(), tensors=()):
    """A tensor given as None is left out."""
    save_model(model, folder)
    config, file = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(settings)))
    weights = load_file(file) | dict(tensors)
    save_file({n: w.detach().clone() for n, w in weights.items() if w is not None}, file, {"format": "pt"})
    return str(folder)


def assert_writes_as(model, folder):
    (output,), _ = run(open_tiny(folder, "ngram"), [Request([5, 6], SamplingParams(8))])
    wanted = model.generate(torch.tensor([[5, 6]]), max_new_tokens=8, do_sample=False)
    assert output.token_ids == wanted[0, 2:].tolist()


@pytest.fixture(params=["target", "draft"])
def load(request, tiny_target):
    return lambda folder: open_tiny(
        *((folder, "ngram") if request.param == "target" else (tiny_target, folder))
    )


@pytest.mark.parametrize(
    "file", ["hf_quant_config.json", "quantize_config.json", "quant_config.json", "adapter_config.json"]
)
def test_a_file_that_changes_what_weights_mean_is_named(tmp_path, load, file):
    folder = saved(tmp_path, build_model())
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match=file):
        load(folder)


@each_path
@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({UP: torch.ones(96, 64).to(torch.float8_e4m3fn)}, f"{UP} as F8_E4M3"),
        ({UP: torch.ones(96, 64, dtype=torch.int8)}, f"{UP} as I8"),
        ({f"{UP}_scale": torch.ones(1)}, f"{UP}_scale would go unused"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias would go unused"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(96, 64)}, "layers.2.* would go unused"),
        ({UP: None}, f"lacks the tensor {UP}"),
        ({UP: torch.ones(96, 32)}, rf"{UP} has the shape \[96, 32\], not \[96, 64\]"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, load, family, tensors, cause):
    with pytest.raises(InputError, match=cause):
        load(saved(tmp_path, build_model(family), tensors=tensors))


def test_every_shard_is_checked(tmp_path):
    model = build_model()
    byte_tokenizer().save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_writes_as(model, str(tmp_path))
    last = max(tmp_path.glob("model-*.safetensors"))
    save_file({name: w.to(torch.float8_e5m2) for name, w in load_file(last).items()}, last)
    with pytest.raises(InputError, match="as F8_E5M2"):
        open_tiny(str(tmp_path), "ngram")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "quantization_config", {"quant_method": "awq"}),
        ("llama", "compression_config", {"format": "int-quantized"}),
        ("gpt2", "quantization", {"bits": 4}),
        ("llama", "logit_scale", 0.5),
        ("llama", "sliding_window", 8),
        ("llama", "rope_interleaved", True),
        ("mistral", "final_logit_softcapping", 30.0),
        ("qwen2", "partial_rotary_factor", 0.5),
        ("qwen3", "is_causal", False),
        ("gemma3_text", "use_bidirectional_attention", True),
    ],
)
def test_a_setting_that_is_not_computed_is_named(tmp_path, family, key, value):
    with pytest.raises(InputError, match=key):
        open_tiny(saved(tmp_path, build_model(family), {key: value}), "ngram")


@each_path
def test_leftovers_and_neutral_settings_change_nothing(tmp_path, family):
    model = build_model(family, tie_word_embeddings=True)
    leftovers = {
        "lm_head.weight": model.lm_head.weight,
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.2.eh_proj.weight": torch.ones(2),
        "model.vision_tower.patches.weight": torch.ones(2),
        "mtp.fc.weight": torch.ones(2).to(torch.float8_e4m3fn),
    }
    settings = {"num_nextn_predict_layers": 1, "rope_interleaved": False, "partial_rotary_factor": 1.0}
    assert_writes_as(model, saved(tmp_path, model, settings, leftovers))


@pytest.mark.parametrize(
    ("family", "attention"), [("gpt2", "transformer.h.0.attn"), ("gpt_neox", "gpt_neox.layers.0.attention")]
)
def test_saved_masks_change_nothing(tmp_path, family, attention):
    model = build_model(family)
    masks = {
        f"{attention}.bias": torch.ones(1, 1, 4, 4).bool(),
        f"{attention}.masked_bias": torch.tensor(-1e4),
    }
    assert_writes_as(model, saved(tmp_path, model, tensors=masks))


def test_an_output_layer_of_its_own_is_used_though_the_configuration_ties_it(tmp_path):
    model = build_model(tie_word_embeddings=False)
    assert_writes_as(model, saved(tmp_path, model, {"tie_word_embeddings": True}))


def test_dual_chunk_attention_reaches_one_chunk():
    config = build_model("qwen2", dual_chunk_attention_config={"chunk_size": 64, "local_size": 8}).config
    assert context_of(config) == (56, 56)


def test_a_damaged_list_of_end_tokens_is_not_skipped(tmp_path):
    folder = saved(tmp_path, build_model())
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7,')
    with pytest.raises(InputError, match=r"generation_config\.json"):
        open_tiny(folder, "ngram")


def test_a_whole_model_of_one_layer_is_no_head(tmp_path, tiny_target):
    assert (
        open_tiny(tiny_target, saved(tmp_path, build_model(num_hidden_layers=1))).drafter.method
        == "draft_model"
    )
