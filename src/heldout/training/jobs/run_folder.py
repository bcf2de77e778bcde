"""Begins and finishes a run folder, for `heldout train` and `RunWriter` alike."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from heldout.data.corpus import Corpus
from heldout.models.sampling import Sampler, Sampling
from heldout.runs import provenance
from heldout.runs.folder import FORMAT_VERSION, Run
from heldout.scoring.model import LanguageModel, LogProbs
from heldout.scoring.scorer import make_scores, score_text
from heldout.support.errors import Stopped
from heldout.training.config.settings import Settings
from heldout.training.signals import stopping_at_once


def write_whole(
    run: Run,
    corpus: Corpus,
    settings: Settings,
    fit: Callable[[Run], tuple[LanguageModel | None, LogProbs | None]],
) -> None:
    asked = settings.invocation
    facts = {"choices": dict(asked.choices), "kept": sorted(asked.kept), "job": asked.job}
    begin(run, corpus, settings.to_config(), **facts)
    try:
        model, log_probs = fit(run)
        assert model is not None
        with nullcontext() if settings.is_ngram else stopping_at_once():
            figures = write_validation(run, corpus, model, log_probs)
            if settings.is_ngram or settings.is_mixture:
                write_only_row(run, figures)
            finish(run, model, settings.sample_tokens, settings.seed)
    except BaseException as error:
        mark_stopped(run, error)
        raise


def begin(run: Run, corpus: Corpus, config: Mapping[str, Any], **facts: Any) -> None:
    before = run.meta() if run.exists else {}
    run.update_meta(
        format_version=FORMAT_VERSION,
        status="running",
        id=before.get("id") or uuid.uuid4().hex[:12],
        **provenance.describe(corpus),
        training=before.get("training", {}),
        **facts,
    )
    run.write_tokenizer(corpus.tokenizer.to_json())
    run.write_config(config)


def mark_stopped(run: Run, error: BaseException) -> None:
    if not isinstance(error, OSError):  # a full disk would refuse the status too
        interrupted = isinstance(error, Stopped | KeyboardInterrupt | SystemExit)
        run.update_meta(status="interrupted" if interrupted else "failed")


def write_validation(
    run: Run, corpus: Corpus, model: LanguageModel, log_probs: LogProbs | None
) -> dict[str, Any]:
    """`log_probs` are those of the whole validation text, if they are at hand."""
    text, tokens = corpus.splits["validation"].read(), corpus.validation
    if log_probs is None:
        scores = score_text(model, text, tokens=tokens)
    else:
        scores = make_scores(model, text, tokens, log_probs, model.window, model.stride)
    return run.write_scores("validation", scores)


def write_only_row(run: Run, figures: Mapping[str, Any]) -> None:
    """The metrics of a model that takes no steps."""
    row = {"epoch": 1, "step": 0, "train_loss": None, "val_loss": figures["loss"]}
    row |= {"val_perplexity": figures["perplexity"], "val_tokens": figures["tokens"]}
    run.write_metrics([row | {"val_capped": False, "tokens_per_second": None}])


def finish(run: Run, model: LanguageModel, sample_tokens: int, seed: int) -> None:
    run.write_samples("".join(Sampler(model, Sampling(sample_tokens, seed=seed)).write()))
    run.update_meta(status="finished")
