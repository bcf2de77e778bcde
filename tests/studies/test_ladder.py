"""Ladders of tiny nets. tests/scoring/test_scaling.py checks the fit."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from support import prose
from test_manual import commands

import heldout
from heldout.runs.folder import Run

JOB = ["data=custom", "data.path=my.txt", "model=llama", "model.layers=1", "model.context=16"]
JOB += ["trainer=cpu", "batch_size=4", "budget.steps=4", "sample_tokens=0", "out=ladder"]


@pytest.fixture(autouse=True)
def text(undrawn):
    Path("my.txt").write_text(prose(1500))


def final_runs(arm):
    rows = json.loads(Path("ladder/final_runs.json").read_text())
    return [Run(Path("ladder", row["run"])) for row in rows if row["arm"] == arm]


@pytest.mark.slow
def test_tokens_follow_the_baselines_parameters_and_heads_follow_the_width(cli):
    change = "Wide MLP: model.mlp_ratio=8 batch_size=2 budget.steps=8"
    flags = {"ladder": "model.width=12,24,36", "tune": "none", "seeds": 1}
    summary = heldout.study(*JOB, change=change, **flags)
    costs = [run.record.cost for run in final_runs("baseline")]
    per_parameter = [e.train_tokens / (e.parameters - e.embedding_parameters) for e in costs]
    assert costs[0].train_tokens == 4 * 4 * 16
    assert per_parameter == pytest.approx([per_parameter[0]] * 3, rel=0.04)
    wide = [run.record.cost.train_tokens for run in final_runs("Wide MLP")]
    assert wide == pytest.approx([each.train_tokens for each in costs], abs=2 * 16)
    assert [run.config()["model"]["heads"] for run in final_runs("baseline")] == [3, 6, 9]
    [found] = summary["scaling"]
    assert (found["change"], found["name"]) == (change, "Wide MLP")
    assert {"compute_multiplier", "ci95"} <= found.keys()
    assert summary["findings"][-1] == found["sentence"]

    # Another first size would give the others another length.
    assert cli("study", "ladder", "--ladder", "model.width=6,24,36").refused("trainer.max_steps")


@pytest.mark.slow
def test_each_size_is_tuned_from_the_one_before(cli):
    sizes = ["--ladder", "model.width=12,18,24", "--ladder", "model.heads=1,1,2"]
    summary = cli("study", *JOB, "lr_scale=0.3", *sizes, "--seeds", "1", "--json").json()
    trials = summary["trials"]
    assert [[*each["condition"].values()] for each in trials] == [[12, 1], [18, 1], [24, 2]]
    for before, now in pairwise(trials):
        assert before["chosen"] in [each["value"] for each in now["losses"]]
        assert len(now["losses"]) < len(trials[0]["losses"])
    used = [run.config()["lr_scale"] for run in final_runs("baseline")]
    assert used == [each["chosen"] for each in trials]
    assert "next" in summary["scaling"][0]

    Path("my.txt").unlink()  # a finished ladder needs nothing but its folder
    assert cli("study", "ladder", "--json").json() == summary


@pytest.mark.slow
def test_the_pages_commands_give_a_multiplier_and_a_prediction(cli):
    short = [
        "data=custom",
        "data.path=my.txt",
        "trainer=cpu",
        "batch_size=4",
        "trainer.max_steps=3",
    ]
    flags = ["--tune=none", "--seeds=1", "--json"]
    alone, changed = (cli(*each, *short, *flags).json() for each in commands("docs/ladder.md"))
    assert [each["name"] for each in alone["scaling"]] == ["baseline"]
    assert "next" in alone["scaling"][0]
    assert "compute_multiplier" in changed["scaling"][0]
    assert "AdamW" in Path(changed["folder"], "table.tex").read_text("utf-8")
    assert Path(changed["folder"], "loss-against-compute.pdf").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--ladder", "model.width=24,12,36"], "more non-embedding parameters"),
        (["--ladder", "model.dropout=0,0.1,0.2"], "more non-embedding parameters"),
        (["--ladder", "model.width=12,24,36", "budget.minutes=1"], "no clock"),
    ],
)
def test_what_is_no_ladder_is_refused_before_any_run(cli, arguments, phrase):
    assert cli("study", *JOB, *arguments).refused(phrase)
    assert not Path("ladder").exists()
