"""A table's layout: what the user says about it, and how its header and delimiter are found.

docs/data.md states the rule. No sniffer can tell a title above two columns from one column whose
cells all hold the delimiter, so where several readings fit, the error lists them for the user.
"""

import csv
import dataclasses
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any

from heldout.data.reading.text import MAX_RECORD_CHARACTERS, option
from heldout.support.errors import HeldoutError, log, require

Cells = Sequence[str]
# For each possible delimiter, a table's first rows as that delimiter splits them.
Samples = Mapping[str, Sequence[Cells]]

ONE_COLUMN = "none"  # the delimiter of a table that has a single column
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", ONE_COLUMN: ONE_COLUMN}
_SAMPLE_ROWS, _MAX_TITLE_ROWS = 200, 20
_DECLARED_DELIMITER = re.compile(r"sep=(.)\n", re.IGNORECASE)  # a first line that Excel follows

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NUMBER_OR_DATE = re.compile(
    r"[-+$€£(]?[\d\s.,:/'+%TZeE-]*\d[\s%$€£)Z]*|true|false"  # 1,234.50 or 2024-01-05T10:30Z
    rf"|(\d\d?\W+{_MONTH}|{_MONTH}\W+\d\d?)\W+\d\d[\d\s:apm]*"  # 5 January 2024
    # Mon Apr 06 22:19:45 PDT 2009
    rf"|[a-z]{{3}},? (\d\d? {_MONTH}|{_MONTH} +\d\d?) [\d ]*\d\d:\d\d[\d:]*( \S{{1,5}}){{0,2}}",
    re.IGNORECASE,
)
_MISSING_VALUE = re.compile(r"|n/?a|nan|null|none|-+|#[a-z/0]+[!?]?", re.IGNORECASE)
# Thai, Chinese and Japanese put no space between words, which have about two characters.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u2e80-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]{{1,2}}|[^\s{_UNSPACED_SCRIPTS}]+")


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about how to read a file. The rest is found from the file."""

    column: str | None = None
    """The column of a table that holds the text. Write a nested JSON key as meta.body."""
    encoding: str | None = None
    """The text encoding, such as cp1252, if it is not UTF-8 or UTF-16."""
    delimiter: str | None = None
    """A table's delimiter: comma, semicolon, tab, bar, any single character, or none for a file of
    one column. By default it is detected."""
    header_row: int | None = None
    """The number of a table's header row, counting from 1, or 0 if it has no header."""
    sheet: str | None = None
    """The sheet to read from an Excel workbook."""

    def __post_init__(self) -> None:
        given = self.literal_delimiter
        require(
            given in (None, ONE_COLUMN) or re.fullmatch(r'[^"\r\n] ?', given or ""),
            f"The delimiter is one character, or comma, semicolon, tab, bar or {ONE_COLUMN} (for "
            f"one column), not {self.delimiter!r}.",
        )
        require(
            (self.header_row or 0) >= 0,
            "The header's row cannot be negative. Count rows from 1, or give 0 if there is no "
            "header.",
        )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise HeldoutError(
                f"There is no text encoding {self.encoding!r}. Try utf-8, cp1252, shift_jis or "
                "gb18030."
            ) from None

    @staticmethod
    def of(settings: Any) -> "ReadOptions":
        """Takes the options from the data settings."""
        return ReadOptions(*(getattr(settings, f.name) for f in dataclasses.fields(ReadOptions)))

    @property
    def literal_delimiter(self) -> str | None:
        """The delimiter as it stands in the file, such as "," for `comma`."""
        return self.delimiter and (DELIMITERS | {"\\t": "\t"}).get(
            self.delimiter.lower(), self.delimiter
        )

    @property
    def table_options(self) -> list[str]:
        """The names of the options that are set and apply only to tables."""
        return [k for k, v in vars(self).items() if v is not None and k != "encoding"]


@dataclass(frozen=True)
class TableLayout:
    """All that decides a table's records, so that reading it guesses nothing. A run records this.

    A field is None where the table's format has no such thing, or the table is empty.
    """

    column: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header_row: int | None = None  # counted from 1; 0 means no header
    width: int | None = None  # the number of columns
    delimiter: str | None = None  # a character or ONE_COLUMN
    space_after_delimiter: bool | None = None  # whether that space is dropped
    quoted: bool | None = None  # whether quotation marks enclose cells, or are ordinary text

    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def normalise_name(name: str) -> str:
    """Returns the form in which the names of columns and sheets are compared."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def is_number_or_date(cell: str) -> bool:
    """Returns whether a cell spells a number, a date or a boolean."""
    return bool(_NUMBER_OR_DATE.fullmatch(cell.strip()[:100]))


def is_missing_value(cell: str) -> bool:
    """Returns whether a cell is blank, or holds a placeholder such as N/A or #DIV/0!."""
    return bool(_MISSING_VALUE.fullmatch(cell.strip()))


def count_words(cell: str) -> int:
    """Counts the words in a cell's first 1,000 characters, which tells labels from sentences."""
    return len(_WORD.findall(cell, 0, 1000))


def count_filled(row: Cells) -> int:
    """Counts the cells of a row that are not blank."""
    return sum(bool(cell.strip()) for cell in row)


@dataclass(frozen=True)
class Reading:
    """One way to read a table: a delimiter, and the row that is its header."""

    delimiter: str
    rows: Sequence[Cells]  # the table's first rows, split at that delimiter
    header_index: int  # -1 if there is no header

    @property
    def names(self) -> Cells:
        """The columns' names, which are their numbers if there is no header."""
        if self.header_index >= 0:
            return self.rows[self.header_index]
        return numbered_columns(max(map(len, self.rows)))

    @property
    def titles(self) -> list[Cells]:
        """The rows above the header that are not blank."""
        return [row for row in self.rows[: max(0, self.header_index)] if count_filled(row)]

    @property
    def body(self) -> list[Cells]:
        """The rows below the header that are not blank."""
        return [row for row in self.rows[self.header_index + 1 :] if count_filled(row)]

    def has_column(self, name: str) -> bool:
        return normalise_name(name) in map(normalise_name, self.names)

    @property
    def delimiter_splits_body(self) -> bool:
        """Whether at least half of the rows below the header have several cells."""
        return 2 * sum(len(row) > 1 for row in self.body) >= max(1, len(self.body))

    @property
    def header_looks_like_data(self) -> bool:
        """Whether the header holds a number, a sentence, or a value that its column repeats."""
        holds_data = any(is_number_or_date(cell) or _is_prose(cell) for cell in self.names)
        return self.header_index >= 0 and (holds_data or self.body_repeats_a_name)

    @property
    def body_repeats_a_name(self) -> bool:
        records = (row for row in self.body if row != self.names and count_filled(row) > 1)
        pairs = (pair for row in records for pair in zip(self.names, row, strict=False))
        return any(name == cell and name.strip() for name, cell in pairs)

    @property
    def names_a_numeric_column(self) -> bool:
        """Whether a word in the header stands directly above a column of numbers or dates."""
        if len(self.names) > 1 and self.body and len(self.body[0]) == 1:
            return False  # a title with a comma, above decimal commas
        for name, *cells in zip_longest(self.names, *self.body, fillvalue=""):
            numeric = [is_number_or_date(cell) for cell in cells if not is_missing_value(cell)]
            is_word = not (is_missing_value(name) or is_number_or_date(name))
            if is_word and numeric and numeric[0] and 2 * sum(numeric) > len(numeric):
                return True
        return False

    @property
    def follows_title_and_blank_row(self) -> bool:
        """Whether a one-cell title and a blank row precede the header, and a record follows it."""
        if [count_filled(row) for row in self.titles] != [1]:
            return False
        next_rows = self.rows[self.header_index + 1 : self.header_index + 2]
        is_after_blank_row = not count_filled(self.rows[self.header_index - 1])
        return is_after_blank_row and any(map(count_filled, next_rows))


def _words_in(row: Cells) -> int:
    return count_words(" ".join(row))


def numbered_columns(count: int) -> Cells:
    return [str(number) for number in range(1, count + 1)]


def csv_rows(lines: Iterable[str], delimiter: str, **dialect: Any) -> Any:
    """Returns a `csv.reader`, for which a line that declares the delimiter is a blank row."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = iter(lines)
    first = ("\n" if _DECLARED_DELIMITER.match(line) else line for line in islice(lines, 1))
    # The csv module needs a delimiter even for one column. No decoded text holds a lone surrogate.
    character = "\ud800" if delimiter == ONE_COLUMN else delimiter
    return csv.reader(chain(first, lines), delimiter=character, **dialect)


def find_sheet_layout(rows: Iterable[Cells], options: ReadOptions, name: str) -> TableLayout:
    if not (sample := list(islice(rows, _SAMPLE_ROWS + (options.header_row or 0)))):
        return TableLayout()
    require(
        any(map(count_filled, sample)),
        f"{name} has nothing in its first {len(sample)} rows. Name the header's row with "
        f"{option(header_row='N')}.",
    )
    return _layout_of(_choose_reading({"": sample}, options, name), options, name)


def find_delimited_layout(
    read_lines: Callable[[], Iterator[str]], is_tsv: bool, options: ReadOptions, name: str
) -> TableLayout:
    lines = list(islice(read_lines(), _SAMPLE_ROWS + (options.header_row or 0)))
    delimiters, given = list(DELIMITERS.values()), options.literal_delimiter or ""
    if given:
        delimiters = [given if given == ONE_COLUMN else given[0]]
    elif declared := _DECLARED_DELIMITER.match("".join(lines[:1])):
        delimiters = [declared[1], ONE_COLUMN]
    samples = {each: _split_sample(lines, each) for each in delimiters}
    if not any(map(count_filled, samples[delimiters[0]])):
        return TableLayout()
    reading = _choose_reading(samples, options, name)
    layout = dataclasses.replace(_layout_of(reading, options, name), delimiter=reading.delimiter)
    if reading.delimiter in ("\t", ONE_COLUMN):
        return dataclasses.replace(layout, quoted=not is_tsv or _is_quoted_tsv(read_lines))
    precedes_quote = reading.rows != list(csv_rows(lines, reading.delimiter))
    rows = [row for row in reading.rows[max(0, reading.header_index) :] if count_filled(row[1:])]
    spaced = [all(cell[:1] in " " for cell in row[1:]) for row in rows]
    drops_space = len(given) == 2 or precedes_quote or any(spaced[:1])
    if spaced[1:] and all(spaced[1:]) and not (drops_space or given):
        log.warning(
            "%s: the cells begin with a space, which is read as text. That is right if they "
            "continue a prefix. Otherwise, drop the space with %s.",
            *(name, option(delimiter=repr(reading.delimiter + " "))),
        )
    return dataclasses.replace(layout, space_after_delimiter=drops_space, quoted=True)


def _split_sample(lines: list[str], delimiter: str) -> list[Cells]:
    """Splits lines into cells. A space after a delimiter is kept, unless a quoted cell follows."""

    def stripped(rows: list[Cells]) -> list[Cells]:
        return [[cell.strip() for cell in row] for row in rows]

    rows = list(csv_rows(lines, delimiter))
    may_be_spaced = delimiter not in ("\t", ONE_COLUMN)
    unspaced = list(csv_rows(lines, delimiter, skipinitialspace=may_be_spaced))
    return rows if stripped(rows) == stripped(unspaced) else unspaced


def _is_quoted_tsv(read_lines: Callable[[], Iterator[str]]) -> bool:
    """Returns whether a TSV file quotes its cells as CSV does, which spreadsheets' files do."""
    try:
        rows = sum(map(bool, csv_rows(read_lines(), "\t", strict=True)))
    except csv.Error:
        return False
    tab_counts = Counter(line.count("\t") for line in read_lines() if line != "\n")
    # If every line is a whole row, quotation marks that seem to join lines are a coincidence.
    return not (len(tab_counts) == 1 and 0 not in tab_counts and rows < tab_counts.total())


def _layout_of(reading: Reading, options: ReadOptions, name: str) -> TableLayout:
    """Returns a reading as a layout, and tells the user where it may be wrong."""
    if reading.titles:
        log.info("%s: left out %d row(s) above the header.", name, len(reading.titles))
    if options.header_row is None and (row := _lower_header_row(reading)):
        log.warning(
            "%s: row %d looks like a header, and is read as a record. If it is one, add %s.",
            *(name, row, option(header_row=row)),
        )
    return TableLayout(header_row=reading.header_index + 1, width=len(reading.names))


def _lower_header_row(reading: Reading) -> int | None:
    """Returns the row that is the true header if the chosen one is a title or a note, if any."""
    rows, below = reading.rows, reading.header_index + 1
    indices = range(below, min(len(rows), _MAX_TITLE_ROWS))
    after_gap = (i for i in indices if count_filled(rows[i]) and not count_filled(rows[i - 1]))
    for index in [*islice(after_gap, 1), *indices[:1]]:
        lower = Reading(reading.delimiter, rows, index)
        if not lower.body or not count_filled(lower.names) or lower.header_looks_like_data:
            continue
        names_numbers = lower.names_a_numeric_column and not reading.names_a_numeric_column
        # Names are shorter than the titles above them, and much shorter than the text below.
        name_words, title_words = _words_in(lower.names), sum(map(_words_in, lower.titles))
        body_words = statistics.median(map(_words_in, lower.body))
        is_short = name_words < title_words and 3 * name_words <= body_words
        if names_numbers or (is_short and not reading.has_column("text")):
            return index + 1
    return None


def _choose_reading(samples: Samples, options: ReadOptions, name: str) -> Reading:
    """Returns the one reading that fits a table's first rows, or raises with those that do."""
    if options.header_row is None:
        candidates = [each for delimiter in samples for each in _candidates(delimiter, samples)]
    else:
        candidates = _candidates_at_row(samples, options.header_row - 1, name)
    candidates.sort(key=lambda each: (each.header_index, -len(each.names)))
    candidates = candidates or [Reading(*next(iter(samples.items())), header_index=0)]
    if options.column:
        named = _reading_with_column(options.column, candidates, samples, options.header_row)
        if named:
            return named
    chosen = [each for each in candidates if _has_header_evidence(each)]
    chosen = [each for each in chosen if each.has_column("text")] or chosen
    chosen = [each for each in chosen if each.header_index == chosen[0].header_index]
    chosen = chosen or _plausible_readings(candidates)
    if len(chosen) == 1 and (options.header_row is not None or _can_be_header(chosen[0])):
        return chosen[0]
    raise HeldoutError(_ambiguity_message(name, chosen, samples))


def _is_prose(cell: str) -> bool:
    follows_comma = cell.startswith(" ") and cell[1:2].islower()
    return count_words(cell) > 2 and (follows_comma or cell.rstrip().endswith((".", "!", "。")))


def _candidates(delimiter: str, samples: Samples) -> Iterator[Reading]:
    """Yields a reading for each row that may be the header under this delimiter."""
    rows = samples[delimiter]
    indices = [index for index, row in enumerate(rows) if count_filled(row)][:_MAX_TITLE_ROWS]
    if not (readings := [Reading(delimiter, rows, index) for index in indices]):
        return
    top = readings[0]
    first = next((each for each in readings if not _header_is_title(each)), top)
    is_sparse = statistics.median_high(count_filled(row) for row in top.body or [top.names]) == 1
    if is_sparse and not (count_filled(first.names) > 1 and first.delimiter_splits_body):
        # There is one column, perhaps among empty ones, under its name and perhaps a title.
        lower = [each for each in readings[1:2] if each.follows_title_and_blank_row]
        lower += [each for each in readings[1:4] if _is_name_below_title(each)]
        yield from (each for each in [top, *lower[:1]] if _has_widest_header(each, samples))
        return
    if first is top or first.delimiter_splits_body:
        yield first
    if not first.names_a_numeric_column:
        # That row may be the upper half of the header, or a title with a comma.
        for each in readings:
            is_later = each.header_index > first.header_index and each.delimiter_splits_body
            if is_later and each.names_a_numeric_column and not each.header_looks_like_data:
                yield each
                return


def _readings_at(samples: Samples, index: int) -> list[Reading]:
    """Returns a reading for each delimiter, with the header in the row of this index."""
    return [Reading(each, rows, index) for each, rows in samples.items() if index < len(rows)]


def _has_widest_header(reading: Reading, samples: Samples) -> bool:
    """Returns whether no other delimiter splits the header into more cells.

    If no delimiter splits it at all, only the reading with one column counts.
    """
    widest = max(len(each.names) for each in _readings_at(samples, reading.header_index))
    is_justified = widest > 1 or reading.delimiter == ONE_COLUMN or len(samples) == 1
    return len(reading.names) == widest and is_justified


def _is_name_below_title(reading: Reading) -> bool:
    """Returns whether the header is one word, between a title or comment and sentences."""
    title, name = (" ".join(row).strip() for row in (reading.titles[0], reading.names))
    if normalise_name(name) == "text":
        return count_words(title) > 1
    is_title = title.startswith(("#", "```")) or (count_words(title) > 2 and title[-1] != "?")
    lengths = [_words_in(row) for row in reading.body] or [0]
    return is_title and count_words(name) == 1 and statistics.median(lengths) > 2


def _header_is_title(reading: Reading) -> bool:
    """Returns whether the header has only one cell, in the table's first column."""
    columns = zip_longest(reading.names, *reading.body, fillvalue="")
    first_cell = next(column[0] for column in columns if count_filled(column))
    return count_filled(reading.names) == 1 and bool(first_cell.strip())


def _candidates_at_row(samples: Samples, index: int, name: str) -> list[Reading]:
    """Returns the readings that fit a header row which the user gave, or -1 for no header."""
    readings = [each for each in _readings_at(samples, index) if count_filled(each.names)]
    require(readings, f"{name} has nothing in row {index + 1}, so that row cannot be the header.")
    wide = [e for e in readings if len(e.names) > 1 and (index >= 0 or e.delimiter_splits_body)]
    # Sentences have commas too, so with no header only rows of equal length show a delimiter.
    is_regular = index >= 0 or any(len({*map(len, each.body)}) == 1 for each in wide)
    return wide if wide and is_regular else [*wide, readings[-1]]


def _reading_with_column(
    column: str, candidates: list[Reading], samples: Samples, header_row: int | None
) -> Reading | None:
    """Returns the first reading whose header has this name. Below a full row, it is just a cell."""
    found = [each for each in candidates if each.has_column(column)]
    if header_row is not None:
        return found[0] if len(found) == 1 else None
    for index in range(_MAX_TITLE_ROWS):
        readings = _readings_at(samples, index)
        found += [each for each in readings if each.has_column(column) and _only_titles_above(each)]
    return next(filter(_has_header_evidence, found), found[0] if found else None)


def _only_titles_above(reading: Reading) -> bool:
    widths = map(count_filled, reading.titles)
    return all(width < len(reading.names) or width == 1 for width in widths)


def _has_header_evidence(reading: Reading) -> bool:
    """Returns whether something beyond its position shows that this row is the header."""
    if reading.titles and any(cell.startswith(" ") for cell in reading.names[1:]):
        return False  # prose has a space after its commas too
    is_after_title = reading.follows_title_and_blank_row
    if is_after_title and count_filled(reading.names) == 1:
        # A column's name is shorter than the title or than the text.
        body_words = statistics.median(map(_words_in, reading.body))
        return _words_in(reading.names) < max(_words_in(reading.titles[0]), body_words)
    if reading.has_column("text") and not reading.body_repeats_a_name:
        return True
    is_marked_off = is_after_title and not reading.header_looks_like_data
    return (reading.names_a_numeric_column or is_marked_off) and _only_titles_above(reading)


def _plausible_readings(candidates: list[Reading]) -> list[Reading]:
    """Drops the readings that take a record for a header, or a table's first row for a title."""
    top, *rest = candidates
    if top.delimiter_splits_body:
        rest = [
            each
            for each in rest
            if each.delimiter == top.delimiter or each.header_index == top.header_index
        ]
    return [top, *(each for each in rest if not each.header_looks_like_data)]


def _can_be_header(reading: Reading) -> bool:
    fits_body = reading.delimiter_splits_body or len(reading.names) == 1 or not reading.body
    is_plausible = fits_body and not reading.header_looks_like_data and _only_titles_above(reading)
    return is_plausible or _has_header_evidence(reading)


def _ambiguity_message(name: str, readings: list[Reading], samples: Samples) -> str:
    def shown(row: Cells) -> str:
        return str([cell.strip()[:30] for cell in row[:6]])

    first = readings[0]
    if first.header_looks_like_data:
        return (
            f"{name} seems to have no header: it begins with {shown(first.names)}.\nIf so, add "
            f"{option(header_row=0)}; the columns are then called 1, 2 and so on. If it has one, "
            f"name the text column with {option(column='NAME')}."
        )
    if len(readings) == 1 and ONE_COLUMN in samples:
        readings = [first, Reading(ONE_COLUMN, samples[ONE_COLUMN], first.header_index)]
    lines = [f"{name} can be read in more than one way:"]
    for each in readings[:3]:
        named = [word for word, delimiter in DELIMITERS.items() if delimiter == each.delimiter]
        settings = {"delimiter": [*named, each.delimiter][0]} if len(samples) > 1 else {}
        lines += [
            f"  the columns {shown(each.names)}, and then {shown([*each.body, []][0])}",
            f"    with {option(**settings, header_row=each.header_index + 1)}",
        ]
    lines.append(f"Choose one, or name the text column with {option(column='NAME')}.")
    return "\n".join(lines)
