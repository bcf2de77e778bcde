"""Turns the rows of a CSV file or a worksheet into dictionaries, keyed by the header's names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from heldout.data.files.options import option
from heldout.data.tables.headers import Cells, TableLayout, count_filled
from heldout.support.errors import log, require

Row = Mapping[str, Any]
# A row, after the place where it begins in its file, such as "line 7".
LocatedRow = tuple[str, Row]

# A column with no name in the header is called this, followed by its number.
UNNAMED_PREFIX = "unnamed "


def rows_below_header(
    rows: Iterator[tuple[str, Cells]], layout: TableLayout, name: str
) -> Iterator[LocatedRow]:
    """Yields the records of a table. A blank line is skipped, but a row of empty cells is kept."""
    top_rows = [row for _, row in islice(rows, layout.header_index + 1)]
    if titles := sum(bool(count_filled(row)) for row in top_rows[:-1]):
        log.info("%s: left out %d row(s) above the header.", name, titles)
    header = top_rows[-1] if top_rows else None
    columns = _column_names(layout.names if header is None else header, name)
    _warn_of_second_header(layout, name)
    width = len(columns)
    for place, row in rows:
        if width > 1 and row == header:  # files that were joined with `cat`
            log.info("%s: left out %s, which repeats the header.", name, place)
            continue
        if len(row) != width:
            if len(row) < 2 and not count_filled(row):
                continue
            require(
                not count_filled(row[width:]),
                f"{name}: {place} has {len(row)} cells and the header has {width}. Put text that "
                f"holds {layout.delimiter!r} in double quotes.",
            )
            row = [*row, *[""] * width][:width]
        yield place, dict(zip(columns, row, strict=True))


def _column_names(header: Cells, name: str) -> list[str]:
    names = [cell.strip() for cell in header]
    repeated = [each for each, count in Counter(names).items() if each and count > 1]
    require(not repeated, f"{name} has two columns named {repeated}. Rename one.")
    return [each or f"{UNNAMED_PREFIX}{number}" for number, each in enumerate(names, 1)]


def _warn_of_second_header(layout: TableLayout, name: str) -> None:
    if layout.header_index < 0 or not layout.body or layout.names_a_numeric_column:
        return
    next_row = TableLayout(layout.delimiter, layout.rows, layout.header_index + 1)
    if next_row.names_a_numeric_column:
        log.warning(
            "%s: row %d looks like a second header, and is read as a record. If it is one, add %s.",
            *(name, next_row.header_index + 1, option(header_row=next_row.header_index + 1)),
        )
