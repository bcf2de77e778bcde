"""A resumed sweep finds each job by its settings, and never by its number."""

from pathlib import Path

import pytest
from support import TINY, prose, snapshot, weight_gap

import heldout
from heldout.cli import sweeps
from heldout.runs.folder import Run

JOB = [
    "--multirun",
    "data=custom",
    "data.path=a.txt",
    "model=ngram",
    "sample_tokens=1",
    "out=sweep",
]


@pytest.fixture(autouse=True)
def texts():
    Path("a.txt").write_text(prose(30, seed=2))
    Path("b.txt").write_text(prose(30, seed=1))


@pytest.fixture
def returned(monkeypatch):
    """The losses that the jobs hand to Hydra's sweeper, which a search such as Optuna's stores."""
    found, run_job = [], sweeps.run_job
    monkeypatch.setattr(sweeps, "run_job", lambda *a: found.append(run_job(*a)) or found[-1])
    return found


def loss_alone(*overrides):
    folder = heldout.train(*JOB[1:-1], *overrides)
    return Run(folder).summary()["validation"]["loss"]


def runs():
    return Run.all_in(Path("sweep"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("model.order=2,4", "model.order=3,2,4"),
        ("model.order=2", "model.order=3"),
        pytest.param("tokenizer=char,word", "tokenizer=word,bpe,char", marks=pytest.mark.slow),
        pytest.param("data.path=a.txt", "data.path=b.txt,a.txt", marks=pytest.mark.slow),
    ],
)
def test_each_job_returns_the_loss_of_its_own_settings(cli, returned, first, second):
    assert cli("train", *JOB, first).code == 0
    before = {run.folder: snapshot(run.folder) for run in runs()}
    key, values = second.split("=")
    expected = [loss_alone(f"{key}={value}") for value in values.split(",")]
    for _ in range(1 + (key == "model.order")):  # the second time, nothing is left to train
        returned.clear()
        assert cli("train", *JOB, second, "resume=true").code == 0
        assert returned == expected
        assert len(runs()) == len({*first.split("=")[1].split(","), *values.split(",")})
    assert all(snapshot(folder) == files for folder, files in before.items())
    assert all(Run(each).finished for each in Path("sweep").glob("[0-9]*"))


def test_a_setting_that_was_swept_and_is_now_left_out_has_its_default(cli, returned):
    assert cli("train", *JOB, "model.order=2,3", "seed=0").code == 0
    assert cli("train", *JOB, "seed=0", "resume=true").code == 0
    assert returned[-1] == loss_alone("model.order=5")


def test_a_stopped_job_resumes_under_another_number(cli, signal_at):
    job = ["train", "data=custom", "data.path=a.txt", *TINY["lstm"]]
    with signal_at(4):
        assert cli(*job, "--multirun", "optimizer.lr=0.01,0.02", "out=sweep").code == 143
    result = cli(*job, "--multirun", "optimizer.lr=0.03,0.01", "out=sweep", "resume=true")
    assert result.err.count("Resuming from step 5") == 1
    assert [run.config()["optimizer"]["lr"] for run in runs()] == [0.01, 0.03]
    assert cli(*job, "optimizer.lr=0.01", "out=straight").code == 0
    assert weight_gap("sweep/0", "straight") == 0


def test_a_job_that_is_refused_its_folder_fails_the_sweep(cli):
    assert heldout.train(*JOB, "model.order=2") == Path("sweep")
    result = cli("train", *JOB, "model.order=3,4")
    assert (result.code, "1 of 2 jobs in sweep failed: 0" in result.err) == (1, True)


def test_a_sweep_keeps_out_of_a_runs_folder(cli, trained):
    before = snapshot(trained["ngram"])
    assert cli("train", *JOB, "model.order=2,3", f"out={trained['ngram']}").refused()
    assert snapshot(trained["ngram"]) == before


@pytest.mark.slow
def test_a_value_that_was_auto_and_is_now_written_makes_another_job(cli):
    job = ["train", "--multirun", "data=custom", "data.path=a.txt", *TINY["lstm"], "out=sweep"]
    for override in ("seed=0", "seed=0", "optimizer.lr=0.02"):
        assert cli(*job, override, "resume=true").code == 0
    assert ["optimizer.lr" in run.record.auto for run in runs()] == [True, False]


def test_jobs_that_train_alike_still_have_a_folder_each(cli):
    assert cli("train", *JOB, "checkpoint_seconds=1,2", "resume=true").code == 0
    assert len(runs()) == 2


@pytest.mark.parametrize("override", ["choices_from={}", "init_from={}", "batch_size=500"])
def test_a_finished_job_is_found_whatever_was_filled_in_or_lowered(cli, trained, override):
    job = ["train", "--multirun", "data=custom", "data.path=a.txt", *TINY["lstm"], "out=sweep"]
    for _ in range(2):
        result = cli(*job, "budget.steps=2", override.format(trained["lstm"]), "resume=true")
        assert result.code == 0, result.err
    assert len(runs()) == 1


def test_a_sweep_from_a_saved_config_goes_to_its_out_and_reports_failures(cli, trained):
    saved = ["--config-path", trained["ngram"], "--config-name", "config", "--multirun"]
    assert cli("train", *saved, "model.order=2,0", "out=sweep").code == 1
    assert [run.finished for run in runs()] == [True]
