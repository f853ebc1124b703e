"""Counts a model's weights and cache from its hub configuration."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from specrl.engine.costs.families import CHECKED, Config
from specrl.engine.costs.layers import FULL, RECURRENT, SPARSE, WINDOWED, Block, blocks_of
from specrl.engine.costs.module_names import spellings
from specrl.engine.costs.quantisation import EMBEDDING, OUTPUT, SIDECAR, Quantisation
from specrl.engine.costs.shapes import STATE_BYTES, Precision, Shape, Weights
from specrl.engine.errors import InputError

LARGEST_CONFIG = 5 * 10**7  # bytes; a larger file is the weights, named by mistake


def _pooled(sizes: Counter[Precision]) -> Weights:
    """At the mean of their bits, and the arithmetic that most of them use."""
    if not (total := sizes.total()):
        return Weights()
    arithmetic: Counter[int] = Counter()
    for precision, size in sizes.items():
        arithmetic[precision.arithmetic_bits] += size
    bits = sum(precision.bits * (size / total) for precision, size in sizes.items())
    return Weights(total, Precision(bits, arithmetic.most_common(1)[0][0]))


def _layer_weights(blocks: list[Block], quantisation: Quantisation, family: str) -> tuple[Weights, Weights]:
    """Those that every token uses, and those of routed experts."""
    dense: Counter[Precision] = Counter()
    experts: Counter[Precision] = Counter()
    for block in blocks:
        for name, size, copies in block.matrices:
            distinct = copies if quantisation.tells_experts_apart else 1
            for expert in range(distinct):
                names = spellings(f"layers.{block.layer}.{name.format(expert)}", family)
                (experts if copies > 1 else dense)[quantisation.precision(names)] += size * copies // distinct
    return _pooled(dense), _pooled(experts)


def _count(name: str, config: Config, sidecar: Mapping[str, Any] | None) -> Shape:
    if config.get("is_encoder_decoder") or "MaskedLM" in str(config.get("architectures")):
        raise ValueError("it is not of a decoder alone")
    blocks, count = blocks_of(config), config.count
    full, windowed, recurrent, sparse = (
        [block for block in blocks if block.kind == kind] for kind in (FULL, WINDOWED, RECURRENT, SPARSE)
    )
    if not (attention := full + windowed):
        raise ValueError("its layer_types have no attention")
    share = min(1, count("num_experts_per_tok") / count("num_experts")) if sparse else 0.0
    window, chosen = count("sliding_window") if windowed else 0, count("index_topk", 0)
    state_bytes = 2 if config.get("mamba_ssm_cache_dtype") in ("float16", "bfloat16") else STATE_BYTES
    vocabulary, is_tied = count("vocab_size") * count("hidden_size"), config.get("tie_word_embeddings")

    quantisation = Quantisation(config, sidecar)
    config.require_all_read()
    dense, experts = _layer_weights(blocks, quantisation, config.family)
    quantisation.require_all_found(blocks[-1].layer + 1)
    output, embedding = (
        Weights(vocabulary, quantisation.precision(spellings(end, config.family)))
        for end in (OUTPUT, EMBEDDING)
    )
    index_cache = sum(block.index_bytes for block in attention) * 8 / quantisation.cache_bits
    mixers = len(attention) + len(recurrent)
    notes = {
        "Tokens choose experts evenly and independently.": sparse,
        f"{len(windowed)} of its {mixers} layers see only the last {window:,} tokens.": windowed,
        f"{len(recurrent)} of its {mixers} layers keep a {8 * state_bytes}-bit state.": recurrent,
        f"Its attention picks {chosen:,} tokens, but is priced as if it read them all.": chosen,
        f"Its family, {config.family}, is unfamiliar: usual layers are assumed, so check that size.": (
            config.family not in CHECKED
        ),
        "Only its text model is counted.": config.is_nested,
    }
    return Shape(
        name,
        max((len(blocks) + 1) // 2, len(sparse)),  # a layer's costs are those of two blocks
        count("hidden_size"),
        dense=dense,
        output=embedding if is_tied else output,
        cache_heads=attention[0].cache_heads,
        full_cache=sum(block.kept for block in full) + index_cache,
        flops_per_cached=attention[0].pair_flops / attention[0].kept,
        embedding=Weights() if is_tied else embedding,
        experts=experts,
        expert_share=share,
        expert_layers=len(sparse),
        windowed_cache=sum(block.kept for block in windowed),
        window=window,
        cache_bits=quantisation.cache_bits,
        state_bytes=state_bytes * sum(block.kept for block in recurrent),
        replayed_bytes=2 * sum(block.replayed for block in recurrent),
        query_heads=count("num_attention_heads"),
        has_mtp=count("num_nextn_predict_layers", 0) > 0,
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def shape_of(name: str, whole: Mapping[str, Any], sidecar: Mapping[str, Any] | None = None) -> Shape:
    """From the contents of config.json, and of hf_quant_config.json if the checkpoint has one.

    Norms and biases are left out. Raises ValueError, naming the key, for what it cannot count.
    """
    try:
        return _count(name, Config(whole), sidecar)
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"a setting is malformed ({error})") from error


def _read_object(file: Path) -> dict[str, Any]:
    if file.stat().st_size > LARGEST_CONFIG:
        raise ValueError(f"{file.name} is too large for a configuration")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file.name} is not a JSON object")
    return content


def _local_shape(name: str, path: Path) -> Shape:
    file = path / "config.json" if path.is_dir() else path
    # Where many models share a folder, NAME_config.json goes with NAME_hf_quant_config.json.
    sidecar = file.with_name(file.name.removesuffix("config.json") + SIDECAR)
    if not file.name.endswith("config.json"):
        sidecar = file.with_name(SIDECAR)
    whole = _read_object(file)
    for older in ("quantize_config.json", "quant_config.json"):  # early GPTQ and AWQ
        if file.with_name(older).exists() and not whole.get("quantization_config"):
            raise ValueError(f"its {older} is not read; state it as quantization_config in {file.name}")
    return shape_of(name, whole, _read_object(sidecar) if sidecar.exists() else None)


def _hub_shape(name: str) -> Shape:
    from huggingface_hub import errors, hf_hub_download

    sidecar, notes = None, []
    try:
        file = Path(hf_hub_download(name, "config.json"))
        try:
            sidecar = Path(hf_hub_download(name, SIDECAR))
        except errors.LocalEntryNotFoundError:
            notes.append(f"The hub is out of reach, so it is taken to have no {SIDECAR}.")
        except errors.EntryNotFoundError:
            pass  # most checkpoints have none
    except Exception as error:  # the hub's client and its HTTP library share no narrower class
        raise OSError((str(error).strip().splitlines() or [type(error).__name__])[0]) from error
    shape = shape_of(name, _read_object(file), _read_object(sidecar) if sidecar else None)
    return replace(shape, notes=(*shape.notes, *notes))


def read_shape(name: str) -> Shape:
    """From a config.json, a folder that holds one, or a hub name, of which no weights are fetched."""
    try:
        path = Path(name).expanduser()
        is_local = path.exists() or name.startswith(("/", ".", "~")) or path.suffix == ".json"
        return _local_shape(name, path) if is_local else _hub_shape(name)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot take a model's shape from {name!r}: {str(error).rstrip('.')}. Name a "
            "decoder's config.json, its folder, a hub name that you can reach, or a size such as 27b."
        ) from error
