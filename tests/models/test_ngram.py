import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import prose, tokenizer_for

from heldout import HeldoutError
from heldout.data.corpus import prepare
from heldout.data.settings import DataSettings, TokenizerSettings
from heldout.models import ngram, ngram_counts
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings, count_ngrams
from heldout.runs.loading import load_model
from heldout.scoring.items import ScoredTexts
from heldout.scoring.scorer import score_text
from heldout.support import machine

TEXTS = st.text("ab c\n", min_size=1, max_size=60).map(lambda text: text + "\n")


def fit(text, kind="word", **settings):
    tokenizer = tokenizer_for(text, kind)
    return NgramModel.train(tokenizer.encode(text), tokenizer, NgramSettings(**settings))


def probabilities(model, text):
    return np.exp(score_text(model, text).log_probs).tolist()


def test_bigrams_by_hand():
    text = "the cat sat\nthe cat ran\nthe dog sat\n"  # the worked example in the docs; 7 types
    assert probabilities(fit(text, order=2, smoothing="mle"), "the cat sat\n") == pytest.approx(
        [1, 2 / 3, 1 / 2, 1]
    )
    add_one = fit(text, order=2, smoothing="add-k")
    assert probabilities(add_one, "the dog ran\n") == pytest.approx([4 / 10, 2 / 10, 1 / 8, 2 / 8])


def reference_kneser_ney(train, test, order, size):
    """The textbook recursion over dictionaries, with a sentence for each line."""

    def ngrams(text):
        for line in text.splitlines():
            words = ["<s>", *line.split(), "</s>"]
            yield from (tuple(words[max(0, i - order + 1) : i + 1]) for i in range(1, len(words)))

    counts = Counter(ngrams(train))
    for length in range(order, 1, -1):
        counts.update([gram[1:] for gram in counts if len(gram) == length])

    def discount(length, count):
        n = Counter(c for gram, c in counts.items() if len(gram) == length)
        if n[1] and n[2] and n[3]:
            y = n[1] / (n[1] + 2 * n[2])
            found = [c - (c + 1) * y * n[c + 1] / n[c] for c in (1, 2, 3)]
            if min(found) > 0:
                return found[min(count, 3) - 1]
        return min(count, 3) / 2

    def probability(gram):
        lower = probability(gram[1:]) if len(gram) > 1 else 1 / size
        siblings = [c for other, c in counts.items() if other[:-1] == gram[:-1]]
        if not siblings:
            return lower
        own = counts[gram] and counts[gram] - discount(len(gram), counts[gram])
        return (own + lower * sum(discount(len(gram), c) for c in siblings)) / sum(siblings)

    return [probability(gram) for gram in ngrams(test)]


@pytest.mark.parametrize("order", [1, 2, 3, 5])
@pytest.mark.parametrize("packed_bits", [63, 0], ids=["small text", "as for a huge one"])
def test_kneser_ney_equals_the_textbook_recursion(order, packed_bits, monkeypatch):
    monkeypatch.setattr("heldout.models.ngram_counts._PACKED_BITS", packed_bits)
    train, test = prose(40), prose(5, seed=1)
    model = fit(train, order=order)
    expected = reference_kneser_ney(train, test, order, model.tokenizer.size)
    assert probabilities(model, test) == pytest.approx(expected, rel=1e-5)


@given(
    TEXTS,
    TEXTS,
    st.sampled_from(["char", "word"]),
    st.integers(1, 8),
    st.sampled_from(["kneser-ney", "add-k", "mle"]),
)
def test_distributions_sum_to_one_and_agree_with_the_scorer(train, test, kind, order, smoothing):
    model = fit(train, kind, order=order, smoothing=smoothing, k=0.3)
    model.window, model.stride = order + 2, 3  # many spans, as in a long text
    state, previous = None, model.tokenizer.start_id
    for token, scored in zip(
        model.tokenizer.encode(test).tolist(), probabilities(model, test), strict=True
    ):
        [log_probs], state = model.next_log_probs(np.array([[previous]]), state)
        total = np.exp(log_probs).sum()
        assert total == pytest.approx(1, abs=1e-6) or (smoothing == "mle" and total == 0)
        assert math.exp(log_probs[token]) == pytest.approx(scored, rel=1e-5)
        previous = token


@pytest.mark.parametrize("sentences", [False, True])
@pytest.mark.parametrize(("vocab_size", "order"), [(4, 6), (300, 12), (5_000_000, 5)])
def test_counting_in_pieces_equals_counting_each_ngram(monkeypatch, vocab_size, order, sentences):
    monkeypatch.setattr(ngram_counts, "PIECE_SIZE", 37)
    monkeypatch.setattr(ngram_counts, "BLOCK_SIZE", 20)
    tokens = np.random.default_rng(0).choice([0, 1, vocab_size - 1], 900, p=[0.1, 0.7, 0.2])
    stream, ngrams = [0, *tokens.tolist()], {each: (each,) for each in (0, 1, vocab_size - 1)}
    for length, found in enumerate(count_ngrams(tokens, vocab_size, 0, sentences, order)[1:], 2):
        spans = (tuple(stream[i : i + length]) for i in range(len(stream) - length + 1))
        expected = Counter(each for each in spans if not (sentences and 0 in each[1:-1]))
        ngrams = [(*ngrams[key // vocab_size], key % vocab_size) for key in found.keys.tolist()]
        assert list(zip(ngrams, found.counts.tolist(), strict=True)) == sorted(expected.items())


@pytest.mark.parametrize("kind", ["char", "word"])
def test_the_saved_model_does_not_depend_on_the_pieces_and_is_safetensors(monkeypatch, kind):
    whole = b"".join(fit(prose(60), kind).weight_parts())
    assert safetensors.numpy.save(safetensors.numpy.load(whole)) == whole
    monkeypatch.setattr(ngram_counts, "PIECE_SIZE", 37)
    monkeypatch.setattr(ngram_counts, "BLOCK_SIZE", 20)
    assert b"".join(fit(prose(60), kind).weight_parts()) == whole


def test_tiny_text_falls_back_and_says_so(cli):
    Path("ab.txt").write_text("abababab")
    result = cli("train", "data=custom", "data.path=ab.txt", "model=ngram", "model.order=5")
    assert result.code == 0
    assert "fixed discounts" in result.err


def test_maximum_likelihood_reports_infinity(train, cli):
    result = train(
        "model.smoothing=mle", "tokenizer=word", "model.order=7", "out=run", model="ngram"
    )
    assert "infinite" in result.out
    summary = cli("eval", "run", "--json").json()
    assert summary["perplexity"] is None
    assert f"{summary['zero_probability_tokens']:,} tokens have probability zero" in result.out


@pytest.mark.parametrize("setting", ["order=0", "order=33", "k=0", "max_tokens=0"])
def test_a_setting_out_of_range_is_refused(train, setting):
    result = train(f"model.{setting}", model="ngram", ok=False)
    assert result.refused("model." + setting.partition("=")[0])


def test_tables_larger_than_memory_are_refused(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 1000)
    with pytest.raises(HeldoutError, match=r"model\.order"):
        fit(prose(10))


@pytest.mark.corpora
@pytest.mark.parametrize(
    ("name", "kind", "tolerance", "kenlm"),
    [
        ("wikitext-2", "word", 0.001, {2: 284.731, 3: 242.325, 4: 236.148, 5: 234.862}),
        ("tinyshakespeare", "char", 0.005, {2: 11.983, 3: 7.677, 5: 4.765, 6: 4.585}),
    ],
)
def test_kneser_ney_matches_kenlm(name, kind, tolerance, kenlm):
    corpus = prepare(DataSettings(name=name), TokenizerSettings(kind=kind))
    for order, expected in kenlm.items():
        model = NgramModel.train(corpus.train, corpus.tokenizer, NgramSettings(order))
        found = score_text(model, corpus.splits["validation"].read()).summary()["perplexity"]
        assert found == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("smoothing", ["kneser-ney", "add-k", "mle"])
@pytest.mark.parametrize("kind", ["char", "word"])
def test_many_lines_through_hash_tables_score_as_each_does_by_search(monkeypatch, kind, smoothing):
    tokenizer, lines = tokenizer_for(prose(300), kind), ["", *prose(40, 3).splitlines(True), "fox"]
    settings = NgramSettings(4, smoothing)
    hashed, searched = (
        NgramModel.train(tokenizer.encode(prose(300)), tokenizer, settings) for _ in "ab"
    )
    together = ScoredTexts(hashed, lines, [""] * len(lines)).log_probs
    assert any(hashed._hash_indexes.values())
    monkeypatch.setattr(ngram, "available_memory", lambda: 0)
    for log_probs, line in zip(together, lines, strict=True):
        assert log_probs.tolist() == ScoredTexts(searched, [line], [""]).log_probs[0].tolist()
    assert not any(searched._hash_indexes.values())


def test_a_limit_on_the_tokens_takes_the_end_of_each_source(cli):
    Path("a.txt").write_text("x" * 500 + "a" * 2500)
    Path("b.txt").write_text("y" * 500 + "b" * 500)
    data = ["data=custom", "data.path=[a.txt,b.txt]", "data.split_by=contiguous"]
    data += ["data.score_repeats=true"]
    model = ["model=ngram", "model.order=1", "model.smoothing=mle", "model.max_tokens=400"]
    assert cli("train", *data, *model, "out=run").code == 0
    model = load_model("run")
    assert probabilities(model, "abxy") == pytest.approx([0.75, 0.25, 0, 0], abs=0.01)
