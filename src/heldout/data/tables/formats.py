# TEMPORARY: the whole module
from collections.abc import Iterator
from pathlib import Path

from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.records import LocatedRow
from heldout.data.reading.tables import Table
from heldout.data.reading.tables import format_of as format_of


def preview_rows(path: Path, options: ReadOptions) -> Iterator[LocatedRow]:
    return Table(path, options).preview()
