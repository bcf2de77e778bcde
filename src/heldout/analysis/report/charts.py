"""Decides what each chart shows. drawing.py draws them."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.settings import chosen_settings
from heldout.analysis.formatting import settings_text
from heldout.analysis.report.differences import Category
from heldout.analysis.report.drawing import MAX_SERIES, Chart, Point, Series
from heldout.analysis.report.positions import loss_by_position
from heldout.analysis.report.rows import Row, Section, without_hashes

_LOSS = "loss (nats per token)"
_INTERVALS = "Bars are 95% intervals, and a hollow point's reaches zero."
# Runs that differ only in these are one arm at several sizes.
_SIZES = (
    *("model.width", "model.layers", "model.hidden", "model.heads"),
    *("budget.", "trainer.max_steps", "trainer.max_epochs"),
)
_MIN_COMPUTE_RATIO = 1.1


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
    # The first steps' losses are so high that they would flatten the rest.
    shown = [
        point.y
        for each in series
        for point in each.points[len(each.points) // 10 if each.is_background else 0 :]
    ]
    margin = 0.06 * (max(shown) - min(shown)) or 0.1
    return Chart(
        "training",
        "Loss during training",
        "An epoch is one pass over the training text. Each run keeps the weights with its lowest "
        f"validation loss.{left_out}",
        "epoch",
        _LOSS,
        series,
        y_range=(min(shown) - margin, max(shown) + margin),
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
    losses = [point.y for each in series for point in each.points]
    low, high = min(losses), max(losses)
    margin = 0.06 * (high - low) or 0.1
    return Chart(
        "loss-by-position",
        "Loss by position in the window",
        "The window is the stretch of text that the model sees at once. Where windows overlap, "
        f"only the end of each is scored.{left_out}",
        "position in the window (tokens)",
        _LOSS,
        series,
        # A floor on the range, so that noise does not fill the chart and pass for a trend.
        y_range=(min(low - margin, 0.85 * high), max(high + margin, 1.15 * low)),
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
        f"Left of zero is better than {_reference_name(sections)}. {_INTERVALS}",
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
    caption = f"Left of zero is better than {section.reference.label}. {_INTERVALS}{left_out}"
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


def compute(sections: Sequence[Section], options: CompareOptions) -> list[Chart]:
    """Return loss against training FLOPs for each text on which an arm has several sizes."""
    by_text: dict[tuple[str, str], list[tuple[Section, Row]]] = defaultdict(list)
    for section in sections:
        for row in section.rows:
            if row.result["train_flops"] and math.isfinite(row.result["value"]):
                text = row.group[0].scores.protocol.text_sha256
                # Losses per token of different tokenizers must not share an axis.
                tokens = row.group[0].scores.protocol.tokenizer_sha256
                key = text, tokens if section.unit.endswith("token") else ""
                by_text[key].append((section, row))
    found = [(rows[0][0], _compute_series(rows, options)) for rows in by_text.values()]
    found = [(section, series) for section, series in found if any(map(_spans_sizes, series))]
    return [
        Chart(
            "loss-against-compute" + (f"-{number}" if len(found) > 1 else ""),
            "Loss against compute"
            + (f" on {section.comparison.result['data']}" if len(found) > 1 else ""),
            "Each point is one size. An arm whose line lies lower reaches a lower loss for the "
            "same number of floating-point operations (FLOPs).",
            "training compute (FLOPs)",
            f"loss ({section.unit})",
            series,
            log_x=True,
        )
        for number, (section, series) in enumerate(found, 1)
    ]


def _compute_series(rows: Sequence[tuple[Section, Row]], options: CompareOptions) -> list[Series]:
    """Join the rows that differ only in size, or in settings that were tuned or chosen for it."""
    settings = [without_hashes(r.result["settings"]) | s.comparison.by for s, r in rows]
    ignored = {*options.best_of, *_keys_that_change_compute(rows)}
    for _, row in rows:
        ignored |= set(chosen_settings(row.group[0].run))
    varying = {
        key for a, b in itertools.permutations(settings, 2) for key in a if a[key] != b.get(key)
    }
    arms: dict[tuple[str, Any], list[tuple[Row, Point]]] = defaultdict(list)
    for (section, row), own in zip(rows, settings, strict=True):
        first = row.group[0]
        keys = [k for k in own if k in varying and k not in ignored and not k.startswith(_SIZES)]
        rest = settings_text(
            {k: own[k] for k in keys if not first.arm or k in section.comparison.by}
        )
        name = f"{first.arm or ''} {rest}".strip() or "baseline"
        more = {"row": row.label, "condition": section.condition}
        more |= {key: row.result[key] for key in ("spread", "parameters", "train_tokens")}
        point = Point(row.result["train_flops"], row.result["value"], more=more)
        # Runs of edited code have the same settings, and are another arm.
        arms[name, None if first.arm else first.settings.get("code")].append((row, point))
    series: list[Series] = []
    styles = [members[0][0].style for members in arms.values()]
    for (name, _), members in arms.items():
        labels = {row.label for row, _ in members}
        if sum(other == name for other, _ in arms) > 1:
            name = " and ".join(sorted(labels))
        style = members[0][0].style if len(set(styles)) == len(styles) else len(series)
        series.append(Series(name, style, sorted((p for _, p in members), key=lambda p: p.x)))
    return series


def _keys_that_change_compute(rows: Sequence[tuple[Section, Row]]) -> set[str]:
    """Return the numeric keys of --by along which the baseline's FLOPs change."""
    keys = set()
    references = [(s.comparison.by, r.result["train_flops"]) for s, r in rows if r is s.reference]
    for (ours, flops), (theirs, other_flops) in itertools.permutations(references, 2):
        differing = [key for key in ours if ours[key] != theirs.get(key)]
        if len(differing) == 1 and flops > _MIN_COMPUTE_RATIO * other_flops:
            keys |= {key for key in differing if isinstance(ours[key], int | float)}
    return keys


def _spans_sizes(series: Series) -> bool:
    return float(series.points[-1].x) > _MIN_COMPUTE_RATIO * float(series.points[0].x)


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
    return {
        "training": [(x, y) for x, y in zip(middles, losses, strict=True) if y is not None],
        "validation": [(row["epoch"], row["val_loss"]) for row in metrics],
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


def _reference_name(sections: Sequence[Section]) -> str:
    names = {section.reference.label for section in sections}
    return names.pop() if len(names) == 1 else "the baseline"
