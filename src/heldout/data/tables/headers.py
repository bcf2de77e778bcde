"""Finds a table's header row and delimiter. If several layouts fit, the error lists them.

docs/data.md states the rule. No sniffer can tell a title above two columns from one column whose
cells all hold the delimiter, so that is a question for the user.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from heldout.data.files.options import ONE_COLUMN, ReadOptions, delimiter_name, option
from heldout.data.tables.cells import (
    count_words,
    is_missing_value,
    is_number_or_date,
    normalise_name,
)
from heldout.support.errors import HeldoutError, require

Cells = Sequence[str]
# For each possible delimiter, a table's first rows as that delimiter splits them.
Samples = Mapping[str, Sequence[Cells]]

SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class TableLayout:
    """One way to read a table: a delimiter, and the row that is its header."""

    delimiter: str
    rows: Sequence[Cells]  # the table's first rows, split at that delimiter
    header_index: int  # -1 if there is no header

    @property
    def names(self) -> Cells:
        """The columns' names, which are their numbers if there is no header."""
        if self.header_index >= 0:
            return self.rows[self.header_index]
        return [str(number) for number in range(1, 1 + max(map(len, self.rows)))]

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


def count_filled(row: Cells) -> int:
    """Counts the cells of a row that are not blank."""
    return sum(bool(cell.strip()) for cell in row)


def find_layout(samples: Samples, options: ReadOptions, name: str) -> TableLayout:
    """Returns the one layout that fits a table's first rows, or raises with those that do."""
    if options.header_row is None:
        candidates = [each for delimiter in samples for each in _candidates(delimiter, samples)]
    else:
        candidates = _candidates_at_row(samples, options.header_row - 1, name)
    candidates.sort(key=lambda each: (each.header_index, -len(each.names)))
    candidates = candidates or [TableLayout(*next(iter(samples.items())), header_index=0)]
    if options.column:
        named = _layout_with_column(options.column, candidates, samples, options.header_row)
        if named:
            return named
    chosen = [each for each in candidates if _has_header_evidence(each)]
    chosen = [each for each in chosen if each.has_column("text")] or chosen
    chosen = [each for each in chosen if each.header_index == chosen[0].header_index]
    chosen = chosen or _plausible_layouts(candidates)
    if len(chosen) == 1 and (options.header_row is not None or _can_be_header(chosen[0])):
        return chosen[0]
    raise HeldoutError(_ambiguity_message(name, chosen, samples))


def _is_prose(cell: str) -> bool:
    follows_comma = cell.startswith(" ") and cell[1:2].islower()
    return count_words(cell) > 2 and (follows_comma or cell.rstrip().endswith((".", "!", "。")))


def _candidates(delimiter: str, samples: Samples) -> Iterator[TableLayout]:
    """Yields a layout for each row that may be the header under this delimiter."""
    rows = samples[delimiter]
    indices = [index for index, row in enumerate(rows) if count_filled(row)][:_MAX_TITLE_ROWS]
    if not (layouts := [TableLayout(delimiter, rows, index) for index in indices]):
        return
    top = layouts[0]
    first = next((each for each in layouts if not _header_is_title(each)), top)
    is_sparse = statistics.median_high(count_filled(row) for row in top.body or [top.names]) == 1
    if is_sparse and not (count_filled(first.names) > 1 and first.delimiter_splits_body):
        # There is one column, perhaps among empty ones, under its name and perhaps a title.
        lower = [each for each in layouts[1:2] if each.follows_title_and_blank_row]
        lower += [each for each in layouts[1:4] if _is_name_below_title(each)]
        yield from (each for each in [top, *lower[:1]] if _has_widest_header(each, samples))
        return
    if first is top or first.delimiter_splits_body:
        yield first
    if not first.names_a_numeric_column:
        # That row may be the upper half of the header, or a title with a comma.
        for each in layouts:
            is_later = each.header_index > first.header_index and each.delimiter_splits_body
            if is_later and each.names_a_numeric_column and not each.header_looks_like_data:
                yield each
                return


def _layouts_at(samples: Samples, index: int) -> list[TableLayout]:
    """Returns a layout for each delimiter, with the header in the row of this index."""
    return [TableLayout(each, rows, index) for each, rows in samples.items() if index < len(rows)]


def _has_widest_header(layout: TableLayout, samples: Samples) -> bool:
    """Returns whether no other delimiter splits the header into more cells.

    If no delimiter splits it at all, only the layout with one column counts.
    """
    widest = max(len(each.names) for each in _layouts_at(samples, layout.header_index))
    is_justified = widest > 1 or layout.delimiter == ONE_COLUMN or len(samples) == 1
    return len(layout.names) == widest and is_justified


def _is_name_below_title(layout: TableLayout) -> bool:
    """Returns whether the header is one word, between a title or comment and sentences."""
    title, name = (" ".join(row).strip() for row in (layout.titles[0], layout.names))
    if normalise_name(name) == "text":
        return count_words(title) > 1
    is_title = title.startswith(("#", "```")) or (count_words(title) > 2 and title[-1] != "?")
    lengths = [count_words(" ".join(row)) for row in layout.body] or [0]
    return is_title and count_words(name) == 1 and statistics.median(lengths) > 2


def _header_is_title(layout: TableLayout) -> bool:
    """Returns whether the header has only one cell, in the table's first column."""
    columns = zip_longest(layout.names, *layout.body, fillvalue="")
    first_cell = next(column[0] for column in columns if count_filled(column))
    return count_filled(layout.names) == 1 and bool(first_cell.strip())


def _candidates_at_row(samples: Samples, index: int, name: str) -> list[TableLayout]:
    """Returns the layouts that fit a header row which the user gave, or -1 for no header."""
    layouts = [each for each in _layouts_at(samples, index) if count_filled(each.names)]
    require(layouts, f"{name} has nothing in row {index + 1}, so that row cannot be the header.")
    wide = [e for e in layouts if len(e.names) > 1 and (index >= 0 or e.delimiter_splits_body)]
    # Sentences have commas too, so with no header only rows of equal length show a delimiter.
    is_regular = index >= 0 or any(len({*map(len, each.body)}) == 1 for each in wide)
    return wide if wide and is_regular else [*wide, layouts[-1]]


def _layout_with_column(
    column: str, candidates: list[TableLayout], samples: Samples, header_row: int | None
) -> TableLayout | None:
    """Returns the first layout whose header has this name. Below a full row, it is just a cell."""
    found = [each for each in candidates if each.has_column(column)]
    if header_row is not None:
        return found[0] if len(found) == 1 else None
    for index in range(_MAX_TITLE_ROWS):
        layouts = _layouts_at(samples, index)
        found += [each for each in layouts if each.has_column(column) and _only_titles_above(each)]
    return next(filter(_has_header_evidence, found), found[0] if found else None)


def _only_titles_above(layout: TableLayout) -> bool:
    widths = map(count_filled, layout.titles)
    return all(width < len(layout.names) or width == 1 for width in widths)


def _has_header_evidence(layout: TableLayout) -> bool:
    """Returns whether something beyond its position shows that this row is the header."""
    if layout.titles and any(cell.startswith(" ") for cell in layout.names[1:]):
        return False  # prose has a space after its commas too
    is_after_title = layout.follows_title_and_blank_row
    if is_after_title and count_filled(layout.names) == 1:
        # A column's name is shorter than the title or than the text.
        rows = [layout.names, *layout.titles, *layout.body]
        name_words, title_words, *body_words = (count_words(" ".join(row)) for row in rows)
        return name_words < max(title_words, statistics.median(body_words))
    if layout.has_column("text") and not layout.body_repeats_a_name:
        return True
    is_marked_off = is_after_title and not layout.header_looks_like_data
    return (layout.names_a_numeric_column or is_marked_off) and _only_titles_above(layout)


def _plausible_layouts(candidates: list[TableLayout]) -> list[TableLayout]:
    """Drops the layouts that take a record for a header, or a table's first row for a title."""
    top, *rest = candidates
    if top.delimiter_splits_body:
        rest = [
            each
            for each in rest
            if each.delimiter == top.delimiter or each.header_index == top.header_index
        ]
    return [top, *(each for each in rest if not each.header_looks_like_data)]


def _can_be_header(layout: TableLayout) -> bool:
    fits_body = layout.delimiter_splits_body or len(layout.names) == 1 or not layout.body
    is_plausible = fits_body and not layout.header_looks_like_data and _only_titles_above(layout)
    return is_plausible or _has_header_evidence(layout)


def _ambiguity_message(name: str, layouts: list[TableLayout], samples: Samples) -> str:
    def shown(row: Cells) -> str:
        return str([cell.strip()[:30] for cell in row[:6]])

    first = layouts[0]
    if first.header_looks_like_data:
        return (
            f"{name} seems to have no header: it begins with {shown(first.names)}.\nIf so, add "
            f"{option(header_row=0)}; the columns are then called 1, 2 and so on. If it has one, "
            f"name the text column with {option(column='NAME')}."
        )
    if len(layouts) == 1 and ONE_COLUMN in samples:
        layouts = [first, TableLayout(ONE_COLUMN, samples[ONE_COLUMN], first.header_index)]
    lines = [f"{name} can be read in more than one way:"]
    for each in layouts[:3]:
        settings = {"delimiter": delimiter_name(each.delimiter)} if len(samples) > 1 else {}
        lines += [
            f"  the columns {shown(each.names)}, and then {shown([*each.body, []][0])}",
            f"    with {option(**settings, header_row=each.header_index + 1)}",
        ]
    lines.append(f"Choose one, or name the text column with {option(column='NAME')}.")
    return "\n".join(lines)
