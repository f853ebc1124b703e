"""Every command's help, in a terminal of 80 columns."""

import shlex

import pytest
import typer

from specrl.cli.main import application
from tests.cli import specrl

ROOT = typer.main.get_command(application())


@pytest.mark.parametrize("name", ["", *ROOT.commands])
def test_help_is_whole_and_has_an_example_that_parses(name, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    monkeypatch.setattr("typer.rich_utils.FORCE_TERMINAL", False)
    command, printed = ROOT.commands.get(name, ROOT), specrl(*name.split(), "--help").out
    assert max(map(len, printed.splitlines())) == 80
    assert "…" not in printed and "bool" not in printed.lower()
    options = [param for param in command.params if param.param_type_name == "option"]
    for option in options:
        assert {*option.opts, *option.secondary_opts, *option.help.replace("\\[", "[").split()} <= {
            *printed.split()
        }

    example = " ".join(command.help.partition("Example:")[2].split())
    assert f"Example: {example}" in " ".join(printed.split())
    program, shown, *words = shlex.split(example)
    assert (program, shown) == ("specrl", name or shown)
    ROOT.commands[shown].make_context(shown, words)
