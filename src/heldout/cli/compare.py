"""What `heldout compare` prints, and where `heldout report` writes."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path

from heldout.analysis.comparison import tables
from heldout.analysis.comparison.notes import failed_seeds
from heldout.analysis.comparison.ranking import (
    Comparison,
    as_json,
    load_with_baseline,
)
from heldout.analysis.formatting import settings_text
from heldout.cli import printing
from heldout.options import CompareOptions
from heldout.runs.study_folder import StudyFolder
from heldout.support.errors import log, require
from heldout.support.files import to_json

_HTML_SUFFIXES = (".html", ".htm")


def print_comparisons(
    comparisons: Sequence[Comparison], format: str | None, required: Sequence[str]
) -> None:
    """Print in this format, and exit with status 1 if a verdict is not among those `required`."""
    _require_possible_verdicts(comparisons[0], required)
    if format == "json":
        print(to_json(as_json(comparisons), indent=2))
    elif format == "markdown":
        print(tables.markdown(comparisons), end="")
    elif format:
        print({"csv": tables.csv_text, "latex": tables.latex}[format](comparisons), end="")
        for each in comparisons:
            for note in each.result["notes"]:
                log.info("%s%s", f"{settings_text(each.by)}: " if each.by else "", note)
    else:
        print_tables(comparisons)
    if required and (failures := _unmet(comparisons, required)):
        log.error("--require %s is not met:\n  %s", " or ".join(required), "\n  ".join(failures))
        raise SystemExit(1)


def print_tables(comparisons: Sequence[Comparison]) -> None:
    """Print each comparison's tables and notes for a terminal."""
    for comparison in comparisons:
        if comparison.by:
            printing.heading(settings_text(comparison.by))
        losses, *others = tables.all_tables(comparison.result)
        # Settings go below the name, to leave room for the numbers in a narrow terminal.
        rows = [
            [
                name + (f"\n  {settings}" if settings else ""),
                value,
                perplexity,
                difference.replace(" [", "\n["),
                verdict,
            ]
            for name, settings, value, perplexity, difference, verdict in losses.rows
        ]
        header = [losses.header[0], losses.header[2].replace(" per ", "/"), *losses.header[3:]]
        printing.table(header, rows, right=(1, 2, 3))
        for table in others:
            printing.say()
            printing.table(table.header, table.rows, right=table.numeric)
        printing.say()
        for note in [tables.caption(comparison), *comparison.result["notes"]]:
            printing.say(note)


def _require_possible_verdicts(comparison: Comparison, verdicts: Sequence[str]) -> None:
    """Check the comparison and not the flags, since a study's folder brings its own options."""
    require(
        comparison.baseline is not None or "better" not in verdicts,
        "--require better needs --baseline. Without one, each row is compared with the best.",
    )
    require(
        comparison.judge.min_effect is not None or "equivalent" not in verdicts,
        "--require equivalent needs --min-effect X, the largest difference that does not matter.",
    )


def _unmet(comparisons: Sequence[Comparison], verdicts: Sequence[str]) -> list[str]:
    """Describe each difference whose verdict is not among `verdicts`, or lacks a failed seed."""
    failures = []
    for each in comparisons:
        place = f" with {settings_text(each.by)}" if each.by else ""
        if not each.result["differences"]:
            failures.append(f"{each.result['runs'][0]['name']}{place}: nothing to compare it with")
        failures += [
            f"{difference['a']}{place}: {difference['verdict']}"
            for difference in each.result["differences"]
            if difference["verdict"] not in verdicts
        ]
        failures += failed_seeds(each.groups)
    return failures


def report(
    folders: Sequence[str],
    split: str | None,
    comparing: CompareOptions,
    out: str,
    charts: str | None,
) -> None:
    from heldout.analysis.report.page import write_report

    path, figures = _page_path(out), _figures_folder(charts)
    require(path != figures, f"--out and --figures both name {path}. Give each its own name.")
    runs = load_with_baseline(folders, split, comparing)
    study = (StudyFolder(folders[0]).results() if len(folders) == 1 else None) or {}
    # A study's own sentences hold only for the comparison that it made.
    is_as_studied = not comparing.arguments() and study.get("split") == runs[0].split
    findings = study["findings"] if is_as_studied else []
    write_report(runs, path, comparing, figures, findings, warnings=study.get("notes", []))
    for written in filter(None, (path, figures)):
        printing.say(str(written))


def _page_path(out: str) -> Path:
    path = Path(out or "report.html").expanduser()
    require(not path.is_dir(), f"{path} is a folder. Name a file, such as {path / 'report.html'}.")
    # A name such as lr-0.01 has a suffix too, but it promises no format.
    names_a_format = path.suffix[1:].isalpha() or any(mimetypes.guess_type(path.name))
    inner = path.with_suffix("")  # page.html for page.html.gz
    page = inner if inner.suffix.lower() in _HTML_SUFFIXES else path.with_suffix(".html")
    require(
        path.suffix.lower() in _HTML_SUFFIXES or not names_a_format,
        f"The report is an HTML page, and not a {path.suffix} file. Use --out "
        f"{page}. A browser can print that page to PDF, and --figures DIR writes its charts.",
    )
    return path


def _figures_folder(name: str | None) -> Path | None:
    if name is None:
        return None
    folder = Path(name).expanduser()
    is_file = any(each.is_file() for each in (folder, *folder.parents))
    is_file |= folder.suffix.lower() in (".pdf", ".svg", ".png", ".csv")
    require(
        name and not is_file,
        f"--figures takes a folder, in which each chart gets its own files, and {name!r} is not "
        "one. Use, for example, --figures figures.",
    )
    return folder
