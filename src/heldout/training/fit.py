"""Trains a net, from checked settings to its best model."""

import dataclasses
import inspect
import platform
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from heldout.data.corpus import Corpus
from heldout.models.neural import NeuralModel, import_net
from heldout.nets.network import Network
from heldout.runs.folder import Run
from heldout.scoring.model import LogProbs
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError, log
from heldout.support.files import sha256
from heldout.training import sizing
from heldout.training import trainer as trainers
from heldout.training.batches import Order
from heldout.training.checkpoints import Checkpoints
from heldout.training.config import Settings
from heldout.training.datamodule import TextDataModule
from heldout.training.module import LanguageModule
from heldout.training.optimizer import MuonAdamW
from heldout.training.progress import ProgressBar
from heldout.training.recorder import Recorder

_TOKENS_FOR_UNIGRAMS = 10_000_000


class NeuralJob:
    """Construction checks the settings, `prepare` checks the data, and only `fit` writes."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.arguments = settings, settings.model_arguments
        self.accelerator = trainers.choose_accelerator(settings.trainer)
        self.ranks = trainers.plan_layout(settings.trainer).ranks
        # A class named by the user is the user's own code. One named by a saved run may not be.
        trusted = settings.trust_code or not settings.init_from
        self.net = import_net(settings.model["_target_"], trusted)
        trainers.logger_class(settings)
        outline = self._outline(vocab_size=256)
        self.context = outline.net.context
        validation, no_tokenizer = settings.validation, None
        choose_window(NeuralModel(outline, no_tokenizer), validation.window, validation.stride)  # type: ignore[arg-type]

    def _outline(self, vocab_size: int) -> Network:
        """The network's shapes, with no memory behind them."""
        with torch.device("meta"):
            return Network(self.net, vocab_size, **self.arguments)

    def prepare(self, corpus: Corpus) -> None:
        settings, parts = self.settings, self.settings.trainer.accumulate_grad_batches
        context, batch_size = sizing.fit_to_text(
            len(corpus.train), self.context, settings.batch_size, parts, self.ranks
        )
        if context != self.context:
            self.arguments["context"] = context
        size = corpus.tokenizer.size
        sizing.require_room(self._outline(size), batch_size // self.ranks, self.accelerator)

        torch.manual_seed(settings.seed)
        network = Network(self.net, size, **self.arguments)
        if settings.init_from:
            weights = Run.open(settings.init_from).model(lambda _, raw: safetensors.torch.load(raw))
            network.load_weights(weights)
        else:
            sample = corpus.train[:_TOKENS_FOR_UNIGRAMS]
            network.head.start_from_counts(torch.from_numpy(np.bincount(sample, minlength=size)))
        network.require_causal()

        optimizer = dataclasses.asdict(settings.optimizer)
        self.module = LanguageModule(network, corpus.tokenizer, optimizer, settings.seed)
        model, validation = self.module.model, settings.validation
        model.window, model.stride = choose_window(model, validation.window, validation.stride)
        if settings.compile:  # the function, not the module, whose weights would be renamed
            self.module.loss = torch.compile(self.module.loss, dynamic=False)

        self.data = TextDataModule(corpus, "", batch_size, settings.seed, validation.max_tokens)
        order = Order(len(corpus.train), network.net.context, batch_size * parts, False, 0)
        self.steps_per_epoch = order.steps_per_epoch
        total = self.module.total_steps = settings.total_steps(self.steps_per_epoch)
        interval = settings.trainer.val_check_interval or 1.0
        interval = interval * self.steps_per_epoch if isinstance(interval, float) else interval
        steps = np.arange(1, total / max(1, interval)) * max(1, interval)
        self.data.validation_steps = sorted({*steps.round().astype(int).tolist(), total})

    def facts(self) -> dict[str, Any]:
        on_gpu = self.accelerator == "cuda"
        return {
            "parameters": sum(p.numel() for p in self.module.network.parameters()),
            "device": torch.cuda.get_device_name()
            if on_gpu
            else f"{self.accelerator} ({platform.machine()})",
            "precision": str(trainers.choose_precision(self.settings.trainer)),
            "code": self._code_hash(),
            "ranks": self.ranks,
            "steps": self.module.total_steps,
            "steps_per_epoch": self.steps_per_epoch,
            "batch_size": self.data.batch_size,
        }

    def _code_hash(self) -> str:
        """Of the files that decide what is learned: `compare` must tell an edit from a seed."""
        classes = {type(each) for each in self.module.modules()} | {MuonAdamW, Order}
        files = {
            inspect.getsourcefile(c)
            for c in classes
            if not c.__module__.startswith(("torch.", "__main__"))
        }
        return sha256(b"".join(sorted(Path(file).read_bytes() for file in files if file)))[:8]

    def fit(self, run: Run | None, checkpoint: Path | None) -> tuple[NeuralModel, LogProbs | None]:
        """The best model, and its validation log-probabilities if they are at hand."""
        settings, module = self.settings, self.module
        log.info(
            "Training {name} ({parameters:,} parameters) for {steps:,} steps, {epochs:.3g} epochs, "
            "on {ranks} x {device}, {precision}.".format(
                name=self.net.__name__,
                epochs=(module.total_steps or 0) / self.steps_per_epoch,
                **self.facts(),
            )
        )
        recorder = Recorder(module, run, self.steps_per_epoch, settings.early_stopping)
        checkpoints = Checkpoints(recorder, settings.checkpoint_seconds)
        if checkpoint is not None:
            checkpoints.restore(checkpoint)
            log.info("Resuming from step %d.", module.steps_done)
        bar = [ProgressBar(module)] if settings.trainer.enable_progress_bar else []
        folder = run.folder if run else Path()
        logger = trainers.make_logger(settings, folder)
        trainer = trainers.make_trainer(settings, [*bar, recorder, checkpoints], logger, folder)
        if logger:
            logger.log_hyperparams(dataclasses.asdict(settings))
        try:
            self._run(trainer, recorder)
        except torch.OutOfMemoryError:
            raise HeldoutError(
                "The GPU ran out of memory. Halve batch_size and double "
                "trainer.accumulate_grad_batches, which trains the same model; or lower "
                "model.context or model.width. resume=true continues from the last checkpoint."
            ) from None
        finally:
            trainers.wait_for_children(trainer)
        module.model.network.load_weights(recorder.best_weights)
        module.model.network.to(trainer.strategy.root_device)
        return module.model, recorder.best_log_probs

    def _run(self, trainer: Any, recorder: Recorder) -> None:
        done, due = self.module.steps_done, self.data.validation_steps
        validated = recorder.history and recorder.history[-1]["step"] == done
        if (done in due or done > due[-1]) and not validated:  # stopped just before or in one
            trainer.validate(self.module, datamodule=self.data, verbose=False)
        if done < due[-1] and not recorder.out_of_patience:
            trainer.fit_loop.max_epochs = sum(step > done for step in due)
            trainer.fit(self.module, datamodule=self.data)
