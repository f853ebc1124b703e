"""What loading refuses, and what it leaves in memory."""

import json
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from specrl.engine.errors import InputError
from specrl.engine.models import device as hardware
from specrl.engine.models.checkpoints import Checkpoint, byte_tokenizer
from specrl.engine.models.residency import release
from specrl.engine.models.weights import held_bytes
from tests.tiny import GraphBackend, build_model, open_tiny, save_model


@pytest.fixture
def folder(tiny_target, tmp_path):
    return Path(shutil.copytree(tiny_target, tmp_path / "model"))


@pytest.mark.parametrize("name", ["nobody/no-such-model", "/no/such/folder", "not a name!", ""])
def test_an_unknown_model_is_named(name, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"Cannot load the configuration of the model '{name}'"):
        open_tiny(name, "ngram")


@pytest.mark.parametrize(
    ("file", "part"),
    [("model.safetensors", "weights"), ("config.json", "configuration"), ("tokenizer.json", "tokenizer")],
)
@pytest.mark.parametrize("damage", ["missing", "cut", "foreign"])
def test_a_damaged_folder_names_the_part(folder, file, part, damage):
    content = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage != "missing":
        (folder / file).write_bytes(
            content[: len(content) // 2] if damage == "cut" else b'{"added_tokens": []}'
        )
    with pytest.raises(InputError, match=f"Cannot load the {part}"):
        open_tiny(str(folder), "ngram")


@pytest.mark.parametrize("replacement", [{}, {"model.norm.weight": torch.ones(3)}], ids=["missing", "shape"])
def test_a_bad_tensor_is_not_replaced_by_random_numbers(folder, replacement):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors | replacement, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        open_tiny(str(folder), "ngram")


def test_a_setting_of_the_wrong_type_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": "wide"}))
    with pytest.raises(InputError, match="Cannot load the configuration"):
        open_tiny(str(folder), "ngram")


@pytest.mark.parametrize("model_type", ["qwen3_next", "mamba", "lfm2", "rwkv"])
def test_recurrent_models_are_refused_from_their_configuration(model_type, tiny_target, tmp_path):
    hybrid = (
        {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {}
    )
    transformers.AutoConfig.for_model(model_type, **hybrid).save_pretrained(tmp_path)
    for pair in ((str(tmp_path), "ngram"), (tiny_target, str(tmp_path))):
        with pytest.raises(InputError, match="recurrent state"):
            open_tiny(*pair)


@pytest.mark.parametrize("model_type", ["t5", "bert", "vit"])
def test_other_kinds_of_model_are_refused(model_type, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a decoder"):
        open_tiny(str(tmp_path), "ngram")


def test_a_shuffled_vocabulary_is_refused(tiny_target, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {token: 255 - i for token, i in tokenizer["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"tokenizers .* do not match: 256 ids differ"):
        open_tiny(tiny_target, str(folder))


def test_added_tokens_may_differ(tiny_target, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    open_tiny(tiny_target, save_model(build_model(vocab_size=257), tmp_path, tokenizer))


@pytest.mark.parametrize(("free", "cause"), [(1000, "The weights need"), (10**7, "A cache of 160000 tokens")])
def test_too_little_memory_names_what_does_not_fit(free, cause, tiny_target, monkeypatch):
    monkeypatch.setattr(hardware, "free_bytes", lambda _: free)
    with pytest.raises(InputError, match=f"too little memory. {cause}"):
        open_tiny(tiny_target, "ngram", kv_cache_tokens=160_000)


@pytest.mark.parametrize(
    "setting",
    [{"max_model_len": 4096}, {"device": "tpu"}, {"device": "cuda:99"}, {"max_depth": 0}, {"exact": "no"}],
    ids=str,
)
def test_impossible_settings_name_their_flag(setting, tiny_target):
    with pytest.raises(InputError, match=next(iter(setting)).replace("_", "-")):
        open_tiny(tiny_target, "ngram", **setting)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_released_weights_leave_memory_and_stay_readable(tmp_path):
    path, private = tmp_path / "weights.safetensors", torch.ones(1 << 20)
    save_file({"weight": private}, path)
    mapped = load_file(path)["weight"]

    def resident():
        return sum(span.rss for span in psutil.Process().memory_maps() if span.path == str(path))

    assert mapped.all() and resident() >= mapped.nbytes
    release([mapped, private])
    assert resident() < mapped.nbytes / 10
    assert mapped.all() and private.all()


def test_the_memory_check_counts_what_will_be_held(tmp_path):
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    folder = save_model(build_model("qwen3_moe", **experts).bfloat16(), tmp_path / "lean")
    model = open_tiny(folder, "ngram").target.model
    held = model.shape.weight_bytes + model.shape.expert_bytes + model.embeddings.nbytes
    assert held_bytes(Checkpoint.open(folder), model.backend) == pytest.approx(held, rel=0.02)
    folder = save_model(
        build_model("qwen2_moe", shared_expert_intermediate_size=64, **experts).bfloat16(), tmp_path
    )
    model = open_tiny(folder, "ngram").target.model
    held = model.shape.weight_bytes + sum(parameter.nbytes for parameter in model._source.parameters())
    assert held_bytes(Checkpoint.open(folder), model.backend) == pytest.approx(held, rel=0.02)
    assert held > 1.5 * (tmp_path / "model.safetensors").stat().st_size


def test_flags_that_cannot_act_are_refused(tiny_target, tiny_draft, tmp_path):
    for target, draft, backend, settings in (
        (tiny_target, tiny_draft, GraphBackend(), {"quantize_draft": True}),
        (tiny_target, "ngram", GraphBackend(), {"quantize": "int8"}),
        (tiny_target, "ngram", None, {"quantize_draft": True}),
        (tiny_target, tiny_draft, None, {"engine": "vllm", "quantize_draft": True}),
        (tiny_target, "ngram", None, {"engine": "vllm", "exact": True}),
        (tiny_target, "ngram", GraphBackend(), {"exact": True}),
        (save_model(build_model("gpt2"), tmp_path), "ngram", None, {"exact": True}),
    ):
        with pytest.raises(InputError, match=f"--{list(settings)[-1].replace('_', '-')}.*Leave it out"):
            open_tiny(target, draft, backend, **settings)


def test_on_a_cpu_only_no_exact_lets_another_matmul_serve_the_target(tiny_target, monkeypatch):
    monkeypatch.setenv("SPECRL_MATMUL", "plain")
    names = [open_tiny(tiny_target, "ngram", exact=exact).describe()["backend"] for exact in (False, None)]
    assert names == ["cpu (plain)", "cpu (native)"]
