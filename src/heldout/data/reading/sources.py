"""Streams a source's text for every command, and marks where documents, lines or sentences end."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Protocol

from heldout.data.files import text
from heldout.data.files.options import ReadOptions
from heldout.data.tables import formats
from heldout.data.tables.records import read_records
from heldout.support.errors import HeldoutError, require

# A chunk of text, and whether it is the last of its unit (a document, line or sentence).
MarkedChunk = tuple[str, bool]

_BLANK_LINES = r"\n(?:[ \t]*\n)+"
_WIKITEXT_START = re.compile(r" \n = [^=\n][^\n]* = \n \n")
_WIKITEXT_ARTICLE = rf"\n(?={_WIKITEXT_START.pattern})"
_SENTENCE_END = r"""[.!?؟।]["'”’)\]]*\s+|[。！？]+[”」』]*\s*|""" + _BLANK_LINES
_MAX_SEPARATOR_LENGTH = 4096


class Source(Protocol):
    """Text that can be read repeatedly, from files or from a Hub data set."""

    @property
    def files(self) -> tuple[Path, ...]:
        """The files whose content decides the text."""

    @property
    def is_one_text(self) -> bool:
        """Whether the source is a single plain file, in which blank lines end documents."""

    def parts(self) -> Iterator[Iterable[str]]:
        """Yields each file or record as a stream of chunks."""


@dataclass(frozen=True)
class Files:
    """A source made of local files, each read as plain text or as a table."""

    files: tuple[Path, ...]
    options: ReadOptions = field(default_factory=ReadOptions)

    def require_tables(self) -> None:
        """Raises if an option for tables is set, and none of the files is a table."""
        named = self.options.table_options
        require(
            not named or any(map(self.is_table, self.files)),
            f"A {(named or [''])[0].replace('_', ' ')} was named, but {self.files[0]} is read as "
            f"plain text. Tables are known by their extensions: {formats.TABLE_EXTENSIONS}.",
        )

    @property
    def is_one_text(self) -> bool:
        return len(self.files) == 1 and not self.is_table(self.files[0])

    def parts(self) -> Iterator[Iterable[str]]:
        return chain.from_iterable(self.by_file())

    def by_file(self) -> Iterator[Iterable[Iterable[str]]]:
        """Yields the parts of each file: a table's records, or a plain text as one part."""
        self.require_tables()
        for path in self.files:
            if self.is_table(path):
                yield ([r.text] for r in read_records(path, self.options) if r.text)
            else:
                yield [text.read_chunks(path, self.options.encoding)]

    def is_table(self, path: Path) -> bool:
        """Returns whether a file is a table. A pipe is one if an option for tables is set."""
        return bool(formats.format_of(path) or (self.options.table_options and not path.is_file()))


def chunks_of(source: Source) -> Iterator[str]:
    return chain.from_iterable(source.parts())


def units(source: Source, unit: str, separator: str | None = None) -> Iterator[MarkedChunk]:
    """Yields all of a source's text, marked where each document, line or sentence ends."""
    for part in source.parts():
        yield from unit_chunks(part, unit, separator, source.is_one_text)


def unit_chunks(
    chunks: Iterable[str], unit: str, separator: str | None, has_blocks: bool
) -> Iterator[MarkedChunk]:
    """Yields one file or record, marked where each document, line or sentence ends."""
    if unit == "document":
        return document_chunks(chunks, separator, has_blocks)
    return _cut_unless_empty(chunks, lambda _: r"\n" if unit == "line" else _SENTENCE_END)


def document_chunks(
    chunks: Iterable[str], separator: str | None, has_blocks: bool, keep_separators: bool = True
) -> Iterator[MarkedChunk]:
    """Yields a text, marked where each document ends.

    With no separator the text is one document, unless `has_blocks` makes blank lines or
    WikiText's article titles end documents.
    """

    def pattern(first: str) -> str | None:
        if separator is None and has_blocks:
            return _WIKITEXT_ARTICLE if _WIKITEXT_START.match(first) else _BLANK_LINES
        return separator

    return _cut_unless_empty(chunks, pattern, keep_separators)


def _cut_unless_empty(
    chunks: Iterable[str], pattern_for: Callable[[str], str | None], keep_separators: bool = True
) -> Iterator[MarkedChunk]:
    chunks = iter(chunks)
    if first := next(chunks, ""):
        yield from cut(chain([first], chunks), pattern_for(first), keep_separators)


def join_units(pieces: Iterable[MarkedChunk]) -> Iterator[str]:
    """Yields each unit as one string."""
    unit, size = [], 0
    for piece, ends_unit in pieces:
        unit.append(piece)
        size += len(piece)
        text.require_record_fits(size)
        if ends_unit:
            yield "".join(unit)
            unit, size = [], 0


def compile_separator(pattern: str) -> re.Pattern[str]:
    # A marker such as <|endoftext|> stands for itself, not for three alternatives.
    pattern = re.sub(r"<\|\w+\|>", lambda marker: re.escape(marker[0]), pattern)
    try:
        return re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise HeldoutError(
            f"The separator {pattern!r} is not a regular expression: {error}."
        ) from None


def cut(
    chunks: Iterable[str], pattern: str | None, keep_separators: bool = True
) -> Iterator[MarkedChunk]:
    """Yields a text, with a unit ending after each match of `pattern` and at the very end."""
    separator = compile_separator(pattern) if pattern else None
    buffer, start = "", 0  # buffer[:start] is already yielded, and stays for ^ to look back at
    for chunk in chain(chunks, [None]):
        buffer += chunk or ""
        # A match near the end of the buffer may still grow, so it waits for the next chunk.
        # A kept separator at the very end belongs to the last unit, and starts no empty one.
        safe_end = len(buffer) - (keep_separators if chunk is None else _MAX_SEPARATOR_LENGTH)
        for match in separator.finditer(buffer, start) if separator else ():
            if match.end() > safe_end:
                safe_end = min(safe_end, match.start())
                break
            if match.end() > start:
                yield buffer[start : match.end() if keep_separators else match.start()], True
                start = match.end()
        if chunk is None:
            yield buffer[start:], True
        elif safe_end > start:
            yield buffer[start:safe_end], False
            start = safe_end
        dropped = max(0, start - 1)
        buffer, start = buffer[dropped:], start - dropped
