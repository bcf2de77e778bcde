"""A job that the memory cannot hold is refused beforehand, and one that it can hold is not."""

import sys
import tracemalloc

import numpy as np
import pytest
from support import finish, tokenizer_for

from heldout import HeldoutError
from heldout.models import gate, ngram_counts
from heldout.models.adaptive.gradient_steps import learn_from
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.mixture import Gates, Member, MixtureModel, expert_outputs_of
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_by_spans, score_sequences
from heldout.support import machine

CHARS = tokenizer_for("abcdefgh\n")
WORDS = tokenizer_for("a b c d e f g h\n", "word")

ALLOCATES_WHAT_IS_AVAILABLE = """
import mmap, resource, sys
from heldout.support.machine import available_memory

def allocate(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)

resource.setrlimit(getattr(resource, sys.argv[1]), (10**9, 10**9))
in_use = allocate(4 * 10**8)
available = available_memory()
allocate(available - 10**7).close()
try:
    allocate(available + 10**7)
except OSError:
    print("exact")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports what a process uses")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_available_memory_is_what_a_ulimit_leaves(limit):
    assert "exact" in finish([sys.executable, "-c", ALLOCATES_WHAT_IS_AVAILABLE, limit])


def random_tokens(tokenizer, count):
    return np.random.default_rng(0).integers(9, size=count) % tokenizer.size


def in_use():
    return tracemalloc.get_traced_memory()[0]


def peak_bytes(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def check_estimate(monkeypatch):
    """Checks that a job is refused, within the limit, below its real peak, and runs well above."""

    def check(job, advice):
        def refused():
            with pytest.raises(HeldoutError, match=advice):
                job()

        job()  # the first call imports modules
        peak = peak_bytes(job)
        monkeypatch.setattr(machine, "available_memory", lambda: 0.95 * peak - in_use())
        assert peak_bytes(refused) < 0.95 * peak
        monkeypatch.setattr(machine, "available_memory", lambda: 2.2 * peak - in_use())
        peak_bytes(job)

    return check


@pytest.fixture
def small_pieces(monkeypatch):
    """Counts a short text in many pieces, as a long text is counted."""
    monkeypatch.setattr(ngram_counts, "PIECE_SIZE", 4096)
    monkeypatch.setattr(ngram_counts, "BLOCK_SIZE", 256)


@pytest.mark.parametrize("order", [5, 8, 16])
@pytest.mark.parametrize("tokenizer", [CHARS, WORDS], ids=["char", "word"])
def test_counting_ngrams(check_estimate, small_pieces, tokenizer, order):
    tokens, settings = random_tokens(tokenizer, 30_000), NgramSettings(order)
    check_estimate(
        lambda: NgramModel.train(tokens, tokenizer, settings).weight_parts(), "model.order"
    )


def test_counting_takes_memory_for_the_distinct_ngrams_and_not_for_the_tokens(small_pieces):
    short, long = (np.tile(random_tokens(CHARS, 5000), copies) for copies in (10, 100))
    settings = NgramSettings(7)
    peak = peak_bytes(lambda: NgramModel.train(short, CHARS, settings))
    assert peak_bytes(lambda: NgramModel.train(long, CHARS, settings)) < 1.3 * peak


def test_saving_and_loading_ngrams_copies_no_table():
    model = NgramModel.train(random_tokens(CHARS, 30_000), CHARS, NgramSettings(8))
    weights = b"".join(model.weight_parts())
    assert peak_bytes(model.weight_parts) < len(weights) / 20
    loading = peak_bytes(lambda: NgramModel.load(model.description(), weights, CHARS))
    assert loading < len(weights) / 20


def ngram_model(order):
    model = NgramModel.train(random_tokens(CHARS, 300), CHARS, NgramSettings(order))
    # As on a long text, one batch is then a small part of the whole.
    model.window, model.stride, model.batch_tokens = 256, 256 - order, 1024
    return model


@pytest.mark.parametrize("order", [3, 32])
def test_dynamic_evaluation(check_estimate, order):
    model, tokens = AdaptiveModel(ngram_model(order)), random_tokens(CHARS, 3000)
    check_estimate(lambda: score_sequences(model, [tokens], model.window, model.stride), "--adapt")


def test_scoring_with_a_mixture(check_estimate, monkeypatch):
    monkeypatch.setattr(gate, "_TOKENS_AT_ONCE", 1024)
    models, tokens = [ngram_model(3), ngram_model(8)], random_tokens(CHARS, 20_000)
    outputs = [score_by_spans(each, [tokens[:9]], 9, 9, with_features=True)[0] for each in models]
    gates = Gates(*[gate.Gate.untrained(expert_outputs_of(outputs))] * 3)
    model = MixtureModel([Member("", each, {}, b"") for each in models], gates, "")
    check_estimate(lambda: score_sequences(model, [tokens], model.window, model.stride), "in parts")


def test_gradient_steps_that_would_not_fit_are_refused(trained, monkeypatch):
    model = load_model(trained["transformer"], "cpu")
    weight_bytes = sum(each.nbytes for each in model.network.parameters())
    monkeypatch.setattr(machine, "available_memory", lambda: 4 * weight_bytes)
    with pytest.raises(HeldoutError, match="--adapt"):
        learn_from(model, random_tokens(CHARS, 200), model.window, model.stride, None)
