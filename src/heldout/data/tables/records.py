# TEMPORARY: the whole module
from collections.abc import Iterable, Iterator

from heldout.data.reading.records import LocatedRow, Record, find_text_column, read_records


def records_of(
    rows: Iterable[LocatedRow], preview: Iterable[LocatedRow], column: str | None, name: str
) -> Iterator[Record]:
    return read_records(rows, find_text_column(preview, column, name), name)
