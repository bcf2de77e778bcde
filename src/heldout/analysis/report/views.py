"""What the report shows of one comparison: its tables, its charts, and where each change helps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from heldout.analysis.comparison import notes, tables
from heldout.analysis.comparison.costs import cost_phrase
from heldout.analysis.comparison.differences import BITS_PER_BYTE, seed_losses
from heldout.analysis.comparison.tables import Table
from heldout.analysis.formatting import MEMBER_HEADER, member_rows, scored_text_name
from heldout.analysis.report import charts, passages
from heldout.analysis.report.differences import TextDifference
from heldout.analysis.report.drawing import MAX_SERIES, Chart
from heldout.analysis.report.rows import RUNNING, Row, Section

_GROUPINGS = (
    ("frequency", "By token frequency", "occurrences in the text", TextDifference.by_frequency),
    ("position", "By position", "position in the window", TextDifference.by_position),
    ("character", "By kind of character", "kind of character", TextDifference.by_kind),
)


@dataclass(frozen=True)
class ChangeText:
    """Passages that are coloured by one change's difference from the baseline."""

    row: Row
    scale: float  # the difference that gets the full colour
    opening: passages.Passage
    gains: list[passages.Passage]
    losses: list[passages.Passage]


@dataclass(frozen=True)
class View:
    section: Section
    text_name: str
    losses: Table
    sources: Table | None
    costs: Table | None
    mixtures: list[tuple[Row, Table]]
    warnings: list[str]
    notes: list[str]
    charts: list[Chart]
    breakdowns: list[Chart]
    changes: list[ChangeText]
    not_split: list[Row]  # the changes whose difference cannot be split over the text
    remark: str


def view_of(section: Section, with_differences: bool) -> View:
    """Gather a comparison's part of the page. Its chart of differences may stand elsewhere."""
    result = section.comparison.result
    as_noted = _warnings(section, lambda row: row.result["name"])
    own_charts = [
        charts.differences([section]) if with_differences else None,
        charts.sources(section),
        charts.training(section),
        charts.position(section),
    ]
    rows = section.others if section.has_baseline else []
    changes, not_split = [], []
    groupings = [charts.Breakdown(*each[:3], []) for each in _GROUPINGS]
    for row in rows[:MAX_SERIES]:  # one at a time, since each holds arrays as long as the text
        if (difference := _text_difference(section, row)) is None:
            not_split.append(row)
            continue
        changes.append(_change_text(row, difference))
        for grouping, (*_, split) in zip(groupings, _GROUPINGS, strict=True):
            grouping.categories.append((row, split(difference)))
    return View(
        section=section,
        text_name=scored_text_name(result),
        losses=_loss_table(section),
        sources=_source_table(section),
        costs=_cost_table(section),
        mixtures=[(row, table) for row in section.rows if (table := _member_table(section, row))],
        warnings=_warnings(section, lambda row: row.label.removesuffix(RUNNING)),
        notes=[note for note in result["notes"] if note not in as_noted],
        charts=[chart for chart in own_charts if chart],
        breakdowns=[chart for each in groupings if (chart := charts.breakdown(section, each))],
        changes=changes,
        not_split=not_split,
        remark=_remark(rows),
    )


def finding(section: Section, row: Row) -> str:
    """Say in a sentence how a change differs from the baseline."""
    assert row.difference is not None
    value, interval = row.difference["difference"], row.difference["ci95"]
    place = f" at {section.condition}" if section.condition else ""
    subject = f"Compared with {section.reference.label}{place}, {row.label}"
    if not math.isfinite(value):
        return f"{subject} cannot be judged, because a loss is infinite."
    bounds = " (95% interval: {:+.4f} to {:+.4f})".format(*interval) if interval else ""
    cost = cost_phrase(row.result, section.reference.result)
    return (
        f"{subject} changes the loss by {value:+.4f} {section.unit}"
        f"{bounds}{', ' + cost if cost else ''}. Verdict: {row.difference['verdict']}."
    )


def _warnings(section: Section, name: Callable[[Row], str]) -> list[str]:
    """Return those notes of `compare` that belong at the top of the page."""
    rows = [{**row.result, "name": name(row)} for row in section.rows]
    differences = [
        {**row.difference, "a": name(row), "b": name(section.reference)}
        for row in section.rows
        if row.difference
    ]
    leakage = section.comparison.leakage_warnings
    failed = notes.failed_seeds(section.comparison.groups)
    return [*leakage, *failed, *notes.running_jobs(rows), *notes.opposed_sources(differences)]


def _remark(rows: list[Row]) -> str:
    """Return the limits of the charts that show where these changes help."""
    remarks = []
    if any(row.difference and not row.difference["counts_seeds"] for row in rows[:MAX_SERIES]):
        remarks.append("With one seed, the intervals do not count the variation between seeds.")
    if len(rows) > MAX_SERIES:
        remarks.append(f"Only the best {MAX_SERIES} changes are shown.")
    return " ".join(remarks)


def _loss_table(section: Section) -> Table:
    """Return the table of `compare`, in which a row's first cell holds what its name leaves out."""
    header, cells, numeric = tables.loss_table(section.comparison.result)
    rows = [[row.details, *own[2:]] for row, own in zip(section.rows, cells, strict=True)]
    return Table(["model", *header[2:]], rows, [index - 1 for index in numeric])


def _cost_table(section: Section) -> Table | None:
    if not (table := tables.cost_table(section.comparison.result)):
        return None
    rows = [["", *cells[1:]] for cells in table.rows]
    return Table(["model", *table.header[1:]], rows, table.numeric)


def _source_table(section: Section) -> Table | None:
    table = tables.source_table(section.comparison.result)
    if not (table and section.others):
        return None
    labels = {row.result["name"]: row.label for row in section.rows}
    rows = [[source, labels[name], *rest] for source, name, *rest in table.rows]
    return Table(["source", "model", *table.header[2:]], rows, table.numeric)


def _member_table(section: Section, row: Row) -> Table | None:
    run = row.group[0].run
    if "members" not in run.meta():
        return None
    labels = {each.name: other.label for other in section.rows for each in other.group}
    cells = member_rows(run.meta()["members"], run.summary()["validation"]["loss"])
    rows = [[labels.get(name, name), *rest] for name, *rest in cells]
    return Table(MEMBER_HEADER, rows, range(1, len(MEMBER_HEADER)))


def _text_difference(section: Section, row: Row) -> TextDifference | None:
    assert row.difference is not None
    change, baseline = row.group, section.reference.group
    return TextDifference.between(
        [each.scores for each in change],
        [each.scores for each in baseline],
        (seed_losses(change, section.unit), seed_losses(baseline, section.unit)),
        per_byte=section.unit == BITS_PER_BYTE,
        paired=row.difference["paired_seeds"],
    )


def _change_text(row: Row, difference: TextDifference) -> ChangeText:
    # A few tokens differ by far more than the rest, and would leave the rest without colour.
    scale = float(f"{np.quantile(np.abs(difference.values), 0.98):.1g}") or 1.0
    opening = passages.difference_opening(difference)
    return ChangeText(row, scale, opening, *passages.gains_and_losses(difference))
