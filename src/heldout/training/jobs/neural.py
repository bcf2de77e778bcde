"""Trains one net with Lightning: plans it, builds the module and the DataModule, and fits them."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import EarlyStopping

from heldout.data.corpus import Corpus
from heldout.models.neural import NeuralModel, import_net, require_trust
from heldout.models.precision import matmul_precision
from heldout.nets.network import Network
from heldout.runs import record
from heldout.runs.folder import Run
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory, log, require
from heldout.training import loggers
from heldout.training.budget import automatic, continuing, sizing
from heldout.training.budget.deadline import Deadline
from heldout.training.budget.planner import Planner
from heldout.training.callbacks.checkpoints import CheckpointSaver
from heldout.training.callbacks.early_stopping import EarlyStoppingByHistory
from heldout.training.callbacks.progress import ProgressBar, ProgressLog
from heldout.training.callbacks.recorder import RunRecorder
from heldout.training.callbacks.source_epochs import SourceEpochs
from heldout.training.callbacks.validation_schedule import ValidationSchedule
from heldout.training.config.fine_tuning import hf_model_of
from heldout.training.config.optimizer import OptimizerSettings
from heldout.training.config.saved import resumed_run
from heldout.training.config.settings import Overrides, Settings
from heldout.training.config.subclasses import with_base_class_defaults
from heldout.training.datamodule import TextDataModule
from heldout.training.distributed.process_group import ProcessGroup
from heldout.training.hardware import choose_hardware
from heldout.training.initialization import initialize_weights
from heldout.training.jobs import context_counts, continuation
from heldout.training.jobs.base import Job, TrainedModel
from heldout.training.module import LanguageModule
from heldout.training.optim import schedules
from heldout.training.optim.optimizers import make_optimizer
from heldout.training.parent import ParentNet, nets_of
from heldout.training.resume import migrations
from heldout.training.resume.checkpoint_io import AtomicCheckpointIO, read_checkpoint
from heldout.training.trainer import has_progress_bar, make_trainer, make_user_callbacks


class NeuralJob(Job):
    def __init__(
        self,
        settings: Settings,
        process_group: ProcessGroup | None = None,
        parent: ParentNet | None = None,
    ) -> None:
        """A mixture passes its own `process_group`, which then outlives this net's fit.

        If it continues another mixture, it also says which of that one's nets is the `parent`.
        """
        super().__init__(settings)
        self._parent = parent or self._open_parent()
        # A net in the user's own configuration is trusted. One from init_from needs trust_code.
        trusted = settings.trust_code or not settings.init_from
        require_trust(settings.model["_target_"], settings.model, trusted)
        self.net_class = import_net(settings.model["_target_"], trusted)
        self.settings = settings = with_base_class_defaults(settings, self.net_class)
        self.hardware = choose_hardware(settings, self.net_class)
        self.world_size = self.hardware.topology.world_size
        self._check_network_and_optimizer()
        loggers.check(settings.logger)
        self._user_callbacks = make_user_callbacks(settings)
        # This Trainer never fits. It lets Lightning check its arguments, and can start the ranks.
        unused = make_trainer(
            settings, self.hardware, self._user_callbacks, [], Path(), AtomicCheckpointIO()
        )
        self._owns_process_group = process_group is None
        self.process_group = process_group or ProcessGroup(
            self.hardware.topology, unused, settings.invocation.embedded
        )
        self.deadline: Deadline | None = None

    def plan(self, corpus: Corpus) -> None:
        length, parent = self.settings.length, self._parent
        if parent:
            choices = continuing.inherited(self.settings, self.net_class, corpus, parent)
            self._choose("Based on the parent run's settings", choices)
        if not length.minutes:
            choices = automatic.without_time_budget(self.settings, self.net_class, corpus)
            self._choose("Chosen for this text", choices)
        elif length.follows_clock:
            planner = self.make_planner(corpus, self.settings)
            closing_seconds = planner.closing_seconds(members=0)
            if not length.planned_ends:  # a resumed run has its plan already
                planner.warn_if_too_short([self.settings], closing_seconds)
                seconds = planner.seconds_left() - closing_seconds
                if context_counts.is_wanted(self.settings, corpus):
                    seconds -= context_counts.BUDGET_SHARE * planner.time_budget.allowed_seconds
                choices = planner.plan(self.settings, seconds)
                self._choose(f"Chosen for {length.minutes:g} minutes", choices)
                self.hardware = self.hardware.with_precision_for(self.settings, self.net_class)
            self.deadline = planner.deadline(self.settings, closing_seconds)
        if parent:
            choices = continuing.for_length(self.settings, self.net_class, corpus, parent)
            self._choose("Chosen for trained weights", choices)

    def _choose(self, heading: str, choices: Overrides) -> None:
        automatic.announce(heading, choices)
        self.settings = self.settings.with_choices(choices)

    def _open_parent(self) -> ParentNet | None:
        """Return the net that `init_from` names, unless a checkpoint has taken its place."""
        init_from = self.settings.init_from
        if not init_from or hf_model_of(init_from) or self._checkpoint_to_resume():
            return None
        return nets_of(Run.open(init_from))[0]

    def _require_trainable(self, corpus: Corpus) -> None:
        """Report now what `build` would refuse, before any timing and before other ranks start."""
        network = self._meta_network(corpus.tokenizer.size)
        sizing.require_enough_text(self.settings, corpus, network, self.world_size)
        if self.world_size > 1:
            self._make_network(self.settings, corpus)

    def make_planner(self, corpus: Corpus, whole_job: Settings) -> Planner:
        """Start all ranks, which have to agree on a plan, and return their planner."""
        self._require_trainable(corpus)
        self.process_group.join(start_local_ranks=True)
        parent_tokens = continuation.tokens_to_rescore(whole_job, corpus)
        return Planner(whole_job, corpus, self.hardware, self.process_group.device, parent_tokens)

    def build(self, corpus: Corpus) -> None:
        meta_network = self._meta_network(corpus.tokenizer.size)
        settings = sizing.shrink_to_text(self.settings, corpus, meta_network, self.world_size)
        resumed = resumed_run(settings.out, settings.resume)
        network = self._make_network(settings, corpus)
        if not resumed:  # config.yaml then names every argument, with the value that was used
            head = (
                {}
                if network.net.gives_logits
                else {"head": dataclasses.asdict(network.head_settings)}
            )
            used = network.arguments | head
            settings = settings.with_values({"model": settings.model | used})
        self.settings, validation = settings, settings.validation
        self._earlier = resumed.meta().get("continuation", {}) if resumed else {}
        if self._parent:
            self._earlier = self._earlier | self._parent.record(corpus)
        batch_seed = self._earlier.get("batch_seed", 0) if settings.continuing else 0
        data_seed = settings.seed + (batch_seed << 32)
        self.data = TextDataModule(
            corpus, corpus.tokenizer, settings.sequences_per_batch, data_seed, validation.max_tokens
        )
        self.module = LanguageModule(
            network,
            corpus.tokenizer,
            settings.optimizer,
            settings.seed,
            scheduler=settings.scheduler,
            window=validation.window,
            stride=validation.stride,
            compile=settings.compile,
            lr_scale=settings.lr_scale,
        )
        if not self.deadline and (ends := settings.length.planned_ends):
            self.deadline = Deadline(ends)  # it repeats a timed run by its steps
        # A version 1 checkpoint holds no record, and the folder's is about to be replaced.
        self._earlier_record = record.checkpoint_record(resumed) if resumed else {}
        self.process_group.join(start_local_ranks=False)

    def fit(self, run: Run | None) -> TrainedModel | None:
        settings, checkpoint = self.settings, self._checkpoint_to_resume()
        step = self._read_checkpoint(checkpoint)["global_step"] if checkpoint else 0
        if checkpoint:
            log.info("Resuming from step %d.", step)
        if run and self._owns_process_group and self.deadline and self.deadline.time_budget:
            self.deadline.time_budget.record_in(run)
        if run and self._earlier:
            continuation.record(run, **self._earlier)
        recorder = RunRecorder(run, settings.to_config(), settings.origins.chosen)
        callbacks = [*self._core_callbacks(run, recorder), *self._user_callbacks]
        folder = run.folder if run else Path(settings.out or "").expanduser()
        checkpoint_io = AtomicCheckpointIO(self._read_checkpoint)

        with loggers.opened(settings, run, self._user_callbacks, step) as opened:
            trainer = make_trainer(
                settings, self.hardware, callbacks, opened, folder, checkpoint_io
            )
            with self.process_group.fitting(trainer), self._torch_state(trainer), _explain_errors():
                trainer.fit(self.module, datamodule=self.data, ckpt_path=checkpoint)
        if self._owns_process_group:
            self.process_group.leave()

        if run is None:
            return None
        if self.deadline:  # with this record, config.yaml repeats the run exactly
            steps_taken = {"budget.ends": self.deadline.ends, "budget.by_steps": True}
            run.write_config(settings.with_values(steps_taken).to_config())
            self.deadline.save_time_used()
        if self.hardware.accelerator == "cuda":
            run.update_meta(peak_gpu_bytes=torch.cuda.max_memory_allocated())
        return TrainedModel(recorder.best_model(self.module, trainer), recorder.best_log_probs)

    def _meta_network(self, vocab_size: int, settings: Settings | None = None) -> Network:
        """Build the network on the meta device, which gives its shapes and takes no memory."""
        with torch.device("meta"):
            return Network(
                self.net_class, vocab_size, **(settings or self.settings).model_arguments
            )

    def _make_network(self, settings: Settings, corpus: Corpus) -> Network:
        vocab_size, sequences = (
            corpus.tokenizer.size,
            settings.sequences_per_batch // self.world_size,
        )
        meta_network = self._meta_network(vocab_size, settings)
        sizing.require_training_memory(meta_network, sequences, self.hardware)
        torch.default_generator.manual_seed(settings.seed)
        network = Network(self.net_class, vocab_size, **settings.model_arguments)
        if not (settings.init_from and self._checkpoint_to_resume()):  # init_from may be gone
            saved_weights = self._parent.weights if self._parent else None
            initialize_weights(network, corpus, settings.init_from, saved_weights)
        network.require_causal()
        return network

    def _check_network_and_optimizer(self) -> None:
        settings, network = self.settings, self._meta_network(vocab_size=256)
        no_tokenizer: Any = None
        validation = settings.validation
        choose_window(NeuralModel(network, no_tokenizer), validation.window, validation.stride)
        if "_target_" in settings.optimizer or "_target_" in settings.scheduler:
            any_length = schedules.FitLength(
                settings.length.step_limit(1) and 1000, steps_per_epoch=10, clock=lambda: (0, 1)
            )
            optimizer = make_optimizer(network, settings.optimizer)
            shared = OptimizerSettings.of(settings.optimizer)
            schedules.make_schedule(optimizer, settings.scheduler, shared, any_length)

    def _core_callbacks(self, run: Run | None, recorder: RunRecorder) -> list[lightning.Callback]:
        """Return heldout's callbacks, in the order in which they have to run."""
        settings, callbacks = self.settings, list[lightning.Callback]()
        if not settings.trainer.fast_dev_run:
            # It saves before a step, so no other callback may have begun that step.
            callbacks.append(CheckpointSaver(run, settings.checkpoint_seconds))
            callbacks += [self.deadline] if self.deadline else []  # it sets the last step
        callbacks += [
            recorder,
            ProgressLog(recorder),
            SourceEpochs(),
            EarlyStoppingByHistory(settings.early_stopping, recorder),
            ValidationSchedule(settings.trainer.val_check_interval or 1.0),
        ]
        if settings.trainer.enable_progress_bar and not has_progress_bar(self._user_callbacks):
            callbacks.append(ProgressBar())
        return callbacks

    def _checkpoint_to_resume(self) -> Path | None:
        run = resumed_run(self.settings.out, self.settings.resume)
        resumes = run and run.checkpoint.exists() and not self.settings.trainer.fast_dev_run
        return run.checkpoint if run and resumes else None

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        accumulation_steps = self.settings.trainer.accumulate_grad_batches
        order = self.data.batch_order(self.module.batch_spec(), accumulation_steps)
        checkpoint = migrations.upgrade_checkpoint(
            read_checkpoint(path), order.steps_per_epoch, self._earlier_record
        )
        for each in self._user_callbacks:
            # EarlyStopping saves its patience, which would undo a new value typed on resuming.
            if isinstance(each, EarlyStopping) and each.state_key in checkpoint["callbacks"]:
                checkpoint["callbacks"][each.state_key]["patience"] = each.patience
        return checkpoint

    @contextmanager
    def _torch_state(self, trainer: lightning.Trainer) -> Iterator[None]:
        """Allow TF32 on a GPU during the fit, and restore the caller's random state after it."""
        on_gpu = self.hardware.accelerator == "cuda"
        gpus = [trainer.strategy.root_device] if on_gpu else []
        if on_gpu and torch.cuda.is_initialized():  # by an earlier job of a sweep, perhaps
            torch.cuda.reset_peak_memory_stats(gpus[0])
        if self.settings.compile and not self.settings.invocation.embedded:
            torch.compiler.reset()  # or a sweep's ninth model would exceed the recompile limit
        with matmul_precision("high" if on_gpu else "highest"), torch.random.fork_rng(gpus):
            yield


@contextmanager
def _explain_errors() -> Iterator[None]:
    """Turn the errors of `Trainer.fit` that a user can mend into messages that say how."""
    try:
        yield
    except MisconfigurationException as error:
        raise HeldoutError(f"Lightning refuses these settings: {error}") from None
    except RuntimeError as error:
        require(
            not is_out_of_gpu_memory(error),
            "The GPU ran out of memory. Halve batch_size and double "
            "trainer.accumulate_grad_batches, which trains the same model; or lower "
            "model.context or model.width. resume=true continues from the last checkpoint.",
        )
        require(not str(error).startswith("Early stopping conditioned"), str(error))
        require(
            not type(error).__module__.startswith(("torch._inductor", "torch._dynamo")),
            "torch cannot compile here. It needs a C++ compiler, and on a GPU one that Triton "
            f"supports. Use compile=false. torch says: {str(error).strip()[:300]}",
        )
        raise
    except SystemExit as error:  # this is Lightning's answer to Ctrl-C before the first step
        is_interrupt = isinstance(error.__context__, KeyboardInterrupt)
        raise (KeyboardInterrupt() if is_interrupt else error) from None
