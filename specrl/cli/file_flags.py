"""Flags that say how a file of prompts or arrivals is to be read."""

from typing import Annotated, Any

from typer import Option

_PANEL = "Reading files"
_SHEET = "The sheet to read, of a workbook with several."

Sheet = Annotated[str | None, Option(help=_SHEET, rich_help_panel=_PANEL)]
Sheets = Annotated[
    list[str] | None,
    Option(help=f"{_SHEET} With two workbooks: the prompts', then the trace's.", rich_help_panel=_PANEL),
]


def _column(text: str) -> Any:
    return Option(help=text, rich_help_panel=_PANEL)


def column_flags(
    time_column: Annotated[str | None, _column("A trace's column of arrival times.")] = None,
    input_column: Annotated[str | None, _column("A trace's column of prompt lengths.")] = None,
    output_column: Annotated[str | None, _column("A trace's column of answer lengths.")] = None,
    time_unit: Annotated[str | None, _column("Of a trace's numeric times: s, ms, us, ns or days.")] = None,
) -> dict[str, Any]:
    """The fields of Columns that the user set."""
    return {name: value for name, value in locals().items() if value is not None}
