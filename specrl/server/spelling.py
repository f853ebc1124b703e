"""How single tokens are written in log-probabilities, where a token may be part of a character."""

import re
from typing import NamedTuple

from specrl.engine.models.tokenizer import Tokenizer

# Byte-level vocabularies write printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_SENTENCEPIECE_SPACE = "\u2581"


class Spelling(NamedTuple):
    text: str
    utf8: bytes


def spell(tokenizer: Tokenizer, token: int) -> Spelling:
    text = tokenizer.decode([token], special=True)
    piece: str = tokenizer.source.convert_ids_to_tokens(token) or ""
    if piece.startswith(_SENTENCEPIECE_SPACE):  # decoding drops the space at the start of a text
        text = piece.replace(_SENTENCEPIECE_SPACE, " ")
    utf8 = text.encode()
    if "\ufffd" in text:
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            utf8 = bytes.fromhex(byte[1])
        elif all(character in _BYTE_OF for character in piece):
            utf8 = bytes(_BYTE_OF[character] for character in piece)
        text = "bytes:" + "".join(f"\\x{value:02x}" for value in utf8)
    return Spelling(text, utf8)
