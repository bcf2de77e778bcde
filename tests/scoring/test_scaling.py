"""The fit of loss against compute, on simulated ladders whose truth is known."""

import numpy as np
import pytest

from heldout.scoring import scaling
from heldout.scoring.statistics import SeedLosses

FLOPS = np.array([1e9, 5e9, 25e9])


def power_law(flops):
    return 1.3 + 1.2 * (flops / 1e9) ** -0.25


def s_curve(flops):
    """It looks straight over FLOPS, and then flattens."""
    return 1.5 + 1.2 / (1 + (flops / 6e9) ** 0.7)


def arm(means, noise=((0, 0),), flops=FLOPS):
    losses = np.array(means)[:, None] + noise
    return scaling.Sizes(flops, [SeedLosses(each, None, 0, True) for each in losses])


def test_the_fit_recovers_a_power_law():
    far = np.array([2e9, 1e12])
    assert scaling.fitted(FLOPS, power_law(FLOPS), far) == pytest.approx(power_law(far), abs=1e-3)


@pytest.mark.parametrize("curve", [power_law, s_curve])
def test_a_change_that_wastes_half_of_its_flops_is_worth_half(curve):
    worth = scaling.worth(arm(curve(FLOPS)), arm(curve(FLOPS), flops=2 * FLOPS))
    assert worth.mean == pytest.approx([0.5] * 3, abs=1e-3)
    assert worth.growth == pytest.approx([1] * 3, abs=1e-3)


def test_a_gain_that_vanishes_with_size_shrinks():
    worth = scaling.worth(arm(power_law(FLOPS)), arm(power_law(FLOPS * [2, 1.4, 1])))
    assert (worth.smallest.value, worth.largest.value) == pytest.approx((2, 1), abs=0.01)
    assert worth.growth.high < 1


def test_curves_without_a_loss_in_common_have_no_distance():
    assert scaling.worth(arm([3, 2.5, 2.2]), arm([2.1, 2, 1.95])) is None


def test_a_bend_that_no_power_law_has_is_a_poor_fit():
    flops = np.geomspace(1e9, 1e12, 4)
    assert scaling.fits_well(arm(power_law(flops), flops=flops))
    assert not scaling.fits_well(arm([3, 2.95, 2.05, 2], flops=flops))


def test_a_loss_that_falls_ever_faster_is_a_poor_fit_unless_the_seeds_explain_it():
    flops, concave = np.array([6.19e8, 2.6e9, 7.42e9]), [2.599, 2.491, 2.317]
    assert not scaling.fits_well(arm([3, 2.9, 2.6]))
    assert not scaling.fits_well(arm(concave, [-0.013, 0, 0.013], flops))
    assert scaling.fits_well(arm(concave, [-0.04, 0, 0.04], flops))
    assert scaling.fits_well(arm([3, 2.8, 2.6]))


@pytest.mark.parametrize(("seeds", "curve"), [(2, power_law), (3, s_curve)])
def test_the_intervals_hold_the_truth(seeds, curve):
    """Small nets vary more, and a seed brings some of its luck to every size and arm."""
    random, spreads, hits = np.random.default_rng(0), np.array([[0.02], [0.01], [0.005]]), []
    for _ in range(300):
        noise = spreads * (random.normal(size=(2, 3, seeds)) + random.normal(size=seeds) / 2)
        baseline = arm(curve(FLOPS), noise[0])
        worth = scaling.worth(baseline, arm(curve(1.3 * FLOPS), noise[1]))
        estimates = [worth.mean, worth.growth, scaling.predict(baseline, 125e9)]
        truths = [1.3, 1, curve(125e9)]
        hits.append([e.low < truth < e.high for e, truth in zip(estimates, truths, strict=True)])
    multiplier, growth, prediction = np.mean(hits, axis=0)
    print(f"{seeds} seeds: {multiplier=:.1%}, {growth=:.1%}, {prediction=:.1%}")
    assert 0.92 <= multiplier < 0.995
    assert growth >= 0.92
    assert prediction >= 0.9
