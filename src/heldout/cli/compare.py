"""What `heldout compare` prints."""

import re
from collections.abc import Sequence

from heldout.analysis.comparison import paper, tables
from heldout.analysis.comparison.compare import Comparison
from heldout.analysis.comparison.notes import all_notes, unmet
from heldout.cli import printing
from heldout.support.errors import log

# To leave room for the names, an interval goes below its difference, and a class below its key.
_BREAKS = re.compile(r"(?<=\d) (?=\[[-+]\d)|(?<=\._target_=)")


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
        print({"csv": tables.csv_text, "latex": paper.latex}[format](comparisons), end="")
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
        for header, rows, numeric in tables.all_tables(comparison):
            cells = [
                [_BREAKS.sub(lambda at: "\n" if at[0] else "\n    ", e) for e in row]
                for row in rows
            ]
            printing.table(header, cells, numeric)
            printing.say()
        for note in [tables.caption(comparison), *all_notes(comparison)]:
            printing.say(note)
