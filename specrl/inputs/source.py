"""From a path to bytes, and from bytes to text."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.fields import located

_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}


def read_bytes(path: Path) -> bytes:
    """The content, unzipped."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            content = file.read(limits.MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a readable file.") from None
    if len(content) > limits.MAX_FILE_BYTES:
        raise InputError(f"{path} has more than {limits.MAX_FILE_BYTES:,} bytes. Use a part of it.")
    if not content:
        raise InputError(f"{path} is empty. Add at least one record.")
    for magic, description in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{path} is {description}.")
    return content


def decode(content: bytes) -> str:
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def tidy_lines(path: Path, text: str) -> str:
    """Turn every line end into a line feed, and drop stray byte order marks."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves their marks at the start of lines; DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        cause = "a NUL byte, so this is not text, or is UTF-16 with no byte-order mark"
        raise InputError(located(path, line, f"{cause}. Save the file as UTF-8."))
    return text


def split_lines(text: str) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, is lazy and leaves U+2028 inside a prompt."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
