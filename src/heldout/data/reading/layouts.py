"""A table's layout: what the user says about it, and how its header and delimiter are found.

No sniffer can tell a title above two columns from one column whose cells all hold the delimiter.
So `_choose_reading` tries each delimiter with each of the top rows, and asks where several fit.
"""

import csv
import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, starmap, zip_longest
from statistics import median_high
from typing import Any

from heldout.data.reading.text import MAX_RECORD_CHARACTERS, option
from heldout.support.errors import HeldoutError, log, require

Cells = Sequence[str]
# For each possible delimiter, a table's first rows as that delimiter splits them.
Samples = Mapping[str, Sequence[Cells]]

ONE_COLUMN = "none"  # the delimiter of a table that has a single column
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", ONE_COLUMN: ONE_COLUMN}
_SAMPLE_ROWS, _MAX_NAME_WORDS = 200, 8
_BODY_ROWS, _NUMBER_ROWS = 40, 8  # below a header: those that judge it, and those that show numbers
_MAX_TITLE_ROWS, _MAX_NOTE_ROWS = 20, 4  # above a header, and above one that only may be a header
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
# What columns of text are usually called, or end in, and what only a name is spelled like. Above a
# list of words or names, nothing else tells a header from a record.
_USUAL_NAME = re.compile(
    r"(?i)(\w+\W){0,2}(text[eo]?|body|content|document|line|sentence|phrase|name|title|review"
    r"|comment|feedback|opinion|message|prompt|question|answer|query|quote|item|label|type|id"
    r"|(key|pass)?word|token|lemma|term|(sur|first|last|user|vor|nach)name|author|city|country"
    r"|wort|mot|(pr[eé])?nom|palabra|nombre|слово|имя|текст|词语?|単語|姓名|名前)s?\d*|[a-z]\w*_\w+"
)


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
        require(
            self.delimiter is None or re.fullmatch(r'none|[^"\r\n] ?', self.literal_delimiter),
            f"The delimiter is one character, or {', '.join(DELIMITERS)}, not {self.delimiter!r}.",
        )
        require((self.header_row or 0) >= 0, "The header's row counts from 1, or is 0 for none.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise HeldoutError(f"There is no text encoding {self.encoding!r}.") from None

    @staticmethod
    def of(settings: Any) -> "ReadOptions":
        """Takes the options from the data settings."""
        return ReadOptions(*(getattr(settings, f.name) for f in dataclasses.fields(ReadOptions)))

    @property
    def literal_delimiter(self) -> str:
        """The delimiter as it stands in the file, such as "," for `comma`, or "" if not given."""
        given = self.delimiter or ""
        return (DELIMITERS | {"\\t": "\t"}).get(given.lower(), given)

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
    chat_template: str | None = None  # of the chat model that reads it

    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def normalise_name(name: str) -> str:
    """Returns the form in which the names of columns and sheets are compared."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def is_number_or_date(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell.strip()[:100]))


def is_missing_value(cell: str) -> bool:
    return bool(_MISSING_VALUE.fullmatch(cell.strip()))


def count_words(*cells: str) -> int:
    """Counts the words in the first 1,000 characters, which tells labels from sentences."""
    return len(_WORD.findall(" ".join(cells), 0, 1000))


def count_filled(row: Cells) -> int:
    return sum(bool(cell.strip()) for cell in row)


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
    reading = _choose_reading({ONE_COLUMN: sample}, options, name)
    return TableLayout(header_row=reading.header_row, width=len(reading.names))


def find_delimited_layout(
    read_lines: Callable[[], Iterator[str]], is_tsv: bool, options: ReadOptions, name: str
) -> TableLayout:
    lines = list(islice(read_lines(), _SAMPLE_ROWS + (options.header_row or 0)))
    if not any(map(str.strip, lines)):
        return TableLayout()
    delimiters, given = list(DELIMITERS.values()), options.literal_delimiter
    if given:
        delimiters = [given if given == ONE_COLUMN else given[0]]
    elif declared := _DECLARED_DELIMITER.match(lines[0]):
        delimiters = [declared[1], ONE_COLUMN]
    reading = _choose_reading({each: _split(lines, each) for each in delimiters}, options, name)
    delimiter, width = reading.delimiter, len(reading.names)
    layout = TableLayout(header_row=reading.header_row, width=width, delimiter=delimiter)
    if delimiter in ("\t", ONE_COLUMN):
        return dataclasses.replace(layout, quoted=not is_tsv or _is_quoted_tsv(read_lines))
    cells = (reading.names if reading.header_row else max(reading.rows, key=len))[1:]
    is_spaced = count_filled(cells) > 0 and all(cell[:1] in " " for cell in cells)
    drops_space = len(given) == 2 or is_spaced or reading.rows != list(csv_rows(lines, delimiter))
    return dataclasses.replace(layout, space_after_delimiter=drops_space, quoted=True)


def _split(lines: list[str], delimiter: str) -> list[Cells]:
    """Splits lines into cells. A space after a delimiter is kept, unless a quoted cell follows."""
    rows = list(csv_rows(lines, delimiter))
    may_be_spaced = delimiter not in ("\t", ONE_COLUMN)
    unspaced = list(csv_rows(lines, delimiter, skipinitialspace=may_be_spaced))
    agree = list(map(str.strip, chain(*rows))) == list(map(str.strip, chain(*unspaced)))
    return rows if agree else unspaced


def _is_quoted_tsv(read_lines: Callable[[], Iterator[str]]) -> bool:
    """Returns whether a TSV file quotes its cells as CSV does, which spreadsheets' files do."""
    try:
        rows = sum(map(bool, csv_rows(read_lines(), "\t", strict=True)))
    except csv.Error:
        return False
    tab_counts = Counter(line.count("\t") for line in read_lines() if line != "\n")
    # If every line is a whole row, quotation marks that seem to join lines are a coincidence.
    return not (len(tab_counts) == 1 and 0 not in tab_counts and rows < tab_counts.total())


@dataclass
class _Reading:
    """One way to read a table's first rows: a delimiter, and the row that is its header."""

    delimiter: str
    rows: Sequence[Cells]
    header_row: int

    def __post_init__(self) -> None:
        self.above = list(filter(count_filled, self.rows[: self.header_row]))[:-1]
        self.body = list(islice(filter(count_filled, self.rows[self.header_row :]), _BODY_ROWS))
        if self.header_row:
            self.names = self.rows[self.header_row - 1]
        else:
            self.names = [str(number + 1) for number in range(max(map(len, self.rows)))]

    def has_column(self, name: str) -> bool:
        return normalise_name(name) in map(normalise_name, self.names)

    def fits(self) -> bool:
        """Returns whether the header is no title, and is split as most rows below it are."""
        body = self.body or [self.names]
        if count_filled(self.names) == 1 and median_high(map(count_filled, body)) > 1:
            # pandas leaves its index unnamed, but a title stands in the table's first column.
            column = next(index for index, name in enumerate(self.names) if name.strip())
            return any(count_filled(row[:column]) for row in body)
        return len(self.names) == 1 or median_high(map(len, body)) > 1

    @cached_property
    def columns(self) -> list[tuple[str, list[str]]]:
        """Each name, and the filled cells below it. Files joined with `cat` repeat the header."""
        columns = zip_longest(self.names, *(e for e in self.body if e != self.names), fillvalue="")
        stripped = (map(str.strip, each) for each in columns)
        return [(name, list(filter(None, cells))) for name, *cells in stripped if name]

    def looks_like_data(self) -> bool:
        """Returns whether the header has a number, a sentence, or a label that recurs below it."""
        has_value = not self.has_column("text") and any(map(_is_value, self.names))
        has_label = len(self.columns) > 1 and any(name in cells for name, cells in self.columns)
        return has_value or has_label

    def has_usual_name(self) -> bool:
        return any(starmap(_is_usual_name, self.columns))

    def differs_from_records(self) -> bool:
        """Returns whether any name is unlike its column. If none is, the row may be a record."""
        is_indexed = not self.names[0].strip()  # pandas leaves its index unnamed
        return not self.body or is_indexed or any(starmap(_is_unlike, self.columns))

    def names_numbers(self) -> bool:
        """Returns whether a word in the header stands above a column of numbers or dates."""
        for name, *cells in zip(self.names, *self.body[:_NUMBER_ROWS], strict=False):
            numeric = [is_number_or_date(cell) for cell in cells if not is_missing_value(cell)]
            if numeric and all(numeric) and not (is_missing_value(name) or is_number_or_date(name)):
                return True
        return False

    def follows_titles(self) -> bool:
        """Returns whether each row above has one cell, or fewer cells than the header."""
        return all(count_filled(row) < max(2, len(self.names)) for row in self.above)

    def starts_block(self) -> bool:
        """Returns whether a blank row parts the header from notes, and a record follows it."""
        around = self.rows[self.header_row - 2 : self.header_row + 1] if self.above else []
        return [count_filled(row) > 0 for row in around] == [False, True, True]

    def is_convincing(self) -> bool:
        """Returns whether the header names numbers, names `text`, or is set off from a title."""
        is_prose = self.above and any(name.startswith(" ") for name in self.names[1:])
        if is_prose or not self.follows_titles():
            return False
        is_set_off = len(self.above) == 1 and self.starts_block()
        has_notes = any(count_filled(row) > 1 for row in self.above)
        is_name_like = self.differs_from_records() and not self.looks_like_data()
        if self.above and count_filled(self.names) == 1:  # in one column, any row has that shape
            has_gaps = self.rows[self.header_row :][: len(self.body)] != self.body
            return is_set_off and is_name_like and (self.has_usual_name() or not has_gaps)
        names_text = self.has_column("text") and not has_notes
        return self.names_numbers() or ((is_set_off or names_text) and is_name_like)

    def rivals(self, top: "_Reading") -> bool:
        """Returns whether this lower row may be the header, with only notes above it."""
        if (len(top.names) > 1 and self.delimiter != top.delimiter) or self.looks_like_data():
            return False
        if self.names_numbers() or (len(self.above) == 1 and self.starts_block()):
            return True
        is_set_off = len(self.above) <= _MAX_NOTE_ROWS and self.starts_block()
        if count_filled(top.names) > 1:
            return is_set_off
        if count_filled(self.names) > 1:
            return self.follows_titles()
        # In one column, a short answer looks like a name, and an empty one like the end of a title.
        words, title_words = count_words(*self.names), count_words(*top.names)
        is_heading = top.has_usual_name() or top.names[0].endswith("?")
        is_name = self.has_usual_name() and (words == 1 or not is_heading)
        is_lone_word = words == 1 and title_words > 3 and not is_heading
        is_placed = title_words > 1 and bool(self.body) and (len(self.above) == 1 or is_set_off)
        return is_placed and (is_name or (is_lone_word and self.differs_from_records()))


def _is_usual_name(name: str, cells: Cells) -> bool:
    is_usual, *below = (bool(_USUAL_NAME.fullmatch(each)) for each in (name, *cells))
    return is_usual and 2 * sum(below) <= len(below)


def _is_unlike(name: str, cells: Cells) -> bool:
    """Returns whether a column's top cell would be out of place among the cells below it."""
    words = count_words(name)
    is_sentence = name[-1] in ".!。" or (words > _MAX_NAME_WORDS and name[-1] != "?")
    if is_sentence or not cells:
        return False

    def form(cell: str) -> list[bool]:
        is_plain, is_longer = cell.replace(" ", "").isalpha(), count_words(cell) > words
        return [cell[0].isupper(), cell[0].isascii(), cell[-1] == "?", is_plain, is_longer]

    traits = zip(*map(form, [name, *cells]), strict=True)
    has_rare_form = any(20 * below.count(own) < len(below) for own, *below in traits)
    is_short = words <= 3 and words + 2 <= median_high(map(count_words, cells))
    is_new_label = name not in cells and 2 * len(set(cells)) <= len(cells)
    breaks_order = len(cells) > 5 and cells == sorted(cells) and name > cells[0]
    return has_rare_form or is_short or is_new_label or breaks_order or _is_usual_name(name, cells)


def _is_value(cell: str) -> bool:
    """Returns whether a cell holds a number, a sentence or a comment, and so is no name."""
    follows_comma = cell.startswith(" ") and cell[1:2].islower()
    is_sentence = count_words(cell) > 2 and (follows_comma or cell.strip()[-1] in ".!。")
    return is_sentence or is_number_or_date(cell) or cell.startswith(("# ", "```"))


def _choose_reading(samples: Samples, options: ReadOptions, name: str) -> _Reading:
    """Returns the one way to read a table.

    The header is the first row that has the named column, or else the first that is convincing,
    or else the top row, if that differs from the records and no lower row rivals it.
    """
    is_given = options.header_row is not None
    rows = range(1, _MAX_TITLE_ROWS + 1) if options.header_row is None else [options.header_row]
    readings = [each for row in rows for each in _readings_at(samples, row)]
    require(readings, f"{name} has no header there. Name its row with {option(header_row='N')}.")
    named = [each for each in readings if options.column and each.has_column(options.column)]
    if not is_given:  # a record too may hold a column's name
        named = [e for e in named if e.follows_titles() or e.starts_block() or e.names_numbers()]
    fitting = [each for each in named or readings if each.fits()]
    convincing = [each for each in fitting if each.is_convincing()]
    top, *others = convincing or fitting or named or readings
    is_settled = is_given or named or convincing
    rivals = [each for each in others if each.header_row == top.header_row]
    if not is_settled:
        rivals += [each for each in others if each not in rivals and each.rivals(top)]
    is_likely = fitting and not top.looks_like_data() and (not top.above or top.has_column("text"))
    if rivals or not (is_settled or (is_likely and top.differs_from_records())):
        raise HeldoutError(_question(name, [top, *rivals]))
    if top.above:
        log.info("%s: left out %d row(s) above the header.", name, len(top.above))
    return top


def _readings_at(samples: Samples, header_row: int) -> list[_Reading]:
    """Returns a reading for each delimiter that splits this row, or else that of one column."""
    readings = [
        _Reading(delimiter, rows, header_row)
        for delimiter, rows in samples.items()
        if header_row <= len(rows)
    ]
    if not all(count_filled(each.names) for each in readings):
        return []
    split = [each for each in readings if len(each.names) > 1]
    if header_row == 0 and len(readings) > 1:
        # Sentences have commas too, so with no header only rows of one length show a delimiter.
        regular = [each for each in split if len(set(map(len, each.body))) == 1]
        return regular or [*split, readings[-1]]
    return split or readings[-1:]


def _question(name: str, readings: list[_Reading]) -> str:
    lines = [f"{name} has no clear header or delimiter. Choose how to read it:"]
    for each in readings[:3]:
        words = [word for word, delimiter in DELIMITERS.items() if delimiter == each.delimiter]
        choice = option(delimiter=[*words, each.delimiter][0], header_row=each.header_row)
        lines.append(f"  {choice} gives the columns {[cell[:30] for cell in each.names[:6]]}")
    lines.append(f"If it has no header, add {option(header_row=0)}; the columns are then 1, 2, ...")
    lines.append(f"If it has one, you can also name the text column with {option(column='NAME')}.")
    return "\n".join(lines)
