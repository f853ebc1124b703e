"""Charts as inline SVG, with no script and nothing to fetch. matplotlib is imported only to draw one."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup, escape

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH, _HEIGHT = 8.5, 3.4  # inches
_INK, _FAINT = "#1c2330", "#e3e7ee"
# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes carry on where they run out.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_DASHES = ("solid", "dashed", "dotted")
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # text stays text, which a reader can search and copy
    "svg.hashsalt": "specrl",  # the same figures give the same page
    "text.parse_math": False,  # names are the user's, dollar signs and all
    "text.color": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_NOTHING = Markup('<p class="note">Nothing was measured.</p>')


@contextmanager
def _axes(width: float, height: float, x_label: str, y_label: str) -> Iterator["Axes"]:
    """Axes on a new figure, which neither use nor change the user's matplotlib settings."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        yield Figure((width, height)).add_axes((0.08, 0.1, 0.9, 0.88), xlabel=x_label, ylabel=y_label)


def _svg(axes: "Axes", tips: dict[str, str]) -> Markup:
    """`tips` are what hovering shows, by an artist's gid."""
    out = io.StringIO()
    figure: Any = axes.figure
    blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(out, format="svg", bbox_inches="tight", metadata=blank)
    svg = out.getvalue()
    svg = re.sub(r'<g id="(tip\d+)">', lambda tag: f"<g><title>{escape(tips[tag[1]])}</title>", svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # they would repeat from one chart of a page to the next
    svg = svg.replace(' xmlns="http://www.w3.org/2000/svg"', "", 1)  # HTML implies it
    label = escape(f"{axes.get_ylabel()} against {axes.get_xlabel()}")
    return Markup(f'<svg role="img" aria-label="{label}"{svg.partition("<svg")[2]}')


def line_chart(
    series: dict[str, list[tuple[float, float]]],
    *,
    x_label: str,
    y_label: str,
    log_x: bool = False,
    marks: dict[str, float] | None = None,
    highlight: str | None = None,
    intervals: dict[str, list[tuple[float, ...]]] | None = None,
) -> Markup:
    """`marks` are labelled vertical lines, and `intervals` error bars: (x, low, high).

    Points that cannot be placed, such as NaN, are left out.
    """

    def fits(x: float, *ys: float) -> bool:
        return math.isfinite(x + sum(ys)) and (x > 0 or not log_x)

    series = {name: sorted(p for p in points if fits(*p)) for name, points in series.items()}
    if not any(series.values()):
        return _NOTHING
    xs = [x for points in series.values() for x, _ in points]
    with _axes(_WIDTH, _HEIGHT, x_label, y_label) as axes:
        if log_x and max(xs) >= 4 * min(xs):  # a narrower span may hold no power of two to label
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        axes.grid(axis="y", color=_FAINT)
        lines = []
        tips: dict[str, str] = {}
        for index, (name, points) in enumerate(series.items()):
            is_main = name == highlight
            colour = _INK if is_main else _COLOURS[index % len(_COLOURS)]
            lines += axes.plot(
                *np.reshape(points, (-1, 2)).T,
                color=colour,
                linestyle=_DASHES[0 if is_main else index // len(_COLOURS) % len(_DASHES)],
                linewidth=2.6 if is_main else 1.5,
                marker="o" if len(points) <= 40 else "",
                markersize=4,
                zorder=3 if is_main else 2,
            )
            tips[gid := f"tip{len(tips)}"] = f"{name}: " + ", ".join(
                f"{y:.4g} at {x:g}" for x, y in points[:40]
            )
            lines[-1].set_gid(gid)
            for x, low, high in (bar for bar in (intervals or {}).get(name, ()) if fits(*bar)):
                tips[gid := f"tip{len(tips)}"] = f"{name}: 95% interval {low:.4g} to {high:.4g}"
                axes.plot([x, x], [low, high], color=colour, linewidth=1, marker="_", markersize=7, gid=gid)
        for index, (name, x) in enumerate(mark for mark in (marks or {}).items() if fits(mark[1])):
            axes.axvline(x, color=_INK, linestyle="dashed", linewidth=0.8)
            axes.text(x, 0.93 - 0.07 * index, f"{name}  ", ha="right", transform=axes.get_xaxis_transform())
        axes.update_datalim([(1, 0)], updatex=False)  # so that the height starts from 0
        columns = max(1, 100 // (8 + max(map(len, series))))
        axes.legend(lines, series, loc="upper left", bbox_to_anchor=(0, -0.16), ncols=columns, frameon=False)
        return _svg(axes, tips)


def heat_map(
    rows: list[str], columns: list[str], values: list[list[float | None]], *, x_label: str, y_label: str
) -> Markup:
    """`values[row][column]`, darker where larger. None leaves a cell blank."""
    grid = np.array(values, float)
    known = grid[np.isfinite(grid)]
    if not len(known):
        return _NOTHING
    is_whole = (known == known.round()).all()
    decimals = 0 if is_whole else max(0, 2 - math.floor(math.log10(max(1e-4, *abs(known)))))
    shares = (grid - known.min()) / np.ptp(known) if np.ptp(known) else 0 * grid + 0.3
    width = len(columns) * max(0.75, 0.2 + 0.09 * max(map(len, columns)))
    with _axes(width, 0.35 * len(rows), x_label, y_label) as axes:
        # A mesh is drawn as shapes. An image would be a bitmap, which the page's security policy blocks.
        axes.pcolormesh(np.ma.masked_invalid(shares), cmap="Blues", vmin=-0.1, vmax=1.1, edgecolor="white")
        axes.set_xticks(np.arange(len(columns)) + 0.5, columns)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
        axes.tick_params(length=0)
        axes.set_frame_on(False)
        axes.invert_yaxis()
        for row, column in np.argwhere(np.isfinite(grid)):
            colour = "white" if shares[row, column] > 0.65 else _INK
            label = f"{grid[row, column]:.{decimals}f}"
            axes.text(column + 0.5, row + 0.5, label, color=colour, ha="center", va="center", in_layout=False)
        return _svg(axes, {})
