import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
from support import HELDOUT, ROOT, TINY, Hooks, losses, prose, started, wait_for, weight_gap

from heldout import config
from heldout.cli import hydra_app, overrides
from heldout.runs.folder import Run
from heldout.training.module import LanguageModule

# Four steps to an epoch, and a last validation that falls in mid-epoch.
JOB = ["data.path=short.txt", "trainer.max_steps=10", "model.dropout=0.2", "optimizer.average=0.8"]
JOB += ["batch_size=3", "trainer.accumulate_grad_batches=2", "resume=true"]


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(12))


@pytest.fixture
def train_until(train, monkeypatch):
    """Trains until `act` is called in the given hook, when that many steps are done."""

    def run(hook, steps_done, act, *overrides, **options):
        original = getattr(LanguageModule, hook)

        def interrupted(self, batch):
            if self.steps_done == steps_done:
                act()
            return original(self, batch)

        with monkeypatch.context() as patch:
            patch.setattr(LanguageModule, hook, interrupted)
            return train(*JOB, "out=run", *overrides, ok=False, **options)

    return run


@pytest.mark.parametrize("kind", [pytest.param("transformer", marks=pytest.mark.slow), "lstm"])
def test_a_run_stopped_again_and_again_ends_bit_identical(train, train_until, kind):
    train(*JOB, "out=straight", model=kind)
    stops = [
        ("training_step", 1, signal.SIGTERM),  # in mid-epoch
        ("training_step", 3, signal.SIGUSR1),  # with a validation due
        ("training_step", 4, signal.SIGINT),
        ("training_step", 6, signal.SIGUSR2),
        ("validation_step", 8, signal.SIGTERM),  # inside a validation
        ("training_step", 9, signal.SIGTERM),  # on the very last step
    ]
    for hook, step, number in stops:
        result = train_until(hook, step, lambda n=number: signal.raise_signal(n), model=kind)
        assert result.code == 128 + number
        assert f"checkpoint at step {step + (hook == 'training_step')}" in result.err
        assert Run("run").record.status == "interrupted"
    train(*JOB, "out=run", model=kind)
    assert weight_gap("run", "straight") == 0
    assert losses("run") == losses("straight")
    assert Run("run").summary() == Run("straight").summary()


def test_a_full_disk_leaves_the_last_checkpoint(train, train_until, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(*JOB, "out=straight")
    with monkeypatch.context() as patch:
        result = train_until(
            "training_step", 6, lambda: patch.setattr(os, "fsync", no_space), "checkpoint_seconds=0"
        )
    assert result.refused("last.ckpt", "No space left")
    assert "from step 6" in train(*JOB, "out=run").err
    assert weight_gap("run", "straight") == 0


def test_rows_written_after_the_checkpoint_are_not_repeated(train, train_until):
    train(*JOB, "out=straight")
    train_until("training_step", 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(ZeroDivisionError):
        train_until("training_step", 9, lambda: 1 / 0)
    assert len(losses("run")) == 2
    assert "from step 2" in train(*JOB, "out=run").err
    assert losses("run") == losses("straight")


def test_another_job_is_refused_by_its_difference(train, train_until):
    train_until("training_step", 1, lambda: signal.raise_signal(signal.SIGTERM))
    assert train(*JOB, "out=run", "resume=false", ok=False).refused("resume=true")
    assert train(*JOB, "out=run", "model.width=32", ok=False).refused("model.width: 16 -> 32")
    with Run("run").locked():
        assert train(*JOB, "out=run", ok=False).refused("Another job is writing")
    Path("run/checkpoints/last.ckpt").write_bytes(b"PK half")
    assert train(*JOB, "out=run", ok=False).refused("damaged")
    Path("short.txt").write_text(prose(12, seed=1))
    assert train(*JOB, "out=run", ok=False).refused("short.txt")


@pytest.mark.slow
def test_a_killed_job_resumes_bit_identical(train, cli):
    job = [*JOB, "trainer.max_steps=120", "checkpoint_seconds=0"]
    command = [*HELDOUT, "train", "data=custom", *TINY["lstm"], *job, "out=run"]
    with started(command) as process:
        wait_for(lambda: Path("run/metrics.jsonl").exists() or process.poll() is not None)
        process.kill()
    assert Run("run").record.status == "running"
    assert "Resuming" in cli("train", "out=run", "resume=true", "checkpoint_seconds=60").err
    train(*job, "checkpoint_seconds=60", "out=straight", model="lstm")
    assert weight_gap("run", "straight") == 0
    assert losses("run") == losses("straight")


@pytest.mark.slow
def test_a_change_of_defaults_does_not_reach_a_resumed_run(train, cli, signal_at, monkeypatch):
    train(*JOB, "out=straight", model="lstm")
    with signal_at(4):
        train(*JOB, "out=run", model="lstm", ok=False)
    shutil.copytree(ROOT / "configs", "later")
    for name, old, new in [
        ("model/lstm", "weight_dropout: 0.0", "weight_dropout: 0.3"),
        ("optimizer/muon", "momentum: 0.9", "momentum: 0.5"),
        ("train", "scheduler: linear", "scheduler: cosine"),
        ("train", "seed: 0", "seed: 7"),
    ]:
        path = Path("later", f"{name}.yaml")
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    for module in (hydra_app, overrides, config):
        monkeypatch.setattr(module, "config_folder", Path("later").absolute)
    shutil.copytree("run", "bare")
    train(*JOB, "out=run", model="lstm")
    Path("short.txt").rename("moved.txt")
    assert cli("train", "out=bare", "resume=true", "data.path=moved.txt").code == 0
    assert weight_gap("run", "straight") == weight_gap("bare", "straight") == 0


def test_what_is_typed_on_resuming_takes_effect(train, cli, signal_at):
    with signal_at(4):
        train(*JOB, "out=run", ok=False)
    again = ["train", "out=run", "resume=true"]
    assert cli(*again, "optimizer=sgd").refused("optimizer._target_: None -> torch.optim.SGD")
    assert cli(*again, "model=lstm").refused("model._target_")
    changes = ["scheduler=constant", "optimizer.lr=0.5", "optimizer.warmup_steps=0"]
    changes += ["batch_size=6", "trainer.accumulate_grad_batches=1", "trainer.max_steps=7"]
    assert cli(*again, *changes, "+callbacks.hooks._target_=support.Hooks").code == 0
    assert Hooks.last.learning_rates == [0.5, 0.5]
    assert [step for step, *_ in losses("run")] == [4, 7]


@pytest.mark.slow
def test_a_run_from_init_from_resumes_when_its_start_is_gone(train, cli, signal_at):
    train(*JOB, "out=start")
    train(*JOB, "init_from=start", "out=straight")
    with signal_at(4):
        train(*JOB, "init_from=start", "out=run", ok=False)
    shutil.rmtree("start")
    train(*JOB, "init_from=start", "out=run")
    assert weight_gap("run", "straight") == 0
    records = [Run(each).record.training.model_dump() for each in ("run", "straight")]
    for cost in (each[key] for each in records for key in ("cost", "own_cost")):
        assert cost.pop("train_seconds") > 0
    assert records[0] == records[1]


def test_a_signal_after_the_last_step_marks_the_run_too(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "write_samples", lambda *_: signal.raise_signal(signal.SIGUSR2))
        assert train("out=run", ok=False).code == 140
    assert Run("run").record.status == "interrupted"
    train("out=run", "resume=true")
    assert Run("run").finished
