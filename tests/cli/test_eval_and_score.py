import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import HELDOUT, prose, snapshot

import heldout
from heldout.runs.folder import Run

KINDS = ["transformer", "lstm", "ngram"]


def test_a_moved_run_evaluates_without_its_source_or_cache(train, cli, own_cache):
    Path("a.txt").write_text(prose(300))
    train("data.path=a.txt", "data.split=[0.8,0.1,0.1]", "out=run", model="ngram")
    Path("run").rename("moved")
    shutil.rmtree(own_cache)
    Path("a.txt").write_text(prose(300, seed=1))
    assert cli("eval", "moved", "--json").json() == Run("moved").summary()["validation"]
    assert cli("eval", "moved", "--split", "test").refused("has changed")
    Path("a.txt").unlink()
    assert cli("eval", "moved", "--split", "test").refused("no file or folder")


def test_test_scores_are_saved_once_and_evaluations_are_counted(cli, trained, own_cache):
    shutil.copytree(trained["transformer"], "a")
    shutil.copytree(trained["ngram"], "b")
    before = snapshot("a")
    assert cli("eval", "a", "--split", "test", "--stride", 16).err == ""
    assert cli("eval", "a", "--window", 4).code == 0
    assert before.items() < snapshot("a").items()
    first = cli("eval", "a", "--split", "test", "--json")
    assert first.err == ""
    assert Run("a").summary()["test"] == first.json()
    second = cli("eval", "b", "--split", "test")
    assert second.code == 0
    assert "3 times, by 2 different models" in second.err
    assert cli("compare", "a", "b", "--split", "test").code == 0


def test_a_run_without_a_test_split_says_how_to_make_one(train, cli):
    train("out=run", model="ngram")
    assert cli("eval", "run", "--split", "test").refused("data.split=[0.8,0.1,0.1]")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("meta.json", "compare"),
        ("config.yaml", "report"),
        ("scores/validation.safetensors", "compare"),
        ("model.json", "eval"),
        ("model.safetensors", "eval"),
        ("tokenizer.json", "generate"),
    ],
)
def test_a_half_written_folder_names_its_file(cli, trained, name, command):
    shutil.copytree(trained["lstm"], "run")
    path = Path("run", name)
    path.write_bytes(path.read_bytes()[:5])
    assert cli(command, "run").refused(name, "damaged")
    path.unlink()
    assert cli(command, "run").refused(name)


def test_unfinished_and_newer_folders(cli, trained):
    shutil.copytree(trained["ngram"], "run")
    with Run("run").updating() as record:
        record.status = "interrupted"
    assert cli("compare", "run", trained["lstm"]).refused("unfinished", "resume=true")
    with Run("run").updating() as record:
        record.format_version = 99
    assert cli("eval", "run").refused("format version 99", "Upgrade")
    assert cli("eval", "nowhere").refused("no run folder")


@pytest.mark.parametrize("kind", KINDS)
def test_each_line_has_a_row_and_is_scored_alone(cli, trained, kind):
    lines = ["the old cat", "", "a\u2028b\x0cc <eos>", prose(3).replace("\n", " "), "the old cat"]
    Path("a.txt").write_bytes("\r\n".join(lines).encode())
    rows = cli("score", trained[kind], "a.txt").rows()
    assert [(row["line"], row["text"]) for row in rows] == list(enumerate(lines, 1))
    assert rows[1]["tokens"] == 1
    model = heldout.load(trained[kind])
    for row, line in zip(rows, lines, strict=True):
        assert row["nats"] == pytest.approx(model.evaluate(line + "\n")["nats"], rel=1e-5)
        assert row["nats"] == pytest.approx(model.score([line])[0]["nats"], rel=1e-5)
    tokens = cli("score", trained[kind], "a.txt", "--per", "token").rows()
    assert "".join(row["text"] for row in tokens) == "\n".join(lines) + "\n"
    assert sum(row["nats"] for row in tokens) == pytest.approx(sum(row["nats"] for row in rows))


@pytest.mark.parametrize("kind", KINDS)
def test_real_sentences_score_lower_than_their_words_shuffled(trained, kind):
    model, shuffle = heldout.load(trained[kind]), random.Random(0).sample
    real = [line for line in prose(20, seed=7).splitlines() if line]
    shuffled = [" ".join(shuffle(line.split(), 8)) for line in real]
    pairs = zip(model.score(real), model.score(shuffled), strict=True)
    assert all(a["perplexity"] < b["perplexity"] for a, b in pairs)


def test_documents_records_and_unknown_words(train, cli):
    train("tokenizer=word", "out=run", model="ngram")
    Path("a.txt").write_text("the cat\nthe zebra\n\n\n<eos> dog\n")
    result = cli("score", "run", "a.txt", "--per", "document")
    assert [(row["tokens"], row["unknown_tokens"]) for row in result.rows()] == [(6, 1), (3, 1)]
    Path("a.jsonl").write_text(json.dumps({"a": "x", "b": "the cat\nsees"}))
    assert (
        cli("score", "run", "a.jsonl", "--per", "document", "--column", "b").rows()[0]["tokens"]
        == 5
    )
    metrics = cli("eval", "run", "--text", "a.txt", "--json").json()
    assert (metrics["unknown_rate"], metrics["bits_per_byte"]) == (2 / 11, None)


def test_a_terminal_gets_colours_and_no_foreign_escape_codes(cli, trained, monkeypatch):
    Path("a.txt").write_text("the old \x1b]0;owned\x07\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output = cli("score", trained["ngram"], "a.txt", "--per", "token").out
    assert "\x1b[30;48;5;203m\\x1b" in output
    assert "\x1b]" not in output
    assert "\x07" not in output


def test_standard_input_is_answered_line_by_line_and_head_ends_it_quietly(trained):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [*HELDOUT, "score", trained["ngram"], "-"], **pipes, bufsize=0
    ) as process:
        process.stdin.write(b"the cat\n")
        assert json.loads(process.stdout.readline())["tokens"] == 8
        process.stdout.close()
        process.stdin.write(b"more\n")
        assert (process.wait(60), process.stderr.read()) == (0, b"")
