"""The container of policies and recordings: safetensors arrays with one JSON header."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from specrl.engine.errors import InputError
from specrl.engine.files import write_atomically

Arrays = dict[str, NDArray[Any]]


# What a stored file may say of the engine that made it. Other keys are passed over.
_ABOUT_TYPES = {
    **dict.fromkeys(("engine", "target", "draft", "draft_method", "hardware", "dtype"), str),
    **dict.fromkeys(("engine_args", "traits", "assumed", "deployment"), dict),
    "max_depth": int,
}


def checked_about(about: Any) -> dict[str, Any]:
    """Validate a stored engine description. Raises ValueError, which means a damaged file."""
    if not isinstance(about, dict):
        raise ValueError("its `about` is not a JSON object")
    for key, kind in _ABOUT_TYPES.items():
        if about.get(key) is not None and not isinstance(about[key], kind):
            raise ValueError(f"its {key} is a {type(about[key]).__name__}, not a {kind.__name__}")
    return about


def _checksum(header: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].dtype}{arrays[name].shape}".encode() + arrays[name].tobytes())
    return digest.hexdigest()


def save_arrays(path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Arrays) -> None:
    text = json.dumps({"kind": kind, "version": version, **header}, allow_nan=False)
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_atomically(path, save(arrays, {"specrl": text, "sha256": _checksum(text, arrays)}))


@contextmanager
def open_arrays(path: Path, kind: str, version: int) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Yields the header and arrays. A missing key or wrong shape in the block means a damaged file."""
    if not path.is_file():
        raise InputError(f"There is no {kind} file at {path}. `specrl train` writes one in its --out folder.")
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            header = json.loads(metadata.get("specrl", "{}"))
            if header.get("kind") != kind:
                raise InputError(f"{path} is not a specrl {kind} file. Use one that `specrl train` wrote.")
            if header["version"] > version:
                raise InputError(
                    f"{path} has {kind} format version {header['version']}, and this specrl reads up to "
                    f"{version}. Upgrade specrl."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if metadata["sha256"] != _checksum(metadata["specrl"], arrays):
            raise ValueError("its checksum does not match")
        yield header, arrays
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged, or is not a specrl {kind} file ({error}). Copy it again, or train a new one."
        ) from error
