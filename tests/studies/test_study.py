"""Whole studies, with tiny nets."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path
from statistics import fmean

import pytest
from support import HELDOUT, TINY, prose, snapshot, started, wait_for, weight_gap

import heldout
from heldout.runs.folder import Run
from heldout.runs.migrations.study import upgrade_setup
from heldout.studies.design import Study, merged

TEXT = prose(2500)
DATA = ["data=custom", "data.path=my.txt", "data.split=[0.8,0.1,0.1]"]
BASE = [*DATA, *TINY["transformer"], "sample_tokens=0"]
SHORT = [*BASE, "budget.steps=2"]
UNTUNED = ["--tune", "none", "--seeds", "2", "out=study"]
ONCE = ["--tune", "none", "--seeds", "1", "out=study"]
SLOW = pytest.mark.slow
NO_TABLE = ["--change", "model.ngram_rows=0"]
OPTIMIZER = """
import torch

class Scaled(torch.optim.SGD):
    def __init__(self, params, lr, factor=1.0, fragile=False, **settings):
        super().__init__(params, lr * factor, **settings)
        self.fails = fragile and factor

    def step(self, closure):
        if self.fails and self.param_groups[0]["initial_lr"] > 0.2:
            raise torch.linalg.LinAlgError("no decomposition")
        return super().step(closure)
"""


@pytest.fixture(autouse=True)
def text(undrawn):
    Path("my.txt").write_text(TEXT)


@pytest.fixture
def own_optimizer():
    Path("scaled.py").write_text(OPTIMIZER)
    yield ["optimizer=sgd", "optimizer._target_=scaled.Scaled"]
    sys.modules.pop("scaled", None)


def runs_in(folder):
    return sorted(meta.parent for meta in Path(folder).rglob("seed-*/meta.json"))


def loss(folder, split="validation"):
    return Run(folder).summary()[split]["loss"]


def test_a_study_from_its_command_to_its_files(cli, own_cache):
    result = cli("study", *SHORT, *NO_TABLE, *UNTUNED, "--test", "--json")
    [found] = result.json()["results"]
    assert "This study makes 4 runs." in result.err
    assert "warning" not in result.err
    baseline, change = runs_in("study/baseline"), runs_in("study/model.ngram_rows-0")
    assert found["difference"] == pytest.approx(
        fmean(loss(each, "test") for each in change) - fmean(loss(e, "test") for e in baseline)
    )
    assert (found["change"], found["condition"]) == ("model.ngram_rows=0", {})
    for name in ("table.md", "table.csv", "table.tex", "report.html"):
        assert "baseline" in Path("study", name).read_text()

    assert cli("train", *SHORT, "model.ngram_rows=0", "seed=2", "out=alone").code == 0
    assert weight_gap("alone", change[1]) == 0

    shutil.move("study", "moved")
    [difference] = cli("compare", "moved", "--split", "test", "--json").json()["differences"]
    assert (difference["b"], difference["ci95"]) == ("baseline", [*found["ci95"]])

    [sentence] = result.json()["findings"]
    assert cli("report", "moved", "--split", "test", "--figures", "figures").code == 0
    for page in ("moved/report.html", "report.html"):
        assert sentence in Path(page).read_text("utf-8")
    assert "heldout compare moved --split test<" in Path("report.html").read_text("utf-8")
    assert str(found["difference"]) in Path("figures/differences.csv").read_text()

    [log] = (own_cache / "test-looks").glob("*.json")
    assert len(json.loads(log.read_text())) == 1
    assert "tunes on the test set" not in cli("eval", "moved", "--split", "test").err
    assert cli("train", *DATA, *TINY["ngram"], "out=late").code == 0
    assert "tunes on the test set" in cli("eval", "late", "--split", "test").err


def test_eval_scores_a_sweep_as_one_evaluation(cli, own_cache):
    assert cli("train", "-m", *DATA, "model=ngram", "model.order=2,3", "out=sweep").code == 0
    result = cli("eval", "sweep", "--split", "test", "--json")
    assert "warning" not in result.err
    assert [each["loss"] for each in result.json()["runs"]] == [
        loss(f"sweep/{job}", "test") for job in range(2)
    ]
    assert cli("eval", "sweep", "--text", "my.txt", "--out", "scores").code == 0
    assert len(cli("compare", "scores", "--json").json()["runs"]) == 2


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--tune", "none"], "--change"),
        (["--change", "Deeper:"], "quotes"),
        (["--change", "baseline: model.layers=2"], "label of its own"),
        (["--tune", "lr_scale,optimizer.lr"], "its own --tune"),
        ([*NO_TABLE, "--across", "lr_scale=1,2"], "--across varies"),
        (["--ladder", "model.width=16,32"], "three sizes"),
        (["--change", "model.widht=32"], "model.width"),
        (["--change", "swiglu"], "not an override"),
        pytest.param(["--change", "+model.mlp._target_=nowhere.MLP"], "nowhere", marks=SLOW),
        (["--change", "data.split=[0.5,0.3,0.2]"], "held-out text differs"),
        pytest.param(
            ["--change", "tokenizer=word tokenizer.vocab_size=8"], "loses text", marks=SLOW
        ),
        (["--change", "model.layers=2,3"], "its own --change"),
        ([*NO_TABLE, *NO_TABLE], "twice"),
        ([*NO_TABLE, "--across", "model.width=16"], "two or more"),
        ([*NO_TABLE, "--across", "model.ngram_rows=8,16"], "--across varies"),
        ([*NO_TABLE, "--tune", "model.dropout"], "above 0"),
        pytest.param([*NO_TABLE, "--tune", "optimizer.rl"], "optimizer.lr", marks=SLOW),
        ([*NO_TABLE, "--test", "data.split=[0.9,0.1]"], "needs a test split"),
        pytest.param([*NO_TABLE, "data.split=[0.99,0.01]"], "no verdict", marks=SLOW),
        pytest.param([*NO_TABLE, "trainer.devices=2"], "several ranks", marks=SLOW),
        ([*NO_TABLE, "--seeds", "0"], "--seeds"),
    ],
)
def test_a_mistake_is_refused_before_any_run(cli, arguments, phrase):
    assert cli("study", *BASE, *arguments, "out=study").refused(phrase)
    assert not Path("study").exists()


def test_an_override_that_fell_out_of_an_unquoted_change_draws_a_warning(cli):
    assert "--change 'a=1 b=2'" in cli("study", "--change", "a=1", "b=2", "--seeds", "0").err
    assert "warning" not in cli("study", "b=2", "--change", "a=1", "out=c", "--seeds", "0").err


@pytest.mark.parametrize(
    ("change", "name", "overrides"),
    [
        ("Deep: a=1 ~b", "Deep", ("a=1", "~b")),
        ("Deep:a=1", "Deep", ("a=1",)),
        ("Bob's  z-loss (λ=1e-4): +a.b=1", "Bob's z-loss (λ=1e-4)", ("+a.b=1",)),
        ("Step 2: 50% & more: a=hf:b", "Step 2: 50% & more", ("a=hf:b",)),
        ("a=hf:b c=00:10:00", "a=hf:b c=00:10:00", ("a=hf:b", "c=00:10:00")),
        ("a=: 'b={c: 1}'", "a=: b={c: 1}", ("a=:", "b={c: 1}")),
    ],
)
def test_a_label_is_told_from_the_overrides(change, name, overrides):
    arm = Study([], [change]).arms()[1]
    assert (arm.name, arm.overrides) == (name, overrides)


def test_a_default_that_version_2_saved_is_auto_unless_it_was_typed():
    saved = {"model._target_": "own.Net", "model.width": 96, "model.layers": 2, "batch_size": 4}
    asked = saved | {"model.width": "auto", "model.layers": "auto", "batch_size": 8}
    upgraded = upgrade_setup(saved, asked, typed_keys=["model.layers"])
    assert [upgraded[key] for key in saved] == ["own.Net", "auto", 2, 4]


@pytest.mark.slow
def test_a_note_names_the_regularisation_that_a_step_limit_gives_only_one_arm(cli):
    Path("my.txt").write_text(prose(300))
    net = ["model.width=16", "model.heads=2", "model.layers=1", "model.context=64", "batch_size=16"]
    base = [*DATA, "data.split=[0.5,0.5]", *net, "trainer.accelerator=cpu", "trainer.max_steps=2"]
    change = ["--change", "trainer.max_steps=40"]
    [found] = cli("study", *base, *change, *ONCE, "--json").json()["results"]
    baseline, longer = (Run(each).config()["optimizer"] for each in runs_in("study"))
    assert baseline["weight_decay"] < longer["weight_decay"]
    [note] = [each for each in found["notes"] if "optimizer.weight_decay" in each]
    assert str(longer["weight_decay"]) in note


def test_later_overrides_replace_earlier_ones():
    assert merged(["a=1", "+b=1", "+c=1"], ["a=2", "+b=2", "~c"]) == ["a=2", "++b=2"]


@pytest.mark.slow
def test_a_change_that_only_moves_the_learning_rate_is_worse_unless_tuned(cli, own_optimizer):
    study = ["study", *BASE, *own_optimizer, "optimizer.lr=1", "--json"]
    # The change lowers the rate. With a much higher one, rounding decides which seeds diverge.
    study += ["--change", "+optimizer.factor=0.1"]
    assert cli(*study, "--tune", "none", "out=study").json()["results"][0]["verdict"] == "worse"
    result = cli(*study, "--min-effect", "0.01", "out=study")
    summary = result.json()
    [found], trials = summary["results"], summary["trials"]
    assert found["verdict"] == "equivalent"
    tuned = found["tuned"]
    assert tuned["baseline"]["lr_scale"] == pytest.approx(tuned["change"]["lr_scale"] * 0.1, 0.01)
    assert len(trials[0]["losses"]) == len(trials[1]["losses"])
    least, most = map(
        int, re.search(r"at least (\d+) runs, and at most (\d+)", result.err).groups()
    )
    assert least < 2 * len(trials[0]["losses"]) + 6 <= most
    finals = json.loads(Path("study/final_runs.json").read_text())
    assert {Run(f"study/{each['run']}").config()["seed"] for each in finals} == {1, 2, 3}


@pytest.mark.slow
def test_bad_trials_do_not_end_a_study(cli, own_optimizer):
    changes = ["--change", "+optimizer.fragile=true", "--change", "optimizer.lr=1e9"]
    study = ["study", *BASE, *own_optimizer, "budget.steps=4", "trainer.gradient_clip_val=null"]
    summary = cli(*study, *changes, "--seeds", "1", "out=study", "--json").json()
    fragile, diverging = summary["results"]
    assert fragile["tuned"]["change"]["lr_scale"] < 2
    assert any("LinAlgError" in note for note in summary["notes"])
    assert (diverging["verdict"], diverging["difference"]) == ("worse", None)
    assert summary["findings"][1].endswith("optimizer.lr=1e9 diverged in every tuning trial.")
    assert "| optimizer.lr=1e9 | diverged |" in Path("study/table.md").read_text("utf-8")
    before = snapshot("study/optimizer.lr-1e9")
    Path("my.txt").unlink()  # a finished study needs nothing but its folder
    assert cli("study", "study").code == 0
    assert snapshot("study/optimizer.lr-1e9") == before


@pytest.mark.slow
def test_a_killed_study_goes_on_and_its_file_repeats_it(cli):
    study = ["study", *SHORT, *NO_TABLE, "--across", "model.width=8,16", *ONCE]
    with started([*HELDOUT, *study]) as process:
        wait_for(lambda: len(runs_in("study")) >= 3)
        process.send_signal(signal.SIGKILL)
    finished = {each: snapshot(each) for each in runs_in("study") if Run(each).finished}
    resumed = cli(*study, "--json").json()
    assert len(finished) >= 2
    assert any("across 2 comparisons" in note for note in resumed["results"][0]["notes"])
    assert finished == {each: snapshot(each) for each in finished}

    shutil.copy("study/study.yaml", "mine.yaml")
    again = heldout.study("mine.yaml", "out=again")
    assert [each["condition"] for each in again["results"]] == [{"model.width": w} for w in (8, 16)]
    assert [each["ci95"] for each in again["results"]] == [e["ci95"] for e in resumed["results"]]
    progress = cli("study", "study", "--seeds", "2").err
    assert re.findall(r"\[(\d)/8\]", progress) == list("5678")


@pytest.mark.slow
def test_a_study_without_a_change_tunes_its_keys_in_turn(cli):
    keys = ["--tune", "optimizer.momentum", "--tune", "lr_scale"]
    result = cli("study", *BASE, "budget.steps=3", *keys, "--seeds", "1", "out=study", "--json")
    assert "optimizer.momentum=2.85, tuning: left out" in result.err
    momentum, rate = result.json()["trials"]
    best = min(momentum["losses"], key=lambda trial: trial["loss"])["value"]
    assert best / 1.78 < momentum["chosen"] < best * 1.78
    configs = [Run(each).config() for each in runs_in("study")]
    rescaled = [each for each in configs if each["lr_scale"] != 1]
    assert {each["optimizer"]["momentum"] for each in rescaled} == {momentum["chosen"]}
    [final] = (run for run in runs_in("study") if run.name == "seed-1")
    assert Run(final).config()["lr_scale"] == rate["chosen"]
    [sentence] = result.json()["findings"]
    assert all(f"{e}" in sentence for e in (momentum["chosen"], rate["chosen"]))
    assert f"{loss(final):.4f}" in sentence


@pytest.mark.slow
def test_the_learning_rates_shown_are_those_used(cli, own_optimizer):
    keys = [f"--tune={key}" for key in ("optimizer.lr", "lr_scale")]
    study = ["study", *SHORT, *own_optimizer, "optimizer.lr=1e-4", "lr_scale=2", *keys]
    rate, scale = cli(*study, "--seeds", "1", "out=study", "--json").json()["trials"]
    configs = [Run(each).config() for each in runs_in("study")]
    used = {
        seed: [e["optimizer"]["lr"] * e["lr_scale"] for e in configs if e["seed"] == seed]
        for seed in (0, 1)
    }
    assert scale["chosen"] != 2
    assert [rate["chosen"]] == pytest.approx(used[1], rel=0.01)
    assert all(pytest.approx(each["value"], rel=0.01) in used[0] for each in rate["losses"])


@pytest.mark.slow
def test_a_key_that_one_arm_lacks_gives_both_the_same_trials(cli, own_optimizer):
    study = ["study", *SHORT, *own_optimizer, "optimizer.lr=1", "--tune", "optimizer.factor"]
    study += ["--seeds", "1", "out=study", "--json"]
    result = cli(*study, "--change", "+optimizer.factor=0.5")
    trials = result.json()["trials"]
    # The baseline spends the first round on its learning rate, so the change's is tuned too.
    assert [each["key"] for each in trials] == ["lr_scale"] * 2 + ["optimizer.factor", "lr_scale"]
    counts = [len(each["losses"]) for each in trials]
    assert counts[:2] == counts[2:]
    assert len(runs_in("study")) <= int(re.search(r"at most (\d+)", result.err)[1])

    before = runs_in("study")  # a label can be given later
    assert cli(*study, "--change", "Half & half: +optimizer.factor=0.5").code == 0
    assert runs_in("study") == before
    assert "Half & half" in cli("compare", "study").out


@pytest.mark.slow
def test_an_ngram_arm_and_a_users_config_folder(cli):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/trigram.yaml").write_text("defaults: [ngram, _self_]\norder: 3\n")
    study = [*DATA, "model=ngram", "--config-dir", "mine", "--change", "model=trigram"]
    result = cli("study", *study, "--across", "tokenizer=char,word", "out=study")
    assert "This study makes 4 runs." in result.err
    assert [Run(each).config()["model"]["order"] for each in runs_in("study")[2:]] == [3, 3]
    assert result.out.splitlines()[-1].startswith("Against the ngram baseline, model=trigram ")


@pytest.mark.slow
def test_seeds_pool_under_a_time_budget(cli, monkeypatch):
    timings = iter([1e-5, 1e-5, 1.0, 1.0] * 20)  # each timing would lead to another net
    monkeypatch.setattr(
        "heldout.training.jobs.time_budget.seconds_per_step",
        lambda *args: [next(timings)] * len(args[4]),
    )
    timed = [*DATA, "trainer=cpu", "model.layers=1", "budget.minutes=0.03", "sample_tokens=0"]
    assert cli("study", *timed, *NO_TABLE, *UNTUNED).code == 0
    rows = cli("compare", "study", "--json").json()["runs"]
    assert [row["seeds"] for row in rows] == [[1, 2], [1, 2]]
