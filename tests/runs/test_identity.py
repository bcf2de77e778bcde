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
from support import own_trainer, parts, prose

import heldout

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


@pytest.mark.parametrize(
    ("base", "overrides"),
    [
        ("lightning.Callback", ["+callbacks.x._target_=mine.own.Own"]),
        ("torch.optim.SGD", ["optimizer=sgd", "optimizer._target_=mine.own.Own"]),
    ],
)
def test_an_edit_to_a_callback_or_an_optimizer_is_named(train, write_code, base, overrides):
    for seed, name in enumerate("ab"):
        write_code(own=f"import lightning, torch\nclass Own({base}):\n    edit = {seed}\n")
        train(*JOB, *overrides, f"seed={seed}", f"out=runs/{name}")
    assert set(groups()["a"]) == {"code", "code.mine.own"}


def test_what_only_one_run_has_is_named_unless_it_only_watches(train):
    train(*JOB, "out=runs/a")
    watching = ["+callbacks.x._target_=lightning.pytorch.callbacks.LearningRateMonitor"]
    train(*JOB, *watching, "logger=csv", "trainer.log_every_n_steps=1", "seed=1", "out=runs/b")
    train(*JOB, "++trainer.overfit_batches=2", "seed=2", "out=runs/c")
    assert groups() == {"ab": {}, "c": {"trainer.overfit_batches": 2}}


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


class Holds(lightning.Callback):
    def __init__(self, value):
        self.value = value


def with_nested_scheduler(module, gamma):
    def configure_optimizers():
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        inner = [torch.optim.lr_scheduler.ExponentialLR(optimizer, each) for each in (1, gamma)]
        return [optimizer], [torch.optim.lr_scheduler.SequentialLR(optimizer, inner, [1])]

    module.configure_optimizers = configure_optimizers


# Each changes a module, or returns a callback, in a way that depends on `x`.
@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda module, x: Holds(x), "callbacks.Holds.value"),
        (
            lambda module, x: Holds(Namespace(rate=np.float32(x), seed=module.seed)),
            "callbacks.Holds.value",
        ),
        (lambda module, x: Holds(partial(max, x)), "callbacks.Holds.value"),
        (lambda module, x: EMAWeightAveraging(decay=x), "callbacks.EMAWeightAveraging._kwargs"),
        (with_nested_scheduler, "scheduler._schedulers"),
        (lambda module, x: setattr(module, "_rate", x), "module._rate"),
        (lambda module, x: module.network.net.requires_grad_(x < 0.5), "frozen"),
        (
            lambda module, x: x > 0.5 and module.load_state_dict(parts(seed=9)[0].state_dict()),
            "start",
        ),
    ],
)
def test_under_ones_own_trainer_what_was_set_in_code_counts(change, key):
    for seed, (name, x) in enumerate([("a", 0.1), ("b", 0.1), ("c", 0.9)]):
        module, data = parts(seed=seed)
        added = [each for each in [change(module, x)] if isinstance(each, lightning.Callback)]
        own_trainer(*added, heldout.RunWriter(f"runs/{name}"), max_steps=1).fit(module, data)
    assert groups().keys() == {"ab", "c"}
    assert key in groups()["c"]
