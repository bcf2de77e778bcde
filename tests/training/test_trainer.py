"""Lightning's Trainer arguments and callbacks, from the command line."""

import csv
import signal
import time
from pathlib import Path

import pytest
import torch
from support import Hooks, losses, metrics, prose, weight_gap

from heldout import LanguageModule
from heldout.models import neural
from heldout.runs.folder import Run

SHORT = ["data.path=short.txt", "out=run"]  # 4 steps to an epoch
HOOKS = "+callbacks.hooks._target_=support.Hooks"


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(12))


def callback(name, **keys):
    keys = {"_target_": f"lightning.pytorch.callbacks.{name}"} | keys
    return [f"+callbacks.{name}.{key}={value}" for key, value in keys.items()]


def test_a_callback_sees_real_epochs_however_often_validation_runs(train):
    accumulated = ["batch_size=3", "trainer.accumulate_grad_batches=2"]
    train(*SHORT, HOOKS, *accumulated, "trainer.max_epochs=2", "trainer.val_check_interval=3")
    assert Hooks.last.calls == [
        *[("start", 0), ("validated", 3), ("end", 4)],
        *[("start", 1), ("validated", 6), ("validated", 8), ("end", 8)],
    ]


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("trainer.val_check_interval=0.7 trainer.max_steps=12", [3, 6, 8, 11, 12]),
        ("++trainer.limit_train_batches=3 trainer.max_epochs=2", [3, 6]),
        ("++trainer.limit_train_batches=0.5 trainer.max_epochs=2", [2, 4]),
        ("++trainer.check_val_every_n_epoch=2 trainer.max_epochs=3", [8, 12]),
        ("++trainer.limit_val_batches=0 trainer.max_epochs=2", [8]),
    ],
)
def test_trainer_arguments_take_effect(train, overrides, steps):
    train(*SHORT, *overrides.split())
    assert [row["step"] for row in metrics("run")] == steps


def test_deterministic_and_sanity_steps_hold_during_the_job_alone(train, monkeypatch):
    def note(self, trainer, *_):
        seen.append((trainer.sanity_checking, torch.are_deterministic_algorithms_enabled()))

    seen = []
    monkeypatch.setattr(Hooks, "on_validation_end", note)
    train(*SHORT, HOOKS, "++trainer.num_sanity_val_steps=2", "++trainer.deterministic=true")
    assert seen == [(True, True), *[(False, True)] * len(metrics("run"))]
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_time_between_validations_ends_with_the_last_step(train, monkeypatch):
    Hooks()
    monkeypatch.setattr(time, "monotonic", lambda: float(len(Hooks.last.learning_rates)))
    train(*SHORT, HOOKS, "trainer.val_check_interval=00:00:00:05")
    assert [step for kind, step in Hooks.last.calls if kind == "validated"] == [5, 10, 12]


def test_overfit_batches_repeats_its_batches(train):
    train(*SHORT, HOOKS, "++trainer.overfit_batches=2", "trainer.max_epochs=2")
    first, second, *again = Hooks.last.batches
    assert [torch.equal(first, each) for each in (second, *again)] == [False, True, False]


def test_limited_validation_is_marked_and_the_final_result_is_whole(train, cli):
    train("trainer.limit_val_batches=1", "out=run")
    [row], final = metrics("run"), Run("run").summary()["validation"]
    assert row["val_capped"]
    assert row["val_tokens"] < final["tokens"] == final["bytes"]


@pytest.mark.parametrize("extra", [["out=run"], [], ["--multirun", "seed=0,1", "out=sweep"]])
def test_a_fast_dev_run_leaves_no_run(train, extra):
    train(HOOKS, "++trainer.fast_dev_run=true", "logger=csv", *extra)
    assert Hooks.last.calls == [("start", 0), ("validated", 1), ("end", 1)]
    assert not list(Path().rglob("meta.json"))


def test_max_time_caps_a_budget_or_stands_alone(train, monkeypatch):
    def seconds():  # one for each step
        return float(len(Hooks.last.learning_rates))

    Hooks()
    monkeypatch.setattr(time, "monotonic", seconds)
    train(*SHORT, HOOKS, "++trainer.max_time=00:00:00:05", "optimizer.warmup_steps=0")
    # The last of its 5 seconds is 1 of the 3.5 over which the rate decays.
    assert Hooks.last.learning_rates[-1] == pytest.approx(0.02 / 3.5)
    assert [row["step"] for row in metrics("run")] == [4, 5]
    train(*SHORT, HOOKS, "trainer.max_time=00:00:00:20", "trainer.max_steps=-1", "out=alone")
    assert Hooks.last.learning_rates[-1] == pytest.approx(0.02 / 14)
    assert Run("alone").finished


def test_the_profilers_report_is_shown_and_lightnings_routine_is_not(train):
    result = train(*SHORT, "trainer.profiler=simple")
    assert "LanguageModule.optimizer_step" in result.err
    assert result.err.split("FIT Profiler Report")[0].count("\n") == 6  # ours alone


def test_lightnings_own_callbacks_work_together(train):
    result = train(
        *SHORT,
        "trainer.max_epochs=60",
        "trainer.log_every_n_steps=1",
        *callback("EarlyStopping", monitor="val_loss", patience=2),
        *callback("ModelCheckpoint", monitor="val_loss", dirpath="best"),
        *callback("LearningRateMonitor"),
    )
    steps, _, found = zip(*losses("run"), strict=True)
    best = found.index(min(found))
    assert best == len(found) - 3 < 57
    assert [p.name for p in Path("best").iterdir()] == [f"epoch={best}-step={steps[best]}.ckpt"]
    assert "uses logger=csv" in result.err
    with Path("run/csv/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    monitored = [row["lr-MuonAdamW/matrices"] for row in rows if row["lr-MuonAdamW/matrices"]]
    assert monitored == [row["lr"] for row in rows if row["lr"]]
    assert len(monitored) == steps[-1]


def test_checkpoints_between_validations_are_named_by_their_step(train):
    train(*SHORT, *callback("ModelCheckpoint", every_n_train_steps=3, save_top_k=-1))
    assert sorted(path.stem for path in Path("run/checkpoints").iterdir()) == [
        *("epoch=0-step=3", "epoch=1-step=6", "epoch=2-step=12", "epoch=2-step=9", "last"),
    ]


def test_a_users_progress_bar_and_summary_are_shown(train):
    result = train(*SHORT, *callback("TQDMProgressBar"), *callback("ModelSummary"))
    assert "Epoch 2" in result.out
    assert "Trainable params" in result.err


def test_a_misspelt_monitor_is_a_users_mistake(train):
    result = train(*SHORT, *callback("EarlyStopping", monitor="val_los"), ok=False)
    assert result.refused("`val_los`", "`val_loss`")


def test_a_pruned_net_is_saved_as_it_was_validated(train, cli):
    train(*SHORT, *callback("ModelPruning", pruning_fn="l1_unstructured", amount=0.3))
    best = min(loss for *_, loss in losses("run"))
    assert cli("eval", "run", "--json").json()["loss"] == pytest.approx(best, abs=1e-6)


def test_callbacks_can_be_changed_and_removed_on_resuming(train, cli, signal_at):
    stopping = callback("EarlyStopping", monitor="val_loss", patience=1, min_delta=9)
    accumulating = callback("GradientAccumulationScheduler", scheduling="{9:2}")
    with signal_at(5):
        train(*SHORT, HOOKS, "trainer.max_epochs=8", *stopping, *accumulating, ok=False)
    before = Hooks.last
    changes = ["callbacks.EarlyStopping.patience=3", "callbacks.hooks=null"]
    assert cli("train", "out=run", "resume=true", *changes).code == 0
    assert [row["epoch"] for row in metrics("run")] == [1, 2, 3, 4]
    assert Hooks.last is before


def test_a_signal_while_averaged_weights_are_swapped_in_resumes_exactly(train, monkeypatch):
    def interrupted(self, batch, batch_idx=None, *, step=LanguageModule.validation_step):
        signal.raise_signal(signal.SIGTERM)
        step(self, batch)

    job = [*SHORT, *callback("WeightAveraging"), "validation.window=4", "resume=true"]
    train(*job, "out=straight")
    with monkeypatch.context() as patch:
        patch.setattr(neural.NeuralModel, "batch_tokens", 16)  # several batches to stop between
        patch.setattr(LanguageModule, "validation_step", interrupted)
        patch.setenv("HELDOUT_COMMAND", "./run.sh")
        stopped = train(*job, ok=False)
    assert stopped.code == 128 + signal.SIGTERM
    assert "To continue: ./run.sh train out=" in stopped.err
    train(*job)
    assert weight_gap("run", "straight") == 0
