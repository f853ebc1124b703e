"""From a path to text: size limits, gzip, encodings and line ends."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from specrl.engine.errors import InputError
from specrl.inputs import limits

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet workbook",
    b"\xd0\xcf\x11\xe0": "a spreadsheet workbook",
    b"PAR1\x15": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


def located(path: Path, line: int, message: str) -> str:
    return f"{path}, line {line}: {message}"


def read_text(path: Path) -> str:
    """The file's text, with every line end as a line feed."""
    content = _read_bytes(path)
    if content.startswith(_GZIP_MAGIC):
        content = _decompress(path, content)
    for magic, description in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{path} is {description}. Give text, CSV, TSV, JSON or JSON Lines.")
    text = _decode(path, content).replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves their marks at the start of lines; DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(located(path, line, "a NUL byte, so this is not text. Save the file as UTF-8."))
    if text.count("\n") > limits.MAX_LINES:
        raise InputError(f"{path} has more than {limits.MAX_LINES:,} lines. Use a part of it.")
    return text


def split_lines(path: Path, text: str) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, leaves U+2028 and form feeds inside a prompt."""
    for number, match in enumerate(_LINE.finditer(text), 1):
        check_record_length(path, number, match.end() - match.start())
        yield match.group()


def check_record_length(path: Path, line: int, num_chars: int) -> None:
    if num_chars > limits.MAX_RECORD_CHARS:
        message = f"longer than {limits.MAX_RECORD_CHARS:,} characters. Shorten or remove this record."
        raise InputError(located(path, line, message))


def _read_bytes(path: Path) -> bytes:
    content = io.BytesIO()
    try:
        _check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                content.write(chunk)
                _check_size(path, content.tell())  # a pipe has no size to check beforehand
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Give the path of a readable file."
        ) from error
    return content.getvalue()


def _decompress(path: Path, compressed: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as file:
            # Measuring first means that a small file which expands hugely costs no memory.
            while file.read(_CHUNK_BYTES):
                _check_size(path, file.tell(), " once decompressed")
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from error


def _check_size(path: Path, num_bytes: int, condition: str = "") -> None:
    if num_bytes > limits.MAX_FILE_BYTES:
        raise InputError(
            f"{path} is larger than {limits.MAX_FILE_BYTES:,} bytes{condition}. Use a part of it."
        )


def _decode(path: Path, content: bytes) -> str:
    declared = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)
    encoding = declared or _unmarked_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        if declared is None and encoding == "utf-8" and _looks_like_windows_1252(content):
            logger.warning(located(path, line, "not UTF-8, so the file is read as Windows-1252."))
            return content.decode("cp1252")
        message = f"not valid {encoding.upper()}. Save the file as UTF-8."
        raise InputError(located(path, line, message)) from error


def _unmarked_encoding(content: bytes) -> str:
    """UTF-16 without a mark shows as a zero in every other byte of Latin text."""
    start = content[:4096]
    even_zeros, odd_zeros = start[::2].count(0), start[1::2].count(0)
    if abs(even_zeros - odd_zeros) <= len(start) // 4:
        return "utf-8"
    return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"


def _looks_like_windows_1252(content: bytes) -> bool:
    """Western text has lone accented letters. Other scripts and damaged UTF-8 must not pass for it."""
    unassigned_or_long_run = re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}", content)
    return not unassigned_or_long_run and content.decode("utf-8", "ignore").isascii()
