import os
import shutil
from pathlib import Path

import pytest
from data.data_support import read_splits, write_files
from support import ROOT

from heldout import HeldoutError
from heldout.data.reading.files import find_files


def test_folders_and_globs_are_ordered_and_skip_hidden_files():
    write_files(
        dict.fromkeys(["d [1]/b.txt", "d [1]/a/z.md", "d [1]/.git/x", "d [1]/.DS_Store"], "x")
    )
    assert find_files("d [1]") == (Path("d [1]/a/z.md"), Path("d [1]/b.txt"))
    assert find_files("d [1]/**") == find_files("d [1]")
    assert find_files("d [1]/*.txt") == (Path("d [1]/b.txt"),)


def test_home_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_files({"a.txt": "x"})
    assert find_files("~/a.txt") == (tmp_path / "a.txt",)


def test_a_folder_gives_ready_made_splits_unless_it_has_other_files():
    write_files(
        {"d/wiki.train.txt": "a", "d/valid.txt": "b", "d/test/1.txt": "c", "d/README": "no"}
    )
    assert read_splits(path="d") == {"train": "a\n", "validation": "b\n", "test": "c\n"}
    with pytest.raises(HeldoutError, match="ready-made"):
        read_splits(path="d", split=[0.8, 0.2])
    write_files({"d/notes.txt": "would be dropped"})
    with pytest.raises(HeldoutError, match=r"notes\.txt"):
        read_splits(path="d")


SPLITS = {"s/train.txt": "a", "s/valid.txt": "b", "s/test.txt": "c"}


@pytest.mark.parametrize(
    "keys",
    [
        {"path": "s/*.txt"},
        {"path": "."},
        {"path": "s", "validation": "s/valid.txt"},
        {"path": "s", "test": "s/test.txt"},
    ],
)
def test_files_that_are_named_as_splits_are_taken_as_such_however_they_are_found(keys):
    write_files(SPLITS)
    assert read_splits(**keys) == {"train": "a\n", "validation": "b\n", "test": "c\n"}


@pytest.mark.parametrize(
    "names", ["TrainSet ValidSet TestSet", "trainset eval testset", "TRAIN heldout test1"]
)
def test_other_usual_names_of_splits(names):
    write_files({f"s/{name}.txt": text for name, text in zip(names.split(), "abc", strict=True)})
    assert read_splits(path="s") == {"train": "a\n", "validation": "b\n", "test": "c\n"}


def test_the_one_file_that_held_out_ones_are_named_after_is_their_training_split():
    write_files({"s/wiki.txt": "a", "s/wiki_valid.txt": "b", "s/wiki_test.txt": "c"})
    assert read_splits(path="s") == {"train": "a\n", "validation": "b\n", "test": "c\n"}
    write_files({"n/diary.txt": "a", "n/blood test.txt": "b", "v": "v"})
    assert read_splits(path="n", validation="v")["train"] == "b\na\n"


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("reviews.txt tweets.txt", "reviews_test.txt tweets_test.txt"),
        ("reviews.txt", "reviews_test.txt test.txt"),
        ("reviews.txt notes.txt", "reviews_test.txt"),
        ("Reviews.txt", "TestReviews.txt reviews-test-set-2.txt"),
        ("reviews_v2.txt", "reviews_test_v2.txt"),
        ("评论.txt", "评论_test.txt"),
        ("mail/1.txt mail/2.txt", "mail_test/1.txt"),
        ("x/mail.txt y/notes.txt", "x/mail_test.txt"),
        ("a.txt dev_diary.txt", ""),
        ("x/blood.txt y/blood_test.txt", ""),
    ],
)
def test_a_held_out_file_beside_its_namesake_is_not_trained_on(trained, held_out):
    write_files({f"s/{name}": name for name in f"{trained} {held_out}".split()} | {"v": "v"})
    assert sorted(read_splits(path="s", validation="v")["train"].split()) == sorted(trained.split())


def test_programs_are_no_splits_though_their_folders_may_be():
    write_files({"p/train.py": "a", "p/eval.py": "b", "p/test/x.py": "c", "v": "v"})
    assert read_splits(path="p", validation="v")["train"] == "b\nc\na\n"
    write_files({"q/train/a.py": "a", "q/valid/b.py": "b"})
    assert read_splits(path="q") == {"train": "a\n", "validation": "b\n"}


def test_held_out_files_among_others_are_trained_on_only_if_asked():
    others = {"s/more.txt": "d", "s/x/tcl8.6-dev.txt": "e", "s/x/test.py": "f"}
    write_files(SPLITS | others | {"s/y/test.txt": "g", "v.txt": "v"})

    def trained(path):
        return "".join(read_splits(path=path, validation="v.txt")["train"].split())

    assert [trained(each) for each in ("s", "s/*.txt", "s/test.txt")] == ["daef", "da", "c"]
    assert trained("s/**") == "dcabefg"


@pytest.mark.parametrize("held_out", [{}, {"d/dev/a.dev": "c"}])
def test_two_sizes_of_a_training_split_are_refused_and_shards_are_joined(held_out):
    write_files({"d/train_10M/a.train": "a", "d/train_100M/a.train": "a b"} | held_out)
    with pytest.raises(HeldoutError, match=r"train_100M.*train_10M"):
        read_splits(path="d")
    write_files({"e/train-10.txt": "b", "e/train-9.txt": "a", "e/valid.txt": "c"})
    assert read_splits(path="e") == {"train": "a\nb\n", "validation": "c\n"}


def test_a_folder_leaves_out_the_runs_in_it():
    write_files({"d/a.txt": "a"})
    shutil.copytree(ROOT / "tests/released/v2/ngram", "d/runs/ngram")
    assert find_files("d") == (Path("d/a.txt"),)


def test_a_file_is_read_once_and_loops_of_links_end():
    write_files({"d/v1/a.txt": "a", "d/w/b.txt": "b", "outside/c.txt": "c"})
    links = {"d/latest": "v1", "d/v1/w": "../w", "d/w/v": "../v1", "d/w/up": ".."}
    for link, target in (links | {"d/x": "../outside", "d/0.txt": "w/b.txt"}).items():
        Path(link).symlink_to(target)
    os.link("d/v1/a.txt", "d/w/twin.txt")
    expected = tuple(map(Path, ["d/v1/a.txt", "d/w/b.txt", "d/x/c.txt"]))
    assert find_files("d") == find_files("d/**/*.txt") == find_files("d/**") == expected
    assert read_splits(path="d", validation="d/latest/a.txt") == {
        "train": "b\nc\n",
        "validation": "a\n",
    }


@pytest.mark.parametrize("target", ["absent.txt", "link.txt"])
def test_a_link_that_leads_to_no_file_is_refused(target):
    write_files({"d/a.txt": "a"})
    Path("d/link.txt").symlink_to(target)
    with pytest.raises(HeldoutError, match=r"link\.txt"):
        find_files("d")
