"""Trains one net with Lightning: builds its module, its data and its Trainer from a plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Timer

from heldout import sizing
from heldout.config import AUTO, Config
from heldout.data.corpus import Corpus
from heldout.job import Job, resumed_run
from heldout.models.devices import training_products
from heldout.models.neural import NeuralModel
from heldout.nets.network import Network
from heldout.nets.parts import settings_that_miss_a_part
from heldout.parent import ParentNet, hf_model_of, nets_of
from heldout.plan import Parent, Plan, optimizer_for, plan
from heldout.runs import training_counts
from heldout.runs.folder import Run
from heldout.runs.record import Continuation
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory, log, require
from heldout.support.files import sha256
from heldout.training.checkpoints import CheckpointIO, read_checkpoint
from heldout.training.compiling import compile_setting
from heldout.training.datamodule import TextDataModule
from heldout.training.environment.ranks import ProcessGroup
from heldout.training.initialization import initialize_weights
from heldout.training.jobs import run_folder
from heldout.training.jobs.callbacks import job_callbacks
from heldout.training.jobs.run_folder import Trained
from heldout.training.jobs.time_budget import Deadline, Planner
from heldout.training.jobs.trainer import Hardware, make_trainer, make_user_callbacks
from heldout.training.loggers import check_loggers, open_loggers
from heldout.training.module import LanguageModule
from heldout.training.records.run_writer import RunRecorder
from heldout.training.schedules import FitLength, make_schedule


class Machine:
    """The hardware and the ranks on which a job trains its `nets`.

    Making one refuses whatever is wrong with their settings, before any text is read.
    """

    def __init__(self, job: Job, nets: Sequence[Config]) -> None:
        self.embedded = job.embedded
        self.hardware = Hardware.choose(job.config.trainer, job.embedded)
        self.ranks = self.hardware.topology.world_size
        for config in nets:
            _check_net(config)
        check_loggers(job.config.logger)
        # This Trainer never fits. It lets Lightning check its arguments, and can start the ranks.
        unused = make_trainer(Plan(nets[0]), self.hardware, make_user_callbacks(job.config))
        self.process_group = ProcessGroup(self.hardware.topology, unused, job.embedded)

    def planner(self, job: Job, config: Config, corpus: Corpus) -> Planner:
        """Start all ranks, which have to agree on a plan, and return their planner."""
        smallest = plan(config, corpus, self.ranks)  # it refuses a text that is too short
        if self.ranks > 1:  # a net's fault is reported once, before the other ranks start
            self.make_network(smallest.config, corpus).require_causal()
        self.process_group.join(start_local_ranks=True)
        parent_tokens = run_folder.tokens_to_rescore(job.config, corpus)
        return Planner(job, corpus, self.hardware, self.process_group.device, parent_tokens)

    def plan(self, job: Job, config: Config, corpus: Corpus, parent: Parent | None) -> Plan:
        """Plan a net without a time budget. If only trainer.max_time ends it, time a few steps."""
        planned = plan(config, corpus, self.ranks, parent)
        if any(config.length) or not (config.trainer.max_time and config.open_keys()):
            return planned
        seconds = Timer(config.trainer.max_time).time_remaining() or 0
        usual = planned.config.with_values({"trainer.precision": self.hardware.precision(planned)})
        steps = self.planner(job, config, corpus).estimate(usual, parent, seconds).steps
        return plan(config, corpus, self.ranks, parent, expected_steps=steps)

    def make_network(self, config: Config, corpus: Corpus) -> Network:
        vocab_size, sequences = corpus.tokenizer.size, int(config.batch_size) // self.ranks
        self.hardware.require_memory_for(config.meta_network(vocab_size), sequences)
        torch.default_generator.manual_seed(config.seed)
        return config.network(vocab_size)


def _check_net(config: Config) -> None:
    network = sizing.usual(sizing.with_open_keys(config), ranks=1).meta_network()
    defaults = sizing.constructor_defaults(type(network.net))
    for name in settings_that_miss_a_part(config.model):
        if (value := config.model[name]) not in (AUTO, defaults.get(f"model.{name}")):
            log.warning(
                "model.%s=%s may not reach your part. Its constructor needs a parameter %s with no "
                "default, unless it calls the stock code that applies this setting.",
                *(name, value, name),
            )
    no_tokenizer: Any = None
    if "model.context" not in config.open_keys() or not config.budget.minutes:
        validation = config.validation
        choose_window(NeuralModel(network, no_tokenizer), validation.window, validation.stride)
    optimizer = optimizer_for(config.optimizer, type(network.net), network.vocab_size)
    any_length = FitLength(1000 if any(config.length) else None, 10, clock=lambda: (0, 1))
    make_schedule(network, any_length, optimizer, config.scheduler)


def prepare_net(machine: Machine, job: Job, corpus: Corpus) -> "NetFit":
    """Plan and build a job's only net."""
    config, parent = job.config, None
    # Once there is a checkpoint, the parent is not needed, and may be gone.
    if config.init_from and not hf_model_of(config.init_from) and not _run_with_checkpoint(config):
        [parent] = nets_of(Run.open(config.init_from))
    facts = parent.for_plan(corpus) if parent else None

    planner = machine.planner(job, config, corpus) if job.follows_clock else None
    closing_seconds = planner.budget.closing_seconds() if planner else 0
    if planner and not job.earlier.ends:  # one that resumes or copies a plan needs no timing
        planner.warn_if_too_short([planner.estimate(config, facts, 0)], closing_seconds)
        seconds = planner.seconds_left() - closing_seconds
        if config.context_mixing is True:
            seconds -= training_counts.SHARE_OF_BUDGET * job.allowed_seconds
        planned = planner.plan(config, facts, seconds)
    else:
        planned = machine.plan(job, config, corpus, facts)
    planned = job.with_earlier_choices(planned)
    deadline = planner.deadline(planned, closing_seconds) if planner else None
    if not job.resumed:
        run_folder.announce(planned, "this run")
    return NetFit(machine, planned, corpus, parent, job.earlier.continuation, deadline)


def _run_with_checkpoint(config: Config) -> Run | None:
    run = resumed_run(config.out, config.resume)
    return run if run and run.checkpoint.exists() and not config.trainer.fast_dev_run else None


class NetFit:
    """A net that is ready to train. Only `fit` writes to the run folder."""

    def __init__(
        self,
        machine: Machine,
        planned: Plan,
        corpus: Corpus,
        parent: ParentNet | None,
        earlier: Continuation | None,
        deadline: Deadline | None,
    ) -> None:
        """`earlier` is what a run that this one resumes or repeats knew of the parent."""
        self.plan, self._machine, config = planned, machine, planned.config
        self.deadline = deadline or (Deadline(planned.ends) if planned.ends else None)
        resumed = _run_with_checkpoint(config)
        self._checkpoint = read_checkpoint(resumed) if resumed else None
        self._checkpoint_path = resumed.checkpoint if resumed else None

        network = machine.make_network(config, corpus)
        if not (config.init_from and resumed):
            initialize_weights(
                network, corpus, config.init_from, parent.weights if parent else None
            )
        network.require_causal()
        self._compile = compile_setting(config, corpus, machine.hardware)
        self._module = LanguageModule(
            network,
            corpus.tokenizer,
            config.optimizer,
            config.seed,
            scheduler=config.scheduler,
            loss=config.loss,
            window=config.validation.window,
            stride=config.validation.stride,
            compile=self._compile,
            lr_scale=float(config.lr_scale),
        )

        # With its parent's seed alone, a continued run would train on the same batches again.
        self._batch_seed = int(sha256(parent.weights)[:7], 16) if parent else 0
        if earlier and earlier.batch_seed is not None:
            self._batch_seed = earlier.batch_seed
        self._parent, self._corpus = parent, corpus
        max_tokens: Any = config.validation.max_tokens
        self._data = TextDataModule(
            corpus,
            batch_size=config.batch_size,
            seed=config.seed + (self._batch_seed << 32),
            max_validation_tokens=max_tokens,
        )
        machine.process_group.join(start_local_ranks=False)

    def fit(self, run: Run | None) -> Trained | None:
        """Train a job's only net. Other ranks and a fast_dev_run pass None, and get None."""
        if self.deadline:
            self.deadline.run = run
        trained = self.train(run)
        self._machine.process_group.leave()
        return trained

    def train(self, run: Run | None) -> Trained | None:
        config, hardware = self.plan.config, self._machine.hardware
        step = self._checkpoint["global_step"] if self._checkpoint else 0
        if self._checkpoint:
            log.info("Resuming from step %d.", step)
        if run and self._parent:
            self._record_parent(run, self._parent)

        recorder, user_callbacks = RunRecorder(run, config.to_dict()), make_user_callbacks(config)
        callbacks = job_callbacks(config, recorder, user_callbacks, self.deadline)
        plugins = [CheckpointIO(self._checkpoint, user_callbacks)]
        with open_loggers(config.logger, run, config.to_dict(), user_callbacks, step) as loggers:
            trainer = make_trainer(self.plan, hardware, callbacks, loggers, plugins)
            with (
                self._machine.process_group.fitting(),
                self._torch_state(trainer),
                _explain_errors(),
            ):
                trainer.fit(self._module, datamodule=self._data, ckpt_path=self._checkpoint_path)

        if run is None:
            return None
        with run.updating() as record:
            record.ends = self.deadline.ends if self.deadline else None
            if hardware.accelerator == "cuda":
                record.peak_gpu_bytes = torch.cuda.max_memory_allocated()
        return Trained(recorder.best_model(self._module, trainer), recorder.best_log_probs)

    def _record_parent(self, run: Run, parent: ParentNet) -> None:
        """Keep what the run needs to know of its parent, even if that goes."""
        facts = parent.for_plan(self._corpus)
        with run.updating() as record:
            kept = record.continuation = record.continuation or Continuation()
            kept.earlier_tokens, kept.earlier_epochs = facts.tokens, facts.epochs
            kept.parent_cost, kept.batch_seed = run_folder.spent_on(parent.run), self._batch_seed

    @contextmanager
    def _torch_state(self, trainer: lightning.Trainer) -> Iterator[None]:
        """Take fast products during the fit, and restore the caller's random state after it."""
        on_gpu = (accelerator := self._machine.hardware.accelerator) == "cuda"
        gpus = [trainer.strategy.root_device] if on_gpu else []
        if on_gpu and torch.cuda.is_initialized():  # by an earlier job of a sweep, perhaps
            torch.cuda.reset_peak_memory_stats(gpus[0])
        if self._compile and not self._machine.embedded:
            torch.compiler.reset()  # or a sweep's ninth model would exceed the recompile limit
        with training_products(accelerator), torch.random.fork_rng(gpus):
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
