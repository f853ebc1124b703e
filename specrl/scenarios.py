"""Builds a scenario from `--arrivals` and the flags that say how to read a trace file."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specrl.engine.errors import InputError
from specrl.envs.workload.scenario import PATTERNS, Scenario
from specrl.inputs.arrivals import read_arrivals
from specrl.inputs.columns import Columns
from specrl.inputs.records import suffix_of

Place = str | os.PathLike[str]

LONGEST_REQUEST = 2_000_000  # tokens
COLUMN_FLAGS = tuple(Columns.__dataclass_fields__)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def scenario_for(arrivals: Place | None, *, sheet: str | None = None, **fields: Any) -> Scenario:
    """`arrivals` is a pattern's name, a trace file, or None for fixed concurrency.

    `fields` are the scenario's, and the flags that name a trace's columns and unit.
    """
    said = {name: value for name in COLUMN_FLAGS if (value := fields.pop(name, None)) is not None}
    if trace := _trace_file(arrivals):
        return Scenario(trace=read_arrivals(trace, Columns(**said), sheet), **fields)
    if said or sheet is not None:
        flag = next(iter(said), "sheet").replace("_", "-")
        raise InputError(f"--{flag} describes a trace. Give one in --arrivals, or leave it out.")
    return Scenario(pattern=str(arrivals) if arrivals else None, **fields)


def read_lengths(lengths: str | Sequence[int] | None) -> tuple[int, int] | None:
    """`--lengths IN:OUT`, or that pair of numbers."""
    if lengths is None:
        return None
    text = ":".join(map(str, lengths)) if isinstance(lengths, list | tuple) else str(lengths)
    pair = re.fullmatch(r"\s*([1-9]\d{0,8})\s*:\s*([1-9]\d{0,8})\s*", text)
    if not pair or int(pair[1]) + int(pair[2]) > LONGEST_REQUEST:
        raise InputError(
            "--lengths takes the tokens of a prompt and of its answer, such as 1024:256, "
            f"{LONGEST_REQUEST:,} at most in all, not {text!r}."
        )
    return int(pair[1]), int(pair[2])


def sheets_for(
    sheet: str | Sequence[str] | None, prompts: Place | None, arrivals: Place | None
) -> tuple[str | None, str | None]:
    """The sheet of the prompts and that of the trace. One name serves both, if both are workbooks."""
    names = [sheet] if isinstance(sheet, str) else list(sheet or ())
    if not names:
        return None, None
    files = {"prompts": prompts, "trace": _trace_file(arrivals)}
    given = {kind: Path(file) for kind, file in files.items() if file}
    books = [kind for kind, path in given.items() if len(given) == 1 or suffix_of(path) in _WORKBOOK_SUFFIXES]
    if len(names) > len(books):
        raise InputError("--sheet needs a workbook, in --prompts or --arrivals, each time that it is given.")
    chosen = dict(zip(books, names * 2, strict=False))
    return chosen.get("prompts"), chosen.get("trace")


def _trace_file(arrivals: Place | None) -> Path | None:
    return Path(arrivals) if arrivals and arrivals not in PATTERNS else None
