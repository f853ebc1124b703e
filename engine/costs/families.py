"""A hub configuration's settings under one set of names, with what each family leaves unsaid."""

import re
from collections.abc import Mapping
from typing import Any

# The same setting as other families spell it.
_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads",),
    "head_dim": ("attention_head_dim",),
    "intermediate_size": ("n_inner", "dff", "ffn_dim", "ffn_hidden_size"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "top_k_experts", "moe_topk"),
    "n_shared_experts": ("num_shared_experts",),
    "shared_expert_intermediate_size": (
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
    ),
    "layer_types": ("layers_block_type",),
    "sliding_window": ("attention_chunk_size", "sliding_window_size"),
    "sliding_window_pattern": ("_sliding_window_pattern", "layer_switch"),
    "num_nextn_predict_layers": ("mtp_num_hidden_layers", "num_mtp_modules"),
    "mamba_ssm_cache_dtype": ("mamba_ssm_dtype",),
    "quantization_config": ("compression_config",),
    "dtype": ("torch_dtype",),
}
_GATED_ATTENTION = {"full_attention_interval": 4, "attn_output_gate": True}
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
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _GATED_ATTENTION),
}
# Families whose output layer is their embedding unless the file says otherwise.
TIED = {
    *("biogpt", "bloom", "cohere", "cohere2", "cohere2_moe", "ernie4_5", "ernie4_5_moe", "falcon", "gemma"),
    *("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text", "gpt2", "gpt_bigcode", "gpt_neo"),
    *("granite_swa", "minicpm3", "mpt", "opt", "qwen3_vl_moe_text", "smollm3", "starcoder2", "vaultgemma"),
    *("ctrl", "lara_mini", "openai-gpt", "param2moe", "xglm", "youtu"),
}
# Families whose feed-forward block has two matrices, not three.
UNGATED = {
    *("apertus", "arcee", "biogpt", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj"),
    *("jais2", "nanochat", "nemotron", "nemotron_h", "opt", "persimmon", "phi", "starcoder2", "xglm"),
    *("apertus1p5_text", "ctrl", "openai-gpt"),
}
# Families whose count has been compared with the model that transformers builds.
CHECKED = {
    *("cohere2", "deepseek_v3", "deepseek_v32", "falcon", "gemma2", "gemma3_text", "gemma4_text", "glm4_moe"),
    *("glm_moe_dsa", "gpt2", "gpt_neox", "gpt_oss", "jamba", "kimi_k2", "llama", "llama4_text", "minimax_m2"),
    *("mistral", "mixtral", "nemotron_h", "olmoe", "opt", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "qwen3_vl_moe_text", "qwen3_vl_text"),
}
# A key with one of these words may change the size of the weights or the cache...
_SIZING = re.compile(
    r"expert|moe|mlp|ffn|lora|rank|mamba|ssm|layer|block|head|window|hybrid|attn|attention|sparse|compress|"
    r"quant|bits|dtype|kv|shared|latent|(^|_)(dim|size|mult|ratio|factor|channels|vocab)s?($|_)"
)
# ...unless it is about arithmetic, training, positions, small vectors, or a part that is not counted.
_HARMLESS = re.compile(
    r"drop|bias|eps|norm|rope|rotary|scal(e|ing|ar)|multiplier|softcap|temperature|_act$|activation|loss|init|"
    r"router|conv|sink|implementation|flash|_token|token_|vision|visual|image|video|audio|projector|(^|_)mm_|"
    r"mtp|nextn|eagle|^(output|use_mamba|mamba_dt|summary)_|overlap|chunk_size|softmax|upcast|"
    r"parallel_(attn|block)|time_step|fp32|^mlp_type$|"
    r"^(ep_size|expand|qk_head_dim|max_window_layers|order_of_interleaved_layers|use_bidirectional_attention)$"
)


class Config:
    """A configuration's text model. It remembers what was read, so that no size is passed over."""

    def __init__(self, whole: Mapping[str, Any]) -> None:
        nest = next((key for key in ("text_config", "llm_config", "language_config") if whole.get(key)), "")
        text = whole.get(nest, {})
        given = {key: value for key, value in (*whole.items(), *text.items()) if value is not None}
        if whole.get("tie_word_embeddings") is False:  # where the two disagree, count the larger model
            given["tie_word_embeddings"] = False
        self._unread = {key for key, value in given.items() if value}
        for key, others in _SPELLINGS.items():
            for other in filter(given.__contains__, others):
                given.setdefault(key, given[other])
        self.family, self.is_nested = str(given.get("model_type")), bool(text)
        self._values = {"tie_word_embeddings": self.family in TIED} | _DEFAULTS.get(self.family, {}) | given

    def get(self, key: str, default: Any = None) -> Any:
        self.pass_over(key)
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        """An integer setting. Without a default, it is required and must be above 0."""
        value = self.get(key, default)
        if value is None:
            raise ValueError(f"it has no {key}")
        if not isinstance(value, int) or not (default is None) <= value < 10**7:
            raise ValueError(f"its {key} is {value!r}")
        return value

    def for_each_layer(self, key: str, layers: int) -> list[Any]:
        """A setting that lists the layers; empty if it is not given so."""
        if not isinstance(listed := self._values.get(key), list) or not listed:
            return []
        if len(listed) < layers:
            raise ValueError(f"its {key} lists {len(listed)} of its {layers} layers")
        return list(self.get(key)[:layers])  # any more are prediction heads

    def pass_over(self, *keys: str) -> None:
        """These settings are understood, and change nothing in this model."""
        for key in keys:
            self._unread -= {key, *_SPELLINGS.get(key, ())}

    def require_all_read(self) -> None:
        if keys := sorted(key for key in self._unread if _SIZING.search(key) and not _HARMLESS.search(key)):
            raise ValueError(f"what {', '.join(keys)} would do to its weights or cache is not known")
