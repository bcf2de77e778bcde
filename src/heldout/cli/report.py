"""The command `heldout report`."""

import argparse
import mimetypes
from pathlib import Path

from heldout.analysis.comparison.ranking import load_with_baseline
from heldout.analysis.report.page import write_report
from heldout.cli import printing
from heldout.cli.compare import comparison_options
from heldout.runs.study_folder import StudyFolder
from heldout.support.errors import require

_HTML_SUFFIXES = (".html", ".htm")


def run(options: argparse.Namespace) -> None:
    path, figures = _page_path(options.out), _figures_folder(options.figures)
    require(path != figures, f"--out and --figures both name {path}. Give each its own name.")
    comparing = comparison_options(options)
    runs = load_with_baseline(options.runs, options.split, comparing)
    study = (StudyFolder(options.runs[0]).results() if len(options.runs) == 1 else None) or {}
    # A study's own sentences hold only for the comparison that it made.
    is_as_studied = not comparing.arguments() and study.get("split") == runs[0].split
    findings = study["findings"] if is_as_studied else []
    write_report(runs, path, comparing, figures, findings, warnings=study.get("notes", []))
    for written in filter(None, (path, figures)):
        printing.say(str(written))


def _page_path(out: str | None) -> Path:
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
