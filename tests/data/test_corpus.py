import os
from pathlib import Path

import pytest
from support import prose

from heldout.data import overlap
from heldout.data.corpus import prepare
from heldout.data.settings import DataSettings, TokenizerSettings
from heldout.data.texts import split_texts


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def texts(**settings):
    return {name: split.read() for name, split in split_texts(DataSettings(**settings)).items()}


def test_a_held_out_file_inside_the_training_folder_does_not_train():
    write({"d/a.txt": "a", "d/b.txt": "b"})
    assert texts(path="d", validation="d/b.txt") == {"train": "a\n", "validation": "b\n"}


def test_overlap_measures_a_planted_passage():
    train, fresh = os.urandom(3 << 19), os.urandom(9000)
    Path("train").write_bytes(train)
    straddling_two_blocks = train[(1 << 20) - 501 :][:1000]
    Path("held").write_bytes(fresh[:4000] + straddling_two_blocks + fresh[4000:])
    assert 0.097 <= overlap.fractions(Path("train"), [Path("held")])[0] <= 0.1005


def test_warnings_about_leakage_and_spaces(cli):
    write(
        {"once.txt": prose(300), "twice.txt": prose(300) * 2, "zh.txt": ("中文" * 30 + "\n") * 50}
    )
    assert "warning" not in cli("data", "data=custom", "data.path=once.txt").err
    assert "also occurs in" in cli("data", "data=custom", "data.path=twice.txt").err
    assert "tokenizer=char" in cli("data", "data=custom", "data.path=zh.txt", "tokenizer=word").err


@pytest.mark.corpora
def test_wikitext_has_its_published_counts():
    corpus = prepare(DataSettings(name="wikitext-2"), TokenizerSettings(kind="word"))
    sizes = [len(split.tokens(corpus.tokenizer)) for split in corpus.splits.values()]
    assert (sizes, corpus.tokenizer.size) == ([2_088_628, 217_646, 245_569], 33_278)
    assert (corpus.validation == corpus.tokenizer.unknown_id).sum() == 11_718
    assert max(corpus.overlaps().values()) < overlap.WARNING_FRACTION / 5


@pytest.mark.corpora
def test_tinyshakespeare_has_its_published_counts():
    corpus = prepare(DataSettings(name="tinyshakespeare"), TokenizerSettings())
    assert (len(corpus.train), len(corpus.validation)) == (1_003_854, 111_540)
    assert sum(len(piece) == 1 for piece in corpus.tokenizer.pieces) == 65
    assert corpus.overlaps()["validation"] < overlap.WARNING_FRACTION / 5


def test_duplicates_are_found_after_lines_are_shuffled(cli):
    write({"twice.txt": prose(300) * 2})
    assert (
        "also occurs" in cli("data", "data=custom", "data.path=twice.txt", "data.split_by=line").err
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
