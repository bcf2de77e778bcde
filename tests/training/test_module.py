"""`LanguageModule` and `TextDataModule` behave as a Lightning user expects."""

import io
import math
import re
from functools import partial
from pathlib import Path

import hydra
import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from support import ROOT, Hooks, losses, own_trainer, parts, prose, same_weights, shaken
from torch.utils.data import DataLoader, TensorDataset

import heldout

NETS = [heldout.Transformer, heldout.LSTM]
HOOKS = [
    *(name for name in vars(ModelHooks) if re.match(r"on_(?!.*(model|predict))", name)),
    *("setup", "teardown", "configure_callbacks", "validation_step", "test_step"),
    *("on_save_checkpoint", "on_load_checkpoint"),
]


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(30))


def exact_loss(module, data, split="validation"):
    return heldout.Model(module.model).evaluate(data.corpus.splits[split].read())["loss"]


def rows_of(tokens, length=17):
    return torch.tensor(tokens[: len(tokens) // length * length]).long().view(-1, length)


def loss_by_hand(module, rows):
    log_probs = module.eval()(rows[:, :-1])
    return -log_probs.gather(2, rows[:, 1:, None]).mean().item()


@pytest.mark.parametrize("net", NETS)
def test_forward_gives_the_distribution_that_scoring_uses(net):
    module, data = parts(net)
    shaken(module)
    tokens = [data.tokenizer.start_id, *data.tokenizer.encode("the fox\n")]
    assert module.eval()(torch.tensor([tokens])).exp().sum(-1).flatten().tolist() == pytest.approx(
        [1] * len(tokens), abs=1e-5
    )
    expected = heldout.Model(module.model).evaluate("the fox\n")["loss"]
    assert loss_by_hand(module, torch.tensor([tokens]).long()) == pytest.approx(expected, abs=1e-5)


def test_predict_takes_the_datamodule_or_tensors():
    module, data = parts()
    log_probs = torch.cat(own_trainer().predict(shaken(module), data))
    [row] = heldout.Model(module.model).score(data.corpus.splits["validation"].read())
    assert (len(log_probs), -log_probs.sum()) == (row["tokens"], pytest.approx(row["nats"]))
    rows = rows_of(data.corpus.validation, 8)
    predicted = own_trainer().predict(module, DataLoader(TensorDataset(rows), batch_size=4))
    torch.testing.assert_close(torch.cat(predicted), module.eval()(rows))


@pytest.mark.parametrize(
    ("net", "dataset"),
    [
        (heldout.Transformer, lambda t: t),
        (heldout.LSTM, TensorDataset),
        (heldout.Transformer, lambda t: TensorDataset(t[:, :-1], t[:, 1:])),
    ],
)
def test_fit_takes_plain_loaders_of_token_ids(net, dataset):
    module, data = parts(net)
    train, validation = rows_of(data.corpus.train), rows_of(data.corpus.validation)
    before, trainer = loss_by_hand(module, validation), own_trainer(max_epochs=2)
    loaders = DataLoader(dataset(train), 8, shuffle=True), DataLoader(dataset(validation), 4)
    trainer.fit(module.train(), *loaders)
    after = loss_by_hand(module, validation)
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(after, abs=1e-5)
    assert after < before - 0.3


def test_fit_takes_a_loader_with_no_length():
    module, data = parts()
    trainer = own_trainer(max_steps=3, limit_val_batches=0)
    trainer.fit(module, (batch for batch in rows_of(data.corpus.train).split(4)))
    assert module.steps_done == 3


@pytest.mark.parametrize("batch", [torch.rand(2, 5), [torch.arange(6).view(2, 3)] * 2])
def test_a_batch_that_is_not_a_text_is_refused(batch):
    with pytest.raises(heldout.HeldoutError, match="tensor of token ids"):
        own_trainer(max_steps=1, limit_val_batches=0).fit(parts()[0], DataLoader([batch], None))


def test_the_loaders_can_be_iterated_without_a_trainer_and_after_one():
    module, data = parts()
    for context in (64, 16):
        loader = data.train_dataloader()
        first, second = ([batch.tokens for batch in loader] for _ in range(2))
        assert len(first) == len(second) == len(data.corpus.train) // (6 * context)
        assert first[0].shape == (6, context + 1)
        assert not torch.equal(first[0], second[0])
        assert len(list(data.val_dataloader())) > 0 < len(list(data.test_dataloader()))
        own_trainer(max_steps=3).fit(module, data)


@pytest.mark.parametrize("net", NETS)
def test_the_loaders_give_the_exact_loss_when_they_are_passed_alone(net):
    (module, data), trainer = parts(net), own_trainer(max_epochs=1)
    trainer.fit(module, data.train_dataloader(), data.val_dataloader())
    found = trainer.callback_metrics["val_loss"].item()
    assert found == pytest.approx(exact_loss(module, data), abs=1e-6)


def test_the_learning_rate_finder_leaves_the_weights_and_sets_the_learning_rate():
    (module, data), hooks = parts(), Hooks()
    trainer = own_trainer(hooks, heldout.RunWriter("run"), max_steps=20)
    suggestion = Tuner(trainer).lr_find(module, datamodule=data).suggestion()
    assert same_weights(module, parts()[0])
    trainer.fit(module, data)
    assert max(hooks.learning_rates) == pytest.approx(suggestion, rel=0.3)
    keys = dict.fromkeys(["lr", "embedding_lr", "other_lr"], suggestion)
    typed, _ = parts(optimizer=keys)
    own_trainer(max_steps=20).fit(typed, data)
    assert same_weights(module, typed)
    assert losses("run")[-1][0] == 20


def plain_optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
    optimizer.step(closure=optimizer_closure)


def test_hooks_that_are_overridden_without_super_change_no_result():
    def fit_and_test(kind, name):
        plain, data = parts(heldout.LSTM)
        module = kind(plain.network, data.tokenizer, {"average": 0.5})
        trainer = own_trainer(heldout.RunWriter(name), max_steps=4, val_check_interval=2)
        trainer.fit(module, data)
        logged = trainer.callback_metrics["val_perplexity"].item()
        assert logged == pytest.approx(math.exp(exact_loss(module, data)), rel=1e-5)
        trainer.save_checkpoint(f"{name}.ckpt", weights_only=True)
        [tested] = trainer.test(module, data, verbose=False)
        assert tested["test_loss"] == pytest.approx(exact_loss(module, data, "test"), abs=1e-5)
        return losses(name), kind.load_from_checkpoint(f"{name}.ckpt").steps_done

    overrides = dict.fromkeys(HOOKS, lambda *_, **__: None)
    mixin = type("Mixin", (), overrides | {"optimizer_step": plain_optimizer_step})
    subclass = type("Own", (mixin, heldout.LanguageModule), {})
    assert fit_and_test(subclass, "own") == fit_and_test(heldout.LanguageModule, "plain")


def test_an_override_that_calls_super_scores_each_token_once():
    class Own(heldout.LanguageModule):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("mine", 1.0, batch_size=1)

    plain, data = parts()
    [found] = own_trainer().validate(Own(plain.network, data.tokenizer), data, verbose=False)
    assert (found["val_tokens"], found["mine"]) == (len(data.corpus.validation), 1)


def test_the_learning_rate_finder_works_as_a_callback_and_a_subclass_keeps_its_attribute():
    (module, data), finder = parts(), LearningRateFinder(num_training_steps=25)
    own_trainer(finder, max_steps=12).fit(module, data)
    keys = dict.fromkeys(["lr", "embedding_lr", "other_lr"], finder.optimal_lr.suggestion())
    typed, _ = parts(optimizer=keys)
    typed.learning_rate = 0.5  # as a subclass's constructor might set it, for its own use
    own_trainer(max_steps=12).fit(typed, data)
    assert same_weights(module, typed)


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_subclass_adds_its_own_callbacks_and_reads_val_loss_in_its_hook(calls_super):
    class Own(heldout.LanguageModule):
        def configure_callbacks(self):
            return [*super().configure_callbacks(), hooks] if calls_super else hooks

        def on_validation_epoch_end(self):
            self.seen = self.trainer.callback_metrics["val_loss"].item()

    (plain, data), hooks = parts(), Hooks()
    module = Own(plain.network, data.tokenizer)
    own_trainer(max_steps=2, val_check_interval=2, num_sanity_val_steps=0).fit(module, data)
    assert (len(hooks.batches), module.training_metrics.total.steps) == (2, 2)
    assert module.seen == pytest.approx(exact_loss(module, data), abs=1e-6)


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_a_val_loss_that_a_subclass_logs_stands(hook):
    def log_own(self, *_):
        self.log("val_loss", 100.0 + self.global_step, batch_size=1)

    plain, data = parts()
    module = type("Own", (heldout.LanguageModule,), {hook: log_own})(plain.network, data.tokenizer)
    trainer = own_trainer(max_steps=4, val_check_interval=2)
    trainer.fit(module, data)
    assert trainer.callback_metrics["val_loss"] == 104
    logged = trainer.callback_metrics["val_perplexity"].item()
    assert logged == pytest.approx(math.exp(exact_loss(module, data)), rel=1e-5)


def test_a_subclass_may_validate_its_own_kind_of_batch():
    class Own(heldout.LanguageModule):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", batch["input_ids"].float().mean(), batch_size=1)

    plain, data = parts()
    loader = DataLoader([{"input_ids": torch.tensor([2, 4])}])
    [found] = own_trainer().validate(Own(plain.network, data.tokenizer), loader, verbose=False)
    assert found == {"val_loss": 3}


# What the constructor takes, and what it records.

SIZES = {"width": 12, "layers": 1, "context": 16, "ngram_rows": 16, "word_rows": 16}
SCHEDULERS = torch.optim.lr_scheduler


@pytest.mark.parametrize(("model", "tokenizer"), [("transformer", "bpe"), ("lstm", "char")])
def test_the_defaults_are_those_of_the_command(train, text_file, model, tokenizer):
    Path("words.txt").write_text("".join(f"{7919 * n:x} {n}\n" for n in range(9000)))
    job = ["data.path=words.txt", f"tokenizer={tokenizer}", "trainer.max_steps=1", "out=run"]
    train(*job, "batch_size=auto", "trainer.limit_val_batches=1", model=model)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    data = heldout.TextDataModule(Path("words.txt"), tokenizer, context=16)
    module = heldout.LanguageModule(partial(NETS[model == "lstm"], **{"width": 12}), data.tokenizer)
    assert module.hparams.optimizer == config["optimizer"]
    assert data.hparams.tokenizer == config["tokenizer"]
    assert data.batch_size == config["batch_size"]
    assert data.max_validation_tokens == config["validation"]["max_tokens"]


def test_partials_train_as_their_sections_do_and_load_from_a_checkpoint():
    def fit(**options):
        module, data = parts(**options)
        trainer = own_trainer(max_steps=4, limit_val_batches=0)
        trainer.fit(module, data)
        trainer.save_checkpoint("a.ckpt")
        return module

    typed = fit(
        optimizer={"_target_": "torch.optim.AdamW", "lr": 0.01, "betas": [0.8, 0.9]},
        scheduler={"_target_": f"{SCHEDULERS.__name__}.CosineAnnealingLR", "T_max": 4},
    )
    module = fit(
        optimizer=partial(torch.optim.AdamW, lr=0.01, betas=(0.8, 0.9)),
        scheduler=partial(SCHEDULERS.CosineAnnealingLR, T_max="total_steps"),
    )
    assert same_weights(module, typed)
    opened = io.BytesIO(Path("a.ckpt").read_bytes())
    loaded = heldout.LanguageModule.load_from_checkpoint(opened, weights_only=True)
    assert same_weights(loaded, module)
    assert loaded.hparams == module.hparams
    assert (module.hparams.optimizer["lr"], module.hparams.optimizer["average"]) == (0.01, 0)
    assert module.hparams.network["arguments"]["width"] == 12


def test_a_function_builds_the_optimizer_and_has_to_be_given_again_to_train_further():
    options = {"optimizer": lambda weights: torch.optim.SGD(weights, lr=0.5)}
    options["scheduler"] = partial(SCHEDULERS.LambdaLR, lr_lambda=lambda step: 0.5**step)
    (module, data), hooks = parts(**options), Hooks()
    trainer = own_trainer(hooks, max_steps=2)
    trainer.fit(module, data)
    trainer.save_checkpoint("a.ckpt")
    loaded = heldout.LanguageModule.load_from_checkpoint("a.ckpt", weights_only=True)
    assert same_weights(loaded, module)
    with pytest.raises(heldout.HeldoutError, match="optimizer="):
        own_trainer(max_steps=3).fit(loaded, data)
    loaded = heldout.LanguageModule.load_from_checkpoint("a.ckpt", **options)
    own_trainer(hooks, max_steps=3).fit(loaded, data, ckpt_path="a.ckpt")
    assert hooks.learning_rates == [0.5, 0.25, 0.125]


@pytest.mark.parametrize(
    "network",
    [
        {"_target_": "heldout.Transformer", "_partial_": True} | SIZES,
        {"_target_": "heldout.Network", "_partial_": True, "net": "heldout.Transformer"} | SIZES,
        {"_target_": "heldout.Network", "net": "heldout.Transformer", "vocab_size": 256} | SIZES,
    ],
)
def test_hydra_instantiates_both_and_a_checkpoint_rebuilds_both(network):
    optimizer = {"_target_": "torch.optim.AdamW", "_partial_": True, "betas": [0.8, "${beta}"]}
    data = {"data": {"path": ["short.txt"], "split": [0.8, 0.2]}, "tokenizer": {"kind": "char"}}
    config = {
        "data": {"_target_": "heldout.TextDataModule", "seed": 1} | data,
        "module": {"_target_": "heldout.LanguageModule", "network": network},
        "beta": 0.9,
    }
    config["module"] |= {"optimizer": optimizer, "scheduler": {"kind": "cosine"}, "seed": 2}
    config = OmegaConf.create(config)
    data = hydra.utils.instantiate(config.data)
    module = hydra.utils.instantiate(config.module, tokenizer=data.tokenizer)
    trainer = own_trainer(max_steps=1, logger=lightning.pytorch.loggers.CSVLogger("log", "", ""))
    trainer.fit(module, data)
    assert tuple(trainer.optimizers[0].defaults["betas"]) == (0.8, 0.9)

    logged = yaml.safe_load(Path("log/hparams.yaml").read_text())
    assert (logged["seed"], logged["datamodule"]["seed"]) == (2, 1)
    assert (logged["datamodule"]["batch_size"], logged["datamodule"]["context"]) == (32, 16)
    assert logged["network"]["arguments"].items() >= SIZES.items()
    trainer.save_checkpoint("a.ckpt")
    for each in (module, data):
        assert type(each).load_from_checkpoint("a.ckpt", weights_only=True).hparams == each.hparams


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"network": torch.nn.Linear(2, 2)}, "heldout.Net"),
        ({"network": heldout.LSTM(256, width=4, hidden=4)}, "Network(LSTM"),
        ({"network": "transformer"}, "heldout.Network"),
        ({"tokenizer": "char"}, "data.tokenizer"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "functools.partial"),
        ({"optimizer": 0.01}, "functools.partial"),
        ({"optimizer": {"learning_rate": 0.01}}, "optimizer.learning_rate"),
        ({"scheduler": "cosin"}, "scheduler.kind"),
        ({"seed": -1}, "seed"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_fix(arguments, fix):
    module, data = parts()
    with pytest.raises(heldout.HeldoutError, match=re.escape(fix)):
        heldout.LanguageModule(
            **{"network": module.network, "tokenizer": data.tokenizer} | arguments
        )


def test_a_stored_checkpoint_keeps_the_settings_that_it_was_trained_with():
    path = ROOT / "tests/released/v2/own-trainer.ckpt"  # an LSTM that was given no settings
    trained_with = torch.load(path)["heldout"]["recipe"]["optimizer"]
    module = heldout.LanguageModule.load_from_checkpoint(path)
    assert module.hparams.optimizer == trained_with
    assert (
        heldout.LanguageModule(module.network, module.tokenizer).hparams.optimizer != trained_with
    )
