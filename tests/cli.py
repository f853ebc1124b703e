"""Runs the real command line in this process, which saves importing torch each time."""

import contextlib
import io
import json
import logging
import sys
from typing import NamedTuple
from unittest import mock

from specrl.cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def specrl(*arguments):
    out, err, logger = io.StringIO(), io.StringIO(), logging.getLogger("specrl")
    before = logger.handlers, logger.propagate
    with (
        mock.patch.object(sys, "argv", ["specrl", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        finally:
            logger.handlers, logger.propagate = before
    return Result(code, out.getvalue(), err.getvalue())
