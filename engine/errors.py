"""The exception for bad user input, as opposed to a bug."""

from collections.abc import Mapping


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line exits with 2."""


class ContextLengthError(InputError):
    """A request does not fit. Clients tell this apart, and shorten their history."""


def refuse_first(faults: Mapping[str, object]) -> None:
    """Raises an InputError with the first message whose condition is true."""
    for message, applies in faults.items():
        if applies:
            raise InputError(message)
