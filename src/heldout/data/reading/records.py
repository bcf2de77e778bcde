"""Takes the text out of records, wherever they come from: finds its column, and reads it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from os.path import commonprefix
from statistics import fmean, median
from typing import Any, NamedTuple

from heldout.data.reading import chats, layouts, text
from heldout.data.reading.chats import is_empty
from heldout.data.reading.layouts import normalise_name
from heldout.options import RowOptions
from heldout.support.errors import HeldoutError, log

Row = Mapping[str, Any]
# A row, after the place where it begins in its file, such as "line 7".
LocatedRow = tuple[str, Row]

# A column with no name in the header is called this, followed by its number.
UNNAMED_PREFIX = "unnamed "

_ABSENT = object()
_SAMPLE_VALUES = 200  # of each column
_MAX_LABEL_WORDS, _MAX_ROWS_OF_LABELS = 3, 20_000
_MAX_NESTING, _MAX_COLUMNS_SHOWN = 8, 30


class Record(NamedTuple):
    text: str | None  # normalised, or None if the record has no text
    prefix: str  # the text of the prefix column, if there is one
    row: Row
    value: Any  # of the text column, as the row has it


def read_records(
    rows: Iterable[LocatedRow],
    column: str | None,
    name: str,
    prefix_column: str | None = None,
    chat_template: str | None = None,
) -> Iterator[Record]:
    """Yields a record for each row, and at the end reports what gave no text."""
    column, skipped_keys = column or "text", Counter[str]()
    count = empty = absent = 0
    for count, (place, row) in enumerate(rows, 1):
        value, before = look_up(row, column), prefix_column and look_up(row, prefix_column)
        try:
            prefix, content = _texts_of(before, value, row, chat_template, skipped_keys)
            text.require_record_fits(len(content))
        except HeldoutError as error:
            raise HeldoutError(f"{name}, record {count} ({place}): {error}") from None
        if not content:
            empty += 1
            absent += look_up(row, column, _ABSENT) is _ABSENT
        yield Record(content or None, prefix, row, value)
    if skipped_keys:
        keys = ", ".join(f"{key!r} ({count})" for key, count in skipped_keys.most_common(10))
        log.warning("%s: these keys of the chats' turns were left out: %s.", name, keys)
    if absent:  # their text may be under another key
        log.warning("%s: %d records have no key %r.", name, absent, column)
    if empty == count:
        log.warning("%s holds no text in %r.", name, column)
    elif empty > absent:
        log.info("%s: %d records have nothing in %r.", name, empty - absent, column)


def _texts_of(
    before: Any, value: Any, row: Row, template: str | None, skipped_keys: Counter[str]
) -> tuple[str, str]:
    """Returns the text of a record's prefix, and its own."""
    if is_empty(value):
        return "", ""
    prefix, earlier_turns = "", []
    if template and before and chats.is_chat(before):
        prefix = chats.rendered(before, template, skipped_keys, True, row.get("tools"))
        earlier_turns = before
    elif isinstance(before, str) or not is_empty(before):  # a space is a prefix too
        prefix = text.normalise(chats.plain_text(before, skipped_keys), isinstance(before, list))
    if not (template and chats.is_chat(value)):
        return prefix, text.normalise(chats.plain_text(value, skipped_keys))
    whole = chats.rendered(earlier_turns + value, template, skipped_keys, False, row.get("tools"))
    if not earlier_turns:
        return prefix, whole
    prefix = commonprefix([prefix, whole])  # noqa: RUF071  (these are no paths)
    return prefix, chats.RenderedChat(whole[len(prefix) :])


def look_up(row: Row, name: str, default: Any = None) -> Any:
    """Returns a column's value, in any letter case. `meta.body` may be a key inside `meta`."""
    if name in row:
        return row[name]
    wanted = normalise_name(name)
    return next((value for key, value in flatten(row) if normalise_name(key) == wanted), default)


def _require_column(rows: Iterable[LocatedRow], column: str, name: str) -> None:
    """Reads rows until the column appears, and raises if it never does."""
    seen: dict[str, Any] = {}
    for _, row in rows:
        if look_up(row, column, _ABSENT) is not _ABSENT:
            return
        if len(seen) <= _MAX_COLUMNS_SHOWN:
            seen.update(flatten(row))
    if seen:
        raise HeldoutError(f"{name} has no column {column!r}. {_list_columns(seen)}")


def find_text_column(
    rows: Callable[[], Iterable[LocatedRow]], named: str | None, name: str, scoring: RowOptions
) -> str | None:
    """Returns the column that the user named, or else the one with the text. No rows give None."""
    for column in filter(None, [named, *scoring.columns]):
        _require_column(rows(), column, name)
    if named is not None:
        return named
    excluded = [scoring.prefix_column, *scoring.group, *_repeated_in_groups(rows(), scoring.group)]
    if found := _choose_column(rows(), name, set(map(normalise_name, filter(None, excluded)))):
        log.info("%s: reading the column %r.", name, found)
    return found


def _repeated_in_groups(rows: Iterable[LocatedRow], group: Sequence[str]) -> list[str]:
    """Returns the columns that mostly repeat their group's last row, as a word's sentence does."""
    latest, votes = dict[str, Row](), Counter[str]()
    for _, row in islice(rows, _MAX_ROWS_OF_LABELS if group else 0):
        key, cells = str([look_up(row, each) for each in group]), dict(flatten(row))
        votes.update({k: 1 if v == cells.get(k) else -1 for k, v in latest.get(key, {}).items()})
        latest[key] = cells
    return list(+votes)


def _choose_column(rows: Iterable[LocatedRow], name: str, excluded: set[str]) -> str | None:
    """Returns `text` or `messages`, the only column of words, or the only one of sentences."""
    # The number of words in the first values of each column, which is 0 for a number or a date.
    lengths: dict[str, list[int]] = {}
    spellings: dict[str, str] = {}
    for count, (_, row) in enumerate(rows, 1):
        cells = {k: v for k, v in flatten(row) if not isinstance(v, dict)}
        for key, value in cells.items():
            if normalise_name(key) not in excluded:
                sample = lengths.setdefault(spellings.setdefault(normalise_name(key), key), [])
                if len(sample) < _SAMPLE_VALUES and (words := _count_words(value)) is not None:
                    sample.append(words)
        if "text" in spellings:
            return "text" if "text" in cells else spellings["text"]
        if "messages" in spellings and isinstance(cells.get(spellings["messages"]), list):
            return spellings["messages"]
        # With only labels so far, the text may lie in a column that is still empty or absent.
        if count % _SAMPLE_VALUES == 0 and (means := _mean_words(lengths)):
            has_seen_all = all(lengths.values()) and count >= _MAX_ROWS_OF_LABELS
            if has_seen_all or max(means.values()) > _MAX_LABEL_WORDS:
                break
    if not lengths:
        return None
    means = _mean_words(lengths)
    *_, second, first = [0, 0, *sorted(means.values())]
    best = max(means, key=means.__getitem__, default=UNNAMED_PREFIX)
    stands_out = not second or (second <= _MAX_LABEL_WORDS <= first and 2 * second <= first)
    # Single words beside an empty column may be the labels of a text that is missing.
    has_empty = any(not lengths[key] for key in lengths if not key.startswith(UNNAMED_PREFIX))
    if stands_out and not best.startswith(UNNAMED_PREFIX) and not (first == 1 and has_empty):
        return best
    raise HeldoutError(
        f"{name} {'has no clear column of' if means else 'holds no'} text. {_list_columns(lengths)}"
        f"\nName one with {text.option(column='NAME')}, or another header with "
        f"{text.option(header_row='N')}."
    )


def _count_words(value: Any) -> int | None:
    """Returns the length of a text or a list, 0 for any other value, or None for a missing one."""
    if isinstance(value, str):
        if layouts.is_missing_value(value):
            return None
        return 0 if layouts.is_number_or_date(value) else layouts.count_words(value)
    if is_empty(value):
        return None
    return layouts.count_words(str(value)) if isinstance(value, list) else 0


def _mean_words(lengths: Mapping[str, list[int]]) -> dict[str, float]:
    """Returns the mean length of each column in which at least half of the values are text."""
    return {k: fmean(filter(None, each)) for k, each in lengths.items() if each and median(each)}


def flatten(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a row's keys and values, and those inside them with the keys joined by dots."""
    for key, value in row.items():
        yield prefix + key, value
        if isinstance(value, dict) and prefix.count(".") < _MAX_NESTING:
            yield from flatten(value, f"{prefix}{key}.")


def _list_columns(columns: Collection[str]) -> str:
    shown = [repr(each[:80]) for each in list(columns)[:_MAX_COLUMNS_SHOWN]]
    return f"Its columns: {', '.join(shown)}{' and more' if len(columns) > len(shown) else ''}."
