"""`LanguageModule` and `TextDataModule` behave as a Lightning user expects."""

import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner
from support import Hooks, losses, own_trainer, parts, prose, same_weights, shaken
from torch.utils.data import DataLoader, TensorDataset

import heldout

NETS = [heldout.Transformer, heldout.LSTM]
HOOKS = [
    name
    for name in vars(heldout.LanguageModule)
    if name.startswith("on_") or name in ("setup", "validation_step", "test_step")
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


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize(
    "dataset", [lambda t: t, TensorDataset, lambda t: TensorDataset(t[:, :-1], t[:, 1:])]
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


@pytest.mark.slow
@pytest.mark.parametrize("hook", [*HOOKS, "optimizer_step"])
def test_a_hook_that_is_overridden_without_super_changes_no_result(hook):
    def fit_and_test(kind, name):
        plain, data = parts(heldout.LSTM)
        module = kind(plain.network, data.tokenizer, {"average": 0.5})
        trainer = own_trainer(heldout.RunWriter(name), max_steps=4, val_check_interval=2)
        trainer.fit(module, data)
        logged = trainer.callback_metrics["val_perplexity"].item()
        assert logged == pytest.approx(math.exp(exact_loss(module, data)), rel=1e-5)
        trainer.save_checkpoint(f"{name}.ckpt")
        [tested] = trainer.test(module, data, verbose=False)
        assert tested["test_loss"] == pytest.approx(exact_loss(module, data, "test"), abs=1e-5)
        return losses(name), kind.load_from_checkpoint(f"{name}.ckpt").steps_done

    override = plain_optimizer_step if hook == "optimizer_step" else lambda *_, **__: None
    subclass = type("Own", (heldout.LanguageModule,), {hook: override})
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


def test_a_hook_that_is_replaced_on_the_instance_scores_each_token_once():
    (module, data), trainer = parts(), own_trainer(max_steps=4, val_check_interval=2)
    module.on_validation_epoch_start = lambda: None
    trainer.fit(module, data)
    assert module.last_validation.metrics["val_tokens"] == len(data.corpus.validation)
    found = trainer.callback_metrics["val_loss"].item()
    assert found == pytest.approx(exact_loss(module, data), abs=1e-6)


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
