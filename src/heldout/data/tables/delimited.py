"""Reads the rows of CSV and TSV files."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from heldout.data.files import text
from heldout.data.files.options import ONE_COLUMN, ReadOptions, option
from heldout.data.tables.headers import SAMPLE_ROWS, Cells, TableLayout, count_filled, find_layout
from heldout.data.tables.rows import LocatedRow, rows_below_header
from heldout.support.errors import HeldoutError, log

_USUAL_DELIMITERS = (",", ";", "\t", "|", ONE_COLUMN)
# The csv module needs a delimiter even for one column. No decoded text holds a lone surrogate.
_IMPOSSIBLE_DELIMITER = "\ud800"


def is_quoted_tsv(read_lines: Callable[[], Iterator[str]]) -> bool:
    """Returns whether a TSV file quotes its cells as CSV does, which spreadsheets' files do.

    In other TSV files a quotation mark is ordinary text.
    """
    csv.field_size_limit(text.MAX_RECORD_CHARACTERS)
    try:
        rows = sum(map(bool, csv.reader(read_lines(), delimiter="\t", strict=True)))
    except csv.Error:
        return False
    tab_counts = Counter(line.count("\t") for line in read_lines() if line != "\n")
    # If every line is a whole row, quotation marks that seem to join lines are a coincidence.
    return not (len(tab_counts) == 1 and 0 not in tab_counts and rows < tab_counts.total())


def delimited_rows(
    lines: Iterator[str], name: str, options: ReadOptions, uses_quotes: Callable[[], bool]
) -> Iterator[LocatedRow]:
    """Yields the records. `uses_quotes` is called only for tabs or a single column."""
    csv.field_size_limit(text.MAX_RECORD_CHARACTERS)
    sample = list(islice(lines, SAMPLE_ROWS + (options.header_row or 0)))
    candidates: Sequence[str] = _USUAL_DELIMITERS
    if declared := re.fullmatch(r"sep=(.)\n", "".join(sample[:1]), re.IGNORECASE):  # as for Excel
        candidates, sample[0] = [declared[1], ONE_COLUMN], "\n"
    if given := options.literal_delimiter:
        candidates = [ONE_COLUMN if given == ONE_COLUMN else given[0]]
    samples = {each: _parse_sample(sample, each) for each in candidates}
    if not any(map(count_filled, samples[candidates[0]])):
        return
    layout = find_layout(samples, options, name)
    is_unquoted = layout.delimiter in ("\t", ONE_COLUMN) and not uses_quotes()
    reader = _csv_reader(
        chain(sample, lines),
        layout.delimiter,
        strict=True,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=_delimiter_includes_space(sample, layout, options, name),
    )
    yield from rows_below_header(_with_line_numbers(reader, name), layout, name)


def _csv_reader(lines: Iterable[str], delimiter: str, **dialect: Any) -> Any:
    delimiter = _IMPOSSIBLE_DELIMITER if delimiter == ONE_COLUMN else delimiter
    return csv.reader(lines, delimiter=delimiter, **dialect)


def _with_line_numbers(reader: Any, name: str) -> Iterator[tuple[str, Cells]]:
    line = 1
    try:
        for row in reader:
            yield f"line {line}", row
            line = reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace(f"'{_IMPOSSIBLE_DELIMITER}'", "a line end")
        raise HeldoutError(
            f"{name}: broken quoting in the record at line {line} ({cause}). "
            'Inside a quoted cell, write a quotation mark as "".'
        ) from None


def _parse_sample(lines: list[str], delimiter: str) -> list[Cells]:
    """Splits lines into cells. A space after a delimiter is kept, unless a quoted cell follows."""
    with_spaces = list(_csv_reader(lines, delimiter))
    if delimiter in ("\t", ONE_COLUMN):
        return with_spaces
    without_spaces = list(_csv_reader(lines, delimiter, skipinitialspace=True))
    return with_spaces if _stripped(with_spaces) == _stripped(without_spaces) else without_spaces


def _stripped(rows: Sequence[Cells]) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in rows]


def _delimiter_includes_space(
    sample: list[str], layout: TableLayout, options: ReadOptions, name: str
) -> bool:
    """Returns whether a space after the delimiter belongs to it, as in a file typed by hand."""
    if layout.delimiter in ("\t", ONE_COLUMN):
        return False
    given = options.literal_delimiter or ""
    if len(given) == 2 or layout.rows != list(_csv_reader(sample, layout.delimiter)):
        return True
    rows = [row for row in layout.rows[max(0, layout.header_index) :] if count_filled(row[1:])]
    has_spaces = [all(cell[:1] in " " for cell in row[1:]) for row in rows]
    if has_spaces[1:] and all(has_spaces[1:]) and not (has_spaces[0] or given):
        log.warning(
            "%s: the cells begin with a space, which is read as text. That is right if they "
            "continue a prefix. Otherwise, drop the space with %s.",
            *(name, option(delimiter=repr(layout.delimiter + " "))),
        )
    return any(has_spaces[:1])
