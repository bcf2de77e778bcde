"""Cuts a source into segments: lines or documents that are scored separately."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from heldout.data.files import text
from heldout.data.reading import sources
from heldout.data.tables import columns, formats
from heldout.data.tables.cells import is_empty
from heldout.data.tables.columns import ABSENT
from heldout.data.tables.records import read_records
from heldout.data.tables.rows import Row
from heldout.data.tables.values import NotText, text_of, warn_of_skipped_keys
from heldout.support.errors import HeldoutError, log, require

_ALL_COLUMNS = "all"
_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")


class Segment(NamedTuple):
    """One line or document to score, with its location in its file."""

    place: dict[str, Any]  # `file`, and `line` or `document` or both
    text: str | None  # with its final newline. None for a record that has no text
    prefix: str = ""  # context that is given to the model and not scored
    kept: Row | None = None  # the columns that --keep copies to the output


@dataclass(frozen=True)
class Segmentation:
    """How to cut a source into segments, and which columns of a table go with each."""

    unit: Literal["line", "document"]
    separator: str | None = None
    keep: Sequence[str] = ()
    prefix_column: str | None = None

    def __post_init__(self) -> None:
        require(self.unit == "document" or not self.separator, "--separator needs --per document.")

    @staticmethod
    def of(
        per: str, separator: str | None, keep: Iterable[str], prefix_column: str | None
    ) -> "Segmentation":
        """Takes the command line's options. An item of `keep` may list several columns."""
        names = [name.strip() for each in keep for name in each.split(",") if name.strip()]
        return Segmentation(
            "document" if per == "document" else "line", separator, names, prefix_column
        )

    @property
    def keeps_all(self) -> bool:
        return list(self.keep) == [_ALL_COLUMNS]


def segment_groups(source: sources.Files, segmentation: Segmentation) -> Iterator[list[Segment]]:
    """Yields a source's segments in lists, each of what could be read without blocking."""
    for number, path in enumerate(source.files, 1):
        name = str(path)
        if source.is_table(path):
            yield from _table_segments(path, source, segmentation)
            continue
        require(
            not segmentation.keep and not segmentation.prefix_column,
            f"--keep and --prefix-column name columns, but {text.display_name(path)} is read as "
            f"plain text. Tables end in {formats.TABLE_EXTENSIONS}; for a pipe, add --column NAME.",
        )
        chunks = text.read_chunks(path, source.options.encoding)
        if not path.is_file():
            chunks = _warn_if_json(chunks)
        if segmentation.unit == "document" and not (source.is_one_text or segmentation.separator):
            for _, each in _documents(chunks, None, has_blocks=False):  # the file is the document
                yield [Segment({"file": name, "document": number}, each)]
        else:
            yield from text_segments(chunks, segmentation, {"file": name})


def _warn_if_json(chunks: Iterator[str]) -> Iterator[str]:
    for chunk in islice(chunks, 1):
        if re.match(r'[\[\s]*\{\s*"', chunk):
            log.warning("This pipe looks like JSON, and is read as plain text. Add --column NAME.")
        yield chunk
    yield from chunks


def text_segments(
    chunks: Iterable[str], segmentation: Segmentation, place: dict[str, Any]
) -> Iterator[list[Segment]]:
    """Yields the segments of a plain text in lists, with `place` added to their locations."""
    if segmentation.unit == "document":
        documents = _documents(chunks, segmentation.separator, has_blocks=True)
        yield from ([Segment(place | {"document": number}, each)] for number, each in documents)
        return
    first = 1
    for lines in text.line_batches(chunks):
        yield [Segment({**place, "line": number}, line) for number, line in enumerate(lines, first)]
        first += len(lines)


def trimmed_documents(texts: Iterable[str], separator: str | None) -> list[str]:
    """Returns documents that are already cut apart, without separators and outer blank lines."""
    return [each for text in texts for _, each in _documents([text], separator, has_blocks=False)]


def _documents(
    chunks: Iterable[str], separator: str | None, has_blocks: bool
) -> Iterator[tuple[int, str]]:
    """Yields numbered documents without their separators, so that equal ones score alike."""
    pieces = sources.document_chunks(chunks, separator, has_blocks, keep_separators=False)
    number = 0
    for document in sources.join_units(pieces):
        has_text = bool(document) and not document.isspace()
        number += has_text or bool(separator)  # a separator can end an empty one
        if has_text:
            start = _LEADING_BLANK_LINES.match(document).end()  # type: ignore[union-attr]
            end = document.find("\n", len(document.rstrip()))
            yield number, document[start : end if end >= 0 else None] + "\n"


def _table_segments(
    path: Path, source: sources.Files, segmentation: Segmentation
) -> Iterator[list[Segment]]:
    prefix_columns = [segmentation.prefix_column] if segmentation.prefix_column else []
    required = [*prefix_columns, *(() if segmentation.keeps_all else segmentation.keep)]
    line, skipped_keys = 1, Counter[str]()
    records = read_records(path, source.options, required, excluded=prefix_columns)
    for number, record in enumerate(records, 1):
        place, row = {"file": str(path), "document": number}, record.row
        kept = (
            row
            if segmentation.keeps_all
            else {key: _column_value(row, key) for key in segmentation.keep} or None
        )
        prefix = _prefix_text(row, prefix_columns[0], place, skipped_keys) if prefix_columns else ""
        parts: list[tuple[dict[str, int], str | None]]
        if segmentation.unit == "line":
            # An empty record counts as a line, so that records of one line keep their numbers.
            texts = [e + "\n" for e in record.text[:-1].split("\n")] if record.text else [None]
            parts = [({"line": index}, each) for index, each in enumerate(texts, line)]
            line += len(texts)
        else:
            found = _documents([record.text or ""], segmentation.separator, has_blocks=False)
            parts = [({"part": n} if segmentation.separator else {}, each) for n, each in found]
        parts = parts or [({}, None)]  # a record with no text still gets its row of output
        yield [Segment(place | numbers, each, prefix, kept) for numbers, each in parts]
    warn_of_skipped_keys(text.display_name(path), skipped_keys)


def _column_value(row: Row, key: str) -> Any:
    value = columns.look_up(row, key)
    return None if value is ABSENT else value


def _prefix_text(row: Row, key: str, place: dict[str, Any], skipped_keys: Counter[str]) -> str:
    value = _column_value(row, key)
    if is_empty(value) and not isinstance(value, str):  # a space is a prefix
        return ""
    try:
        prefix = text_of(value, skipped_keys)
    except NotText as error:
        where = f"{place['file']}: {key!r} in record {place['document']}"
        raise HeldoutError(f"{where} {error}") from None
    return text.normalise(prefix, final_newline=isinstance(value, list))
