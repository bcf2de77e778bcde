"""Takes the text column out of JSON Lines, CSV, TSV and Parquet, one record at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from heldout.data import spreadsheets, text
from heldout.data.spreadsheets import fold, is_figure
from heldout.support.errors import HeldoutError, log, require

Row = Mapping[str, Any]

_SAMPLE_ROWS = 200


def format_of(path: Path) -> str | None:
    suffixes = [s for s in map(str.lower, path.suffixes) if s not in (".gz", ".bz2", ".xz")]
    suffix = suffixes[-1][1:] if suffixes else ""
    if suffix in ("jsonl", "ndjson", "json"):
        return "jsonl"
    return suffix if suffix in ("csv", "tsv", "parquet") else None


def read_records(path: Path, column: str | None, encoding: str | None) -> Iterator[str]:
    name, kind = text.display_name(path), format_of(path)
    if kind == "parquet":
        return column_texts(_parquet_rows(path), column, name)
    lines = _lines(path, encoding)
    first = next(lines, "")
    lines = chain([first], lines)
    if kind == "jsonl" or (kind is None and first.lstrip().startswith("{")):
        return column_texts(_json_rows(lines, name), column, name)
    tabbed = kind == "tsv" and spreadsheets.is_tabbed(first)
    quoted = not tabbed or spreadsheets.is_quoted_tsv(lambda: _lines(path, encoding))
    return column_texts(spreadsheets.read_rows(lines, name, column, tabbed, quoted), column, name)


def column_texts(rows: Iterator[Row], column: str | None, name: str) -> Iterator[str]:
    """The normalised text of each row that has any."""
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        return
    key = _choose_column(sample, column, name)
    empty = absent = 0
    for number, row in enumerate(chain(sample, rows), 1):
        own = key if key in row else next((each for each in row if fold(each) == fold(key)), None)
        if own is None:
            absent += 1
            continue
        value = row[own]
        require(
            not isinstance(value, list | dict | bytes),
            f"{name}: {key!r} in record {number} holds {type(value).__name__} data, not text. "
            "Name a column of plain text, or flatten this one.",
        )
        if value is None or not str(value).strip():
            empty += 1
            continue
        text.require_record_fits(len(str(value)))
        require(
            not re.search("[\ud800-\udfff]", str(value)),
            f"{name}: record {number} holds half of a surrogate pair, which is not a character. "
            "Mend or remove that record.",
        )
        yield text.normalise(str(value))
    if absent:
        log.warning("%s: left out %d records that have no key %r.", name, absent, key)
    if empty:
        log.info("%s: left out %d records with nothing in %r.", name, empty, key)


def _choose_column(sample: Sequence[Row], wanted: str | None, name: str) -> str:
    columns = list(dict.fromkeys(key for row in sample for key in row))
    if wanted in columns:
        return str(wanted)
    candidates = [key for key in columns if fold(key) == fold(wanted or "text")]
    if not candidates and wanted is None:
        candidates = [key for key in columns if _holds_words([row.get(key) for row in sample])]
    if len({fold(key) for key in candidates}) != 1:
        problem = f"has no column {wanted!r}" if wanted else "has no single column of text"
        raise HeldoutError(
            f"{name} {problem}. Its columns: {', '.join(map(repr, columns))}.\n"
            "Name one with data.column=NAME (--column NAME for eval and score)."
        )
    if wanted is None:
        log.info("%s: reading the column %r.", name, candidates[0])
    return candidates[0]


def _holds_words(values: Sequence[Any]) -> bool:
    """By majority, since a column of numbers may well end in "Total"."""
    filled = [value for value in values if value is not None and str(value).strip()]
    # Nested values count, or a chat log's "id" would be the one candidate beside its "messages".
    words = sum(
        isinstance(v, list | dict) or (isinstance(v, str) and not is_figure(v)) for v in filled
    )
    return 2 * words >= max(1, len(filled))


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    return chain.from_iterable(text.line_batches(text.read_chunks(path, encoding)))


def _json_rows(lines: Iterable[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        require(
            isinstance(row, dict | str),
            f"{name}: line {number} is not a JSON object. JSON Lines has one on each line "
            "(`jq -c '.[]'` makes that from an array). To read it as plain text, name it *.txt.",
        )
        yield row if isinstance(row, dict) else {"text": row}


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=text.CHUNK_SIZE, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise HeldoutError(f"{path} is not a whole Parquet file ({error}).") from None
