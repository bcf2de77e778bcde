"""Streams a source's text for every command, and marks where documents, lines or sentences end."""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain
from os.path import commonpath
from pathlib import Path
from typing import Any, BinaryIO, Self

from heldout.data.cache import cached_bytes, cached_file, content_hashes
from heldout.data.reading import tables, text
from heldout.data.reading.layouts import ReadOptions, TableLayout
from heldout.data.reading.records import LocatedRow, Record, find_text_column, read_records
from heldout.options import RowOptions
from heldout.support.errors import HeldoutError, require

# How a source's tables are read, as JSON: the fields of each `TableLayout`, by the file's name.
Layouts = dict[str, dict[str, Any]]
# A chunk of text, and whether it is the last of its unit (a document, line or sentence).
MarkedChunk = tuple[str, bool]

_BLANK_LINES = r"\n(?:[ \t]*\n)+"
_WIKITEXT_START = re.compile(r" \n = [^=\n][^\n]* = \n \n")
_WIKITEXT_ARTICLE = rf"\n(?={_WIKITEXT_START.pattern})"
# In a text that only mentions the marker, it stands in quotes or among the words of a line.
_END_OF_TEXT = re.compile(r"(?m)^<\|endoftext\|>|<\|endoftext\|>(?: *$|\w| [A-Z])")
_SENTENCE_END = r"""[.!?؟।]["'”’)\]]*\s+|[。！？]+[”」』]*\s*|""" + _BLANK_LINES
_MAX_SEPARATOR_LENGTH = 4096
# What nobody means as a pattern: a word in brackets, such as [SEP], or one sign, as in ||| or ***.
# Anchors and newlines around it keep their meaning.
LITERAL_SEPARATOR = re.compile(
    r"((?:\^(?!\^)|\\n|\s)*)"
    r"([-=# ]*(?:\[+|\(|<\|)/?\w[\w ]+(?:\]+|\)|\|>)[-=# ]*|([*.|+?$^])(?: ?\3)+|\|)"
    r"((?:\$|\\n|\s)*)"
)
_JSON_RECORD = re.compile(r'[\[\s]*\{\s*"')
_PIPED_RECORDS = (
    f"This pipe holds JSON. Name the key of its text with {text.option(column='NAME')}. To read "
    "it as plain text, save it as a .txt file."
)
_OTHER_TABLES = "*"  # the name under which Layouts hold the layout of each table that is not listed


@dataclass(frozen=True)
class Files:
    """A source made of local files, each read as plain text or as a table."""

    files: tuple[Path, ...]
    options: ReadOptions = field(default_factory=ReadOptions)
    layouts: Layouts = field(default_factory=dict)
    chat_template: str | None = None  # for the tables whose layout is not fixed yet

    def require_tables(self) -> None:
        """Raises if an option for tables is set, and none of the files is a table."""
        named = self.options.table_options
        require(
            not named or any(map(self.is_table, self.files)),
            f"{self.files[0]} is read as plain text, which has no {' or '.join(named)}. Tables "
            f"are known by their extensions: {tables.TABLE_EXTENSIONS}.",
        )

    @property
    def is_one_text(self) -> bool:
        """Whether this is a single plain file, in which blank lines end documents."""
        return len(self.files) == 1 and not self.is_table(self.files[0])

    def by_file(self) -> Iterator[Iterable[Iterable[str]]]:
        """Yields each file's parts as streams of chunks: a table's records, or a whole text."""
        self.require_tables()
        for path in self.files:
            if self.is_table(path):
                yield ([each.text] for each in self.table(path).records() if each.text)
            else:
                yield [plain_chunks(path, self.options.encoding)]

    def is_table(self, path: Path) -> bool:
        """Returns whether a file is a table. A pipe is one if an option for tables is set."""
        return bool(tables.format_of(path) or (self.options.table_options and not path.is_file()))

    def table(self, path: Path, scoring: RowOptions | None = None) -> tables.Table:
        fields = self.layouts.get(self.table_names[path], self.layouts.get(_OTHER_TABLES))
        if fields is not None:
            return tables.Table(path, self.options, TableLayout(**fields))
        table = tables.Table(path, self.options, None, scoring)
        table.layout = replace(table.layout, chat_template=self.chat_template)
        return table

    def with_layouts(self, recorded: Layouts | None = None) -> Self:
        """Returns this source with its tables' layouts fixed: a run's own, or those found now."""
        if recorded or not self.table_names:
            return replace(self, layouts=recorded or {})
        # Finding a layout can take a pass over a whole TSV file or workbook.
        names = self.table_names
        key = [content_hashes(names), [*names.values()], vars(self.options), self.chat_template]
        found = cached_bytes("layouts", key, lambda: json.dumps(self._find_layouts()).encode())
        return replace(self, layouts=json.loads(found))

    def _find_layouts(self) -> Layouts:
        found = {name: self.table(path).layout for path, name in self.table_names.items()}
        [(commonest, count)] = Counter(found.values()).most_common(1)
        if count > 1:  # a corpus may have a million files
            found = {_OTHER_TABLES: commonest} | {k: v for k, v in found.items() if v != commonest}
        return {name: layout.fields() for name, layout in found.items()}

    @cached_property
    def table_names(self) -> dict[Path, str]:
        """The name of each table below the folder that holds them all, wherever that is."""
        paths = {path: path.absolute() for path in self.files if self.is_table(path)}
        folder = commonpath([each.parent for each in paths.values()] or [Path()])
        return {path: each.relative_to(folder).as_posix() for path, each in paths.items()}


@dataclass(frozen=True)
class Records:
    """A source of records that are not read from files here, such as a list or a Hub data set."""

    rows: Callable[[], Iterable[Mapping[str, Any] | str | None]]
    name: str
    column: str | None = None
    files: tuple[Path, ...] = ()
    layouts: Layouts = field(default_factory=dict)
    is_one_text: bool = False
    chat_template: str | None = None

    def by_file(self) -> Iterator[Iterable[Iterable[str]]]:
        """Yields the records as one file, however they are stored."""
        yield ([each.text] for each in self.records() if each.text)

    def records(self) -> Iterator[Record]:
        [layout] = self.with_layouts(self.layouts).layouts.values()
        column, template = layout.get("column"), layout.get("chat_template")
        return read_records(self._located_rows(), column, self.name, None, template)

    def with_layouts(self, recorded: Layouts | None = None) -> Self:
        if recorded:
            return replace(self, layouts=recorded)
        column = find_text_column(self._located_rows, self.column, self.name, RowOptions())
        layout = TableLayout(column, chat_template=self.chat_template)
        return replace(self, layouts={_OTHER_TABLES: layout.fields()})

    def _located_rows(self) -> Iterator[LocatedRow]:
        for number, row in enumerate(self.rows(), 1):
            if not isinstance(row, str | Mapping | None):
                raise HeldoutError(
                    f"{self.name} must hold strings or dictionaries, and index {number - 1} holds "
                    f"{type(row).__name__}. Give each document as one string."
                )
            yield f"row {number}", row if isinstance(row, Mapping) else {"text": row}


# Text that can be read repeatedly, and can tell a run how it is read.
Source = Files | Records


def plain_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """Streams a plain text. Records in a pipe, which has no extension, are not taken for one."""
    chunks = text.read_chunks(path, encoding)
    first = next(chunks, "")
    require(path.is_file() or not _JSON_RECORD.match(first), _PIPED_RECORDS)
    return chain([first], chunks)


def cached_copy(location: str, options: ReadOptions) -> Path:
    """Copies standard input ("-") or a named pipe into the cache, since training reads it often."""
    pipe = sys.stdin.buffer if location == "-" else Path(location)
    return _copy(pipe, bool(options.table_options), options.encoding)


@cache  # a sweep's later jobs and the demo's baselines would find the pipe empty
def _copy(pipe: BinaryIO | Path, is_table: bool, encoding: str | None) -> Path:
    with pipe.open("rb") if isinstance(pipe, Path) else pipe as stream:
        copy = cached_file("piped.txt", iter(partial(stream.read, text.CHUNK_SIZE), b""))
    head = next(text.read_chunks(copy, encoding), "")
    if is_table:
        return cached_file(f"piped.{tables.extension_of_pipe(head)}", text.read_span(copy))
    require(not _JSON_RECORD.match(head), _PIPED_RECORDS)
    return copy


def chunks_of(source: Source) -> Iterator[str]:
    return (chunk for parts in source.by_file() for chunks in parts for chunk in chunks)


def document_marker(head: str) -> str | None:
    """Returns the pattern that ends documents, if a text's start shows that it marks them."""
    if _WIKITEXT_START.match(head):
        return _WIKITEXT_ARTICLE
    # The plain search comes first because it is much faster.
    is_marked = "<|endoftext|>" in head and _END_OF_TEXT.search(head, 0, text.CHUNK_SIZE)
    return r"<|endoftext|>(?:[ \t]*\n)*" if is_marked else None


def unit_chunks(
    chunks: Iterable[str],
    unit: str,
    separator: str | None,
    has_blocks: bool,
    keep_separators: bool = True,
) -> Iterator[MarkedChunk]:
    """Yields one file or record, marked where each document, line or sentence ends.

    With no separator the text is one document, unless `has_blocks` lets its own markers,
    or else blank lines, end documents.
    """
    chunks = iter(chunks)
    if not (first := next(chunks, "")):
        return
    if unit != "document":
        separator = r"\n" if unit == "line" else _SENTENCE_END
    elif separator is None and has_blocks:
        while len(first) < text.CHUNK_SIZE and (more := next(chunks, "")):  # a pipe gives little
            first += more
        separator = document_marker(first) or _BLANK_LINES
    yield from cut(chain([first], chunks), separator, keep_separators)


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
    if literal := LITERAL_SEPARATOR.fullmatch(pattern):
        pattern = literal[1] + re.escape(literal[2]) + literal[4]
    # Anywhere in a pattern, <|endoftext|> stands for itself, not for three alternatives.
    pattern = re.sub(r"<\|\w+\|>", lambda marker: re.escape(marker[0]), pattern)
    try:
        return re.compile(pattern, re.MULTILINE)
    except re.error as error:
        problem = f"The separator {pattern!r} is no regular expression: {error}."
        raise HeldoutError(f"{problem} To match that text, write {re.escape(pattern)}") from None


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
