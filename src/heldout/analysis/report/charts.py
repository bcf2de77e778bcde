"""Decides what each chart shows. drawing.py draws them."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from heldout.analysis.comparison.compare import Comparison, Difference, Row
from heldout.analysis.comparison.equal_terms import BITS_PER_BYTE, NATS_PER_TOKEN
from heldout.analysis.comparison.grouping import grouped
from heldout.analysis.formatting import settings_text
from heldout.analysis.report.differences import loss_by_position
from heldout.analysis.report.drawing import MAX_SERIES, Chart, Curve, Point, Series
from heldout.runs.folder import Run
from heldout.runs.ledger import Ledger
from heldout.scoring.scaling import MIN_SIZES, fitted

COMPUTE = "loss-against-compute"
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


def _averaged(curves: Sequence[Curve]) -> Sequence[Curve]:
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


def overview(comparisons: Sequence[Comparison], with_differences: bool = False) -> list[Chart]:
    """Return the charts that set several comparisons side by side, and a study's tuning."""

    def axis(comparison: Comparison) -> tuple[str, ...]:
        """Losses on one text share an axis, in bits per byte if the tokenizers differ."""
        first = comparison.reference.first
        return (first.protocol.text_sha256,) if first.scores.lossless else comparison.scale

    by_unit = grouped(comparisons, lambda each: each.unit).values() if with_differences else []
    by_axis = grouped(comparisons, axis).values()
    found = [*map(differences, by_unit), *map(loss_against_compute, by_axis)]
    study = comparisons[0].reference.first.study
    trials = ((study and study.results()) or {}).get("trials", [])
    # One arm's optimizer.matrices.lr is tuned beside another's optimizer.lr.
    by_search = grouped(
        trials, lambda e: (e["key"].replace(".matrices.", "."), settings_text(e["condition"]))
    )
    found += [tuning(key, condition, arms) for (key, condition), arms in by_search.items()]
    return [chart for chart in found if chart]


def file_name(*parts: str) -> str:
    # A path's last part says most, and LaTeX takes what follows a dot for the format.
    words = re.sub(r"=\S*/", "=", " ".join(parts[1:]))
    return parts[0] + re.sub(r"[\W_]+", "-", f" {words}")[:60].rstrip("-")


def tuning(key: str, condition: str, arms: Sequence[Mapping[str, Any]]) -> Chart | None:
    """Return each arm's loss against a tuned setting, from `trials` in a study's results."""
    series = []
    # Of two searches of one key, the later one counts.
    for arm in [*{each["name"]: each for each in arms}.values()][:MAX_SERIES]:
        tried = sorted((e["value"], e["loss"]) for e in arm["losses"] if e["loss"] is not None)
        if points := [Point(*each, more={"chosen": arm["chosen"]}) for each in tried]:
            series.append(Series(arm["name"], points, marked_x=arm["chosen"]))
    if not series:
        return None
    # One trial far from the best would flatten the valleys, so the axis may stop short of it.
    valleys = [y for each in series for y in sorted(point.y for point in each.points)[:4]]
    return Chart(
        file_name("tuning", key, condition),
        f"Loss against {key}{f' at {condition}' * bool(condition)}",
        "Each point is one trial, and a dotted line marks the value chosen for the final runs. "
        "Trials that diverged are left out.",
        "learning rate multiplier (lr_scale)" if key == "lr_scale" else key,
        f"validation {_LOSS}",
        series,
        log_x=True,
        least_y_span=0.02,
        top=min(valleys) + 3 * (max(valleys) - min(valleys)),
    )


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


def breakdowns(unit: str, changes: Mapping[str, Mapping[str, Sequence[Point]]]) -> list[Chart]:
    """Return each change's difference in each group of tokens that has an interval."""
    found = []
    for name, (title, label) in _BREAKDOWNS.items():
        points = {row: [e for e in own[name] if e.interval] for row, own in changes.items()}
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
    """Return loss against training FLOPs on one text, if an arm has several sizes."""
    per_byte = len({each.scale for each in comparisons}) > 1
    series, flops = [], defaultdict(list)
    for name, members in _arms_at_all_sizes(comparisons):
        points = []
        for comparison, row in members:
            cost, loss = row.cost, (per_byte and row.bits_per_byte) or row.losses.mean
            more: dict[str, Any] = {"row": row.name, "condition": comparison.condition}
            more |= {"spread": None if per_byte else row.losses.spread}
            more |= {"parameters": cost.parameters, "train_tokens": cost.train_tokens}
            points.append(Point(cost.train_flops or 0, loss, more=more))
            flops[row.first.arm or name].append(cost.train_flops or 0)
        series.append(_with_fit(name, sorted(points, key=lambda point: (point.x, point.y))))
    if not any(max(each) > _MIN_COMPUTE_RATIO * min(each) for each in flops.values()):
        return None
    return Chart(
        COMPUTE,
        f"Loss against compute on {comparisons[0].data}",
        "Each line is a power law, fitted to the sizes of one model. It leaves out hollow points, "
        "whose loss the model reaches with fewer floating-point operations (FLOPs).",
        "training compute (FLOPs)",
        f"loss ({BITS_PER_BYTE if per_byte else comparisons[0].unit})",
        series,
        log_x=True,
        least_y_span=0.02,
    )


def _with_fit(name: str, points: Sequence[Point]) -> Series:
    """Fit the points that no cheaper one beats, since a grid of sizes and lengths has many."""
    flops, losses = np.array([(point.x, point.y) for point in points], float).T
    is_best = np.append(True, losses[1:] < np.minimum.accumulate(losses)[:-1])
    flops, losses = flops[is_best], losses[is_best]
    if len(flops) >= MIN_SIZES:
        grid = np.geomspace(flops[0], flops[-1], 40)
        flops, losses = grid, fitted(flops, losses, grid)
    drawn = [replace(each, is_hollow=not own) for each, own in zip(points, is_best, strict=True)]
    return Series(name, drawn, line=list(zip(flops, losses, strict=True)))


def _arms_at_all_sizes(
    comparisons: Sequence[Comparison],
) -> Iterator[tuple[str, list[tuple[Comparison, Row]]]]:
    """Group the rows that differ only in size, or in settings that were tuned or chosen for it."""
    rows = []
    for comparison, row in ((each, row) for each in comparisons for row in each.rows):
        if row.cost.train_flops and math.isfinite(row.losses.mean) and not row.first.progress:
            # An arm's name stands for its own settings, and automatic ones follow the size.
            shown, auto = {} if row.first.arm else comparison.telling_settings(row), row.first.auto
            asked = {k: "auto" if k in auto else v for k, v in shown.items()}
            rows.append((comparison, row, asked | comparison.by))
    ignored = {*comparisons[0].options.best_of, *_keys_that_change_compute(comparisons)}
    pairs = itertools.permutations((settings for *_, settings in rows), 2)
    varying = {key for a, b in pairs for key in a if a[key] != b.get(key)}
    naming = {key for key in varying - ignored if not key.startswith(_SIZES)}
    arms = defaultdict(list)
    for comparison, row, settings in sorted(rows, key=lambda each: bool(each[1].difference)):
        own = settings_text({key: value for key, value in settings.items() if key in naming})
        # Runs of edited code have the same settings, and are another arm.
        code = None if row.first.arm else row.first.settings.get("code")
        arms[f"{row.first.arm or ''} {own}".strip(), code].append((comparison, row))
    for (name, _), members in arms.items():
        labels = sorted({row.name for _, row in members})
        if sum(other == name for other, _ in arms) > 1:
            yield " and ".join(labels), members
        else:  # perhaps no setting but its size sets this arm apart
            unnamed = members[0][1].first.settings["model"] if labels[1:] else labels[0]
            yield name or unnamed, members


def _keys_that_change_compute(comparisons: Sequence[Comparison]) -> set[str]:
    """Return the keys of --by along which the baseline's FLOPs change, and its class does not."""
    known = [(e, flops) for e in comparisons if (flops := e.reference.cost.train_flops)]
    steps = {
        frozenset(key for key in a.by if a.by[key] != b.by.get(key))
        for (a, flops), (b, other_flops) in itertools.permutations(known, 2)
        if flops > _MIN_COMPUTE_RATIO * other_flops
        and a.reference.first.model_class == b.reference.first.model_class
    }
    # A step has several keys where they only change together, as those of a ladder do.
    least = [keys for keys in steps if not any(other < keys for other in steps)]
    # Beside a key that is known to set the size, another one names a variant.
    sizes = [keys for keys in least if any(key.startswith(_SIZES) for key in keys)]
    return set().union(*(sizes or least))


def attempts(ledger: Ledger) -> Chart:
    """Return the loss of each attempt of `heldout try`, and that of the best so far."""
    per_byte = any(each.unit == BITS_PER_BYTE for each in ledger.attempts)
    losses = {e.number: e.bits_per_byte if per_byte else e.loss for e in ledger.attempts}
    bests = [(each.number, losses[each.number] or 0) for each in ledger.bests]
    # A bad attempt would flatten the rest, so it stands at the top edge, with those that failed.
    top = bests[0][1] + max(bests[0][1] - bests[-1][1], 0.03 * bests[0][1])
    points: dict[str, list[Point]] = {"kept": [], "discarded": [], "failed": []}
    for each in ledger.attempts:
        loss = losses[each.number]
        more = {"measured": loss, "note": each.note}
        point = Point(each.number, min(loss or top, top), more=more, is_hollow=(loss or top) >= top)
        points.get(each.outcome, points["kept"]).append(point)
    ends = [*(number for number, _ in bests[1:]), ledger.attempts[-1].number]
    steps = [(x, y) for (start, y), end in zip(bests, ends, strict=True) for x in (start, end)]
    return Chart(
        "attempts",
        "Every attempt, and the best so far",
        "A hollow point is higher than it is drawn, or has no loss. An attempt is kept for its "
        "seeds' low loss, so the line is a little optimistic.",
        "attempt",
        f"loss ({BITS_PER_BYTE if per_byte else NATS_PER_TOKEN})",
        [Series(name, own, line=steps * (name == "kept")) for name, own in points.items() if own],
    )
