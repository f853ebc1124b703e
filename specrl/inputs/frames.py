"""Rows from a data frame saved as one JSON object: pandas' orients, and Hugging Face's `to_dict`."""

from typing import Any

from specrl.inputs.fields import LIST_FIELDS, Recogniser, fold


def frame_rows(frame: dict[str, Any], recognises: Recogniser) -> list[object] | None:
    """The rows of a data frame; None if the object is not one."""
    parts = list(frame.values())
    match frame:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if parts and all(isinstance(part, dict) for part in parts) and "body" not in map(fold, frame):
        if recognises(set(map(fold, frame))):
            labels = dict.fromkeys(label for column in parts for label in column)
            return [{name: column.get(label) for name, column in frame.items()} for label in labels]
        return parts if recognises(set(map(fold, parts[0]))) else None
    if all(isinstance(part, list) and len(part) == len(parts[0]) > 0 for part in parts):
        columns = {fold(name) for name, part in frame.items() if not _is_one_chat(name, part[0])}
        if recognises(columns):
            return [dict(zip(frame, row, strict=True)) for row in zip(*parts, strict=True)]
    return parts if all(map(str.isdigit, frame)) else None  # a Series


def _is_one_chat(name: str, first_item: object) -> bool:
    return isinstance(first_item, dict) or (fold(name) in LIST_FIELDS and isinstance(first_item, str))
