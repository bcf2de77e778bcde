"""Gathers what the report shows, and writes the page and its figures. page.html has the wording."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import jinja2

from heldout.analysis import commands
from heldout.analysis.comparison import notes, tables
from heldout.analysis.comparison.compare import Comparison, Row, compare_runs, seed_losses
from heldout.analysis.comparison.equal_terms import BITS_PER_BYTE, NATS_PER_TOKEN
from heldout.analysis.comparison.scored_runs import ScoredRun, load_scored_runs
from heldout.analysis.formatting import (
    Table,
    member_table,
    number,
    protocol_details_text,
    settings_text,
    source_results,
)
from heldout.analysis.report import charts, drawing, passages
from heldout.analysis.report.differences import MIN_PIECES, TextDifference
from heldout.analysis.report.drawing import MAX_SERIES, Chart, Palette
from heldout.options import CompareOptions
from heldout.scoring import statistics
from heldout.scoring.scores import Scores, exp, mean_scores
from heldout.support import files
from heldout.support.errors import log
from heldout.support.terminal import printable

_MAX_FINDINGS = 6  # more are easier to read in the tables
_MAX_LABEL = 48
_RUNNING = " (running)"  # ends the label of a job that is still training


def report_folders(
    paths: Sequence[str | Path],
    split: str | None,
    options: CompareOptions,
    path: Path,
    figures: Path | None = None,
) -> None:
    """Write the report on these folders. That of one study begins with the study's findings."""
    runs = load_scored_runs(paths, split, options.baseline)
    study = (len(paths) == 1 and runs[0].study and runs[0].study.results()) or {}
    # A study's own sentences hold only for the comparison that it made.
    is_as_studied = not options.arguments() and study.get("split") == runs[0].split
    findings = study["findings"] if is_as_studied else []
    write_report(runs, path, options, figures, findings, warnings=study.get("notes", []))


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
    compared = compare_runs(runs, options)
    has_overview = len(compared) > 1 and compared[0].has_baseline
    sections = [_section(each, with_differences=not has_overview) for each in compared]
    comparisons = [section.comparison for section in sections]
    overview = charts.differences_across(comparisons) if has_overview else []
    overview += charts.loss_against_compute(comparisons)
    palette = Palette(row.name for each in comparisons for row in [each.reference, *each.rows])
    page = _template(palette).render(
        findings=findings or _findings(comparisons),
        warnings=warnings,
        overview=overview,
        headline=_headline(comparisons, headline),
        sections=sections,
        compare_command=_compare_command(runs, options),
    )
    files.write(path, printable(page))
    if figures:
        _write_figures([*overview, *_named_by_condition(sections)], figures, palette)


@dataclass(frozen=True)
class Section:
    """What the page shows of one comparison."""

    comparison: Comparison  # with each row named by its label
    warnings: list[str]
    notes: list[str]
    losses: Table
    sources: Table | None
    costs: Table | None
    mixtures: list[tuple[Row, Table]]
    charts: list[Chart]
    # Where each change helps. A change whose difference cannot be split over the text has None.
    changes: list[tuple[Row, passages.ChangeText | None]]
    breakdowns: list[Chart]


def _section(original: Comparison, with_differences: bool) -> Section:
    """Gather a comparison's part of the page. Its chart of differences may stand elsewhere."""
    labels = _labels(original)
    comparison = original.renamed(labels)
    own_charts = [
        charts.differences([comparison]) if with_differences else None,
        charts.sources(comparison),
        charts.training(comparison),
        charts.position(comparison),
    ]
    changes, breakdowns = [], []
    for row, difference in _text_differences(comparison):
        changes.append((row, passages.change_text(difference) if difference else None))
        breakdowns += [(row, difference.breakdowns())] if difference else []
    losses = tables.loss_table(comparison)
    cells = [
        [_details(row, label), *own[2:]]
        for row, label, own in zip(original.rows, labels, losses.rows, strict=True)
    ]
    return Section(
        comparison=comparison,
        warnings=notes.warnings(original.renamed([e.removesuffix(_RUNNING) for e in labels])),
        notes=notes.remarks(original),
        losses=Table(["run", *losses.header[2:]], cells, [i - 1 for i in losses.numeric]),
        sources=tables.source_table(comparison) if comparison.differences else None,
        costs=tables.cost_table(comparison),
        mixtures=list(_member_tables(comparison)),
        charts=[chart for chart in own_charts if chart],
        changes=changes,
        breakdowns=charts.breakdowns(comparison, breakdowns),
    )


def _text_differences(comparison: Comparison) -> Iterator[tuple[Row, TextDifference | None]]:
    """Yield one change at a time, since each holds arrays as long as the text."""
    baseline = comparison.reference
    for row, difference in comparison.differences[:MAX_SERIES] if comparison.has_baseline else []:
        split = TextDifference.between(
            [each.scores for each in row.runs],
            [each.scores for each in baseline.runs],
            (row.losses, baseline.losses),
            per_byte=comparison.unit == BITS_PER_BYTE,
            paired=difference.paired_seeds,
        )
        yield row, split


def _member_tables(comparison: Comparison) -> Iterator[tuple[Row, Table]]:
    labels = {each.name: row.name for row in comparison.rows for each in row.runs}
    for row in comparison.rows:
        if members := row.first.record.members:
            table = member_table(members, row.first.run.summary()["validation"]["loss"])
            cells = [[labels.get(name, name), *rest] for name, *rest in table.rows]
            yield row, table._replace(rows=cells)


def _labels(comparison: Comparison) -> list[str]:
    """Name each row by its arm, else by its settings if its folder says little, else by that."""
    folders = _shortened([row.first.run.folder for row in comparison.rows])
    labels = []
    for row, folder in zip(comparison.rows, folders, strict=True):
        settings, tuned = charts.without_hashes(row.settings), comparison.options.best_of
        text = settings_text({key: value for key, value in settings.items() if key not in tuned})
        if not text and comparison.has_baseline and row is comparison.reference:
            text = "baseline"
        is_from_sweep = len(row.runs) > 1 or row.first.run.folder.name.isdigit()
        label = row.first.arm or (text if is_from_sweep and 0 < len(text) <= _MAX_LABEL else folder)
        labels.append(label + _RUNNING if row.first.progress else label)
    counts = Counter(labels)
    return [
        label if counts[label] == 1 or label == folder else f"{label} ({folder})"
        for label, folder in zip(labels, folders, strict=True)
    ]


def _shortened(folders: Sequence[Path]) -> list[str]:
    """Leave out the start that the paths share, if they are too long for a legend."""
    if max(len(str(each)) for each in folders) <= _MAX_LABEL * 2 // 3:
        return list(map(str, folders))
    # A sweep's job keeps the sweep's name, since its own is only a number.
    parents = [each.parts[: -2 if each.name.isdigit() else -1] for each in folders]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))))
    return [str(Path(*each.parts[shared:])) for each in folders]


def _details(row: Row, label: str) -> str:
    """Return what a label leaves out: the name that notes use, the seeds and the settings."""
    settings = charts.without_hashes(row.settings)
    if settings.get("model") == label:
        del settings["model"]
    typed = (settings_text({key: value}) for key, value in settings.items())
    parts = [
        row.name if row.name not in label else "",
        f"{len(row.runs)} seeds" if len(row.runs) > 1 else "",
        " ".join(each for each in typed if f" {each} " not in f" {label} "),
    ]
    return ", ".join(filter(None, parts))


def _findings(comparisons: Sequence[Comparison]) -> list[str]:
    """Say in a sentence how each change differs from the baseline."""
    found = []
    for comparison in (each for each in comparisons if each.has_baseline):
        baseline, place = comparison.reference, f" at {comparison.condition}" * bool(comparison.by)
        for row, difference in comparison.differences:
            subject = f"Compared with {baseline.name}{place}, {row.name}"
            if not math.isfinite(difference.value):
                found.append(f"{subject} cannot be judged, because a loss is infinite.")
                continue
            interval, cost = difference.interval, notes.cost_phrase(row, baseline)
            bounds = " (95% interval: {:+.4f} to {:+.4f})".format(*interval) if interval else ""
            found.append(
                f"{subject} changes the loss by {difference.value:+.4f} {comparison.unit}"
                f"{bounds}{', ' + cost if cost else ''}. Verdict: {difference.verdict}."
            )
    return found if len(found) <= _MAX_FINDINGS else []


@dataclass(frozen=True)
class Headline:
    """The one model whose result the page explains."""

    comparison: Comparison
    row: Row
    summary: dict[str, Any]  # the metrics of the mean over the seeds
    sources: Table | None
    example: passages.WorkedExample | None
    opening: passages.Passage
    surprising: list[passages.Passage]
    samples: list[tuple[Row, str]]  # what it and the other models wrote


def _headline(comparisons: Sequence[Comparison], run: ScoredRun | None) -> Headline:
    rows = [(each, row) for each in comparisons for row in each.rows]
    named = [pair for pair in rows if run and run.name in (each.name for each in pair[1].runs)]
    comparable = [pair for pair in rows if charts.scale(pair[0]) == charts.scale(comparisons[0])]
    comparison, row = min(named or comparable, key=lambda pair: pair[1].losses.mean)
    seeds = [each.scores for each in row.runs]
    summary, parts = _summary(row, seeds), [each.by_source() for each in seeds]
    summary["sources"] = {name: _summary(row, [each[name] for each in parts]) for name in parts[0]}
    scores = mean_scores(seeds)
    writers = sorted(comparison.rows, key=lambda each: each is not row)[:MAX_SERIES]
    samples = [(each, each.first.run.samples().strip("\n")) for each in writers]
    return Headline(
        comparison=comparison,
        row=row,
        summary=summary,
        sources=source_results(summary) if summary["sources"] else None,
        example=passages.worked_example(seeds[0]),
        opening=passages.opening(scores),
        surprising=passages.most_surprising(scores),
        samples=[(each, sample) for each, sample in samples if sample],
    )


def _summary(row: Row, seeds: Sequence[Scores]) -> dict[str, Any]:
    """Return the metrics of the seeds' mean, with an interval that counts their spread."""
    summary = mean_scores(seeds).summary()
    if len(seeds) > 1:
        interval = statistics.mean_interval(seed_losses(row.runs, seeds, NATS_PER_TOKEN))
        summary["perplexity_ci95"] = interval and [exp(bound) for bound in interval]
    return summary


def _compare_command(runs: Sequence[ScoredRun], options: CompareOptions) -> str | None:
    """Return the command that prints the report's tables."""
    if len(runs) < 2:
        return None
    split = ["--split", "test"] if any(each.split == "test" for each in runs) else []
    # Only a study's folder knows its arms and conditions.
    names = dict.fromkeys(str(each.study.path) if each.study else each.name for each in runs)
    return commands.heldout_command("compare", *names, *options.arguments(), *split)


def _eval_command(scored: ScoredRun) -> str | None:
    """Return the command that gives this run's result again."""
    window, stride = scored.window_and_stride
    has_options = window and not scored.run.is_evaluation
    options = ["--window", str(window), "--stride", str(stride)] if has_options else []
    return None if scored.progress else scored.eval_command(options)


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
        settings_text=settings_text,
        protocol_details_text=protocol_details_text,
        eval_command=_eval_command,
        train_command=commands.train_command,
        colour=palette.colour,
        inline_svg=lambda chart: drawing.inline_svg(chart, palette),
        min_pieces=MIN_PIECES,
        max_series=MAX_SERIES,
    )
    return environment.get_template("page.html")


def _named_by_condition(sections: Sequence[Section]) -> Iterator[Chart]:
    """Yield the comparisons' charts, with file names such as training-model-width-96."""
    used: set[str] = set()
    for index, section in enumerate(sections, 1):
        # A path's last part says most, and LaTeX takes what follows a dot for the format.
        condition = re.sub(r"=\S*/", "=", section.comparison.condition)
        suffix = re.sub(r"[\W_]+", "-", f" {condition}")[:60].rstrip("-")
        suffix += f"-{index}" if suffix.lower() in used else ""
        used.add(suffix.lower())
        for chart in [*section.charts, *section.breakdowns]:
            yield dataclasses.replace(chart, name=chart.name + suffix)


def _write_figures(all_charts: Sequence[Chart], folder: Path, palette: Palette) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for chart in all_charts:
        drawing.write_files(chart, folder, palette)
    if not all_charts:
        log.warning("There are no charts for %s. A chart needs a net, or two models.", folder)
    if missing := drawing.missing_characters(all_charts):
        log.warning(
            "The PDF files show boxes for %s, which their font lacks. Use the SVG files.", missing
        )
