from pathlib import Path

import pyarrow
import pytest
from data.tables.table_support import RECORDS, texts
from pyarrow import parquet

from heldout import HeldoutError


def test_parquet_gives_its_records():
    table = pyarrow.table({"n": [1, 2, 3, 4], "body": [*RECORDS, None]})
    parquet.write_table(table, "a.parquet")
    assert texts("a.parquet") == RECORDS


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-20],
        lambda content: content[:4] + bytes(20) + content[24:],
        lambda content: content.replace(b"again", b"\xffgain"),
        lambda content: content.replace((20_000).to_bytes(4, "little"), b"\x7f" * 4),
    ],
    ids=["truncated", "page header", "string", "date"],
)
def test_a_damaged_parquet_file_is_refused(damage):
    path = Path("a.parquet")
    days = pyarrow.array([20_000] * 3, pyarrow.date32())
    parquet.write_table(pyarrow.table({"day": days, "body": RECORDS}), path, compression="none")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(HeldoutError, match="not a whole Parquet"):
        texts(path)


def test_a_changed_letter_is_refused_where_the_file_has_checksums():
    path, table = Path("a.parquet"), pyarrow.table({"body": RECORDS})
    parquet.write_table(table, path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"again", b"agaim"))
    with pytest.raises(HeldoutError, match="not a whole Parquet"):
        texts(path)
