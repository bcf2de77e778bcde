"""Trains one net with Lightning: builds its module, its data and its Trainer from a plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lightning
import numpy as np
import safetensors.torch
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from heldout import sizing
from heldout.config import AUTO, Config
from heldout.data.corpus import Corpus
from heldout.data.hf_models import PRETRAINED_PREFIX, HfModel
from heldout.data.tokenizers.base import Ids
from heldout.job import Job, resumed_run
from heldout.models.devices import training_products
from heldout.models.neural import NeuralModel
from heldout.nets.head import Head
from heldout.nets.network import Network
from heldout.nets.parts import settings_that_miss_a_part
from heldout.parent import ParentNet, hf_model_of, nets_of
from heldout.plan import Plan, optimizer_for
from heldout.runs import training_counts
from heldout.runs.folder import Run
from heldout.runs.migrations.model import accept_stored_names
from heldout.runs.record import Continuation
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory, log, require
from heldout.support.files import sha256
from heldout.training.checkpoints import CheckpointIO, read_checkpoint
from heldout.training.datamodule import TextDataModule
from heldout.training.environment.hardware import Hardware
from heldout.training.environment.ranks import Machine
from heldout.training.jobs import run_folder
from heldout.training.jobs.callbacks import job_callbacks
from heldout.training.jobs.run_folder import Trained
from heldout.training.jobs.time_budget import Deadline, Planner
from heldout.training.jobs.trainer import (
    check_loggers,
    make_trainer,
    make_user_callbacks,
    open_loggers,
)
from heldout.training.module import LanguageModule
from heldout.training.records.run_writer import RunRecorder
from heldout.training.schedules import FitLength, make_schedule


def machine_for(job: Job, nets: Sequence[Config]) -> Machine:
    """Refuse whatever is wrong with the settings of a job's `nets`, before any text is read."""
    hardware = Hardware.choose(job.config.trainer, job.embedded)
    require(
        hardware.ranks == 1 or "-" not in job.config.data.locations,
        "Several ranks cannot share standard input. Name a file in data.path.",
    )
    for config in nets:
        _check_net(config)
    check_loggers(job.config.logger)
    # This Trainer never fits. It lets Lightning check its arguments, and can start the ranks.
    unused = make_trainer(Plan(nets[0]), hardware, make_user_callbacks(job.config))
    return Machine(hardware, unused.strategy, job.embedded)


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


def prepare_net(planner: Planner) -> "NetFit":
    """Plan and build a job's only net."""
    job, config, parent = planner.job, planner.job.config, None
    # Once there is a checkpoint, the parent is not needed, and may be gone.
    if config.init_from and not hf_model_of(config.init_from) and not _run_with_checkpoint(config):
        [parent] = nets_of(Run.open(config.init_from))
    facts = parent.for_plan(planner.corpus) if parent else None

    closing_seconds = planner.budget.closing_seconds()
    if job.follows_clock:
        planner.start_ranks(config)
    if job.follows_clock and not job.earlier.ends:  # one that resumes or copies a plan is not timed
        planner.warn_if_too_short([planner.estimate(config, facts, 0)], closing_seconds)
        seconds = planner.seconds_left() - closing_seconds
        if config.context_mixing is True:
            seconds -= training_counts.SHARE_OF_BUDGET * job.allowed_seconds
        planned = planner.plan(config, facts, seconds)
    else:
        planned = planner.plan_without_budget(config, facts)
    planned = job.with_earlier_choices(planned)
    deadline = planner.deadline(planned, closing_seconds) if job.follows_clock else None
    if not job.resumed:
        run_folder.announce(planned, "this run")
    return NetFit(planner, planned, parent, job.earlier.continuation, deadline)


def _run_with_checkpoint(config: Config) -> Run | None:
    run = resumed_run(config.out, config.resume)
    return run if run and run.checkpoint.exists() and not config.trainer.fast_dev_run else None


class NetFit:
    """A net that is ready to train. Only `fit` writes to the run folder."""

    def __init__(
        self,
        planner: Planner,
        planned: Plan,
        parent: ParentNet | None,
        earlier: Continuation | None,
        deadline: Deadline | None,
    ) -> None:
        """`earlier` is what a run that this one resumes or repeats knew of the parent."""
        self.plan, self._machine = planned, planner.machine
        config, corpus = planned.config, planner.corpus
        self._is_member = planner.job.config.model_kind == "mixture"
        self.deadline = deadline or (Deadline(planned.ends) if planned.ends else None)
        resumed = _run_with_checkpoint(config)
        self._checkpoint = read_checkpoint(resumed) if resumed else None
        self._checkpoint_path = resumed.checkpoint if resumed else None

        network = self._machine.hardware.new_network(config, corpus.tokenizer.size)
        if not (config.init_from and resumed):
            _initialize_weights(network, corpus, config.init_from, parent)
        network.require_causal()
        self._compile = planner.compile_setting(config)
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
        self._machine.join(start_local_ranks=False)

    def fit(self, run: Run | None) -> Trained | None:
        """Train, and save to `run`. Other ranks and a fast_dev_run pass None, and get None."""
        if self.deadline and not self._is_member:
            self.deadline.run = run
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
            with self._machine.fitting(), self._torch_state(trainer), _explain_errors():
                trainer.fit(self._module, datamodule=self._data, ckpt_path=self._checkpoint_path)

        if not self._is_member:
            self._machine.leave()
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


# The weights that training starts from: a saved net's, a pretrained model's, or new ones.

_TOKENS_FOR_UNIGRAM_COUNTS = 10_000_000


def _initialize_weights(
    network: Network, corpus: Corpus, init_from: str | None, parent: ParentNet | None
) -> None:
    if parent:
        accept_stored_names(network)
        weights, own = safetensors.torch.load(parent.weights), network.state_dict()
        if (name := "net.positions.weight") in own.keys() & weights.keys():
            # model.context may have changed. Any further positions keep their random start.
            weights[name] = torch.cat(
                [weights[name][: len(own[name])], own[name][len(weights[name]) :]]
            )
        network.load_weights(weights)
    elif init_from:
        _load_pretrained(network, corpus, init_from)
    elif isinstance(network.head, Head):  # the net keeps its random weights
        counts = torch.from_numpy(_unigram_counts(corpus, network.vocab_size))
        ids_follow_frequency = corpus.tokenizer.kind != "pretrained"
        network.head.init_from_unigram_counts(counts, ids_follow_frequency)


def _unigram_counts(corpus: Corpus, vocab_size: int) -> Ids:
    """Count the tokens at the start of the text, or of each source in proportion to its weight."""
    total = min(len(corpus.train), _TOKENS_FOR_UNIGRAM_COUNTS)
    if not corpus.is_weighted:
        return np.bincount(corpus.train[:total], minlength=vocab_size)
    counts = np.zeros(vocab_size)
    for name, (start, end) in corpus.train_sources.items():
        tokens = corpus.train[start:end][:total]
        scale = corpus.shares[name] * total / max(1, len(tokens))
        counts += scale * np.bincount(tokens, minlength=vocab_size)
    return counts.round().astype(np.int64)


def _load_pretrained(network: Network, corpus: Corpus, init_from: str) -> None:
    from heldout.nets.pretrained import is_causal

    hf_model = HfModel(init_from.removeprefix(PRETRAINED_PREFIX))
    loaded = hf_model.model()
    require(is_causal(loaded), hf_model.not_causal_message)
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
