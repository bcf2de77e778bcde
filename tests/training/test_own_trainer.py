"""The public classes under a Trainer that the user builds."""

import json
import time
from itertools import pairwise
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    WeightAveraging,
)
from support import Hooks, losses, own_trainer, parts, prose, same_weights

import heldout
from heldout.runs.folder import Run
from heldout.training import schedules


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(15))  # 4 steps of 6 sequences to an epoch


class SavesEverywhere(lightning.Callback):
    """A checkpoint in each hook from which a user might save one."""

    def __init__(self):
        self.paths = []

    def save(self, trainer, *_, **__):
        if not trainer.sanity_checking:
            self.paths.append(f"{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1])

    on_train_epoch_start = on_train_batch_start = on_train_batch_end = save
    on_validation_start = on_validation_end = on_train_epoch_end = save


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 6, "val_check_interval": 6, "check_val_every_n_epoch": None},
        pytest.param({"max_epochs": 2, "limit_train_batches": 5}, marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_from_any_hook_resumes_to_the_same_end(options):
    def fit(*callbacks, path=None):
        module, data = parts(heldout.LSTM, batch_size=3, optimizer={"average": 0.8})
        hooks = Hooks()
        trainer = own_trainer(hooks, *callbacks, accumulate_grad_batches=2, **options)
        trainer.fit(module, data, ckpt_path=path)
        return module, trainer.global_step, hooks.calls

    saver = SavesEverywhere()
    unbroken, steps, calls = fit(saver)
    # These steps have a start, a validation, an epoch's end and the end. Others repeat them.
    for path in [path for path in saver.paths if torch.load(path)["global_step"] in (0, 3, 4, 6)]:
        module, step, later = fit(path=path)
        assert (step, same_weights(module, unbroken)) == (steps, True), path
        if torch.load(path)["global_step"] < steps:  # else Lightning has nothing left to do
            earlier = torch.load(path)["callbacks"]["Hooks"]["calls"]
            repeated = earlier[-1:] == later[:1] and later[0][0] == "start"  # saved in that hook
            assert earlier + later[repeated:] == calls, path


def test_lightning_has_no_complaint_about_the_module_or_the_data(recwarn):
    own_trainer(max_epochs=1).fit(*parts())
    said = [str(each.message) for each in recwarn if issubclass(each.category, UserWarning)]
    assert [each for each in said if "`srun` command" not in each] == []  # where SLURM is installed


def test_training_that_a_callback_stopped_in_mid_epoch_resumes_there():
    class Stop(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 5

    unbroken, data = parts()
    own_trainer(max_epochs=3).fit(unbroken, data)
    trainer = own_trainer(Stop(), max_epochs=3)
    trainer.fit(*parts())
    trainer.save_checkpoint("stopped.ckpt")
    module = heldout.LanguageModule.load_from_checkpoint("stopped.ckpt")
    trainer = own_trainer(max_epochs=3)
    trainer.fit(module, data, ckpt_path="stopped.ckpt")
    assert trainer.global_step == 12
    assert same_weights(module, unbroken)


def test_a_second_fit_goes_on_learning_from_other_batches():
    module, data = parts()
    found, hooks = [], [Hooks(), Hooks()]
    for each in hooks:
        trainer = own_trainer(each, max_epochs=3)
        trainer.fit(module, data)
        found.append(trainer.callback_metrics["val_loss"].item())
    trainer.fit_loop.max_epochs = 8
    trainer.fit(module, data)
    assert trainer.global_step == 32
    assert found[0] > found[1] + 0.1 > trainer.callback_metrics["val_loss"].item() + 0.2
    assert not torch.equal(hooks[0].batches[0], hooks[1].batches[0])


def test_a_finished_checkpoint_learns_on_under_a_later_limit():
    trainer = own_trainer(max_steps=6)
    trainer.fit(*parts())
    trainer.save_checkpoint("end.ckpt")
    hooks = Hooks()
    own_trainer(hooks, max_steps=12).fit(*parts(), ckpt_path="end.ckpt")
    assert hooks.learning_rates == pytest.approx(
        [0.02 * min((step + 1) / 11, (12 - step) / 8.4) for step in range(6, 12)]
    )


@pytest.mark.parametrize(
    ("seconds", "limits"),
    [(20, {}), (20, {"max_steps": 4500}), (20, {"max_epochs": 6}), (25, {"max_steps": 20})],
)
def test_the_learning_rate_decays_towards_the_limit_that_comes_first(monkeypatch, seconds, limits):
    hooks = Hooks()
    monkeypatch.setattr(time, "monotonic", lambda: len(hooks.learning_rates))  # a second a step
    trainer = own_trainer(hooks, max_time={"seconds": seconds}, limit_val_batches=0, **limits)
    trainer.fit(*parts(optimizer={"warmup_steps": 0}))
    assert hooks.learning_rates == pytest.approx([0.02 * min(1, (20 - s) / 14) for s in range(20)])


def test_a_distant_time_limit_changes_nothing_and_the_ranks_seldom_compare_clocks():
    def rates(clock):
        length = schedules.FitLength(1000, 10, clock)
        sections = module.hparams.optimizer, {"kind": "cosine"}
        [factor, *_] = schedules.make_schedule(
            module.network, length, *sections
        ).scheduler.lr_lambdas
        return [factor(step) for step in range(1000)]

    (module, _), readings = parts(), []
    assert rates(lambda: readings.append(1) or (9, 100)) == rates(None)  # after a slow start
    assert len(readings) < 120


def test_accumulation_goes_with_a_validation_interval_that_splits_a_step():
    whole, data = parts(dropout=0.0)
    own_trainer(max_steps=8).fit(whole, data)
    module, data = parts(batch_size=3, dropout=0.0)
    writer = heldout.RunWriter("run")
    own_trainer(writer, max_steps=8, accumulate_grad_batches=2, val_check_interval=3).fit(
        module, data
    )
    torch.testing.assert_close(module.state_dict(), whole.state_dict(), atol=1e-4, rtol=0)
    assert [step for step, *_ in losses("run")] == [1, 3, 5, 7, 8]


def test_the_lstm_keeps_its_state_when_a_callback_changes_the_accumulation(monkeypatch):
    calls, loss = [], heldout.LanguageModule._loss

    def spy(self, tokens, state):
        calls.append((state, result := loss(self, tokens, state)))
        return result

    monkeypatch.setattr(heldout.LanguageModule, "_loss", spy)
    own_trainer(GradientAccumulationScheduler({0: 2}), max_epochs=1).fit(*parts(heldout.LSTM))
    assert len(calls) == 4
    for (_, before), (given, _) in pairwise(calls):
        torch.testing.assert_close(given, before[2], atol=0, rtol=0)


def test_a_replaced_optimizer_is_the_one_used_and_recorded():
    class Frozen(heldout.LanguageModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    start, data = parts()
    module = Frozen(parts()[0].network, data.tokenizer)
    own_trainer(heldout.RunWriter("run"), max_steps=3).fit(module, data)
    assert same_weights(module, start)
    recorded = Run("run").config()["optimizer"]
    assert (recorded["_target_"], recorded["lr"]) == ("torch.optim.sgd.SGD", 0.0)


def test_sampling_in_a_callback_leaves_training_as_it_was():
    class Samples(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            model = heldout.Model(module.model)
            model.evaluate("the" + model.generate("the", tokens=3))

    (quiet, data), (sampled, _) = parts(), parts()
    own_trainer(max_steps=4).fit(quiet, data)
    own_trainer(Samples(), max_steps=4).fit(sampled, data)
    assert same_weights(quiet, sampled)


@pytest.mark.parametrize("net", [heldout.Transformer, heldout.LSTM])
def test_a_checkpoint_loads_alone_and_testing_it_is_recorded(net, own_cache, caplog):
    module, data = parts(net, optimizer={"average": 0.5}, window=12, stride=4)
    saver = ModelCheckpoint("saved", monitor="val_loss", save_weights_only=True)
    trainer = own_trainer(saver, max_epochs=2)
    trainer.validate(module, data, verbose=False)  # under inference mode, which must not linger
    trainer.fit(module, data)
    assert Path(saver.best_model_path).name == "epoch=1-step=8.ckpt"
    loaded = heldout.LanguageModule.load_from_checkpoint(saver.best_model_path)
    [metrics] = own_trainer().test(loaded, data, verbose=False)
    expected = heldout.Model(module.model).evaluate(data.corpus.splits["test"].read())
    assert metrics == pytest.approx(
        {"test_loss": expected["loss"], "test_perplexity": expected["perplexity"]}, rel=1e-6
    )
    [ledger] = own_cache.glob("test-looks/*.json")
    assert (ledger.stem, len(json.loads(ledger.read_text()))) == (
        expected["protocol"]["text_sha256"],
        1,
    )


def test_a_checkpoint_imports_no_code_unasked():
    trainer = own_trainer(max_steps=1)
    trainer.fit(*parts())
    trainer.save_checkpoint("a.ckpt")
    for section, key in [("network", "class"), ("optimizer", "_target_")]:
        checkpoint = torch.load("a.ckpt")
        checkpoint["hyper_parameters"][section][key] = "strangers.Code"
        torch.save(checkpoint, "b.ckpt")
        with pytest.raises(heldout.HeldoutError, match="trust_code=True"):
            heldout.LanguageModule.load_from_checkpoint("b.ckpt")


def test_what_would_give_a_wrong_result_is_refused():
    module, data = parts()
    Path("other.txt").write_text(prose(15).upper())
    other = heldout.TextDataModule({"path": "other.txt"})
    with pytest.raises(heldout.HeldoutError, match="different tokenizers"):
        own_trainer(max_steps=1).fit(module, other)
    with pytest.raises(heldout.HeldoutError, match="float32 weights"):
        own_trainer(max_steps=1, precision="bf16-true").fit(module, data)
    same = heldout.TextDataModule({"path": "other.txt"}, module.tokenizer, batch_size=2)
    own_trainer(max_steps=1).fit(module, same)
    with pytest.raises(heldout.HeldoutError, match="no test split"):
        own_trainer().test(module, same)


def test_a_written_run_is_an_ordinary_one(cli):
    for seed in (0, 1):
        module, data = parts(seed=seed)
        writer = heldout.RunWriter(f"runs/{seed}")
        own_trainer(writer, max_steps=10, default_root_dir=f"runs/{seed}", logger=True).fit(
            module, data
        )
    assert [step for step, *_ in losses("runs/1")] == [4, 8, 10]
    found = cli("eval", "runs/1", "--json").json()["loss"]
    assert found == pytest.approx(min(loss for *_, loss in losses("runs/1")), abs=1e-6)
    assert cli("eval", "runs/1", "--split", "test").code == 0
    assert [row["seeds"] for row in heldout.compare("runs")["runs"]] == [[0, 1]]
    assert cli("report", "runs").code == 0
    with pytest.raises(heldout.HeldoutError, match="never overwritten"):
        own_trainer(writer, max_steps=1).fit(*parts())


def test_a_written_run_holds_the_weights_that_were_validated(cli):
    own_trainer(WeightAveraging(), heldout.RunWriter("run"), max_epochs=3).fit(*parts())
    assert cli("eval", "run", "--json").json()["loss"] == pytest.approx(
        min(loss for *_, loss in losses("run")), abs=1e-6
    )


def test_a_written_run_resumes_after_a_crash():
    class Crash(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            assert trainer.global_step != 9 or Path("crashed").exists()

    def fit(folder, path=None):
        saver = ModelCheckpoint(f"saved/{folder}", every_n_train_steps=6)
        own_trainer(Crash(), saver, heldout.RunWriter(folder), max_epochs=3).fit(
            *parts(), ckpt_path=path
        )

    with pytest.raises(AssertionError):
        fit("runs/broken")
    assert Run("runs/broken").record.status == "failed"
    with pytest.raises(heldout.HeldoutError, match="ckpt_path"):
        fit("runs/broken")
    Path("crashed").touch()
    fit("runs/broken", "saved/runs/broken/epoch=1-step=6.ckpt")
    fit("runs/straight")
    assert losses("runs/broken") == losses("runs/straight")
    assert Run("runs/broken").record.training.resumes == []


class OnPlateau(heldout.LanguageModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class AddsNoise(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        batch.tokens[torch.rand(batch.tokens.shape) < 0.2] = 0


@pytest.mark.parametrize(
    ("kind", "callback"),
    [
        (OnPlateau, lightning.Callback),
        (heldout.LanguageModule, AddsNoise),
        (heldout.LanguageModule, lambda: GradientAccumulationScheduler({1: 2})),
        (heldout.LanguageModule, lambda: EarlyStopping("train_loss", patience=9)),
    ],
)
def test_what_lightning_forgets_on_resuming_is_remembered(kind, callback):
    class Saver(SavesEverywhere):
        on_train_epoch_start = on_train_batch_start = on_validation_start = lambda *_: None
        on_validation_end = on_train_epoch_start

    def fit(*callbacks, path=None):
        plain, data = parts()
        module = kind(plain.network, data.tokenizer)
        torch.manual_seed(len(path or ""))
        options = {"max_epochs": 4, "limit_train_batches": 2}
        own_trainer(callback(), *callbacks, **options).fit(module, data, ckpt_path=path)
        return module

    saver = Saver()
    unbroken = fit(saver)
    paths = saver.paths[1:7]  # from the first epoch's last batch to the third one's first
    assert [path for path in paths if not same_weights(fit(path=path), unbroken)] == []


def test_a_subclass_may_have_its_own_step_and_hyperparameters():
    class Own(heldout.LanguageModule):
        def __init__(self, network, tokenizer, optimizer=None, scale=1):
            super().__init__(network, tokenizer, {"lr": np.float64(0.02) * scale}, np.int64(1))
            self.save_hyperparameters("optimizer")

        def training_step(self, batch):
            hidden, _ = self.network.net(batch.tokens[:, :-1])
            return -self.network.head(hidden.flatten(0, 1), batch.tokens[:, 1:].flatten()).mean()

    plain, data = parts()
    trainer = own_trainer(heldout.RunWriter("run"), max_epochs=3)
    trainer.fit(Own(plain.network, data.tokenizer), data)
    trainer.save_checkpoint("own.ckpt")
    assert losses("run")[-1][2] < losses("run")[0][2]
    assert Own.load_from_checkpoint("own.ckpt").steps_done == 12


def test_going_on_with_other_text_chooses_the_best_model_anew():
    module, data = parts()
    trainer = own_trainer(heldout.RunWriter("first"), max_epochs=6)
    trainer.fit(module, data)
    trainer.save_checkpoint("first.ckpt")
    Path("other.txt").write_text(prose(15).upper())
    other = heldout.TextDataModule({"path": "other.txt"}, module.tokenizer, batch_size=6)
    writer = heldout.RunWriter("second")
    own_trainer(writer, max_epochs=8).fit(module, other, ckpt_path="first.ckpt")
    assert losses("second")[0][0] > 24
    assert Run("second").summary()["validation"]["loss"] == min(row[2] for row in losses("second"))
    assert "text.train" in Run("second").record.training.resumes[0].changes
