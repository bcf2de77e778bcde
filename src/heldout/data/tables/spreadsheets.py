"""The rows of CSV, TSV and Excel files, by their columns' names."""

import csv
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from warnings import catch_warnings
from xml.etree.ElementTree import ParseError

from heldout.data.files import text
from heldout.data.files.options import ONE_COLUMN, ReadOptions, option
from heldout.data.tables.cells import fold
from heldout.data.tables.headers import Cells, TableLayout, filled, find_layout
from heldout.support.errors import HeldoutError, log, require

# Where a record begins, such as "line 7", and its values.
Located = tuple[str, dict[str, Any]]

_SAMPLE_ROWS = 200
_DELIMITERS = (",", ";", "\t", "|", ONE_COLUMN)
_NEVER = "\ud800"  # as a delimiter: half of a surrogate pair is in no decoded text


def is_quoted_tsv(read_lines: Callable[[], Iterator[str]]) -> bool:
    """Spreadsheets quote cells as CSV does. In other TSV files a quotation mark is just text."""
    csv.field_size_limit(text.MAX_RECORD_CHARACTERS)
    try:
        rows = sum(map(bool, csv.reader(read_lines(), delimiter="\t", strict=True)))
    except csv.Error:
        return False
    tabs = Counter(line.count("\t") for line in read_lines() if line != "\n")
    # If every line is a whole row, quotation marks that seem to join lines are a coincidence.
    return not (len(tabs) == 1 and 0 not in tabs and rows < tabs.total())


def delimited_rows(
    lines: Iterator[str], name: str, options: ReadOptions, tabs_quote: Callable[[], bool]
) -> Iterator[Located]:
    csv.field_size_limit(text.MAX_RECORD_CHARACTERS)
    sample = list(islice(lines, _SAMPLE_ROWS + (options.header_row or 0)))
    marks = [options.mark[0]] if options.mark not in (None, ONE_COLUMN) and options.mark else []
    if stated := re.fullmatch(r"sep=(.)\n", "".join(sample[:1]), re.IGNORECASE):  # as for Excel
        marks, sample[0] = marks or [stated[1], ONE_COLUMN], "\n"
    marks = marks or ([ONE_COLUMN] if options.mark else [*_DELIMITERS])
    samples = {mark: _cut(sample, mark) for mark in marks}
    if not any(map(filled, samples[marks[0]])):
        return
    layout = find_layout(samples, options, name)
    mark = layout.delimiter
    quoting = csv.QUOTE_NONE if mark in ("\t", ONE_COLUMN) and not tabs_quote() else None
    reader = _reader(
        chain(sample, lines),
        mark,
        strict=True,
        quoting=quoting or csv.QUOTE_MINIMAL,
        skipinitialspace=_is_spaced(sample, layout, options, name),
    )

    def located() -> Iterator[tuple[str, Cells]]:
        line = 1
        try:
            for row in reader:
                yield f"line {line}", row
                line = reader.line_num + 1
        except csv.Error as error:
            cause = str(error).replace(f"'{_NEVER}'", "a line end")
            raise HeldoutError(
                f"{name}: broken quoting in the record at line {line} ({cause}). "
                'Inside a quoted cell, write a quotation mark as "".'
            ) from None

    yield from _named(located(), layout, name)


def _reader(lines: Iterable[str], mark: str, **dialect: Any) -> Any:
    return csv.reader(lines, delimiter=_NEVER if mark == ONE_COLUMN else mark, **dialect)


def _cut(lines: list[str], mark: str) -> list[Cells]:
    """With the spaces after delimiters, unless they hide quotation marks."""
    plain, skipping = (list(_reader(lines, mark, skipinitialspace=each)) for each in (False, True))
    return (
        plain if mark in ("\t", ONE_COLUMN) or _stripped(plain) == _stripped(skipping) else skipping
    )


def _is_spaced(sample: list[str], layout: TableLayout, options: ReadOptions, name: str) -> bool:
    """Whether a space after the delimiter belongs to it, as in a file that was typed by hand."""
    if layout.delimiter in ("\t", ONE_COLUMN):
        return False
    if len(options.mark or "") == 2 or layout.rows != list(_reader(sample, layout.delimiter)):
        return True
    rows = [row for row in layout.rows[max(0, layout.header) :] if filled(row[1:])]
    spaced = [all(cell[:1] in " " for cell in row[1:]) for row in rows]
    if spaced[1:] and all(spaced[1:]) and not (spaced[0] or options.mark):
        log.warning(
            "%s: the cells begin with a space, which is read as text. That suits the end of a "
            "sentence after a prefix. Otherwise leave it out with %s.",
            *(name, option(delimiter=repr(layout.delimiter + " "))),
        )
    return any(spaced[:1])


def _stripped(rows: Sequence[Cells]) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in rows]


def _named(rows: Iterator[tuple[str, Cells]], layout: TableLayout, name: str) -> Iterator[Located]:
    """A line with nothing on it is no record. A row of empty cells is one."""
    top = [row for _, row in islice(rows, layout.header + 1)]
    if titles := sum(bool(filled(row)) for row in top[:-1]):
        log.info("%s: left out what stands above the header (rows: %d).", name, titles)
    header = [cell.strip() for cell in (top[-1] if top else layout.names)]
    repeated = [cell for cell, count in Counter(header).items() if cell and count > 1]
    require(not repeated, f"{name} has two columns named {repeated}. Rename one.")
    header = [cell or unnamed(index) for index, cell in enumerate(header, 1)]
    below = TableLayout(layout.delimiter, layout.rows, layout.header + 1)
    if top and layout.body and below.names_figures and not layout.names_figures:
        log.warning(
            "%s: row %d looks like a second header, and is read as a record. If it is one, add %s.",
            *(name, below.header + 1, option(header_row=below.header + 1)),
        )
    width = len(header)
    for place, row in rows:
        if width > 1 and top and row == top[-1]:  # files that were joined with `cat`
            log.info("%s: left out %s, which repeats the header.", name, place)
            continue
        if len(row) != width:
            if len(row) < 2 and not filled(row):
                continue
            require(
                not filled(row[width:]),
                f"{name}: {place} has {len(row)} cells and the header has {width}. Put text that "
                f"holds {layout.delimiter!r} in double quotes.",
            )
            row = [*row, *[""] * width][:width]
        yield place, dict(zip(header, row, strict=True))


def unnamed(index: int) -> str:
    return f"unnamed {index}"


def excel_rows(path: Path, options: ReadOptions) -> Iterator[Located]:
    """Cells are read as text. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            text.require_expansion_fits(path, sum(each.file_size for each in archive.infolist()))
        with path.open("rb") as file:
            with catch_warnings(action="ignore"):  # about styles that it does not keep
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                rows = _cells(_choose_sheet(book.worksheets, options.sheet, path))
                sample = list(islice(rows, _SAMPLE_ROWS + (options.header_row or 0)))
                if any(map(filled, sample)):
                    width = max(map(len, sample))
                    sample = [[*row, *[""] * width][:width] for row in sample]
                    layout = find_layout({"": sample}, options, str(path))
                    numbered = enumerate(chain(sample, rows), 1)
                    padded = ((f"row {n}", row or [""] * width) for n, row in numbered)
                    yield from _named(padded, layout, str(path))
    except (zipfile.BadZipFile, KeyError, ParseError) as error:
        raise HeldoutError(
            f"{path} is not a whole Excel workbook, or has a password ({error}). Save it again as "
            ".xlsx."
        ) from None


def _cells(sheet: Any) -> Iterator[Cells]:
    from openpyxl.cell.cell import ERROR_CODES
    from openpyxl.utils.escape import unescape  # Excel writes a carriage return as _x000D_

    sheet.reset_dimensions()  # some programs state too few rows
    for row in sheet.iter_rows(values_only=True):
        yield [
            "" if value is None or value in ERROR_CODES else unescape(str(value)) for value in row
        ]


def _choose_sheet(sheets: list[Any], wanted: str | None, path: Path) -> Any:
    if wanted is None:
        chosen = [each for each in sheets if any(map(filled, _cells(each)))] or sheets[:1]
    else:
        chosen = [each for each in sheets if fold(each.title) == fold(wanted)]
    require(
        len(chosen) == 1,
        f"{path} has the sheets {', '.join(repr(each.title) for each in sheets)}. Name one with "
        f"{option(sheet='NAME')}.",
    )
    return chosen[0]
