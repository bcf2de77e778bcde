"""Every split loses nothing. By default every file is represented, and adding files is safe."""

import io
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from data.data_support import read_splits, write_files
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, prose

from heldout.data import splitting
from heldout.data.reading import sources
from heldout.data.settings import DataSettings
from heldout.data.splitting import write_splits

METHODS = ["contiguous", "document", "line", "sentence"]


def split(text, ratios, method):
    Path("whole.txt").write_bytes(text.encode())
    outputs = [Path(f"{index}.txt") for index in range(len(ratios))]
    data = DataSettings(path="whole.txt", split=list(ratios), split_by=method)
    write_splits(sources.Files((Path("whole.txt"),)), outputs, data)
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


THREE_WAYS = [0.8, 0.1, 0.1]


def lines(name, count):
    return "".join(f"{name} says line {index} .\n" for index in range(count))


def speakers(text):
    return Counter(re.findall(r"^(\S+) says", text, re.MULTILINE))


def test_three_large_files_each_give_their_last_tenth():
    files = {"d/code.txt": lines("code", 3000), "d/law.txt": lines("law", 1000)}
    write_files(files | {"d/logs.txt": lines("logs", 2000)})
    splits = read_splits(path="d")
    found = speakers(splits["validation"])
    assert found == pytest.approx({"code": 300, "law": 100, "logs": 200}, rel=0.04)
    assert "code says line 2999 .\nlaw says line 90" in splits["validation"]
    everything = "".join(splits.values()).splitlines()
    assert len(everything) == len(set(everything)) == 6000


@pytest.mark.parametrize("ratios", [None, THREE_WAYS])
def test_short_files_are_held_out_whole_from_every_subfolder(ratios):
    write_files({f"d/{k}/{i}.txt": lines(f"{k}{i}", 3) for k in "ab" for i in range(300)})
    splits = read_splits(path="d", split=ratios)
    for name in splits.keys() - {"train"}:
        found = speakers(splits[name])
        assert set(found.values()) == {3}
        assert not found.keys() & speakers(splits["train"]).keys()
        assert all(15 <= sum(each[0] == k for each in found) <= 45 for k in "ab")


def test_the_split_does_not_depend_on_names_and_keeps_copies_together():
    texts = [lines(f"f{index}", 2) for index in range(100)]
    write_files({f"a/{index}.txt": text for index, text in enumerate(texts)})
    write_files({f"b/x{-index}.md": text for index, text in enumerate(texts * 2)})
    first, second = (speakers(read_splits(path=each)["validation"]) for each in "ab")
    assert first
    assert second == first + first


@pytest.mark.parametrize("files", [["a\n", "b\n"], ["same words\n"] * 9, ["x y\n", ""]])
def test_a_few_tiny_files_lose_nothing_and_leave_text_to_train_on(files):
    write_files({f"d/{index}.txt": text for index, text in enumerate(files)})
    splits = read_splits(path="d")
    assert Counter("".join(splits.values())) == Counter("".join(files))
    assert all(splits.values())


@pytest.mark.parametrize("ratios", [None, THREE_WAYS])
@pytest.mark.parametrize("text", [lines("é", 20), lines("a", 900), "word " * 3000, "字" * 9000])
def test_one_file_splits_as_a_contiguous_text(text, ratios):
    write_files({"d/a.txt": text})
    contiguous = read_splits(path="d/a.txt", split_by="contiguous", split=ratios)
    assert read_splits(path="d", split=ratios) == contiguous


@pytest.mark.parametrize("ratios", [None, THREE_WAYS])
def test_each_files_part_is_a_document_of_its_own(ratios):
    write_files({f"d/{name}.txt": lines(name, 400) for name in "abc"})
    for text in read_splits(path="d", split=ratios).values():
        assert ["".join(speakers(each)) for each, ended in text.documents() if ended] == [*"abc"]


def held_out_positions(files, ratios, cap):
    """Return, for each file, a mask of the characters that are not trained on."""
    lengths = np.array([len(text) for text, _ in files])
    whole, draws = io.StringIO("".join(text for text, _ in files)), np.array([d for _, d in files])
    splits, counts = zip(
        *splitting.plan_tails(whole, lengths, lengths, draws, ratios, cap), strict=True
    )
    assert sum(counts) == lengths.sum()
    return np.split(np.repeat(splits, counts) > 0, np.cumsum(lengths)[:-1])


@pytest.mark.parametrize(
    ("ratios", "cap"), [((0.9, 0.1), None), (THREE_WAYS, None), ((0.9, 0.1), 1500)]
)
@pytest.mark.parametrize("seed", range(4))
def test_adding_files_never_moves_training_text_out_of_training(seed, ratios, cap, monkeypatch):
    monkeypatch.setattr(splitting, "_BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(splitting, "_SHORT_FILE_CHARACTERS", 100)
    pick = random.Random(seed)
    material = "".join(pick.choices("ab \n", [20, 20, 5 * (seed > 0), seed > 1], k=9000))

    def new_file(length):
        return material[(start := pick.randrange(5000)) : start + length], pick.random()

    files = [new_file(2000)]
    before = held_out_positions(files, ratios, cap)
    for _ in range(30):
        files += [new_file(pick.choice([3, 30, 99, 99, 110, 4000])) for _ in range(3)]
        after = held_out_positions(files, ratios, cap)
        assert not any((new & ~old).any() for old, new in zip(before, after, strict=False))
        before = after
    held_out = sum(map(np.count_nonzero, before))
    assert 0 < held_out <= (cap or np.inf)


@pytest.fixture
def small_cap(monkeypatch):
    monkeypatch.setattr("heldout.data.settings.MAX_VALIDATION_BYTES", 5000)
    monkeypatch.setattr(splitting, "_BLOCK_CHARACTERS", 400)


@pytest.mark.usefixtures("small_cap")
class TestTheCap:
    @pytest.mark.parametrize("split_by", ["auto", "line"])
    def test_it_counts_bytes_and_is_said_aloud(self, cli, split_by):
        write_files({"a.txt": lines("字字字字", 6000)})
        assert (
            4400 < len(read_splits(path="a.txt", split_by=split_by)["validation"].encode()) < 5200
        )
        said = cli("data", "data=custom", "data.path=a.txt", f"data.split_by={split_by}").err
        assert "data.split=" in said  # though the split came from the cache

    @pytest.mark.parametrize("typed", ["data.split=[0.9,0.1]", "data.split_by=contiguous"])
    def test_a_typed_split_holds(self, cli, typed):
        write_files({"a.txt": "123456789\n" * 20_000})
        result = cli("data", "data=custom", "data.path=a.txt", typed)
        assert re.search(r"validation +20,000 ", result.out)
        assert "data.split=" not in result.err

    def test_files_shrink_in_proportion_and_a_small_one_keeps_a_block(self):
        sizes = {"a": 9000, "b": 3000, "c": 250}
        write_files({f"d/{name}.txt": lines(name, count) for name, count in sizes.items()})
        found = speakers(read_splits(path="d")["validation"])
        assert found["c"]
        assert 2 < found["a"] / found["b"] < 4.5
        assert found.total() < 300

    def test_short_files_are_thinned_whole(self):
        write_files({f"d/{i}.txt": lines(f"f{i}", 15) for i in range(500)})
        validation = read_splits(path="d")["validation"]
        assert 4600 < len(validation) <= 5000
        assert set(speakers(validation).values()) == {15}


def test_sorted_lines_are_warned_of_and_shuffled(cli):
    generator = random.Random(0)
    names = sorted({"".join(generator.choices("abcdefgh", k=6)) + "\n" for _ in range(500)})
    write_files({"names.txt": "".join(names), "prose.txt": prose(500)})
    assert "data.shuffle=true" in cli("data", "data=custom", "data.path=names.txt").err
    for quiet in (["data.path=names.txt", "data.shuffle=true"], ["data.path=prose.txt"]):
        assert "data.shuffle" not in cli("data", "data=custom", *quiet).err
    assert "data.shuffle" not in cli("data", "data=custom", f"data.path={ROOT}/src/*/data/*.py").err
    write_files({"copy.txt": "".join(names)})
    for settings in ({}, {"split_by": "line"}, {"validation": "copy.txt"}):
        found = read_splits(path="names.txt", shuffle=True, **settings)
        parts = [each.splitlines(keepends=True) for each in found.values()]
        assert sorted({*parts[0], *parts[1]}) == names
        assert sum(map(len, parts)) == len(names) * (1 + ("validation" in settings))
        assert all(0.35 < sum(map(str.__lt__, e, e[1:])) / len(e) < 0.65 for e in parts)
