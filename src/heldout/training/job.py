"""One training job of any kind: check, prepare the data, claim a folder, train, and finish it."""

import dataclasses
from pathlib import Path
from typing import Any, Protocol

from heldout.data.corpus import Corpus, prepare
from heldout.data.tokenizer import Tokenizer
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.models.sampling import Sampler, Sampling
from heldout.runs.folder import Run, model_label
from heldout.scoring.model import LanguageModel, LogProbs
from heldout.scoring.scorer import make_scores, score_text
from heldout.support import machine, schema
from heldout.support.errors import Stopped, log, require
from heldout.training import launch, provenance
from heldout.training.config import Settings


class Job(Protocol):
    ranks: int

    def prepare(self, corpus: Corpus) -> None: ...
    def facts(self) -> dict[str, Any]: ...
    def fit(
        self, run: Run | None, checkpoint: Path | None
    ) -> tuple[LanguageModel, LogProbs | None]: ...


class NgramJob:
    ranks = 1

    def __init__(self, settings: Settings) -> None:
        self.settings = schema.build(NgramSettings, settings.model_arguments, "model.")

    def prepare(self, corpus: Corpus) -> None:
        self.model = NgramModel.train(corpus.train, corpus.tokenizer, self.settings)

    def facts(self) -> dict[str, Any]:
        return {"ngrams": [len(table.keys) for table in self.model.tables], "device": "cpu"}

    def fit(self, run: Run | None, checkpoint: Path | None) -> tuple[LanguageModel, None]:
        if run is not None:
            run.write_model(self.model.description(), self.model.weights())
        return self.model, None


def make_job(settings: Settings) -> Job:
    """Checks the model's and trainer's settings, and does no work."""
    machine.keep_freed_memory()
    if settings.is_ngram:
        return NgramJob(settings)
    from heldout.training.startup import quick_imports

    with quick_imports():
        from heldout.training.fit import NeuralJob
    return NeuralJob(settings)


def train(settings: Settings, job: Job | None = None) -> Run | None:
    """The finished run; None on every rank but the first, which alone writes."""
    leads = launch.global_rank() == 0
    run = Run(Path(settings.out).expanduser()) if settings.out else None
    require(run or not settings.resume, "resume=true needs out=DIR, the run to continue.")
    # The other ranks may find the folder that the first has just begun.
    if run and (leads or run.finished) and not (settings.resume and run.exists):
        run.require_unused()
    job = job or make_job(settings)
    require(job.ranks == 1 or settings.data.path != "-", "Ranks cannot share standard input.")
    settings = dataclasses.replace(settings, data=settings.data.settled())

    corpus = load_corpus(settings)
    if run and settings.resume and run.exists:
        provenance.require_same_job(run, settings, corpus)
        if run.finished:
            log.info("%s is already finished.", run.folder)
            return run if leads else None
    job.prepare(corpus)
    if not leads:
        job.fit(None, _checkpoint(run, settings))
        return None

    corpus.warn_of_flaws()
    run = run or Run.new(Path("runs"), model_label(settings.model["_target_"]))
    with run.locked():
        if run.finished or not (settings.resume and run.exists):  # another job may have been first
            run.require_unused()
        _train_in(run, job, dataclasses.replace(settings, out=str(run.folder)), corpus)
    return run


def load_corpus(settings: Settings) -> Corpus:
    start = Run.open(settings.init_from) if settings.init_from else None
    corpus = prepare(
        settings.data, start.tokenizer(Tokenizer.from_json) if start else settings.tokenizer
    )
    sizes = len(corpus.train), len(corpus.validation)
    require(
        min(sizes) > 0,
        f"The text is too short: it gives {sizes[0]} training and {sizes[1]} validation tokens, "
        "and each split needs at least 1 (a net needs 32 to train on). Give more text.",
    )
    return corpus


def _checkpoint(run: Run | None, settings: Settings) -> Path | None:
    return run.checkpoint if run and settings.resume and run.checkpoint.exists() else None


def _train_in(run: Run, job: Job, settings: Settings, corpus: Corpus) -> None:
    log.info(
        "%s: %s training and %s validation tokens (%s, vocabulary %s). Writing to %s",
        *(corpus.label, f"{len(corpus.train):,}", f"{len(corpus.validation):,}"),
        *(corpus.tokenizer.kind, f"{corpus.tokenizer.size:,}", run.folder),
    )
    run.update_meta(status="running", **provenance.describe(corpus), training=job.facts())
    run.write_config(dataclasses.asdict(settings))
    run.write_tokenizer(corpus.tokenizer.to_json())
    try:
        model, log_probs = job.fit(run, _checkpoint(run, settings))
    except (Stopped, KeyboardInterrupt):
        run.update_meta(status="interrupted")
        log.info("To continue, repeat the command with: out=%s resume=true", run.folder)
        raise
    except OSError:  # a full disk would refuse the status too
        raise
    except Exception:
        run.update_meta(status="failed")
        raise

    text, tokens = corpus.splits["validation"].read(), corpus.validation
    if log_probs is None:
        scores = score_text(model, text, tokens=tokens)
    else:
        scores = make_scores(model, text, tokens, log_probs, model.window, model.stride)
    figures = run.write_scores("validation", scores)
    if settings.is_ngram:
        row = {"epoch": 1, "step": 0, "train_loss": None, "val_loss": figures["loss"]}
        row |= {"val_perplexity": figures["perplexity"], "val_tokens": figures["tokens"]}
        run.write_metrics([row | {"val_capped": False, "tokens_per_second": None}])
    sampler = Sampler(model, Sampling(settings.sample_tokens, seed=settings.seed))
    run.write_samples("".join(sampler.write()))
    run.update_meta(status="finished")
