"""Corpora of several files or sources, and warnings about a corpus that would mislead."""

import json
import random
import shutil
from pathlib import Path

import pytest
from data.data_support import read_splits, write_files


def noise(seed, lines):
    """Return lines of 50 bytes that share nothing with those of another seed."""
    pick = random.Random(seed)
    return "".join("".join(pick.choices("abcdefgh", k=49)) + "\n" for _ in range(lines))


@pytest.fixture
def folder():
    sizes = {"code.txt": 500, "law/a.txt": 100, "law/b.txt": 200, "logs.txt": 200}
    write_files({f"d/{name}": noise(name, lines) for name, lines in sizes.items()})
    return ["data=custom", "data.path=d"]


def row(output, *start):
    [cells] = [c for c in map(str.split, output.splitlines()) if c[: len(start)] == list(start)]
    return cells[len(start) :]


def test_data_shows_each_files_and_subfolders_share(cli, folder):
    result = cli("data", *folder)
    assert row(result.out, "code.txt") == ["50.0%", "50.0%", "1", "1"]
    assert row(result.out, "law/") == ["30.0%", "30.0%", "2", "2"]


def test_a_contiguous_split_takes_the_end(cli, folder):
    assert (
        read_splits(path="d", split_by="contiguous")["validation"] == noise("logs.txt", 200)[5000:]
    )
    result = cli("data", *folder, "data.split_by=contiguous")
    assert row(result.out, "logs.txt") == ["11.1%", "100.0%", "1", "1"]


def test_data_shows_a_folder_beside_a_source_that_only_trains(cli, folder):
    write_files({"more.txt": noise("more", 1000)})
    result = cli("data", *folder, "+data.sources.more={path:more.txt,split:[1,0]}")
    assert (row(result.out, "train")[0], row(result.out, "validation")[0]) == ("95,000", "5,000")


def test_data_shows_what_the_weights_come_to(cli, folder):
    sources = ["+data.sources.code.path=d/code.txt", "+data.sources.law.path=d/law"]
    assert "weights" not in cli("data", *sources).out
    # Without a weight, law has its 3/8 of the text as one, against the 1/8 of code.
    assert "code 25.0%, law 75.0%" in cli("data", *sources, "+data.sources.code.weight=0.125").out


def test_compare_names_the_split_that_keeps_two_runs_apart(cli, folder):
    for split_by in ("auto", "contiguous"):
        cli("train", "model=ngram", *folder, f"data.split_by={split_by}", f"out={split_by}")
    assert cli("compare", "auto", "contiguous").refused("data.split_by")


def test_each_source_is_read_and_split_by_its_own_keys(folder):
    table = "".join(json.dumps({"a": "no", "b": f"row {i}"}) + "\n" for i in range(10))
    write_files(
        {"t.jsonl": table, "set/train.csv": "text\nhub\n", "set/validation.csv": "text\nv\n"}
    )
    sources = {
        "table": {
            "path": "t.jsonl",
            "column": "b",
            "split": [0.5, 0.3, 0.2],
            "split_by": "contiguous",
        },
        "folder": {"path": "d"},
        "hub": {"dataset": "set"},
    }
    splits, alone = read_splits(sources=sources), read_splits(path="d")
    assert splits["train"] == alone["train"] + "hub\nrow 0\nrow 1\nrow 2\nrow 3\nrow 4\n"
    assert splits["validation"] == alone["validation"] + "v\nrow 5\nrow 6\nrow 7\n"
    assert splits["test"] == "row 8\nrow 9\n"


def test_a_small_sources_leak_into_another_is_named(cli):
    small = noise("small", 100)
    write_files({"big.txt": small + noise("big", 3000), "small.txt": small, "z.txt": noise(1, 100)})
    paths = "data.path=[big.txt,small.txt,z.txt]"
    result = cli("data", "data=custom", paths, "data.split_by=contiguous")
    assert float(row(result.out, "validation")[-1][:-1]) < 4
    assert row(result.out, "small", "validation") == ["500", "3.0%", "100.0%"]  # of 16,500
    assert row(result.out, "z", "validation")[-1] == "0.0%"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.path=[d,d]"], "data.path"),
        (["data.path=[d,gone.txt]"], "gone"),
        (["data.path=d", "+data.sources.a.path=d"], "+data.sources.NAME.path"),
        (["+data.sources.a.path=d", "+data.sources.a.colum=x"], "data.sources.a.colum"),
        (["+data.sources.a.path=d", "+data.sources.a.end_token=true"], "data.sources.a.end_token"),
        (["data.sources.a.path=d"], "+data.sources.a.path"),
        (["+data.sources.a.column=x"], "+data.sources.a.path"),
        (["+data.sources.a.path=[d,d]"], "+data.sources.a.path"),
        (["+data.sources.a.name=custom", "+data.sources.a.path=[d,e]"], "+data.sources.a.path"),
        (["+data.sources.a.path=d", "data.validation=d/logs.txt"], "+data.sources.NAME.validation"),
        (["data.path=d", "tokenizer=char", "++tokenizer.name=x"], "tokenizer.name"),
    ],
)
def test_mistakes_in_sources_are_explained(cli, folder, overrides, message):
    result = cli("data", "data=custom", *overrides)
    assert result.code == 2
    assert message in result.err


def split_hashes(run):
    return json.loads(Path(run, "meta.json").read_text())["splits"]


@pytest.mark.slow
def test_init_from_inherits_the_split_of_the_same_text(train, cli, folder):
    train("out=parent", "data.path=d", "data.split_by=line", "data.split=[0.8,0.2]")
    write_files({"new.txt": noise("new", 100)})

    def continued(out, *overrides):
        result = cli(
            "train", "data=custom", "init_from=parent", "budget.steps=1", f"out={out}", *overrides
        )
        assert result.code == 0, result.err
        return json.loads(Path(out, "summary.json").read_text())["validation"]

    continued("same", "data.path=d")
    assert split_hashes("same") == split_hashes("parent")
    typed = continued("typed", "data.path=d", "data.split=[0.9,0.1]")
    assert (typed["bytes"], typed["repeated_tokens"]) == (pytest.approx(5000, rel=0.1), 0)
    continued("other", "data.path=d", "data.split_by=auto", "data.score_repeats=true")
    assert split_hashes("other") != split_hashes("parent")
    sources = continued("more", "data.path=[d,new.txt]")["sources"]
    assert {name: each["bytes"] for name, each in sources.items()} == pytest.approx(
        {"d": 10_000, "new": 500}, rel=0.1
    )
    shutil.move("d", "moved/d")
    continued("found", "data.path=moved/d")
    assert split_hashes("found") == split_hashes("parent")
