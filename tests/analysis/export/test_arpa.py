import bz2
import gzip
import lzma
import math
from pathlib import Path

import pytest
import tokenizers
from support import prose

import heldout
from heldout.analysis.export import arpa
from heldout.runs.loading import load_model

ODD_TEXT = "the old cat , naïve\t<s> </s> <unk> zebra\n\n a fox <|start|>\n"
# Typed words, and their spelling in the file.
ESCAPED = {
    "<UNK>": "<0x3C>UNK>",
    "<Unk>": "<0x3C>Unk>",
    "<s>": "<0x3C>s>",
    "</S>": "<0x3C>/S>",
    "<eps>": "<0x3C>eps>",
    "#0": "<0x23>0",
    "-pau-": "<0x2D>pau-",
    "<0x3C>s>": "<0x3C>0x3C>s>",
}


def arpa_log10_prob(path, sentences):
    """Return the total log10 probability of the sentences, by the format's definition."""
    head, *sections, end = Path(path).read_text("utf-8").split("\n\n")
    orders = [[line.split("\t") for line in each.split("\n")[1:]] for each in sections]
    assert head.split("\n") == [
        "\\data\\",
        *(f"ngram {n}={len(e)}" for n, e in enumerate(orders, 1)),
    ]
    assert (end, {len(row) for row in orders[-1]}) == ("\\end\\\n", {2})
    table = {tuple(r[1].split()): (float(r[0]), float([*r, 0][2])) for e in orders for r in e}
    assert len(table) == sum(map(len, orders))
    assert all(key[:-1] in table for key in table if len(key) > 1)

    def log_prob(ngram):
        if ngram in table:
            return table[ngram][0]
        return table.get(ngram[:-1], (0, 0))[1] + log_prob(ngram[1:])

    padded = [("<s>", *each) for each in sentences]
    return sum(log_prob(e[: n + 1][-len(orders) :]) for e in padded for n in range(1, len(e)))


@pytest.mark.parametrize(("kind", "order"), [("word", 2), ("word", 4), ("char", 5), ("bpe", 3)])
def test_an_arpa_file_gives_the_runs_loss(train, cli, kind, order):
    Path("a.txt").write_text(ODD_TEXT.replace("zebra", "") + prose(200), "utf-8")
    train("data.path=a.txt", f"tokenizer={kind}", f"model.order={order}", "out=run", model="ngram")
    assert cli("export", "run", "--format", "arpa", "--out", "a.arpa").code == 0
    text, tokenizer = prose(9, seed=5) + ODD_TEXT, load_model("run").tokenizer
    if kind == "word":
        spelled = (
            text.replace("<s>", "<0x3C>s>").replace("</s>", "<0x3C>/s>").replace("zebra", "<unk>")
        )
        sentences = [[*line.split(), "</s>"] for line in spelled.splitlines()]
    else:
        names = arpa._spellings(tokenizer)
        assert names[tokenizer.encode(" ")[0]] == "<0x20>"
        sentences = [[names[token] for token in tokenizer.encode(text)]]
    nats = -arpa_log10_prob("a.arpa", sentences) * math.log(10)
    assert nats == pytest.approx(heldout.load("run").evaluate(text)["nats"], rel=1e-6)


def kenlm_log10_prob(path, sentences):
    model = pytest.importorskip("kenlm").Model(path)
    return sum(model.score(" ".join(words), eos=False) for words in sentences)


@pytest.mark.parametrize("log10_prob", [arpa_log10_prob, kenlm_log10_prob])
def test_words_that_readers_reserve_are_escaped(train, cli, log10_prob):
    ordinary = ["mum", "#1", "<b>"]
    lines = [f"call {word} now\n" * count for count, word in enumerate([*ESCAPED, *ordinary], 1)]
    Path("a.txt").write_text("".join(lines) + prose(50))
    data = ["data.path=a.txt", "data.split_by=contiguous"]
    train(*data, "tokenizer=word", "model.order=3", "out=run", model="ngram")
    result = cli("export", "run", "--format", "arpa", "--out", "a.arpa")
    assert "'-pau-' as <0x2D>pau-" in result.err
    model = heldout.load("run")
    for word, spelled in (ESCAPED | {word: word for word in ordinary} | {"dad": "<unk>"}).items():
        nats = -log10_prob("a.arpa", [["call", spelled, "now", "</s>"]]) * math.log(10)
        assert nats == pytest.approx(model.evaluate(f"call {word} now\n")["nats"], rel=1e-5)
    line = "call\N{NO-BREAK SPACE}mum now\n"
    assert "line.split()" in result.err
    nats = -log10_prob("a.arpa", [[*line.split(), "</s>"]]) * math.log(10)
    assert nats == pytest.approx(model.evaluate(line)["nats"], rel=1e-5)


def test_a_subword_that_readers_reserve_is_escaped(train, cli):
    Path("a.txt").write_text("#0\n" * 20 + prose(50))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(["a.txt"], 270, show_progress=False)
    tokenizer.add_tokens(["#0"])
    tokenizer.save("t.json")
    settings = ["data.path=a.txt", "tokenizer=pretrained", "tokenizer.name=t.json", "out=run"]
    train(*settings, model="ngram")
    assert cli("export", "run", "--format", "arpa", "--out", "a.arpa").code == 0
    words = Path("a.arpa").read_text("utf-8").split()
    assert ("<0x23>0" in words, "#0" in words) == (True, False)


def test_a_file_is_compressed_as_its_name_says(cli, trained):
    for name in ("a", "a.arpa.gz", "a.arpa.BZ2", "a.xz"):
        assert cli("export", trained["ngram"], "--format", "arpa", "--out", name).code == 0
    for name, library in [("a.arpa.gz", gzip), ("a.arpa.BZ2", bz2), ("a.xz", lzma)]:
        assert library.decompress(Path(name).read_bytes()) == Path("a").read_bytes()
