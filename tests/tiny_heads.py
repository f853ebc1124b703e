"""Tiny seeded float32 drafting heads in their published formats, and targets that they often agree with.

Nothing is trained. A target's next token depends mostly on its last one, and each head hands that token's
embedding to the target's output layer. The rest of the target is what gets some drafts rejected.
"""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import build_model, save_model

HEAD_DIM = 32  # the smallest that vLLM's CPU attention takes
TAPS = [0, 1, 2]  # the target layers whose outputs a head reads
MASK_TOKEN = 255
SHARED_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rope_parameters",
    "bos_token_id",
    "eos_token_id",
)


def build_target(model_type="qwen3", embedding_gain=50, **overrides):
    """A higher `embedding_gain` makes the context matter less, so more drafts are accepted."""
    model = build_model(model_type, head_dim=HEAD_DIM, num_hidden_layers=4, **overrides)
    model.model.embed_tokens.weight.data *= embedding_gain
    return model


def build_qwen3_5(**overrides):
    """Three recurrent layers, then one of full attention. vLLM on a CPU runs it only as bfloat16."""
    settings = {
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
    }
    return build_target("qwen3_5_text", 100, **settings | overrides)


def save_qwen3_5(model, folder: Path, head=None, *, is_multimodal=False) -> str:
    """The model, with its `mtp.*` head in the same file; by default one that copies the embedding."""
    save_model(model, folder)
    weights, width = load_file(folder / "model.safetensors"), model.config.hidden_size
    if head is None:
        last = f"model.layers.{model.config.num_hidden_layers - 1}."
        head = {name.replace(last, "layers.0."): weight for name, weight in weights.items() if last in name}
        head["fc.weight"] = 10 * torch.eye(width, 2 * width)  # the embedding comes first
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            head[f"{name}.weight"] = torch.zeros(width)  # these norms scale by 1 + weight
    if is_multimodal:  # as Qwen publishes it
        weights = {
            re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): x
            for name, x in weights.items()
        }
        weights["model.visual.merger.norm.weight"] = torch.ones(8)
        text = json.loads((folder / "config.json").read_text())
        kind, tied = text["model_type"].removesuffix("_text"), text.pop("tie_word_embeddings")
        architecture = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        outer = {"model_type": kind, "architectures": [architecture], "tie_word_embeddings": tied}
        (folder / "config.json").write_text(
            json.dumps(outer | {"text_config": text, "vision_config": {"depth": 1}})
        )
    return _save_weights(
        weights | {f"mtp.{name}": weight.to(model.dtype) for name, weight in head.items()}, folder
    )


def save_eagle3(target, folder: Path) -> str:
    """In the original layout. Its own vocabulary is the target's less the first 16 tokens."""
    width, vocabulary, dropped = target.config.hidden_size, target.config.vocab_size, 16
    layer = _copying_layer(target.config, 2 * width, back=0) | {"hidden_norm.weight": torch.ones(width)}
    weights = _projections(target.config) | {f"midlayer.{name}": weight for name, weight in layer.items()}
    weights["lm_head.weight"] = target.lm_head.weight[dropped:]
    weights["d2t"] = torch.full((vocabulary - dropped,), dropped)
    weights["t2d"] = torch.arange(vocabulary) >= dropped
    _head_config(
        "llama",
        target.config,
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=vocabulary - dropped,
        norm_before_residual=True,  # so that each step's embedding outweighs the one before
        eagle_aux_hidden_state_layer_ids=[tap + 1 for tap in TAPS],
    ).save_pretrained(folder)
    return _save_weights(weights, folder)


def save_dflash(target, folder: Path) -> str:
    """Only a block's first draft sees a real token, so later ones are nearly always rejected."""
    _head_config(
        "qwen3",
        target.config,
        architectures=["DFlashDraftModel"],
        block_size=8,
        dflash_config={"mask_token_id": MASK_TOKEN, "target_layer_ids": TAPS},
    ).save_pretrained(folder)
    return _save_weights(_block_weights(target.config), folder)


def save_dspark(target, folder: Path) -> str:
    """Its Markov head, which is the target's embedding and output layer, does the predicting."""
    width = target.config.hidden_size
    _head_config(
        "qwen3",
        target.config,
        architectures=["Qwen3DSparkModel"],
        block_size=8,
        mask_token_id=MASK_TOKEN,
        target_layer_ids=TAPS,
        markov_rank=width,
        enable_confidence_head=True,
        confidence_head_with_markov=True,
    ).save_pretrained(folder)
    weights = _block_weights(target.config) | {
        "markov_head.markov_w1.weight": target.model.embed_tokens.weight,
        "markov_head.markov_w2.weight": target.lm_head.weight,
        "confidence_head.proj.weight": 0.01 * torch.randn(1, 2 * width),
        "confidence_head.proj.bias": torch.ones(1),
    }
    return _save_weights(weights, folder)


def _head_config(model_type, config, **settings):
    shared = {name: getattr(config, name) for name in SHARED_SETTINGS}
    return transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=1, attention_bias=True, dtype="float32", **shared, **settings
    )


def _projections(config):
    width = config.hidden_size
    return {"fc.weight": 0.01 * torch.randn(width, len(TAPS) * width), "norm.weight": torch.ones(width)}


def _block_weights(config):
    layer = _copying_layer(config, config.hidden_size, back=1)
    layer |= {f"self_attn.{name}_norm.weight": torch.full((HEAD_DIM,), 6.0) for name in "qk"}
    weights = _projections(config) | {f"layers.0.{name}": weight for name, weight in layer.items()}
    return weights | {"hidden_norm.weight": torch.ones(config.hidden_size)}


def _copying_layer(config, input_width, back):
    """A layer that adds, much enlarged, the embedding from `back` positions earlier.

    Queries and keys are biases alone, which the rotary embedding lines up at that distance.
    """
    torch.manual_seed(0)
    width, inner = config.hidden_size, config.intermediate_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    angles = config.rope_parameters["rope_theta"] ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)

    def turned(positions):
        return 8 * torch.cat([(positions * angles).cos(), (positions * angles).sin()])

    values = torch.eye(kv_heads * HEAD_DIM, input_width)
    by_head = values.view(kv_heads, HEAD_DIM, -1).repeat_interleave(heads // kv_heads, 0).flatten(0, 1)
    return {
        "input_layernorm.weight": torch.ones(width),
        "self_attn.q_proj.weight": torch.zeros(heads * HEAD_DIM, input_width),
        "self_attn.q_proj.bias": turned(0).repeat(heads),
        "self_attn.k_proj.weight": torch.zeros(kv_heads * HEAD_DIM, input_width),
        "self_attn.k_proj.bias": turned(back).repeat(kv_heads),
        "self_attn.v_proj.weight": values,
        "self_attn.v_proj.bias": torch.zeros(kv_heads * HEAD_DIM),
        "self_attn.o_proj.weight": 1000 * by_head[:, :width].T,
        "self_attn.o_proj.bias": torch.zeros(width),
        "post_attention_layernorm.weight": torch.ones(width),
        "mlp.gate_proj.weight": 0.1 * torch.randn(inner, width),
        "mlp.up_proj.weight": 0.1 * torch.randn(inner, width),
        "mlp.down_proj.weight": 0.1 * torch.randn(width, inner),
    }


def _save_weights(weights, folder):
    copies = {name: weight.detach().contiguous().clone() for name, weight in weights.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
