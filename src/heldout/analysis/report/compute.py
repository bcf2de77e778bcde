"""The chart of loss against compute, in which each arm is a line through its sizes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.settings import chosen_settings
from heldout.analysis.formatting import settings_text
from heldout.analysis.report.charts import loss_range
from heldout.analysis.report.drawing import Chart, Point, Series
from heldout.analysis.report.rows import Row, Section, without_hashes

# Runs that differ only in these are one arm at several sizes.
_SIZES = (
    *("model.width", "model.layers", "model.hidden", "model.heads"),
    *("budget.", "trainer.max_steps", "trainer.max_epochs"),
)
_MIN_COMPUTE_RATIO = 1.1


def loss_against_compute(sections: Sequence[Section], options: CompareOptions) -> list[Chart]:
    """Return loss against training FLOPs for each text on which an arm has several sizes."""
    by_text: dict[tuple[str, ...], list[tuple[Section, Row]]] = defaultdict(list)
    for section in sections:
        for row in section.rows:
            is_final = math.isfinite(row.result["value"]) and not row.progress
            if is_final and row.result["train_flops"]:
                by_text[section.axis].append((section, row))
    found = [(rows[0][0], _compute_series(rows, options)) for rows in by_text.values()]
    found = [(section, series) for section, series in found if any(map(_spans_sizes, series))]
    return [
        Chart(
            "loss-against-compute" + (f"-{number}" if len(found) > 1 else ""),
            "Loss against compute"
            + (f" on {section.comparison.result['data']}" if len(found) > 1 else ""),
            "Each line joins the sizes of one model. A lower line reaches a lower loss for the "
            "same number of floating-point operations (FLOPs).",
            "training compute (FLOPs)",
            f"loss ({section.unit})",
            series,
            log_x=True,
            y_range=loss_range(series, at_least=0.02),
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
        name = f"{first.arm or ''} {rest}".strip()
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
        elif not name:  # no setting but its size sets this arm apart
            name = labels.pop() if len(labels) == 1 else members[0][0].group[0].settings["model"]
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
