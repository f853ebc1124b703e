"""Charts as inline SVG, with no script and nothing to fetch."""

import math
from collections.abc import Callable, Iterable

from markupsafe import Markup

_WIDTH, _PLOT_HEIGHT, _LEFT, _RIGHT, _TOP = 820, 290, 64, 24, 24
_INK, _FAINT = "#1c2330", "#e3e7ee"
# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes carry on where they run out.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_DASHES = ("none", "7 4", "2 3")
_CHARACTER_WIDTH = 7.5


def _tag(name: str, content: object = "", **attributes: object) -> Markup:
    pairs = (
        Markup(' {}="{}"').format(key.replace("_", "-"), round(v, 1) if isinstance(v, float) else v)
        for key, v in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), content)


def _text(content: str, x: float, y: float, anchor: str = "middle", **attributes: object) -> Markup:
    return _tag("text", content, x=x, y=y, text_anchor=anchor, **attributes)


def _figure(parts: Iterable[Markup], width: float, height: float, x_label: str, y_label: str) -> Markup:
    return _tag(
        "svg",
        Markup().join(parts),
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        width=width,
        role="img",
        aria_label=f"{y_label} against {x_label}",
        font_size=13,
        fill=_INK,
    )


def _side_label(label: str, middle: float) -> Markup:
    return _text(label, -middle, 14, transform="rotate(-90)")


def _round_ticks(low: float, high: float) -> list[float]:
    """About six round numbers that enclose the range."""
    high = high if high > low else low + (abs(low) or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= high - low)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _doubling_ticks(low: float, high: float) -> list[float]:
    first = math.floor(math.log2(low))
    last = max(math.ceil(math.log2(high)), first + 1)
    stride = math.ceil((last - first) / 12)
    return [2.0**exponent for exponent in range(first, last + stride, stride)]


def _scale(ticks: list[float], start: float, end: float, log: bool = False) -> Callable[[float], float]:
    warp: Callable[[float], float] = math.log if log else float
    low, high = warp(ticks[0]), warp(ticks[-1])
    return lambda value: start + (end - start) * (warp(value) - low) / (high - low)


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

    def fits(x: float, y: float = 0) -> bool:
        return math.isfinite(x) and math.isfinite(y) and (x > 0 or not log_x)

    series = {name: sorted(p for p in points if fits(*p)) for name, points in series.items()}
    marks = {name: x for name, x in (marks or {}).items() if fits(x)}
    if not any(series.values()):
        return Markup('<p class="note">Nothing was measured.</p>')
    xs = [x for points in series.values() for x, _ in points] + list(marks.values())
    ys = [y for points in series.values() for _, y in points]
    bars = {name: [bar for bar in own if fits(bar[0], sum(bar))] for name, own in (intervals or {}).items()}
    ys += [high for own in bars.values() for _, _, high in own]
    x_ticks = (_doubling_ticks if log_x else _round_ticks)(min(xs), max(xs))
    y_ticks = _round_ticks(min(0, *ys), max(ys))
    bottom, right = _TOP + _PLOT_HEIGHT, _WIDTH - _RIGHT
    to_x, to_y = _scale(x_ticks, _LEFT, right, log_x), _scale(y_ticks, bottom, _TOP)

    parts = [_text(x_label, (_LEFT + right) / 2, bottom + 40), _side_label(y_label, (_TOP + bottom) / 2)]
    for tick in y_ticks:
        parts.append(_tag("line", x1=_LEFT, x2=right, y1=to_y(tick), y2=to_y(tick), stroke=_FAINT))
        parts.append(_text(f"{tick:g}", _LEFT - 8, to_y(tick) + 4, "end"))
    parts += [_text(f"{tick:g}", to_x(tick), bottom + 19) for tick in x_ticks]
    for index, (name, x) in enumerate(marks.items()):
        at = to_x(x)
        parts.append(_tag("line", x1=at, x2=at, y1=_TOP, y2=bottom, stroke=_INK, stroke_dasharray="3 3"))
        offset, anchor = (6, "start") if at < _WIDTH / 2 else (-6, "end")
        parts.append(_text(name, at + offset, _TOP + 15 * (index + 1), anchor))

    lines: dict[str, list[Markup]] = {}
    key_x, key_y = float(_LEFT), bottom + 68
    for index, (name, points) in enumerate(series.items()):
        colour = _INK if name == highlight else _COLOURS[index % len(_COLOURS)]
        dashes = "none" if name == highlight else _DASHES[index // len(_COLOURS) % len(_DASHES)]
        pen = {"stroke": colour, "stroke_width": 3.5 if name == highlight else 2, "stroke_dasharray": dashes}
        path = " ".join(f"{to_x(x):.1f},{to_y(y):.1f}" for x, y in points)
        lines[name] = [_tag("polyline", points=path, fill="none", **pen)] + [
            _tag(
                "circle", _tag("title", f"{name}: {y:.4g} at {x:g}"), cx=to_x(x), cy=to_y(y), r=3, fill=colour
            )
            for x, y in (points if len(points) <= 40 else ())
        ]
        for x, low, high in bars.get(name, ()):
            bar = f"M{to_x(x) - 4:.1f},{to_y(low):.1f}h8m-4,0V{to_y(high):.1f}m-4,0h8"
            title = _tag("title", f"{name}: 95% interval {low:.4g} to {high:.4g}")
            lines[name].append(_tag("path", title, d=bar, stroke=colour, fill="none"))
        key_width = 50 + _CHARACTER_WIDTH * len(name)
        if key_x > _LEFT and key_x + key_width > _WIDTH:
            key_x, key_y = _LEFT, key_y + 20
        parts.append(_tag("line", x1=key_x, x2=key_x + 26, y1=key_y - 4, y2=key_y - 4, **pen))
        parts.append(_text(name, key_x + 32, key_y, "start"))
        key_x += key_width
    for name in sorted(lines, key=lambda name: name == highlight):  # the highlight goes on top
        parts += lines[name]
    return _figure(parts, _WIDTH, key_y + 12, x_label, y_label)


def heat_map(
    rows: list[str], columns: list[str], values: list[list[float | None]], *, x_label: str, y_label: str
) -> Markup:
    """`values[row][column]`, darker where larger. None leaves a cell blank."""
    known = [value for row in values for value in row if value is not None and math.isfinite(value)]
    if not known:
        return Markup('<p class="note">Nothing was measured.</p>')
    low, span = min(known), max(known) - min(known)
    is_whole = all(value == round(value) for value in known)
    decimals = 0 if is_whole else max(0, 2 - math.floor(math.log10(max(1e-4, *map(abs, known)))))
    left = 40 + _CHARACTER_WIDTH * max(map(len, rows))
    width = max(72, 12 + _CHARACTER_WIDTH * max(map(len, columns)))
    height = 30
    top = max(4, (_CHARACTER_WIDTH * len(y_label) - height * len(rows)) / 2)  # room for a long label
    bottom, right = top + height * len(rows), left + width * len(columns)
    parts = [_text(x_label, (left + right) / 2, bottom + 40), _side_label(y_label, (top + bottom) / 2)]
    parts += [_text(name, left + width * (index + 0.5), bottom + 18) for index, name in enumerate(columns)]
    for index, (name, row) in enumerate(zip(rows, values, strict=True)):
        y = top + height * index
        parts.append(_text(name, left - 8, y + 20, "end"))
        for column, value in enumerate(row):
            x = left + width * column
            box = {"x": x, "y": y, "width": width - 2, "height": height - 2}
            if value is None or not math.isfinite(value):
                parts.append(_tag("rect", fill="#f7f8fa", **box))
                continue
            share = (value - low) / span if span else 0.3
            parts.append(_tag("rect", fill=f"hsl(205 70% {93 - 63 * share:.0f}%)", **box))
            label = f"{value:.{decimals}f}"
            parts.append(_text(label, x + width / 2 - 1, y + 19, fill="#fff" if share > 0.7 else _INK))
    figure_width = max(right, (left + right + _CHARACTER_WIDTH * len(x_label)) / 2)
    return _figure(parts, figure_width, bottom + max(50, top), x_label, y_label)
