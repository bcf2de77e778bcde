"""Looks up a table's columns by name, and chooses the one that holds the text."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from heldout.data.files.options import option
from heldout.data.tables.cells import (
    count_words,
    is_empty,
    is_missing_value,
    is_number_or_date,
    normalise_name,
)
from heldout.data.tables.rows import UNNAMED_PREFIX, Row
from heldout.data.tables.values import NotText, text_of
from heldout.support.errors import HeldoutError

# What `look_up` returns for a column that a row lacks. None is a value that a row can hold.
ABSENT: Any = object()

_SAMPLE_VALUES = 200  # of each column
_MAX_LABEL_WORDS = 3
_MAX_ROWS_OF_LABELS = 20_000
_MAX_NESTING = 8
_MAX_COLUMNS_SHOWN, _MAX_NAME_SHOWN = 30, 80


def look_up(row: Row, name: str) -> Any:
    """Returns a column's value or ABSENT, ignoring the case of its name.

    `meta.body` is the key of that name, or else the key `body` inside `meta`.
    """
    if name in row:
        return row[name]
    wanted = normalise_name(name)
    for key, value in row.items():
        if normalise_name(key) == wanted:
            return value
    for key, value in row.items():
        if wanted.startswith(normalise_name(key) + ".") and isinstance(value, dict | None):
            found = value and look_up(value, name.split(".", key.count(".") + 1)[-1])
            if found is not ABSENT and value != {}:
                return found
    return ABSENT


def require_columns(
    rows: Iterable[Row], wanted: Collection[str], name: str, fix: str | None = None
) -> None:
    """Reads rows until each wanted column has appeared, and raises if one never does."""
    missing, seen = list(wanted), dict[str, None]()
    for row in rows:
        if not (missing := [each for each in missing if look_up(row, each) is ABSENT]):
            return
        if len(seen) <= _MAX_COLUMNS_SHOWN:
            seen |= dict.fromkeys(key for key, _ in _flatten(row))
    if seen:
        raise _column_error(f"{name} has no column {missing[0]!r}", seen, fix)


def choose_text_column(
    rows: Iterable[Row], name: str, excluded: Collection[str] = ()
) -> str | None:
    """Returns the name of the column that holds the text, or None if there are no records."""
    sample, excluded = _ColumnSample(), set(map(normalise_name, excluded))
    for count, row in enumerate(rows, 1):
        flat_row = {k: value for k, value in _flatten(row) if normalise_name(k) not in excluded}
        if standard := _standard_text_column(flat_row):
            return standard
        sample.add(flat_row)
        if count % _SAMPLE_VALUES == 0 and sample.is_enough(count):
            break
    return _column_with_most_words(sample, name) if sample.columns else None


class _ColumnSample:
    """Word counts of the first values in each column, by the column's name."""

    def __init__(self) -> None:
        self.columns: dict[str, None] = {}  # an ordered set
        self.values, self.texts, self.words = Counter[str](), Counter[str](), Counter[str]()

    def add(self, row: Row) -> None:
        self.columns |= dict.fromkeys(row)
        for key, value in row.items():
            is_string = isinstance(value, str)
            if self.values[key] >= _SAMPLE_VALUES or is_empty(value):
                continue
            if is_string and is_missing_value(value):
                continue
            self.values[key] += 1
            if isinstance(value, list) or (is_string and not is_number_or_date(value)):
                self.texts[key] += 1
                self.words[key] += _count_value_words(value)

    def mean_words(self) -> dict[str, float]:
        """Returns the mean word count of each column in which at least half the values are text."""
        mostly_text = (key for key, count in self.values.items() if 2 * self.texts[key] >= count)
        return {key: self.words[key] / self.texts[key] for key in mostly_text}

    def is_enough(self, rows_read: int) -> bool:
        # With only labels so far, the text may lie in a column that is still empty or absent.
        most_words = max(self.mean_words().values(), default=None)
        has_seen_all = len(self.values) == len(self.columns) and rows_read >= _MAX_ROWS_OF_LABELS
        return most_words is not None and (has_seen_all or most_words > _MAX_LABEL_WORDS)


def _standard_text_column(row: Row) -> str | None:
    """Returns the column called `text`, or else a chat's `messages`."""
    if "text" in row:
        return "text"
    found = [key for key in row if normalise_name(key) == "text"]
    found += [k for k, v in row.items() if normalise_name(k) == "messages" and isinstance(v, list)]
    return found[0] if found else None


def _column_with_most_words(sample: _ColumnSample, name: str) -> str:
    """Returns the only column of words, or the only one of sentences. Raises if there is none."""
    mean_words, columns = sample.mean_words(), sample.columns
    if not mean_words:
        raise _column_error(f"{name} holds no text: each column is empty or numeric", columns)
    distinct = {normalise_name(key): key for key in reversed(mean_words)}.values()
    *others, best = sorted(distinct, key=mean_words.__getitem__)
    if mean_words[best] == 1:
        for key in columns:
            has_values = any(f"{each}.".startswith(f"{key}.") for each in sample.values)
            if not has_values and not key.startswith(UNNAMED_PREFIX):
                raise _column_error(f"{name} holds no text in {key!r}, only labels", columns)
    if others:
        second, first = mean_words[others[-1]], mean_words[best]
        if not (second <= _MAX_LABEL_WORDS <= first and 2 * second <= first):
            raise _column_error(f"{name} has no single column of text", columns)
    if best.startswith(UNNAMED_PREFIX):
        raise _column_error(
            f"{name} has its text in a column with no name, as under a header of two rows",
            columns,
            f"Name the row that has its name with {option(header_row='N')}, or the column with "
            f"{option(column='NAME')}.",
        )
    return best


def _count_value_words(value: Any) -> int:
    try:
        return count_words(text_of(value, Counter()) or str(value))
    except NotText:  # if this column is chosen, reading it gives the error
        return count_words(str(value))


def _flatten(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a row's keys and values, with nested keys joined by dots."""
    for key, value in row.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_NESTING:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _column_error(problem: str, columns: Collection[str], fix: str | None = None) -> HeldoutError:
    shown = [repr(each[:_MAX_NAME_SHOWN]) for each in list(columns)[:_MAX_COLUMNS_SHOWN]]
    more = " and more" if len(columns) > len(shown) else ""
    fix = fix or f"Name the text column with {option(column='NAME')}."
    return HeldoutError(f"{problem}. Its columns: {', '.join(shown)}{more}.\n{fix}")
