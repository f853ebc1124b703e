"""Checks that reject checkpoints whose settings or tensors the built-in engine does not implement."""

import re
from collections.abc import Mapping
from typing import Any

from specrl.engine.errors import InputError
from specrl.engine.models.families import FAMILIES, HYBRIDS
from specrl.engine.models.files import FLOATS, find_file

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTIZATION_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quant_model_description.json",
    "quanto_qmap.json",
)

# Keys by which relatives of Llama change its arithmetic, each with the values that change nothing.
LLAMA_ARITHMETIC: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("embedding_multiplier", "input_embedding_scale", "scale_emb"), (1,)),
    **dict.fromkeys(("logit_scale", "logits_scaling", "output_multiplier"), (1,)),
    **dict.fromkeys(("residual_multiplier", "attention_value_scale", "partial_rotary_factor"), (1,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), (0,)),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_depth"), ()),
    **dict.fromkeys(("attention_chunk_size", "no_rope_layers"), ([],)),
    **dict.fromkeys(("alibi", "rope_interleave", "rope_interleaved"), (False,)),
    **dict.fromkeys(("is_neox_style", "rope_is_neox_style"), (True,)),
}
_CAUSAL = {"is_causal": (True,), "use_bidirectional_attention": (False, "vision")}

# Tables and masks that older programs saved, and that the model works out for itself.
DERIVED = re.compile(
    r"(^|\.)(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids|causal_mask"
    r"|(attn|attention)\.(masked_)?bias)$"
)
# Parts that plain text never passes through.
_OTHER_PARTS = re.compile(
    r"(model\.)?(mtp(_layers)?|visual|(vision|audio)_(tower|model|encoder)|multi_modal_projector"
    r"|mm_projector|embed_(vision|audio))\."
)


def unsupported_setting(settings: Mapping[str, Any], allowed: Mapping[str, tuple[Any, ...]]) -> str | None:
    """The first setting whose value is not `allowed`, as `key = value`; None if there is none."""
    settings = {**settings, **(settings.get("rope_parameters") or settings.get("rope_scaling") or {})}
    wrong = (key for key, values in allowed.items() if settings.get(key) not in (None, *values))
    return next((f"{key} = {settings[key]!r}" for key in wrong), None)


def require_unquantized(name: str, settings: Mapping[str, Any], *, has_files: bool = True) -> None:
    marks = [key for key in _QUANTIZATION_KEYS if settings.get(key)]
    if has_files and not marks:
        marks = [filename for filename in _QUANTIZATION_FILES if find_file(name, filename)]
    if marks:
        raise InputError(
            f"{name} has quantised weights, by its {marks[0]}. Use its 16-bit checkpoint, or --engine vllm."
        )


def require_known_arithmetic(name: str, config: Any) -> None:
    """Reject settings that the engine would ignore. Other families' own layers read their own keys."""
    settings = config.get_text_config().to_dict()
    allowed: dict[str, tuple[Any, ...]] = {**_CAUSAL}
    if config.model_type in FAMILIES:
        allowed |= LLAMA_ARITHMETIC
    if config.model_type in HYBRIDS:
        del allowed["partial_rotary_factor"]
        allowed |= {"attn_output_gate": (True,), "hidden_act": ("silu",)}
    window = settings.get("use_sliding_window", True) and settings.get("sliding_window")
    # transformers' Llama heeds a window in its cache and not in its mask, so no one result is right.
    if config.model_type == "llama" and window and window < config.max_position_embeddings:
        allowed["sliding_window"] = ()
    if setting := unsupported_setting(settings, allowed):
        raise InputError(
            f"{name} sets {setting}, which the built-in engine does not compute for {config.model_type} "
            "models. Choose another model, or use --engine vllm."
        )


def require_no_adapter(name: str) -> None:
    if find_file(name, "adapter_config.json"):
        raise InputError(
            f"{name} has an adapter (adapter_config.json), which the built-in engine does not apply. "
            "Give a folder with the merged weights alone."
        )


def require_floats(name: str, types: Mapping[str, str]) -> None:
    """Reject tensors that are not floats, which transformers would silently cast."""
    for tensor, stored in sorted(types.items()):
        if stored not in FLOATS:
            raise InputError(
                f"{name} stores {tensor} as {stored}, so its weights are quantised or damaged. "
                "Use its 16-bit checkpoint, or --engine vllm."
            )


def is_leftover(tensor: str, config: Any) -> bool:
    """Whether the text is the same without this tensor."""
    text = config.get_text_config()
    # Some families keep their multi-token prediction as layers past the last.
    extra = range(getattr(text, "num_nextn_predict_layers", None) or 0)
    predictors = tuple(f"model.layers.{text.num_hidden_layers + index}." for index in extra)
    return bool(DERIVED.search(tensor) or _OTHER_PARTS.match(tensor)) or tensor.startswith(predictors)


def require_exact_fit(name: str, config: Any, report: Mapping[str, Any]) -> None:
    """Reject missing, mismatched or unexpected tensors. `report` is transformers' loading info."""
    faults = [
        *(
            f"{tensor} has the shape {list(stored)}, not {list(wanted)}"
            for tensor, stored, wanted in sorted(report["mismatched_keys"])
        ),
        *(f"it lacks the tensor {tensor}" for tensor in sorted(report["missing_keys"])),
        *(
            f"the tensor {tensor} would go unused"
            for tensor in sorted(report["unexpected_keys"])
            if not is_leftover(tensor, config)
        ),
    ]
    if faults:
        more = f", and {len(faults) - 1} more do not fit" if faults[1:] else ""
        raise InputError(
            f"The weights of {name} are not those of the {config.model_type} model in its config.json: "
            f"{faults[0]}{more}. Choose another checkpoint, or use --engine vllm."
        )
