import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

import heldout
from heldout.runs.folder import Run
from heldout.scoring.protocol import ScoringProtocol
from heldout.scoring.scores import Scores

PROTOCOL = ScoringProtocol("", "", "word", None, None, "float32")


def scores_of(tokens, probabilities):
    """The id of <unk> is 0."""
    with np.errstate(divide="ignore"):
        log_probs = np.log(probabilities, dtype=np.float32)
    text, lengths = b"a" * len(tokens), np.ones(len(tokens), int)
    return Scores(text, log_probs, lengths, False, PROTOCOL, is_unknown=np.array(tokens) == 0)


@pytest.mark.parametrize(
    ("tokens", "probabilities", "expected"),
    [
        ([1, 0, 2], [1 / 2, 1 / 1000, 1 / 8], 4),
        ([1, 0, 2], [1 / 2, 0, 1 / 8], 4),
        ([1, 0, 2], [0, 1 / 2, 1 / 8], math.inf),
        ([1, 2], [1 / 2, 1 / 8], 4),
        ([0, 0], [1 / 2, 1 / 8], None),
    ],
)
def test_perplexity_known_by_hand(tokens, probabilities, expected):
    saved = Scores.from_bytes(scores_of(tokens, probabilities).to_bytes())
    assert saved.summary()["perplexity_known"] == pytest.approx(expected)


def test_scores_that_lack_the_known_tokens_loss_have_no_perplexity_known():
    saved = Run(ROOT / "tests/released/v2/transformer").scores("validation")
    assert saved.summary()["perplexity_known"] == saved.summary()["perplexity"]
    assert replace(saved, unknown_tokens=1).summary()["perplexity_known"] is None


def test_every_way_to_evaluate_gives_perplexity_known(cli):
    Path("train.txt").write_text("a a a b\n" * 20)
    Path("held.txt").write_text("a zebra b\n")
    data = ["data=custom", "data.path=train.txt", "data.validation=held.txt", "tokenizer=word"]
    unigram = ["model=ngram", "model.order=1", "model.smoothing=mle"]
    result = cli("train", *data, *unigram, "out=run")
    expected = (3 / 5 * 1 / 5 * 1 / 5) ** (-1 / 3)  # a, b and the newline
    assert f"without them the perplexity is {expected:.3f}" in result.out
    for summary in (
        Run("run").summary()["validation"],
        cli("eval", "run", "--json").json(),
        cli("eval", "run", "--per", "line", "--json").json(),
        heldout.load("run").evaluate("a zebra b"),
    ):
        assert summary["perplexity_known"] == pytest.approx(expected)


def test_the_hf_protocol_counts_only_the_unknown_tokens_that_it_scores(train, cli):
    train("tokenizer=word", "budget.steps=1", "out=run")
    Path("a.txt").write_text("zebra the yak")
    summary = cli("eval", "run", "--text", "a.txt", "--protocol", "hf", "--json").json()
    assert (summary["tokens"], summary["unknown_tokens"]) == (3, 1)


def test_the_bootstrap_resamples_whole_documents_of_the_text_that_counts():
    sizes, losses = [3000, 900, 2000, 1500, 700, 1200, 4000], [1, 2, 3, 4, 5, 6, 7]
    log_probs = -np.repeat(losses, sizes).astype(np.float32)
    text, lengths = b"a" * sum(sizes), np.ones(sum(sizes), int)
    scores = Scores(text, log_probs, lengths, True, PROTOCOL, unit_ends=np.cumsum(sizes).tolist())
    nats, tokens, _ = scores.blocks()
    assert (tokens.tolist(), (nats / tokens).tolist()) == (sizes, losses)
    nats, tokens, sizes_left = scores.without(np.arange(len(text)) >= len(text) - 3000).blocks()
    assert tokens.tolist() == sizes_left.tolist() == [*sizes[:-1], 1000]
    assert (nats / tokens).tolist() == losses


def test_a_phrase_without_spaces_costs_more_than_one_unknown_word(train):
    train("tokenizer=word", "out=run", model="ngram")
    model = heldout.load("run")
    word, name, phrase = (model.evaluate(e + "\n")["nats"] for e in ("x" * 40, "悟空", "悟空" * 5))
    size = len(json.loads(Path("run/tokenizer.json").read_text())["model"]["vocab"])
    assert (name, phrase) == pytest.approx((word, word + 2 * math.log(size)))


def test_word_models_of_two_texts_are_compared_on_the_words_that_both_know(cli, train):
    Path("more.txt").write_text("the zebra sees a <unk> yak .\n" * 50)
    Path("held.txt").write_text("".join(f"the zebra <unk> w{n} cat\n" for n in range(400)))
    words = ["tokenizer=word", "data.validation=held.txt"]
    train(*words, "out=a", model="ngram")
    train(*words, "data.path=more.txt", "out=b", model="ngram")
    train(*words, "tokenizer.vocab_size=10", "out=small", model="ngram")
    for row in cli("compare", "a", "b", "--json").json()["runs"]:
        by_line = Run(row["name"]).scores("validation").log_probs.reshape(400, 6)
        assert row["loss"] == pytest.approx(-by_line[:, [0, 5]].mean())  # "the" and the line's end
    assert cli("compare", "a", "small").refused("<unk>")
