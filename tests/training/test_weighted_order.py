"""Each token here is its own position, so the batches show exactly which text they hold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.support.errors import HeldoutError
from heldout.training.batches import TrainingLoader, WeightedBatchOrder

SPANS = {"large": (0, 9000), "small": (9000, 9960), "tiny": (9960, 9967)}
SHARES = {"large": 0.3, "small": 0.6, "tiny": 0.1}


def order_of(recurrent, seed=0):
    return WeightedBatchOrder(SPANS, SHARES, 8, 6, recurrent, [seed])


def rows_of(order, epoch, first=0, accumulation=1, ranks=1):
    """Return the rows [steps, sequences, context + 1] that all ranks together are served."""
    rows = np.full((order.steps_per_epoch, order.sequences_per_step, order.context + 1), -1)
    for rank in range(ranks):
        position = lambda: (epoch, first * accumulation)  # noqa: E731
        for batch in TrainingLoader(
            np.arange(order.tokens), order, accumulation, rank, ranks, position
        ):
            rows[batch.step % order.steps_per_epoch, batch.rows] = batch.tokens
    return rows[first:]


def counted(rows, spans):
    inputs = rows[..., :-1]
    return {
        name: int(((low <= inputs) & (inputs < high)).sum()) for name, (low, high) in spans.items()
    }


@given(
    sources=st.lists(st.tuples(st.integers(1, 400), st.floats(1e-3, 1e3)), min_size=2, max_size=5),
    context=st.sampled_from([1, 7, 64]),
    sequences=st.integers(5, 12),
    recurrent=st.booleans(),
    fraction=st.floats(0, 1),
)
def test_the_reported_tokens_are_those_served_and_follow_the_weights(
    sources, context, sequences, recurrent, fraction
):
    sizes, weights = np.array(sources).T
    ends = np.cumsum(sizes).astype(int)
    spans = {str(i): (int(end - sizes[i]), int(end)) for i, end in enumerate(ends)}
    shares = dict(zip(spans, weights / weights.sum(), strict=True))
    order = WeightedBatchOrder(spans, shares, context, sequences, recurrent, [1])
    rows = np.concatenate([rows_of(order, epoch) for epoch in range(3)])
    steps = round(fraction * len(rows))
    assert order.tokens_by_source(steps) == counted(rows[:steps], spans)
    one_passage = context * (order.steps_per_epoch if recurrent else 1)
    for name, tokens in counted(rows, spans).items():
        assert abs(tokens - shares[name] * rows[..., 1:].size) <= len(spans) * one_passage


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_row_is_consecutive_text_of_one_source(recurrent):
    rows = rows_of(order_of(recurrent), epoch=1).reshape(-1, 9)
    for low, high in SPANS.values():
        own = rows[(low <= rows[:, 0]) & (rows[:, 0] < high)]
        assert (own[:, 1:] == np.where(own[:, :-1] == high - 1, low, own[:, :-1] + 1)).all()


def test_every_step_holds_the_shares():
    for step in rows_of(order_of(False), epoch=0):
        for name, tokens in counted(step, SPANS).items():
            assert abs(tokens / 8 - 6 * SHARES[name]) < 2


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_source_is_read_through_before_it_is_repeated(recurrent):
    spans, shares = {"a": (0, 81_920), "b": (81_920, 90_000)}, {"a": 0.25, "b": 0.75}
    order = WeightedBatchOrder(spans, shares, 64, 8, recurrent, [0])
    inputs = np.concatenate([rows_of(order, epoch) for epoch in range(8)])[..., :-1]
    # A quarter of 640 steps is the whole of `a`. That takes several of the run's epochs.
    for steps in (inputs[:640], inputs[640:1280]):
        assert sorted(steps[steps < 81_920]) == list(range(81_920))
    assert set(inputs[:640, 0, 0] % 64) != set(inputs[640:1280, 0, 0] % 64)


def test_a_recurrent_row_continues_for_2048_tokens():
    order = WeightedBatchOrder(
        {"a": (0, 70_000), "b": (70_000, 90_000)}, {"a": 1, "b": 1}, 128, 6, True, [0]
    )
    rows = np.concatenate([rows_of(order, epoch) for epoch in range(2)])
    continues = (rows[1:, :, 0] == rows[:-1, :, -1]).all(axis=1)
    assert list(np.flatnonzero(~continues) + 1) == list(range(16, len(rows), 16))


@pytest.mark.parametrize("recurrent", [False, True])
def test_batches_depend_only_on_the_seed_and_the_step(recurrent):
    whole = rows_of(order_of(recurrent), epoch=2)
    resumed = rows_of(order_of(recurrent), epoch=2, first=50, accumulation=2, ranks=2)
    assert (resumed == whole[50:]).all()
    assert (whole != rows_of(order_of(recurrent, seed=1), epoch=2)).mean() > 0.8


def test_a_source_without_tokens_is_refused():
    with pytest.raises(HeldoutError, match="The source b gives no training tokens"):
        WeightedBatchOrder({"a": (0, 9), "b": (9, 9)}, {"a": 0.5, "b": 0.5}, 2, 2, False, [0])
