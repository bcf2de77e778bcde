import pytest
from data.data_support import read_splits, write_files
from support import prose

from heldout.data.corpus import prepare
from heldout.data.settings import DataSettings, TokenizerSettings


def test_a_held_out_file_inside_the_training_folder_does_not_train():
    write_files({"d/a.txt": "a", "d/b.txt": "b"})
    assert read_splits(path="d", validation="d/b.txt") == {"train": "a\n", "validation": "b\n"}


def test_a_text_without_spaces_is_pointed_out_for_the_word_tokenizer(cli):
    write_files({"once.txt": prose(300), "zh.txt": ("中文" * 30 + "\n") * 50})
    assert "warning" not in cli("data", "data=custom", "data.path=once.txt", "tokenizer=word").err
    assert "tokenizer=char" in cli("data", "data=custom", "data.path=zh.txt", "tokenizer=word").err


@pytest.mark.corpora
def test_wikitext_has_its_published_counts():
    corpus = prepare(DataSettings(name="wikitext-2"), TokenizerSettings(kind="word"))
    sizes = [len(split.tokens(corpus.tokenizer)) for split in corpus.splits.values()]
    assert (sizes, corpus.tokenizer.size) == ([2_088_628, 217_646, 245_569], 33_278)
    assert (corpus.validation == corpus.tokenizer.unknown_id).sum() == 11_718


@pytest.mark.corpora
def test_tinyshakespeare_has_its_published_counts():
    corpus = prepare(DataSettings(name="tinyshakespeare"), TokenizerSettings())
    assert (len(corpus.train), len(corpus.validation)) == (1_003_854, 111_540)
    assert sum(len(piece) == 1 for piece in corpus.tokenizer.pieces) == 65


def test_text_that_is_left_out_is_reported_every_time(cli):
    write_files({"a.jsonl": '{"text": "a b"}\n' * 9 + '{"content": "lost"}'})
    for _ in range(2):
        assert cli("data", "data=custom", "data.path=a.jsonl").err.count("no key 'text'") == 1


def test_a_recorded_layout_takes_the_place_of_a_guess():
    write_files({"a.csv": "text;other\n" + "left;right\n" * 20, "b.txt": prose(20)})
    data = DataSettings(sources={"table": {"path": "a.csv"}, "plain": {"path": "b.txt"}})
    tables = prepare(data, TokenizerSettings()).tables
    assert list(tables) == ["table/train"]
    assert tables["table/train"]["a.csv"]["column"] == "text"
    tables["table/train"]["a.csv"]["column"] = "other"
    again = prepare(data, TokenizerSettings(), tables)
    assert again.splits["validation"].by_source["table"].read() == "right\n" * 2
    assert again.tables == tables
