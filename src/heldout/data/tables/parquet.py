"""Reads the rows of a Parquet file, one batch at a time."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from heldout.data.files import text
from heldout.data.tables.rows import LocatedRow
from heldout.support.errors import HeldoutError


def parquet_rows(path: Path) -> Iterator[LocatedRow]:
    import pyarrow
    from pyarrow import parquet

    with path.open("rb") as file:
        try:
            table = parquet.ParquetFile(
                file, buffer_size=text.CHUNK_SIZE, pre_buffer=False, page_checksum_verification=True
            )
            batches = (batch.to_pylist() for batch in table.iter_batches(batch_size=256))
            for number, row in enumerate(chain.from_iterable(batches), 1):
                yield f"row {number}", row
        # A damaged page, string or date raises one of the last three.
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
            raise HeldoutError(
                f"{path} is not a whole Parquet file ({str(error).strip()}). Copy it again."
            ) from None
