"""Cuts a source into segments: lines or documents that are scored separately."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import median
from typing import Any

from heldout.data.reading import records, sources, tables, text
from heldout.data.reading.chats import RenderedChat
from heldout.data.reading.files import find_files
from heldout.data.reading.layouts import ReadOptions, count_words, is_missing_value
from heldout.data.reading.sources import Files
from heldout.options import EvalOptions, RowOptions
from heldout.support.errors import HeldoutError, log, require

METRICS = (
    *("tokens", "nats", "perplexity", "unknown_tokens", "zero_probability_tokens"),
    *("bits", "bits_per_byte"),
)
_MAX_GROUP_SEGMENTS = 1 << 13
_SAMPLE_RECORDS = 50
_OUTPUT_KEY = re.compile(f"(input_)*(file|document|part|line|word|text|{'|'.join(METRICS)})")
_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")


@dataclass(slots=True)
class Segment:
    """One line or document to score, with its location in its file."""

    place: dict[str, Any]  # `file`, `line` or `document` or both, and the columns of --keep
    text: str | None  # with its final newline. None for a record that has no text
    prefix: str = ""  # context that is given to the model and not scored
    records: Sequence["Segment"] = ()  # with --group, those whose texts are joined in this one


def kept_column_name(key: str) -> str:
    """Return the name of a `--keep` column, which is `input_NAME` if a row has that key."""
    return f"input_{key}" if _OUTPUT_KEY.fullmatch(key) else key


@dataclass(frozen=True)
class Inputs:
    """The files to score, how to cut them into segments, and which shard of those to take."""

    sources: Sequence[Files]
    options: RowOptions

    @staticmethod
    def of(locations: Sequence[str], options: RowOptions, reading: ReadOptions) -> "Inputs":
        """Finds the files at each location. A wrong name is refused before any model is loaded."""
        found = [find_files(location) for location in locations]
        Files(tuple(chain.from_iterable(found)), reading).require_tables()
        return Inputs([Files(files, reading) for files in found], options)

    @property
    def has_tables(self) -> bool:
        return any(source.is_table(path) for source in self.sources for path in source.files)

    @property
    def are_files(self) -> bool:
        """Whether there is no pipe among them."""
        return all(path.is_file() for source in self.sources for path in source.files)

    @property
    def size(self) -> int | None:
        """The approximate number of characters to score, or None if only reading can tell."""
        files = [path for source in self.sources for path in source.files]
        is_packed = any(path.suffix.lower() in tables.COMPRESSION_EXTENSIONS for path in files)
        if self.has_tables or is_packed or not self.are_files:
            return None
        return sum(path.stat().st_size for path in files) // self.options.shard_numbers[1]

    def groups(self, characters: int) -> Iterator[list[Segment]]:
        """Yields the segments in groups of about this many characters.

        A bad record raises only after the segments before it have been yielded.
        """
        (index, total), group, size = self.options.shard_numbers, list[Segment](), 0
        count, has_text, is_cut = 0, False, not self.options.separator
        try:
            for source in self.sources:
                is_typed = source.files == (text.STDIN,) and source.is_one_text
                for batch in _segments_of(source, self.options):
                    has_text = has_text or any(each.text for each in batch)
                    place, last = batch[-1].place, batch[-1].text
                    is_cut = is_cut or bool(last and place.get("part", place["document"]) > 1)
                    size += len(str(place))  # the lines of a record share its kept columns
                    for each in batch[(index - 1 - count) % total :: total]:
                        group.append(each)
                        size += len(each.text or "") + len(each.prefix)
                        if size >= characters or len(group) >= _MAX_GROUP_SEGMENTS:
                            yield group
                            group, size = [], 0
                    count += len(batch)
                    if is_typed and self.options.per != "document":  # answer each at once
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
        elif not is_cut:
            log.warning("--separator %r cuts no text in two. Check it.", self.options.separator)


def _segments_of(source: Files, options: RowOptions) -> Iterator[list[Segment]]:
    """Yields a source's segments in lists, each of what could be read without blocking."""
    for number, path in enumerate(source.files, 1):
        if source.is_table(path):
            yield from _table_segments(path, source, options)
            continue
        require(
            not (options.keep or options.prefix_column or options.group),
            f"{text.display_name(path)} is read as plain text, which has no columns for --keep, "
            f"--group or --prefix-column. Tables end in {tables.TABLE_EXTENSIONS}; for a pipe, add "
            "--column NAME.",
        )
        chunks, place = sources.plain_chunks(path, source.options.encoding), {"file": str(path)}
        if options.per == "document" and not (source.is_one_text or options.separator):
            for _, each in _documents(chunks, None, has_blocks=False):  # the file is the document
                yield [Segment(place | {"document": number}, each)]
        else:
            yield from text_segments(chunks, options, place)


def text_segments(
    chunks: Iterable[str], options: EvalOptions | RowOptions, place: dict[str, Any]
) -> Iterator[list[Segment]]:
    """Yields the segments of a plain text in lists, with `place` added to their locations."""
    if options.per == "document":
        documents = _documents(chunks, options.separator, has_blocks=True)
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


def _table_segments(path: Path, source: Files, options: RowOptions) -> Iterator[list[Segment]]:
    table = source.table(path, options)
    has_context = options.prefix or options.prefix_column or options.group
    require(
        has_context or not (options.per == "word" and _has_a_word_in_each_row(table)),
        f"{table.name} has one word in each row, so each would be scored with no context. Name the "
        "column that says which text a word belongs to, with --group COLUMN. To score each word "
        "alone, use --per line.",
    )
    line, groups = 1, defaultdict[tuple[str, ...], list[Segment]](list)
    for number, (content, prefix, row, _) in enumerate(table.records(options.prefix_column), 1):
        kept = row if options.keeps_all else {k: records.look_up(row, k) for k in options.keep}
        kept = {kept_column_name(key): value for key, value in kept.items()}
        place = {"file": str(path), "document": number}
        parts: list[tuple[dict[str, int], str | None]]
        if options.group:
            values = (str(records.look_up(row, column)) for column in options.group)
            key = tuple(unicodedata.normalize("NFKC", each).strip() for each in values)
            require(
                not content or (all(key) and not all(map(is_missing_value, key))),
                f"{table.name}: record {number} has no value for --group. Fill in every row.",
            )
            groups[key].append(Segment(place | kept, content and content.strip()))
            continue
        if isinstance(content, RenderedChat):  # an answer is never cut off from its question
            parts, line = [({"line": line} if options.per != "document" else {}, content)], line + 1
        elif options.per != "document":
            # An empty record counts as a line, so that records of one line keep their numbers.
            texts = [each + "\n" for each in content[:-1].split("\n")] if content else [None]
            parts = [({"line": index}, each) for index, each in enumerate(texts, line)]
            line += len(texts)
        else:
            found = _documents([content or ""], options.separator, has_blocks=False)
            parts = [({"part": n} if options.separator else {}, each) for n, each in found]
        parts = parts or [({}, None)]  # a record with no text still gets its row of output
        yield [Segment(place | numbers | kept, each, prefix) for numbers, each in parts]
    for members in groups.values():  # a group's records may lie anywhere in the table
        joined = " ".join(each.text for each in members if each.text)
        yield [Segment({}, joined or None, records=members)]


def _has_a_word_in_each_row(table: tables.Table) -> bool:
    cells = []
    with suppress(HeldoutError):  # a bad record is reported when its turn comes
        for _, row in islice(table.preview(), _SAMPLE_RECORDS):
            if cell := records.look_up(row, table.layout.column or "text"):
                cells.append(str(cell))
    is_unspaced = sum(len(each.split()) == 1 for each in cells) >= 0.9 * len(cells)
    # A Japanese sentence has no space either, but a word with its endings is shorter.
    return len(cells) > 1 and is_unspaced and median(map(count_words, cells)) <= 3
