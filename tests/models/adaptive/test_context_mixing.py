"""Context mixing against plain loops, and generation against scoring."""

import math

import numpy as np
import pytest
from support import prose

from heldout.models.adaptive import context_mixer, ngram_cache
from heldout.models.adaptive.context_counts import (
    CountTable,
    TokenTree,
    context_hashes,
    decision_statistics,
    token_log_probs,
)
from heldout.models.adaptive.context_mixer import ContextModel
from heldout.runs.folder import Run
from heldout.runs.loading import adapting, load_model
from heldout.scoring.scorer import score_sequences

TEXTS = list("\n ()[]'\",.1aAbcet")


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(len(TEXTS), size=length)


@pytest.fixture
def tree():
    return TokenTree.build(TEXTS, np.arange(len(TEXTS)))


def test_a_distribution_survives_its_trip_through_the_tree(tree):
    log_probs = np.log(np.random.default_rng(0).dirichlet(np.ones(len(TEXTS)), 30))
    tokens = random_tokens(30)
    decisions = tree.decisions(tokens)
    by_path = token_log_probs(tree.logits(log_probs, decisions), decisions)
    np.testing.assert_allclose(by_path, log_probs[np.arange(30), tokens], atol=1e-4)
    whole = tree.distribution(tree.logits(log_probs[:1], tree.every_node()))
    np.testing.assert_allclose(whole, log_probs[0], atol=1e-4)


def test_no_context_depends_on_a_later_token():
    tokens = random_tokens(150)
    whole = context_hashes(tokens, TEXTS)
    for end in range(1, 150):
        np.testing.assert_array_equal(context_hashes(tokens[:end], TEXTS), whole[:, :end])


def test_the_counts_and_ages_agree_with_a_loop(tree):
    tokens = random_tokens(200)
    contexts = np.random.default_rng(1).choice([5, 2**31, 2**32 - 1], 200).astype(np.uint32)
    leaves, decisions = tree.leaf_of_token[tokens], tree.decisions(tokens[120:])
    earlier = [
        (CountTable.count(contexts[:50], leaves[:50]), 70),
        (CountTable.count(contexts[50:120], leaves[50:120]), 0),
    ]
    statistics = decision_statistics(contexts[120:], decisions, tree, earlier)
    for at, node, found in zip(120 + decisions[0], decisions[1], statistics.T, strict=True):
        first, middle, end = tree.ranges[node]
        for side, below in enumerate([range(first, middle), range(middle, end)]):
            seen = [i for i in range(at) if contexts[i] == contexts[at] and leaves[i] in below]
            assert found[side] == len(seen)
            assert found[2 + side] == (at - seen[-1] if seen else math.inf)


def test_the_next_token_gets_the_probability_that_scoring_gives_it(trained, monkeypatch):
    saved = Run(trained["lstm"]).read("context_model.safetensors", ContextModel.from_bytes)
    tokens = load_model(trained["ngram"]).tokenizer.encode(prose(20, seed=3))[:200].astype(int)
    scored = ngram_cache.expert_outputs(tokens)[-1:]
    predicted = ngram_cache.next_outputs(tokens[:-1], len(saved.texts))
    np.testing.assert_allclose(predicted.log_probs[tokens[-1:]], scored.log_probs, atol=1e-5)
    np.testing.assert_allclose(predicted.features, scored.features, atol=1e-6)
    np.testing.assert_array_equal(predicted.prior_logits, scored.prior_logits)

    for name in ("_COUNT_NET_LEARNING_RATE", "_MIXER_LEARNING_RATE"):
        monkeypatch.setattr(context_mixer, name, 0.0)
    reader = context_mixer.ContextMixer(saved, nets=0, start_id=1)
    expected = reader.expert_outputs(tokens, []).log_probs[-1]
    log_probs = reader.next_outputs(tokens[:-1], np.zeros((0, len(saved.texts)))).log_probs
    np.testing.assert_allclose(log_probs[tokens[-1]], expected, atol=1e-4)
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-4)


def test_the_counts_of_the_training_text_lower_the_loss(trained):
    saved = load_model(trained["lstm"], "cpu")
    tokens = saved.tokenizer.encode(prose(30, seed=9))
    without, with_counts = (
        -score_sequences(adapting(saved, run), [tokens], saved.window, saved.stride)[0].mean()
        for run in (None, Run(trained["lstm"]))
    )
    assert with_counts < 0.8 * without
