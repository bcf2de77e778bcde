"""Draws a chart with matplotlib, for the page or as files for a paper."""

import io
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatterSciNotation, LogLocator, MaxNLocator, NullFormatter

from heldout.analysis.formatting import listed, to_csv
from heldout.support import files
from heldout.support.errors import HeldoutError, log
from heldout.support.own_files import OwnFiles
from heldout.support.terminal import printable

# Okabe and Ito's palette, which stays distinct under colour blindness. Markers tell the series
# apart in black and white.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888", "#8c6d31"]
_MARKERS = "osD^vPX"
MAX_SERIES = len(_COLOURS)
# The page replaces these with its CSS variables, so that a chart follows a dark theme.
_THEME = {"ink": "#1c1e21", "rule": "#e3e5e8", "paper": "#fefefe"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "heldout",
    "pdf.fonttype": 42,  # TrueType, since publishers refuse matplotlib's default of Type 3
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.min_exponent": 4,
    "grid.color": _THEME["rule"],
    "legend.frameon": False,
    "savefig.transparent": True,
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], _THEME["ink"]),
    **dict.fromkeys(["xtick.color", "ytick.color"], _THEME["ink"]),
}
# Without dates, the same runs give the same files.
_METADATA = {"svg": ["Date", "Creator", "Type", "Format"], "pdf": ["CreationDate"]}
_WIDTH_INCHES, _LEGEND_COLUMNS, _CATEGORY_COLUMNS = 4.8, 50, 24
# The ticks in each power of ten whose labels fit, by the least ratio between the axis's ends.
_LOG_TICKS = {300: (1,), 5: (1, 2, 5), 1.9: (1, 2, 3, 5, 7), 0: range(1, 10)}

Curve = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Point:
    x: float | str  # a number, or the name of a category
    y: float
    interval: Sequence[float] | None = None
    more: Mapping[str, Any] = field(default_factory=dict)  # further columns of the CSV file
    is_hollow: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    is_background: bool = False  # a faint dashed line, without markers
    line: Curve | None = None  # in place of the line through the points; [] draws none
    marked_x: float | None = None  # where a dotted line stands


@dataclass(frozen=True)
class Chart:
    """Lines over a numeric axis, or differences with their intervals for named categories."""

    name: str  # of its files
    title: str
    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log_x: bool = False
    # As a share of the middle value. Without it, noise would fill the chart and pass for a trend.
    least_y_span: float = 0
    top: float = math.inf  # the highest value that the y axis must reach
    line_names: tuple[str, str] | None = None  # what solid and dashed lines stand for

    @property
    def categories(self) -> list[str]:
        names = (point.x for series in self.series for point in series.points)
        return [name for name in dict.fromkeys(names) if isinstance(name, str)]


class Palette:
    """Gives each name the colour and the marker that it keeps throughout a report."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}

    def look(self, name: str) -> dict[str, Any]:
        """Return the keywords with which matplotlib draws the series of this name."""
        number = self._numbers.setdefault(name, len(self._numbers))
        colour, marker = _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]
        return {"color": colour, "marker": marker, "markersize": 5, "linewidth": 1.4}


def inline_svg(chart: Chart, palette: Palette) -> str:
    """Return the chart as an element of the page, in the colours of the page's theme."""
    # The browser draws the text, so it does not matter which characters matplotlib's font lacks.
    with warnings.catch_warnings(record=True), _drawn(chart, palette) as figure:
        svg = _saved(figure, "svg").decode()
    for name, value in _THEME.items():
        svg = re.sub(f"(fill|stroke): {value}", rf"\1: var(--{name})", svg)
    # matplotlib's style sheet would apply to the whole page.
    return re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], count=1, flags=re.S)


def write_files(charts: Sequence[Chart], folder: Path, palette: Palette) -> None:
    """Write each chart as PDF and SVG, and the numbers that it shows as CSV."""
    contents, own = rendered(charts, palette, ["svg", "pdf", "csv"]), OwnFiles(folder)
    own.hashes.update(map(files.sha256, contents.values()))
    if taken := [folder / name for name in contents if own.is_users(folder / name)]:
        raise HeldoutError(
            f"--figures would replace {listed(map(str, taken))}, which heldout did not write or "
            "which has been edited. Name another folder."
        )
    own.add(contents.values())
    for name, content in contents.items():
        files.write(folder / name, content)
    if not charts:
        log.warning("There are no charts for %s. A chart needs a net, or two models.", folder)


def rendered(charts: Sequence[Chart], palette: Palette, kinds: Sequence[str]) -> dict[str, bytes]:
    """Return each chart's files by their names. `kinds` holds any of pdf, svg and csv."""
    uses, contents = Counter[str](), dict[str, bytes]()
    for chart in charts:
        uses[key := chart.name.lower()] += 1  # a file system may ignore case
        name = chart.name if uses[key] == 1 else f"{chart.name}-{uses[key]}"
        with warnings.catch_warnings(record=True) as caught, _drawn(chart, palette) as figure:
            warnings.simplefilter("always")
            for kind in kinds:
                contents[f"{name}.{kind}"] = _csv(chart) if kind == "csv" else _saved(figure, kind)
        if any("Glyph" in str(each.message) for each in caught):
            log.warning("%s.pdf shows boxes for characters that its font lacks. Use the SVG.", name)
    return contents


def _csv(chart: Chart) -> bytes:
    rows = [
        {"model": series.name, chart.x_label: point.x, chart.y_label: point.y}
        | dict(zip(("ci95_low", "ci95_high"), point.interval or (), strict=False))
        | dict(point.more)
        for series in chart.series
        for point in series.points
    ]
    return to_csv(rows).encode()


@contextmanager
def _drawn(chart: Chart, palette: Palette) -> Iterator[Figure]:
    # "default" sets aside the user's matplotlibrc, which may ask for LaTeX.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(layout="constrained")
        draw = _draw_intervals if chart.categories else _draw_lines
        height = draw(figure.add_subplot(), chart, palette)
        figure.set_size_inches(_WIDTH_INCHES, height + _add_legend(figure, chart, palette))
        yield figure


def _saved(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, metadata=dict.fromkeys(_METADATA[kind]))
    return content.getvalue()


def _draw_lines(axes: Axes, chart: Chart, palette: Palette) -> float:
    """Draw each series as a line, and return the height in inches that the axes need."""
    for series in chart.series:
        x, y = [point.x for point in series.points], [point.y for point in series.points]
        colour = (look := palette.look(series.name))["color"]
        if series.is_background:
            axes.plot(x, y, "--", color=colour, alpha=0.6, linewidth=1)
        elif series.line is None:
            axes.plot(x, y, **look, markevery=max(1, len(x) // 20))
        else:
            axes.plot(*zip(*series.line, strict=True), color=colour, linewidth=look["linewidth"])
            for point in series.points:
                fill = "none" if point.is_hollow else colour
                axes.plot(point.x, point.y, **look, markerfacecolor=fill)
        if series.marked_x:
            axes.axvline(series.marked_x, color=colour, linestyle=":", linewidth=1)
    axes.set(xlabel=_literal(chart.x_label), ylabel=_literal(chart.y_label), ylim=_y_range(chart))
    if chart.log_x:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        steps = next(steps for ratio, steps in _LOG_TICKS.items() if high > ratio * low)
        axes.xaxis.set_major_locator(LogLocator(subs=steps))
        axes.xaxis.set_major_formatter(LogFormatterSciNotation(minor_thresholds=(math.inf,) * 2))
        axes.xaxis.set_minor_formatter(NullFormatter())
    return 2.9


def _y_range(chart: Chart) -> tuple[float, float]:
    # The first steps' training losses are so high that they would flatten the rest.
    shown = [
        point.y
        for each in chart.series
        for point in each.points[len(each.points) // 10 if each.is_background else 0 :]
    ]
    shown += [y for each in chart.series for _, y in each.line or ()]
    low, high = min(shown), min(max(shown), chart.top)
    middle = (low + high) / 2
    span = max(1.12 * (high - low), chart.least_y_span * middle) or 0.2
    return middle - span / 2, middle + span / 2


def _draw_intervals(axes: Axes, chart: Chart, palette: Palette) -> float:
    """Draw a row for each category, and return the height in inches that the axes need."""
    categories = chart.categories
    crowding = max(
        sum(point.x == name for series in chart.series for point in series.points)
        for name in categories
    )
    axes.axvline(0, color=_THEME["ink"], linewidth=0.8)
    for index, series in enumerate(chart.series):
        shift = 0.7 * ((index + 0.5) / len(chart.series) - 0.5) * (crowding > 1)
        colour = (look := palette.look(series.name))["color"]
        for point in series.points:
            row = categories.index(str(point.x)) + shift
            if point.interval:
                axes.plot(point.interval, [row] * 2, "|-", color=colour, lw=1.2)
            is_clear = point.interval and not point.interval[0] <= 0 <= point.interval[1]
            fill = colour if is_clear else _THEME["paper"]
            axes.plot(point.y, row, **look, markerfacecolor=fill)
    labels = [_literal(name, _CATEGORY_COLUMNS) for name in categories]
    axes.set_yticks(range(len(labels)), labels)
    # Beside long category names, the axis is too short for its name and its unit on one line.
    name = _literal(chart.y_label).replace(" (", "\n(")
    axes.set(xlabel=name, ylim=(len(labels) - 0.5, -0.5))
    if chart.x_label != "row":
        axes.set_ylabel(_literal(chart.x_label, 14 if len(labels) < 6 else 28))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(False, axis="y")
    lines = max(label.count("\n") + 1 for label in labels)
    return max(1.6, 0.9 + len(labels) * max(0.3, 0.19 * lines, 0.16 * crowding))


def _add_legend(figure: Figure, chart: Chart, palette: Palette) -> float:
    """Name the series below the axes, and return the height in inches that this needs."""
    entries = {each.name: Line2D([], [], **palette.look(each.name)) for each in chart.series}
    if set(entries) == set(chart.categories):
        return 0
    labels, handles = [_literal(name, _LEGEND_COLUMNS) for name in entries], [*entries.values()]
    if chart.line_names:
        labels += chart.line_names
        handles.append(Line2D([], [], color=_THEME["ink"], linewidth=1))
        handles.append(Line2D([], [], color=_THEME["ink"], linewidth=1, linestyle="--"))
    columns = 2 if max(map(len, labels)) < _LEGEND_COLUMNS // 2 - 3 else 1
    # A leading space keeps matplotlib from hiding a name that starts with an underscore.
    figure.legend(handles, [f" {e}" for e in labels], loc="outside lower center", ncols=columns)
    return 0.15 + 0.21 * -(-sum(label.count("\n") + 1 for label in labels) // columns)


def _literal(text: str, columns: int = 60) -> str:
    """Wrap a label, and keep matplotlib from reading its dollar signs as a formula."""
    return textwrap.fill(printable(text), columns, max_lines=4).replace("$", r"\$")
