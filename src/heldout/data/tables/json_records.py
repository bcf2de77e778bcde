"""The records of JSON Lines, of a JSON array, and of objects laid out over several lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from heldout.data.files import text
from heldout.data.tables.spreadsheets import Located
from heldout.support.errors import HeldoutError, require

_SPACE = re.compile(r"\s*")
_ADVICE = "Mend or remove it. To read the file as plain text, name it *.txt."


def json_rows(chunks: Iterator[str], name: str) -> Iterator[Located]:
    head = ""
    while not head.strip() and (chunk := next(chunks, None)) is not None:
        head += chunk
    is_laid_out = re.match(r"\s*(\[|\{[ \t]*\n)", head)
    values = _Values(chain([head], chunks), name) if is_laid_out else _by_line(head, chunks, name)
    for line, value in values:
        if not isinstance(value, dict | str | None):
            raise HeldoutError(f"{name}: the record at line {line} is not a JSON object. {_ADVICE}")
        yield f"line {line}", value if isinstance(value, dict) else {"text": value}


def _by_line(head: str, chunks: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(chain.from_iterable(text.line_batches(chain([head], chunks))), 1):
        if not line.isspace():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _broken(name, number, error) from None


def _broken(name: str, line: int, error: Exception | str) -> HeldoutError:
    return HeldoutError(
        f"{name}: line {line} is not JSON ({getattr(error, 'msg', error)}). {_ADVICE}"
    )


class _Values:
    """The items of one array, or values that follow each other. It holds one at a time."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name, self._decode = chunks, name, json.JSONDecoder().raw_decode
        self._held, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if not self._takes("["):
            while self._next_mark():
                yield self._line, self._value()
            return
        more = self._next_mark() != "]"
        while more:
            self._next_mark()
            yield self._line, self._value()
            more = self._takes(",")
        require(self._next_mark(), f"{self._name} ends before its array does. Copy it again.")
        if not self._takes("]") or self._next_mark():
            raise _broken(self._name, self._line, "one array, from [ to ], was expected")

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._held, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before the last line end is a real one.
                if "\n" in self._held[error.pos :] or not self._read_more():
                    self._move(max(self._at, min(error.pos, len(self._held) - 1)))
                    raise _broken(self._name, self._line, error) from None
            except (ValueError, RecursionError) as error:
                raise _broken(self._name, self._line, error) from None
            else:
                self._move(end)
                return value

    def _takes(self, mark: str) -> bool:
        found = self._next_mark() == mark
        self._at += found
        return found

    def _next_mark(self) -> str:
        while True:
            self._move(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """As much again as is held, so that a long record is not parsed once for each chunk."""
        parts, size = [self._held[self._at :]], 0
        text.require_record_fits(len(parts[0]))
        while size <= len(parts[0]) and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            size += len(chunk)
        if size:
            self._held, self._at = "".join(parts), 0
        return bool(size)
