"""Tells a head's kind from its files. The names are vLLM's, where it has one."""

from pathlib import Path
from typing import Any

from specrl.engine.errors import InputError
from specrl.engine.models.checkpoints import opening
from specrl.engine.models.files import find_file, read_json, stored_types, weight_files

KINDS = ("eagle3", "dspark", "dflash")  # those that the built-in engine runs
TITLES = {
    "eagle3": "EAGLE-3",
    "dspark": "DSpark",
    "dflash": "DFlash",
    "eagle": "EAGLE-1 or EAGLE-2",
    "peagle": "P-EAGLE",
    "medusa": "Medusa",
    "hydra": "Hydra",
    "mlp_speculator": "MLP speculator",
    "mtp": "multi-token prediction",
}
# EAGLE's authors call their heads LlamaForCausalLM, and Medusa's name no architecture.
_KIND_BY_KEY = {
    "markov_rank": "dspark",
    "dflash_config": "dflash",
    "draft_vocab_size": "eagle3",
    "medusa_num_heads": "medusa",
    "hydra_num_heads": "hydra",
}


def head_kind(name: str) -> str | None:
    """The kind of head at `name`; None for a whole model or a name that cannot be read."""
    if not (Path(name).is_dir() or "/" in name):
        return None
    try:
        with opening(name, "configuration"):
            settings = read_json(name, "config.json")
            return (_stated_kind(settings) or _kind_by_tensors(name, settings)) if settings else None
    except InputError:
        return None


def _stated_kind(settings: dict[str, Any]) -> str | None:
    if kind := settings.get("speculators_model_type"):
        return str(kind)
    if (settings.get("dflash_config") or {}).get("projector_type") == "dspark":
        return "dspark"
    label = " ".join([*(settings.get("architectures") or ()), settings.get("model_type") or ""]).lower()
    kinds = [  # the surest sign first
        *(kind for kind in ("peagle", *KINDS) if kind in label),
        *(kind for key, kind in _KIND_BY_KEY.items() if key in settings),
        *(kind for kind in TITLES if kind in label),
    ]
    return kinds[0] if kinds else None


def _kind_by_tensors(name: str, settings: dict[str, Any]) -> str | None:
    """Recognise an EAGLE head whose configuration says Llama. Most have one layer and no tokenizer."""
    signs = settings.get("num_hidden_layers") == 1, not find_file(name, "tokenizer_config.json")
    if not any(signs):
        return None
    try:
        tensors = {tensor.removeprefix("model.") for tensor in stored_types(weight_files(name))}
    except FileNotFoundError:  # the first ones were published as pickles
        return "eagle" if all(signs) and find_file(name, "pytorch_model.bin") else None
    if tensors & {"midlayer.hidden_norm.weight", "layers.0.hidden_norm.weight"}:
        return "eagle3"
    return "eagle" if "fc.weight" in tensors else None
