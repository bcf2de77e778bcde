import numpy as np
import pytest
from support import metrics

from heldout.runs.folder import Run
from heldout.training.metrics import LossCurve


@pytest.mark.parametrize(("first", "last"), [(1, 5), (1, 128), (1, 129), (1, 3000), (300, 1100)])
def test_the_points_are_the_means_of_stretches_that_cover_every_step(first, last):
    losses, curve = np.random.default_rng(0).random(last + 1), LossCurve()
    for start in range(first, last + 1, 50):
        curve.extend({step: losses[step] for step in range(start, min(start + 50, last + 1))})
    stretches = [range(row["first_step"], row["last_step"] + 1) for row in curve.rows()]
    assert [step for each in stretches for step in each] == list(range(first, last + 1))
    assert min(last, 50) <= len(stretches) <= 128
    means = [losses[each].mean() for each in stretches]
    assert [row["train_loss"] for row in curve.rows()] == pytest.approx(means)


def test_a_resumed_run_keeps_the_curve_of_its_first_part(train, signal_at):
    with signal_at(5):
        train("out=run", ok=False)
    train("out=run", "resume=true")
    curve, [validation] = Run("run").loss_curve(), metrics("run")
    assert [row["last_step"] for row in curve] == list(range(1, 13))
    assert np.mean([row["train_loss"] for row in curve]) == pytest.approx(validation["train_loss"])
