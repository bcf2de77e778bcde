"""The LightningModule: the training step, validation, and the optimizer for any net."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import lightning
import torch
from torch import Tensor

from heldout.config import OptimizerSettings, SchedulerSettings
from heldout.data.repeats import TrainingText
from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.models.neural import NeuralModel
from heldout.nets.base import Net, copy_module
from heldout.nets.embedding import TokenEmbedding
from heldout.nets.network import Network
from heldout.own_optimizer import GROUP_KEYS
from heldout.plan import optimizer_for
from heldout.runs.migrations.checkpoint import upgrade_checkpoint, upgrade_hyperparameters
from heldout.runs.migrations.config import data_rules_of
from heldout.runs.migrations.model import accept_stored_names
from heldout.runs.record import FORMAT_VERSION
from heldout.scoring.scorer import choose_window
from heldout.support import schema, trust
from heldout.support.errors import HeldoutError, require
from heldout.support.user_code import code_of
from heldout.training import checkpoints
from heldout.training import lightning_internals as internals
from heldout.training.batches import Batch, RandomStream, ScoringBatch, token_rows
from heldout.training.loss import loss_function, make_loss
from heldout.training.metrics import TrainingMetrics
from heldout.training.optimizers import (
    UNSAVED,
    as_section,
    saveable,
    update_ema,
    with_learning_rate,
)
from heldout.training.schedules import Schedule, fit_length, make_schedule
from heldout.training.validation import ExactLoss, score_batch


class _Numbers(schema.Section):
    seed: schema.NonNegativeInt
    window: schema.PositiveInt | None
    stride: schema.PositiveInt | None
    lr_scale: schema.PositiveFloat


class LanguageModule(lightning.LightningModule):
    """Trains a `Network`, and logs its exact `val_loss` and `val_perplexity`.

    The attribute `model` is what gets scored and saved: the network itself, or the exponential
    moving average (EMA) of it. A subclass may override any hook without calling `super()`.

    Args:
        network: A `Network`. A net's class, or a `functools.partial` of that or of `Network`, is
            built for the tokenizer's vocabulary.
        tokenizer: The DataModule's `tokenizer`.
        optimizer: Keys of that config group, or a `functools.partial` of an optimizer's class. By
            default it is the one that `heldout train` chooses for this net and vocabulary.
        seed: Fixes the dropout masks.
        scheduler: "linear", "cosine" or "constant", or keys or a partial, as for `optimizer`.
        loss: A module from logits and targets to the training loss, or its class, partial or keys.
        window: The tokens in a validation window, by default the net's own number.
        stride: The tokens from one validation window to the next.
        compile: Whether to apply `torch.compile` to the loss, or its mode. "auto" tries on a GPU.
        trust_code: Lets `load_from_checkpoint` import the classes that a checkpoint names.
        lr_scale: Multiplies every learning rate.
    """

    # Lightning's learning-rate finder sets this. A value that is set after a Trainer has seen the
    # module replaces the learning rate of every parameter group. An earlier one is left alone.
    learning_rate: float | None = None

    def __init__(
        self,
        network: Network | Callable[..., Any] | Mapping[str, Any],
        tokenizer: Tokenizer | str,
        optimizer: str | Mapping[str, Any] | Callable[..., torch.optim.Optimizer] | None = None,
        seed: int = 0,
        *,
        scheduler: str | Mapping[str, Any] | Callable[..., Any] = "linear",
        loss: Mapping[str, Any] | Callable[..., Any] | None = None,
        window: int | None = None,
        stride: int | None = None,
        compile: bool | str = False,
        trust_code: bool = False,
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__()
        given = {"seed": seed, "window": window, "stride": stride, "lr_scale": lr_scale}
        numbers = schema.build(_Numbers, given)
        self._given_optimizer = as_section({} if optimizer is None else optimizer, "optimizer")
        self._scheduler_keys = as_section(scheduler, "scheduler")
        loss_keys = {} if loss is None else as_section(loss, "loss")
        sections = [self._given_optimizer, self._scheduler_keys, loss_keys]
        trust.require_trusted(trust.names_in(sections))  # a checkpoint's, which are built later
        if isinstance(network, Mapping) and "class" in network:  # from `load_from_checkpoint`
            network = checkpoints.stored_network(network, sections, trust_code)
        self.seed, self.tokenizer = numbers.seed, _as_tokenizer(tokenizer)
        self.network = network = _as_network(network, self.tokenizer)
        accept_stored_names(network)
        _mark_word_characters(network, self.tokenizer)

        self._optimizer_keys = optimizer_for(
            self._given_optimizer, type(network.net), network.vocab_size
        )
        self.optimizer_settings = OptimizerSettings.of(self._optimizer_keys)
        if "_target_" not in self._scheduler_keys:
            SchedulerSettings.of(self._scheduler_keys)
        has_ema = self.optimizer_settings.average
        self.average = copy_module(network).requires_grad_(False) if has_ema else None
        self.model = model = NeuralModel(self.average or network, self.tokenizer)
        model.window, model.stride = choose_window(model, numbers.window, numbers.stride)
        self.own_loss = (
            None if UNSAVED in str(loss_keys) else make_loss(loss_keys, network.vocab_size)
        )
        self._loss_function = loss_function(network, compile, self.own_loss)
        self._sections = sections
        # The user's source files, which the run keeps. Only the net's are needed to load its model.
        self.code = code_of([], trust.names_in(sections)) | network.code

        # These are kept apart from `hparams`, which a subclass may overwrite.
        self.init_arguments = numbers.model_dump()
        self.init_arguments |= saveable(
            {"optimizer": self._optimizer_keys, "scheduler": self._scheduler_keys}
            | ({"loss": loss_keys} if loss_keys else {})
        )
        sizes = {key: value for key, value in model.description().items() if key != "code"}
        self.save_hyperparameters(schema.plain({"network": sizes} | self.init_arguments))

        # `steps_done` counts the optimizer steps of all fits. `earlier_steps` counts those that
        # this Trainer's `global_step` leaves out, because an earlier Trainer took them.
        self.steps_done = self.earlier_steps = 0
        self.training_texts: dict[str, TrainingText] = {}  # those of all fits, by their hashes
        self.stock_schedule: Schedule | None = None  # None if a subclass builds its own optimizer
        self._configured_with: dict[str, float | None] = {}
        self.exact_resume, self.training_metrics = checkpoints.ExactResume(), TrainingMetrics()
        self.exact_loss = ExactLoss()
        self.bookkeeping = [self.exact_resume, self.training_metrics, self.exact_loss]

    def forward(self, tokens: Tensor) -> Tensor:
        """Map ids [batch, time] to the next token's log-probabilities [batch, time, vocab]."""
        log_probs: Tensor = (self.network if self.training else self.model.network)(tokens)
        return log_probs

    def configure_callbacks(self) -> list[lightning.Callback]:
        if trainer := internals.trainer_of(self):  # it may still have those of an earlier call
            is_ours = internals.ModuleCallback
            trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, is_ours)]
        return list(self.bookkeeping)

    def configure_optimizers(self) -> Any:
        require(
            UNSAVED not in str(self._sections),
            "The checkpoint could not hold a function or another object among its settings. To "
            "train further, pass optimizer=, scheduler= or loss= to load_from_checkpoint.",
        )
        if self.has_new_learning_rate():
            self._use(with_learning_rate(self._optimizer_keys, self.learning_rate), lr_scale=1.0)
        self._configured_with = {"learning_rate": self.learning_rate}
        self.stock_schedule = make_schedule(
            self.network,
            fit_length(self.trainer),
            self._optimizer_keys,
            self._scheduler_keys,
            self.init_arguments["lr_scale"],
            self.trainer.precision,
            [] if self.own_loss is None else [*self.own_loss.parameters()],
        )
        self.exact_resume.restore_schedule(self.trainer, self.stock_schedule)
        return self.stock_schedule.for_lightning()

    def _use(self, optimizer: dict[str, Any], **arguments: Any) -> None:
        self._optimizer_keys, self.optimizer_settings = optimizer, OptimizerSettings.of(optimizer)
        for record in (self.init_arguments, self.hparams):
            record.update(optimizer=saveable(optimizer), **arguments)

    def has_new_learning_rate(self) -> bool:
        before = self._configured_with.get("learning_rate", self.learning_rate)
        return self.learning_rate not in (None, before)

    def training_step(self, batch: Any, batch_idx: int | None = None) -> Tensor:
        trainer, hidden_states = self.trainer, self.exact_resume.recurrent_state
        batch = _as_training_batch(batch, trainer)
        batch.seed_torch(self.seed, self.earlier_steps, trainer.global_rank, RandomStream.DROPOUT)
        loss, penalty, state = self._loss(batch.tokens, hidden_states.before(batch))
        hidden_states.save(batch, state)

        share = len(batch.tokens) / batch.global_size  # this rank's fraction of the micro-batch
        tokens = batch.global_size * (batch.tokens.shape[1] - 1)
        self.training_metrics.add_batch(trainer, loss.detach() * share, tokens)
        # This is for callbacks that monitor it. `self.log` would cost hundreds of Python calls.
        trainer.callback_metrics["train_loss"] = loss.detach().clone()
        # Ranks may hold unequal shares, and DDP averages their gradients as though they did not.
        weighted: Tensor = (loss + penalty) * (share * trainer.world_size)
        return weighted

    def _loss(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any, Any]:
        return self._loss_function(self.network, self.optimizer_settings, tokens, state)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.finish_step(self.trainer.global_step + 1)

    def finish_step(self, global_step: int) -> None:
        """Count an optimizer step and update the EMA, unless that has been done for this step."""
        if self.steps_done >= self.earlier_steps + global_step:
            return
        self.steps_done += 1
        self.exact_resume.recurrent_state.finish_step()
        if self.average is not None:
            update_ema(self.average, self.network, self.optimizer_settings.average, self.steps_done)
        self.training_metrics.finish_step(self.trainer, self.steps_done - self.earlier_steps)

    def validation_step(self, batch: Any, batch_idx: int | None = None) -> None:
        self.exact_loss.add(self.model, batch)

    def test_step(self, batch: Any, batch_idx: int | None = None) -> None:
        self.exact_loss.add(self.model, batch)

    def predict_step(self, batch: Any, batch_idx: int | None = None) -> Any:
        """Return each token's log-probability for a `TextDataModule` batch, or else `forward`."""
        if isinstance(batch, ScoringBatch):
            return torch.from_numpy(score_batch(self.model, batch)[1])
        batch = batch.inputs if isinstance(batch, Batch) else batch
        return self((batch[0] if isinstance(batch, list | tuple) else batch).long())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.finish_step(self.trainer.global_step)
        # A subclass's `save_hyperparameters` may have left these out, or put live objects there.
        saved = checkpoint.setdefault("hyper_parameters", {})
        saved.update(network=self.model.description(), tokenizer=self.tokenizer.to_json())
        for name in ("optimizer", "scheduler", "loss"):
            if callable(saved.get(name)):
                saved[name] = self.init_arguments.get(name)
        if corpus := getattr(internals.trainer_of(self).datamodule, "corpus", None):
            rules = corpus.data_settings.model_dump(include={"split_version", "score_repeats"})
            checkpoint.setdefault("heldout", {})["data_rules"] = rules
        checkpoint.setdefault("heldout", {}).update(
            format_version=FORMAT_VERSION,
            steps_done=self.steps_done,
            training_texts=[vars(e) | {"sketch": None} for e in self.training_texts.values()],
            tokenizer_sha256=self.tokenizer.sha256,
            tokenizer_rules_sha256=self.tokenizer.rules_sha256,
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require("heldout" in checkpoint, "This checkpoint was not saved from a LanguageModule.")
        trainer = internals.trainer_of(self)
        accumulation_steps = trainer.accumulate_grad_batches if trainer else 1
        data = trainer and trainer.datamodule
        if (rules := data_rules_of(checkpoint)) and hasattr(data, "follow_rules"):
            was_shared = data.tokenizer is self.tokenizer
            # This learns its tokenizer again, if it had learned it.
            data.follow_rules(rules, checkpoint["heldout"].get("tokenizer_sha256"))
            if was_shared and data.tokenizer.size == self.tokenizer.size:
                self.tokenizer = self.model.tokenizer = data.tokenizer
        checkpoint.update(upgrade_checkpoint(checkpoint, accumulation_steps))
        checkpoints.require_same_tokenizer(checkpoint["heldout"], self.tokenizer)
        if schedule := checkpoint["heldout"].get("resume", {}).get("schedule"):
            # An optimizer's state fits only the groups that it had, so those are not chosen anew.
            chosen = GROUP_KEYS.keys() - self._given_optimizer.keys()
            unset = {key: None for key in chosen if schedule["optimizer"].get(key, 0) is None}
            if unset and "_target_" in self._optimizer_keys:
                self._use(self._optimizer_keys | unset)
        self.steps_done = checkpoint["heldout"]["steps_done"]
        texts = checkpoint["heldout"].get("training_texts", ())
        self.training_texts = {each["sha256"]: TrainingText(**each) for each in texts}

    @internals.restricted_classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, *args: Any, **kwargs: Any
    ) -> Self:
        """Rebuild the module that saved a checkpoint. Keywords replace its hyperparameters."""
        stored = internals.read_without_tensors(checkpoint_path, kwargs.get("weights_only"))
        require("heldout" in stored, "This checkpoint was not saved from a LanguageModule.")
        upgraded = {} if kwargs.get("hparams_file") else upgrade_hyperparameters(stored)
        with checkpoints.trusting(stored, kwargs):
            return super().load_from_checkpoint(checkpoint_path, *args, **upgraded | kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keep the three hooks that no callback can replace, since few overrides call `super()`."""
        super().__init_subclass__(**kwargs)
        for name in ("configure_callbacks", "on_save_checkpoint", "on_load_checkpoint"):
            base, override = getattr(LanguageModule, name), getattr(cls, name)
            if override is not base:
                setattr(cls, name, _after(base, override))


def _after(base: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    """Return a hook that runs both. Running `base` a second time, by `super()`, does no harm."""

    @functools.wraps(override)
    def hook(self: LanguageModule, *args: Any, **kwargs: Any) -> Any:
        ours, theirs = base(self, *args, **kwargs), override(self, *args, **kwargs)
        if ours is None:
            return theirs
        callbacks = [theirs] if isinstance(theirs, lightning.Callback) else theirs or []
        return [each for each in callbacks if each not in ours] + ours

    return hook


def _as_tokenizer(tokenizer: Any) -> Tokenizer:
    if isinstance(tokenizer, str) and tokenizer.startswith("{"):  # from `load_from_checkpoint`
        return tokenizer_from_json(tokenizer)
    if not isinstance(tokenizer, Tokenizer):
        raise HeldoutError(
            f"tokenizer cannot be a {type(tokenizer).__name__}. Pass the one that the DataModule "
            "has learned from its text, as in LanguageModule(network, data.tokenizer)."
        )
    return tokenizer


def _as_network(network: Any, tokenizer: Tokenizer) -> Network:
    maker = network.func if isinstance(network, functools.partial) else network
    if isinstance(maker, type) and issubclass(maker, Net):
        network = Network(network, tokenizer.size)
    elif isinstance(network, functools.partial) and maker is Network:
        network = network(vocab_size=network.keywords.get("vocab_size", tokenizer.size))
    if not isinstance(network, Network):
        name = maker.__name__ if isinstance(maker, type) else type(maker).__name__
        raise HeldoutError(
            f"{name} has no output layer. Pass Network({name}, tokenizer.size, **settings)."
            if isinstance(network, Net)
            else f"network must be a heldout.Network, not {name}. To train a PyTorch model of your "
            "own, subclass heldout.Net, or give TextDataModule a LightningModule of your own."
        )
    require(
        network.vocab_size >= tokenizer.size,
        f"The network has a vocabulary of {network.vocab_size} tokens, and the tokenizer has "
        f"{tokenizer.size}. Build the network with tokenizer.size.",
    )
    return network


def _mark_word_characters(network: Network, tokenizer: Tokenizer) -> None:
    """Tell an embedding of the word so far which tokens continue a word."""
    for each in network.modules():
        if isinstance(each, TokenEmbedding) and each.words is not None and tokenizer.kind != "word":
            texts = tokenizer.decode_each([[token] for token in range(tokenizer.size)])
            marks = [
                text.isalnum() or text in ("'", "\N{RIGHT SINGLE QUOTATION MARK}") for text in texts
            ]
            each.is_in_word[: len(marks)] = torch.tensor(marks)


def _as_training_batch(batch: Any, trainer: lightning.Trainer) -> Batch:
    if isinstance(batch, Batch):
        require(
            batch.world_size == trainer.world_size,
            "On several ranks, pass the DataModule itself, as in trainer.fit(module, data).",
        )
        return batch
    tokens = token_rows(batch)  # it is from a user's own DataLoader
    return Batch(
        tokens=tokens,
        step=trainer.global_step,
        micro_batch=internals.batch_index(trainer) % trainer.accumulate_grad_batches,
        accumulation_steps=1,
        sequences_per_step=trainer.world_size * len(tokens),
        rows=slice(None),
        world_size=trainer.world_size,
    )
