"""The exception for bad user input, as opposed to a bug."""


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line exits with 2."""
