"""The model families that our own decoder computes, by transformers' names."""

from typing import Any

DENSE = ("llama", "mistral", "qwen2", "qwen3")
HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text")  # three layers in four are gated delta nets
FAMILIES = (*DENSE, "qwen3_moe", "mixtral", *HYBRIDS)
FAMILY_NAMES = "Llama, Mistral, Mixtral, Qwen2, and Qwen3 and Qwen3.5 with or without experts"


def is_lean(config: Any) -> bool:
    """Whether `Decoder` computes exactly this transformers configuration."""
    return config.model_type in FAMILIES and config.hidden_act == "silu"
