"""One training job of any kind: check, prepare the data, claim a folder, train, and finish it."""

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from heldout.data.corpus import Corpus, prepare
from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.data.tokenizers.pretrained import load_tokenizer
from heldout.data.tokenizers.vocabulary import TokenizerSettings
from heldout.runs import record
from heldout.runs.folder import Run, model_label
from heldout.scoring.model import LanguageModel, LogProbs
from heldout.support import machine
from heldout.support.errors import Stopped, log, require
from heldout.training import runtime
from heldout.training.config.fine_tuning import hf_model_of
from heldout.training.config.saved import resumed_run
from heldout.training.config.settings import Settings
from heldout.training.distributed import launch
from heldout.training.jobs import run_folder
from heldout.training.jobs.ngram import NgramJob


class Job(Protocol):
    ranks: int
    settings: Settings  # with what `prepare` has chosen

    def prepare(self, corpus: Corpus) -> None: ...
    def together(self) -> AbstractContextManager[None]: ...
    def fit(self, run: Run | None) -> tuple[LanguageModel | None, LogProbs | None]: ...


@contextmanager
def checked_job(settings: Settings) -> Iterator[Job]:
    """Checks the model's and trainer's settings, and does no work."""
    embedded = settings.invocation.embedded
    if not embedded:
        machine.keep_freed_memory()
    if settings.is_ngram:
        yield NgramJob(settings)
        return
    with nullcontext() if embedded else runtime.quick_imports():
        from heldout.training.jobs.mixture import MixtureJob
        from heldout.training.jobs.net_job import NetJob
    with runtime.training_scope():
        yield MixtureJob(settings) if settings.is_mixture else NetJob(settings)


def train(settings: Settings, job: Job | None = None) -> Run | None:
    """The finished run. None after a fast_dev_run, and on every rank but the first."""
    leads, trial = launch.global_rank() == 0, settings.trainer.fast_dev_run
    run = Run(Path(settings.out).expanduser()) if settings.out else None
    require(run or not settings.resume, "resume=true needs out=DIR, the run to continue.")
    # A child starts after rank 0 has begun the folder. Other ranks meet before it does.
    if run and not (trial or launch.is_child() or (settings.resume and run.exists)):
        run.require_unused()
    if run and run.finished and settings.resume and not trial:
        record.require_same_job(run, settings.to_config(), load_corpus(settings))
        log.info("%s is already finished.", run.folder)
        return run if leads else None
    with nullcontext(job) if job else checked_job(settings) as job:
        require(job.ranks == 1 or settings.data.path != "-", "Ranks cannot share standard input.")
        settings = job.settings = dataclasses.replace(settings, data=settings.data.settled())
        corpus = load_corpus(settings)
        if run and not trial and settings.resume and run.exists:
            record.require_same_job(run, settings.to_config(), corpus)
        job.prepare(corpus)
        with job.together():
            if leads and not trial:
                return _claim_and_train(run, job, job.settings, corpus)
            job.fit(None)
    log.info("The fast_dev_run went through. It saves nothing.")
    return None


def _claim_and_train(run: Run | None, job: Job, settings: Settings, corpus: Corpus) -> Run:
    corpus.warn_of_flaws()
    run = run or Run.new(Path("runs"), model_label(settings.model["_target_"]))
    with run.locked():
        if run.finished or not (settings.resume and run.exists):  # another job may have been first
            run.require_unused()
        _train_in(run, job, dataclasses.replace(settings, out=str(run.folder)), corpus)
    return run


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
    """One that was not learned from this text comes from the run, once there is one."""
    is_given = settings.init_from or settings.tokenizer.kind == "pretrained"
    if is_given and (resumed := resumed_run(settings.out, settings.resume)):
        return resumed.tokenizer(tokenizer_from_json)
    if checkpoint := hf_model_of(settings.init_from):
        return load_tokenizer(checkpoint.name, with_start_token=True)
    if settings.init_from:
        return Run.open(settings.init_from).tokenizer(tokenizer_from_json)
    return settings.tokenizer


def _train_in(run: Run, job: Job, settings: Settings, corpus: Corpus) -> None:
    log.info(
        "%s: %s training and %s validation tokens (%s, vocabulary %s). Writing to %s",
        *(corpus.label, f"{len(corpus.train):,}", f"{len(corpus.validation):,}"),
        *(corpus.tokenizer.kind, f"{corpus.tokenizer.size:,}", run.folder),
    )
    try:
        run_folder.write_whole(run, corpus, settings, job.fit)
    except (Stopped, KeyboardInterrupt):
        log.info("To continue: heldout train out=%s resume=true", run.folder)
        raise
