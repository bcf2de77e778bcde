from pathlib import Path

import pytest
from support import TINY, prose

from heldout.runs.folder import Run
from heldout.studies.results import finding


def result(verdict, difference, ci95, cost="at equal cost", diverged=(None, None), **condition):
    return {
        "name": "SwiGLU",
        "baseline": "llama",
        "condition": {f"model.{key}": value for key, value in condition.items()},
        "verdict": verdict,
        "difference": difference,
        "ci95": ci95,
        "unit": "nats per token",
        "cost": cost,
        "caveats": [],
        "diverged": dict(zip(("baseline", "change"), diverged, strict=True)),
    }


@pytest.mark.parametrize(
    ("results", "sentence"),
    [
        (
            [
                result("better", -0.010, [-0.015, -0.005], width=48),
                result("better", -0.012, [-0.018, -0.006], width=96),
                result("better", -0.014, [-0.021, -0.007], width=192),
            ],
            "SwiGLU lowers the loss by 0.012 nats on average (95%: 0.006 to 0.018) at equal cost, "
            "at every model.width.",
        ),
        (
            [
                result("better", -0.02, [-0.03, -0.01], width=48),
                result("worse", 0.02, [0.01, 0.03], "with 20% more FLOPs", width=96),
            ],
            "SwiGLU lowers the loss by 0.020 nats (95%: 0.010 to 0.030) at equal cost, at "
            "model.width=48; it raises the loss by 0.020 nats (95%: 0.010 to 0.030) with 20% more "
            "FLOPs, at model.width=96.",
        ),
        (
            [result("no clear difference", -0.001, [-0.004, 0.002])],
            "SwiGLU makes no clear difference to the loss (-0.0010 nats; 95%: -0.0040 to +0.0020) "
            "at equal cost.",
        ),
        (
            [result("equivalent (one seed)", 0.0, [-0.008, 0.008], "")],
            "SwiGLU changes the loss by less than 0.01 nats (+0.000 nats; 95%, one seed: -0.008 to "
            "+0.008).",
        ),
        (
            [result("no clear difference", 0.0, [0.0, 0.0])],
            "SwiGLU has no effect, and gives the baseline's loss up to rounding at equal cost.",
        ),
        (
            [result("diverged", None, None, "", diverged=(None, "1 of 3 seeds"))],
            "SwiGLU diverged in 1 of 3 seeds.",
        ),
        (
            [result("diverged", None, None, "", diverged=("2 of 3 seeds", None))],
            "SwiGLU cannot be judged, because the baseline diverged in 2 of 3 seeds.",
        ),
    ],
)
def test_the_sentence(results, sentence):
    assert finding(results, min_effect=0.01) == f"Against the llama baseline, {sentence}"


@pytest.mark.slow
def test_an_lstm_and_a_transformer_are_scored_with_a_window_that_they_share(cli):
    Path("own.txt").write_text(prose(2500, seed=41))  # no other test has looked at its test split
    net = [each for each in TINY["transformer"] if not each.startswith(("model.heads", "model.w"))]
    job = ["data=custom", "data.path=own.txt", "data.split=[0.8,0.1,0.1]", *net]
    flags = ["--change", "model=lstm model.hidden=8", "--tune", "none", "--seeds", "1", "--json"]
    for split, test in [("validation", []), ("test", ["--test"])]:
        done = cli("study", *job, "model.width=16", *flags, *test, "out=study")
        [found] = done.json()["results"]
        losses = {}
        for row in cli("compare", "study", "--split", split, "--json").json()["runs"]:
            [run] = row["members"]
            shared = cli("eval", run, "--split", split, "--window", 16, "--stride", 8, "--json")
            losses[Run(run).config()["model"]["_target_"][-4:]] = shared.json()["loss"]
        assert found["difference"] == pytest.approx(losses.pop("LSTM") - losses.popitem()[1])
        assert (found["caveats"], found["ci95"] is None) == ([], False)
        assert "has now been evaluated" not in done.err
