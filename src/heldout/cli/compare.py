"""What `heldout compare` prints, and where `heldout report` writes."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path

from heldout.analysis.comparison import tables
from heldout.analysis.comparison.compare import Comparison
from heldout.analysis.comparison.notes import all_notes, unmet
from heldout.cli import printing
from heldout.support.errors import log, require
from heldout.support.files import to_json

_HTML_SUFFIXES = (".html", ".htm")


def print_comparisons(
    comparisons: Sequence[Comparison], format: str | None, required: Sequence[str]
) -> None:
    """Print in this format, and exit with status 1 if a verdict is not among those `required`."""
    failures = unmet(comparisons, required)
    if format == "json":
        print(to_json(tables.as_json(comparisons), indent=2))
    elif format == "markdown":
        print(tables.markdown(comparisons), end="")
    elif format:
        print({"csv": tables.csv_text, "latex": tables.latex}[format](comparisons), end="")
        for each in comparisons:
            for note in all_notes(each):
                log.info("%s%s", f"{each.condition}: " if each.by else "", note)
    else:
        print_tables(comparisons)
    if failures:
        log.error("--require %s is not met:\n  %s", " or ".join(required), "\n  ".join(failures))
        raise SystemExit(1)


def print_tables(comparisons: Sequence[Comparison]) -> None:
    """Print each comparison's tables and notes for a terminal."""
    for comparison in comparisons:
        if comparison.by:
            printing.heading(comparison.condition)
        losses, *others = tables.all_tables(comparison)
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
            printing.table(*table)
        printing.say()
        for note in [tables.caption(comparison), *all_notes(comparison)]:
            printing.say(note)


def report_paths(out: str, figures: str | None) -> tuple[Path, Path | None]:
    """Return the page and the folder of charts, after checking that they can be that."""
    page, folder = _page_path(out), _figures_folder(figures)
    require(page != folder, f"--out and --figures both name {page}. Give each its own name.")
    return page, folder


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
