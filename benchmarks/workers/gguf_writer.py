"""Writes a Llama or Qwen3.5 checkpoint as GGUF, in F16 or Q8_0. It needs NumPy and gguf, and no torch."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
_STORED_AS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
ARCHITECTURES = {"llama": "LLAMA", "qwen3_5_text": "QWEN35"}


def _tensors(path: Path) -> Iterator[tuple[str, Floats]]:
    """safetensors' own NumPy reader has no bfloat16."""
    raw = np.memmap(path, np.uint8, "r")
    body = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    for name, entry in json.loads(raw[8:body].tobytes()).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            values = raw[body + start : body + end].view(_STORED_AS[entry["dtype"]]).reshape(entry["shape"])
            if entry["dtype"] == "BF16":
                values = (values.astype(np.uint32) << 16).view(np.float32)
            yield name, np.asarray(values, np.float32)


def _describe(writer: gguf.GGUFWriter, config: dict[str, Any], head_dim: int) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError("Only models with unscaled rotary positions can be converted.")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if heads := config.get("linear_num_value_heads"):
        if heads != config["linear_num_key_heads"]:
            raise ValueError("Only a Qwen3.5 with as many key heads as value heads can be converted.")
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(heads)
        writer.add_ssm_time_step_rank(heads)
        writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])
        writer.add_full_attention_interval(1 + config["layer_types"].index("full_attention"))
        writer.add_rope_dimension_sections([*rope.get("mrope_section", [11, 11, 10]), 0])


def _as_llama(name: str, values: Floats, head_dim: int) -> tuple[str, Floats]:
    """transformers rotates a head's two halves against each other; llama.cpp rotates neighbours."""
    if ".q_proj." in name or ".k_proj." in name:
        halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    return name, values


def _as_qwen35(name: str, values: Floats) -> tuple[str, Floats]:
    if name.endswith("A_log"):
        values = -np.exp(values)
    elif name.endswith("norm.weight") and "linear_attn" not in name:
        values = 1 + values
    return name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias"), values.squeeze()


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Prompts arrive as ids, but llama-server still turns its answers into text."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    names = {index: token for token, index in tokenizer["model"]["vocab"].items()}
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([added.get(i) or names.get(i) or f"<unused{i}>" for i in range(size)])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in range(size)]
    )
    writer.add_token_merges(merges or ["a b"])  # llama.cpp insists on at least one


def converted(folder: Path, cache: Path, quantize: bool = False) -> Path:
    """The model's GGUF file in `cache`, written on first use."""
    files = sorted(folder.glob("*.safetensors"))
    identity = repr([(file.resolve(), file.stat().st_mtime_ns) for file in [*files, folder / "config.json"]])
    path = cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}-{'q8' if quantize else 'f16'}.gguf"
    if path.exists():
        return path
    cache.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    config = json.loads((folder / "config.json").read_text())
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if (family := config["model_type"]) not in ARCHITECTURES:
        raise ValueError(f"A {family} model cannot be converted.")
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[family]]
    writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantize else gguf.LlamaFileType.MOSTLY_F16)
    _describe(writer, config, head_dim)
    _add_vocabulary(writer, folder, config["vocab_size"])
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for file in files:
        for stored in _tensors(file):
            name, values = _as_llama(*stored, head_dim) if family == "llama" else _as_qwen35(*stored)
            if new_name := names.get_name(name, try_suffixes=(".weight", ".bias")):
                is_matrix = values.ndim == 2 and "conv1d" not in name
                kinds = gguf.GGMLQuantizationType
                kind = (kinds.Q8_0 if quantize else kinds.F16) if is_matrix else kinds.F32
                writer.add_tensor(new_name, gguf.quantize(values, kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
