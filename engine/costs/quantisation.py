"""Reads a checkpoint's quantisation into a precision for each matrix.

Each format's reader takes out the keys that it understands. A key that is left over is refused.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from specrl.engine.costs.families import Config
from specrl.engine.costs.module_names import Modules
from specrl.engine.costs.shapes import WHOLE, Precision

SIDECAR = "hf_quant_config.json"
OUTPUT, EMBEDDING = "lm_head", "embed_tokens"
MXFP4 = Precision(4.25)  # a scale byte for each 32 weights
_SKIP_LISTS = (
    *("modules_to_not_convert", "ignore", "ignored_layers", "exclude", "exclude_modules"),
    "llm_int8_skip_modules",
)
# About calibration, packing or kernels.
_HARMLESS = re.compile(
    r"producer|version|meta|fmt|(checkpoint_|packing_)?format|pack_.*|backend|quantization_status|desc_act|sym|"
    r"global_compression_ratio|damp_.*|true_sequential|static_groups|model_(name_or_path|file_base_name|seqlen)|"
    r"dataset|tokenizer|batch_size|pad_token_id|use_(cuda_fp16|exllama)|exllama_config|max_input_length|"
    r"cache_block_outputs|act_group_aware|do_fuse|fuse_max_seq_len|activation_scale_ub|transform_config|"
    r"bnb_4bit_(compute_dtype|quant_type|quant_storage)|llm_int8_(threshold|enable_fp32_cpu_offload)|"
    r"_load_in_[48]bit|has_zero_point|pre_quant_scale|algo_config|quant_mode|export|is_marlin_format"
)
Settings = dict[str, Any]


@dataclass
class _Rules:
    usual: Precision = WHOLE  # of the layers' matrices
    named: dict[str, Precision] = field(default_factory=dict)  # by module name or pattern
    ends: dict[str, Precision] = field(default_factory=dict)  # of the output layer and the embedding


def _one_of(table: Mapping[str, Any], key: str, value: Any) -> Any:
    if (found := table.get(str(value).lower())) is None:
        raise ValueError(f"its {key} is {value!r}, which cannot be priced")
    return found


def _grouped(bits: Any, group: Any, scale_bits: float, arithmetic_bits: int = 16) -> Precision:
    """With `scale_bits` for each group of weights. The scales of whole rows are too few to count."""
    if not isinstance(bits, int) or not 1 <= bits <= 16:
        raise ValueError(f"its quantisation's bits are {bits!r}")
    if not isinstance(group or 0, int):
        raise ValueError(f"its group_size is {group!r}")
    return Precision(bits + (scale_bits / group if group and group > 0 else 0), arithmetic_bits)


def _arithmetic(weight_bits: int, input_bits: int | None) -> int:
    """The wider operand decides which tensor cores run."""
    return next((bits for bits in (4, 8) if max(weight_bits, input_bits or 16) <= bits), 16)


def _fp8(settings: Settings) -> _Rules:
    _one_of(
        {"dynamic": True, "static": True}, "activation_scheme", settings.pop("activation_scheme", "static")
    )
    block = math.prod(settings.pop("weight_block_size", [0]))
    return _Rules(_grouped(8, block, 8 if settings.pop("scale_fmt", None) == "ue8m0" else 32, 8))


def _mxfp4(settings: Settings) -> _Rules:
    return _Rules(named={"experts": MXFP4})


def _integers(settings: Settings) -> _Rules:
    """AWQ and GPTQ: each group has a 16-bit scale and a packed zero point."""
    settings.pop("zero_point", None)
    usual = {"bits": settings.pop("bits", None), "group_size": settings.pop("group_size", 128)}

    def precision(changes: Settings) -> Precision:
        bits, group = map((usual | changes).get, usual)
        return _grouped(bits, group, 16 + bits if isinstance(bits, int) else 0)

    named = {
        f"re:{re.sub('^[-+]:', '', pattern)}": WHOLE if pattern.startswith("-:") else precision(changes)
        for pattern, changes in settings.pop("dynamic", {}).items()
    }
    return _Rules(precision({}), named, {OUTPUT: precision({})} if settings.pop("lm_head", False) else {})


def _bitsandbytes(settings: Settings) -> _Rules:
    is_four, is_eight = settings.pop("load_in_4bit", False), settings.pop("load_in_8bit", False)
    scale_bits = 8.125 if settings.pop("bnb_4bit_use_double_quant", False) else 32
    if not (is_four or is_eight):
        raise ValueError("it sets neither load_in_4bit nor load_in_8bit")
    return _Rules(_grouped(4, 64, scale_bits) if is_four else Precision(8))


def _compressed_tensors(settings: Settings) -> _Rules:
    if settings.pop("sparsity_config", {}).get("format", "dense") != "dense":
        raise ValueError("its sparsity_config cannot be priced")
    rules = _Rules()
    for group in settings.pop("config_groups", {}).values():
        if not isinstance(group, dict):
            raise ValueError("its config_groups give no weights")
        if not (weights := group.get("weights")):
            continue
        bits, inputs = weights.get("num_bits"), (group.get("input_activations") or {}).get("num_bits")
        scale_bits = 8 if weights.get("type") == "float" else 16 + bits * (weights.get("symmetric") is False)
        precision = _grouped(bits, weights.get("group_size"), scale_bits, _arithmetic(bits, inputs))
        for target in group.get("targets") or ["Linear"]:
            if target in ("Linear", "Embedding"):
                rules.ends[OUTPUT if target == "Linear" else EMBEDDING] = precision
                rules.usual = precision if target == "Linear" else rules.usual
            elif re.fullmatch(r"[A-Z]\w+", target):
                raise ValueError(f"its config_groups target the class {target}, whose size is not known")
            else:
                rules.named[target] = precision
    return rules


# ModelOpt's algorithms: bits, weights in a group, bits of a group's scale, bits of the arithmetic.
_ALGORITHMS = {
    **dict.fromkeys(
        ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "int8", "w8a8_sq_per_channel"), (8, 0, 0, 8)
    ),
    **dict.fromkeys(("nvfp4", "nvfp4_awq"), (4, 16, 8, 4)),
    "w4a16_nvfp4": (4, 16, 8, 16),
    "w4a8_nvfp4_fp8": (4, 32, 8, 8),
    "mxfp8": (8, 32, 8, 8),
    "mxfp4": (4, 32, 8, 4),
    "w4a8_mxfp4_fp8": (4, 32, 8, 8),
    "w4a16_awq": (4, 128, 16, 16),
    "w4a8_awq": (4, 128, 16, 8),
    "w8a16": (8, 0, 0, 16),
    "none": (16, 0, 0, 16),  # only the cache is quantised
}


def _algorithm(settings: Settings) -> Precision:
    bits, group, *rest = _one_of(_ALGORITHMS, "quant_algo", settings.get("quant_algo"))
    return _grouped(bits, settings.get("group_size") or group, *rest)


def _modelopt(settings: Settings) -> _Rules:
    if "quant_algo" not in settings and "config_groups" in settings:
        return _compressed_tensors(settings)
    settings.pop("config_groups", None)  # they repeat the algorithm
    usual = {key: settings.pop(key, None) for key in ("quant_algo", "group_size")}
    named = {name: _algorithm(layer) for name, layer in settings.pop("quantized_layers", {}).items()}
    if usual["quant_algo"] != "MIXED_PRECISION":
        return _Rules(_algorithm(usual), named)
    if not named:
        raise ValueError("its quant_algo is MIXED_PRECISION, but it has no quantized_layers")
    return _Rules(WHOLE, named)


def _quark(settings: Settings) -> _Rules:
    widths = {
        "fp8_e4m3": 8,
        "fp8_e5m2": 8,
        "int8": 8,
        "fp6_e2m3": 6,
        "fp6_e3m2": 6,
        "fp4": 4,
        "int4": 4,
        "uint4": 4,
    }

    def precision(layer: Settings) -> Precision:
        if not (weight := layer.get("weight")):
            return WHOLE
        inputs = layer.get("input_tensors")
        bits = _one_of(widths, "weight dtype", weight.get("dtype"))
        input_bits = _one_of(widths, "input_tensors dtype", inputs.get("dtype")) if inputs else None
        scale_bits = 8 if weight["dtype"].startswith("fp") else 16 + bits
        return _grouped(bits, weight.get("group_size"), scale_bits, _arithmetic(bits, input_bits))

    if settings.pop("kv_cache_quant_config", None) or settings.get("export", {}).get("kv_cache_group"):
        settings["kv_cache_scheme"] = "fp8"  # the only cache that Quark exports
    named = {name: precision(layer) for name, layer in settings.pop("layer_quant_config", {}).items()}
    return _Rules(precision(settings.pop("global_quant_config", {})), named)


def _mlx(settings: Settings) -> _Rules:
    def precision(layer: Settings) -> Precision:
        scales = {"affine": 32, "mxfp4": 8, "mxfp8": 8, "nvfp4": 8}  # affine: a scale and an offset
        scale_bits = _one_of(scales, "quantization mode", layer.get("mode", "affine"))
        return _grouped(layer.get("bits"), layer.get("group_size", 64), scale_bits)

    usual = precision({key: settings.pop(key) for key in ("bits", "group_size", "mode") if key in settings})
    layers = {
        key: settings.pop(key) for key, value in list(settings.items()) if isinstance(value, dict | bool)
    }
    named = {
        key: usual if layer is True else precision(layer) if layer else WHOLE for key, layer in layers.items()
    }
    return _Rules(usual, named, {OUTPUT: usual, EMBEDDING: usual})


_READERS: dict[str, Callable[[Settings], _Rules]] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _fp8),
    **dict.fromkeys(("awq", "gptq", "awq_marlin", "gptq_marlin"), _integers),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"), _modelopt),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), _compressed_tensors),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), _mxfp4),
    "bitsandbytes": _bitsandbytes,
    "quark": _quark,
    "mlx": _mlx,
}


def _flattened(settings: Any, source: str) -> Settings:
    if not isinstance(settings, Mapping):
        raise ValueError(f"its {source} is not a JSON object")
    flat = {**settings, **(settings.get("quantization") or {}), "quantization": None}
    return {key: value for key, value in flat.items() if value is not None}


def _settings(config: Config, sidecar: Mapping[str, Any] | None) -> Settings:
    """A copy of the checkpoint's settings, with the `quant_method` that older files leave out."""
    settings = _flattened(config.get("quantization_config") or {}, "quantization_config")
    if mlx := config.get("quantization"):
        return {"quant_method": "mlx"} | _flattened(mlx, "quantization")
    if sidecar is not None:
        if not (beside := _flattened(sidecar, SIDECAR)).keys() & {"quant_algo", "kv_cache_quant_algo"}:
            raise ValueError(f"its {SIDECAR} has no quant_algo")
        # Settings of another format were inherited from the checkpoint that ModelOpt started from.
        return (settings if "quant_algo" in settings else {}) | beside | {"quant_method": "modelopt"}
    if "quant_algo" in settings:
        settings.setdefault("quant_method", "modelopt")
    if settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        settings.setdefault("quant_method", "bitsandbytes")
    return settings


def _cache_bits(settings: Settings) -> int:
    bits = 16
    for key in ("kv_cache_scheme", "kv_cache_quant_algo"):
        if scheme := settings.pop(key, None):
            stated = scheme.get("num_bits") if isinstance(scheme, dict) else scheme
            bits = _one_of({"fp8": 8, "int8": 8, "8": 8, "none": 16}, key, stated)
    return bits


class Quantisation:
    """How a checkpoint stores its weights and cache. Raises ValueError for what it does not understand."""

    def __init__(self, config: Config, sidecar: Mapping[str, Any] | None = None) -> None:
        settings, rules = _settings(config, sidecar), _Rules()
        # Engines serve a 32-bit checkpoint in 16 bits.
        stored = str(config.get("dtype", "auto")).removeprefix("torch.")
        if not settings:
            _one_of(dict.fromkeys(("auto", "bfloat16", "float16", "float32"), True), "dtype", stored)
        skipped = [settings.pop(key, None) or [] for key in _SKIP_LISTS]
        for key, names in zip(_SKIP_LISTS, skipped, strict=True):
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise ValueError(f"its {key} is not a list of names")
        if settings:
            rules = _one_of(_READERS, "quant_method", settings.pop("quant_method", None))(settings)
        self.cache_bits = _cache_bits(settings)
        if unknown := sorted(
            key for key, value in settings.items() if value and not _HARMLESS.fullmatch(key)
        ):
            raise ValueError(
                f"what its quantisation's {', '.join(unknown)} would do to its size is not known"
            )
        if experts := config.get("expert_dtype"):
            known = {"fp4": MXFP4, "mxfp4": MXFP4, "fp8": Precision(8, 8), "bf16": WHOLE, "bfloat16": WHOLE}
            rules.named.setdefault("experts", _one_of(known, "expert_dtype", experts))
        self._rules, self._named = rules, Modules(rules.named)
        self._skipped = Modules({name: WHOLE for names in skipped for name in names})
        self.tells_experts_apart = self._named.tells_experts_apart or self._skipped.tells_experts_apart

    def precision(self, names: list[str]) -> Precision:
        """Of the matrix with these spellings, of which the first is ours."""
        if names[0].endswith(".mlp.gate"):  # routers are left whole, whether or not they are listed
            return WHOLE
        skipped, named = self._skipped.find(names), self._named.find(names)
        usual = (
            self._rules.ends.get(names[0], WHOLE) if names[0] in (OUTPUT, EMBEDDING) else self._rules.usual
        )
        return skipped or named or usual

    def require_all_found(self, layers: int) -> None:
        """Call it once every matrix has been asked about."""
        self._skipped.require_all_found(layers)
        self._named.require_all_found(layers)
