"""FP8 weights, as Qwen and ModelOpt publish them. They are multiplied by their scales as they are loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from specrl.engine.errors import InputError
from specrl.engine.models.files import read_json

TYPE = "F8_E4M3"  # safetensors' name
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_WEIGHT_SCALES = ("_scale_inv", "_scale")  # after a weight's name; despite its own, the first multiplies too
# For engines that round activations or the cache to 8 bits as well. Ours keeps both wider.
_OTHER_SCALES = (".input_scale", ".activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale")


def stated_format(name: str, settings: Mapping[str, Any], *, has_files: bool) -> Mapping[str, Any] | None:
    """The checkpoint's description of its FP8 weights; None if it has none, or another quantisation."""
    stated: Mapping[str, Any] = settings.get("quantization_config") or {}
    if has_files and not stated:
        stated = read_json(name, "hf_quant_config.json")
    stated = stated.get("quantization") or stated
    is_fp8 = stated.get("quant_method") == "fp8" or stated.get("quant_algo") in _MODELOPT_ALGORITHMS
    return stated if is_fp8 else None


def _scaled(weight: Tensor, scale: Tensor, block: tuple[int, int] | None) -> Tensor | None:
    """None if the scales do not fit: one for the matrix, for each output, or for each block."""
    outputs, inputs = weight.shape[-2:]
    if scale.dim() == weight.dim() + 2:  # ModelOpt's blocks: [output blocks, 1, input blocks, 1]
        scale = scale.squeeze((-3, -1))
        block = outputs // scale.shape[-2], inputs // scale.shape[-1]
    if block and scale.shape == (*weight.shape[:-2], -(-outputs // block[0]), -(-inputs // block[1])):
        scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :outputs, :inputs]
    elif scale.numel() in (1, weight.shape[:-1].numel()):
        scale = scale.reshape(*weight.shape[:-1], 1) if scale.numel() > 1 else scale.reshape(())
    else:
        return None
    return weight.float() * scale.float()


def apply_scales(
    name: str, tensors: dict[str, Tensor], block: tuple[int, int] | None, dtype: torch.dtype
) -> None:
    """In place. A scale with no FP8 weight stays, and is then refused as unused."""
    for key in [key for key in tensors if key.endswith(_OTHER_SCALES)]:
        del tensors[key]
    for key in [key for key, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn]:
        scale = next((tensors.pop(key + end) for end in _WEIGHT_SCALES if key + end in tensors), None)
        if scale is None or tensors[key].dim() < 2 or (weight := _scaled(tensors[key], scale, block)) is None:
            raise InputError(
                f"{name} stores {key} as FP8 with no scales that fit it. Use its 16-bit checkpoint, "
                "or --engine vllm."
            )
        tensors[key] = weight.to(dtype)
