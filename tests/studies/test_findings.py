import pytest

from heldout.studies.results import finding


def result(verdict, difference, ci95, cost="at equal cost", diverged=(None, None), **condition):
    return {
        "name": "SwiGLU",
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
            "SwiGLU has no effect, and gives exactly the baseline's loss at equal cost.",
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
    assert finding(results, min_effect=0.01) == sentence
