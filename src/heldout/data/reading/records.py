"""Takes the text out of records, wherever they come from: finds its column, and reads chats."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from heldout.data.reading import text
from heldout.data.reading.layouts import (
    count_words,
    is_missing_value,
    is_number_or_date,
    normalise_name,
)
from heldout.data.reading.text import option
from heldout.support.errors import HeldoutError, log

Row = Mapping[str, Any]
# A row, after the place where it begins in its file, such as "line 7".
LocatedRow = tuple[str, Row]

# What `look_up` returns for a column that a row lacks. None is a value that a row can hold.
ABSENT: Any = object()
# A column with no name in the header is called this, followed by its number.
UNNAMED_PREFIX = "unnamed "

_SAMPLE_VALUES = 200  # of each column
_MAX_LABEL_WORDS = 3
_MAX_ROWS_OF_LABELS = 20_000
_MAX_NESTING = 8
_MAX_COLUMNS_SHOWN, _MAX_NAME_SHOWN = 30, 80
_SURROGATE = re.compile("[\ud800-\udfff]")

# A chat is a list of turns, and a turn's content is a string or a list of parts.
_SPEAKER_KEYS = {"role", "from"}
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_METADATA_KEYS = {*_SPEAKER_KEYS, "type", "name", "id", "tool_call_id"}
_TOOL_CALL_KEYS = {"tool_calls", "function_call"}


class Record(NamedTuple):
    text: str | None  # normalised, or None if the record has no text
    row: Row


class NotText(Exception):
    """A value cannot be read as text. The message says what it holds, and the fix."""


def read_records(rows: Iterable[LocatedRow], column: str | None, name: str) -> Iterator[Record]:
    """Yields a record for each row, and at the end reports those that had no text."""
    key, skipped_keys = column or "text", Counter[str]()
    count = empty = absent = 0
    for count, (place, row) in enumerate(rows, 1):
        value = look_up(row, key)
        try:
            content = "" if value is ABSENT or is_empty(value) else text_of(value, skipped_keys)
        except NotText as error:
            raise HeldoutError(f"{name}: {key!r} in record {count} ({place}) {error}") from None
        if not content:
            absent, empty = absent + (value is ABSENT), empty + (value is not ABSENT)
            yield Record(None, row)
            continue
        text.require_record_fits(len(content))
        if not content.isascii() and _SURROGATE.search(content):
            raise HeldoutError(
                f"{name}: record {count} ({place}) holds half of a surrogate pair, which is not a "
                "character. Fix or remove that record."
            )
        yield Record(text.normalise(content), row)
    warn_of_skipped_keys(name, skipped_keys)
    if absent:
        log.warning("%s: %d records have no key %r.", name, absent, key)
    if count == empty + absent:
        log.warning("%s holds no text%s.", name, f" in {key!r}" if count else "")
    elif empty:
        log.info("%s: %d records have nothing in %r.", name, empty, key)


def is_empty(value: Any) -> bool:
    """Returns whether a value is blank text, null, an empty container, NaN or infinite."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or (isinstance(value, float) and not math.isfinite(value))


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
    rows: Iterable[LocatedRow], wanted: Collection[str], name: str, fix: str | None = None
) -> None:
    """Reads rows until each wanted column has appeared, and raises if one never does."""
    missing, seen = list(wanted), dict[str, None]()
    for _, row in rows:
        if not (missing := [each for each in missing if look_up(row, each) is ABSENT]):
            return
        if len(seen) <= _MAX_COLUMNS_SHOWN:
            seen |= dict.fromkeys(key for key, _ in _flatten(row))
    if seen:
        raise _column_error(f"{name} has no column {missing[0]!r}", seen, fix)


def find_text_column(
    rows: Iterable[LocatedRow], named: str | None, name: str, excluded: Collection[str] = ()
) -> str | None:
    """Returns the column that the user named, or else the one with the text. No rows give None."""
    if named is not None:
        require_columns(rows, [named], name)
        return named
    if column := _choose_column(rows, name, set(map(normalise_name, excluded))):
        log.info("%s: reading the column %r.", name, column)
    return column


def _choose_column(rows: Iterable[LocatedRow], name: str, excluded: set[str]) -> str | None:
    # The number of words in the first values of each column, which is 0 for a number or a date.
    lengths: dict[str, list[int]] = {}
    for count, (_, row) in enumerate(rows, 1):
        flat_row = {k: value for k, value in _flatten(row) if normalise_name(k) not in excluded}
        if standard := _standard_column(flat_row):
            return standard
        for key, value in flat_row.items():
            sample = lengths.setdefault(key, [])
            is_missing = is_missing_value if isinstance(value, str) else is_empty
            if len(sample) < _SAMPLE_VALUES and not is_missing(value):
                sample.append(_length_in_words(value))
        if count % _SAMPLE_VALUES == 0 and (mean_words := _mean_words(lengths)):
            # With only labels so far, the text may lie in a column that is still empty or absent.
            has_seen_all = all(lengths.values()) and count >= _MAX_ROWS_OF_LABELS
            if has_seen_all or max(mean_words.values()) > _MAX_LABEL_WORDS:
                break
    return _column_with_most_words(lengths, name) if lengths else None


def _standard_column(row: Row) -> str | None:
    """Returns the column called `text`, or else a chat's `messages`."""
    if "text" in row:
        return "text"
    found = [key for key in row if normalise_name(key) == "text"]
    found += [k for k, v in row.items() if normalise_name(k) == "messages" and isinstance(v, list)]
    return found[0] if found else None


def _length_in_words(value: Any) -> int:
    if not isinstance(value, list):
        return count_words(value) if isinstance(value, str) and not is_number_or_date(value) else 0
    try:
        return count_words(text_of(value, Counter()) or str(value))
    except NotText:  # if this column is chosen, reading it gives the error
        return count_words(str(value))


def _mean_words(lengths: Mapping[str, list[int]]) -> dict[str, float]:
    """Returns the mean length of each column in which at least half of the values are text."""
    mostly_text = (key for key, each in lengths.items() if each and statistics.median(each))
    return {key: statistics.fmean(filter(None, lengths[key])) for key in mostly_text}


def _column_with_most_words(lengths: Mapping[str, list[int]], name: str) -> str:
    """Returns the only column of words, or the only one of sentences. Raises if there is none."""
    if not (mean_words := _mean_words(lengths)):
        raise _column_error(f"{name} holds no text: each column is empty or numeric", lengths)
    distinct = {normalise_name(key): key for key in reversed(mean_words)}.values()
    *others, best = sorted(distinct, key=mean_words.__getitem__)
    if mean_words[best] == 1:
        for key in lengths:
            has_values = any(lengths[each] for each in lengths if f"{each}.".startswith(f"{key}."))
            if not has_values and not key.startswith(UNNAMED_PREFIX):
                raise _column_error(f"{name} holds no text in {key!r}, only labels", lengths)
    if others:
        second, first = mean_words[others[-1]], mean_words[best]
        if not (second <= _MAX_LABEL_WORDS <= first and 2 * second <= first):
            raise _column_error(f"{name} has no single column of text", lengths)
    if best.startswith(UNNAMED_PREFIX):
        raise _column_error(
            f"{name} has its text in a column with no name, as under a header of two rows",
            lengths,
            f"Name the row that has its name with {option(header_row='N')}, or the column with "
            f"{option(column='NAME')}.",
        )
    return best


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


def text_of(value: Any, skipped_keys: Counter[str]) -> str:
    """Returns a value as text, in which a chat has one line for each turn.

    The keys of a chat whose data is left out, such as tool calls, are counted in `skipped_keys`.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(map(_is_turn, value)):
        return _content_text(value, skipped_keys)
    if isinstance(value, list | dict | bytes):
        raise NotText(
            f"holds {type(value).__name__} data, not text. Name a column of text, or a key inside "
            "this one, as in meta.body. For records inside a record, take them out first, as "
            "`jq -c '.data[]'` does."
        )
    return str(value)


def warn_of_skipped_keys(name: str, skipped_keys: Counter[str]) -> None:
    if skipped_keys:
        log.warning(
            "%s: only the content of each chat turn is read. These keys were left out: %s.",
            name,
            ", ".join(f"{key!r} ({count})" for key, count in skipped_keys.most_common(10)),
        )


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint({*_SPEAKER_KEYS, "type"})


def _content_text(content: Any, skipped_keys: Counter[str]) -> str:
    if isinstance(content, dict):
        return _turn_text(content, skipped_keys)
    if not isinstance(content, list):
        return text_of(content, skipped_keys)
    lines = [_content_text(each, skipped_keys) for each in content if not is_empty(each)]
    return "\n".join(line.removesuffix("\n") for line in lines if line)


def _turn_text(turn: dict[str, Any], skipped_keys: Counter[str]) -> str:
    """Returns the text of a turn, or of one part of a turn's content."""
    # Parquet gives every turn every key, so the content is under the first that is not empty.
    content_key = next((key for key in _CONTENT_KEYS if not is_empty(turn.get(key))), None)
    # Beside a content, a number or a date only describes the turn. Without one it may be the turn.
    unread = [
        key
        for key, value in turn.items()
        if key != content_key and key not in _METADATA_KEYS and not is_empty(value)
        if content_key is None or _may_hold_text(value)
    ]
    has_known_key = turn.keys() & {*_CONTENT_KEYS, *_TOOL_CALL_KEYS}
    if unread and turn.keys() & _SPEAKER_KEYS and not has_known_key:
        raise NotText(
            f"has a chat turn with {', '.join(map(repr, unread[:5]))} and no 'content'. Rename "
            "the key that holds the turn's text to 'content'."
        )
    skipped_keys.update(unread)
    return _content_text(turn[content_key], skipped_keys) if content_key else ""


def _may_hold_text(value: Any) -> bool:
    return (
        not is_number_or_date(value) if isinstance(value, str) else isinstance(value, list | dict)
    )
