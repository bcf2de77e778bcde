"""Takes the text out of a table's rows, one record at a time, and reports those that have none."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from heldout.data.files import text
from heldout.data.files.options import ReadOptions
from heldout.data.tables import columns, formats
from heldout.data.tables.cells import is_empty
from heldout.data.tables.columns import ABSENT
from heldout.data.tables.rows import LocatedRow, Row
from heldout.data.tables.values import NotText, text_of, warn_of_skipped_keys
from heldout.support.errors import HeldoutError, log

_PIPE_PREVIEW_ROWS = 10_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    text: str | None  # normalised, or None if the record has no text
    row: Row


def read_records(
    path: Path, options: ReadOptions, required: Collection[str] = (), excluded: Collection[str] = ()
) -> Iterator[Record]:
    """Yields every record of a file, including those without text.

    The `required` columns must exist. The `excluded` ones are never chosen as the text column.
    """
    name, rows = text.display_name(path), formats.read_rows(path, options)
    preview: Callable[[], Iterable[LocatedRow]] = partial(formats.preview_rows, path, options)
    if not path.is_file():  # a pipe can be read only once
        preview = list(islice(rows, _PIPE_PREVIEW_ROWS)).copy
        rows = chain(preview(), rows)
    if required:
        fix = "Give one of these to --keep or --prefix-column."
        columns.require_columns((row for _, row in preview()), required, name, fix)
    return records_of(rows, preview(), options.column, name, excluded)


def records_of(
    rows: Iterable[LocatedRow],
    preview: Iterable[LocatedRow],
    column: str | None,
    name: str,
    excluded: Collection[str] = (),
) -> Iterator[Record]:
    """Yields a record for each row. `preview` repeats the rows, to find the text column in."""
    if column is not None:
        columns.require_columns((row for _, row in preview), [column], name)
    elif column := columns.choose_text_column((row for _, row in preview), name, excluded):
        log.info("%s: reading the column %r.", name, column)
    del preview  # a workbook's preview holds the whole sheet
    key, skipped_keys = column or "text", Counter[str]()
    count = empty = absent = 0
    for count, (place, row) in enumerate(rows, 1):
        value = columns.look_up(row, key)
        try:
            content = "" if value is ABSENT or is_empty(value) else text_of(value, skipped_keys)
        except NotText as error:
            raise HeldoutError(f"{name}: {key!r} in record {count} ({place}) {error}") from None
        if not content:
            absent, empty = absent + (value is ABSENT), empty + (value is not ABSENT)
            yield Record(None, row)
            continue
        text.require_record_fits(len(content))
        if not content.isascii() and _SURROGATE.search(content):
            raise HeldoutError(
                f"{name}: record {count} ({place}) holds half of a surrogate pair, which is not a "
                "character. Fix or remove that record."
            )
        yield Record(text.normalise(content), row)
    warn_of_skipped_keys(name, skipped_keys)
    if absent:
        log.warning("%s: %d records have no key %r.", name, absent, key)
    if count == empty + absent:
        log.warning("%s holds no text%s.", name, f" in {key!r}" if count else "")
    elif empty:
        log.info("%s: %d records have nothing in %r.", name, empty, key)
