"""Cuts a source into segments: lines or documents that are scored separately."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from heldout.data.reading import records, sources, tables, text
from heldout.data.reading.files import find_files
from heldout.data.reading.layouts import ReadOptions, count_words
from heldout.data.reading.records import Row
from heldout.data.reading.sources import Files
from heldout.support.errors import HeldoutError, log, require

_MAX_GROUP_SEGMENTS = 1 << 13
_SAMPLE_RECORDS = 50
_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")


class Segment(NamedTuple):
    """One line or document to score, with its location in its file."""

    place: dict[str, Any]  # `file`, and `line` or `document` or both
    text: str | None  # with its final newline. None for a record that has no text
    prefix: str = ""  # context that is given to the model and not scored
    kept: Row | None = None  # the columns that --keep copies to the output
    records: Sequence["Segment"] = ()  # with --group, those whose texts are joined in this one


@dataclass(frozen=True)
class Segmentation:
    """How to cut a source into segments, and which columns of a table go with each."""

    unit: str  # "line" or "document"
    separator: str | None = None
    keep: Sequence[str] = ()
    prefix_column: str | None = None
    group: Sequence[str] = ()  # records that agree in these columns are one running text
    needs_context: bool = False  # whether a table with one word in each record is a mistake

    @property
    def keeps_all(self) -> bool:
        return list(self.keep) == ["all"]


@dataclass(frozen=True)
class Inputs:
    """The files to score, how to cut them into segments, and which shard of those to take."""

    sources: Sequence[Files]
    segmentation: Segmentation
    shard: tuple[int, int] = (1, 1)  # its number, from 1, and the number of shards

    @staticmethod
    def of(
        locations: Sequence[str],
        options: ReadOptions,
        segmentation: Segmentation,
        shard: str | None = None,
    ) -> "Inputs":
        """Finds the files at each location. `shard` is the text of --shard, such as "2/8"."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", (shard or "1/1").strip())
        index, total = map(int, match.groups()) if match else (0, 0)
        require(1 <= index <= total, f"--shard is I/N with I from 1 to N, as in 2/8, not {shard}.")
        found = [find_files(location) for location in locations]
        Files(tuple(chain.from_iterable(found)), options).require_tables()
        return Inputs([Files(files, options) for files in found], segmentation, (index, total))

    @property
    def has_tables(self) -> bool:
        return any(source.is_table(path) for source in self.sources for path in source.files)

    @property
    def size(self) -> int | None:
        """The approximate number of characters to score, or None if only reading can tell."""
        files = [path for source in self.sources for path in source.files]
        if self.has_tables or any(not p.is_file() or tables.is_compressed(p) for p in files):
            return None
        return sum(path.stat().st_size for path in files) // self.shard[1]

    def groups(self, characters: int) -> Iterator[list[Segment]]:
        """Yields the segments in groups of about this many characters.

        A bad record raises only after the segments before it have been yielded.
        """
        (index, total), group, size = self.shard, list[Segment](), 0
        count, has_text = 0, False
        try:
            for source in self.sources:
                is_typed = source.files == (text.STDIN,) and source.is_one_text
                for batch in segment_groups(source, self.segmentation):
                    has_text = has_text or any(each.text for each in batch)
                    size += len(str(batch[0].kept or ""))  # the lines of a record share it
                    for each in batch[(index - 1 - count) % total :: total]:
                        group.append(each)
                        size += len(each.text or "") + len(each.prefix)
                        if size >= characters or len(group) >= _MAX_GROUP_SEGMENTS:
                            yield group
                            group, size = [], 0
                    count += len(batch)
                    if is_typed and self.segmentation.unit == "line":  # answer each at once
                        yield group
                        group, size = [], 0
        except HeldoutError:
            yield group
            raise
        yield group
        if not has_text:  # an empty text file may be one part of a corpus, so it only warns
            first = text.display_name(self.sources[0].files[0])
            require(not self.has_tables, f"{first} holds no text, so nothing was scored.")
            log.warning("%s holds no text.", first)


def segment_groups(source: Files, segmentation: Segmentation) -> Iterator[list[Segment]]:
    """Yields a source's segments in lists, each of what could be read without blocking."""
    for number, path in enumerate(source.files, 1):
        name = str(path)
        if source.is_table(path):
            yield from _table_segments(path, source, segmentation)
            continue
        require(
            not (segmentation.keep or segmentation.prefix_column or segmentation.group),
            f"{text.display_name(path)} is read as plain text, which has no columns for --keep, "
            f"--group or --prefix-column. Tables end in {tables.TABLE_EXTENSIONS}; for a pipe, add "
            "--column NAME.",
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
    first = next(chunks, "")
    if re.match(r'[\[\s]*\{\s*"', first):
        log.warning("This pipe looks like JSON, and is read as plain text. Add --column NAME.")
    return chain([first], chunks)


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
    pieces = sources.unit_chunks(chunks, "document", separator, has_blocks, keep_separators=False)
    number = 0
    for document in sources.join_units(pieces):
        has_text = bool(document) and not document.isspace()
        number += has_text or bool(separator)  # a separator can end an empty one
        if has_text:
            start = _LEADING_BLANK_LINES.match(document).end()  # type: ignore[union-attr]
            end = document.find("\n", len(document.rstrip()))
            yield number, document[start : end if end >= 0 else None] + "\n"


def _table_segments(path: Path, source: Files, cuts: Segmentation) -> Iterator[list[Segment]]:
    other_columns = [*filter(None, [cuts.prefix_column]), *cuts.group]
    table = source.table(path, excluded=other_columns)
    for column in [*other_columns, *(() if cuts.keeps_all else cuts.keep)]:
        records.require_column(table.preview(), column, table.name)
    require(
        not (cuts.needs_context and _has_a_word_in_each_row(table)),
        f"{table.name} has one word in each row, so each would be scored with no context. Name the "
        "column that says which text a word belongs to, with --group COLUMN. To score each word "
        "alone, use --per line.",
    )
    line, groups = 1, defaultdict[str, list[Segment]](list)
    for number, (content, prefix, row) in enumerate(table.records(cuts.prefix_column), 1):
        kept = row if cuts.keeps_all else {key: records.look_up(row, key) for key in cuts.keep}
        place = {"file": str(path), "document": number}
        parts: list[tuple[dict[str, int], str | None]]
        if cuts.group:
            values = [records.look_up(row, column) for column in cuts.group]
            require(
                not content or all(value not in (None, "") for value in values),
                f"{table.name}: record {number} has no value for --group. Fill in every row.",
            )
            groups[str(values)].append(Segment(place, content and content.strip(), kept=kept))
            continue
        if cuts.unit == "line":
            # An empty record counts as a line, so that records of one line keep their numbers.
            texts = [each + "\n" for each in content[:-1].split("\n")] if content else [None]
            parts = [({"line": index}, each) for index, each in enumerate(texts, line)]
            line += len(texts)
        else:
            found = _documents([content or ""], cuts.separator, has_blocks=False)
            parts = [({"part": n} if cuts.separator else {}, each) for n, each in found]
        parts = parts or [({}, None)]  # a record with no text still gets its row of output
        yield [Segment(place | numbers, each, prefix, kept or None) for numbers, each in parts]
    for members in groups.values():  # a group's records may lie anywhere in the table
        joined = " ".join(each.text for each in members if each.text)
        yield [Segment({}, joined or None, records=members)]


def _has_a_word_in_each_row(table: tables.Table) -> bool:
    counts = []
    with suppress(HeldoutError):  # a bad record is reported when its turn comes
        for _, row in islice(table.preview(), _SAMPLE_RECORDS):
            if cell := records.look_up(row, table.layout.column or "text"):
                counts.append(count_words(str(cell)))
    return len(counts) > 1 and counts.count(1) >= 0.9 * len(counts)
