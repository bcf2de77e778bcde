"""Unknown words earn nothing, and sentence markers are no words."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
from support import TINY, prose, skip_the_sample_of_mix

import heldout
from heldout.runs.folder import Run

REAL, GIBBERISH, CHINESE = prose(1, seed=9), "zxqv kkjw qpzm vvbx wwrt\n", "这部电影非常好看\n"
# Half of its lines are words that occur once, so <unk> is the likeliest token.
TEXT = "".join(f"{line}\nx{n} y{n} z{n} <unk>\n" for n, line in enumerate(prose(400).splitlines()))


def word_run(out, *overrides, kind="ngram", text=TEXT):
    Path("a.txt").write_text(text)
    Path("b.txt").write_text(prose(40, seed=1) + GIBBERISH * 5)
    data = ["data=custom", "data.path=a.txt", "data.validation=b.txt", "data.score_repeats=true"]
    return heldout.train(*data, "tokenizer=word", *TINY[kind], *overrides, f"out={out}")


def assert_real_text_wins(cli, run):
    Path("c.txt").write_text(REAL + GIBBERISH + CHINESE, "utf-8")
    rows, model = cli("score", run, "c.txt").rows(), heldout.load(run)
    assert 2 * rows[0]["perplexity"] < min(row["perplexity"] for row in rows[1:])
    for text, row in zip((REAL, GIBBERISH, CHINESE), rows, strict=True):
        assert model.evaluate(text)["nats"] == pytest.approx(row["nats"], rel=1e-5)
    by_line = cli("eval", run, "--text", "c.txt", "--per", "line", "--json").json()
    assert by_line["nats"] == pytest.approx(sum(row["nats"] for row in rows), rel=1e-5)
    saved = Run(Path(run)).summary()["validation"]["nats"]
    assert cli("eval", run, "--json").json()["nats"] == pytest.approx(saved, rel=1e-5)


@pytest.mark.parametrize("limit", ["tokenizer.min_count=2", "tokenizer.vocab_size=28"])
def test_an_unknown_word_gets_its_share_of_unk(cli, limit):
    model = heldout.load(word_run("run", limit))
    count = sum(n for word, n in Counter(TEXT.split()).items() if n == 1 or word == "<unk>")
    literal, unknown = model.score(["the <unk> <unk>", "the zebra <unk>"])
    assert unknown["nats"] - literal["nats"] == pytest.approx(math.log(count), rel=1e-5)
    assert_real_text_wins(cli, "run")


@pytest.mark.slow
def test_nets_and_mixtures_prefer_real_text_too(cli, monkeypatch):
    skip_the_sample_of_mix(monkeypatch)
    word_run("ngram", "tokenizer.min_count=2")
    word_run("net", "tokenizer.min_count=2", "budget.steps=150", kind="transformer")
    assert cli("mix", "ngram", "net", "--out", "mixed").code == 0
    for run in ("net", "mixed"):
        assert_real_text_wins(cli, run)


@pytest.mark.slow
def test_neither_the_pointer_nor_adapting_takes_unknown_words_for_one_word():
    """With every training word in the vocabulary, <unk>'s probability is not divided."""
    model = heldout.load(word_run("run", kind="transformer", text=prose(400)))
    many = " ".join(f"q{n}" for n in range(40))
    for each in (model, model.adapting()):
        real, gibberish = each.score([REAL, many])
        assert 2 * real["perplexity"] < gibberish["perplexity"]
    tokens = model.next("the zebra q0", top=10_000)["tokens"]
    assert sum(each["probability"] for each in tokens) == pytest.approx(1, abs=1e-4)
    assert next(e["probability"] for e in tokens if e["text"] == " <unk>") < 1e-3


def test_a_run_that_stored_no_count_keeps_its_results_and_prefers_real_text(cli):
    path = word_run("run", "tokenizer.min_count=2") / "tokenizer.json"
    text = Path("b.txt").read_text()
    unshared = heldout.load("run").evaluate(text.replace(GIBBERISH, "<unk> " * 4 + "<unk>\n"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    assert cli("eval", "run", "--json").json()["nats"] == pytest.approx(unshared["nats"])
    real, gibberish = heldout.load("run").score([REAL, GIBBERISH])
    assert 2 * real["perplexity"] < gibberish["perplexity"]


@pytest.mark.slow
def test_continuing_needs_a_vocabulary_that_covers_the_text(cli):
    Path("a.txt").write_text(prose(200))
    data = ["data=custom", "data.score_repeats=true"]
    heldout.train(*data, "data.path=a.txt", "tokenizer=word", *TINY["lstm"], "out=parent")
    continuing = ["train", "init_from=parent", *data, "data.path=b.txt", "budget.steps=5"]
    Path("b.txt").write_text("".join(f"the x{n} y{n} z{n}\n" for n in range(300)))
    assert cli(*continuing).refused("75%")
    Path("b.txt").write_text("".join(f"the old x{n} sees\n" for n in range(300)))
    assert cli(*continuing, "data.validation=a.txt", "out=child").code == 0
    literal, unknown = heldout.load("child").score(["the <unk>", "the zebra"])
    assert unknown["nats"] - literal["nats"] == pytest.approx(math.log(300), rel=1e-5)


def test_marked_lines_give_the_results_of_plain_ones(train):
    def marked(text):
        return "".join(f"<s> {line} </s>\n" for line in text.splitlines())

    results, held_out = [], prose(30, seed=1)
    for name, spell in (("plain", str), ("marked", marked)):
        Path("a.txt").write_text(spell(prose(100)))
        Path("b.txt").write_text(spell(held_out))
        files = ["data.path=a.txt", "data.validation=b.txt", "data.score_repeats=true"]
        train(*files, "tokenizer=word", f"out={name}", model="ngram")
        words = heldout.load(name).score_words(spell(REAL))
        loss = Run(Path(name)).summary()["validation"]["loss"]
        results.append((loss, [(row["text"], row["nats"]) for row in words]))
    assert results[0] == results[1]
