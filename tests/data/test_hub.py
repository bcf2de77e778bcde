import json

import pytest
from data.data_support import read_splits, write_files

from heldout import HeldoutError


def test_a_hub_data_set_keeps_its_own_splits():
    for name in ("train", "validation", "test"):
        write_files({f"set/{name}.jsonl": json.dumps({"n": 1, "content": f"{name} text"})})
    found = read_splits(name="hub", dataset="set")
    assert found == {name: f"{name} text\n" for name in ("train", "validation", "test")}
    write_files({"one/train.csv": "a,b\n" + "left,right\n" * 10})
    assert read_splits(name="hub", dataset="one", column="b")["validation"] == "right\n"
    with pytest.raises(HeldoutError, match="cannot be reached"):
        read_splits(name="hub", dataset="nobody/nothing")
