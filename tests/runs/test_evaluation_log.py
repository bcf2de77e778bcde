"""An evaluation counts as one of the test set by its text, whatever the user calls that."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
from support import prose

import heldout
from heldout.data import named

TEXT = prose(12, seed=3)


def logged(cache):
    """Returns the number of evaluations for each text's hash."""
    return {
        path.stem: len(json.loads(path.read_text())) for path in cache.glob("test-looks/*.json")
    }


def digest(text):
    return sha256(text.encode()).hexdigest()


@pytest.fixture
def run(train, own_cache):
    Path("held.txt").write_text(TEXT)
    train("data.test=held.txt", "out=run", model="ngram")
    return "run"


def test_a_runs_own_test_split_under_any_name(cli, run, own_cache):
    Path("copy.txt").write_bytes(TEXT.replace("\n", "\r\n").encode())
    Path("records.jsonl").write_text(json.dumps({"text": TEXT[:-1]}) + "\n")
    Path("parts").mkdir()
    first, blank_line, rest = TEXT.partition("\n\n")
    Path("parts/1.txt").write_text(first + blank_line)
    Path("parts/2.txt").write_text(rest)
    for options in (
        ["copy.txt"],
        ["held.txt", "--per", "line"],
        ["held.txt", "--per", "document"],
        ["parts", "--per", "document"],
        ["records.jsonl", "--per", "line"],
    ):
        shutil.rmtree(own_cache)  # so that only the run knows its test split
        assert "test-set evaluation" in cli("eval", run, "--text", *options).err
        assert logged(own_cache) == {digest(TEXT): 1}
    model = heldout.load(run)
    model.evaluate(TEXT)
    model.adapting().evaluate(TEXT, per="line")
    model.evaluate(prose(5))
    assert cli("eval", run).code == 0
    assert logged(own_cache) == {digest(TEXT): 3}
    shutil.rmtree(run)
    assert model.evaluate(TEXT)["tokens"] == len(TEXT)


def test_another_runs_test_split(cli, run, trained, own_cache):
    assert cli("eval", trained["lstm"], "--text", "held.txt", "--protocol", "hf").code == 0
    assert "2 times, by 2 different models" in cli("eval", run, "--split", "test").err
    shutil.rmtree(own_cache / "texts")  # the log itself still knows the text
    assert "3 times, by 3 different" in cli("eval", trained["ngram"], "--text", "held.txt").err


def test_a_named_corpus_has_one_log_under_every_protocol(cli, trained, own_cache, monkeypatch):
    Path("held.txt").write_text(TEXT)
    splits = {"test": named.CorpusFile("held.txt", digest(TEXT))}
    monkeypatch.setitem(named.CORPORA, "wikitext-2", splits)
    monkeypatch.setenv("HELDOUT_DATA", str(Path.cwd()))
    assert cli("eval", trained["lstm"], "--text", "held.txt").code == 0
    options = ["--data", "wikitext-2", "--split", "test", "--protocol", "hf"]
    assert cli("eval", trained["lstm"], *options).code == 0
    assert logged(own_cache) == {digest(TEXT): 2}


def test_a_validation_text_that_is_another_runs_test_split(cli, run, train, own_cache):
    train("data.validation=held.txt", "out=other", model="ngram")
    assert cli("eval", run, "--split", "test").code == 0
    message = cli("eval", "other").err
    assert "validation text of other is the test split of another run" in message
    assert "Choose on validation" not in message
    assert logged(own_cache) == {digest(TEXT): 1}
