"""Counts a model's weights and cache from its hub configuration."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from specrl.engine.costs.shapes import STATE_BYTES, Precision, Shape, Weights
from specrl.engine.errors import InputError

LARGEST_CONFIG = 10**7  # bytes; a larger file is the weights, named by mistake

# The same setting as other families spell it.
_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("experts_per_token", "top_k_experts", "moe_topk"),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "layer_types": ("layers_block_type",),
    "sliding_window": ("attention_chunk_size",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
}
# What these families' files leave to their class in transformers.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
    "llama4_text": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "qwen3_next": {"full_attention_interval": 4, "attn_output_gate": True},
    "qwen3_5_text": {"attn_output_gate": True},
    "qwen3_5_moe_text": {"attn_output_gate": True},
}
_UNGATED = ("bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "phi", "starcoder2")
# Families whose count has been compared with the model that transformers builds.
_CHECKED = {
    *("cohere2", "deepseek_v3", "falcon", "gemma2", "gemma3_text", "glm4_moe", "gpt2", "gpt_neox", "gpt_oss"),
    *("jamba", "llama", "llama4_text", "mistral", "mixtral", "olmoe", "opt", "phi3", "qwen2", "qwen2_moe"),
    *("qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next"),
}
_FULL, _WINDOWED, _RECURRENT = "full", "windowed", "recurrent"
_LAYER_KINDS = {
    **dict.fromkeys(("full_attention", "attention"), _FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), _WINDOWED),
    **dict.fromkeys(("linear_attention", "mamba"), _RECURRENT),
}


class _Config:
    """A configuration's text model, with each family's key names normalised."""

    def __init__(self, whole: Mapping[str, Any]) -> None:
        text = whole.get("text_config") or whole.get("llm_config") or whole.get("language_config") or {}
        given = {key: value for key, value in (*whole.items(), *text.items()) if value is not None}
        for key, others in _SPELLINGS.items():
            for other in filter(given.__contains__, others):
                given.setdefault(key, given[other])
        self.family, self.is_nested = str(given.get("model_type")), bool(text)
        self.values = _DEFAULTS.get(self.family, {}) | given

    def count(self, key: str, default: int | None = None) -> int:
        """An integer setting. Without a default, it is required and must be above 0."""
        value = self.values.get(key, default)
        if value is None:
            raise ValueError(f"it has no {key}")
        if not isinstance(value, int) or not (default is None) <= value < 10**7:
            raise ValueError(f"its {key} is {value!r}")
        return value


class _Mixer(NamedTuple):
    """The token mixer of one layer: attention or a recurrence."""

    weights: int
    kept: int  # numbers: in the cache for a token, or in the state of a sequence
    pair_flops: int = 0  # for one token attending to one other
    cache_heads: int = 1


def _attention(config: _Config) -> _Mixer:
    count = config.count
    hidden, heads = count("hidden_size"), count("num_attention_heads")
    if latent := count("kv_lora_rank", 0):  # all heads share one compressed vector, as in DeepSeek-V3
        rotated, plain, value = count("qk_rope_head_dim"), count("qk_nope_head_dim"), count("v_head_dim")
        query, rank = heads * (rotated + plain), count("q_lora_rank", 0)
        weights = rank * (hidden + query) if rank else hidden * query
        weights += hidden * (latent + rotated) + latent * heads * (plain + value) + heads * value * hidden
        return _Mixer(weights, latent + rotated, 2 * heads * (2 * latent + rotated))
    width = count("head_dim", hidden // heads)
    is_multi_query = config.values.get("multi_query") and not config.values.get("new_decoder_architecture")
    cache_heads = 1 if is_multi_query else count("num_key_value_heads", count("num_kv_heads", heads))
    wide_matrices = 3 if config.values.get("attn_output_gate") else 2
    weights = hidden * width * (wide_matrices * heads + 2 * cache_heads)
    return _Mixer(weights, 2 * cache_heads * width, 4 * heads * width, cache_heads)


def _recurrence(config: _Config) -> _Mixer:
    count, hidden = config.count, config.count("hidden_size")
    if "linear_num_value_heads" in config.values:  # a gated delta net
        key_width = count("linear_key_head_dim")
        values = count("linear_num_value_heads") * count("linear_value_head_dim")
        return _Mixer(
            hidden * (2 * count("linear_num_key_heads") * key_width + 3 * values), values * key_width
        )
    inner = count("mamba_expand") * hidden
    return _Mixer(3 * hidden * inner, inner * count("mamba_d_state"))


def _layer_kinds(config: _Config) -> list[str]:
    if named := config.values.get("layer_types"):
        if unknown := sorted(set(named) - _LAYER_KINDS.keys()):
            raise ValueError(f"its layers of the kind {unknown[0]} cannot be priced")
        return [_LAYER_KINDS[name] for name in named]
    if {"hybrid_override_pattern", "attn_layer_indices", "full_attn_idxs"} & config.values.keys():
        raise ValueError("its pattern of hybrid layers cannot be priced")
    numbers = range(1, config.count("num_hidden_layers") + 1)
    if period := config.count("full_attention_interval", 0) or config.count("attn_layer_period", 0):
        return [_RECURRENT if number % period else _FULL for number in numbers]
    if "mamba_d_state" in config.values:
        raise ValueError("it does not say which layers are recurrent")
    if not (config.values.get("use_sliding_window", True) and config.count("sliding_window", 0)):
        return [_FULL for _ in numbers]
    if period := config.count("sliding_window_pattern", 0):
        return [_WINDOWED if number % period else _FULL for number in numbers]
    return [_WINDOWED if number > config.count("max_window_layers", 0) else _FULL for number in numbers]


def _feed_forward(config: _Config, layers: int) -> tuple[int, int, float]:
    """Over all layers: the weights that every token uses, those of experts, and a token's share of them."""
    count, hidden = config.count, config.count("hidden_size")
    per_unit = hidden * (2 if config.family in _UNGATED else 3)
    width, experts = count("intermediate_size", 4 * hidden), count("num_experts", 0)
    if experts < 2:
        return layers * per_unit * width, 0, 0.0
    steps = ("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period")
    sparse = (layers - count("first_k_dense_replace", 0)) // max(count(step, 1) for step in steps)
    sparse -= len(config.values.get("mlp_only_layers", ()))
    expert_width = count("moe_intermediate_size", width)
    always = count("shared_expert_intermediate_size", count("n_shared_experts", 0) * expert_width)
    shared = (layers - sparse) * per_unit * count("intermediate_size_mlp", width)
    shared += sparse * (per_unit * always + hidden * experts)  # the last term is the router
    return shared, sparse * experts * per_unit * expert_width, min(1, count("num_experts_per_tok") / experts)


def _stored_bits(scheme: Mapping[str, Any]) -> int | None:
    """Of a quantised checkpoint's weights, if its `quantization_config` tells."""
    groups = [group.get("weights") or {} for group in (scheme.get("config_groups") or {}).values()]
    clues = (
        scheme.get("bits"),
        *(group.get("num_bits") for group in groups),
        {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4}.get(scheme.get("quant_method", "")),
        4 if scheme.get("load_in_4bit") else 8 if scheme.get("load_in_8bit") else None,
    )
    return next((bits for bits in clues if bits in range(1, 17)), None)


def shape_of(name: str, whole: Mapping[str, Any]) -> Shape:
    """Count a configuration's weights and cache, without norms and biases. Raises ValueError if it cannot."""
    config = _Config(whole)
    if config.values.get("is_encoder_decoder") or "MaskedLM" in str(config.values.get("architectures")):
        raise ValueError("it is not of a decoder alone")
    kinds, attention = _layer_kinds(config), _attention(config)
    full, windowed, recurrent = map(kinds.count, (_FULL, _WINDOWED, _RECURRENT))
    recurrence = _recurrence(config) if recurrent else _Mixer(0, 0)
    shared, experts, share = _feed_forward(config, len(kinds))
    embedding = config.count("vocab_size") * config.count("hidden_size")
    shared += (full + windowed) * attention.weights + recurrent * recurrence.weights
    window = config.count("sliding_window") if windowed else 0
    scheme = config.values.get("quantization_config")
    notes = {
        "Tokens choose experts evenly and independently.": experts,
        f"{windowed} of its {len(kinds)} layers see only the last {window:,} tokens.": windowed,
        f"{recurrent} of its {len(kinds)} layers keep a 32-bit state, which rolls back for free.": recurrent,
        f"Its family, {config.family}, is unfamiliar: usual layers are assumed, so check that size.": (
            config.family not in _CHECKED
        ),
        "Only its text model is counted.": config.is_nested,
        "Its quantisation is of an unknown kind, and is left out.": scheme and not _stored_bits(scheme),
    }
    bits = _stored_bits(scheme or {}) or 16
    method = (scheme or {}).get("quant_method")
    precision = Precision(4.25 if bits == 4 else bits, 8 if method == "fp8" else 16)
    return Shape(
        name,
        len(kinds),
        config.count("hidden_size"),
        dense=Weights(shared) if method == "mxfp4" else Weights(shared, precision),
        output=Weights(embedding),
        cache_heads=attention.cache_heads,
        full_cache=full * attention.kept,
        flops_per_cached=attention.pair_flops / attention.kept,
        embedding=Weights(embedding * (not config.values.get("tie_word_embeddings", True))),
        experts=Weights(experts, precision),
        expert_share=share,
        expert_layers=len(kinds) if experts else 0,
        windowed_cache=windowed * attention.kept,
        window=window,
        state_bytes=recurrent * recurrence.kept * STATE_BYTES,
        query_heads=config.count("num_attention_heads"),
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def _config_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists() or name.startswith(("/", ".", "~")) or path.suffix == ".json":
        return path / "config.json" if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's client and its HTTP library share no narrower class
        raise OSError((str(error).strip().splitlines() or [type(error).__name__])[0]) from error


def read_shape(name: str) -> Shape:
    """From a config.json, a folder that holds one, or a hub name, of which only that file is fetched."""
    try:
        if (file := _config_file(name)).stat().st_size > LARGEST_CONFIG:
            raise ValueError("it is too large for a configuration")
        if not isinstance(whole := json.loads(file.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
        return shape_of(name, whole)
    except (OSError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise InputError(
            f"Cannot take a model's shape from {name!r}: {str(error).rstrip('.')}. In --hardware, name a "
            "decoder's config.json, its folder, a hub name that you can reach, or a size such as 27b."
        ) from error
