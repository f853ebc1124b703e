"""Which models to load, where, and with what limits."""

from dataclasses import dataclass, field
from typing import Any

from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.errors import InputError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
NGRAM, SUFFIX, MTP = "ngram", "suffix", "mtp"
BATCH_LIMIT = 1024
DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class EngineConfig:
    target: str = DEFAULT_TARGET
    draft: str = DEFAULT_DRAFT  # a model, a head, MTP for the target's own, SUFFIX, or NGRAM for lookup alone
    engine: str = "builtin"
    device: str = "auto"
    dtype: str = "auto"
    max_batch_size: int = 32
    max_model_len: int | None = None  # None for the target's own
    max_depth: int = 8
    kv_cache_tokens: int | None = None  # None to size it from free memory
    quantize: str | None = None  # "int8" for 8-bit weights in the target
    quantize_draft: bool | None = None  # None: when it is large enough to gain, and is not the target itself
    exact: bool | None = None  # batch-invariant arithmetic in the target; None for wherever it can be had
    random_weights: bool = False
    engine_args: dict[str, Any] = field(default_factory=dict)  # passed to vLLM
    share_suffix: bool = False  # whether served answers are drafted from for the same client's later requests

    def __post_init__(self) -> None:
        checks = {
            "engine": (self.engine in ("builtin", "vllm"), "builtin or vllm"),
            "dtype": (self.dtype in DTYPES, f"one of {', '.join(DTYPES)}"),
            "max_batch_size": (1 <= self.max_batch_size <= BATCH_LIMIT, f"from 1 to {BATCH_LIMIT}"),
            "max_model_len": (self.max_model_len is None or self.max_model_len >= 2, "at least 2"),
            "max_depth": (1 <= self.max_depth <= DEPTH_LIMIT, f"from 1 to {DEPTH_LIMIT}"),
            "kv_cache_tokens": (self.kv_cache_tokens is None or self.kv_cache_tokens >= 16, "at least 16"),
            "quantize": (self.quantize in (None, "int8"), "int8"),
            "exact": (self.exact in (None, True, False), "True, False or None"),
        }
        for name, (holds, wanted) in checks.items():
            if not holds:
                raise InputError(f"--{name.replace('_', '-')} must be {wanted}, not {getattr(self, name)!r}.")
        if self.quantize_draft and (self.engine == "vllm" or self.draft in (NGRAM, SUFFIX)):
            raise InputError("--quantize-draft is for a draft model in the built-in engine. Leave it out.")
        if self.quantize and self.engine == "vllm":
            raise InputError("--quantize is for the built-in engine. Give --engine-arg quantization=NAME.")
        if self.exact and self.engine == "vllm":
            raise InputError("--exact is for the built-in engine. Leave it out, or use --engine builtin.")
        if self.engine_args and self.engine != "vllm":
            raise InputError("--engine-arg is for vLLM. Add --engine vllm, or leave it out.")
