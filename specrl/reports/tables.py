"""An evaluation as rows of text, for the terminal and the page alike."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from specrl.evaluation.verdict import Evaluation

Grid = tuple[list[str], list[list[str]]]  # header, rows


def title(evaluation: Evaluation) -> str:
    return "Replayed (simulated)" if evaluation.simulated else "Live (measured)"


def _number(value: float | None, scale: float = 1.0, unit: str = "") -> str:
    if value is None:
        return "-"
    value *= scale
    return f"{value:,.{0 if value >= 100 or unit == '%' else 1 if value >= 10 else 2}f}{unit}"


def overview(evaluation: Evaluation) -> tuple[str, Grid]:
    """A caption, and a table of the objective's figure for each controller and load."""
    cells = {(row["controller"], row["load"]): row for row in evaluation.rows}
    baseline = evaluation.baseline

    def cell(name: str, load: str) -> str:
        row = cells[name, load]
        if evaluation.is_of_capacity:
            return _number(row["capacity"])
        if evaluation.objective == "goodput":
            return _number(row["share_met"], 100, "%")
        if evaluation.objective == "makespan":
            speed = f"{cells[baseline, load]['busy_seconds'] / row['busy_seconds']:.2f}"
            return f"{speed} ({_number(row['job_seconds'], unit=' s')})" if "job_seconds" in row else speed
        return f"{row['speedup']:.2f}"

    captions = {
        "throughput": f"decode throughput over {baseline}",
        "goodput": "requests that met their targets",
        "makespan": f"speed at finishing a job, over {baseline} (and a job's time)",
    }
    loads = [comparison.label for comparison in evaluation.comparisons]
    rows = [[name, *(cell(name, load) for load in loads)] for name in evaluation.controllers]
    caption = "requests a second" if evaluation.is_of_capacity else captions[evaluation.objective]
    return caption, (["controller", *loads], rows)


def figures(evaluation: Evaluation, load: str) -> Grid:
    def line(row: dict[str, Any]) -> list[str]:
        low, high = row["speedup_interval"]
        return [
            row["controller"],
            _number(row["tokens_per_second"]),
            f"{row['speedup']:.2f} ({low:.2f}-{high:.2f})",
            _number(row["end_to_end_tokens_per_second"]),
            f"{_number(row['ttft_median'], 1e3)} / {_number(row['ttft_p99'], 1e3)}",
            f"{_number(row['tpot_median'], 1e3)} / {_number(row['tpot_p99'], 1e3)}",
            _number(row["goodput"]),
            _number(row["mean_depth"]),
            _number(row["wasted_flops_share"], 100, "%"),
        ]

    header = [
        "controller",
        "tokens/s",
        "speed-up (95%)",
        "end to end",
        "TTFT ms p50 / p99",
        "TPOT ms p50 / p99",
    ]
    return [*header, "goodput /s", "depth", "wasted FLOPs"], [
        line(r) for r in evaluation.rows if r["load"] == load
    ]


def text_check(evaluation: Evaluation) -> str:
    if evaluation.simulated or len(evaluation.controllers) < 2:
        return ""
    differing = [
        f"{r['controller']} ({r['load']}: {r['differing_texts']})"
        for r in evaluation.rows
        if r["differing_texts"]
    ]
    if differing:
        return f"Some texts differ from those of {evaluation.baseline}: {', '.join(differing)}."
    return "Every controller produced the same text."


def print_evaluation(evaluation: Evaluation, *, brief: bool = False) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200

    def show(heading: str, grid: Grid) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for index, name in enumerate(grid[0]):
            table.add_column(name, justify="right" if index else "left", overflow="fold")
        for row in grid[1]:
            table.add_row(*row)
        console.print(heading, style="bold")
        console.print(table)

    if not brief:
        for comparison in evaluation.comparisons:
            show(f"{title(evaluation)}, {comparison.label}", figures(evaluation, comparison.label))
    caption, grid = overview(evaluation)
    show(f"{title(evaluation)}: {caption}", grid)
    if evaluation.simulated or not brief:
        for name, rule in evaluation.rules.items():
            console.print(f"{name}: {rule}", soft_wrap=True)
    if evaluation.assumptions:
        console.print("Assumed:", *(f"- {line}" for line in evaluation.assumptions), sep="\n", soft_wrap=True)
    console.print(f"{evaluation.verdict()} {text_check(evaluation)}\n", soft_wrap=True)
