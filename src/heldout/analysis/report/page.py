"""Gathers what the report shows, and writes the page and its figures. page.html has the wording."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from heldout.analysis.comparison import commands, notes, tables
from heldout.analysis.comparison.compare import Comparison, Row, compare_runs, seed_losses
from heldout.analysis.comparison.equal_terms import BITS_PER_BYTE, NATS_PER_TOKEN
from heldout.analysis.comparison.paper import labels
from heldout.analysis.comparison.scored_runs import load_scored_runs
from heldout.analysis.formatting import (
    Table,
    member_table,
    number,
    protocol_details_text,
    repeats_text,
    settings_text,
    source_results,
)
from heldout.analysis.report import charts, drawing, passages
from heldout.analysis.report.differences import MIN_PIECES, TextDifference
from heldout.analysis.report.drawing import MAX_SERIES, Palette
from heldout.options import CompareOptions
from heldout.runs.ledger import Ledger
from heldout.scoring import statistics
from heldout.scoring.scores import Scores, exp, mean_scores
from heldout.support import files
from heldout.support.errors import log, require
from heldout.support.terminal import heldout_command, printable

_MAX_FINDINGS = 6  # more are easier to read in the tables


def write_report(
    paths: Sequence[str | Path],
    path: Path,
    split: str | None = None,
    options: CompareOptions | None = None,
    figures: Path | None = None,
    *,
    names: Mapping[Path, str] | None = None,
    headline: Path | None = None,
) -> None:
    """Write one self-contained HTML page on these folders, and its charts into `figures`.

    The page begins with a study's findings, or a loop's ledger. It then explains the result of the
    run in `headline`, or else of the best row on the first text. `names` labels runs by folder.
    """
    _check_paths(path, figures)
    options = options or CompareOptions()
    loops = {each: ledger for each in paths if (ledger := Ledger(each)).attempts}
    folders = [loops[each].results if each in loops else each for each in paths]
    runs = load_scored_runs(folders, split, options.baseline)
    runs = [replace(each, arm=names[each.run.folder]) for each in runs] if names else runs
    study = (len(paths) == 1 and runs[0].study and runs[0].study.results()) or {}
    # A study's own sentences hold only for the comparison that it made.
    is_as_studied = not options.arguments() and study.get("split") == runs[0].split
    flags = [*options.arguments(), *(["--split", "test"] if split == "test" else [])]
    compared = compare_runs(runs, options)
    has_overview = len(compared) > 1 and compared[0].has_baseline
    sections = [Section(each, with_differences=not has_overview) for each in compared]
    comparisons = [section.comparison for section in sections]
    overview = charts.overview(comparisons, with_differences=has_overview)
    palette = Palette(row.name for each in comparisons for row in [each.reference, *each.rows])
    progress = [charts.attempts(each) for each in loops.values()]
    page = _template(palette).render(
        findings=study["findings"] if is_as_studied else _findings(comparisons),
        warnings=study.get("notes", []),
        loops=zip(loops.values(), progress, strict=True),
        overview=overview,
        headline=Headline(comparisons, headline),
        sections=sections,
        compare_command=runs[1:] and heldout_command("compare", *folders, *flags),
    )
    if figures:  # first, since they may be refused
        own = [  # with file names such as training-model-width-96
            replace(chart, name=charts.file_name(chart.name, each.comparison.condition))
            for each in sections
            for chart in [*each.charts, *each.breakdowns]
        ]
        drawing.write_files([*progress, *overview, *own], figures, palette)
        if comparisons[1:] and not any(each.name == charts.COMPUTE for each in overview):
            log.info("There is no %s: it needs unequal FLOPs on one text.", charts.COMPUTE)
    files.write(path, printable(page))


def _check_paths(page: Path, figures: Path | None) -> None:
    require(not page.is_dir(), f"{page} is a folder. Name a file, as in --out report.html.")
    # A name such as lr-0.01 has a suffix too, but it promises no format.
    is_html = page.suffix.lower() in (".html", ".htm") or not page.suffix[1:2].isalpha()
    suggestion = shlex.quote(str(page.parent / f"{page.name.partition('.')[0]}.html"))
    require(is_html, f"The report is HTML. Use --out {suggestion}. A browser can print it to PDF.")
    if page.is_file():
        with page.open("rb") as file:
            start = file.read(1000)
        require(
            not start or b"<title>heldout report: " in start,
            f"{page} is not a report of heldout's, so it stays. Name another file with --out.",
        )
    if figures:
        is_file = any(each.is_file() for each in (figures, *figures.parents))
        is_file |= figures == page or figures.suffix.lower() in (".pdf", ".svg", ".png", ".csv")
        require(not is_file, f"--figures takes a folder, and {figures} is not one.")


class Section:
    """What the page shows of one comparison. Its chart of differences may stand elsewhere."""

    def __init__(self, original: Comparison, with_differences: bool) -> None:
        labelled = zip(original.rows, labels(original), strict=True)
        rows = [replace(row, name=label) for row, label in labelled]
        self.comparison = comparison = replace(original, rows=rows)
        self.warnings, self.notes = notes.warnings(comparison), notes.remarks(comparison)
        self.losses = tables.loss_table(comparison)
        for cells, row in zip(self.losses.rows, rows, strict=False):  # jobs without a result follow
            cells[0] = _details(row, comparison)
        self.sources = tables.source_table(comparison) if comparison.differences else None
        self.costs = tables.cost_table(comparison)
        self.mixtures = list(_member_tables(comparison))
        drawn = [charts.differences([comparison])] if with_differences else []
        drawn += [each(comparison) for each in (charts.sources, charts.training, charts.position)]
        self.charts = [chart for chart in drawn if chart]

        self.changes: list[tuple[Row, passages.ChangeText]] = []  # where each change helps
        breakdowns, reference = {}, comparison.reference
        judged = [
            (r, d) for r, d in comparison.differences if not d.obstacle and math.isfinite(d.value)
        ]
        for row, difference in judged[:MAX_SERIES] if comparison.has_baseline else []:
            change, baseline = ([each.scores for each in side.runs] for side in (row, reference))
            wholes, per_byte = (row.losses, reference.losses), comparison.unit == BITS_PER_BYTE
            # One at a time, as it is as long as the text.
            split = TextDifference(change, baseline, wholes, per_byte, difference.paired_seeds)
            self.changes.append((row, passages.ChangeText(split)))
            breakdowns[row.name] = split.breakdowns()
        self.breakdowns = charts.breakdowns(comparison.unit, breakdowns)


def _member_tables(comparison: Comparison) -> Iterator[tuple[Row, Table]]:
    names = {each.name: row.name for row in comparison.rows for each in row.runs}
    for row in comparison.rows:
        if members := row.first.record.members:
            table = member_table(members, row.first.run.summary()["validation"]["loss"])
            cells = [[names.get(name, name), *rest] for name, *rest in table.rows]
            yield row, table._replace(rows=cells)


def _details(row: Row, comparison: Comparison) -> str:
    """Return what a row's label leaves out: its folder, its seeds and its settings."""
    typed = [settings_text({k: v}) for k, v in comparison.telling_settings(row).items()]
    parts = [
        "" if row.first.label in row.name else row.first.name,
        f"{len(row.runs)} seeds" if len(row.runs) > 1 else "",
        " ".join(each for each in typed if each not in (f"model={row.name}", *row.name.split())),
    ]
    return ", ".join(filter(None, parts))


def _findings(comparisons: Sequence[Comparison]) -> list[str]:
    """Say in a sentence how each change differs from the baseline."""
    found = []
    for comparison in (each for each in comparisons if each.has_baseline):
        baseline, place = comparison.reference, f" at {comparison.condition}" * bool(comparison.by)
        for row, difference in comparison.differences:
            subject = f"Compared with {baseline.name}{place}, {row.name}"
            if difference.obstacle or not math.isfinite(difference.value):
                found.append(f"{subject} cannot be judged ({difference.verdict}).")
                continue
            interval, cost = difference.interval, notes.cost_phrase(row, baseline)
            bounds = " (95% interval: {:+.4f} to {:+.4f})".format(*interval) if interval else ""
            found.append(
                f"{subject} changes the loss by {difference.value:+.4f} {comparison.unit}"
                f"{bounds}{', ' + cost if cost else ''}. Verdict: {difference.verdict}."
            )
    return found if len(found) <= _MAX_FINDINGS else []


class Headline:
    """The one model whose result the page explains: that in `folder`, or else the best."""

    def __init__(self, comparisons: Sequence[Comparison], folder: Path | None) -> None:
        rows = [(each, row) for each in comparisons for row in each.rows]
        named = [(each, row) for each, row in rows if row.first.run.folder == folder]
        alike = [pair for pair in rows if pair[0].scale == comparisons[0].scale]
        self.comparison, self.row = min(named or alike, key=lambda pair: pair[1].losses.mean)
        seeds = [each.scores for each in self.row.runs]
        parts = [each.by_source() for each in seeds]
        sources = {name: _summary(self.row, [each[name] for each in parts]) for name in parts[0]}
        self.summary = _summary(self.row, seeds) | {"sources": sources}
        self.sources = source_results(self.summary) if sources else None
        self.example = passages.worked_example(seeds[0])
        self.passages = passages.by_surprisal(mean_scores(seeds))
        writers = sorted(self.comparison.rows, key=lambda row: row is not self.row)[:MAX_SERIES]
        samples = [(row, row.first.run.samples().strip("\n")) for row in writers]
        self.samples = [(row, sample) for row, sample in samples if sample]


def _summary(row: Row, seeds: Sequence[Scores]) -> dict[str, Any]:
    """Return the metrics of the seeds' mean, with an interval that counts their spread."""
    summary = mean_scores(seeds).summary()
    if len(seeds) > 1:
        interval = statistics.mean_interval(seed_losses(row.runs, seeds, NATS_PER_TOKEN))
        summary["perplexity_ci95"] = interval and [exp(bound) for bound in interval]
    return summary


def _template(palette: Palette) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["finite"] = math.isfinite
    environment.globals.update(
        number=number,
        exp=exp,
        settings_text=settings_text,
        repeats_text=repeats_text,
        protocol_details_text=protocol_details_text,
        heldout_command=heldout_command,
        eval_command=commands.eval_command,
        train_command=commands.train_command,
        palette=palette,
        inline_svg=lambda chart: drawing.inline_svg(chart, palette),
        min_pieces=MIN_PIECES,
        max_series=MAX_SERIES,
    )
    return environment.get_template("page.html")
