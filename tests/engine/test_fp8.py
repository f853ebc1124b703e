"""FP8 checkpoints give the text of their weights times their scales, or are refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from specrl.engine.core.settings import Setting
from specrl.engine.errors import InputError
from specrl.engine.policy.rules import Rule
from specrl.engine.requests import Request, SamplingParams
from tests.tiny import EXPERTS, HYBRID, build_model, open_tiny, run, save_model
from tests.tiny_heads import save_qwen3_5

BLOCK = 48  # which divides few of the sizes


def in_blocks(weight, size=BLOCK):
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
    return scale, torch.kron(scale, torch.ones(size, size))[: len(weight), : weight.shape[1]]


# Each gives a weight's stored scales and those of its entries; then the scales' name, and where it says so.
QWEN = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}
FORMATS = {
    "qwen": (in_blocks, "_scale_inv", QWEN),
    "modelopt": (lambda w: [w.abs().max() / 448] * 2, "_scale", {"quantization": {"quant_algo": "FP8"}}),
    "modelopt in config.json": (
        lambda w: (w.abs().amax(1) / 448, w.abs().amax(1, keepdim=True) / 448),
        "_scale",
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "modelopt blocks": (
        lambda w: (in_blocks(w, 16)[0][:, None, :, None], in_blocks(w, 16)[1]),
        "_scale",
        {"quantization": {"quant_algo": "FP8_PB_WO"}},
    ),
}


def quantised(save, model, folder, name, edit=lambda stored: None):
    """Folders of the FP8 checkpoint, and of what it stands for."""
    scales_of, ending, stated = FORMATS[name]
    stored, meant = (
        load_file(f"{save(model, folder / kind)}/model.safetensors") for kind in ("fp8", "plain")
    )
    for key in [
        key for key in stored if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))
    ]:
        stored[key + ending], scales = scales_of(stored[key])
        stored[key] = (stored[key] / scales).to(torch.float8_e4m3fn)
        meant[key] = stored[key].float() * scales
        if "modelopt" in name:
            stored[key.replace("weight", "input_scale")] = torch.tensor(1.0)
    edit(stored)
    for kind, tensors in (("fp8", stored), ("plain", meant)):
        save_file(
            {k: x.clone() for k, x in tensors.items()}, folder / kind / "model.safetensors", {"format": "pt"}
        )
    if "quantization" in stated:
        (folder / "fp8" / "hf_quant_config.json").write_text(json.dumps(stated))
    else:
        config = json.loads((path := folder / "fp8" / "config.json").read_text())
        path.write_text(json.dumps(config | {"quantization_config": stated}))
    return str(folder / "fp8"), str(folder / "plain")


def outcome(target, draft):
    (output,), records = run(
        open_tiny(target, draft), [Request([5, 9, 2], SamplingParams(16, logprobs=0))], Rule({1: Setting(2)})
    )
    return (
        output.token_ids,
        [entry.logprob for entry in output.logprobs],
        [r.signals.tolist() for r in records],
    )


@pytest.mark.parametrize(
    ("family", "name"), [*(("llama", name) for name in FORMATS), ("mixtral", "modelopt"), ("gemma2", "qwen")]
)
def test_fp8_gives_the_text_of_its_scaled_weights(family, name, tmp_path):
    fp8, plain = quantised(save_model, build_model(family), tmp_path, name)
    assert outcome(fp8, "ngram") == outcome(plain, "ngram")


def test_a_multimodal_qwen3_5_with_experts_and_its_head_run_from_fp8(tmp_path):
    model = build_model("qwen3_5_moe_text", **HYBRID | EXPERTS, shared_expert_intermediate_size=32)
    fp8, plain = quantised(lambda *saved: save_qwen3_5(*saved, is_multimodal=True), model, tmp_path, "qwen")
    assert outcome(fp8, "mtp") == outcome(plain, "mtp")


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda stored: stored.pop(f"{UP}_scale_inv"), "no scales that fit"),
        (lambda stored: stored.update({f"{UP}_scale_inv": torch.ones(3, 3)}), "no scales that fit"),
        (lambda stored: stored.update({UP: stored[UP].float()}), "would go unused"),
        (lambda stored: stored.update({UP: stored[UP].view(torch.uint8)}), "as U8"),
        (
            lambda stored: stored.update({UP.replace("weight", "pre_quant_scale"): torch.ones(64)}),
            "would go unused",
        ),
    ],
)
def test_fp8_that_cannot_be_read_rightly_is_refused(edit, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_tiny(quantised(save_model, build_model(), tmp_path, "qwen", edit)[0], "ngram")
