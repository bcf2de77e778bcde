"""Finds a sheet's header and delimiter, or shows the readings that it allows and asks.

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

SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 20


@dataclass(frozen=True)
class TableLayout:
    delimiter: str
    rows: Sequence[Cells]  # the first of the sheet, cut at that delimiter
    header: int  # an index into them; -1 where there is none

    @property
    def names(self) -> Cells:
        numbers = range(1, 1 + max(map(len, self.rows)))
        return self.rows[self.header] if self.header >= 0 else list(map(str, numbers))

    @property
    def above(self) -> list[Cells]:
        return [row for row in self.rows[: max(0, self.header)] if count_filled(row)]

    @property
    def body(self) -> list[Cells]:
        return [row for row in self.rows[self.header + 1 :] if count_filled(row)]

    def has_column(self, name: str) -> bool:
        return normalise_name(name) in map(normalise_name, self.names)

    @property
    def parts_body(self) -> bool:
        """Whether the delimiter parts at least half of the rows below."""
        return 2 * sum(len(row) > 1 for row in self.body) >= max(1, len(self.body))

    @property
    def looks_like_data(self) -> bool:
        """Whether the would-be header holds a figure, a sentence, or a label that comes again."""

        def is_prose(cell: str) -> bool:
            follows_comma = cell.startswith(" ") and cell[1:2].islower()
            return count_words(cell) > 2 and (
                follows_comma or cell.rstrip().endswith((".", "!", "。"))
            )

        holds_data = any(is_number_or_date(cell) or is_prose(cell) for cell in self.names)
        return self.header >= 0 and (holds_data or self.repeats_a_name)

    @property
    def repeats_a_name(self) -> bool:
        records = (row for row in self.body if row != self.names and count_filled(row) > 1)
        return any(
            a == b and a.strip() for e in records for a, b in zip(self.names, e, strict=False)
        )

    @property
    def names_figures(self) -> bool:
        """Whether a word in it stands right above a column of figures."""
        if len(self.names) > 1 and self.body and len(self.body[0]) == 1:
            return False  # a title with a comma, above decimal commas
        for name, *cells in zip_longest(self.names, *self.body, fillvalue=""):
            figures = [is_number_or_date(cell) for cell in cells if not is_missing_value(cell)]
            is_word = not (is_missing_value(name) or is_number_or_date(name))
            if is_word and figures and figures[0] and 2 * sum(figures) > len(figures):
                return True
        return False

    @property
    def is_set_apart(self) -> bool:
        """Whether an empty row parts it from one lone cell, though none parts it from the next."""
        is_below_one = [count_filled(row) for row in self.above] == [1]
        below = self.rows[self.header + 1 : self.header + 2]
        return (
            is_below_one
            and not count_filled(self.rows[self.header - 1])
            and any(map(count_filled, below))
        )


def count_filled(row: Cells) -> int:
    return sum(bool(cell.strip()) for cell in row)


def find_layout(
    samples: Mapping[str, Sequence[Cells]], options: ReadOptions, name: str
) -> TableLayout:
    """`samples` has a sheet's first rows, as each possible delimiter cuts them."""
    if options.header_row is None:
        readings = [
            each for mark, rows in samples.items() for each in _readings(mark, rows, samples)
        ]
    else:
        readings = _at_row(samples, options.header_row - 1, name)
    readings.sort(key=lambda each: (each.header, -len(each.names)))
    readings = readings or [TableLayout(*next(iter(samples.items())), header=0)]
    if options.column and (named := _naming(options.column, readings, samples, options.header_row)):
        return named
    chosen = [each for each in readings if _is_evident(each)]
    chosen = [each for each in chosen if each.has_column("text")] or chosen
    chosen = [each for each in chosen if each.header == chosen[0].header] or _plausible(readings)
    if len(chosen) == 1 and (options.header_row is not None or _can_be_header(chosen[0])):
        return chosen[0]
    raise HeldoutError(_question(name, chosen, samples))


def _readings(
    mark: str, rows: Sequence[Cells], samples: Mapping[str, Sequence[Cells]]
) -> Iterator[TableLayout]:
    """The rows that may be the header under this delimiter."""
    used = [index for index, row in enumerate(rows) if count_filled(row)]
    if not (layouts := [TableLayout(mark, rows, index) for index in used[:_MOST_TITLE_ROWS]]):
        return
    top = layouts[0]
    first = next((each for each in layouts if not _is_title(each)), top)
    is_sparse = statistics.median_high(count_filled(row) for row in top.body or [top.names]) == 1
    if is_sparse and not (count_filled(first.names) > 1 and first.parts_body):
        # One column, perhaps among empty ones, under its name and perhaps a title.
        lower = [each for each in layouts[1:2] if each.is_set_apart]
        lower += [each for each in layouts[1:4] if _is_name_below_title(each)]
        yield from (each for each in [top, *lower[:1]] if _is_widest(each, samples))
        return
    if first is top or first.parts_body:
        yield first
    if not first.names_figures:  # it may be the upper half of the header, or a title with a comma
        later = (each for each in layouts if each.header > first.header and each.parts_body)
        yield from [e for e in later if e.names_figures and not e.looks_like_data][:1]


def _is_widest(layout: TableLayout, samples: Mapping[str, Sequence[Cells]]) -> bool:
    """Whether no other delimiter parts its header more. Where none does, there is no delimiter."""
    widest = max(len(rows[layout.header]) for rows in samples.values() if layout.header < len(rows))
    has_reason = widest > 1 or layout.delimiter == ONE_COLUMN or len(samples) == 1
    return len(layout.names) == widest and has_reason


def _is_name_below_title(layout: TableLayout) -> bool:
    """One word above sentences, where the top row reads like a title or a comment."""
    title, name = (" ".join(row).strip() for row in (layout.above[0], layout.names))
    if normalise_name(name) == "text":
        return count_words(title) > 1
    is_title = title.startswith(("#", "```")) or (
        count_words(title) > 2 and not title.endswith("?")
    )
    lengths = [count_words(" ".join(row)) for row in layout.body] or [0]
    return is_title and count_words(name) == 1 and statistics.median(lengths) > 2


def _is_title(layout: TableLayout) -> bool:
    """One cell, in the table's first column."""
    columns = zip_longest(layout.names, *layout.body, fillvalue="")
    first_cell = next(column[0] for column in columns if count_filled(column))
    return count_filled(layout.names) == 1 and bool(first_cell.strip())


def _at_row(samples: Mapping[str, Sequence[Cells]], index: int, name: str) -> list[TableLayout]:
    layouts = [
        TableLayout(mark, rows, index) for mark, rows in samples.items() if index < len(rows)
    ]
    layouts = [each for each in layouts if count_filled(each.names)]
    require(layouts, f"{name} has nothing in row {index + 1}, so that is no header.")
    parted = [each for each in layouts if len(each.names) > 1 and (index >= 0 or each.parts_body)]
    # With no header to go by, only equal rows show a table. Sentences have commas too.
    is_even = index >= 0 or any(len({*map(len, each.body)}) == 1 for each in parted)
    return parted if parted and is_even else [*parted, layouts[-1]]


def _naming(
    column: str,
    readings: list[TableLayout],
    samples: Mapping[str, Sequence[Cells]],
    row: int | None,
) -> TableLayout | None:
    """The first row with that name. Below a whole row of names it is a mere cell."""
    found = [each for each in readings if each.has_column(column)]
    if row is not None:
        return found[0] if len(found) == 1 else None
    for index in range(_MOST_TITLE_ROWS):
        layouts = (
            TableLayout(mark, rows, index) for mark, rows in samples.items() if index < len(rows)
        )
        found += [each for each in layouts if each.has_column(column) and _is_below_titles(each)]
    return next((each for each in found if _is_evident(each)), found[0] if found else None)


def _is_below_titles(layout: TableLayout) -> bool:
    return all(
        count_filled(row) < len(layout.names) or count_filled(row) == 1 for row in layout.above
    )


def _is_evident(layout: TableLayout) -> bool:
    """Whether something shows that this row is the header."""
    if layout.above and any(cell.startswith(" ") for cell in layout.names[1:]):
        return False  # prose has a space after its commas too
    if (
        layout.is_set_apart and count_filled(layout.names) == 1
    ):  # a name is shorter than title or text
        own, title, *body = (
            count_words(" ".join(r)) for r in [layout.names, *layout.above, *layout.body]
        )
        return own < max(title, statistics.median(body))
    has_sign = layout.names_figures or (layout.is_set_apart and not layout.looks_like_data)
    has_text = layout.has_column("text") and not layout.repeats_a_name
    return has_text or (has_sign and _is_below_titles(layout))


def _plausible(readings: list[TableLayout]) -> list[TableLayout]:
    """Without those that take a record for a header, or a table's first row for a title."""
    top, *rest = readings
    if top.parts_body:
        rest = [e for e in rest if e.delimiter == top.delimiter or e.header == top.header]
    return [top, *(each for each in rest if not each.looks_like_data)]


def _can_be_header(layout: TableLayout) -> bool:
    fits = layout.parts_body or len(layout.names) == 1 or not layout.body
    return _is_evident(layout) or (fits and not layout.looks_like_data and _is_below_titles(layout))


def _question(name: str, layouts: list[TableLayout], samples: Mapping[str, Sequence[Cells]]) -> str:
    def shown(row: Cells) -> str:
        return str([cell.strip()[:30] for cell in row[:6]])

    first, delimits = layouts[0], len(samples) > 1
    if first.looks_like_data:
        return (
            f"{name} seems to have no header: it begins with {shown(first.names)}.\nIf so, add "
            f"{option(header_row=0)}; the columns are then called 1, 2 and so on. If it has one, "
            f"name the text's column with {option(column='NAME')}."
        )
    if len(layouts) == 1 and ONE_COLUMN in samples:
        layouts = [first, TableLayout(ONE_COLUMN, samples[ONE_COLUMN], first.header)]
    lines = [f"{name} can be read in more than one way:"]
    for each in layouts[:3]:
        settings = {"delimiter": delimiter_name(each.delimiter)} if delimits else {}
        lines += [
            f"  the columns {shown(each.names)}, and then {shown([*each.body, []][0])}",
            f"    with {option(**settings, header_row=each.header + 1)}",
        ]
    return "\n".join(
        [*lines, f"Choose one, or name the text's column with {option(column='NAME')}."]
    )
