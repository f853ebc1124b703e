"""A list or a mapping that an export wrote into one cell, as JSON or as Python prints it."""

import ast
import json
import re
from contextlib import suppress

from specrl.inputs.fields import RecordError, show

_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
# NumPy prints no commas between items, and Python would join 'a' 'b' into one string.
_ITEM = re.compile(rf"""({_STRING}|[}}\]]|\d++)(\s++(?=['"{{\[\d]))?""")
STRING_LIST = re.compile(rf"\[\s*+(?:(?>{_STRING})[,\s]*+)*+\]\s*")
CHAT = re.compile(r"""(?s)\[\s*\{(?=.*\}\s*\]\s*$).*?['"](?:role|from)['"]\s*:""")


def parse_cell(cell: str, name: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    try:
        return ast.literal_eval(_ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), cell))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        message = f"{name} {show(cell)} is neither JSON nor a Python literal. Export the data as JSON Lines."
        raise RecordError(message) from None
