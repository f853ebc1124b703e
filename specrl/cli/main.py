"""The `specrl` command. Commands import torch only when they run, so that --help is quick."""

import io
import logging
import os
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from specrl.cli.help import Command, Group
from specrl.engine.errors import InputError

# Read when torch is imported. Between two kernels OpenMP's threads otherwise spin for milliseconds, on cores
# that a busy machine needs for the thread that they wait for.
OPENMP_DEFAULTS = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "2000"}
COMMANDS = ("train", "generate", "eval", "profile", "plan", "serve", "export", "workload", "rollout")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("specrl"))
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Learn how deep to draft in speculative decoding. The policy changes speed, never text.

    Only with --no-exact, vLLM or a model that --exact does not cover can rounding flip a near-tie.

    Example: specrl profile --hardware h100:27b:0.5b --acceptance 0.8
    """


def application(asked: str | None = None) -> typer.Typer:
    """If `asked` is a command, only that is imported: a rollback must start quickly on a busy machine."""
    app = typer.Typer(cls=Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in [asked] if asked in COMMANDS else COMMANDS:
        module = "evaluate" if name == "eval" else name
        command = getattr(import_module(f"specrl.cli.{module}"), module)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=Command)(command)
    return app


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(prefix + self.format(record), file=sys.stderr)  # looked up now: a progress bar may stand in


def main() -> None:
    for name, value in OPENMP_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack some of a user's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("specrl")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO)
    try:
        application(*sys.argv[1:2])(prog_name="specrl")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print(
            "error: There is too little memory. Lower --max-batch-size or --kv-cache-tokens.", file=sys.stderr
        )
        sys.exit(2)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
