"""From a path to bytes, and from bytes to text."""

import gzip
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from specrl.engine.errors import InputError
from specrl.inputs import limits
from specrl.inputs.fields import located

logger = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}


def read_bytes(path: Path, wanted: int) -> tuple[bytes, bool]:
    """The content, unzipped, and whether it is whole. Of more than `wanted` bytes, only the head is kept."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            content = file.read(min(wanted, limits.HEAD_BYTES) if path.stat().st_size > wanted else wanted)
            is_whole = not file.read(1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a readable file.") from None
    if is_whole:
        return content, True
    end = min(len(content), limits.HEAD_BYTES) // 4 * 4
    while end and not content[end - 1 : end].isascii():  # so that no character is cut in two
        end -= 4
    return content[:end], False


def decode(path: Path, content: bytes) -> str:
    """The text, with every line end as a line feed."""
    for magic, description in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{path} is {description}.")
    match = from_bytes(content, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8.")
    if match.encoding != "utf_8" and not match.bom:
        name = "Windows-1252" if match.encoding == "cp1252" else match.encoding
        logger.warning("%s is read as %s. If that garbles it, save it as UTF-8.", path, name)
    text = content.decode(match.encoding).replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves their marks at the start of lines; DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(located(path, line, "a NUL byte, so this is not text. Save the file as UTF-8."))
    return text


def split_lines(text: str) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, is lazy and leaves U+2028 inside a prompt."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
