"""Takes the text column out of JSON Lines, CSV, TSV and Parquet, one record at a time."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from heldout.data import text
from heldout.errors import HeldoutError, log, require

Row = Mapping[str, Any]

_SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_NOT_PROSE = re.compile(r"[-+$€£(]?[\d\s.,:/'+%TZeE-]*\d[\s%$€£)Z]*|true|false|", re.IGNORECASE)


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
    quoted = kind != "tsv" or _is_quoted_tsv(_lines(path, encoding))
    delimiters = "\t" if kind == "tsv" else _DELIMITERS
    return column_texts(_csv_rows(lines, name, column, delimiters, quoted), column, name)


def column_texts(rows: Iterator[Row], column: str | None, name: str) -> Iterator[str]:
    """The normalised text of each row that has any."""
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        return
    key = _choose_column(sample, column, name)
    empty = 0
    for number, row in enumerate(chain(sample, rows), 1):
        value = row.get(key)
        if key not in row:
            value = next((row[other] for other in row if _fold(other) == _fold(key)), None)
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
    if empty:
        log.info("%s: left out %d records with nothing in %r.", name, empty, key)


def _fold(name: str) -> str:
    return text.normalise(name).strip().casefold()


def _choose_column(sample: Sequence[Row], wanted: str | None, name: str) -> str:
    columns = list(dict.fromkeys(key for row in sample for key in row))
    if wanted in columns:
        return str(wanted)
    candidates = [key for key in columns if _fold(key) == _fold(wanted or "text")]
    if not candidates and wanted is None:
        candidates = [key for key in columns if any(_is_prose(row.get(key)) for row in sample)]
    if len({_fold(key) for key in candidates}) != 1:
        problem = f"has no column {wanted!r}" if wanted else "has no single column of text"
        raise HeldoutError(
            f"{name} {problem}. Its columns: {', '.join(map(repr, columns))}.\n"
            "Name one with data.column=NAME (--column NAME for eval and score)."
        )
    if wanted is None:
        log.info("%s: reading the column %r.", name, candidates[0])
    return candidates[0]


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and not _NOT_PROSE.fullmatch(value.strip()[:100])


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


def _is_quoted_tsv(lines: Iterable[str]) -> bool:
    """Spreadsheets quote cells as CSV does. In other TSV files a quotation mark is just text."""
    csv.field_size_limit(text.MAX_RECORD_CHARACTERS)
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _csv_rows(
    lines: Iterator[str], name: str, column: str | None, delimiters: str, quoted: bool
) -> Iterator[Row]:
    csv.field_size_limit(text.MAX_RECORD_CHARACTERS)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    sample = list(islice(lines, _SAMPLE_ROWS))
    layouts = {
        delimiter: _find_header(
            list(csv.reader(sample, delimiter=delimiter, quoting=quoting)), column
        )
        for delimiter in delimiters
    }
    delimiter = max(layouts, key=lambda delimiter: layouts[delimiter][0])
    reader = csv.reader(chain(sample, lines), delimiter=delimiter, quoting=quoting, strict=True)
    try:
        titles = [row for row in islice(reader, layouts[delimiter][1]) if _filled(row)]
        if titles:
            log.info("%s: left out %d rows above the header.", name, len(titles))
        header = [cell.strip() for cell in next(reader, [])]
        repeated = [cell for cell, count in Counter(header).items() if cell and count > 1]
        require(not repeated, f"{name} has two columns named {repeated}. Rename one.")
        for row in filter(_filled, reader):
            require(
                not _filled(row[len(header) :]),
                f"{name}: line {reader.line_num} has {len(row)} cells and the header has "
                f"{len(header)}. Put text that holds {delimiter!r} in double quotes.",
            )
            yield dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise HeldoutError(
            f"{name}: broken quoting at line {reader.line_num} ({error}). "
            'Inside a quoted cell, write a quotation mark as "".'
        ) from None


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _find_header(rows: list[list[str]], wanted: str | None) -> tuple[tuple[float, int], int]:
    """How well `rows` read as a table (higher is better), and the index of the header."""
    top = rows[:_MOST_TITLE_ROWS]
    widths = Counter(len(row) for row in rows if _filled(row))
    if not widths:
        return (0, 0), 0
    width, count = max(widths.items(), key=lambda item: (item[1], item[0]))
    # A title is narrower than the table, or padded to its width with empty cells.
    full = (i for i, row in enumerate(top) if len(row) == width and _filled(row) >= min(2, width))
    header = next(full, 0)
    # A cell with the column's name settles it, unless it stands below a header of several cells.
    # In a single column, a mere "text" is believed only just below the first row.
    filled = [index for index, row in enumerate(top) if _filled(row)]
    last = header if width > 1 else len(top) if wanted else max(filled[:2], default=0)
    for index, row in enumerate(top[: last + 1]):
        if _fold(wanted or "text") in map(_fold, row):
            return (2, len(row)), index
    return (count / widths.total() if width > 1 else 0, width), header
