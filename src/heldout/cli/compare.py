"""`heldout compare` and `heldout report`."""

import argparse
import csv
import re
import sys
from pathlib import Path
from typing import Any

from heldout.analysis.comparison import compare_runs
from heldout.analysis.formatting import comparison_header, comparison_rows, settings_text
from heldout.analysis.scored_runs import load_scored_runs
from heldout.cli import printing
from heldout.cli.spreadsheet import inert
from heldout.support.errors import log, require
from heldout.support.files import to_json
from heldout.support.terminal import printable


def run(options: argparse.Namespace) -> None:
    comparison = compare_runs(options.runs, options.split)
    if options.format == "json":
        print(to_json(comparison, indent=2))
    else:
        {None: _table, "csv": _csv, "markdown": _markdown}[options.format](comparison)


def report(options: argparse.Namespace) -> None:
    from heldout.analysis.report.page import write_report

    path = Path(options.out or "report.html").expanduser()
    require(not path.is_dir(), f"{path} is a folder. Name a file, such as {path / 'report.html'}.")
    write_report(load_scored_runs(options.runs, options.split), path)
    printing.say(str(path))


def _table(comparison: dict[str, Any]) -> None:
    # Settings go below the name, to leave the figures room in a narrow terminal.
    header = comparison_header(comparison)
    rows = [
        [
            name + (f"\n  {settings}" if settings else ""),
            value,
            perplexity,
            gap.replace(" [", "\n["),
            verdict,
        ]
        for name, settings, value, perplexity, gap, verdict in comparison_rows(comparison)
    ]
    printing.table([header[0], header[2].replace(" per ", "/"), *header[3:]], rows, right=(1, 2, 3))
    for note in comparison["notes"]:
        printing.say(note)


def _markdown(comparison: dict[str, Any]) -> None:
    def escaped(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(cell).replace("\n", " "))

    header = comparison_header(comparison)
    rows = [[*map(escaped, row[:2]), *row[2:]] for row in comparison_rows(comparison)]
    for row in [header, ["---", "---", "---:", "---:", "---:", "---"], *rows]:
        print(f"| {' | '.join(row)} |")
    for note in comparison["notes"]:
        print(f"\n{note}")


def _csv(comparison: dict[str, Any]) -> None:
    def shown(cell: Any) -> Any:
        return inert(printable(cell)) if isinstance(cell, str) else cell

    figures = ["value", "spread", "loss", "perplexity", "bits_per_byte"]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        [
            "name",
            "runs",
            "settings",
            "unit",
            *figures,
            "difference",
            "ci95_low",
            "ci95_high",
            "significant",
            "verdict",
        ]
    )
    gaps: list[dict[str, Any]] = [{}, *comparison["differences"]]
    for run, gap in zip(comparison["runs"], gaps, strict=True):
        row = [run["name"], len(run["members"]), settings_text(run["settings"]), comparison["unit"]]
        row += [
            *(run[key] for key in figures),
            gap.get("difference"),
            *(gap.get("ci95") or [None] * 2),
        ]
        writer.writerow(
            map(shown, [*row, gap.get("significant"), gap.get("verdict", "lowest loss")])
        )
    for note in comparison["notes"]:
        log.info("%s", note)
