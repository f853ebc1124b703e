"""`specrl export`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from specrl.cli.options import AsJson
from specrl.export.engines import FORMATS, export_policy


def export(
    policy: Annotated[Path, typer.Argument(help="A policy file, or the run folder that holds it.")],
    to: Annotated[str, typer.Option(help=f"One of {', '.join(FORMATS)}.")],
    as_json: AsJson = False,
) -> None:
    """Print the best setting that another engine can express. It loads no model.

    Example: specrl export runs/first --to vllm
    """
    result = export_policy(policy, to.lower())
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(result.config, flush=True)
    print(*result.notes, sep="\n", file=sys.stderr)
