"""The HTML report of `specrl eval` and `specrl train`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from markupsafe import Markup

from specrl.engine.core.sequences import DRAFTER_NAMES
from specrl.evaluation.runs import ACCEPTANCE_EDGES, Details
from specrl.evaluation.verdict import Evaluation
from specrl.reports import tables
from specrl.reports.charts import heat_map, line_chart
from specrl.reports.page import render

TIMELINE_POINTS = 120


def _against_batch_size(evaluation: Evaluation, key: str, y_label: str) -> Markup:
    """Chart the figure `key` against batch size: the fixed concurrency, or else the load's mean."""
    sizes = {
        c.label: c.rounds[0].concurrency
        if c.label.startswith("batch")
        else float(np.mean([size for _, size, _ in c.details[evaluation.baseline].timeline]))
        for c in evaluation.comparisons
    }
    rows = {
        name: [row for row in evaluation.rows if row["controller"] == name and row[f"{key}_interval"]]
        for name in evaluation.controllers
    }
    return line_chart(
        {name: [(sizes[row["load"]], row[key]) for row in own] for name, own in rows.items()},
        x_label="batch size",
        y_label=f"{y_label}{_mark(evaluation)}",
        log_x=True,
        highlight=evaluation.subject,
        intervals={
            name: [(sizes[row["load"]], *row[f"{key}_interval"]) for row in own] for name, own in rows.items()
        },
    )


def speedup_chart(evaluation: Evaluation) -> Markup:
    return _against_batch_size(evaluation, "speedup", f"throughput over {evaluation.baseline}")


def _attainment(evaluation: Evaluation) -> Markup | None:
    if evaluation.objective != "goodput" or evaluation.is_of_capacity:
        return None
    return _against_batch_size(evaluation, "share_met", "share that met their targets")


def _drafters(evaluation: Evaluation) -> Markup:
    cells = {(row["controller"], row["load"]): row["depth_by_drafter"] for row in evaluation.rows}
    loads = [comparison.label for comparison in evaluation.comparisons]
    lines = {
        f"{name}: {drafter}": [cells[name, load][drafter] for load in loads]
        for name in evaluation.controllers
        for drafter in DRAFTER_NAMES
    }
    used = {name: depths for name, depths in lines.items() if any(depths)}
    return heat_map(
        list(used), loads, list(used.values()), x_label=f"load{_mark(evaluation)}", y_label="drafter"
    )


def _mark(evaluation: Evaluation) -> str:
    return " (simulated)" if evaluation.simulated else ""


def _frontier(evaluation: Evaluation) -> Markup:
    rows = [row for row in evaluation.rows if row["tpot_median"]]
    series = {
        name: [
            (1e3 * row["tpot_median"], row["tokens_per_second"]) for row in rows if row["controller"] == name
        ]
        for name in evaluation.controllers
    }
    y_label = f"tokens per second{_mark(evaluation)}"
    return line_chart(
        series,
        x_label="median ms per output token",
        y_label=y_label,
        log_x=True,
        highlight=evaluation.subject,
    )


def _depth_map(evaluation: Evaluation) -> Markup:
    cells: dict[tuple[int, int], Any] = {}
    for comparison in evaluation.comparisons:
        for key, cell in comparison.details[evaluation.subject].depth_map.items():
            cells[key] = cells.get(key, 0) + np.array(cell)
    sizes = sorted({size for size, _ in cells})
    bands = [f"{low:.0%} to {high:.0%}" for low, high in pairwise((0, *ACCEPTANCE_EDGES, 1))]
    means = {key: float(depths / count) for key, (depths, count) in cells.items()}
    values = [[means.get((size, band)) for size in sizes] for band in reversed(range(len(bands)))]
    x_label = f"batch size{_mark(evaluation)}"
    return heat_map(bands[::-1], list(map(str, sizes)), values, x_label=x_label, y_label="acceptance so far")


def _acceptance(evaluation: Evaluation) -> Markup:
    series = {
        row["load"]: [
            (float(position), share) for position, share in enumerate(row["acceptance_by_position"], 1)
        ]
        for row in evaluation.rows
        if row["controller"] == evaluation.subject and row["acceptance_by_position"]
    }
    return line_chart(series, x_label="position in the draft", y_label=f"share accepted{_mark(evaluation)}")


def _timeline(details: Details, simulated: bool) -> list[Markup]:
    steps = np.array(details.timeline)[:2000]
    times, sizes, depths = np.array(
        [part.mean(0) for part in np.array_split(steps, min(len(steps), TIMELINE_POINTS))]
    ).T
    x_label = "seconds (simulated)" if simulated else "seconds"
    return [
        line_chart(
            {name: list(zip((times - times[0]).tolist(), values.tolist(), strict=True))},
            x_label=x_label,
            y_label=name,
        )
        for name, values in (("batch size", sizes), ("mean depth", depths))
    ]


def evaluation_page(
    evaluations: Sequence[Evaluation], burst: Details | None = None, outcome: Sequence[str] = ()
) -> str:
    """A training's `outcome` comes first.

    Without a simulated `burst`, the timeline is of the last load, if its batch size varied.
    """
    last = evaluations[-1].comparisons[-1]
    if burst:
        timeline = _timeline(burst, simulated=True)
    else:
        timeline = (
            []
            if last.has_fixed_concurrency
            else _timeline(last.details[evaluations[-1].subject], last.simulated)
        )
    sections = [
        {
            "title": tables.title(evaluation),
            "subject": evaluation.subject,
            "verdict": evaluation.verdict(),
            "text_check": tables.text_check(evaluation),
            "overview": tables.overview(evaluation),
            "speedup": "" if evaluation.is_of_capacity else speedup_chart(evaluation),
            "attainment": _attainment(evaluation),
            "drafters": _drafters(evaluation),
            "frontier": _frontier(evaluation),
            "depth_map": _depth_map(evaluation),
            "acceptance": _acceptance(evaluation),
            "figures": {c.label: tables.figures(evaluation, c.label) for c in evaluation.comparisons},
            "rules": evaluation.rules,
        }
        for evaluation in evaluations
    ]
    about = {key: evaluations[0].about.get(key) for key in ("target", "draft", "engine", "hardware")}
    return render(
        "evaluation.html",
        about=about | {"objective": evaluations[0].objective},
        assumptions=evaluations[0].assumptions,
        outcome=outcome,
        sections=sections,
        timeline=timeline,
    )
