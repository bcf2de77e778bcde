"""The batches of a large text, and how much of it a mixture counts."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from heldout.support import machine
from heldout.training import batches
from heldout.training.batches import BatchOrder, TrainingLoader, WeightedBatchOrder
from heldout.training.jobs.mixture import new_ngram


def order_of(tokens, context, weighted, recurrent=False):
    if not weighted:
        return BatchOrder(tokens, context, 4, recurrent, [0])
    spans = {"a": (0, tokens // 4), "b": (tokens // 4, tokens)}
    return WeightedBatchOrder(spans, {"a": 0.5, "b": 0.5}, context, 4, recurrent, [0])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_rank_holds_only_four_bytes_for_each_window(weighted):
    windows, context = 500_000, 64
    tokens = np.broadcast_to(np.uint8(0), windows * context)
    loader = TrainingLoader(
        tokens, order_of(len(tokens), context, weighted), 1, 0, 2, lambda: (0, 0)
    )
    tracemalloc.start()
    next(iter(loader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * windows


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_resuming_anywhere_gives_the_whole_epochs_batches(monkeypatch, weighted, recurrent):
    monkeypatch.setattr(batches, "_STEPS_AT_ONCE", 7)
    monkeypatch.setattr(batches, "_MANY_PASSAGES", 0)
    expected = order_of(800, 5, weighted, recurrent).starts(1)[3:] % 800
    order = order_of(800, 5, weighted, recurrent)
    order.starts(2)
    loader = TrainingLoader(np.arange(800), order, 1, 0, 1, lambda: (1, 3))
    assert [batch.tokens[:, 0].tolist() for batch in loader] == expected.tolist()


def test_a_large_source_supplies_each_token_once_before_it_repeats_any(monkeypatch):
    monkeypatch.setattr(batches, "_MANY_PASSAGES", 0)
    order = order_of(800, 5, weighted=True)
    starts = order.starts(0).ravel()
    first, second = starts[starts < 200].reshape(2, 40)
    for each in (first, second):
        assert sorted(order.advance(each[:, None], np.arange(5)).ravel()) == list(range(200))
    assert (np.diff(first) != np.diff(second)).any()


@pytest.mark.parametrize("vocab_size", [256, 30_000])
def test_a_mixture_counts_all_that_its_time_and_memory_allow(monkeypatch, vocab_size):
    corpus = SimpleNamespace(train=range(20_000_000), tokenizer=SimpleNamespace(size=vocab_size))
    monkeypatch.setattr(machine, "memory_bytes", lambda: 16e9)
    assert new_ngram(corpus, 0)["max_tokens"] is None
    assert new_ngram(corpus, 600)["max_tokens"] is None
    assert new_ngram(corpus, 30)["max_tokens"] < 20_000_000
    monkeypatch.setattr(machine, "memory_bytes", lambda: 1e9)
    assert new_ngram(corpus, 0)["max_tokens"] < 20_000_000
