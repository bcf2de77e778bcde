"""Puts the report together, and writes the page and its figures."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.ranking import compare_all
from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.analysis.formatting import number
from heldout.analysis.report import charts, drawing
from heldout.analysis.report.compute import loss_against_compute
from heldout.analysis.report.differences import MIN_PIECES
from heldout.analysis.report.drawing import Chart
from heldout.analysis.report.headline import headline_of
from heldout.analysis.report.provenance import compare_command, provenance_of
from heldout.analysis.report.rows import Row, Section, sections_of
from heldout.analysis.report.views import View, finding, view_of
from heldout.support import files
from heldout.support.errors import log
from heldout.support.terminal import printable

_MAX_FINDINGS = 6  # more are easier to read in the tables


def write_report(
    runs: Sequence[ScoredRun],
    path: Path,
    options: CompareOptions | None = None,
    figures: Path | None = None,
    findings: Sequence[str] = (),
    *,
    warnings: Sequence[str] = (),
    headline: ScoredRun | None = None,
) -> None:
    """Write one self-contained HTML page, and its charts into the folder `figures`.

    The page opens with the sentences in `findings` and `warnings`. It then explains the result of
    `headline`, which by default is the best row on the first text.
    """
    options = options or CompareOptions()
    sections = sections_of(compare_all(runs, options), options)
    has_overview = len(sections) > 1 and sections[0].has_baseline
    views = [view_of(section, with_differences=not has_overview) for section in sections]
    overview = charts.across(sections) if has_overview else []
    overview += loss_against_compute(sections, options)
    section, row = _headline_row(sections, headline)
    page = _template().render(
        title=", ".join(dict.fromkeys(each.comparison.result["data"] for each in sections)),
        findings=findings or _own_findings(sections),
        warnings=[*warnings, *_own_warnings(views)],
        overview=overview,
        headline=headline_of(section, row),
        views=views,
        samples=[
            (each, sample)
            for each in [row, *(r for r in section.rows if r is not row)][: drawing.MAX_SERIES]
            if (sample := each.group[0].run.samples().strip("\n"))
        ],
        min_pieces=MIN_PIECES,
        compare_command=compare_command(runs, options),
        runs=[provenance_of(r, each) for s in sections for r in s.rows for each in r.group],
    )
    files.write(path, printable(page))
    if figures:
        _write_figures([*overview, *_named_by_condition(views)], figures)


def _write_figures(all_charts: Sequence[Chart], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for chart in all_charts:
        drawing.write_files(chart, folder)
    if not all_charts:
        log.warning("There are no charts for %s. A chart needs a net, or two models.", folder)
    if missing := drawing.missing_characters(all_charts):
        log.warning(
            "The PDF files show boxes for %s, which their font lacks. Use the SVG files.", missing
        )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(number=number, colour=drawing.colour, inline_svg=drawing.inline_svg)
    return environment.get_template("page.html")


def _headline_row(sections: Sequence[Section], run: ScoredRun | None) -> tuple[Section, Row]:
    rows = [(section, row) for section in sections for row in section.rows]
    named = (pair for pair in rows if run and run.name in pair[1].result["members"])
    comparable = (pair for pair in rows if pair[0].axis == sections[0].axis)
    return next(named, None) or min(comparable, key=lambda pair: pair[1].result["value"])


def _own_findings(sections: Sequence[Section]) -> list[str]:
    found = [finding(each, row) for each in sections if each.has_baseline for row in each.others]
    return found if len(found) <= _MAX_FINDINGS else []


def _own_warnings(views: Sequence[View]) -> Iterator[str]:
    for view in views:
        place = f"With {view.section.condition}: " if view.section.condition else ""
        yield from (place + each for each in view.warnings)


def _named_by_condition(views: Sequence[View]) -> Iterator[Chart]:
    """Yield the comparisons' charts, with file names such as training-model.width-96."""
    used: set[str] = set()
    for index, view in enumerate(views, 1):
        # A path's last part says most, and LaTeX takes what follows a dot for the format.
        condition = re.sub(r"=\S*/", "=", view.section.condition)
        suffix = re.sub(r"[\W_]+", "-", f" {condition}")[:60].rstrip("-")
        suffix += f"-{index}" * (suffix.lower() in used)
        used.add(suffix.lower())
        for chart in [*view.charts, *view.breakdowns]:
            yield dataclasses.replace(chart, name=chart.name + suffix)
