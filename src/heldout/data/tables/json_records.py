"""Reads the records of JSON Lines, of a JSON array, and of objects printed over several lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from heldout.data.files import text
from heldout.data.files.options import option
from heldout.data.tables.columns import ABSENT, look_up
from heldout.data.tables.rows import LocatedRow
from heldout.support.errors import HeldoutError, require

_WHITESPACE = re.compile(r"\s*")
_FIX = "Fix or remove it. To read the file as plain text, name it *.txt."


def json_rows(chunks: Iterator[str], name: str, column: str | None) -> Iterator[LocatedRow]:
    values = _parse(chunks, name)
    first_values = list(islice(values, 1))
    if first_values and _is_whole_table(first_values[0][1], column):
        first_values += islice(values, 1)
        require(
            len(first_values) > 1,
            f"{name} holds a whole table in one JSON object, as pandas writes it by default. Save "
            'one object for each record, as `to_json(path, orient="records", lines=True)` does.\n'
            f"If it is one record, name the key of its text with {option(column='KEY.KEY')}.",
        )
    for line, value in chain(first_values, values):
        if not isinstance(value, dict | str | None):
            raise HeldoutError(f"{name}: the record at line {line} is not a JSON object. {_FIX}")
        yield f"line {line}", value if isinstance(value, dict) else {"text": value}


def _is_whole_table(value: Any, column: str | None) -> bool:
    """Returns whether an object has the shape {column: {row: cell}} or {row: {column: cell}}.

    Reading such an object as one record would keep one cell and lose the other rows.
    """
    if not isinstance(value, dict):
        return False
    named = look_up(value, column) if column else ABSENT
    if named is not ABSENT and not isinstance(named, dict):
        return False
    inner = list(value.values())
    if len(inner) > 1 and all(isinstance(e, dict) and e.keys() == inner[0].keys() for e in inner):
        return True
    # A single column shows itself only by its row numbers.
    rows = inner[0] if len(inner) == 1 and isinstance(inner[0], dict) else value
    return len(rows) > 1 and all(map(str.isdigit, rows))


def _parse(chunks: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """Yields each record's line number and value."""
    start = ""
    while not start.strip() and (chunk := next(chunks, None)) is not None:
        start += chunk
    chunks = chain([start], chunks)
    if re.match(r"\s*(\[|\{[ \t]*\n)", start):  # an array, or an object over several lines
        yield from _StreamingParser(chunks, name)
        return
    for number, line in enumerate(chain.from_iterable(text.line_batches(chunks)), 1):
        if not line.isspace():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _syntax_error(name, number, error) from None


def _syntax_error(name: str, line: int, error: Exception | str) -> HeldoutError:
    return HeldoutError(f"{name}: line {line} is not JSON ({getattr(error, 'msg', error)}). {_FIX}")


class _StreamingParser:
    """Parses the items of one array, or consecutive values, with only one in memory at a time."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name, self._decode = chunks, name, json.JSONDecoder().raw_decode
        self._buffer, self._position, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if not self._accept("["):
            while self._peek():
                yield self._line, self._parse_value()
            return
        has_more = self._peek() != "]"
        while has_more:
            self._peek()
            yield self._line, self._parse_value()
            has_more = self._accept(",")
        require(self._peek(), f"{self._name} ends before its array does. Copy it again.")
        if not self._accept("]") or self._peek():
            raise _syntax_error(self._name, self._line, "one array, from [ to ], was expected")

    def _parse_value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more input cannot mend an error in a whole line.
                if "\n" in self._buffer[error.pos :] or not self._read_more():
                    self._advance_to(max(self._position, min(error.pos, len(self._buffer) - 1)))
                    raise _syntax_error(self._name, self._line, error) from None
            except (ValueError, RecursionError) as error:
                raise _syntax_error(self._name, self._line, error) from None
            else:
                self._advance_to(end)
                return value

    def _accept(self, character: str) -> bool:
        """Consumes the character if it comes next, and returns whether it did."""
        is_next = self._peek() == character
        self._position += is_next
        return is_next

    def _peek(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the input."""
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._position)
            self._advance_to(whitespace.end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the unparsed input, so that a long record is not parsed once for each chunk."""
        parts, size = [self._buffer[self._position :]], 0
        text.require_record_fits(len(parts[0]))
        while size <= len(parts[0]) and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            size += len(chunk)
        if size:
            self._buffer, self._position = "".join(parts), 0
        return bool(size)
