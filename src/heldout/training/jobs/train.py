"""`heldout train`, from a job to a finished run folder: read the text, plan, fit and save."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from heldout.config import Config
from heldout.data.corpus import Corpus, prepare
from heldout.data.settings import TokenizerSettings
from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.data.tokenizers.pretrained import load_tokenizer
from heldout.job import Job, require_same_job
from heldout.parent import has_same_text, hf_model_of, nets_of, parent_run
from heldout.plan import plan
from heldout.runs import leakage, training_counts
from heldout.runs.folder import Run, model_label
from heldout.runs.loading import run_tokenizer
from heldout.runs.migrations.tables import recover_tables
from heldout.runs.saved_code import models_of, read_code
from heldout.scoring.scores import require_enough
from heldout.sizing import warn_of_idle_gpus
from heldout.support import trust, user_code
from heldout.support.errors import Stopped, log, require
from heldout.support.machine import keep_freed_memory
from heldout.support.terminal import heldout_command
from heldout.training.environment import launchers, process_state
from heldout.training.jobs import run_folder
from heldout.training.jobs.ngram import NgramFit, ngram_settings
from heldout.training.records.input_hashes import require_same_inputs

if TYPE_CHECKING:
    from heldout.training.jobs.mixture import MixtureFit
    from heldout.training.jobs.net import NetFit


def train(job: Job) -> Run | None:
    """Train a model of any kind, and return its run.

    The result is None after a fast_dev_run, and on every rank but the first.
    """
    is_first_rank, saves = launchers.global_rank() == 0, not job.config.trainer.fast_dev_run
    resumed = _check_folder(job.config) if saves else None
    if resumed and resumed.finished:
        _revisit(resumed, job, adds_counts=is_first_rank)
        return resumed if is_first_rank else None

    with _process_for(job) as build:  # wrong settings are refused here, before any work
        seconds_left = job.seconds_left()
        job, corpus = with_corpus(job)
        if job.follows_clock and seconds_left > 2 * max(0, job.seconds_left()):
            log.warning(
                "Preparing the text took over half of the time that budget.minutes had left. The "
                "tokens are cached now. Next time, run `heldout data` on a new text first."
            )
        require_same_inputs(job, corpus.splits)
        if resumed:
            require_same_job(resumed, job.config, corpus)
        _require_usable(job.config, corpus)
        ready = build(job, corpus)

        if not (is_first_rank and saves):
            ready.fit(None)
            log.info("The fast_dev_run succeeded. It saves nothing.")  # other ranks log nothing
            return None
        with _claimed_folder(job.config, corpus) as run:
            config = ready.plan.config.with_values({"out": str(run.folder)})
            ready.plan = replace(ready.plan, config=config)
            with run_folder.begun(run, ready.plan, corpus):
                with run.updating() as record:
                    record.choices, record.job = dict(job.groups), job.submitit_job
                job.record_time_in(run)
                run_folder.record_ancestry(run, corpus, config.init_from)
                with process_state.stopping_at_once():
                    training_counts.record(run, config.to_dict(), corpus)
                trained = ready.fit(run)
                job.record_time_in(run)
                run_folder.finish(run, config, corpus, trained)
    return run


def check(job: Job) -> tuple[Corpus, Config]:
    """Refuse what `train` would refuse at its start, and return the text and a planned config.

    This trains, times and writes nothing. It does import the libraries and tokenize the text, so
    that no job's time budget has to.
    """
    with _process_for(job):
        job, corpus = with_corpus(job)
        _require_usable(job.config, corpus)
        if job.config.model_kind != "neural":
            return corpus, job.config
        run = parent_run(job.config.init_from)
        parent = nets_of(run)[0].for_plan(corpus) if run else None
        return corpus, plan(job.config, corpus, parent=parent).config


def _require_usable(config: Config, corpus: Corpus) -> None:
    require_enough(corpus.repeats("validation"), "The validation text")
    training_counts.plan(config.to_dict(), corpus)  # which refuses what it cannot count
    if config.loss and config.model_kind != "ngram":
        from heldout.training.loss import require_usable_loss

        require_usable_loss(config.loss, corpus.tokenizer.size)


def with_corpus(job: Job) -> tuple[Job, Corpus]:
    """Prepare the text, and return it with a job whose config says how it was really split."""
    data, resumed = job.config.data.with_absolute_paths(), job.resumed
    # A run's tables are read again as they were then, unless the user now says otherwise.
    is_same = resumed and resumed.config()["data"] == job.config.to_dict()["data"]
    tables = (is_same and job.earlier.tables) or recover_tables(job.earlier, data)
    corpus = prepare(data, _tokenizer(job), tables)
    sizes = len(corpus.train), len(corpus.validation)
    require(
        min(sizes) > 0,
        f"The text is too short: it gives {sizes[0]} training and {sizes[1]} validation tokens, "
        "and each split needs at least 1 (a net needs 32 to train on). Give more text.",
    )
    parent = parent_run(init_from := job.config.init_from)
    corpus = leakage.with_ancestors(corpus, resumed, parent or init_from)
    if init_from and not resumed and not (parent and has_same_text(parent, corpus, "train")):
        corpus = replace(corpus, tokenizer=corpus.tokenizer.continued_on(corpus.train))
    return replace(job, config=job.config.replace(data=corpus.data_settings)), corpus


def _tokenizer(job: Job) -> Tokenizer | TokenizerSettings:
    """Return the tokenizer that the job is given, or else the settings for learning one."""
    config = job.config
    if resumed := job.resumed:  # the source of its tokenizer may be gone by now
        return resumed.tokenizer(tokenizer_from_json)
    if hf_model := hf_model_of(config.init_from):
        start_id = config.model["start_id"]
        return load_tokenizer(hf_model.name, with_start_token=True, start_id=start_id)
    return run_tokenizer(Run.open(config.init_from)) if config.init_from else config.tokenizer


def _check_folder(config: Config) -> Run | None:
    """Return the run to resume, if there is one. Otherwise refuse an `out` that is in use."""
    run = Run(Path(config.out).expanduser()) if config.out else None
    if run and config.resume and run.exists:
        return run
    if run and not launchers.is_child():  # Lightning starts a child after rank 0 has begun to write
        run.require_unused()
    return None


def _revisit(run: Run, job: Job, adds_counts: bool) -> None:
    """Answer resume=true for a finished run. All that it can still gain is `context_mixing`."""
    job, corpus = with_corpus(job)
    require_same_inputs(job, corpus.splits)
    require_same_job(run, job.config, corpus)
    log.info("%s is already finished.", run.folder)
    is_asked_for = job.config.context_mixing != run.config()["context_mixing"]
    is_missing = adds_counts and is_asked_for and not run.has_context_model
    if is_missing and training_counts.plan(job.config.to_dict(), corpus):
        with run.locked():
            training_counts.record(run, job.config.to_dict(), corpus)


@contextmanager
def _process_for(job: Job) -> Iterator[Callable[[Job, Corpus], "NetFit | NgramFit | MixtureFit"]]:
    """Check the job and set the process up for it. Yield what plans and builds its model."""
    config = job.config
    if not job.embedded:
        keep_freed_memory()
    if config.model_kind == "ngram":
        ngram_settings(config)
        yield lambda job, corpus: NgramFit(job.config, corpus)
        return
    with nullcontext() if job.embedded else process_state.quick_imports():
        from heldout.training.jobs.mixture import MixtureFit, Nets
        from heldout.training.jobs.net import machine_for, prepare_net
        from heldout.training.jobs.time_budget import Planner
    with (
        process_state.training_scope(cpu_only=config.trainer.accelerator == "cpu"),
        job.trusting(),
        user_code.using(_inherited_code(job)),
    ):
        is_mixture = config.model_kind == "mixture"
        machine = machine_for(job, nets := Nets(job).configs if is_mixture else [config])

        def build(job: Job, corpus: Corpus) -> "NetFit | MixtureFit":
            if machine.hardware.accelerator == "cuda":
                warn_of_idle_gpus(job.config, corpus, machine.ranks)
            planner = Planner(job, corpus, machine, len(nets))
            return MixtureFit(planner) if is_mixture else prepare_net(planner)

        with machine.ending_all_ranks_on_error():
            yield build


def _inherited_code(job: Job) -> user_code.Code:
    """Return the user's files as the resumed run had them, and its parent if that is needed."""
    run, codes = job.resumed, list[user_code.Code]()
    if run:
        codes = [read_code(each.code) for each in Run.all_in(run.members) or [run]]
    if not (run and run.checkpoint.exists()) and (parent := parent_run(job.config.init_from)):
        run = run or parent
        codes += parent.model(lambda saved, _: [each.get("code", {}) for each in models_of(saved)])
    code = {path: text for each in codes for path, text in each.items()}
    if run and code:
        require(
            all(code[path] == text for each in codes for path, text in each.items()),
            f"The members of {run.folder} were trained with different versions of one file. "
            "Continue each of them by itself, and mix the results.",
        )
        user_code.require_trusted(code)
        if changed := ", ".join(user_code.changed_files(code)):
            log.info("Using the copy of %s in %s, which it was trained with.", changed, run.folder)
    return code


@contextmanager
def _claimed_folder(config: Config, corpus: Corpus) -> Iterator[Run]:
    """Lock the job's folder, which is a new one under runs/ if `out` names none."""
    corpus.warn_of_flaws()
    label = model_label(config.model["_target_"])
    run = Run(Path(config.out).expanduser()) if config.out else Run.new(Path("runs"), label)
    with run.locked():
        if run.finished or not (config.resume and run.exists):  # another job may have been first
            run.require_unused()
        log.info(
            "%s: %s training and %s validation tokens (%s tokenizer, vocabulary of %s). "
            "Writing to %s",
            *(corpus.label, f"{len(corpus.train):,}", f"{len(corpus.validation):,}"),
            *(corpus.tokenizer.kind, f"{corpus.tokenizer.size:,}", run.folder),
        )
        try:
            yield run
        except (Stopped, KeyboardInterrupt):
            trusted = ["trust_code=true"] if trust.outside(trust.names_in(config.to_dict())) else []
            command = heldout_command("train", f"out={run.folder}", "resume=true", *trusted)
            log.info("To continue: %s", command)
            raise
