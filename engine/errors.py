"""The one error that means "your input", as opposed to "our bug"."""


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line exits with 2."""
