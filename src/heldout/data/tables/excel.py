"""Reads the rows of an Excel workbook, with every cell as text."""

import datetime
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from heldout.data.files import text
from heldout.data.files.options import ReadOptions, option
from heldout.data.tables.cells import normalise_name
from heldout.data.tables.headers import SAMPLE_ROWS, count_filled, find_layout
from heldout.data.tables.rows import LocatedRow, rows_below_header
from heldout.support.errors import HeldoutError, require

# calamine gives an error cell as empty, but some programs save an error as a string.
_ERROR_CODES = {"#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A"}


def excel_rows(path: Path, options: ReadOptions) -> Iterator[LocatedRow]:
    """Yields the records of one worksheet. A formula gives the value that was saved with it."""
    if not (values := _read_sheet(path, options.sheet)):
        return
    sample = [_row_text(row) for row in values[: SAMPLE_ROWS + (options.header_row or 0)]]
    require(
        any(map(count_filled, sample)),
        f"{path} has nothing in its first {len(sample)} rows. Name the header's row with "
        f"{option(header_row='N')}.",
    )
    layout = find_layout({"": sample}, options, str(path))
    rows = ((f"row {number}", _row_text(row)) for number, row in enumerate(values, 1))
    yield from rows_below_header(rows, layout, str(path))


def _read_sheet(path: Path, wanted: str | None) -> list[list[Any]]:
    """Returns the values of the wanted worksheet, or else of the only one that holds any."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    with path.open("rb") as file:
        try:
            _check_archive(zipfile.ZipFile(file), path)
            file.seek(0)
            book = CalamineWorkbook.from_filelike(file)
            names = [e.name for e in book.sheets_metadata if e.typ == SheetTypeEnum.WorkSheet]
            chosen = [e for e in names if not wanted or normalise_name(e) == normalise_name(wanted)]
            sheets = [values for each in chosen if (values := _values(book, each))]
        # zipfile reports damage in all of these ways.
        except (
            *(CalamineError, zipfile.BadZipFile, zlib.error),
            *(EOFError, OSError, RuntimeError, ValueError),
        ) as error:
            raise HeldoutError(
                f"{path} is not a whole Excel workbook, or has a password ({str(error)[:200]}). "
                "Save it again as .xlsx, or save its sheet as CSV."
            ) from None
    require(names, f"{path} has no worksheet. Save the sheet with the text as .xlsx or CSV.")
    require(
        chosen and len(sheets) < 2,
        f"{path} has the sheets {', '.join(map(repr, names))}. Name one with "
        f"{option(sheet='NAME')}.",
    )
    return sheets[0] if sheets else []


def _check_archive(archive: zipfile.ZipFile, path: Path) -> None:
    text.require_expansion_fits(path, sum(each.file_size for each in archive.infolist()))
    # calamine stops at a sheet's last cell, before the checksum that would show a changed letter.
    if damaged := archive.testzip():
        raise zipfile.BadZipFile(f"{damaged} is damaged")


def _values(book: Any, sheet: str) -> list[list[Any]]:
    """Returns a sheet's rows from A1 on, all of one width, without the blank rows at its end."""
    rows: list[list[Any]] = book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
    while rows and not count_filled(_row_text(rows[-1])):
        rows.pop()
    return rows


def _row_text(row: list[Any]) -> list[str]:
    return [_cell_text(value) for value in row]


def _cell_text(value: Any) -> str:
    """Spells a cell's value. Saved runs check their text by hash, so the spelling must stay."""
    if isinstance(value, str):
        return "" if value in _ERROR_CODES else value
    if isinstance(value, float):  # a workbook stores whole numbers as floats too
        return str(value).removesuffix(".0") if math.isfinite(value) else ""
    return f"{value} 00:00:00" if type(value) is datetime.date else str(value)
