"""Decides what each chart shows. drawing.py draws them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout.analysis.comparison.compare import Comparison, Difference, Row
from heldout.analysis.comparison.equal_terms import BITS_PER_BYTE, NATS_PER_TOKEN
from heldout.analysis.comparison.grouping import grouped
from heldout.analysis.formatting import settings_text
from heldout.analysis.report.differences import Category, loss_by_position
from heldout.analysis.report.drawing import MAX_SERIES, Chart, Point, Series
from heldout.runs.folder import Run

Curve = list[tuple[float, float]]

_LOSS = "loss (nats per token)"
# The title of each of `TextDifference.breakdowns`, and the label of the axis that lists its groups.
_BREAKDOWNS = {
    "frequency": ("By token frequency", "occurrences in the text"),
    "position": ("By position", "position in the window"),
    "character": ("By kind of character", "kind of character"),
}
# Runs that differ only in these are one arm at several sizes.
_SIZES = (
    *("model.width", "model.layers", "model.hidden", "model.heads"),
    *("budget.", "trainer.max_steps", "trainer.max_epochs"),
)
_MIN_COMPUTE_RATIO = 1.1


def training(comparison: Comparison) -> Chart | None:
    """Return the training and validation loss of each net against the epoch."""
    nets = [row for row in comparison.rows if any(e["step"] for e in row.first.run.metrics())]
    rows, left_out = _drawn_rows(nets)
    series = []
    for row in rows:
        curves = [_loss_curves(each.run) for each in row.runs]
        for kind in ("training", "validation"):
            for curve in _averaged([each[kind] for each in curves if each[kind]]):
                points = [Point(x, y, more={"text": kind}) for x, y in curve]
                series.append(Series(row.name, points, is_background=kind == "training"))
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
        least_y_span=0.02,
        line_names=("validation text", "training text"),
    )


def _loss_curves(run: Run) -> dict[str, Curve]:
    """Return one run's losses by epoch. A mean training loss stands in the middle of its steps."""
    metrics = run.metrics()
    epochs, steps = ([0, *(row[key] for row in metrics)] for key in ("epoch", "step"))
    if stretches := run.loss_curve():
        middles = [(row["first_step"] - 1 + row["last_step"]) / 2 for row in stretches]
    else:
        stretches, middles = metrics, [(a + b) / 2 for a, b in itertools.pairwise(steps)]
    losses = [row["train_loss"] for row in stretches]
    curves = {
        "training": list(zip(np.interp(middles, steps, epochs).tolist(), losses, strict=True)),
        "validation": [(row["epoch"], row["val_loss"]) for row in metrics],
    }
    return {
        kind: [(x, y) for x, y in curve if y is not None and math.isfinite(y)]
        for kind, curve in curves.items()
    }


def position(comparison: Comparison) -> Chart | None:
    """Return the loss against the number of tokens that the model could see."""
    rows, left_out = _drawn_rows([row for row in comparison.rows if row.first.protocol.window])
    series = []
    for row in rows:
        curves = [loss_by_position(each.scores) for each in row.runs]
        if len(curves[0]) > 1 and math.isfinite(row.losses.mean):
            series.append(Series(row.name, [Point(x, y) for x, y in _averaged(curves)[0]]))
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
        least_y_span=0.2,
    )


def _averaged(curves: list[Curve]) -> list[Curve]:
    """Return the mean of the seeds' curves if they have the same x values, or else each one."""
    if len({tuple(x for x, _ in curve) for curve in curves}) != 1:
        return curves
    return [[(at[0][0], sum(y for _, y in at) / len(at)) for at in zip(*curves, strict=True)]]


def _drawn_rows(rows: Sequence[Row]) -> tuple[list[Row], str]:
    """Return the reference and as many of the best rows as have colours, and a remark on that."""
    ordered = sorted(rows, key=lambda row: row.difference is not None)
    remark = f" Only {MAX_SERIES} of {len(rows)} rows are drawn." if len(rows) > MAX_SERIES else ""
    return ordered[:MAX_SERIES], remark


def differences(comparisons: Sequence[Comparison]) -> Chart | None:
    """Return each row's difference from the reference, in one comparison or across several."""
    points = defaultdict(list)
    for comparison in comparisons:
        condition = comparison.condition if comparison.has_baseline else ""
        for row, difference in comparison.differences:
            if difference.interval:
                points[row.name].append(_difference_point(condition or row.name, difference))
    first, caption = comparisons[0], _difference_caption(comparisons)
    title = f"Difference from the {'baseline' if first.has_baseline else 'best'}"
    return _difference_chart("differences", title, caption, "row", first.unit, points)


def overview(comparisons: Sequence[Comparison], with_differences: bool) -> list[Chart]:
    """Return the charts that set several comparisons side by side, as far as their losses allow."""
    by_unit = grouped(comparisons, lambda each: each.unit).values() if with_differences else []
    by_scale = grouped(comparisons, scale).values()
    found = [*map(differences, by_unit), *map(loss_against_compute, by_scale)]
    return [chart for chart in found if chart]


def sources(comparison: Comparison) -> Chart | None:
    """Return each row's difference from the reference on each source."""
    rows, left_out = _drawn_rows([row for row, _ in comparison.differences])
    points = {
        row.name: [
            _difference_point(name, each)
            for name, each in difference.sources.items()
            if math.isfinite(each.value)
        ]
        for row, difference in comparison.differences[: len(rows)]
    }
    title, caption = "Difference by source", _difference_caption([comparison]) + left_out
    name = "difference-by-source"
    return _difference_chart(name, title, caption, "source", comparison.unit, points)


def breakdowns(
    comparison: Comparison, changes: Sequence[tuple[Row, Mapping[str, Sequence[Category]]]]
) -> list[Chart]:
    """Return the difference from the baseline in each group of tokens that has an interval."""
    unit, found = comparison.unit, []
    size = "bytes" if unit == BITS_PER_BYTE else "tokens"

    def point(each: Category) -> Point:
        more = {size: each.size, "contribution": each.contribution}
        return Point(each.name, each.difference, each.interval, more)

    for name, (title, label) in _BREAKDOWNS.items():
        points = {row.name: [point(e) for e in own[name] if e.interval] for row, own in changes}
        found.append(_difference_chart(f"difference-by-{name}", title, "", label, unit, points))
    return [chart for chart in found if chart]


def _difference_chart(
    name: str, title: str, caption: str, label: str, unit: str, points: Mapping[str, list[Point]]
) -> Chart | None:
    series = [Series(row, own) for row, own in points.items() if own]
    axis = f"difference in loss ({unit})"
    return Chart(name, title, caption, label, axis, series) if series else None


def _difference_point(name: str, difference: Difference) -> Point:
    return Point(name, difference.value, difference.interval, {"verdict": difference.verdict})


def _difference_caption(comparisons: Sequence[Comparison]) -> str:
    names = {each.reference.name for each in comparisons}
    name = names.pop() if len(names) == 1 else "the baseline"
    return (
        f"Each point is a model's loss minus that of {name}, so further left is better. Bars are "
        "95% intervals. A point is hollow if its interval includes zero."
    )


def loss_against_compute(comparisons: Sequence[Comparison]) -> Chart | None:
    """Return loss against training FLOPs on one scale, if an arm has several sizes."""
    series = _compute_series(comparisons)
    flops = [[float(point.x) for point in each.points] for each in series]
    if not any(each[-1] > _MIN_COMPUTE_RATIO * each[0] for each in flops):
        return None
    return Chart(
        "loss-against-compute",
        f"Loss against compute on {comparisons[0].data}",
        "Each line joins the sizes of one model. A lower line reaches a lower loss for the same "
        "number of floating-point operations (FLOPs).",
        "training compute (FLOPs)",
        f"loss ({comparisons[0].unit})",
        series,
        log_x=True,
        least_y_span=0.02,
    )


def _compute_series(comparisons: Sequence[Comparison]) -> list[Series]:
    """Join the rows that differ only in size, or in settings that were tuned or chosen for it."""
    rows = []
    for comparison, row in ((each, row) for each in comparisons for row in each.rows):
        if row.cost.train_flops and math.isfinite(row.losses.mean) and not row.first.progress:
            shown, auto = comparison.telling_settings(row), row.first.auto  # which follow the size
            asked = {key: "auto" if key in auto else value for key, value in shown.items()}
            rows.append((comparison, row, asked | comparison.by))
    ignored = {*comparisons[0].options.best_of, *_keys_that_change_compute(comparisons)}
    pairs = itertools.permutations((settings for *_, settings in rows), 2)
    varying = {key for a, b in pairs for key in a if a[key] != b.get(key)}
    naming = {key for key in varying - ignored if not key.startswith(_SIZES)}
    arms: dict[tuple[str, Any], list[tuple[Row, Point]]] = defaultdict(list)
    for comparison, row, settings in rows:
        arm, cost = row.first.arm, row.cost
        # An arm's name stands for its own settings.
        own = {k: v for k, v in (comparison.by if arm else settings).items() if k in naming}
        more = {"row": row.name, "condition": comparison.condition, "spread": row.losses.spread}
        more |= {"parameters": cost.parameters, "train_tokens": cost.train_tokens}
        point = Point(cost.train_flops or 0, row.losses.mean, more=more)
        # Runs of edited code have the same settings, and are another arm.
        code = None if arm else row.first.settings.get("code")
        arms[f"{arm or ''} {settings_text(own)}".strip(), code].append((row, point))
    series = []
    for (name, _), members in arms.items():
        labels = {row.name for row, _ in members}
        if sum(other == name for other, _ in arms) > 1:
            name = " and ".join(sorted(labels))
        elif not name:  # no setting but its size sets this arm apart
            name = labels.pop() if len(labels) == 1 else members[0][0].first.settings["model"]
        series.append(Series(name, sorted((point for _, point in members), key=lambda p: p.x)))
    return series


def _keys_that_change_compute(comparisons: Sequence[Comparison]) -> set[str]:
    """Return the numeric keys of --by along which the baseline's FLOPs change."""
    keys = set()
    known = [(each.by, flops) for each in comparisons if (flops := each.reference.cost.train_flops)]
    for (ours, flops), (theirs, other_flops) in itertools.permutations(known, 2):
        differing = [key for key in ours if ours[key] != theirs.get(key)]
        if len(differing) == 1 and flops > _MIN_COMPUTE_RATIO * other_flops:
            keys |= {key for key in differing if isinstance(ours[key], int | float)}
    return keys


def scale(comparison: Comparison) -> tuple[str, ...]:
    """Return a value that two comparisons share if their losses can be set side by side."""
    protocol = comparison.reference.first.protocol
    tokenizer = protocol.tokenizer_sha256 if comparison.unit == NATS_PER_TOKEN else ""
    return protocol.text_sha256, comparison.unit, tokenizer
