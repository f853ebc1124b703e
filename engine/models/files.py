"""A checkpoint's files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils.hub import cached_file, cached_files

FLOATS = ("F64", "F32", "F16", "BF16")  # safetensors' names. Narrower types need scales.


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    found = cached_file(
        name,
        filename,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def read_json(name: str, filename: str, revision: str | None = None) -> dict[str, Any]:
    """A JSON file of the checkpoint; empty if there is no such file."""
    path = find_file(name, filename, revision)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"its {filename} is not a JSON object ({error}).") from error


def weight_files(name: str, stated: str | None = None) -> list[Path]:
    """The weight files that transformers would read. Only safetensors: the other format is a pickle."""
    for filename in [stated] if stated else ["model.safetensors", "model.safetensors.index.json"]:
        if path := find_file(name, filename):
            if path.suffix != ".json":
                return [path]
            shards = sorted(set(read_json(name, filename)["weight_map"].values()))
            return [Path(shard) for shard in cached_files(name, shards) or ()]
    raise FileNotFoundError(
        "it has no model.safetensors. A pickle, such as pytorch_model.bin, is never read."
    )


def stored_types(files: list[Path]) -> dict[str, str]:
    """Each tensor's dtype, from the files' headers."""
    types: dict[str, str] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            names = file.keys()
            types |= {name: file.get_slice(name).get_dtype() for name in names}
    return types
