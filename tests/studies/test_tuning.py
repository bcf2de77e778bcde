"""The grid, on made-up losses whose optimum is known."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.studies import tuning


def search(*curves, stride=tuning.WIDE):
    """Tunes one arm for each curve, which maps a factor to a loss."""
    arms, points = [{} for _ in curves], [0]
    while points:
        for losses, curve in zip(arms, curves, strict=True):
            losses |= {point: curve(tuning.value_at(point, 1.0)) for point in points}
        points = tuning.wider_points(arms, stride)
    for losses, curve in zip(arms, curves, strict=True):
        points = tuning.finer_points(losses) if stride == tuning.WIDE else []
        losses |= {point: curve(tuning.value_at(point, 1.0)) for point in points}
    return arms


def parabola(optimum):
    return lambda factor: math.log(factor / optimum) ** 2


@given(st.lists(st.floats(-3, 3), min_size=2, max_size=4))
def test_arms_get_equal_trials_and_end_near_their_optimum(exponents):
    arms = search(*(parabola(10**each) for each in exponents))
    assert len({len(each) for each in arms}) == 1
    assert tuning.LEAST_TRIALS[tuning.WIDE] <= len(arms[0]) <= tuning.MOST_TRIALS[tuning.WIDE]
    for losses, exponent in zip(arms, exponents, strict=True):
        assert all(0.01 <= tuning.value_at(point, 1.0) <= 100 for point in losses)
        best = tuning.value_at(tuning.best_point(losses), 1.0)
        assert abs(math.log10(best) - max(-2, min(2, exponent))) <= 1 / 8 + 0.01


@given(st.floats(-1.7, 1.7))
def test_the_final_value_is_the_optimum_even_between_two_points(exponent):
    [losses] = search(parabola(10**exponent))
    assert tuning.value_at(tuning.optimum(losses), 1.0) == pytest.approx(10**exponent, rel=0.01)


@pytest.mark.parametrize(("optimum", "trials"), [(0.8, 3), (1.3, 3), (0.5, 4), (4, 5)])
def test_a_search_that_starts_near_the_optimum_takes_few_trials(optimum, trials):
    [losses] = search(parabola(optimum), stride=tuning.NARROW)
    assert len(losses) == trials
    assert tuning.value_at(tuning.optimum(losses), 1.0) == pytest.approx(optimum, rel=0.01)


@pytest.mark.parametrize(
    ("key", "start"),
    [
        ("optimizer.lr", ("optimizer.lr", 2.0)),
        ("optimizer.matrices.lr", ("optimizer.lr", 2.0)),
        ("optimizer.weight_decay", ("optimizer.matrices.weight_decay", 0.5)),
        ("optimizer.momentum", ("optimizer.momentum", 0.9)),
        ("loss.weight", ("lr_scale", 1.0)),
        ("optimizer.average", ("lr_scale", 1.0)),
        ("model.width", ("model.width", 48)),
    ],
)
def test_an_arm_tunes_the_key_or_its_counterpart_or_else_its_learning_rates(key, start):
    settings = {"lr_scale": 1, "optimizer.lr": 2, "optimizer.average": 0.0, "model.width": 48}
    settings |= {"optimizer.weight_decay": 0.1, "optimizer.matrices.weight_decay": 0.5}
    settings |= {"optimizer.momentum": 0.9, "optimizer.matrices.momentum": 0.5}
    found = tuning.starting_point(settings, key)
    assert (found, type(found[1])) == (start, type(start[1]))


def test_two_minima_are_averaged_and_a_diverged_neighbour_is_not_fitted():
    assert tuning.optimum({-2: 2.1, -1: 2.0, 0: 2.01, 1: 2.0, 2: 2.1}) == pytest.approx(0)
    assert tuning.optimum({-2: 2.3, -1: 2.2, 0: 2.1, 1: 2.0, 2: math.inf}) == 1


def test_arms_that_differ_only_in_their_best_value_are_seldom_told_apart():
    """Simulates studies with three paired seeds, whose noise is small beside a step of the grid."""
    rng = random.Random(0)

    def final_losses(choose):
        curve = parabola(10 ** rng.uniform(-1, 1))
        [losses] = search(lambda factor: 0.09 * curve(factor) + rng.gauss(0, 0.001))
        loss = 0.09 * curve(tuning.value_at(choose(losses), 1.0))
        return [loss + rng.gauss(0, 0.001) for _ in range(3)]

    def false_verdicts(choose):
        gaps = [np.subtract(final_losses(choose), final_losses(choose)) for _ in range(1000)]
        return np.mean([abs(each.mean()) > 4.303 * each.std(ddof=1) / 3**0.5 for each in gaps])

    assert false_verdicts(tuning.optimum) < 0.07
    assert false_verdicts(tuning.best_point) > 0.3


def test_the_grid_grows_only_on_the_side_that_needs_it():
    baseline, change = search(parabola(1), parabola(1 / 30))
    assert sorted(baseline) == [-8, -6, -4, -2, -1, 0, 1, 2]
    assert sorted(change) == [-8, -7, -6, -5, -4, -2, 0, 2]


def test_it_goes_down_while_every_trial_diverges():
    _, change = search(parabola(1), lambda f: math.inf if f > 0.05 else parabola(0.03)(f))
    assert tuning.value_at(tuning.best_point(change), 1.0) == 0.0316


def test_a_setting_with_no_effect_keeps_its_value():
    [losses] = search(lambda _: 2.0)
    assert (tuning.optimum(losses), len(losses)) == (0, 5)


@pytest.mark.parametrize(("point", "value"), [(-8, 1), (-1, 18), (0, 32), (2, 101)])
def test_a_whole_number_stays_one(point, value):
    assert tuning.value_at(point, 32) == value
