"""Progress on stderr: a live line in a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

LOG_EVERY = 20.0  # seconds between lines that differ only in their count


@contextmanager
def show_progress(
    total_seconds: float | None = None, spent_seconds: float = 0.0
) -> Iterator[Callable[[str], None]]:
    """Yields a function that sets the status: a stage, and after a colon its detail."""
    origin, console = time.monotonic() - spent_seconds, Console(stderr=True)
    if not console.is_terminal:
        last_stage, last_time = "", 0.0

        def log(status: str) -> None:
            nonlocal last_stage, last_time
            stage, elapsed = status.partition(":")[0], time.monotonic() - origin
            if stage != last_stage or elapsed - last_time > LOG_EVERY:
                last_stage, last_time = stage, elapsed
                print(f"[{int(elapsed) // 60}:{int(elapsed) % 60:02}] {status}", file=sys.stderr, flush=True)

        yield log
        return
    columns = (
        SpinnerColumn(),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Rarely refreshed: its thread takes time from the cores that are being measured.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=1, redirect_stdout=False
    ) as progress:
        task = progress.add_task("Starting", total=total_seconds)
        yield lambda status: progress.update(task, description=status, completed=time.monotonic() - origin)
