"""A source as separate lines or documents, each with the numbers that find it in its file."""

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

ALL = "all"
_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")


class Segment(NamedTuple):
    place: dict[str, Any]  # `file`, and `line` or `document` or both
    text: str | None  # with its final newline. None for a record that has no text
    prefix: str = ""
    kept: Row | None = None


@dataclass(frozen=True)
class Segmentation:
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
        """Each of `keep` may list several columns, with commas."""
        names = [name.strip() for each in keep for name in each.split(",") if name.strip()]
        return Segmentation(
            "document" if per == "document" else "line", separator, names, prefix_column
        )

    @property
    def keeps_all(self) -> bool:
        return list(self.keep) == [ALL]


def segment_groups(source: sources.Files, segmentation: Segmentation) -> Iterator[list[Segment]]:
    """Each batch holds what could be read without waiting."""
    for number, path in enumerate(source.files, 1):
        name = str(path)
        if source.is_table(path):
            yield from _of_table(path, source, segmentation)
            continue
        require(
            not segmentation.keep and not segmentation.prefix_column,
            f"--keep and --prefix-column name columns, but {text.display_name(path)} is read as "
            f"plain text. Tables end in {formats.TABLE_EXTENSIONS}; for a pipe, add --column NAME.",
        )
        chunks = text.read_chunks(path, source.options.encoding)
        if not path.is_file():
            chunks = _noting_records(chunks)
        if segmentation.unit == "document" and not (source.is_one_text or segmentation.separator):
            for _, each in _documents(chunks, None, has_blocks=False):  # the file is the document
                yield [Segment({"file": name, "document": number}, each)]
        else:
            yield from of_text(chunks, segmentation, {"file": name})


def _noting_records(chunks: Iterator[str]) -> Iterator[str]:
    for chunk in islice(chunks, 1):
        if re.match(r'[\[\s]*\{\s*"', chunk):
            log.warning("This pipe looks like JSON, and is read as plain text. Add --column NAME.")
        yield chunk
    yield from chunks


def of_text(
    chunks: Iterable[str], segmentation: Segmentation, place: dict[str, Any]
) -> Iterator[list[Segment]]:
    if segmentation.unit == "document":
        documents = _documents(chunks, segmentation.separator, has_blocks=True)
        yield from ([Segment(place | {"document": number}, each)] for number, each in documents)
        return
    first = 1
    for lines in text.line_batches(chunks):
        yield [Segment({**place, "line": number}, line) for number, line in enumerate(lines, first)]
        first += len(lines)


def _documents(
    chunks: Iterable[str], separator: str | None, has_blocks: bool
) -> Iterator[tuple[int, str]]:
    """Numbered, and without what parts them, so that equal documents are equal texts."""
    pieces = sources.document_pieces(chunks, separator, has_blocks, keep_separators=False)
    number = 0
    for document in sources.joined(pieces):
        has_text = bool(document) and not document.isspace()
        number += has_text or bool(separator)  # a separator can end an empty one
        if has_text:
            start = _LEADING_BLANK_LINES.match(document).end()  # type: ignore[union-attr]
            end = document.find("\n", len(document.rstrip()))
            yield number, document[start : end if end >= 0 else None] + "\n"


def _of_table(
    path: Path, source: sources.Files, segmentation: Segmentation
) -> Iterator[list[Segment]]:
    prefixes = [segmentation.prefix_column] if segmentation.prefix_column else []
    needed = [*prefixes, *(() if segmentation.keeps_all else segmentation.keep)]
    line, skipped_keys = 1, Counter[str]()
    for number, record in enumerate(read_records(path, source.options, needed, prefixes), 1):
        place, row = {"file": str(path), "document": number}, record.row
        kept = (
            row
            if segmentation.keeps_all
            else {key: _value(row, key) for key in segmentation.keep} or None
        )
        prefix = _prefix(row, prefixes[0], place, skipped_keys) if prefixes else ""
        parts: list[tuple[dict[str, int], str | None]]
        if segmentation.unit == "line":
            # An empty record counts as a line, so that records of one line keep their numbers.
            texts = [e + "\n" for e in record.text[:-1].split("\n")] if record.text else [None]
            parts = [({"line": index}, each) for index, each in enumerate(texts, line)]
            line += len(texts)
        else:
            found = _documents([record.text or ""], segmentation.separator, has_blocks=False)
            parts = [({"part": n} if segmentation.separator else {}, each) for n, each in found]
        yield [Segment(place | own, each, prefix, kept) for own, each in parts or [({}, None)]]
    warn_of_skipped_keys(text.display_name(path), skipped_keys)


def _value(row: Row, key: str) -> Any:
    value = columns.look_up(row, key)
    return None if value is ABSENT else value


def _prefix(row: Row, key: str, place: dict[str, Any], skipped_keys: Counter[str]) -> str:
    value = _value(row, key)
    if is_empty(value) and not isinstance(value, str):  # a space is a prefix
        return ""
    try:
        prefix = text_of(value, skipped_keys)
    except NotText as error:
        where = f"{place['file']}: {key!r} in record {place['document']}"
        raise HeldoutError(f"{where} {error}") from None
    return text.normalise(prefix, final_newline=isinstance(value, list))
