"""A capacity plan, in the terminal and as a page."""

from rich import box
from rich.console import Console
from rich.table import Table

from specrl.planning.answer import Answer, Rejected, Row, frontier
from specrl.reports.page import render
from specrl.reports.tables import Grid

SHOWN_ROWS = 12  # in the terminal
LEGEND = (
    "TP is the GPUs of a replica, and req/s its capacity. Latencies are the median / p99 in ms, and $/M is "
    "for a million output tokens at --price. "
    "Savings are shares of that split's GPUs before rounding to replicas: of the best fixed depth against "
    "off, and of auto against the best fixed depth, or against off with no drafter."
)


def _share(value: float | None) -> str:
    return "-" if value is None else f"{round(100 * value)}%"


def _milliseconds(*seconds: float) -> str:
    return "/".join(f"{1e3 * each:.{0 if each >= 0.01 else 1}f}" for each in seconds)


def _grid(rows: list[Row]) -> Grid:
    cells = [
        {
            "GPUs": f"{row.gpus:,} {row.gpu}",
            "TP": str(row.tensor_parallel),
            "repl.": f"{row.replicas:,}",
            "drafter": row.drafter,
            "controller": row.controller,
            "req/s": f"{row.capacity:.3g}",
            "met": _share(row.share_met),
            "TTFT": _milliseconds(row.ttft_median, row.ttft_p99),
            "TPOT": _milliseconds(row.tpot_median, row.tpot_p99),
            **({"$/M": f"{row.cost_per_million_tokens:,.2f}"} if row.cost_per_million_tokens else {}),
            "spec.\nsaves": _share(row.speculation_saves),
            "auto\nsaves": _share(row.controller_saves),
        }
        for row in rows
    ]
    return list(cells[0]), [list(each.values()) for each in cells]


def _rejection(each: Rejected) -> str:
    what = [f"{each.tensor_parallel} x {each.gpu}", each.drafter, each.controller]
    return f"{', '.join(filter(None, what))}: {each.reason}"


def print_plan(answer: Answer) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200

    def listing(heading: str, lines: list[str]) -> None:
        if lines:
            console.print(heading, *(f"- {line}" for line in lines), "", sep="\n", soft_wrap=True)

    console.print(f"{answer.model} (simulated): {answer.load}", style="bold", soft_wrap=True)
    if answer.rows:
        header, rows = _grid(answer.rows[:SHOWN_ROWS])
        gap = int(console.width >= 100)
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, gap))
        for index, name in enumerate(header):
            table.add_column(name, justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(table)
        more = f"The page and --json have all {len(answer.rows)} rows. " * (len(answer.rows) > SHOWN_ROWS)
        console.print(f"\n{more}{LEGEND}\n", soft_wrap=True)
    # The last to be tried have the most GPUs, and so come closest to the targets.
    shown = [each for each in answer.rejected if not each.fits]
    shown += [each for each in answer.rejected if each.fits][-SHOWN_ROWS:]
    left_out = len(answer.rejected) - len(shown)
    others = [f"{left_out} more miss the targets. The page and --json have them."] if left_out else []
    listing("Ruled out:", [*map(_rejection, shown), *others])
    listing("Assumed:", answer.assumptions)
    console.print(answer.verdict, style="bold", soft_wrap=True)
    if answer.command:
        listing(f"\n{answer.command}\n", answer.command_notes)


def plan_page(answer: Answer) -> str:
    rows = answer.rows
    series = {
        gpu: [(row.cost, 1e3 * row.tpot_median) for row in frontier([r for r in rows if r.gpu == gpu])]
        for gpu in dict.fromkeys(row.gpu for row in rows)
    }
    return render(
        "plan.html",
        answer=answer,
        assumptions=answer.assumptions,
        series=series,
        frontier=_grid(frontier(rows)) if rows else None,
        everything=_grid(rows) if rows else None,
        legend=LEGEND,
        rejections=list(map(_rejection, answer.rejected)),
    )
