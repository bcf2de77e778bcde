"""An optimizer or a loss of the user's own, checked against the stock one and against torch."""

import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from support import ROOT, Hooks, losses, own_trainer, parts, prose, same_weights, weight_gap

import heldout
from heldout.own_optimizer import SHARED_KEYS
from heldout.runs.folder import Run

ADAMW = {"_target_": "torch.optim.AdamW"}
STOCK_SETTINGS = {"lr": 0.003, "betas": [0.9, 0.99], "eps": 1e-5, "weight_decay": 0.05}
MINE = """
import torch

class Learned(torch.nn.Module):
    def __init__(self, vocab_size, rate=0.5):
        super().__init__()
        self.rate, self.shift = rate, torch.nn.Parameter(torch.zeros(vocab_size))
        self.register_buffer("level", torch.ones(()))

    def forward(self, logits, targets):
        loss = torch.nn.functional.cross_entropy(logits + self.shift, targets)
        self.level = self.level.lerp(loss.detach(), self.rate)
        return loss / self.level

class Counting(torch.optim.Adam):
    steps = 0

    def step(self):
        self.steps += 1
        if self.steps % 3:
            super().step()

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]
"""


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(12))


def fitted(precision="32-true", plugins=None, **options):
    module, data = parts(**options)
    precision = {"plugins": plugins} if plugins else {"precision": precision}
    own_trainer(max_steps=3, limit_val_batches=0, **precision).fit(module, data)
    return module


def groups(module):
    found = module.trainer.optimizers[0].param_groups
    return [(each["initial_lr"], each.get("weight_decay")) for each in found]


def test_torchs_adamw_and_cross_entropy_give_the_stock_result():
    stock = fitted(optimizer="adamw")
    for options in [
        {"optimizer": {"kind": "muon"} | ADAMW},
        {"optimizer": ADAMW | STOCK_SETTINGS},
        {"optimizer": {"kind": "adamw", "matrices": torch.optim.AdamW}},
        {"optimizer": "adamw", "loss": torch.nn.CrossEntropyLoss()},
    ]:
        module = fitted(**options)
        assert groups(module) == groups(stock)
        torch.testing.assert_close(module.state_dict(), stock.state_dict())


def test_only_a_section_of_its_own_moves_the_other_groups_with_lr():
    added = parts(optimizer={"kind": "adamw", "lr": 0.0003} | ADAMW)[0].hparams.optimizer
    own = parts(optimizer=partial(torch.optim.AdamW, lr=0.0003))[0].hparams.optimizer
    keys = "embedding_lr", "other_lr", "embedding_weight_decay"
    assert [added[key] for key in keys] == [0.015, 0.02, 0.3]
    assert [own[key] for key in keys] == [0.0015, 0.002, 0.06]  # torch's own decay is 0.01


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, [(0.5, 0.1)]), ({"other_lr": 0.2}, [(0.5, 0.1), (0.5, 0.1), (0.2, 0.1)])],
)
def test_a_class_without_betas_gets_only_the_groups_that_its_section_sets(keys, expected):
    section = {"_target_": "torch.optim.RMSprop", "lr": 0.5, "weight_decay": 0.1}
    assert groups(fitted(optimizer=section | keys)) == expected


class ThreeBetas(torch.optim.AdamW):
    def __init__(self, params, lr=1e-4, betas=(0.8, 0.9, 0.99), eps=1e-15):
        first, second, _ = betas
        super().__init__(params, lr, (first, second), eps)


@pytest.mark.parametrize(
    ("matrices", "expected"),
    [
        (torch.optim.Adafactor, {"eps": (None, 1e-3), "weight_decay": 0.05}),
        (ThreeBetas, {"betas": (0.8, 0.9), "eps": 1e-5}),
    ],
)
def test_a_stock_value_replaces_only_a_default_of_its_shape(matrices, expected):
    [optimizer] = fitted(optimizer={"matrices": matrices}).trainer.optimizers
    assert expected.items() <= optimizer.matrices.defaults.items()


@pytest.mark.slow
def test_a_run_states_what_heldout_chose_for_a_class(train):
    job = "data.path=short.txt", "budget.steps=1"
    said = train(*job, f"+optimizer.matrices._target_={__name__}.ThreeBetas", "out=run").err
    for text in said, Path("run/config.yaml").read_text():
        assert "eps=1e-05 (not 1e-15)" in text
        assert "betas=" not in text

    Path("own/optimizer").mkdir(parents=True)
    Path("own/optimizer/mine.yaml").write_text(yaml.safe_dump(ADAMW | STOCK_SETTINGS))
    said = train(*job, "--config-dir", "own", "optimizer=mine", "out=kin").err
    assert "optimizer.embedding_lr=0.015" in said


class NoClosure(torch.optim.SGD):
    def step(self):
        super().step()


class IgnoresClosure(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


class NeedsClosure(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


def float16():
    """Lightning takes bfloat16 in place of float16 on a CPU, unless it is given the plugin."""
    from lightning.pytorch.plugins import MixedPrecision

    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8))


@pytest.mark.parametrize(
    "precision",
    ["32-true", *(pytest.param(e, marks=pytest.mark.slow) for e in ("bf16-mixed", "16"))],
)
@pytest.mark.parametrize("only_matrices", [False, True])
def test_a_step_need_not_take_a_closure(precision, only_matrices):
    def fit(optimizer):
        section = {"matrices": optimizer} if only_matrices else partial(optimizer, lr=0.1)
        return fitted(precision, float16() if precision == "16" else None, optimizer=section)

    expected = fit(torch.optim.SGD)
    assert not same_weights(expected, parts()[0])
    assert all(same_weights(fit(e), expected) for e in (NoClosure, IgnoresClosure, NeedsClosure))


def test_an_optimizer_that_passes_its_closure_on_can_call_it_again():
    class Passing(torch.optim.LBFGS):
        def step(self, **options):
            return super().step(**options)

    fits = [fitted(optimizer=partial(e, max_iter=2)) for e in (Passing, torch.optim.LBFGS)]
    assert same_weights(*fits)


def test_the_loss_is_trained_on_and_cross_entropy_is_reported():
    class Doubled(torch.nn.Module):
        def forward(self, logits, targets):
            return 2 * F.cross_entropy(logits, targets) + 7

    doubled = fitted(optimizer=partial(torch.optim.SGD, lr=0.01), loss=Doubled)
    plain = fitted(optimizer=partial(torch.optim.SGD, lr=0.01), lr_scale=2)
    torch.testing.assert_close(doubled.state_dict(), plain.state_dict())
    reported = [each.trainer.callback_metrics["train_loss"] for each in (doubled, plain)]
    torch.testing.assert_close(*reported)


def test_a_loss_has_to_give_one_number():
    with pytest.raises(heldout.HeldoutError, match="one number"):
        fitted(loss=partial(torch.nn.CrossEntropyLoss, reduction="none"))


@pytest.mark.parametrize(
    ("loss", "cause"),
    [("MSELoss", "size of tensor"), ("CrossEntropyLoss +loss.reduction=none", "one number")],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_loss_that_fails_is_refused_before_training(train, loss, cause):
    job = f"+loss._target_=torch.nn.{loss}".split()
    assert train(*job, "data.path=short.txt", "out=run", ok=False).refused(cause)
    assert not Path("run").exists()


def test_a_checkpoint_rebuilds_a_class_and_asks_for_an_instance_again():
    fitted(loss=partial(torch.nn.CrossEntropyLoss, label_smoothing=0.1)).trainer.save_checkpoint(
        "a"
    )
    assert heldout.LanguageModule.load_from_checkpoint("a").own_loss.label_smoothing == 0.1
    fitted(loss=torch.nn.CrossEntropyLoss()).trainer.save_checkpoint("b")
    with pytest.raises(heldout.HeldoutError, match="loss="):
        own_trainer(max_steps=4).fit(heldout.LanguageModule.load_from_checkpoint("b"), parts()[1])


def test_a_checkpoint_with_one_group_keeps_it():
    keys = "embedding_lr", "other_lr", "embedding_weight_decay"
    fitted(optimizer=ADAMW | dict.fromkeys(keys)).trainer.save_checkpoint("a")
    module, data = parts(optimizer=ADAMW)
    own_trainer(Hooks(), max_steps=4, limit_val_batches=0).fit(module, data, ckpt_path="a")
    assert groups(module) == [(0.001, 0.01)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, [(0.01, 0.5)]), ({"other_lr": 0.03}, [(0.01, 0.5), (0.01, 0.5), (0.03, 0.5)])],
)
def test_a_released_config_trains_with_the_groups_that_it_had(cli, monkeypatch, keys, expected):
    config = yaml.safe_load((ROOT / "tests/released/v2/lstm/config.yaml").read_text())
    shared = {key: config["optimizer"][key] for key in SHARED_KEYS}
    config["optimizer"] = shared | ADAMW | {"lr": 0.01, "weight_decay": 0.5} | keys
    Path("config.yaml").write_text(yaml.safe_dump(config))
    seen = []
    monkeypatch.setattr(heldout.LanguageModule, "on_train_end", lambda m: seen.extend(groups(m)))
    result = cli("train", "-cp", ".", "-cn", "config", "data.path=short.txt", "out=again")
    assert result.code == 0, result.err
    assert seen == expected


@pytest.mark.slow
def test_their_code_and_state_are_kept_and_count_as_a_change(train, cli, signal_at, monkeypatch):
    def write(text):
        Path("my_parts.py").write_text(text)
        monkeypatch.delitem(sys.modules, "my_parts", raising=False)

    write(MINE)
    job = ["+loss._target_=my_parts.Learned", "+optimizer.matrices._target_=my_parts.Counting"]
    job += ["+optimizer.matrices.lr=0.004", "data.path=short.txt"]
    train(*job, "out=straight")
    with signal_at(4):
        assert train(*job, "out=run", ok=False).code == 128 + signal.SIGTERM
    assert Path("run/code/my_parts.py").read_text() == MINE
    saved = torch.load(Run("run").checkpoint)["state_dict"]
    assert saved["own_loss.shift"].abs().min() > 0

    again = "train", "out=run", "resume=true"
    assert cli(*again, "+loss.rate=0.1").refused("loss.rate")
    assert cli(*again, "optimizer.matrices._target_=torch.optim.Adam").refused("matrices")
    write(MINE.replace("% 3", "% 2"))
    assert cli(*again).refused("trust_code=true")
    assert cli(*again, "trust_code=true").code == 0
    assert weight_gap("run", "straight") == 0
    assert losses("run") == losses("straight")
    assert cli("eval", "run").code == 0  # the model needs none of that code

    train(*job, "seed=1", "out=edited")
    codes = [Run(each).record.training.code for each in ("straight", "run", "edited")]
    assert codes[0] == codes[1] != codes[2]
