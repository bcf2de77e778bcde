"""The commands `heldout compare` and `heldout report`."""

import argparse
import csv
import mimetypes
import re
import sys
from pathlib import Path
from typing import Any

from heldout.analysis.comparison.ranking import compare_runs
from heldout.analysis.comparison.scored_runs import load_scored_runs
from heldout.analysis.formatting import (
    comparison_header,
    comparison_rows,
    scored_text_name,
    settings_text,
)
from heldout.cli import printing
from heldout.cli.spreadsheet import escape_formula
from heldout.support.errors import log, require
from heldout.support.files import to_json
from heldout.support.terminal import printable

_HTML_SUFFIXES = (".html", ".htm")
_CSV_METRICS = ("value", "spread", "loss", "perplexity", "bits_per_byte")
_CSV_HEADER = (
    *("name", "runs", "settings", "unit", *_CSV_METRICS),
    *("difference", "ci95_low", "ci95_high", "significant", "verdict", "split"),
)


def run(options: argparse.Namespace) -> None:
    comparison = compare_runs(options.runs, options.split)
    if options.format == "json":
        print(to_json(comparison, indent=2))
    else:
        printers = {None: _print_table, "csv": _print_csv, "markdown": _print_markdown}
        printers[options.format](comparison)


def report(options: argparse.Namespace) -> None:
    from heldout.analysis.report.page import write_report

    path = Path(options.out or "report.html").expanduser()
    require(not path.is_dir(), f"{path} is a folder. Name a file, such as {path / 'report.html'}.")
    # A name such as lr-0.01 has a suffix too, but it promises no format.
    names_a_format = path.suffix[1:].isalpha() or any(mimetypes.guess_type(path.name))
    inner = path.with_suffix("")  # page.html for page.html.gz
    page = inner if inner.suffix.lower() in _HTML_SUFFIXES else path.with_suffix(".html")
    require(
        path.suffix.lower() in _HTML_SUFFIXES or not names_a_format,
        f"The report is an HTML page, and not a {path.suffix} file. Use --out "
        f"{page}. A browser can print that page to PDF.",
    )
    write_report(load_scored_runs(options.runs, options.split), path)
    printing.say(str(path))


def _caption(comparison: dict[str, Any]) -> str:
    return f"Scored on {scored_text_name(comparison)}."


def _print_table(comparison: dict[str, Any]) -> None:
    # Settings go below the name, to leave room for the numbers in a narrow terminal.
    header = comparison_header(comparison)
    rows = [
        [
            name + (f"\n  {settings}" if settings else ""),
            value,
            perplexity,
            difference.replace(" [", "\n["),
            verdict,
        ]
        for name, settings, value, perplexity, difference, verdict in comparison_rows(comparison)
    ]
    printing.table([header[0], header[2].replace(" per ", "/"), *header[3:]], rows, right=(1, 2, 3))
    for note in [_caption(comparison), *comparison["notes"]]:
        printing.say(note)


def _print_markdown(comparison: dict[str, Any]) -> None:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text).replace("\n", " "))

    header = comparison_header(comparison)
    rows = [[*map(escaped, row[:2]), *row[2:]] for row in comparison_rows(comparison)]
    for row in [header, ["---", "---", "---:", "---:", "---:", "---"], *rows]:
        print(f"| {' | '.join(row)} |")
    for note in [_caption(comparison), *comparison["notes"]]:
        # A note holds the user's names, and at the odd indices its commands as code spans.
        parts = re.split(r"(`[^`\n]+`)", note)
        print("\n" + "".join((printable if i % 2 else escaped)(p) for i, p in enumerate(parts)))


def _print_csv(comparison: dict[str, Any]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_CSV_HEADER)
    differences: list[dict[str, Any]] = [{}, *comparison["differences"]]
    for row, difference in zip(comparison["runs"], differences, strict=True):
        cells = [
            *(row["name"], len(row["members"]), settings_text(row["settings"]), comparison["unit"]),
            *(row[key] for key in _CSV_METRICS),
            *(difference.get("difference"), *(difference.get("ci95") or [None, None])),
            *(difference.get("significant"), difference.get("verdict", "lowest loss")),
            comparison["split"],
        ]
        writer.writerow(
            escape_formula(printable(cell)) if isinstance(cell, str) else cell for cell in cells
        )
    for note in comparison["notes"]:
        log.info("%s", note)
