"""`heldout train`, from resolved settings to a finished run folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from heldout.data.corpus import Corpus, prepare
from heldout.data.corpus_warnings import warn_of_flaws
from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.data.tokenizers.pretrained import load_tokenizer
from heldout.data.tokenizers.vocabulary import TokenizerSettings
from heldout.runs.folder import Run, model_label
from heldout.runs.loading import run_tokenizer
from heldout.support import machine, user_code
from heldout.support.errors import Stopped, log, require
from heldout.training import runtime
from heldout.training.budget import preparing
from heldout.training.config.fine_tuning import hf_model_of
from heldout.training.config.inherited_code import inherited_code
from heldout.training.config.saved import resumed_run
from heldout.training.config.settings import Settings
from heldout.training.distributed import launch
from heldout.training.jobs import context_counts, run_folder
from heldout.training.jobs.base import Job
from heldout.training.jobs.ngram import NgramJob
from heldout.training.parent import parent_run
from heldout.training.resume.same_job import require_same_job


def train(settings: Settings) -> Run | None:
    """Train a model of any kind, and return its run.

    The result is None after a fast_dev_run, and on every rank but the first.
    """
    is_first_rank, saves = launch.global_rank() == 0, not settings.trainer.fast_dev_run
    require(settings.out or not settings.resume, "resume=true needs out=DIR, the run to continue.")
    resumed = _check_folder(settings) if saves else None
    if resumed and resumed.finished:
        corpus = load_corpus(settings)
        require_same_job(resumed, settings.to_config(), corpus)
        log.info("%s is already finished.", resumed.folder)
        if is_first_rank and "context_mixing" in settings.origins.typed:
            context_counts.add_to_finished_run(resumed, settings, corpus)
        return resumed if is_first_rank else None

    with _job_for(settings) as job:  # wrong settings are refused here, before any work
        require(
            job.world_size == 1 or "-" not in settings.data.locations,
            "Several ranks cannot share standard input. Name a file in data.path.",
        )
        job.settings = job.settings.with_values({"data": settings.data.with_absolute_paths()})
        with preparing.warning_if_slow(job.settings):
            corpus = load_corpus(job.settings)
        job.settings = job.settings.with_values({"data": corpus.data_settings})
        if resumed:
            require_same_job(resumed, job.settings.to_config(), corpus)
        counts_contexts = context_counts.is_wanted(job.settings, corpus)

        job.plan(corpus)  # chooses what the user left open, from the text and the time budget
        job.build(corpus)  # makes the model, and for a net its LightningModule and DataModule

        if not (is_first_rank and saves):
            job.fit(None)
            log.info("The fast_dev_run succeeded. It saves nothing.")  # other ranks log nothing
            return None
        with _claimed_folder(job, corpus) as run, run_folder.writing(run, job.settings, corpus):
            run_folder.record_ancestry(run, corpus, settings.init_from)
            if counts_contexts and not run.has_context_model:  # a resumed run has them already
                context_counts.save(run, job.settings, corpus)
            trained = job.fit(run)
            run_folder.save_results(run, job.settings, corpus, trained)
    return run


def check(settings: Settings) -> Corpus:
    """Refuse settings that `train` would refuse at its start. This trains and writes nothing.

    It also imports the libraries and tokenizes the text, so that no job's time budget has to.
    """
    with _job_for(settings) as job:
        corpus = load_corpus(job.settings)
        context_counts.is_wanted(job.settings, corpus)
        return corpus


def load_corpus(settings: Settings) -> Corpus:
    corpus = prepare(settings.data, _tokenizer(settings))
    sizes = len(corpus.train), len(corpus.validation)
    require(
        min(sizes) > 0,
        f"The text is too short: it gives {sizes[0]} training and {sizes[1]} validation tokens, "
        "and each split needs at least 1 (a net needs 32 to train on). Give more text.",
    )
    return corpus


def _tokenizer(settings: Settings) -> Tokenizer | TokenizerSettings:
    """Return the tokenizer that the job is given, or else the settings for learning one."""
    is_given = settings.init_from or settings.tokenizer.kind == "pretrained"
    if is_given and (resumed := resumed_run(settings.out, settings.resume)):
        return resumed.tokenizer(tokenizer_from_json)  # its source may be gone by now
    if hf_model := hf_model_of(settings.init_from):
        return load_tokenizer(
            hf_model.name, with_start_token=True, start_id=settings.model["start_id"]
        )
    if settings.init_from:
        return run_tokenizer(Run.open(settings.init_from))
    return settings.tokenizer


def _check_folder(settings: Settings) -> Run | None:
    """Return the run to resume, if there is one. Otherwise refuse an `out` that is in use."""
    run = settings.requested_run
    if run and settings.resume and run.exists:
        return run
    if run and not launch.is_child():  # Lightning starts a child after rank 0 has begun to write
        run.require_unused()
    return None


@contextmanager
def _job_for(settings: Settings) -> Iterator[Job]:
    """Make the job for this kind of model, with the process set up for it meanwhile."""
    embedded = settings.invocation.embedded
    if not embedded:
        machine.keep_freed_memory()
    if settings.model_kind == "ngram":  # it needs neither torch nor Lightning
        yield NgramJob(settings)
        return
    with nullcontext() if embedded else runtime.quick_imports():
        from heldout.training.jobs.mixture import MixtureJob
        from heldout.training.jobs.neural import NeuralJob
    with (
        runtime.training_scope(cpu_only=settings.trainer.accelerator == "cpu"),
        user_code.using(inherited_code(settings)),
    ):
        job = MixtureJob(settings) if settings.model_kind == "mixture" else NeuralJob(settings)
        with job.process_group.ending_all_ranks_on_error():
            yield job


@contextmanager
def _claimed_folder(job: Job, corpus: Corpus) -> Iterator[Run]:
    """Lock the job's folder, which is a new one under runs/ if `out` names none."""
    settings = job.settings
    warn_of_flaws(corpus, has_parent=bool(parent_run(settings.init_from)))
    run = settings.requested_run or Run.new(Path("runs"), model_label(settings.model["_target_"]))
    with run.locked():
        if run.finished or not (settings.resume and run.exists):  # another job may have been first
            run.require_unused()
        job.settings = settings.with_values({"out": str(run.folder)})
        log.info(
            "%s: %s training and %s validation tokens (%s tokenizer, vocabulary of %s). "
            "Writing to %s",
            *(corpus.label, f"{len(corpus.train):,}", f"{len(corpus.validation):,}"),
            *(corpus.tokenizer.kind, f"{corpus.tokenizer.size:,}", run.folder),
        )
        try:
            yield run
        except (Stopped, KeyboardInterrupt):
            log.info("To continue: heldout train out=%s resume=true", run.folder)
            raise
