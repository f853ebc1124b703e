"""A user's Python function, named on the command line as MODULE:FUNCTION."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from specrl.engine.errors import InputError


def names_function(text: str) -> bool:
    """Whether `text` is meant as MODULE:FUNCTION, and not as a path. FILE.py:FUNCTION is a try at it."""
    return (_is_well_formed(text) or ".py:" in text) and not os.path.exists(text)


def _is_well_formed(text: str) -> bool:
    """Either part may be dotted."""
    module, _, name = text.partition(":")
    return all(word.isidentifier() for word in f"{module}.{name}".split("."))


def import_function(text: str, flag: str) -> Callable[..., Any]:
    """Imports the module, which runs its code. Messages say that `flag` gave the text."""
    module_name, _, name = text.partition(":")
    if not _is_well_formed(text) or module_name.endswith(".py"):
        raise InputError(
            f"{flag} is {text!r}, which is not MODULE:FUNCTION. For `f` in mine/code.py, write mine.code:f."
        )
    # Last, so that a stray file there cannot stand in for a library that is imported later.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(
                f"{flag} is {text}, but there is no module {module_name}. "
                "Run from the folder that holds it, or add that folder to PYTHONPATH."
            ) from error
        raise InputError(
            f"{flag} is {text}, but importing {module_name} raised {error!r}. "
            f"`python -c 'import {module_name}'` shows where."
        ) from error
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        place = getattr(module, "__file__", None) or module_name
        raise InputError(f"{flag} is {text}, but {place} has no function {name}. Name one that it defines.")
    return function  # type: ignore[no-any-return]
