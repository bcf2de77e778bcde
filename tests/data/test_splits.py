import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.data.reading import sources
from heldout.data.splitting import write_splits

METHODS = ["contiguous", "document", "line", "sentence"]


def split(text, ratios, method):
    Path("whole.txt").write_bytes(text.encode())
    outputs = [Path(f"{index}.txt") for index in range(len(ratios))]
    write_splits(sources.Files((Path("whole.txt"),)), outputs, ratios, method)
    return [path.read_bytes().decode() for path in outputs]


@given(
    st.lists(
        st.sampled_from([" ", ". ", "\n", "\n\n", "。", "! ", " é😀 "]), min_size=3, max_size=80
    ),
    st.sampled_from([(0.9, 0.1), (0.8, 0.1, 0.1), (0.98, 0.01, 0.01), (0.1, 0.45, 0.45)]),
    st.sampled_from(METHODS),
)
def test_splits_partition_the_text(glue, ratios, method):
    text = "".join(f"w{i}x{each}" for i, each in enumerate([*glue, ".\n\n", ".\n\n", ".\n"]))
    parts = split(text, ratios, method)
    assert Counter("".join(parts)) == Counter(text)
    if method == "contiguous":
        assert "".join(parts) == text
        return
    numbers = [[int(n) for n in re.findall(r"w(\d+)x", part)] for part in parts]
    assert all(parts)
    assert all(each == sorted(each) for each in numbers)
    assert sorted(n for each in numbers for n in each) == list(range(len(glue) + 3))


@pytest.mark.parametrize("method", METHODS)
def test_ratios_are_met_and_units_stay_whole(method):
    parts = split(
        "".join(f"Line {i:04}.\n" + "\n" * (method != "line") for i in range(1000)),
        (0.8, 0.1, 0.1),
        method,
    )
    counts = [len(re.findall(r"Line \d{4}\.\n", part)) for part in parts]
    assert counts == [800, 100, 100]
    assert ("0999" in parts[2] and "0900" in parts[2]) == (method == "contiguous")
