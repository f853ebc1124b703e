"""Atomic writes, and file names that overwrite nothing."""

import itertools
import os
import uuid
from pathlib import Path

from specrl.engine.errors import InputError


def unused_path(path: Path) -> Path:
    """`path`, or the first of NAME-2, NAME-3 and so on that does not exist."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content`, or leave it as it was."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a writable place with free space."
        ) from error
