"""From what a user gives as `arrivals` to a scenario."""

import os
from pathlib import Path
from typing import Any

from specrl.envs.scenario import PATTERNS, Scenario
from specrl.inputs.arrivals import read_arrivals

Place = str | os.PathLike[str]


def scenario_for(arrivals: Place | None, *, first_rows: int | None = None, **fields: Any) -> Scenario:
    """`arrivals` is a pattern's name, a trace file, or None for a held load. A trace may be read in part."""
    if arrivals in PATTERNS:
        return Scenario(pattern=str(arrivals), **fields)
    return Scenario(trace=read_arrivals(Path(arrivals), first_rows) if arrivals else (), **fields)
