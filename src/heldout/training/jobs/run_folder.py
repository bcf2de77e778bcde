"""Begins and finishes a run folder, for `heldout train`, `heldout mix` and `RunWriter` alike."""

import math
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from heldout.data.corpus import Corpus
from heldout.models.sampling import Sampler, SamplingSettings
from heldout.runs import leakage, provenance
from heldout.runs.base_model import save_base_model_files
from heldout.runs.folder import Run
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import make_scores, score_text
from heldout.scoring.scores import Scores
from heldout.support.errors import Stopped
from heldout.training.config.settings import Settings
from heldout.training.jobs import continuation
from heldout.training.jobs.base import TrainedModel
from heldout.training.parent import parent_run
from heldout.training.signals import stopping_at_once

SAMPLE_TOP_P = 0.85  # the unlikeliest tokens would put a misspelling in almost every line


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
    before = run.meta() if run.exists else {}
    run.update_meta(
        status="running",
        id=before.get("id") or uuid.uuid4().hex[:12],
        **provenance.describe(corpus),
        training=before.get("training", {}),
        **meta,
    )
    run.write_tokenizer(corpus.tokenizer.to_json())
    run.write_config(config)


def record_ancestry(run: Run, corpus: Corpus, init_from: str | None) -> None:
    """Keep what the run needs of the model that it starts from, and check for leaked text."""
    leakage.record_and_check(run, corpus, parent_run(init_from))
    continuation.record_parent(run, init_from)
    if init_from:
        save_base_model_files(run, init_from)


def mark_stopped(run: Run, error: BaseException) -> None:
    if not isinstance(error, OSError):  # a full disk would refuse the status too
        interrupted = isinstance(error, Stopped | KeyboardInterrupt | SystemExit)
        run.update_meta(status="interrupted" if interrupted else "failed")


def save_results(
    run: Run, settings: Settings, corpus: Corpus, trained: TrainedModel | None
) -> None:
    """Write the validation scores and a sample of text, and mark the run as finished."""
    assert trained is not None
    with nullcontext() if settings.model_kind == "ngram" else stopping_at_once():
        trained = continuation.conclude(run, settings, corpus, trained)
        summary = write_validation_scores(run, corpus, trained)
        if settings.model_kind != "neural":
            write_single_metrics_row(run, summary)
        finish(run, trained.model, settings.sample_tokens, settings.seed)


def write_validation_scores(run: Run, corpus: Corpus, trained: TrainedModel) -> dict[str, Any]:
    return run.write_scores("validation", validation_scores(corpus, trained))


def validation_scores(corpus: Corpus, trained: TrainedModel) -> Scores:
    (model, log_probs), tokens = trained, corpus.validation
    text = corpus.splits["validation"].read()
    if log_probs is None:
        return score_text(model, text, tokens=tokens)
    return make_scores(model, text, tokens, log_probs, model.window, model.stride)


def write_single_metrics_row(run: Run, summary: Mapping[str, Any]) -> None:
    """Write the one line of metrics.jsonl for a model that takes no optimizer steps."""
    row = {"epoch": 1, "step": 0, "train_loss": None, "val_loss": summary["loss"]}
    row |= {"val_perplexity": summary["perplexity"], "val_tokens": summary["tokens"]}
    row |= {"val_capped": False, "tokens_per_second": None}
    for name, source in summary.get("sources", {}).items():
        row |= {f"val_{key}/{name}": source[key] for key in ("loss", "perplexity", "tokens")}
        if interval := source["perplexity_ci95"]:
            row[f"val_loss_margin/{name}"] = math.log(interval[1]) - source["loss"]
    run.write_metrics([row])


def finish(run: Run, model: LanguageModel, sample_tokens: int, seed: int) -> None:
    sampling = SamplingSettings(sample_tokens, top_p=SAMPLE_TOP_P, seed=seed)
    run.write_samples("".join(Sampler(model, sampling).generate()))
    run.update_meta(status="finished")
    run.delete_scores_so_far()
