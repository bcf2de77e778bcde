"""`compare` pools as seeds only runs that were trained alike, and names what differs."""

import shutil
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from support import TINY_MIXTURE, own_trainer, parts, prose

import heldout
from heldout.runs.folder import Run

JOB = ["data.path=short.txt", "trainer.max_steps=4"]
NET = """
from heldout import LSTM
from .helpers import scale

class Net(LSTM):
    def forward(self, tokens, state=None):
        hidden, state = super().forward(tokens, state)
        return scale(hidden), state
"""


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(15))


@pytest.fixture
def write_code(monkeypatch):
    """Writes modules of the package `mine`, which the next job then imports anew."""

    def write(**sources):
        Path("mine").mkdir(exist_ok=True)
        for name, source in sources.items():
            Path("mine", f"{name}.py").write_text(source)
        for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
            del sys.modules[name]

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    write()


def groups():
    """What sets each group of runs apart, by the names of its members."""
    rows = heldout.compare("runs")["runs"]
    return {"".join(Path(each).name for each in row["members"]): row["settings"] for row in rows}


@pytest.mark.slow
def test_a_change_on_resuming_is_named_and_a_plain_resume_is_a_seed(train, signal_at):
    for seed, (name, change) in enumerate([("b", []), ("c", ["optimizer.lr=0.001"])], 1):
        with signal_at(1):
            train(*JOB, f"seed={seed}", f"out=runs/{name}", ok=False)
        train(*JOB, f"seed={seed}", f"out=runs/{name}", "resume=true", *change)
    train(*JOB, "out=runs/a")
    train(*JOB, "out=runs/d", "optimizer.lr=0.001")
    assert groups() == {
        "ab": {"optimizer.lr": 0.02},
        "c": {"optimizer.lr": 0.001, "resumed": "(step 2, optimizer.lr: 0.02 -> 0.001)"},
        "d": {"optimizer.lr": 0.001},
    }


def test_an_edit_to_a_file_that_a_net_imports_is_named(train, write_code):
    for seed, (name, factor) in enumerate([("a", 1), ("b", 1), ("c", 2)]):
        write_code(net=NET, helpers="from mine.deep import scale", unused=f"x = {seed}")
        write_code(deep=f"def scale(x):\n    return {factor} * x\n")
        train(*JOB, "model._target_=mine.net.Net", f"seed={seed}", f"out=runs/{name}", model="lstm")
    assert {name: set(keys) for name, keys in groups().items()} == {
        "ab": {"code", "code.mine.deep"},
        "c": {"code", "code.mine.deep"},
    }


def test_an_edit_to_a_callback_or_an_optimizer_is_named(train, write_code):
    overrides = ["+callbacks.x._target_=mine.watch.Own", "optimizer=sgd"]
    overrides += ["optimizer._target_=mine.descend.Own"]
    for seed, name in enumerate("ab"):
        write_code(
            watch=f"import lightning\nclass Own(lightning.Callback):\n    edit = {seed}\n",
            descend=f"import torch\nclass Own(torch.optim.SGD):\n    edit = {seed}\n",
        )
        train(*JOB, *overrides, f"seed={seed}", f"out=runs/{name}")
    assert set(groups()["a"]) == {"code", "code.mine.watch", "code.mine.descend"}


def test_what_only_one_run_has_is_named_unless_it_only_watches(train):
    train(*JOB, "out=runs/a")
    watching = ["+callbacks.x._target_=lightning.pytorch.callbacks.LearningRateMonitor"]
    train(*JOB, *watching, "logger=csv", "trainer.log_every_n_steps=1", "seed=1", "out=runs/b")
    train(*JOB, "++trainer.overfit_batches=2", "seed=2", "out=runs/c")
    assert groups() == {"ab": {}, "c": {"trainer.overfit_batches": 2}}


@pytest.mark.slow
def test_runs_from_other_starting_weights_are_told_apart(train, cli):
    for start_seed, names in [(0, "ab"), (1, "c")]:
        shutil.rmtree("start", ignore_errors=True)
        train(*JOB, f"seed={start_seed}", "out=start")
        for name in names:
            seed = f"seed={'abc'.index(name)}"
            train(*JOB, "init_from=start", seed, f"out=runs/{name}")
    assert {name: list(keys) for name, keys in groups().items()} == {
        "ab": ["start"],
        "c": ["start"],
    }


@pytest.mark.slow
def test_a_mixture_is_compared_by_the_values_that_its_nets_used(cli, train):
    untyped = [each for each in TINY_MIXTURE if not each.startswith("batch_size")]
    job = ["data=custom", *JOB, *untyped, "context_mixing=false", "out=runs/m"]
    assert cli("train", *job).code == 0
    train(*JOB, "batch_size=5", "optimizer.weight_decay=0.001", "out=runs/n")
    lstm, net = (Run(f"runs/m/members/{name}").config() for name in ("1-lstm", "2-transformer"))
    shown = groups()["m"]
    for key, used in {
        "batch_size": [each["batch_size"] for each in (lstm, net)],
        "optimizer.weight_decay": [each["optimizer"]["weight_decay"] for each in (lstm, net)],
    }.items():
        assert shown[key] == (used[0] if used[0] == used[1] else used)
    assert shown["model.head.pointer"] == [False, True]
    assert "auto" not in shown.values()


class Holds(lightning.Callback):
    def __init__(self, value):
        self.value = value


def with_nested_scheduler(module, gamma):
    def configure_optimizers():
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        inner = [torch.optim.lr_scheduler.ExponentialLR(optimizer, each) for each in (1, gamma)]
        return [optimizer], [torch.optim.lr_scheduler.SequentialLR(optimizer, inner, [1])]

    module.configure_optimizers = configure_optimizers


def test_under_ones_own_trainer_what_was_set_in_code_counts():
    for seed, (name, x) in enumerate([("a", 0.1), ("b", 0.1), ("c", 0.9)]):
        module, data = parts(seed=seed)
        with_nested_scheduler(module, x)
        module._rate, data.context = x, 8 if x > 0.5 else None
        module.network.net.requires_grad_(x < 0.5)
        if x > 0.5:
            module.load_state_dict(parts(seed=9)[0].state_dict())
        held = [x, Namespace(rate=np.float32(x), seed=seed), partial(max, x)]
        callbacks = [*map(Holds, held), EMAWeightAveraging(decay=x)]
        own_trainer(*callbacks, heldout.RunWriter(f"runs/{name}"), max_steps=1).fit(module, data)
    found = groups()
    assert found.keys() == {"ab", "c"}
    assert found["c"].keys() >= {
        *("callbacks.Holds.value", "callbacks.Holds-1.value", "callbacks.Holds-2.value"),
        *("callbacks.EMAWeightAveraging._kwargs", "scheduler._schedulers"),
        *("module._rate", "datamodule.context", "frozen", "start"),
    }


def test_what_a_lambda_in_a_partial_refers_to_counts():
    def decaying(gamma):
        return partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: gamma**step)

    for seed, (name, gamma) in enumerate([("a", 0.5), ("b", 0.5), ("c", 0.9)]):
        module, data = parts(seed=seed, scheduler=decaying(gamma))
        own_trainer(heldout.RunWriter(f"runs/{name}"), max_steps=1).fit(module, data)
    assert groups().keys() == {"ab", "c"}
