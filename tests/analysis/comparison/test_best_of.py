"""`--best-of`, and the notes on tuning that was not fair."""

from dataclasses import replace
from pathlib import Path

import pytest

LR = "optimizer.lr"
FLAGS = ("--baseline", "model.layers=1", "--best-of", LR, "--json")


@pytest.fixture
def arm(make_run):
    def make(layers, losses, key=LR):
        return {
            value: make_run(f"s/{layers}-{value}", loss, {"model.layers": layers, key: value})
            for value, loss in losses.items()
        }

    return make


def notes(cli, *flags):
    return " ".join(cli("compare", "s", *flags).json()["notes"])


def test_each_arm_is_judged_at_its_own_best_value(cli, arm):
    arm(1, {0.01: 2.3, 0.03: 2.0, 0.1: 2.2, 0.3: 2.6})
    arm(2, {0.01: 2.5, 0.03: 2.3, 0.1: 1.9, 0.3: 2.1})
    result = cli("compare", "s", *FLAGS).json()
    assert [row["settings"][LR] for row in result["runs"]] == [0.1, 0.03]
    assert result["differences"][0]["difference"] == pytest.approx(-0.1)
    text = " ".join(result["notes"])
    assert "optimistic" in text
    assert not any(word in text for word in ("one tried", "unequal", "widened"))
    assert cli("compare", "s", "--best-of", "seed").refused("luck")
    assert cli("compare", "s", "--best-of", LR, "--by", LR).refused("not to both")
    assert cli("compare", "s", "--best-of", LR, "--baseline", f"{LR}=0.01").refused("cannot set")


def test_the_chosen_value_is_shown_even_if_all_arms_share_it(cli, arm):
    arm(1, {1: 2.0, 3: 2.1})
    arm(2, {1.0: 1.9, 3.0: 2.1})
    assert [row["settings"][LR] for row in cli("compare", "s", *FLAGS).json()["runs"]] == [1, 1]
    groups = cli("compare", "s", "--by", LR, "--json").json()["groups"]  # 1 is 1.0
    assert [list(each["runs"][0]["settings"]) for each in groups] == [["model.layers"]] * 2


def test_what_heldout_fills_in_for_a_trial_does_not_make_it_another_arm(cli, make_run):
    for layers, width, loss in [(1, 16, 2.0), (1, 32, 2.2), (2, 16, 2.1), (2, 32, 1.9)]:
        settings = {"model.layers": layers, "model.width": width, "model.dropout": width / 100}
        make_run(f"s/{layers}-{width}", loss, settings, auto=["model.dropout"])
    rows = cli("compare", "s", "--best-of", "model.width", "--json").json()["runs"]
    assert [row["name"] for row in rows] == ["s/2-32", "s/1-16"]


def test_the_best_value_is_that_of_the_mean_and_not_of_a_lucky_seed(cli, make_seeds, arm):
    arm(1, {0.01: 2.0})
    make_seeds("s/lucky", [1.5, 2.5], {"model.layers": 2, LR: 0.01})
    make_seeds("s/steady", [1.9, 1.9], {"model.layers": 2, LR: 0.1})
    assert cli("compare", "s", *FLAGS).json()["runs"][0]["members"] == ["s/steady0", "s/steady1"]


def test_an_edge_and_unequal_trials_are_pointed_out_with_or_without_the_flag(cli, arm):
    arm(1, {0.01: 2.0, 0.03: 2.1})
    arm(2, {0.01: 2.5, 0.03: 2.3, 0.1: 1.9})
    for flags in (FLAGS, ["--json"]):
        text = notes(cli, *flags)
        assert "the lowest one tried (optimizer.lr=0.01 in s/1-0.01)" in text
        assert "the highest one tried (optimizer.lr=0.1 in s/2-0.1)" in text
        assert "unequal numbers of trials of optimizer.lr: 3 for s/2-0.1, 2 for s/1-0.01" in text


def test_a_trial_that_diverged_counts_as_tried(cli, arm, make_run):
    arm(1, {0.01: 2.1, 0.03: 2.0, 0.1: 2.2})
    arm(2, {0.01: 2.5, 0.03: 2.3})
    make_run("s/diverged", 9.0, {"model.layers": 2, LR: 0.1}, status="failed")
    assert not any(word in notes(cli, *FLAGS) for word in ("one tried", "unequal"))


def test_a_row_that_lost_a_seed_gets_no_verdict(cli, make_seeds, make_run, undrawn):
    make_seeds("s/a", [2.0, 2.0, 2.0], {"model.layers": 1})
    make_seeds("s/b", [1.9, 1.9], {"model.layers": 2})
    make_run("s/other", 9.0, {"model.layers": 3}, seed=2, status="failed")
    required = ["compare", "s", "--baseline", "model.layers=1", "--require", "better"]
    assert cli(*required).code == 0
    make_run("s/b2", 9.0, {"model.layers": 2}, seed=2, status="failed")
    [found] = cli("compare", "s", "--json").json()["differences"]
    assert (found["verdict"], found["significant"]) == ("not comparable", False)
    assert "s/b2" in found["obstacle"]
    assert cli(*required).code == 1
    assert cli("report", "s").code == 0
    assert 'class="warning">There is no verdict' in Path("report.html").read_text("utf-8")


def test_a_lost_seed_is_noticed_among_runs_that_score_end_tokens(cli, make_run):
    for layers in (1, 2):
        run = make_run(f"s/{layers}", 3 - layers, {"model.layers": layers})
        scores = run.scores("validation")
        protocol = replace(scores.protocol, end_token=True)
        run.write_scores("validation", replace(scores, protocol=protocol))
    make_run("s/lost", 9.0, {"model.layers": 2}, seed=1, status="failed")
    [found] = cli("compare", "s", "--json").json()["differences"]
    assert found["verdict"] == "not comparable"


def test_a_setting_with_no_effect_is_not_blamed_on_a_short_text(cli, make_run):
    for seed in (0, 1):
        scores = make_run(f"s/a{seed}", 2 + seed / 10, seed=seed).scores("validation")
        make_run(f"s/b{seed}", 2, {LR: 7}, seed).write_scores("validation", scores)
    result = cli("compare", "s", "--baseline", f"{LR}=7", "--json").json()
    assert not result["differences"][0]["needs_more_text"]
    assert "has no effect" in " ".join(result["notes"])


def test_nothing_lies_below_a_dropout_of_zero(cli, arm):
    arm(1, {0.0: 2.0, 0.1: 2.1}, "model.dropout")
    arm(2, {0.0: 1.9, 0.1: 2.1}, "model.dropout")
    assert "one tried" not in notes(cli, "--best-of", "model.dropout", "--json")


def test_the_test_split_never_chooses_the_value(cli, arm):
    for layers in (1, 2):
        runs = arm(layers, {0.01: 2.0, 0.1: 2.5})
        # On the test split, each value gets the scores that the other has on validation.
        for run, other in zip(runs.values(), reversed(runs.values()), strict=True):
            run.write_scores("test", other.scores("validation"))
    rows = cli("compare", "s", "--split", "test", *FLAGS).json()["runs"]
    assert {row["name"]: round(row["loss"], 4) for row in rows} == {
        "s/1-0.01": 2.5,
        "s/2-0.01": 2.5,
    }
