import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import prose, shaken, tokenizer_for

from heldout import LSTM, HeldoutError, Network, Transformer
from heldout.models.neural import NeuralModel
from heldout.scoring import scores as scores_module
from heldout.scoring.scorer import score_sequences, score_text
from heldout.scoring.scores import Scores
from heldout.support.files import to_json

TOKENIZER = tokenizer_for(prose(50))
SIZES = {Transformer: {"word_rows": 32}, LSTM: {"hidden": 24}}
MODELS = {
    net: NeuralModel(
        shaken(Network(net, TOKENIZER.size, width=18, context=12, ngram_rows=32, **own)), TOKENIZER
    )
    for net, own in SIZES.items()
}


class Constant:
    """A model that gives every token the same probability."""

    window, stride, max_window, batch_tokens = 8, 4, 8, 64
    ignores_window, starts_every_window, precision, tokenizer = False, None, "float32", TOKENIZER

    def __init__(self, log_prob):
        self.log_prob = log_prob

    def log_probs(self, inputs, targets, scored):
        return np.full(scored.sum(), self.log_prob)


@pytest.mark.parametrize(("total", "perplexity"), [(0.9, "1.00105"), (1e-250, "316.228")])
def test_a_hundred_tokens_of_known_probability(total, perplexity):
    summary = score_text(Constant(math.log(total) / 100), "a" * 100).summary()
    assert f"{summary['perplexity']:.6g}" == perplexity


def test_a_uniform_models_perplexity_is_its_vocabulary_size():
    small = {"width": 18, "ngram_rows": 0, "word_rows": 0, "head": {"pointer": False}}
    untrained = NeuralModel(Network(Transformer, TOKENIZER.size, **small), TOKENIZER)
    summary = score_text(untrained, prose(200)).summary()
    assert summary["perplexity"] == pytest.approx(TOKENIZER.size, rel=1e-6)
    assert summary["bits_per_byte"] == pytest.approx(8)


def test_every_metric_by_hand():
    summary = score_text(Constant(-2.0), "é cat\n").summary()  # é is unseen: two byte tokens
    counts = {key: summary[key] for key in ("tokens", "bytes", "words", "nats", "loss")}
    assert counts == {"tokens": 7, "bytes": 7, "words": 2, "nats": 14, "loss": 2}
    assert summary["bits_per_token"] == pytest.approx(math.log2(math.e**2))
    assert summary["word_perplexity"] == pytest.approx(math.e**7)
    assert summary["perplexity_ci95"] is None


@pytest.mark.parametrize(("log_prob", "zeros"), [(-np.inf, 3), (-1000.0, 0)])
def test_json_stays_valid_for_infinite_metrics(log_prob, zeros):
    summary = json.loads(to_json(score_text(Constant(log_prob), "ab\n").summary()))
    assert (summary["perplexity"], summary["zero_probability_tokens"]) == (None, zeros)


@settings(max_examples=30)
@given(
    net=st.sampled_from(list(MODELS)),
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=3),
    window=st.integers(1, 12),
    stride=st.integers(1, 12),
    batch_size=st.none() | st.integers(1, 5),
)
def test_the_scorer_equals_a_token_by_token_loop(net, lengths, window, stride, batch_size):
    model, stride, random = MODELS[net], min(stride, window), np.random.default_rng(lengths)
    sequences = [random.integers(TOKENIZER.size, size=length) for length in lengths]
    found = score_sequences(model, sequences, window, stride, batch_size)
    for tokens, log_probs in zip(sequences, found, strict=True):
        stream, start, expected = [TOKENIZER.start_id, *tokens.tolist()], 0, []
        for position, token in enumerate(tokens):
            while position - start >= window:
                start += stride
            inputs = np.array([stream[start : position + 1]])
            expected.append(model.next_log_probs(inputs, None)[0][0, token])
        np.testing.assert_allclose(log_probs, expected, atol=1e-4)


@pytest.mark.parametrize("net", MODELS)
def test_batch_size_does_not_move_the_loss(net):
    found = [
        score_text(MODELS[net], prose(12), 12, 5, size).summary()["loss"] for size in (1, 7, 999)
    ]
    assert max(found) - min(found) < 1e-5


def test_one_window_over_the_whole_text_carries_the_state():
    model, text = MODELS[LSTM], prose(10)
    state, previous, expected = None, TOKENIZER.start_id, []
    for token in TOKENIZER.encode(text).tolist():
        [log_probs], state = model.next_log_probs(np.array([[previous]]), state)
        expected.append(log_probs[token])
        previous = token
    np.testing.assert_allclose(score_text(model, text, "all").log_probs, expected, atol=1e-4)


@pytest.mark.parametrize(("window", "stride"), [(9, 1), (4, 5), (0, 1), (4, 0), ("all", None)])
def test_impossible_windows_are_refused(window, stride):
    with pytest.raises(HeldoutError):
        score_text(Constant(-1.0), "a" * 20, window, stride)


def test_scores_survive_saving_and_slicing(monkeypatch):
    scores = score_text(MODELS[Transformer], prose(200))
    whole = scores.summary()
    assert whole["perplexity_ci95"][0] < whole["perplexity"] < whole["perplexity_ci95"][1]
    assert Scores.from_bytes(scores.to_bytes()).summary() == whole
    monkeypatch.setattr(scores_module, "_SLICE", 97)
    assert scores.summary()["words"] == len(prose(200).split())
    assert scores.summary()["perplexity_ci95"] == pytest.approx(whole["perplexity_ci95"])
