"""Puts the report together, and writes the page and its figures."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from heldout.analysis import commands
from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.ranking import compare_all
from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.analysis.formatting import number, protocol_details_text, settings_text
from heldout.analysis.report import charts, drawing
from heldout.analysis.report.differences import MIN_PIECES
from heldout.analysis.report.drawing import Chart
from heldout.analysis.report.headline import headline_of
from heldout.analysis.report.rows import Row, Section, sections_of
from heldout.analysis.report.views import View, finding, view_of
from heldout.support import files
from heldout.support.terminal import printable

_MAX_FINDINGS = 6  # more are easier to read in the tables


def write_report(
    runs: Sequence[ScoredRun],
    path: Path,
    options: CompareOptions | None = None,
    figures: Path | None = None,
    findings: Sequence[str] = (),
    *,
    headline: ScoredRun | None = None,
) -> None:
    """Write one self-contained HTML page, and its charts into the folder `figures`.

    The page opens with the sentences in `findings`. It then explains the result of `headline`,
    which by default is the best row of the first comparison.
    """
    options = options or CompareOptions()
    sections = sections_of(compare_all(runs, options), options)
    has_overview = len(sections) > 1 and options.baseline is not None
    views = [view_of(section, with_differences=not has_overview) for section in sections]
    overview = charts.across(sections) if has_overview else []
    overview += charts.compute(sections, options)
    section, row = _headline_row(sections, headline)
    arguments = [*(each.name for each in runs), *_flags(runs, sections, options)]
    page = _template().render(
        title=", ".join(dict.fromkeys(each.comparison.result["data"] for each in sections)),
        findings=findings or _own_findings(sections),
        warnings=[
            f"With {view.section.condition}: {each}" if view.section.condition else each
            for view in views
            for each in view.warnings
        ],
        overview=overview,
        headline=headline_of(section, row),
        views=views,
        samples=[
            (each, sample)
            for each in [row, *(r for r in section.rows if r is not row)][: drawing.MAX_SERIES]
            if (sample := each.group[0].run.samples().strip("\n"))
        ],
        min_pieces=MIN_PIECES,
        compare_command=len(runs) > 1 and commands.heldout_command("compare", *arguments),
        runs=[_details(r, each) for s in sections for r in s.rows for each in r.group],
    )
    files.write(path, printable(page))
    if figures:
        for chart in [*overview, *_named_by_condition(views)]:
            drawing.write_files(chart, figures)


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
    return next(named, rows[0])


def _own_findings(sections: Sequence[Section]) -> list[str]:
    found = [finding(each, row) for each in sections if each.has_baseline for row in each.others]
    return found if len(found) <= _MAX_FINDINGS else []


def _flags(
    runs: Sequence[ScoredRun], sections: Sequence[Section], options: CompareOptions
) -> list[str]:
    """Return the flags with which `compare` gives the report's tables."""
    if any(each.arm and each.arm == options.baseline for each in runs):
        # The command line knows no arms, and finds the other comparisons' baselines from this one.
        options = dataclasses.replace(options, baseline=sections[0].reference.group[0].name)
    is_test = sections[0].comparison.result["split"] == "test"
    return [*options.arguments(), *(["--split", "test"] if is_test else [])]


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


def _details(row: Row, scored_run: ScoredRun) -> dict[str, Any]:
    run, protocol = scored_run.run, scored_run.scores.protocol
    window = ["--window", str(protocol.window), "--stride", str(protocol.stride)]
    options = window if protocol.window and not run.is_evaluation else []
    to_reproduce = [scored_run.eval_command(options)]
    if train_command := commands.train_command(run):
        to_reproduce.append(train_command)
    return {
        "row": row,
        "name": scored_run.name,
        "settings": settings_text(row.result["settings"]),
        "protocol": protocol,
        "conditions": protocol_details_text(protocol.to_dict()),
        "commands": to_reproduce,
        "resumed": train_command and scored_run.settings.get("resumed"),
    }
