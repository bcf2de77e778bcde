"""Optimizers and schedulers, shipped and from a user's YAML file."""

import math
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import Timer
from support import ROOT, Hooks, losses, own_trainer, parts, prose, weight_gap

from heldout.runs.folder import Run

JOB = ["data.path=short.txt", "+callbacks.hooks._target_=support.Hooks", "trainer.max_steps=8"]
SCHEDULERS = "torch.optim.lr_scheduler"
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(12))  # 4 steps to an epoch


def mine(group, content):
    Path("mine", group).mkdir(parents=True, exist_ok=True)
    Path("mine", group, "mine.yaml").write_text(content)
    return ["--config-dir", "mine", f"{group}=mine"]


def learning_rates(scheduler, **optimizer):
    """Return those of two epochs of four steps."""
    trainer = own_trainer(
        hooks := Hooks(), max_epochs=2, limit_train_batches=4, limit_val_batches=0
    )
    trainer.fit(*parts(batch_size=2, optimizer=optimizer, scheduler=scheduler))
    return hooks.learning_rates


@pytest.mark.parametrize(
    ("kind", "factors"),
    [
        ("linear", [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("cosine", [0.5, *(math.cos(math.pi * step / 16) ** 2 for step in range(1, 8))]),
    ],
)
def test_the_shipped_schedules_by_hand(kind, factors):
    rates = learning_rates(kind, warmup_steps=1, decay_share=0.5, lr=0.1)
    assert rates == pytest.approx([0.1 * factor for factor in factors])


@pytest.mark.parametrize(
    ("content", "factors"),
    [
        ("_target_: {}.StepLR\nstep_size: 3\ngamma: 0.5\n", [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        ("_target_: {}.ExponentialLR\ngamma: 0.5\ninterval: epoch\n", [1] * 4 + [0.5] * 4),
        (
            "_target_: {}.PolynomialLR\ntotal_iters: total_steps\ninterval: epoch\n",
            [1] * 4 + [0.5] * 4,
        ),
        (
            "_target_: {}.PolynomialLR\n_partial_: true\ntotal_iters: total_steps\n",
            [1 - step / 8 for step in range(8)],
        ),
        (
            "_target_: {0}.SequentialLR\nmilestones: [2]\nschedulers:\n"
            "- {{_target_: {0}.ConstantLR, factor: 0.1}}\n"
            "- {{_target_: {0}.ExponentialLR, gamma: 0.5}}\n",
            [0.1, 0.1, *(0.5**step for step in range(6))],
        ),
    ],
)
def test_any_scheduler_comes_from_one_section(content, factors):
    rates = learning_rates(yaml.safe_load(content.format(SCHEDULERS)))
    assert rates == pytest.approx([0.02 * factor for factor in factors])


@pytest.mark.parametrize(
    ("group", "content"),
    [
        slow("scheduler", f"_target_: {SCHEDULERS}.OneCycleLR\nmax_lr: 0.03\n"),
        ("scheduler", f"_target_: {SCHEDULERS}.ReduceLROnPlateau\npatience: 0\nthreshold: 0.5\n"),
        slow("optimizer", "_target_: torch.optim.RMSprop\nlr: 0.003\nembedding_lr: 0.01\n"),
        ("optimizer", "_target_: torch.optim.LBFGS\nlr: 0.5\nmax_iter: 2\n"),
    ],
)
def test_any_class_learns_and_resumes_exactly(train, cli, signal_at, group, content):
    job = [*JOB, *mine(group, content), "trainer.val_check_interval=2"]
    train(*job, "out=straight", model="lstm")
    rates = Hooks.last.learning_rates
    with signal_at(4):
        assert train(*job, "out=run", model="lstm", ok=False).code == 128 + signal.SIGTERM
    assert cli("train", "out=run", "resume=true").code == 0
    assert weight_gap("run", "straight") == 0
    assert Hooks.last.learning_rates[-1] == rates[-1] != rates[0]
    assert losses("run")[-1][2] < losses("run")[0][2]


def test_sgd_takes_the_step_of_the_textbook():
    section = {"_target_": "torch.optim.SGD", "lr": 0.1, "other_lr": 0.3, "warmup_steps": 0}
    section |= {"embedding_lr": None}
    module, data = parts(batch_size=4, dropout=0.0, optimizer=section, scheduler="constant")
    before, hooks = parts(dropout=0.0)[0], Hooks()
    own_trainer(hooks, max_steps=1).fit(module, data)
    before._loss(hooks.batches[0], None)[0].backward()
    for old, new in zip(before.parameters(), module.parameters(), strict=True):
        torch.testing.assert_close(new, old - (0.1 if old.ndim == 2 else 0.3) * old.grad)


def test_the_manuals_callback_trains(train, monkeypatch):
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    code, command = page.split("\n## Callbacks\n")[1].split("```")[1:4:2]
    Path("freeze.py").write_text(code.removeprefix("python\n"))
    monkeypatch.syspath_prepend(Path.cwd())
    frozen = train(*command.split()[3:], "data.path=short.txt", "out=a")
    assert "Froze the embedding at step 8" in frozen.out


SIGN_DESCENT = """
import torch


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        loss = closure()
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.data.sub_(weight.grad.sign(), alpha=self.param_groups[0]["lr"])
        return loss
"""


def test_an_optimizer_of_ones_own_trains_from_its_yaml_file(train, monkeypatch):
    Path("sign_descent.py").write_text(SIGN_DESCENT)
    Path("mine/optimizer").mkdir(parents=True)
    Path("mine/optimizer/sign.yaml").write_text("_target_: sign_descent.SignDescent\nlr: 0.01\n")
    monkeypatch.syspath_prepend(Path.cwd())
    signed = train("--config-dir", "mine", "optimizer=sign", "data.path=short.txt", "out=b")
    assert "sign_descent" in Run("b").record.training.code_files
    assert losses("b")[-1][2] < losses("b")[0][2], signed.err


def test_regrouping_on_resuming_is_refused_before_it_is_saved(train, cli, signal_at):
    with signal_at(2):
        train(*JOB, "optimizer=sgd", "out=run", ok=False)
    assert cli("train", "out=run", "resume=true", "optimizer.other_lr=0.01").refused("is set")
    assert cli("train", "out=run", "resume=true").code == 0


@pytest.mark.parametrize(
    ("optimizer", "doubled"),
    [
        ("muon", ["optimizer.lr=0.04", "optimizer.embedding_lr=0.03", "optimizer.other_lr=0.04"]),
        slow("sgd", ["optimizer.lr=0.2"]),
    ],
)
def test_lr_scale_is_the_same_as_typing_every_learning_rate(train, signal_at, optimizer, doubled):
    job = [*JOB, f"optimizer={optimizer}"]
    train(*job, *doubled, "out=typed")
    with signal_at(3):
        train(*job, "lr_scale=2", "out=scaled", ok=False)
    train(*job, "out=scaled", "resume=true")
    assert weight_gap("typed", "scaled") == 0


def test_lr_scale_can_be_lowered_on_resuming(train, signal_at):
    job = [*JOB, "scheduler=constant", "optimizer.warmup_steps=0", "out=run"]
    with signal_at(3):
        train(*job, ok=False)
    train(*job, "resume=true", "lr_scale=0.5")
    assert Hooks.last.learning_rates == pytest.approx([0.01] * 4)


def test_with_max_time_as_the_only_typed_limit_the_learning_rate_decays(train, monkeypatch):
    monkeypatch.setattr(Timer, "time_elapsed", lambda *_: len(Hooks.last.learning_rates))
    train(*JOB[:2], "budget.steps=4500", "trainer.max_time=00:00:00:10", "optimizer.warmup_steps=0")
    assert Hooks.last.learning_rates == pytest.approx(
        [0.02 * min(1, (10 - s) / 7) for s in range(10)]
    )
