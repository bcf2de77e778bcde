"""What `heldout compare` prints."""

import textwrap
from collections.abc import Sequence

from heldout.analysis.comparison import tables
from heldout.analysis.comparison.compare import Comparison
from heldout.analysis.comparison.notes import all_notes, unmet
from heldout.cli import printing
from heldout.support.errors import log


def print_comparisons(
    comparisons: Sequence[Comparison], format: str | None, required: Sequence[str]
) -> None:
    """Print in this format, and exit with status 1 if a verdict is not among those `required`."""
    failures = unmet(comparisons, required)
    if format == "json":
        printing.as_json(tables.as_json(comparisons))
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
        rows = []
        for name, settings, value, perplexity, difference, verdict in losses.rows:
            lines = textwrap.wrap(settings, 60, break_long_words=False, break_on_hyphens=False)
            label = "\n  ".join([name, *lines])
            rows.append([label, value, perplexity, difference.replace(" [", "\n["), verdict])
        header = [losses.header[0], losses.header[2].replace(" per ", "/"), *losses.header[3:]]
        printing.table(header, rows, right=(1, 2, 3))
        for table in others:
            printing.say()
            printing.table(*table)
        printing.say()
        for note in [tables.caption(comparison), *all_notes(comparison)]:
            printing.say(note)
