"""Recognises a table's format by its file name, and reads its rows with that format's reader."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from heldout.data.files import text
from heldout.data.files.options import ReadOptions
from heldout.data.tables.delimited import delimited_rows, is_quoted_tsv
from heldout.data.tables.excel import excel_rows
from heldout.data.tables.json_records import json_rows
from heldout.data.tables.parquet import parquet_rows
from heldout.data.tables.rows import LocatedRow
from heldout.support.errors import log, require
from heldout.support.terminal import logger_restored

_FORMATS = {"jsonl": "json", "ndjson": "json", "json": "json", "xlsx": "xlsx", "xlsm": "xlsx"}
_FORMATS |= {name: name for name in ("csv", "tsv", "parquet")}
TABLE_EXTENSIONS = ", ".join(f".{extension}" for extension in _FORMATS)
_COMPRESSION_EXTENSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def format_of(path: Path) -> str | None:
    """Returns the table format that a file's extension names, or None for plain text."""
    suffixes = [e for e in map(str.lower, path.suffixes) if e not in _COMPRESSION_EXTENSIONS]
    return _FORMATS.get(suffixes[-1][1:]) if suffixes else None


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSION_EXTENSIONS


def looks_like_json(start: str) -> bool:
    """Tells JSON from CSV by a table's first characters, since a pipe has no extension."""
    return bool(re.match(r"\s*(\{|\[\s*[{\"\]]|\[\s*$)", start))


def read_rows(path: Path, options: ReadOptions) -> Iterator[LocatedRow]:
    name, table_format = text.display_name(path), format_of(path)
    require(
        table_format == "xlsx" or options.sheet is None,
        f"{name} is not a workbook, so it has no sheet to name.",
    )
    if table_format == "parquet":
        yield from parquet_rows(path)
        return
    if table_format == "xlsx":
        yield from excel_rows(path, options)
        return

    def read_chunks() -> Iterator[str]:
        # Only the text column is normalised to NFC, later, so that an id comes through as it is.
        return text.read_chunks(path, options.encoding, nfc=False)

    def uses_quotes() -> bool:
        return table_format != "tsv" or is_quoted_tsv(lambda: _lines(read_chunks()))

    chunks = read_chunks()
    first = next(chunks, "")
    chunks = chain([first], chunks)
    if table_format == "json" or (table_format is None and looks_like_json(first)):
        yield from json_rows(chunks, name, options.column)
    else:
        yield from delimited_rows(_lines(chunks), name, options, uses_quotes)


def preview_rows(path: Path, options: ReadOptions) -> Iterator[LocatedRow]:
    """Yields the rows of `read_rows` without its notices about the header, for an extra pass."""
    rows = read_rows(path, options)
    with logger_restored(log):
        log.setLevel(logging.ERROR)
        first = next(rows, None)
    yield from chain([first] if first else [], rows)


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(text.line_batches(chunks))
