"""Sets a run that began with `init_from=RUN` beside its parent, once it has trained."""

from typing import Any

import numpy as np

from heldout.data.corpus import Corpus
from heldout.runs import leakage
from heldout.runs.cost import spent_on
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.scoring.model import LogProbs
from heldout.scoring.scorer import protocol_of, score_sequences, score_text
from heldout.support.errors import log
from heldout.training.config.settings import Settings
from heldout.training.jobs.base import TrainedModel
from heldout.training.parent import has_same_text, parent_run


def record(run: Run, **fields: Any) -> None:
    """Add to `continuation` in meta.json."""
    run.update_meta(continuation=run.meta().get("continuation", {}) | fields)


def record_parent(run: Run, init_from: str | None) -> None:
    """Note which weights a new run starts from, since another run may take their place."""
    parent = parent_run(init_from)
    if parent and "continuation" not in run.meta() and not run.checkpoint.exists():
        record(run, parent_sha256=parent.weights_sha256(), parent_cost=spent_on(parent))


def is_parent(parent: Run | None, run: Run) -> bool:
    digest = run.meta().get("continuation", {}).get("parent_sha256")
    return bool(parent and digest and parent.weights_sha256() == digest)


def tokens_to_rescore(settings: Settings, corpus: Corpus) -> int:
    """Return the length of the parent's validation text, if `conclude` is going to score it."""
    parent = parent_run(settings.init_from)
    if not (parent and parent.finished and parent.has_scores("validation")):
        return 0
    is_same_text = has_same_text(parent, corpus, "validation")
    return 0 if is_same_text else len(parent.scores("validation").log_probs)


def conclude(run: Run, settings: Settings, corpus: Corpus, trained: TrainedModel) -> TrainedModel:
    """Record the loss on the parent's validation text before and after, and return the result.

    Where that is this run's validation text too, and training has raised the loss on it, the
    result is the parent's model. A net's validation before its first step is not enough for that:
    it may cover only part of the text, and better members can make a worse mixture.
    """
    parent = parent_run(settings.init_from)  # a mixture's members have no parent on record
    if not (parent and parent.finished and is_parent(parent, run)):
        return trained
    if not parent.has_scores("validation"):  # only its model may have been copied
        log.warning(
            "%s has no saved validation scores, so this run's result is not compared with it.",
            parent.folder,
        )
        return trained
    before, (model, log_probs) = parent.scores("validation"), trained
    if not has_same_text(parent, corpus, "validation"):
        log.info("Scoring the validation text of %s, to see what was forgotten.", parent.folder)
        text = before.scored_text()
        after = score_text(model, text)
        leakage.warn_if_trained_on(run, text, f"the validation text of {parent.folder}")
        _record_losses(run, parent, before.log_probs, after.log_probs, is_own_validation=False)
        return trained

    if log_probs is None:
        [log_probs] = score_sequences(model, [corpus.validation], model.window, model.stride)
    protocol = protocol_of(model, before.text, corpus.validation, model.window, model.stride)
    # A mixture of n-gram models alone has no window, and gets one with its first net.
    is_comparable = protocol.label == before.protocol.label or not before.protocol.window
    if is_comparable and len(log_probs) == len(before.log_probs):
        has_gained = _loss(log_probs) < _loss(before.log_probs)
        if (
            settings.continuing
            and not has_gained
            and parent.weights_sha256() != run.weights_sha256()
        ):
            parent.model(run.write_model)
            if "members" in parent.meta():
                run.update_meta(members=parent.meta()["members"])
            record(run, kept_parent=True, discarded_loss=_loss(log_probs))
            model = load_model(parent.folder, "cpu", settings.trust_code)
            log_probs = before.log_probs
        _record_losses(run, parent, before.log_probs, log_probs, is_own_validation=True)
    return TrainedModel(model, log_probs)


def _record_losses(
    run: Run, parent: Run, before: LogProbs, after: LogProbs, is_own_validation: bool
) -> None:
    text = {"data": parent.meta()["data"], "is_own_validation": is_own_validation}
    record(run, parent_validation=text | {"before": _loss(before), "after": _loss(after)})


def _loss(log_probs: LogProbs) -> float:
    return -float(log_probs.mean(dtype=np.float64))
