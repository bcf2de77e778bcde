"""TEMPORARY: the glue between Settings and runs/writing.py."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from heldout.data.corpus import Corpus
from heldout.runs import leakage
from heldout.runs import writing as folders
from heldout.runs.base_model import save_base_model_files
from heldout.runs.folder import Run
from heldout.runs.writing import SAMPLE_TOP_P as SAMPLE_TOP_P
from heldout.runs.writing import mark_stopped as mark_stopped
from heldout.scoring.scores import Scores
from heldout.training.config.settings import Settings
from heldout.training.jobs import continuation
from heldout.training.jobs.base import TrainedModel
from heldout.training.parent import parent_run
from heldout.training.runtime import stopping_at_once


@contextmanager
def writing(run: Run, settings: Settings, corpus: Corpus) -> Iterator[None]:
    """Begin the run, and mark it as interrupted or failed if the block raises."""
    origins, invocation = settings.origins, settings.invocation
    begin(
        run,
        corpus,
        settings.to_config(),
        choices=dict(invocation.groups),  # the option of each Hydra config group
        kept=sorted(origins.typed),  # the keys that were overridden on the command line
        chosen=dict(origins.chosen),  # the values that heldout chose automatically
        requested=dict(origins.requested),  # the values before they were shrunk for a tiny text
        job=invocation.submitit_job,
    )
    try:
        yield
    except BaseException as error:
        mark_stopped(run, error)
        raise


def begin(run: Run, corpus: Corpus, config: Mapping[str, Any], **meta: Any) -> None:
    folders.begin(run, corpus, config)
    run.update_meta(**meta)


def record_ancestry(run: Run, corpus: Corpus, init_from: str | None) -> None:
    """Keep what the run needs of the model that it starts from, and check for leaked text."""
    leakage.record_and_check(run, corpus, parent_run(init_from))
    continuation.record_parent(run, init_from)
    if init_from:
        save_base_model_files(run, init_from)


def save_results(
    run: Run, settings: Settings, corpus: Corpus, trained: TrainedModel | None
) -> None:
    """Write the validation scores and a sample of text, and mark the run as finished."""
    assert trained is not None
    with nullcontext() if settings.model_kind == "ngram" else stopping_at_once():
        trained = continuation.conclude(run, settings, corpus, trained)
        scores = validation_scores(corpus, trained)
        folders.finish(run, trained.model, scores, settings.sample_tokens, settings.seed)


def write_validation_scores(run: Run, corpus: Corpus, trained: TrainedModel) -> dict[str, Any]:
    return run.write_scores("validation", validation_scores(corpus, trained))


def validation_scores(corpus: Corpus, trained: TrainedModel) -> Scores:
    return folders.validation_scores(corpus, *trained)


def finish(run: Run, model: Any, sample_tokens: int, seed: int) -> None:
    folders.finish(run, model, run.scores("validation"), sample_tokens, seed)
