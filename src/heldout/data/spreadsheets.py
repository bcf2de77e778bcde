"""Reads CSV and TSV as people save them: any delimiter, and maybe a title above the header."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from heldout.data import text
from heldout.support.errors import HeldoutError, log, require

_SAMPLE_LINES, _MOST_TITLE_ROWS = 200, 20
_DELIMITERS = ",;\t|"
_FIGURE = re.compile(r"[-+$€£(]?[\d\s.,:/'+%TZeE-]*\d[\s%$€£)Z]*|true|false", re.IGNORECASE)


class _Layout(NamedTuple):
    fit: tuple[float, int]  # how well the rows read as a table; higher is better
    header: int
    has_names: bool = True


def fold(name: str) -> str:
    return text.normalise(name).strip().casefold()


def is_figure(cell: str) -> bool:
    """A number, date or truth value."""
    return bool(_FIGURE.fullmatch(cell.strip()[:100]))


def is_tabbed(first_line: str) -> bool:
    """For a file named .tsv: spreadsheets save commas or semicolons under any name."""
    return "\t" in first_line or not re.search(r"\S[,;]\S", first_line)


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


def read_rows(
    lines: Iterator[str], name: str, column: str | None, tabbed: bool = False, quoted: bool = True
) -> Iterator[dict[str, str]]:
    csv.field_size_limit(text.MAX_RECORD_CHARACTERS)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    sample = list(islice(lines, _SAMPLE_LINES))
    layouts = {
        each: _find_header(list(csv.reader(sample, delimiter=each, quoting=quoting)), column)
        for each in ("\t" if tabbed else _DELIMITERS)
    }
    delimiter = max(layouts, key=lambda each: layouts[each].fit)
    reader = csv.reader(chain(sample, lines), delimiter=delimiter, quoting=quoting, strict=True)
    try:
        if titles := [row for row in islice(reader, layouts[delimiter].header) if _filled(row)]:
            log.info("%s: left out %d rows above the header.", name, len(titles))
        header = [cell.strip() for cell in next(reader, [])]
        require(
            layouts[delimiter].has_names,
            f"{name} seems to have no header: it begins with {header}.\nAdd a row of column "
            "names, or if that is one, choose from it with data.column=NAME (--column NAME).",
        )
        repeated = [cell for cell, count in Counter(header).items() if cell and count > 1]
        require(not repeated, f"{name} has two columns named {repeated}. Rename one.")
        for row in filter(_filled, reader):
            require(
                not _filled(row[len(header) :]),
                f"{name}: line {reader.line_num} has {len(row)} cells and the header has "
                f"{len(header)}. Put text that holds {delimiter!r} in double quotes.",
            )
            yield {key: row[index] if index < len(row) else "" for index, key in enumerate(header)}
    except csv.Error as error:
        raise HeldoutError(
            f"{name}: broken quoting at line {reader.line_num} ({error}). "
            'Inside a quoted cell, write a quotation mark as "".'
        ) from None


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _find_header(rows: list[list[str]], wanted: str | None) -> _Layout:
    used = [index for index, row in enumerate(rows) if _filled(row)]
    if not used:
        return _Layout((0, 0), 0)
    usual = Counter(_filled(rows[index]) for index in used[len(used) > 1 :]).most_common(1)[0][0]
    double_spaced = all(index + 1 not in used for index in used)

    def is_title(index: int) -> bool:
        alone = _filled(rows[index]) == 1 and bool(rows[index][0].strip())
        set_apart = index == used[0] and index + 1 not in used and not double_spaced
        return alone and (usual > 1 or set_apart)

    top = used[:_MOST_TITLE_ROWS]
    header = next((index for index in top if not is_title(index)), used[0])
    # The column's own name settles it. A mere "text" may be a cell, so it has to stand at the top.
    for index in top if wanted else [i for i in top if i <= max(header, *top[:2])]:
        is_data = index > header and any(map(is_figure, rows[index]))
        if fold(wanted or "text") in map(fold, rows[index]) and not is_data:
            return _Layout((2, len(rows[index])), index)
    width, has_names = len(rows[header]), not any(map(is_figure, rows[header]))
    if width == 1:
        return _Layout((0, 0), header, has_names)
    if not has_names and header > used[0]:  # the "title" was the header of a single column
        return _Layout((-1, 0), header, has_names)
    agreeing = sum(1 < len(rows[index]) <= width for index in used)
    return _Layout((agreeing / len(used), width), header, has_names)
