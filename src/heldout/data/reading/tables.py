"""Reads the rows of CSV, TSV, JSON, Excel and Parquet files.

A table is read in two steps. Its layout is found from its first rows, unless a run has recorded it.
Then a strict reader follows that layout, and refuses whatever does not fit.
"""

import csv
import datetime
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from heldout.data.reading import records, text
from heldout.data.reading.layouts import (
    ONE_COLUMN,
    Cells,
    ReadOptions,
    TableLayout,
    count_filled,
    csv_rows,
    find_delimited_layout,
    find_sheet_layout,
    normalise_name,
)
from heldout.data.reading.records import UNNAMED_PREFIX, LocatedRow, Record
from heldout.data.reading.text import option
from heldout.options import RowOptions
from heldout.support.errors import HeldoutError, require

_FORMATS = {"jsonl": "json", "ndjson": "json", "json": "json", "xlsx": "xlsx", "xlsm": "xlsx"}
_FORMATS |= {name: name for name in ("csv", "tsv", "parquet")}
TABLE_EXTENSIONS = ", ".join(f".{extension}" for extension in _FORMATS)
COMPRESSION_EXTENSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_PIPE_PREVIEW_ROWS = 10_000
# calamine gives an error cell as empty, but some programs save an error as a string.
_EXCEL_ERRORS = {"#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A"}
_BETWEEN_JSON_RECORDS = re.compile(r"[\s,]*")
_JSON_FIX = "Fix or remove it. To read the file as plain text, name it *.txt."


def format_of(path: Path) -> str | None:
    """Returns the table format that a file's extension names, or None for plain text."""
    suffixes = [e for e in map(str.lower, path.suffixes) if e not in COMPRESSION_EXTENSIONS]
    return _FORMATS.get(suffixes[-1][1:]) if suffixes else None


def extension_of_pipe(head: str) -> str:
    """Tells JSON from CSV by a table's first characters, since a pipe has no extension."""
    return "jsonl" if re.match(r"\s*(\{|\[\s*[{\"\]]|\[\s*$)", head) else "csv"


class Table:
    """A table in a file or a pipe. The columns that `scoring` names help to find its text."""

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        layout: TableLayout | None = None,
        scoring: RowOptions | None = None,
    ) -> None:
        self.name, self._path = text.display_name(path), path
        self.layout = layout or TableLayout(options.column, options.encoding, options.sheet)
        self._pipe = None if path.is_file() else self._read_chunks()
        self._format = format_of(path) or _FORMATS[extension_of_pipe(next(self._chunks(), ""))]
        require(
            self._format == "xlsx" or options.sheet is None,
            f"{self.name} is not a workbook, so it has no sheet to name.",
        )
        if layout is None:
            if self._format == "json":
                _refuse_whole_table(self._rows(), options.column, self.name)
            scoring = scoring or RowOptions()
            known = next(filter(None, [options.column, *scoring.columns]), None)  # shows the header
            self.layout = self.find_layout(replace(options, column=known))
            column = records.find_text_column(self.preview, options.column, self.name, scoring)
            self.layout = replace(self.layout, column=column)

    def preview(self) -> Iterator[LocatedRow]:
        """Yields the rows for a look ahead. Of a pipe, which must keep them, only the first."""
        return islice(self._rows(), _PIPE_PREVIEW_ROWS if self._pipe else None)

    def records(self, prefix_column: str | None = None) -> Iterator[Record]:
        """Yields every record, including those without text. This uses up a pipe."""
        rows, self._pipe = self._rows(), None
        column, template = self.layout.column, self.layout.chat_template
        return records.read_records(rows, column, self.name, prefix_column, template)

    def find_layout(self, options: ReadOptions) -> TableLayout:
        """Returns all of the layout but the text's column, which can be chosen only from rows."""
        if self._format == "parquet":
            return TableLayout()
        if self._format == "xlsx":
            sheet, rows = self._sheet
            return replace(find_sheet_layout(rows, options, self.name), sheet=sheet)
        layout = TableLayout()
        if self._format != "json":
            layout = find_delimited_layout(self._lines, self._format == "tsv", options, self.name)
        head = b"" if self._pipe else next(text.read_bytes(self._path), b"")
        return replace(layout, encoding=text.encoding_of(head, options.encoding))

    def _rows(self) -> Iterator[LocatedRow]:
        if self._format == "parquet":
            return _parquet_rows(self._path)
        if self._format == "json":
            return _json_rows(self._chunks(), self.name)
        if self._format == "xlsx":
            return _rows_below_header(enumerate(self._sheet[1], 1), self.layout, self.name)
        lines = _delimited_rows(self._lines(), self.layout, self.name)
        return _rows_below_header(lines, self.layout, self.name)

    @cached_property
    def _sheet(self) -> tuple[str | None, list[Cells]]:
        return _read_sheet(self._path, self.layout.sheet)

    def _lines(self) -> Iterator[str]:
        return chain.from_iterable(text.line_batches(self._chunks()))

    def _chunks(self) -> Iterator[str]:
        """Streams the text from its start. What is read of a pipe is kept for the next call."""
        if self._pipe is None:
            return self._read_chunks()
        self._pipe, chunks = tee(self._pipe)
        return chunks

    def _read_chunks(self) -> Iterator[str]:
        # Only the text column is normalised to NFC, later, so that an id comes through as it is.
        return text.read_chunks(self._path, self.layout.encoding, nfc=False)


def _rows_below_header(
    rows: Iterator[tuple[int, Cells]], layout: TableLayout, name: str
) -> Iterator[LocatedRow]:
    """Yields the rows as dictionaries. A blank line is skipped, but a row of empty cells is not."""
    if layout.header_row is None:
        return
    top_rows = [row for _, row in islice(rows, layout.header_row)]
    header = top_rows[-1] if top_rows else None
    names = [str(each).strip() for each in header or range(1, (layout.width or 0) + 1)]
    repeated = [each for each, count in Counter(names).items() if each and count > 1]
    require(not repeated, f"{name} has two columns named {repeated}. Rename one.")
    columns = [each or f"{UNNAMED_PREFIX}{number}" for number, each in enumerate(names, 1)]
    width = len(columns)
    for line, row in rows:
        if width > 1 and row == header:  # files that were joined with `cat` repeat it
            continue
        if len(row) != width:
            if len(row) < 2 and not count_filled(row):
                continue
            require(
                not count_filled(row[width:]),
                f"{name}: line {line} has {len(row)} cells and the header has {width}. Quote text "
                f"that holds {layout.delimiter!r}, or name the header: {option(header_row='N')}.",
            )
            row = [*row, *[""] * width][:width]
        yield f"line {line}", dict(zip(columns, row, strict=True))


def _delimited_rows(
    lines: Iterator[str], layout: TableLayout, name: str
) -> Iterator[tuple[int, Cells]]:
    reader = csv_rows(
        lines,
        layout.delimiter or ONE_COLUMN,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=bool(layout.space_after_delimiter),
    )
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error:
        fix = 'Inside a quoted cell, write a quotation mark as "".'
        raise HeldoutError(f"{name}: broken quoting in the record at line {line}. {fix}") from None


def _json_rows(chunks: Iterator[str], name: str) -> Iterator[LocatedRow]:
    """Yields the records of JSON Lines, of an array, or of objects printed over several lines.

    ijson would refuse the NaN that Python writes for a missing cell, and gives no line numbers.
    """
    decode, buffer = json.JSONDecoder().raw_decode, ""
    while not buffer.strip() and (chunk := next(chunks, "")):
        buffer += chunk
    in_array = buffer.lstrip().startswith("[")
    line, start, end = 1, 0, buffer.index("[") + 1 if in_array else 0
    while True:
        previous = start
        start = _BETWEEN_JSON_RECORDS.match(buffer, end).end()  # type: ignore[union-attr]
        line += buffer.count("\n", previous, start)
        if in_array and buffer.startswith("]", start):
            in_array, end = False, start + 1
            continue
        try:
            value, end = decode(buffer, start)
        except (ValueError, RecursionError) as error:
            rest = buffer[start:]
            text.require_record_fits(len(rest))
            # No JSON token spans lines, so more input cannot mend an error in a whole line.
            # Doubling the input keeps a long record from being parsed once for each chunk.
            is_cut = isinstance(error, json.JSONDecodeError) and "\n" not in buffer[error.pos :]
            if is_cut and (more := "".join(islice(chunks, 1 + len(rest) // text.CHUNK_SIZE))):
                buffer, start, end = rest + more, 0, 0
                continue
            cause = getattr(error, "msg", error)
            require(
                not rest, f"{name}: the record at line {line} is not JSON ({cause}). {_JSON_FIX}"
            )
            require(not in_array, f"{name} ends before its array does. Copy it again.")
            return
        if not isinstance(value, dict | str | None):
            raise HeldoutError(f"{name}: the record at line {line} is not an object. {_JSON_FIX}")
        yield f"line {line}", value if isinstance(value, dict) else {"text": value}


def _refuse_whole_table(rows: Iterator[LocatedRow], column: str | None, name: str) -> None:
    """Raises if the only record is like {column: {row: cell}}, of which one cell would be read."""
    _, first = next(rows, ("", dict[str, Any]()))
    if column and isinstance(records.look_up(first, column), str):
        return
    if first and all(isinstance(each, dict) or key.isdigit() for key, each in first.items()):
        require(
            next(rows, None),
            f"{name} holds a whole table in one JSON object, as pandas writes it by default. Save "
            f'it with orient="records". If it is one record, add {option(column="KEY.KEY")}.',
        )


def _read_sheet(path: Path, wanted: str | None) -> tuple[str | None, list[Cells]]:
    """Returns the name and rows of the wanted worksheet, or else of the only one with content."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    with path.open("rb") as file, text.reporting_damage(path, "Excel workbook, or has a password"):
        archive = zipfile.ZipFile(file)
        text.require_expansion_fits(path, sum(each.file_size for each in archive.infolist()))
        # calamine stops at a sheet's last cell, before the checksum that shows a changed letter.
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} is damaged")
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        names = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        chosen = [e for e in names if not wanted or normalise_name(e) == normalise_name(wanted)]
        sheets = [(each, rows) for each in chosen if (rows := _sheet_rows(book, each))]
    require(
        chosen and len(sheets) < 2,
        f"{path} has the sheets {names}. Name one with {option(sheet='NAME')}.",
    )
    return sheets[0] if sheets else (None, [])


def _sheet_rows(book: Any, sheet: str) -> list[Cells]:
    """Returns a sheet's rows from A1 on, all of one width, without the blank rows at its end."""
    values = book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
    rows: list[Cells] = [list(map(_spell, row)) for row in values]
    while rows and not count_filled(rows[-1]):
        rows.pop()
    return rows


def _spell(value: Any) -> str:
    """Spells a workbook's value. Saved runs check their text by hash, so the spelling must stay."""
    if isinstance(value, str):
        return "" if value in _EXCEL_ERRORS else value
    if isinstance(value, float):  # a workbook stores whole numbers as floats too
        return str(value).removesuffix(".0") if math.isfinite(value) else ""
    return f"{value} 00:00:00" if type(value) is datetime.date else str(value)


def _parquet_rows(path: Path) -> Iterator[LocatedRow]:
    from pyarrow import parquet

    with path.open("rb") as file, text.reporting_damage(path, "Parquet file"):
        table = parquet.ParquetFile(
            file, buffer_size=text.CHUNK_SIZE, pre_buffer=False, page_checksum_verification=True
        )
        batches = (batch.to_pylist() for batch in table.iter_batches(batch_size=256))
        for number, row in enumerate(chain.from_iterable(batches), 1):
            yield f"row {number}", row
