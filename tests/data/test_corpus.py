import io
import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, prose

from heldout import HeldoutError
from heldout.data import cache, overlap
from heldout.data.corpus import prepare, split_texts
from heldout.data.files.finding import find_files
from heldout.data.settings import DataSettings
from heldout.data.tokenizers.vocabulary import TokenizerSettings


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def texts(**settings):
    return {name: split.read() for name, split in split_texts(DataSettings(**settings)).items()}


def test_folders_and_globs_are_ordered_and_skip_hidden_files():
    write(dict.fromkeys(["d [1]/b.txt", "d [1]/a/z.md", "d [1]/.git/x", "d [1]/.DS_Store"], "x"))
    assert find_files("d [1]") == (Path("d [1]/a/z.md"), Path("d [1]/b.txt"))
    assert find_files("d [1]/**") == find_files("d [1]")
    assert find_files("d [1]/*.txt") == (Path("d [1]/b.txt"),)


def test_home_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write({"a.txt": "x"})
    assert find_files("~/a.txt") == (tmp_path / "a.txt",)


def test_a_folder_of_ready_made_splits():
    write({"d/wiki.train.txt": "a", "d/valid.txt": "b", "d/test/1.txt": "c", "d/README": "no"})
    assert texts(path="d") == {"train": "a\n", "validation": "b\n", "test": "c\n"}
    with pytest.raises(HeldoutError, match="ready-made"):
        texts(path="d", split=[0.8, 0.2])
    write({"d/notes.txt": "would be dropped"})
    with pytest.raises(HeldoutError, match=r"notes\.txt"):
        texts(path="d")


def test_a_held_out_file_inside_the_training_folder_does_not_train():
    write({"d/a.txt": "a", "d/b.txt": "b"})
    assert texts(path="d", validation="d/b.txt") == {"train": "a\n", "validation": "b\n"}


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\r\n" * 10)))
    assert texts(path="-") == {"train": "a\n" * 9, "validation": "a\n"}


def test_an_edit_that_keeps_size_and_date_is_seen():
    write({"a.txt": "a\n" * 10})
    before, stat = texts(path="a.txt"), os.stat("a.txt")
    write({"a.txt": "b\n" * 10})
    os.utime("a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (before["validation"], texts(path="a.txt")["validation"]) == ("a\n", "b\n")


def test_an_interrupted_build_is_not_trusted_and_two_jobs_build_once(own_cache):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("kind", "key", interrupted)
    builds = []
    with ThreadPoolExecutor(4) as pool:
        [folder] = set(pool.map(lambda _: cache.cached("kind", "key", builds.append), range(4)))
    assert len(builds) == 1
    assert not (folder / "half").exists()


def test_a_hub_data_set_keeps_its_own_splits():
    for name in ("train", "validation", "test"):
        write({f"set/{name}.jsonl": json.dumps({"n": 1, "content": f"{name} text"})})
    found = texts(name="hub", dataset="set")
    assert found == {name: f"{name} text\n" for name in ("train", "validation", "test")}
    write({"one/train.csv": "a,b\n" + "left,right\n" * 10})
    assert texts(name="hub", dataset="one", column="b")["validation"] == "right\n"
    with pytest.raises(HeldoutError, match="cannot be reached"):
        texts(name="hub", dataset="nobody/nothing")


def test_overlap_measures_a_planted_passage():
    train, fresh = os.urandom(3 << 19), os.urandom(9000)
    Path("train").write_bytes(train)
    straddling_two_blocks = train[(1 << 20) - 501 :][:1000]
    Path("held").write_bytes(fresh[:4000] + straddling_two_blocks + fresh[4000:])
    assert 0.097 <= overlap.shared_share(Path("train"), Path("held")) <= 0.1005


def test_warnings_about_leakage_and_spaces(cli):
    write(
        {"once.txt": prose(300), "twice.txt": prose(300) * 2, "zh.txt": ("中文" * 30 + "\n") * 50}
    )
    assert "warning" not in cli("data", "data=custom", "data.path=once.txt").err
    assert "also stands in" in cli("data", "data=custom", "data.path=twice.txt").err
    assert "tokenizer=char" in cli("data", "data=custom", "data.path=zh.txt", "tokenizer=word").err


@pytest.mark.corpora
def test_wikitext_has_its_published_counts():
    corpus = prepare(DataSettings("wikitext-2"), TokenizerSettings("word"))
    sizes = [len(split.tokens(corpus.tokenizer)) for split in corpus.splits.values()]
    assert (sizes, corpus.tokenizer.size) == ([2_088_628, 217_646, 245_569], 33_278)
    assert (corpus.validation == corpus.tokenizer.unknown_id).sum() == 11_718
    assert max(corpus.overlaps().values()) < overlap.HIGH_SHARE / 5


@pytest.mark.corpora
def test_tinyshakespeare_has_its_published_counts():
    corpus = prepare(DataSettings("tinyshakespeare"), TokenizerSettings())
    assert (len(corpus.train), len(corpus.validation)) == (1_003_854, 111_540)
    assert sum(len(piece) == 1 for piece in corpus.tokenizer.pieces) == 65
    assert corpus.overlaps()["validation"] < overlap.HIGH_SHARE / 5


def test_duplicates_are_found_after_lines_are_shuffled(cli):
    write({"twice.txt": prose(300) * 2})
    assert (
        "also stands" in cli("data", "data=custom", "data.path=twice.txt", "data.split_by=line").err
    )


def test_text_that_is_left_out_or_misplaced_is_reported_every_time(cli):
    write({"a.jsonl": '{"text": "a b"}\n' * 9 + '{"content": "lost"}'})
    for _ in range(2):
        assert cli("data", "data=custom", "data.path=a.jsonl").err.count("no key 'text'") == 1
    write({f"d/{name}.txt": name for name in ("train", "valid", "test")})
    assert (
        "named like held-out"
        in cli("data", "data=custom", "data.path=d", "data.validation=d/valid.txt").err
    )


def test_a_piped_table_trains_and_its_test_split_can_be_read_again(cli, monkeypatch):
    records = "".join(json.dumps({"a": "x", "b": line}) + "\n" for line in prose(50).splitlines())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(records.encode())))
    data = ["data=custom", "data.path=-", "data.column=b", "data.split=[0.8,0.1,0.1]"]
    assert (
        cli("train", "--multirun", *data, "model=ngram", "model.order=1,2", "out=sweep").code == 0
    )
    assert cli("eval", "sweep/1", "--split", "test").code == 0


def test_a_folder_leaves_out_the_runs_made_from_it(cli):
    write({"a.txt": prose(50)})
    assert cli("train", "data=custom", "data.path=.", "model=ngram", "logger=null").code == 0
    assert find_files(".") == (Path("a.txt"),)


def test_a_file_is_read_once_and_loops_of_links_end():
    write({"d/v1/a.txt": "a", "d/w/b.txt": "b", "outside/c.txt": "c"})
    links = {"d/latest": "v1", "d/v1/w": "../w", "d/w/v": "../v1", "d/self": "self", "d/w/up": ".."}
    for link, target in (links | {"d/x": "../outside", "d/0.txt": "w/b.txt"}).items():
        Path(link).symlink_to(target)
    os.link("d/v1/a.txt", "d/w/twin.txt")
    expected = tuple(map(Path, ["d/v1/a.txt", "d/w/b.txt", "d/x/c.txt"]))
    assert find_files("d") == find_files("d/**/*.txt") == find_files("d/**") == expected
    assert texts(path="d", validation="d/latest/a.txt") == {"train": "b\nc\n", "validation": "a\n"}


def test_sorted_lines_are_warned_of_and_shuffled(cli):
    draw = random.Random(0)
    names = sorted({"".join(draw.choices("abcdefgh", k=6)) + "\n" for _ in range(500)})
    write({"names.txt": "".join(names), "prose.txt": prose(500)})
    assert "data.shuffle=true" in cli("data", "data=custom", "data.path=names.txt").err
    for quiet in (["data.path=names.txt", "data.shuffle=true"], ["data.path=prose.txt"]):
        assert "sorted" not in cli("data", "data=custom", *quiet).err
    assert "sorted" not in cli("data", "data=custom", f"data.path={ROOT}/src/**/*.py").err
    write({"copy.txt": "".join(names)})
    for settings in ({}, {"split_by": "line"}, {"validation": "copy.txt"}):
        found = texts(path="names.txt", shuffle=True, **settings)
        parts = [each.splitlines(keepends=True) for each in found.values()]
        assert sorted({*parts[0], *parts[1]}) == names
        assert sum(map(len, parts)) == len(names) * (1 + ("validation" in settings))
        assert all(0.35 < sum(map(str.__lt__, e, e[1:])) / len(e) < 0.65 for e in parts)


@pytest.mark.parametrize("always_hashed", [0, 1 << 25])
def test_a_damaged_cache_is_built_again(cli, own_cache, monkeypatch, always_hashed):
    def flip(path):
        status, content = path.stat(), path.read_bytes()
        path.write_bytes(content[:1] + bytes([content[1] ^ 1]) + content[2:])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def state():
        corpus = prepare(DataSettings(path="a.txt"), TokenizerSettings())
        return corpus.train.tolist(), corpus.splits["validation"].read(), corpus.overlaps()

    monkeypatch.setattr(cache, "_ALWAYS_HASHED_BYTES", always_hashed)
    write({"a.txt": prose(100)})
    before = state()
    for path in list(own_cache.glob("*/[!.]*/*")):
        for damage in (Path.unlink, lambda p: os.truncate(p, p.stat().st_size // 2), flip):
            time.sleep(0.01)  # the file system's clock ticks slowly
            damage(path)
            assert state() == before, path
