"""Takes the text out of a table of any format, one record at a time."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from heldout.data.files import text
from heldout.data.files.options import ReadOptions
from heldout.data.tables import columns, spreadsheets
from heldout.data.tables.cells import is_empty
from heldout.data.tables.columns import ABSENT, Row
from heldout.data.tables.json_records import json_rows
from heldout.data.tables.spreadsheets import Located
from heldout.support.errors import HeldoutError, log, require
from heldout.support.terminal import logger_restored

_FORMATS = {"jsonl": "json", "ndjson": "json", "json": "json", "xlsx": "xlsx", "xlsm": "xlsx"}
_FORMATS |= {name: name for name in ("csv", "tsv", "parquet")}
ENDINGS = ", ".join(f".{ending}" for ending in _FORMATS)
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_PIPED_RECORDS_AHEAD = 10_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    text: str | None  # normalised
    row: Row


def format_of(path: Path) -> str | None:
    suffixes = [each for each in map(str.lower, path.suffixes) if each not in _ARCHIVES]
    return _FORMATS.get(suffixes[-1][1:]) if suffixes else None


def is_archive(path: Path) -> bool:
    return path.suffix.lower() in _ARCHIVES


def read_records(
    path: Path, options: ReadOptions, needed: Collection[str] = (), taken: Collection[str] = ()
) -> Iterator[Record]:
    """Every record, empty ones too. The `needed` columns must exist; the `taken` hold no text."""
    name, rows = text.display_name(path), read_rows(path, options)
    ahead: Callable[[], Iterable[Located]] = partial(looking_ahead, path, options)
    if not path.is_file():  # a pipe can be read only once
        ahead = list(islice(rows, _PIPED_RECORDS_AHEAD)).copy
        rows = chain(ahead(), rows)
    columns.require_columns(
        (row for _, row in (ahead() if needed else ())), needed, name, is_text=False
    )
    return records_of(rows, ahead(), options.column, name, taken)


def looking_ahead(path: Path, options: ReadOptions) -> Iterator[Located]:
    """`read_rows`, without the notices that the real reading will give."""
    rows = read_rows(path, options)
    with logger_restored(log):
        log.setLevel(logging.ERROR)
        first = next(rows, None)
    yield from chain([first] if first else [], rows)


def records_of(
    rows: Iterable[Located],
    ahead: Iterable[Located],
    column: str | None,
    name: str,
    taken: Collection[str] = (),
) -> Iterator[Record]:
    """`ahead` gives the same rows, and is read as far as it takes to find the column."""
    if column is not None:
        columns.require_columns((row for _, row in ahead), [column], name)
    elif column := columns.choose_column((row for _, row in ahead), name, taken):
        log.info("%s: reading the column %r.", name, column)
    key = column or "text"
    count = empty = absent = 0
    for count, (place, row) in enumerate(rows, 1):
        value = columns.look_up(row, key)
        content = "" if value is ABSENT or is_empty(value) else columns.text_of(value)
        if content is None:
            raise HeldoutError(
                f"{name}: {key!r} in record {count} ({place}) holds {type(value).__name__} data, "
                "not text. Name a column of text, or a key inside this one, as in meta.body. For "
                "records inside a record, take them out first, as `jq -c '.data[]'` does."
            )
        if not content:
            absent, empty = absent + (value is ABSENT), empty + (value is not ABSENT)
            yield Record(None, row)
            continue
        text.require_record_fits(len(content))
        if not content.isascii() and _SURROGATE.search(content):
            raise HeldoutError(
                f"{name}: record {count} ({place}) holds half of a surrogate pair, which is not a "
                "character. Mend or remove that record."
            )
        yield Record(text.normalise(content), row)
    if absent:
        log.warning("%s: %d records have no key %r.", name, absent, key)
    if count == empty + absent:
        log.warning("%s holds no text%s.", name, f" in {key!r}" if count else "")
    elif empty:
        log.info("%s: %d records have nothing in %r.", name, empty, key)


def read_rows(path: Path, options: ReadOptions) -> Iterator[Located]:
    name, kind = text.display_name(path), format_of(path)
    require(kind == "xlsx" or options.sheet is None, f"{name} has no sheets. Name none.")
    if kind == "parquet":
        yield from _parquet_rows(path)
        return
    if kind == "xlsx":
        yield from spreadsheets.excel_rows(path, options)
        return
    # Accents are composed in the text alone, so that an id comes through as it is.
    chunks = text.read_chunks(path, options.encoding, compose=False)
    first = next(chunks, "")
    chunks = chain([first], chunks)
    if kind == "json" or (kind is None and is_json(first)):
        yield from json_rows(chunks, name)
    else:
        yield from spreadsheets.delimited_rows(
            _lines(chunks), name, options, _quotes(path, options)
        )


def is_json(head: str) -> bool:
    """For a table with no name to go by."""
    return bool(re.match(r"\s*(\{|\[\s*[{\"\]]|\[\s*$)", head))


def _quotes(path: Path, options: ReadOptions) -> Callable[[], bool]:
    return lambda: (
        format_of(path) != "tsv"
        or spreadsheets.is_quoted_tsv(
            lambda: _lines(text.read_chunks(path, options.encoding, compose=False))
        )
    )


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(text.line_batches(chunks))


def _parquet_rows(path: Path) -> Iterator[Located]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=text.CHUNK_SIZE, pre_buffer=False) as file:
            batches = (batch.to_pylist() for batch in file.iter_batches(batch_size=256))
            for number, row in enumerate(chain.from_iterable(batches), 1):
                yield f"row {number}", row
    except pyarrow.ArrowException as error:
        raise HeldoutError(f"{path} is not a whole Parquet file ({error}).") from None
