"""Writes CSV that a spreadsheet can open without running any cell as a formula."""

import codecs
import csv
import json
import math
import os
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from heldout.analysis.formatting import escape_formula
from heldout.scoring.items import Row
from heldout.support.terminal import printable


class CsvWriter:
    """Writes the header to standard output at once, and then rows as they come."""

    def __init__(self, header: Sequence[str]) -> None:
        self._header, self._on_terminal = header, sys.stdout.isatty()
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        with suppress(OSError):  # without a byte-order mark Excel takes a file for Latin-1
            status = os.fstat(sys.stdout.fileno())
            if stat.S_ISREG(status.st_mode) and not status.st_size:
                sys.stdout.write(codecs.BOM_UTF8.decode())
        csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(
            map(self._cell, header)
        )
        # Quoted, or a spreadsheet that splits at semicolons would find a formula inside a text.
        self._writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)

    def write(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._writer.writerow([self._cell(row.get(key)) for key in self._header])

    def _cell(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return None if isinstance(value, float) and not math.isfinite(value) else value
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return escape_formula(printable(str(value)) if self._on_terminal else str(value))
