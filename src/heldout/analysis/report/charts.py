"""Decides what each chart shows. drawing.py draws them."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout.analysis.report.differences import Category
from heldout.analysis.report.drawing import MAX_SERIES, Chart, Point, Series
from heldout.analysis.report.positions import loss_by_position
from heldout.analysis.report.rows import Row, Section

_LOSS = "loss (nats per token)"


def training(section: Section) -> Chart | None:
    """Return the training and validation loss of each net against the epoch."""
    series = []
    rows, left_out = _drawn_rows([row for row in section.rows if _has_steps(row)], section)
    for row in rows:
        curves = [_curves(each.run.metrics(), each.run.loss_curve()) for each in row.group]
        for kind in ("training", "validation"):
            for curve in _averaged([each[kind] for each in curves if each[kind]]):
                points = [Point(x, y, more={"text": kind}) for x, y in curve]
                series.append(Series(row.label, row.style, points, kind == "training"))
    if not series:
        return None
    return Chart(
        "training",
        "Loss during training",
        "An epoch is one pass over the training text. Each run keeps the weights with its lowest "
        f"validation loss.{left_out}",
        "epoch",
        _LOSS,
        series,
        y_range=loss_range(series, at_least=0.02),
        line_names=("validation text", "training text"),
    )


def position(section: Section) -> Chart | None:
    """Return the loss against the number of tokens that the model could see."""
    series = []
    windowed = [row for row in section.rows if row.group[0].scores.protocol.window]
    rows, left_out = _drawn_rows(windowed, section)
    for row in rows:
        curves = [list(zip(*loss_by_position(each.scores), strict=True)) for each in row.group]
        if len(curves[0]) > 1 and math.isfinite(row.result["value"]):
            points = [Point(x, y) for x, y in _averaged(curves)[0]]
            series.append(Series(row.label, row.style, points))
    if not series:
        return None
    return Chart(
        "loss-by-position",
        "Loss by position in the window",
        "The window is the stretch of text that the model sees at once. Where windows overlap, "
        f"only the end of each is scored.{left_out}",
        "position in the window (tokens)",
        _LOSS,
        series,
        y_range=loss_range(series, at_least=0.2),
    )


def differences(sections: Sequence[Section]) -> Chart | None:
    """Return each row's difference from the reference, in one comparison or across several."""
    points: dict[tuple[str, int], list[Point]] = defaultdict(list)
    for section in sections:
        for row in section.others:
            if row.difference and row.difference["ci95"]:
                name = section.condition if section.has_baseline else ""
                points[row.label, row.style].append(
                    _difference_point(name or row.label, row.difference)
                )
    if not points:
        return None
    first = sections[0]
    return Chart(
        "differences",
        "Difference from the baseline" if first.has_baseline else "Difference from the best",
        _difference_caption(sections),
        "row",
        _difference_label(first),
        [Series(*key, each) for key, each in points.items()],
    )


def across(sections: Sequence[Section]) -> list[Chart]:
    """Return the differences of several comparisons side by side, in one chart for each unit."""
    units = dict.fromkeys(section.unit for section in sections)
    found = (differences([each for each in sections if each.unit == unit]) for unit in units)
    return [
        dataclasses.replace(chart, name=chart.name + f"-{number}" * (number > 1))
        for number, chart in enumerate(filter(None, found), 1)
    ]


def sources(section: Section) -> Chart | None:
    """Return each row's difference from the reference on each source."""
    rows, left_out = _drawn_rows(section.others, section)
    series = []
    for row in rows:
        parts = (row.difference or {}).get("sources") or {}
        finite = {name: each for name, each in parts.items() if math.isfinite(each["difference"])}
        if points := [_difference_point(*each) for each in finite.items()]:
            series.append(Series(row.label, row.style, points))
    caption = _difference_caption([section]) + left_out
    names = "difference-by-source", "Difference by source", caption
    return Chart(*names, "source", _difference_label(section), series) if series else None


@dataclasses.dataclass(frozen=True)
class Breakdown:
    """One way of grouping the tokens, with each change's difference in each group."""

    name: str
    title: str
    label: str  # of the axis that lists the groups
    categories: list[tuple[Row, list[Category]]]


def breakdown(section: Section, grouping: Breakdown) -> Chart | None:
    """Return the difference from the baseline in each group of tokens that has an interval."""
    series = []
    size = "bytes" if section.unit.endswith("byte") else "tokens"
    for row, categories in grouping.categories:
        points = [
            Point(c.name, c.difference, c.interval, {size: c.size, "contribution": c.contribution})
            for c in categories
            if c.interval
        ]
        series += [Series(row.label, row.style, points)] if points else []
    if not series:
        return None
    names = f"difference-by-{grouping.name}", grouping.title, ""
    return Chart(*names, grouping.label, _difference_label(section), series)


def loss_range(series: Sequence[Series], at_least: float) -> tuple[float, float]:
    """Return the limits of a loss axis, which span `at_least` that share of the loss.

    Without such a floor, noise would fill the chart and pass for a trend.
    """
    # The first steps' training losses are so high that they would flatten the rest.
    shown = [
        point.y
        for each in series
        for point in each.points[len(each.points) // 10 if each.is_background else 0 :]
    ]
    middle = (min(shown) + max(shown)) / 2
    span = max(1.12 * (max(shown) - min(shown)), at_least * middle) or 0.2
    return middle - span / 2, middle + span / 2


def _has_steps(row: Row) -> bool:
    return any(each["step"] for each in row.group[0].run.metrics())


def _curves(
    metrics: Sequence[Mapping[str, Any]], loss_curve: Sequence[Mapping[str, Any]]
) -> dict[str, list[tuple[float, float]]]:
    """Return one run's losses by epoch. A mean training loss stands in the middle of its steps."""
    epochs, steps = ([0, *(row[key] for row in metrics)] for key in ("epoch", "step"))
    middles = [(a + b) / 2 for a, b in itertools.pairwise(epochs)]
    losses = [row["train_loss"] for row in metrics]
    if loss_curve:
        middle_steps = [(row["first_step"] - 1 + row["last_step"]) / 2 for row in loss_curve]
        middles = np.interp(middle_steps, steps, epochs).tolist()
        losses = [row["train_loss"] for row in loss_curve]
    curves = {
        "training": list(zip(middles, losses, strict=True)),
        "validation": [(row["epoch"], row["val_loss"]) for row in metrics],
    }
    return {
        kind: [(x, y) for x, y in curve if y is not None and math.isfinite(y)]
        for kind, curve in curves.items()
    }


def _averaged(curves: list[list[tuple[float, float]]]) -> list[list[tuple[float, float]]]:
    """Return the mean of the seeds' curves if they have the same x values, or else each one."""
    if len({tuple(x for x, _ in curve) for curve in curves}) != 1:
        return curves
    return [[(at[0][0], sum(y for _, y in at) / len(at)) for at in zip(*curves, strict=True)]]


def _drawn_rows(rows: list[Row], section: Section) -> tuple[list[Row], str]:
    """Return the reference and as many of the best rows as have colours, and a remark on that."""
    ordered = sorted(rows, key=lambda row: row is not section.reference)
    remark = f" Only {MAX_SERIES} of {len(rows)} rows are drawn." * (len(rows) > MAX_SERIES)
    return ordered[:MAX_SERIES], remark


def _difference_point(name: str, difference: Mapping[str, Any]) -> Point:
    more = {"verdict": difference["verdict"]}
    return Point(name, difference["difference"], difference["ci95"], more)


def _difference_label(section: Section) -> str:
    return f"difference in loss ({section.unit})"


def _difference_caption(sections: Sequence[Section]) -> str:
    names = {section.reference.label for section in sections}
    name = names.pop() if len(names) == 1 else "the baseline"
    return (
        f"Each point is a model's loss minus that of {name}, so further left is better. Bars are "
        "95% intervals. A point is hollow if its interval includes zero."
    )
