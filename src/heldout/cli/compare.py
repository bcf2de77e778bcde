"""The command `heldout compare`."""

import argparse
from collections.abc import Sequence

from heldout.analysis.comparison import tables
from heldout.analysis.comparison.notes import failed_seeds
from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.ranking import Comparison, as_json, compare_folders
from heldout.analysis.formatting import settings_text
from heldout.cli import printing
from heldout.support.errors import log, require
from heldout.support.files import to_json


def run(options: argparse.Namespace) -> None:
    comparisons = compare_folders(options.runs, options.split, comparison_options(options))
    _require_possible_verdicts(comparisons[0], options.require)
    if options.format == "json":
        print(to_json(as_json(comparisons), indent=2))
    elif options.format == "markdown":
        print(tables.markdown(comparisons), end="")
    elif options.format:
        print({"csv": tables.csv_text, "latex": tables.latex}[options.format](comparisons), end="")
        for each in comparisons:
            for note in each.result["notes"]:
                log.info("%s%s", f"{settings_text(each.by)}: " if each.by else "", note)
    else:
        print_tables(comparisons)
    if options.require and (failures := _unmet(comparisons, options.require)):
        log.error(
            "--require %s is not met:\n  %s", " or ".join(options.require), "\n  ".join(failures)
        )
        raise SystemExit(1)


def comparison_options(options: argparse.Namespace) -> CompareOptions:
    return CompareOptions(options.baseline, options.by, options.best_of, options.min_effect)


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
