import csv
import signal
from pathlib import Path

import lightning
import pytest
import torch
from support import HELDOUT, TINY, finish, metrics, own_trainer, parts, prose

from heldout.runs.folder import Run

JOB = ["data.path=short.txt", "trainer.log_every_n_steps=3", "out=run", "resume=true"]


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(12))  # 4 steps to an epoch


def curve(folder, name):
    with Path(folder, "csv/metrics.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def test_each_point_is_what_a_callback_measures_at_that_step():
    class Measures(lightning.Callback):
        def on_after_backward(self, trainer, module):
            norm = torch.cat([p.grad.flatten() for p in module.parameters()]).norm()
            seen.append(
                {"grad_norm": norm.item(), "lr": trainer.optimizers[0].param_groups[0]["lr"]}
            )

        def on_train_batch_end(self, trainer, module, output, *_):
            seen[-1]["train_loss"] = output["loss"].item()

    seen, logger = [], lightning.pytorch.loggers.CSVLogger("run", "csv", "")
    options = {"log_every_n_steps": 2, "limit_val_batches": 0, "gradient_clip_val": 0.01}
    own_trainer(Measures(), logger=logger, max_steps=6, **options).fit(*parts(batch_size=2))
    for name in ("lr", "grad_norm"):
        assert curve("run", name) == [
            (s, pytest.approx(seen[s - 1][name], rel=1e-5)) for s in (2, 4, 6)
        ]
    assert curve("run", "train_loss") == [
        (s, pytest.approx((seen[s - 2]["train_loss"] + seen[s - 1]["train_loss"]) / 2))
        for s in (2, 4, 6)
    ]
    assert min(speed for _, speed in curve("run", "tokens_per_second")) > 0


def test_no_step_reads_a_number_back_from_the_device(monkeypatch):
    class Watches(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            steps.append(trainer.global_step)

    def counting(original):
        return lambda tensor: reads.update(steps[-1:]) or original(tensor)

    steps, reads = [], set()
    for name in ("item", "tolist", "__float__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
    logger = lightning.pytorch.loggers.CSVLogger("run")
    options = {"log_every_n_steps": 1, "limit_val_batches": 0}
    own_trainer(Watches(), logger=logger, max_steps=60, **options).fit(*parts(batch_size=2))
    assert reads == {49, 59}


@pytest.mark.slow
def test_several_loggers_go_on_where_a_resumed_job_does(train, signal_at):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(*JOB, "logger=csv", "out=straight")
    with signal_at(4):
        train(*JOB, "logger=[csv,tensorboard]", ok=False)
    with signal_at(9, None), pytest.raises(ZeroDivisionError):  # logs past its checkpoint
        train(*JOB)
    train(*JOB)
    board = events.EventAccumulator("run/tensorboard").Reload()
    assert [step for step, _ in curve("run", "train_loss")] == [3, 4, 6, 8, 9, 12]
    for name in ("train_loss", "lr", "grad_norm", "val_loss"):
        assert curve("run", name) == curve("straight", name)
        logged = [(event.step, pytest.approx(event.value)) for event in board.Scalars(name)]
        assert curve("run", name) == logged
    assert curve("run", "val_loss") == [
        (row["step"], pytest.approx(row["val_loss"])) for row in metrics("run")
    ]


def test_one_loggers_keys_need_no_name_and_it_can_be_switched_off(train, signal_at):
    with signal_at(4):
        assert (
            train(*JOB, "logger=csv", "logger.name=curves", ok=False).code == 128 + signal.SIGTERM
        )
    assert Run("run").config()["logger"]["name"] == "curves"
    before = Path("run/curves/metrics.csv").read_text()
    train(*JOB, "logger=null")
    assert Path("run/curves/metrics.csv").read_text() == before


@pytest.mark.slow
def test_each_job_is_its_own_wandb_run_and_a_resumed_one_keeps_it(monkeypatch):
    pytest.importorskip("wandb")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path("wandb-home").absolute()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    job = [
        "data=custom",
        "data.path=short.txt",
        *TINY["lstm"],
        "logger=wandb",
        "logger.offline=true",
    ]
    finish([*HELDOUT, "train", "--multirun", *job, "seed=0,1", "out=sweep"])
    with Run("sweep/1").updating() as record:
        record.status = "interrupted"
    finish([*HELDOUT, "train", "out=sweep/1", "resume=true", "trainer.max_steps=16"])
    first, second = (Run(f"sweep/{number}").record.id for number in (0, 1))
    found = [(path.parts[1], path.stem) for path in Path("sweep").glob("*/wandb/offline*/*.wandb")]
    assert first != second
    assert sorted(found) == [("0", f"run-{first}"), *[("1", f"run-{second}")] * 2]
