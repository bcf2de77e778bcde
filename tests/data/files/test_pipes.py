import io
import json
import sys

from data.data_support import read_splits
from support import prose


def test_standard_input_is_split_like_a_file(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\r\n" * 10)))
    assert read_splits(path="-") == {"train": "a\n" * 9, "validation": "a\n"}


def test_a_piped_table_trains_and_its_test_split_can_be_read_again(cli, monkeypatch):
    records = "".join(json.dumps({"a": "x", "b": line}) + "\n" for line in prose(50).splitlines())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(records.encode())))
    data = ["data=custom", "data.path=-", "data.column=b", "data.split=[0.8,0.1,0.1]"]
    assert (
        cli("train", "--multirun", *data, "model=ngram", "model.order=1,2", "out=sweep").code == 0
    )
    assert cli("eval", "sweep/1", "--split", "test").code == 0
