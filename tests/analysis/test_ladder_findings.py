"""What a study of several sizes concludes, and where it declines to."""

import pytest

from heldout.analysis.comparison.compare import compare_folders
from heldout.options import CompareOptions
from heldout.runs.folder import Run
from heldout.studies.ladder import scaling

FLOPS = [1e9, 4e9, 16e9]


def law(flops):
    return 1.5 + 1.5 * (flops / 1e9) ** -0.3


def conclusions(make_study, arms):
    """`arms` holds each arm's loss and FLOPs at each size."""
    cells = [
        (arm, {"model.width": size}, *sizes[size])
        for size in range(len(FLOPS))
        for arm, sizes in arms.items()
    ]
    comparisons = compare_folders([make_study(cells).path], None, CompareOptions())
    return lambda: {each["name"]: each for each in scaling(comparisons, ["model.width"])}


def test_each_change_gets_its_worth_and_a_direction_only_if_it_has_one(make_study, monkeypatch):
    arms = {
        "baseline": [(law(each), each) for each in FLOPS],
        "wasteful": [(law(each), 2 * each) for each in FLOPS],
        "fading": [(law(each * gain), each) for each, gain in zip(FLOPS, [2, 1.4, 1], strict=True)],
        "unstable": [(law(each) if each < 1e10 else None, each) for each in FLOPS],
    }
    conclude = conclusions(make_study, arms)
    found = conclude()
    assert found["wasteful"]["ci95"] == pytest.approx([0.5, 0.5], abs=0.02)
    assert (found["wasteful"]["trend"], found["fading"]["trend"]) == (None, "shrinking")
    assert found["fading"]["smallest"]["compute_multiplier"] == pytest.approx(2, abs=0.02)
    assert found["unstable"]["compute_multiplier"] is None

    monkeypatch.setattr(Run, "metrics", lambda _: [{"epoch": 5}])
    repeated = conclude()["fading"]
    assert (repeated["trend"], bool(repeated["declined"])) == (None, True)
    assert repeated["ci95"] == found["fading"]["ci95"]


def test_without_a_change_the_next_size_is_predicted(make_study, monkeypatch):
    conclude = conclusions(make_study, {"baseline": [(law(each), each) for each in FLOPS]})
    predicted = conclude()["baseline"]["next"]
    assert predicted["train_flops"] == 64e9
    assert predicted["loss"] == pytest.approx(law(64e9) + 0.005, abs=0.002)

    # The largest size reads the text 3 times, and so the next would read it 6 times.
    epochs = {"0": 0.75, "1": 1.5, "2": 3}
    monkeypatch.setattr(Run, "metrics", lambda run: [{"epoch": epochs[run.folder.parent.name]}])
    assert conclude()["baseline"]["next"] is None


def test_a_loss_that_rises_with_size_is_not_extrapolated(make_study):
    conclude = conclusions(make_study, {"baseline": [*zip([3, 2.5, 2.6], FLOPS, strict=True)]})
    assert conclude()["baseline"]["next"] is None
