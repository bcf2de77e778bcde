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
    ],
    ids=["truncated", "page header", "string"],
)
def test_a_damaged_parquet_file_is_refused(damage):
    path = Path("a.parquet")
    parquet.write_table(pyarrow.table({"body": RECORDS}), path, compression="none")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(HeldoutError, match="not a whole Parquet"):
        texts(path)
