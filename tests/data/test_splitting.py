"""A split loses nothing, has about its size, and depends only on the content of the text."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from data.data_support import read_splits, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from support import prose

from heldout.data import units
from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts

METHODS = ["auto", "contiguous", "document", "line", "sentence"]
THREE_WAYS = [0.8, 0.1, 0.1]


def lines(name, count):
    return "".join(f"{name} says line {index} .\n" for index in range(count))


def speakers(text):
    return Counter(re.findall(r"^(\S+) says", text, re.MULTILINE))


def share(splits, name="validation"):
    return len(splits[name]) / sum(map(len, splits.values()))


def split(text, name="a.txt", **keys):
    write_files({name: text})
    return read_splits(path=name, **keys)


def table(records):
    return "".join(json.dumps({"text": each}) + "\n" for each in records)


def words(count, seed=0):
    pick = random.Random(seed)
    return list(dict.fromkeys("".join(pick.choices("abcdefgh", k=7)) for _ in range(count)))


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from([" ", ". ", "\n", "\n\n", "。", "! ", " é😀 "]), min_size=3, max_size=80
    ),
    st.sampled_from([1, 30]),
    st.sampled_from([[0.9, 0.1], THREE_WAYS, [0.98, 0.01, 0.01], [0.1, 0.45, 0.45]]),
    st.sampled_from(METHODS),
)
def test_splits_partition_the_text(glue, repeats, ratios, method):
    glue = [*glue * repeats, ".\n\n", ".\n\n", ".\n"]
    text = "".join(f"w{i}x{each}" for i, each in enumerate(glue))
    parts = list(split(text, split=ratios, split_by=method).values())
    assert Counter("".join(parts)) == Counter(text)
    if method == "contiguous":
        assert "".join(parts) == text
    elif method != "auto":
        numbers = [[int(n) for n in re.findall(r"w(\d+)x", part)] for part in parts]
        assert all(parts)
        assert all(each == sorted(each) for each in numbers)
        assert sorted(n for each in numbers for n in each) == list(range(len(glue)))


@pytest.mark.parametrize("method", METHODS)
def test_ratios_are_met_and_units_stay_whole(method):
    text = "".join(f"Line {i:04}.\n" + "\n" * (method != "line") for i in range(1000))
    parts = split(text, split=THREE_WAYS, split_by=method).values()
    counts = [len(re.findall(r"Line \d{4}\.\n", part)) for part in parts]
    assert sum(counts) == 1000
    assert counts[1:] == pytest.approx([100, 100], abs=0 if method == "contiguous" else 10)


@pytest.mark.parametrize("ratios", [None, THREE_WAYS])
@pytest.mark.parametrize("seed", range(3))
def test_enough_files_are_held_out_whole_however_skewed_their_sizes(seed, ratios):
    sizes = [round(random.Random(seed * 87 + i).lognormvariate(4, 1.2)) + 1 for i in range(87)]
    write_files({f"d/{i}.py": lines(f"m{seed}.{i}", size) for i, size in enumerate(sizes)})
    splits = read_splits(path="d", split=ratios)
    assert sum(len(speakers(each)) for each in splits.values()) == 87
    for name in splits.keys() - {"train"}:
        assert 0.075 <= share(splits, name) <= 0.125
        found = [list(speakers(each)) for each, _ in splits[name].documents()][:-1]
        assert found == [[each] for each in speakers(splits[name])]
        assert splits[name].unit_ends == splits[name].ends


def test_documents_that_a_marker_ends_are_held_out_whole():
    for glue in ("{}<|endoftext|>\n", " \n = Title = \n \n{}"):
        splits = split("".join(glue.format(lines(f"s{i}", 40)) for i in range(60)))
        assert set(speakers(splits["validation"]).values()) == {40}


@pytest.mark.parametrize("books", [[3000], [600] * 4, [400]])
def test_files_far_larger_than_the_rest_give_passages_and_the_others_stay_whole(books):
    notes = {f"d/{i}.txt": lines(f"note{i}", 30) for i in range(100)}
    write_files(notes | {f"d/book{i}.txt": lines(f"book{i}", e) for i, e in enumerate(books)})
    found = speakers(read_splits(path="d")["validation"])
    for index, size in enumerate(books):
        assert found.pop(f"book{index}") == pytest.approx(size / 10, rel=0.15)
    assert set(found.values()) == {30}
    assert 9 <= len(found) <= 11


def test_two_dozen_files_are_enough_to_be_held_out_whole():
    write_files({f"d/{i}.py": lines(f"m{i}", 20 + i * i) for i in range(24)})
    splits = read_splits(path="d")
    assert sum(len(speakers(each)) for each in splits.values()) == 24
    assert share(splits) == pytest.approx(0.1, abs=0.03)


def test_each_of_a_few_files_gives_a_tenth_whatever_the_others_are():
    write_files({"d/code.txt": lines("code", 3000), "d/law.txt": lines("law", 1000)})
    before = set(read_splits(path="d")["validation"].splitlines())
    write_files({"d/logs.txt": lines("logs", 2000)})
    after = read_splits(path="d")["validation"]
    assert speakers(after) == pytest.approx({"code": 300, "law": 100, "logs": 200}, rel=0.05)
    assert {each for each in after.splitlines() if "logs" not in each} == before


@pytest.mark.parametrize("glue", ["\n", " ", ""])
@pytest.mark.parametrize("size", [1500, 15_000, 150_000])
def test_a_single_text_gives_a_tenth(size, glue):
    pick = random.Random(size)
    tokens = ["".join(pick.choices("é字abc1", k=9)) for _ in range(size // 14)]
    splits = split(glue.join(tokens))
    assert share(splits) == pytest.approx(0.1, abs=0.02)
    assert not glue or set(splits["validation"].split()) < set(tokens)


def test_passages_are_paragraphs_from_all_through_the_text_and_end_no_document():
    paragraphs = [lines(f"p{i}", 3) + "\n" for i in range(3000)]
    held_out = split("".join(paragraphs))["validation"]
    found = speakers(held_out)
    assert set(found.values()) == {3}
    thirds = Counter(int(name[1:]) // 1000 for name in found)
    assert all(50 < thirds[each] < 150 for each in range(3))
    assert 30 <= len(held_out.unit_ends) <= 45
    assert all(held_out[:end].endswith("\n\n") for end in held_out.unit_ends)
    assert not held_out.ends
    write_files({"d/a.txt": "".join(paragraphs), "d/b.txt": lines("b", 1000)})
    splits = read_splits(path="d").values()
    ends = {each[:end].rstrip().rpartition("\n")[2] for each in splits for end in each.ends}
    assert ends == {"p2999 says line 2 .", "b says line 999 ."}


def test_inserting_text_moves_few_sides():
    text = lines("old", 6000)
    before = set(split(text)["validation"].splitlines())
    after = split(lines("new", 300) + text)["validation"].splitlines()
    assert sum(each in before or "new" in each for each in after) > 0.85 * len(after)


def test_a_copy_that_is_wrapped_anew_gives_the_same_passages():
    paragraphs = [words(30, seed) for seed in range(400)]
    for name, width in ("a", 6), ("b", 10):
        rows = ([" ".join(e[i : i + width]) for i in range(0, 30, width)] for e in paragraphs)
        write_files({f"d/{name}.txt": "\n\n".join(map("\n".join, rows))})
    counts = Counter(read_splits(path="d")["validation"].split())
    assert sum(count > 1 for count in counts.values()) > 0.95 * len(counts)


@pytest.mark.parametrize("split_by", ["auto", "document"])
def test_records_that_are_added_at_the_top_move_no_other(split_by):
    records = [f"record {each} ." for each in words(4000)]
    before = split(table(records[1000:]), "a.jsonl", split_by=split_by)
    after = split(table(records), "a.jsonl", split_by=split_by)
    for name, text in before.items():
        assert set(text.splitlines()) < set(after[name].splitlines())


def test_the_order_and_the_names_of_records_and_files_do_not_matter():
    records = [lines(f"f{index}", 2) for index in range(100)]
    write_files({f"a/{index}.txt": text for index, text in enumerate(records)})
    write_files({f"b/x{-index}.md": text for index, text in enumerate(records[::-1] * 2)})
    expected = read_splits(path="a")
    assert split(table(sorted(records)), "a.jsonl") == expected
    twice = read_splits(path="b")
    assert speakers(twice["validation"]) == speakers(expected["validation"] * 2)
    documents = [text for text, _ in twice["train"].documents()]
    assert sum(map(str.__eq__, documents, documents[1:])) < 5  # copies are not side by side


def is_shuffled(text):
    items = text.splitlines()
    return 0.35 < sum(map(str.__lt__, items, items[1:])) / len(items) < 0.65


@pytest.mark.parametrize("block", [1 << 17, 256])
@pytest.mark.parametrize("keys", [{}, {"split_by": "line"}, {"shuffle": True}, {"test": "b.txt"}])
def test_a_sorted_list_is_neither_trained_nor_validated_in_its_order(keys, block, monkeypatch):
    monkeypatch.setattr(units, "_BLOCK_UNITS", block)
    items = sorted(f"{each} {each}\n" for each in words(1000, block))
    write_files({"b.txt": "b"})
    splits = split("".join(items), **keys)
    assert sorted((splits["train"] + splits["validation"]).splitlines(True)) == items
    assert is_shuffled(splits["train"])
    assert is_shuffled(splits["validation"])
    assert len({each[0] for each in splits["train"].splitlines()[:100]}) > 5


def test_a_list_is_shuffled_beside_a_validation_file_and_running_text_never_is():
    names = [f"{each}\n" for each in words(1000)]
    assert split("".join(names)) == split("".join(sorted(names, key=lambda each: each[::-1])))
    write_files({"b.txt": "".join(sorted(names[:200]))})
    splits = split("".join(sorted(names[200:])), validation="b.txt")
    assert is_shuffled(splits["train"])
    assert splits["validation"] == Path("b.txt").read_text()
    for text in prose(500), lines("log", 500), "\n".join(prose(200).split()) + "\n":
        assert split(text, validation="b.txt")["train"] == text


def test_short_lines_in_the_order_of_their_numbers_and_words_with_copies_are_lists():
    numbered = split("".join(f"{i * 7} {each}\n" for i, each in enumerate(words(1000))))
    assert all(map(is_shuffled, numbered.values()))
    copies = split("\n".join(random.Random(0).choices(words(200), k=2000)))
    assert not set(copies["train"].split()) & set(copies["validation"].split())


@pytest.mark.parametrize(
    "files", [["a\n", "b\n"], ["same words\n"] * 9, ["x y\n", ""], ["ab " * 9000 + "\n"]]
)
def test_tiny_or_monotonous_files_lose_nothing_and_fill_both_splits(files):
    write_files({f"d/{index}.txt": text for index, text in enumerate(files)})
    splits = read_splits(path="d")
    assert Counter("".join(splits.values())) == Counter("".join(files))
    assert all(splits.values())


def test_a_record_that_is_much_of_the_table_is_never_all_of_the_validation_text():
    for seed in range(20):
        splits = split(table([*words(300), *[f"n/a {seed:03}"] * 200]), "a.jsonl")
        assert 0.09 <= share(splits) <= 0.11


def test_a_contiguous_split_of_numbered_files_takes_the_last():
    write_files({f"d/day{day}.txt": lines(f"day{day}", 50) for day in range(1, 13)})
    held_out = read_splits(path="d", split_by="contiguous")["validation"]
    assert list(speakers(held_out)) == ["day11", "day12"]


def test_the_ends_of_units_count_bytes_across_sources():
    write_files({"a.jsonl": table(f"é {each}" for each in words(300)), "b.txt": lines("字", 900)})
    held_out = split_texts(DataSettings(path=["a.jsonl", "b.txt"]))["validation"]
    a, b = held_out.by_source.values()
    assert list(a.unit_ends) == list(range(11, a.bytes + 1, 11))
    assert list(held_out.unit_ends) == [*a.unit_ends, *(a.bytes + b.unit_ends)]


@pytest.fixture
def small_cap(monkeypatch):
    monkeypatch.setattr("heldout.data.settings.MAX_VALIDATION_BYTES", 5000)


@pytest.mark.usefixtures("small_cap")
class TestTheCap:
    @pytest.mark.parametrize("split_by", ["auto", "line"])
    def test_it_counts_bytes_and_is_said_aloud(self, cli, split_by):
        held_out = split(lines("字字字字", 6000), split_by=split_by)["validation"]
        assert 4300 < len(held_out.encode()) <= 5000
        said = cli("data", "data=custom", "data.path=a.txt", f"data.split_by={split_by}").err
        assert "data.split=" in said  # though the split came from the cache

    @pytest.mark.parametrize("keys", [{"split": [0.9, 0.1]}, {"split_by": "contiguous"}])
    def test_a_typed_split_holds(self, keys):
        assert share(split(lines("a", 9000), **keys)) == pytest.approx(0.1, abs=0.001)

    def test_files_shrink_in_proportion(self):
        sizes = {"a": 9000, "b": 3000, "c": 600}
        write_files({f"d/{name}.txt": lines(name, count) for name, count in sizes.items()})
        found = speakers(read_splits(path="d")["validation"])
        assert found == pytest.approx({k: v * 0.019 for k, v in sizes.items()}, rel=0.2)

    def test_short_files_are_thinned_whole(self):
        write_files({f"d/{i}.txt": lines(f"f{i}", 15) for i in range(500)})
        validation = read_splits(path="d")["validation"]
        assert 4300 < len(validation) <= 5000
        assert set(speakers(validation).values()) == {15}
