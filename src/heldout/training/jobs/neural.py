"""Trains a net, from checked settings to its best model."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import safetensors.torch
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import EarlyStopping

from heldout.data.corpus import Corpus
from heldout.models.neural import NeuralModel, import_net
from heldout.models.precision import matmul_precision
from heldout.nets.head import Head
from heldout.nets.network import Network
from heldout.nets.pretrained import is_causal
from heldout.runs import record
from heldout.runs.folder import Run
from heldout.scoring.model import LogProbs
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError, log, require
from heldout.training import loggers
from heldout.training import trainer as trainers
from heldout.training.budget import sizing
from heldout.training.budget.deadline import Pace
from heldout.training.callbacks.checkpoints import AtomicCheckpointIO, Checkpoints, read_checkpoint
from heldout.training.callbacks.progress import Announcer, ProgressBar
from heldout.training.callbacks.recorder import Recorder
from heldout.training.callbacks.validation import Patience, ValidationSchedule
from heldout.training.config.fine_tuning import hf_model_of
from heldout.training.config.optimizer import OptimizerSettings
from heldout.training.config.saved import resumed_run
from heldout.training.config.settings import Settings
from heldout.training.datamodule import TextDataModule
from heldout.training.distributed.process_group import Meeting
from heldout.training.module import LanguageModule
from heldout.training.optim import optimizers, schedules
from heldout.training.resume import migrations

_TOKENS_FOR_UNIGRAMS = 10_000_000


class NeuralJob:
    """Construction checks the settings, `prepare` checks the data, and only `fit` writes."""

    def __init__(self, settings: Settings, meeting: Meeting | None = None) -> None:
        """With a `meeting` it is part of a larger job, whose ranks stay together after it."""
        self.settings, self.arguments = settings, settings.model_arguments
        self.pace = Pace(settings.budget.ends) if settings.budget.ends else None
        self.hardware = trainers.choose_hardware(settings)
        layout, embedded = self.hardware.layout, settings.invocation.embedded
        self.ranks = layout.ranks
        require(
            not (embedded and layout.launcher == "local" and self.ranks > 1),
            "heldout.train cannot start other ranks, which would run your whole program again. "
            "Use the command `heldout train`, or start your script with torchrun.",
        )
        # A job's classes are the user's own code. The net of the run in init_from may not be.
        trusted = settings.trust_code or not settings.init_from
        self.net = import_net(settings.model["_target_"], trusted)
        outline = self._outline(vocab_size=256)
        self.context = outline.net.context
        validation, no_tokenizer = settings.validation, None
        choose_window(NeuralModel(outline, no_tokenizer), validation.window, validation.stride)  # type: ignore[arg-type]
        loggers.check(settings.logger)
        self.callbacks = trainers.make_callbacks(settings)
        trial = trainers.make_trainer(
            settings, self.hardware, self.callbacks, [], Path(), AtomicCheckpointIO()
        )
        self.meeting, self._is_last = meeting or Meeting(layout, trial, embedded), not meeting
        self._trial = trial
        if "_target_" in settings.optimizer or "_target_" in settings.scheduler:
            self._make_schedule(outline)

    @property
    def device(self) -> torch.device:
        """This rank's, once the ranks have met."""
        return self._trial.strategy.root_device

    def _outline(self, vocab_size: int) -> Network:
        """The network's shapes, with no memory behind them."""
        with torch.device("meta"):
            return Network(self.net, vocab_size, **self.arguments)

    def _make_schedule(self, outline: Network) -> None:
        settings = self.settings
        optimizer = optimizers.make_optimizer(outline, settings.optimizer)
        steps = 1000 if any(settings.limits()) else None  # any length shows whether it builds
        rates = OptimizerSettings.of(settings.optimizer)
        length = schedules.Length(steps, 10, lambda: (0, 1))
        schedules.make_schedule(optimizer, settings.scheduler, rates, length)

    def prepare(self, corpus: Corpus) -> None:
        settings, parts = self.settings, self.settings.trainer.accumulate_grad_batches
        context, batch_size = sizing.fit_to_text(
            len(corpus.train), self.context, settings.batch_size, parts, self.ranks
        )
        if context != self.context:
            self.arguments["context"] = context
        size, validation = corpus.tokenizer.size, settings.validation
        sizing.require_room(self._outline(size), batch_size // self.ranks, self.hardware)
        resumed = (
            None if settings.trainer.fast_dev_run else resumed_run(settings.out, settings.resume)
        )
        self.checkpoint = resumed.checkpoint if resumed and resumed.checkpoint.exists() else None
        # A version 1 checkpoint holds no record, and the folder's is about to be replaced.
        self._course = record.course_of(resumed) if resumed else {}

        torch.default_generator.manual_seed(settings.seed)
        network = Network(self.net, size, **self.arguments)
        if not (settings.init_from and self.checkpoint):
            _set_first_weights(network, corpus, settings.init_from)
        network.require_causal()
        self.data = TextDataModule(corpus, "", batch_size, settings.seed, validation.max_tokens)
        self.module = LanguageModule(
            network,
            corpus.tokenizer,
            settings.optimizer,
            settings.seed,
            scheduler=settings.scheduler,
            window=validation.window,
            stride=validation.stride,
            compile=settings.compile,
        )

    def together(self) -> AbstractContextManager[None]:
        return self.meeting.held()

    def fit(self, run: Run | None) -> tuple[NeuralModel, LogProbs | None]:
        """The best model, and its validation log-probabilities if they are at hand."""
        settings, files = self.settings, AtomicCheckpointIO(self._read_checkpoint)
        step = self._read_checkpoint(self.checkpoint)["global_step"] if self.checkpoint else 0
        if self.checkpoint:
            log.info("Resuming from step %d.", step)
        recorder = Recorder(run, settings.to_config())
        callbacks = [*self._own_callbacks(run, recorder), *self.callbacks]
        folder = run.folder if run else Path(settings.out or "").expanduser()
        with (
            self.meeting.fitting(self._is_last),
            loggers.opened(settings, run, self.callbacks, step) as opened,
        ):
            trainer = trainers.make_trainer(
                settings, self.hardware, callbacks, opened, folder, files
            )
            self.meeting.trainer = trainer
            self._fit(trainer)
        if run is None:
            return self.module.model, None
        if self.pace:
            steps = {"budget.ends": self.pace.ends, "budget.by_steps": True}
            run.write_config(settings.with_choices(steps | {"out": str(run.folder)}).to_config())
        if self.hardware.accelerator == "cuda":
            run.update_meta(peak_gpu_bytes=torch.cuda.max_memory_allocated())
        return recorder.best_model(self.module, trainer), recorder.best_log_probs

    def _own_callbacks(self, run: Run | None, recorder: Recorder) -> list[lightning.Callback]:
        settings = self.settings
        callbacks = [recorder, Announcer(recorder), Patience(settings.early_stopping, recorder)]
        callbacks.append(ValidationSchedule(settings.trainer.val_check_interval or 1.0))
        if not settings.trainer.fast_dev_run:
            callbacks[:0] = [self.pace] if self.pace else []  # the others read the end that it sets
            # First: no other callback has then begun the step before which it saves.
            callbacks.insert(0, Checkpoints(run, settings.checkpoint_seconds))
        if settings.trainer.enable_progress_bar and not trainers.has_bar(self.callbacks):
            callbacks.append(ProgressBar())
        return callbacks

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        order = self.data.order(
            self.module.reading(), self.settings.trainer.accumulate_grad_batches
        )
        saved = migrations.lightning_checkpoint(
            read_checkpoint(path), order.steps_per_epoch, self._course
        )
        for each in self.callbacks:  # it keeps this setting in its state, which would undo a change
            if isinstance(each, EarlyStopping) and each.state_key in saved["callbacks"]:
                saved["callbacks"][each.state_key]["patience"] = each.patience
        return saved

    def _fit(self, trainer: lightning.Trainer) -> None:
        on_gpu = self.hardware.accelerator == "cuda"
        cards = [trainer.strategy.root_device] if on_gpu else []
        if on_gpu and torch.cuda.is_initialized():  # by an earlier job of a sweep, perhaps
            torch.cuda.reset_peak_memory_stats(cards[0])
        if self.settings.compile and not self.settings.invocation.embedded:
            torch.compiler.reset()  # or it gives up compiling at a sweep's ninth model
        try:  # scoring turns TF32 off again
            with matmul_precision("high" if on_gpu else "highest"), torch.random.fork_rng(cards):
                trainer.fit(self.module, datamodule=self.data, ckpt_path=self.checkpoint)
        except MisconfigurationException as error:
            raise HeldoutError(f"Lightning refuses these settings: {error}") from None
        except torch.OutOfMemoryError:
            raise HeldoutError(
                "The GPU ran out of memory. Halve batch_size and double "
                "trainer.accumulate_grad_batches, which trains the same model; or lower "
                "model.context or model.width. resume=true continues from the last checkpoint."
            ) from None
        except RuntimeError as error:
            require(not str(error).startswith("Early stopping conditioned"), str(error))
            require(
                not type(error).__module__.startswith(("torch._inductor", "torch._dynamo")),
                "torch cannot compile here. It needs a C++ compiler, and on a GPU one that Triton "
                f"supports. Use compile=false. torch says: {str(error).strip()[:300]}",
            )
            raise
        except SystemExit as error:  # Lightning's answer to Ctrl-C before the first step
            raise (
                error.__context__ if isinstance(error.__context__, KeyboardInterrupt) else error
            ) from None


def _set_first_weights(network: Network, corpus: Corpus, init_from: str | None) -> None:
    if checkpoint := hf_model_of(init_from):
        loaded = checkpoint.model()
        require(is_causal(loaded), checkpoint.not_causal)
        require(
            max(corpus.train.max(), corpus.validation.max()) < network.net.width,
            f"The tokenizer of {init_from} gives this text ids that its model does not have.",
        )
        inner, weights = network.net.get_submodule("model"), loaded.state_dict()
        inner.load_state_dict(weights)
        require(
            all(torch.equal(weights[name], own) for name, own in inner.state_dict().items()),
            f"The config.json of {init_from} ties weights that differ. Set tie_word_embeddings to "
            "false in a copy of it.",
        )
    elif init_from:
        network.load_weights(Run.open(init_from).model(lambda _, raw: safetensors.torch.load(raw)))
    elif isinstance(network.head, Head):
        counts = np.bincount(corpus.train[:_TOKENS_FOR_UNIGRAMS], minlength=network.vocab_size)
        are_ranked = corpus.tokenizer.kind != "pretrained"
        network.head.start_from_counts(torch.from_numpy(counts), are_ranked)
